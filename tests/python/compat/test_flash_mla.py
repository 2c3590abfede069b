"""The stand-in for FlashMLA keeps its shapes and conventions, and refuses its other forms."""

import pytest
import torch

import blockscale as bs
from blockscale.compat import flash_mla
from support.common import FP8, INF, assert_equal, capture
from support.sparse import assert_attention, random_problem


def decode_problem(batch, steps, device):
    """The last request has no entries."""
    problem = random_problem(batch * steps, 16, (64, 64), device, page_sizes=(64, 2))
    for name in ("lengths", "extra_lengths"):
        problem[name] = problem[name][:batch].repeat_interleave(steps)
        problem[name][-steps:] = 0
    return problem


def decode_arguments(problem, steps=1):
    def by_request(name):
        return problem[name].unflatten(0, (-1, steps))

    schedule, splits = flash_mla.get_mla_metadata()
    return {
        "q": by_request("q"),
        "k_cache": problem["cache"],
        "block_table": None,
        "cache_seqlens": None,
        "head_dim_v": 512,
        "tile_scheduler_metadata": schedule,
        "num_splits": splits,
        "is_fp8_kvcache": True,
        "indices": by_request("slots"),
        "attn_sink": problem["sink"],
        "extra_k_cache": problem["extra_cache"].view(FP8),
        "extra_indices_in_kvcache": by_request("extra_slots"),
        "topk_length": problem["lengths"][::steps],
        "extra_topk_length": problem["extra_lengths"][::steps],
    }


def prefill_arguments(problem):
    return {
        "q": problem["q"],
        "kv": problem["cache"][:, None],
        "indices": problem["slots"][:, None],
        "sm_scale": 0.03,
        "attn_sink": problem["sink"],
        "topk_length": problem["lengths"],
    }


def our_lse(lse):
    assert not (lse == -INF).any()
    return lse.masked_fill(lse == INF, -INF)


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("scale", [None, 0.03])
def test_decode_has_flash_mlas_shapes_and_lse(device, steps, scale):
    problem = decode_problem(4, steps, device)
    arguments = decode_arguments(problem, steps)
    out, lse = flash_mla.flash_mla_with_kvcache(**arguments, softmax_scale=scale)
    assert (out.shape, lse.shape) == ((4, steps, 16, 512), (4, 16, steps))
    assert (lse[-1] == INF).all()
    results = out.flatten(0, 1), our_lse(lse.mT.flatten(0, 1))
    assert_attention(results, problem | {"scale": scale or 512**-0.5})


def test_decode_needs_only_a_window_and_writes_into_out(device):
    problem = random_problem(3, 8, (64,), device)
    del problem["lengths"], problem["sink"]
    room = torch.zeros(3, 1, 64, 512, dtype=torch.bfloat16, device=device)
    q, cache, slots = problem.values()
    positional = q[:, None], cache, None, None, 512, *flash_mla.get_mla_metadata(3, 1, topk=64)
    out, _ = flash_mla.flash_mla_with_kvcache(
        *positional, None, False, True, slots[:, None], out=room[:, :, :8]
    )
    assert out.data_ptr() == room.data_ptr()
    assert_attention([room[:, 0, :8]], problem)
    assert not room[:, :, 8:].any()


def test_decode_may_ask_for_batch_invariance(device, monkeypatch):
    sparse, seen = bs.attention.sparse, []

    def watched(*arguments, **keywords):
        seen.append(bs.get_options().batch_invariant)
        return sparse(*arguments, **keywords)

    monkeypatch.setattr(bs.attention, "sparse", watched)
    arguments = decode_arguments(decode_problem(2, 1, device))
    for is_asked in (True, False):
        flash_mla.flash_mla_with_kvcache(**arguments, enable_batch_invariant=is_asked)
    assert seen == [True, False]


def test_one_schedule_serves_a_graph_with_new_lengths(gpu):
    problem = decode_problem(4, 1, gpu)
    arguments = decode_arguments(problem)
    graph, (out, lse) = capture(lambda: flash_mla.flash_mla_with_kvcache(**arguments))
    problem["lengths"].fill_(7)
    graph.replay()
    assert_attention((out[:, 0], our_lse(lse[..., 0])), problem)


def test_prefill_gives_the_largest_logits_before_the_lse(device):
    problem = random_problem(5, 8, (128,), device, page_sizes=(None,)) | {"scale": 0.03}
    problem["slots"][2], room = len(problem["cache"]), torch.empty_like(problem["q"])
    out, max_logits, lse = flash_mla.flash_mla_sparse_fwd(**prefill_arguments(problem), out=room)
    assert out is room
    assert (lse[2] == INF).all()
    assert_attention((out, our_lse(lse), max_logits), problem)


def test_both_calls_trace():
    def both(decode, prefill):
        return flash_mla.flash_mla_with_kvcache(**decode), flash_mla.flash_mla_sparse_fwd(**prefill)

    torch.compiler.reset()
    problem = decode_problem(2, 2, "cpu")
    decode = decode_arguments(problem, 2) | {"extra_k_cache": problem["extra_cache"]}
    prefill = prefill_arguments(random_problem(2, 8, (9,), "cpu", page_sizes=(None,)))
    compiled = torch.compile(both, fullgraph=True, backend="aot_eager")
    assert_equal(compiled(decode, prefill), both(decode, prefill))


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"indices": None}, r"indices must be given \(dense attention is not supported\)"),
        ({"q": zeros(2, 2, 16, 576)}, "q must have V4's shape .* of 576 are not supported"),
        ({"k_cache": zeros(1, 64, 1, 656).byte()}, "k_cache must have V4's shape"),
        ({"extra_k_cache": zeros(1, 64, 1, 288).byte()}, "extra_k_cache must have V4's shape"),
        ({"k_cache": zeros(1, 64, 1, 512)}, "k_cache must be a tensor of uint8"),
        ({"is_fp8_kvcache": False}, "is_fp8_kvcache must be one of True"),
        ({"causal": True}, "causal must be one of False"),
        ({"head_dim_v": 448}, "head_dim_v must be one of 512"),
        ({"num_splits": zeros(3).int()}, "num_splits must be one of None"),
        ({"indices": zeros(4, 1, 64).int()}, r"indices must have shape \[2, 2, k\]"),
        ({"topk_length": zeros(4).int()}, r"topk_length must have shape \[2\]"),
        ({"extra_k_cache": None}, "extra_k_cache and extra_indices_in_kvcache must come together"),
        ({"out": zeros(2, 3, 16, 512)[:, :2]}, "out must have evenly spaced tokens"),
    ],
)
def test_decode_refuses_other_forms(changes, message):
    arguments = decode_arguments(decode_problem(2, 2, "cpu"), 2)
    with pytest.raises(ValueError, match=f"^flash_mla_with_kvcache: {message}"):
        flash_mla.flash_mla_with_kvcache(**arguments | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": zeros(2, 8, 576)}, "q must have V4's shape"),
        ({"kv": zeros(9, 2, 512)}, r"kv must have shape \[N, 1, 512\]"),
        ({"indices": zeros(2, 9).int()}, r"indices must have shape \[2, 1, k\]"),
        ({"d_v": 448}, "d_v must be one of 512"),
    ],
)
def test_prefill_refuses_other_forms(changes, message):
    arguments = prefill_arguments(random_problem(2, 8, (9,), "cpu", page_sizes=(None,)))
    with pytest.raises(ValueError, match=f"^flash_mla_sparse_fwd: {message}"):
        flash_mla.flash_mla_sparse_fwd(**arguments | changes)
