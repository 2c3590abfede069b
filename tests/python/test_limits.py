"""The size limits of docs/api.md: each can be reached, and one more is refused by name.

Where a limit is too large to reach, operands repeat one row, and only the refusal is tested.
"""

import re

import pytest
import torch

import blockscale as bs
from blockscale import indexer
from blockscale.compat import deep_gemm
from support.common import FP8, assert_equal, unit_fp4, unit_weight
from support.experts import constant_layer


def ones(*shape, device="cpu", dtype=torch.float32):
    """They take the memory of one row."""
    return torch.ones(shape[-1], device=device).to(dtype).expand(shape)


def integers(*shape, device="cpu", value=0):
    return torch.full(shape[-1:], value, dtype=torch.int32, device=device).expand(shape)


def routed_experts(count, device):
    logits = torch.arange(count, device=device).float()[None] / count
    assert bs.route(logits, 1, "softmax")[1].item() == count - 1


def routed_slots(count, device):
    weights, _ = bs.route(torch.zeros(1, 2048, device=device), count, "sigmoid")
    assert_equal(weights, ones(1, count, device=device) / count)


def local_experts(count, device):
    gate_up = bs.pack(unit_weight("fp8", count, 32, 16, device=device), gate_up="halves")
    down = bs.pack(unit_weight("fp8", count, 16, 16, device=device))
    routing = ones(1, 1, device=device), integers(1, 1, device=device, value=count - 1)
    assert (bs.moe(ones(1, 16, device=device), gate_up, down, *routing) == 16**3).all()


def slots(count, device):
    layer = constant_layer(("mxfp4", "bf16"), 32.0, 2.0, device)
    routing = ones(1, count, device=device), integers(1, count, device=device)
    assert (layer.moe(ones(1, 128, device=device), *routing) == 64 * count).all()


def heads(count, device):
    keys = bs.quantize_fp8(ones(1, 128, device=device), pow2_scales=True)
    q, weights = ones(1, count, 128, device=device, dtype=FP8), ones(1, count, device=device)
    start = integers(1, device=device)
    assert indexer.logits(q, keys, weights, start, start + 1).item() == 128 * count


def selected(count, device):
    chosen = indexer.top_k(ones(1, 5000, device=device), integers(1, device=device) + 5000, count)
    assert chosen[0].tolist() == list(range(count))


def prenorm(rows, splits, device):
    x, w = ones(1, 8, device=device, dtype=torch.bfloat16), torch.ones(rows, 8, device=device)
    products, squares = w.new_empty(splits, 1, rows), w.new_empty(splits, 1)
    deep_gemm.tf32_hc_prenorm_gemm(x, w, products, squares, splits)
    assert (products.sum(0) == 8).all()


@pytest.mark.parametrize(
    ("check", "limit", "step"),
    [
        (routed_experts, 4096, 1),
        (routed_slots, 1024, 1),
        (local_experts, 4096, 1),
        (slots, 1024, 1),
        (heads, 512, 8),
        (selected, 4096, 1),
        pytest.param(lambda count, device: prenorm(count, 1, device), 4096, 1, id="prenorm rows"),
        pytest.param(lambda count, device: prenorm(1, count, device), 4096, 1, id="prenorm splits"),
    ],
)
def test_a_limit_is_reached_and_not_passed(device, check, limit, step):
    check(limit, device)
    with pytest.raises(ValueError, match=rf"must .*\b{limit}\b.*, got {limit + step}"):
        check(limit + step, device)


def weight_of(*shape):
    row = unit_fp4("mxfp4", 1, 32, "cpu")
    return bs.QTensor("mxfp4", row.data.expand(*shape, 16), row.scales.expand(*shape, 1))


def logits_of(rows, keys, **options):
    row = bs.quantize_fp8(ones(1, 128))
    keys = bs.QTensor("fp8", row.data.expand(keys, 128), row.scales.expand(keys, 1))
    q, ends = ones(rows, 8, 128, dtype=FP8), integers(1).expand(rows)
    return indexer.logits(q, keys, ones(rows, 8), ends, ends, **options)


TOO_LARGE = {
    f"x must have dimensions from 0 to {2**30}, got shape [{2**30 + 1}, 32]": lambda: bs.linear(
        ones(2**30 + 1, 32), weight_of(0)
    ),
    f"w must have dimensions from 0 to {2**30}, got shape [{2**30 + 1}, 32]": lambda: bs.linear(
        ones(0, 32), weight_of(2**30 + 1)
    ),
    f"x and w must have at most {2**30} rows in all": lambda: bs.batched_linear(
        ones(0, 2**16, 32), weight_of(2**16, 2**15)
    ),
    f"must be from 0 to {2**26}, got {2**26 + 1}": lambda: logits_of(2**26 + 1, 0),
    f"max_len must be an integer from 0 to {2**30}": lambda: logits_of(0, 1, max_len=2**30 + 1),
    f"pages must be an integer from 0 to {2**25}": lambda: indexer.new_cache(2**25 + 1),
}


@pytest.mark.parametrize("message", TOO_LARGE)
def test_a_size_beyond_memory_is_named(message):
    with pytest.raises(ValueError, match=re.escape(message)):
        TOO_LARGE[message]()
