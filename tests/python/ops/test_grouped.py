"""The products with one weight for each group of rows."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import _pytree

import blockscale as bs
from support.common import (
    FLOAT_TYPES,
    FP8,
    NAN,
    assert_equal,
    assert_sums,
    capture,
    exact_floats,
    magnitudes,
    randn,
    random_fp4,
    random_fp8,
    random_weight,
    unit_fp8,
    unit_weight,
)

F32 = torch.float32


class Pairing:
    """A weight format, and the input format that it is packed for, if it is packed."""

    def __init__(self, name):
        self.format, _, self.input_format = name.partition("-")

    def prepare(self, w):
        return bs.pack(w, input_format=self.input_format) if self.input_format else w

    def weight(self, *shape, device):
        w = random_weight(self.format, *shape, device=device)
        return w, self.prepare(w)

    def inputs(self, *shape, device):
        """Floats, and a quantized x that has a tuned kernel."""
        yield exact_floats(*shape, device=device)
        if "fp8" in (self.format, self.input_format):
            yield random_fp8(*shape, device=device)
        else:
            yield random_fp4("nvfp4", *shape, device=device)


@pytest.fixture(params=["nvfp4-bf16", "mxfp4-bf16", "mxfp4-fp8", "fp8", "nvfp4"])
def pairing(request):
    return Pairing(request.param)


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def assert_matches(name, got, x, w, *index, rows=...):
    function = getattr(bs.reference, name)
    expected, terms = function(x, w, *index), function(magnitudes(x), magnitudes(w), *index)
    assert_sums(got[rows], expected[rows], terms[rows])


def indexed_rows(counts, device):
    runs = [[e] * count + [-1] * (-count % 128) for e, count in enumerate(counts)]
    return ints([*(e for run in reversed(runs) for e in run), *[-1] * 130], device)


def check_all_four(pairing, counts, n, k, dtype, device):
    experts, capacity = len(counts), max(counts) + 1
    w, prepared = pairing.weight(experts, n, k, device=device)
    for x in pairing.inputs(capacity, experts, k, device=device):
        assert_matches("batched_linear", bs.batched_linear(x, prepared, out_dtype=dtype), x, w)
    index = ints(counts, device)
    valid = torch.arange(capacity, device=device) < index[:, None]
    hints = (None, sum(counts) // experts)
    for x, hint in zip(pairing.inputs(experts, capacity, k, device=device), hints, strict=True):
        out = torch.full((experts, capacity, n), NAN, dtype=dtype, device=device)
        bs.masked_linear(x, prepared, index, expected_rows=hint, out=out)
        assert_matches("masked_linear", out, x, w, index, rows=valid)
        assert out[~valid].isnan().all()
    offsets = ints([2, *counts], device).cumsum(0).int()
    for x in pairing.inputs(sum(counts) + 5, k, device=device):
        out = torch.full((len(x), n), NAN, dtype=dtype, device=device)
        assert_matches(
            "grouped_linear", bs.grouped_linear(x, prepared, offsets, out=out), x, w, offsets
        )
    index = indexed_rows(counts, device)
    for x in pairing.inputs(len(index), k, device=device):
        y = bs.indexed_linear(x, prepared, index, out_dtype=dtype)
        assert_matches("indexed_linear", y, x, w, index, rows=index >= 0)


@settings(max_examples=12)
@given(
    counts=st.lists(st.integers(0, 5) | st.integers(0, 140), min_size=1, max_size=5),
    n=st.integers(1, 300),
    blocks=st.integers(1, 20),
    dtype=st.sampled_from(FLOAT_TYPES),
)
def test_any_groups_match_the_reference(device, pairing, counts, n, blocks, dtype):
    check_all_four(pairing, counts, n, blocks * 32, dtype, device)


@pytest.mark.parametrize(
    ("experts", "most", "n", "k"),
    [
        (2, 8, 128, 4096),
        (100, 3, 256, 256),
        (70, 40, 520, 544),
        (33, 200, 1024, 1184),
        (12, 400, 1416, 1056),
        (9, 1500, 2048, 640),
        (6, 1500, 2048, 3104),
    ],
)
def test_many_and_large_groups(gpu, pairing, experts, most, n, k):
    counts = torch.randint(most + 1, (experts,)) * (torch.arange(experts) % 80 < 15)
    check_all_four(pairing, counts.tolist(), n, k, torch.bfloat16, gpu)
    counts = torch.randint(most // 2, most + 1, (experts,))
    check_all_four(pairing, counts.tolist(), n, k, torch.bfloat16, gpu)


@pytest.mark.parametrize("sms", [2, 5, 6, 14, None])
@pytest.mark.parametrize("n", [504, 1400, 5112])
def test_equal_shares_of_a_few_rounds_leave_no_tile_out(gpu, sms, n):
    with bs.options(num_sms=sms):
        check_all_four(Pairing("fp8"), [127, 0, 3, 33, 90, 32], n, 864, torch.bfloat16, gpu)


@pytest.mark.parametrize("tokens", [16, 1024])
@pytest.mark.parametrize("groups", [8, 16])
def test_the_output_projection(auto_device, tokens, groups):
    n = 1024 if auto_device == "cuda" else 128
    if auto_device == "cpu":
        tokens, groups = min(tokens, 64), groups // 4
    x = randn(tokens, groups, 4096, device=auto_device) * 0.1
    w = randn(groups, n, 4096, device=auto_device) * 0.05
    xq, wq = bs.quantize_fp8(x), bs.quantize_fp8(w, block=(128, 128))
    y = bs.batched_linear(xq, wq).double()
    exact = torch.einsum("tgk,gnk->tgn", x.double(), w.double())
    assert torch.cosine_similarity(y.flatten(), exact.flatten(), 0) > 0.999
    expected = bs.reference.batched_linear(xq, wq)
    assert (y - expected).norm() < 2.5e-3 * expected.norm()


def group_major(tensor):
    return tensor.transpose(0, 1).contiguous().transpose(0, 1)


@pytest.mark.parametrize("tokens", [3, 333])
@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_transposed_views_are_not_copied(device, pairing, tokens):
    w, prepared = pairing.weight(3, 136, 384, device=device)
    floats, x = (
        exact_floats(tokens, 3, 384, device=device),
        random_fp8(tokens, 3, 384, device=device),
    )
    scales = x.scales.new_full((3, 3, tokens + 5), NAN).permute(2, 0, 1)[:tokens].copy_(x.scales)
    transposed = bs.QTensor("fp8", group_major(x.data), scales, group_major(x.global_scale))
    for view, plain in [(group_major(floats), floats), (transposed, x)]:
        out = group_major(floats.new_full((tokens, 3, 136), NAN))
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            bs.batched_linear(view, prepared, out=out)
        assert "aten::copy_" not in {event.name for event in profile.events()}
        assert_matches("batched_linear", out, plain, w)


@pytest.mark.parametrize(("step", "offset"), [(73, 0), (72, 1), (80, 8)])
@pytest.mark.parametrize("tokens", [3, 300])
def test_views_among_nan(device, pairing, step, offset, tokens):
    def among_nan(columns, step):
        buffer = torch.full((offset + tokens * 4 * step,), NAN, dtype=torch.bfloat16, device=device)
        return buffer.as_strided((tokens, 3, columns), (4 * step, step, 1), offset), buffer

    w, prepared = pairing.weight(3, 72, 64, device=device)
    x = among_nan(64, step)[0].copy_(exact_floats(tokens, 3, 64, device=device))
    out, buffer = among_nan(72, step)
    assert_matches("batched_linear", bs.batched_linear(x, prepared, out=out), x, w)
    assert (~buffer.isnan()).sum() == out.numel()


def test_shared_and_sliced_operands(device, pairing):
    w, prepared = pairing.weight(6, 72, 128, device=device)
    x = exact_floats(40, 1, 128, device=device).expand(40, 3, 128)
    for pick in (lambda t: t[::2], lambda t: t[1:2].expand(3, *t.shape[1:])):
        y = bs.batched_linear(x, _pytree.tree_map(pick, prepared))
        assert_matches("batched_linear", y, x, _pytree.tree_map(pick, w))


def test_square_blocks_and_short_global_scales(device):
    w = random_fp8(40, 70, 160, device=device, block=(32, 32), e8m0=True)
    x = random_fp8(40, 40, 160, device=device, block=(32, 32))
    counts = ints([33] * 40, device)
    for dimensions in (0, 1):
        for q in (x, w):
            q.global_scale = torch.rand((40,)[:dimensions], device=device)
        assert_matches("batched_linear", bs.batched_linear(x, w), x, w)
        y = bs.masked_linear(x, bs.pack(w), counts)
        assert_matches("masked_linear", y, x, w, counts, rows=(slice(None), slice(33)))


def test_input_format_nvfp4(device):
    x, w = randn(5, 2, 64, device=device), random_fp4("nvfp4", 2, 8, 64, device=device)
    y = bs.batched_linear(x, bs.pack(w, input_format="nvfp4"))
    assert_matches("batched_linear", y, bs.quantize_nvfp4(x, global_scale="row"), w)


@pytest.mark.parametrize("input_format", ["bf16", "fp8"])
def test_only_one_expert_is_extreme(device, input_format):
    w = unit_weight("mxfp4", 3, 64, 64, device=device)
    w.scales.view(torch.uint8)[1, :, 1] = 140
    y = bs.batched_linear(
        torch.ones(2, 3, 64, device=device), bs.pack(w, input_format=input_format)
    )
    assert y[..., 0].tolist() == [[64, 32 + 32 * 2**13, 64]] * 2


def test_out_may_be_x(device, pairing):
    _, w = pairing.weight(3, 256, 256, device=device)
    x, offsets = randn(60, 256, device=device), ints([4, 20, 21, 50], device)
    expected = bs.grouped_linear(x, w, offsets)
    assert_equal(bs.grouped_linear(x, w, offsets, out=x), expected)
    x = randn(3, 3, 256, device=device)
    expected = bs.batched_linear(x, w)
    assert_equal(bs.batched_linear(x, w, out=x.transpose(0, 1)), expected)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_bad_indices_are_clamped(device, pairing, dtype):
    w, prepared = pairing.weight(40, 72, 64, device=device)
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    x = exact_floats(300, 64, device=device)
    for values in ([low, 7, 3, 100, *[-1] * 33, 90, 150, high, 5], [200, *range(40)], [high] * 41):
        offsets = torch.tensor(values, dtype=dtype, device=device)
        y = bs.grouped_linear(x, prepared, offsets)
        assert_matches("grouped_linear", y, x, w, offsets.clamp(max=300))
    ids = torch.tensor([40, 39, low], dtype=dtype, device=device).repeat_interleave(128)[:300]
    assert_matches("indexed_linear", bs.indexed_linear(x, prepared, ids), x, w, ids, rows=ids == 39)
    counts = torch.tensor([high, low, -1, 8] * 10, dtype=dtype, device=device)
    x = exact_floats(40, 7, 64, device=device)
    y = bs.masked_linear(x, prepared, counts, out=x.new_zeros(40, 7, 72))
    assert_matches("masked_linear", y, x, w, counts.clamp(max=7))


@pytest.mark.parametrize(
    ("experts", "m", "n", "k"), [(0, 3, 8, 64), (2, 0, 8, 64), (2, 3, 0, 64), (2, 3, 8, 0)]
)
def test_empty_dimensions(device, pairing, experts, m, n, k):
    _, w = pairing.weight(experts, n, k, device=device)
    x, counts = randn(experts, m, k, device=device), ints([m] * experts, device)
    flat, offsets = randn(m, k, device=device), ints([0, *[m] * experts], device)
    assert_equal(bs.batched_linear(x.transpose(0, 1), w), x.new_zeros(m, experts, n))
    assert_equal(bs.masked_linear(x, w, counts), x.new_zeros(experts, m, n))
    assert_equal(bs.grouped_linear(flat, w, offsets), x.new_zeros(m, n))
    assert bs.indexed_linear(flat, w, ints([0] * m, device)).shape == (m, n)


def test_scales_that_are_no_power_of_two(device, pairing):
    x = unit_fp8(5, 2, 128, device=device)
    x.scales.fill_(1.5)
    w = pairing.prepare(unit_weight(pairing.format, 2, 128, 128, device=device))
    assert (bs.batched_linear(x, w) == 192).all()


@pytest.mark.parametrize("counts", [[3, 0, 1], [8, 0, 1, 8]])
def test_small_groups_among_stale_padding(device, pairing, counts):
    experts, counts = len(counts), ints(counts, device)
    valid = (torch.arange(8, device=device) < counts[:, None])[..., None]
    w = unit_weight(pairing.format, experts, 128, 128, device=device)
    w.global_scale = torch.arange(1.0, experts + 1, device=device)
    x = torch.where(valid, 1.0, NAN).expand(experts, 8, 128).bfloat16()
    expected = torch.where(valid, 128 * w.global_scale[:, None, None], -1).expand(experts, 8, 128)
    for each in (x, bs.QTensor("fp8", x.to(FP8), x[..., :1].float())):
        y = bs.masked_linear(each, pairing.prepare(w), counts, out=torch.full_like(x, -1))
        assert_equal(y.float(), expected)


def test_padding_rows_may_hold_nan(device, pairing):
    w, prepared = pairing.weight(3, 72, 128, device=device)
    ids = indexed_rows([3, 0, 129], device)
    x = exact_floats(len(ids), 128, device=device)
    y = bs.indexed_linear(torch.where(ids[:, None] < 0, NAN, x), prepared, ids)
    assert_matches("indexed_linear", y, x, w, ids, rows=ids >= 0)


def test_experts_reach_beyond_4_gib(gpu):
    data = torch.zeros(129, 4096, 8192, dtype=torch.uint8, device=gpu)
    data[64], data[128] = 0x38, 0x40
    w = bs.QTensor("fp8", data.view(FP8), torch.ones(129, 32, 64, device=gpu), block=(128, 128))
    x = torch.ones(129, 1, 8192, device=gpu)
    counts = (torch.arange(129, device=gpu) % 64 == 0).int()
    offsets = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
    ids = ints([0, 64, 128], gpu).repeat_interleave(128)
    expected = torch.tensor([0.0, 8192, 16384], device=gpu)[:, None].expand(3, 4096)
    assert_equal(bs.batched_linear(x.transpose(0, 1), w)[0, ::64], expected)
    assert_equal(bs.masked_linear(x, w, counts)[::64, 0], expected)
    assert_equal(bs.grouped_linear(x[:3, 0], w, offsets), expected)
    assert_equal(bs.indexed_linear(x[0].expand(384, 8192), w, ids)[::128], expected)


def test_a_graph_replays_with_other_counts(gpu, pairing):
    _, w = pairing.weight(3, 256, 256, device=gpu)

    def step(x, counts):
        offsets = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
        stacked = x.expand(3, *x.shape)
        return [
            bs.grouped_linear(x, w, offsets),
            bs.masked_linear(stacked, w, counts, out=torch.zeros_like(stacked)),
            bs.indexed_linear(x, w, counts.argmax().expand(len(x))),
        ]

    x, counts = randn(8, 256, device=gpu), ints([4, 3, 1], gpu)
    graph, results = capture(lambda: step(x, counts))
    step(randn(4096, 256, device=gpu), ints([4000, 90, 6], gpu))
    x.normal_()
    counts.copy_(ints([0, 0, 8], gpu))
    graph.replay()
    assert_equal(results, step(x, counts))


def test_batch_invariant_rows_are_as_in_linear(device, pairing):
    _, w = pairing.weight(3, 264, 1056, device=device)
    x = randn(200, 1056, device=device)
    with bs.options(batch_invariant=True):
        expected = bs.linear(x, _pytree.tree_map(lambda t: t[1], w), out_dtype=F32)
        stacked = x.expand(3, 200, 1056)
        results = [
            bs.batched_linear(stacked.transpose(0, 1), w, out_dtype=F32)[:, 1],
            bs.masked_linear(stacked, w, ints([1, 9, 0], device), out_dtype=F32)[1, :9],
            bs.grouped_linear(x, w, ints([0, 0, 77, 200], device), out_dtype=F32)[:77],
            bs.indexed_linear(x, w, ints([1] * 200, device), out_dtype=F32),
        ]
    for y in results:
        assert_equal(y, expected[: len(y)])


def test_long_float32_sums(device):
    x, w = randn(9, 15008, device=device), random_fp4("nvfp4", 2, 67, 15008, device=device)
    offsets = ints([1, 4, 8], device)
    y = bs.grouped_linear(x, bs.pack(w), offsets, out_dtype=F32)
    assert_matches("grouped_linear", y, x, w, offsets)
