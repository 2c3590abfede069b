"""What sparse attention promises beyond its values: isolation, invariance, graphs and tracing."""

import pytest
import torch

import blockscale as bs
from support.common import FP8, INF, NAN, assert_equal, assert_same_bytes, capture, randn
from support.sparse import (
    assert_attention,
    assert_fp8_of,
    assert_same_results,
    check,
    everything,
    of_tokens,
    page_parts,
    poisoned,
    prefixes,
    random_cache,
    random_problem,
    with_given_lists,
)


@pytest.mark.parametrize(
    "options",
    [{}, {"page_sizes": (256, 2)}, {"page_sizes": (None, None)}, {"derived": 2, "fused": True}],
    ids=["lists", "pages", "plain", "derived"],
)
def test_nan_in_what_is_unused_changes_no_bit(sized, options):
    problem = sized(**options)
    if "slots" in problem:
        problem["slots"][:, 5::7] = -1
        problem["extra_lengths"][0] -= 29
    assert_same_results(everything(poisoned(problem)), everything(problem))


def test_stale_pages_of_a_table_are_not_read(sized):
    problem = poisoned(sized(derived=2, page_sizes=(16, 2), requests=1))
    expected = everything(problem)
    first, last = int(problem["positions"].min()), int(problem["positions"].max())
    problem["page_table"][:, : max(first - 127, 0) // 16] = 0
    problem["page_table"][:, last // 16 + 1 :] = 0
    problem["extra_page_table"][:, ((last + 1) // 4 + 1) // 2 :] = 0
    assert_same_results(everything(problem), expected)


@pytest.mark.parametrize("cause", ["lengths", "slots", "padding", "derived padding"])
def test_a_row_without_entries_gives_zeros(sized, cause):
    """Whatever its q holds, and also under a sink of -inf."""
    problem = sized(fused=True, derived=2 * (cause == "derived padding"))
    problem["sink"][::2] = -INF
    problem["q"][::2] = NAN
    if cause.endswith("padding"):
        problem["window_slots"] = torch.arange(len(problem["q"])).to(problem["positions"]) % 2 - 1
    else:
        for prefix in prefixes(problem):
            problem[prefix + cause][::2] = -1
    out, lse, max_logits, _, scales = check(problem)
    assert (out[::2] == 0).all()
    assert (torch.stack([lse, max_logits])[:, ::2] == -INF).all()
    assert scales.isfinite().all()


@pytest.mark.parametrize("page_size", [64, None])
@pytest.mark.parametrize(("entries", "width"), [(64, 0), (0, 5), (0, 0)])
def test_lists_and_caches_may_be_empty(device, page_size, entries, width):
    q, cache = randn(3, 16, 512, device=device), random_cache(entries, device, page_size)
    slots = torch.zeros(3, width, dtype=torch.int32, device=device)
    out, lse = bs.attention.sparse(q, cache, slots, out=q * NAN, return_lse=True)
    assert (out == 0).all()
    assert (lse == -INF).all()


@pytest.mark.parametrize("options", [{}, {"derived": 2, "fused": True}], ids=["plain", "fused"])
def test_zero_tokens_give_empty_results(device, options):
    problem = random_problem(0, 16, (128, 64), device, **options)
    shapes = [tuple(each.shape) for each in everything(problem)]
    assert shapes == [(0, 16, 512), (0, 16), (0, 16), (0, 16, 512), (0, 16, 4)]


@pytest.mark.parametrize("poison", [NAN, INF])
@pytest.mark.parametrize("fused", [False, True])
def test_a_spoilt_head_harms_no_other(sized, fused, poison):
    problem = sized(fused=fused)
    expected = everything(problem)
    problem["q"][0, 3, 100] = poison
    results = everything(problem)
    assert not results[0][0, 3].isfinite().any()
    assert_fp8_of(results[0], *results[3:])
    for got, right in zip(results, expected, strict=True):
        got[0, 3] = right[0, 3]
    assert_same_results(results, expected)


@pytest.mark.parametrize("part", ["code", "scale", "rotary"])
@pytest.mark.parametrize("derived", [0, 2])
def test_a_nan_entry_harms_only_the_tokens_that_see_it(sized, derived, part):
    problem = sized(derived=derived, requests=1)
    if derived:
        # Each page has one place, and the newest entry is the last token's alone.
        table = torch.arange(problem["page_table"].shape[1]).to(problem["page_table"])
        problem["page_table"] = table[None]
    else:
        problem["slots"][-1, 0], problem["lengths"][-1] = 0, 128
    expected = everything(problem)
    page, offset = divmod(int(problem["positions"][-1]) if derived else 0, 64)
    values, scales = page_parts(problem["cache"])
    spoilt = {"code": values[..., 70:71], "scale": scales[..., 2:3], "rotary": values[..., 500:502]}
    spoilt[part][page, offset] = 0xFF
    results = everything(problem)
    assert_same_results(*([each[:-1] for each in both] for both in (results, expected)))
    assert results[0][-1].isnan().all(), "the token that sees the NaN hides it"


def test_strided_q_and_out_give_the_same_bits(sized):
    problem = sized(fused=True)
    expected = everything(problem)
    tokens, heads, _ = problem["q"].shape
    padded = problem["q"].new_full((tokens + 2, heads + 3, 520), NAN)
    q = padded[1:-1, 2:-1, 8:].copy_(problem["q"])
    room = torch.full_like(padded, 7).transpose(0, 1).contiguous().transpose(0, 1)
    out = room[1:-1, 2:-1, 8:]
    results = everything(problem | {"q": q}, out=out)
    assert results[0] is out
    assert_same_results(results, expected)
    out.fill_(7)
    assert (room == 7).all()


def test_fp8_goes_into_a_callers_buffers(sized):
    problem = sized(fused=True)
    expected = bs.attention.sparse(**problem, out_dtype=FP8)
    tokens, groups, _ = expected.shape
    codes = torch.full((tokens + 1, groups + 1, 4096), 7, device=expected.device).byte()
    scales = torch.full((groups + 1, 32, tokens + 3), 7.0, device=expected.device)
    out = bs.QTensor("fp8", codes[:-1, :-1].view(FP8), scales[:-1, :, :-3].permute(2, 0, 1))
    assert bs.attention.sparse(**problem, out=out) is out
    assert_same_bytes(out, expected)
    codes[:-1, :-1], scales[:-1, :, :-3] = 7, 7
    assert (codes == 7).all()
    assert (scales == 7).all()


@pytest.mark.parametrize("page_size", [64, None])
@pytest.mark.parametrize(("tokens", "heads"), [(2, 8), (150, 64)])
def test_offsets_beyond_4_gib_are_right(gpu, tokens, heads, page_size):
    """Pages and rows lie far apart, in memory of which little is touched."""
    problem = random_problem(tokens, heads, (128,), gpu, page_sizes=(page_size,))
    inputs, results = torch.empty(2, 9 << 30, dtype=torch.uint8, device=gpu)

    def spread_out(value, memory):
        stride = 299 // (len(value) - 1) * (29 << 20) // value.element_size()
        strides = (stride, *value.stride()[1:])
        return memory.view(value.dtype).as_strided(value.shape, strides).copy_(value)

    spread = {"out": spread_out(problem["q"], results)}
    for number, name in enumerate(("q", "cache", "slots")):
        spread[name] = spread_out(problem[name], inputs[number << 20 :])
    assert_attention(everything(problem | spread), problem)


@pytest.mark.parametrize("heads", [8, 64])
@pytest.mark.parametrize("derived", [0, 2])
def test_batch_invariant_bits_do_not_depend_on_the_other_tokens(device, derived, heads):
    tokens, lengths = (700, (128, 512)) if device == "cuda" else (5, (20, 40))
    problem = random_problem(tokens, heads, lengths, device, derived=derived, fused=True)
    with bs.options(batch_invariant=True):
        whole = check(problem)
        for part in (slice(1), slice(2, 5), slice(1, 18), slice(3, 150), slice(-1, None)):
            assert_same_results(everything(of_tokens(problem, part)), [r[part] for r in whole])
        with bs.options(num_sms=3):
            assert_same_results(everything(problem), whole)


@pytest.mark.parametrize("cut", ["by lengths", "by -1"])
def test_batch_invariant_bits_do_not_depend_on_a_padded_width(sized, cut):
    problem = sized(lengths=(100, 200))
    if cut == "by -1":
        del problem["lengths"], problem["extra_lengths"]
    with bs.options(batch_invariant=True):
        expected = everything(problem)
        for padding in (1, 28, 2000):
            padded = {
                name: torch.nn.functional.pad(problem[name], (0, padding), value=-1)
                for name in ("slots", "extra_slots")
            }
            assert_same_results(everything(problem | padded), expected)


def test_derived_lists_give_the_bits_of_the_same_lists_given(sized):
    problem = sized(derived=2, page_sizes=(64, 2), fused=True)
    listed = with_given_lists(problem)
    for prefix in prefixes(problem):
        listed[f"{prefix}lengths"] = (listed[f"{prefix}slots"] >= 0).sum(1).int()
    with bs.options(batch_invariant=True):
        assert_same_results(everything(problem), everything(listed))


@pytest.mark.parametrize(("tokens", "heads"), [(1, 8), (1, 64), (17, 128), (64, 8), (300, 64)])
def test_runs_repeat_while_another_stream_is_busy(gpu, tokens, heads):
    problem = random_problem(tokens, heads, (128, 512), gpu, fused=True)
    expected, noise = everything(problem), torch.ones(1 << 24, device=gpu)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(300):
            noise.sqrt_()
    for results in [everything(problem) for _ in range(20)]:
        assert_same_results(results, expected)
    torch.cuda.synchronize()


@pytest.mark.parametrize(("tokens", "heads"), [(0, 8), (1, 8), (5, 64), (150, 16)])
@pytest.mark.parametrize("derived", [0, 2])
def test_a_graph_replays_with_new_lengths(gpu, tokens, heads, derived):
    problem = random_problem(tokens, heads, (128, 512), gpu, derived=derived, fused=True)
    graph, results = capture(lambda: everything(problem | {"q": problem["q"] * 2}))
    for divisor in (1, 3, 1000):
        problem["q"].normal_()
        for name in problem.keys() & {"lengths", "extra_lengths", "positions"}:
            problem[name] //= divisor
        graph.replay()
        assert_attention(results, problem | {"q": problem["q"] * 2})


@pytest.mark.parametrize(("tokens", "heads"), [(1, 8), (4, 64), (150, 16)])
def test_a_graph_chains_writes_and_reads_of_the_cache(gpu, tokens, heads):
    """A kernel that starts early must still see all that the one before it wrote."""
    problem = random_problem(tokens, heads, (16, 100), gpu)
    cache = problem["cache"].clone()
    slots = torch.arange(tokens, device=gpu) * 7 % 151
    problem["slots"][:, 0], problem["lengths"][:] = slots, 16

    def chain(after_each=lambda: None):
        q = problem["q"]
        problem["cache"].copy_(cache)
        for _ in range(10):
            bs.attention.write_cache(problem["cache"], q[:, 0], slots)
            for _ in range(2):
                after_each()
                q = bs.attention.sparse(**problem | {"q": q, "sink": None, "scale": 0.5})
            after_each()
        return q

    graph, result = capture(chain)
    graph.replay()
    assert_same_results([result], [chain(torch.cuda.synchronize)])


def compare_compiled(device, backend):
    def layer(problem, fused, out):
        bs.attention.sparse(**problem, out=out)
        fp8, lse = bs.attention.sparse(**fused, out_dtype=FP8, return_lse=True)
        return out, fp8.data.view(torch.uint8), fp8.scales, lse, everything(problem)

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    for tokens in (2, 3, 4):
        problem = random_problem(tokens, 16, (20, 9), device, page_sizes=(64, None))
        fused = random_problem(tokens, 8, (20, 9), device, derived=2, fused=True)
        arguments = problem, fused, torch.empty_like(problem["q"])
        # The second count makes it dynamic.
        with torch.compiler.set_stance("default" if tokens <= 3 else "fail_on_recompile"):
            assert_equal(compiled(*arguments), layer(*arguments))


def test_it_traces_for_any_number_of_tokens(auto_device):
    compare_compiled(auto_device, "aot_eager")


def test_inductor_compiles_it():
    compare_compiled("cpu", "inductor")
