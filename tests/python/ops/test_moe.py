"""The expert layer's values."""

import math

import pytest
import torch

import blockscale as bs
from support.common import FLOAT_TYPES, FP8_BLOCKS, NAN, assert_equal, inside, randn, random_fp8
from support.experts import (
    MAIN_PAIRINGS,
    PAIRINGS,
    Layer,
    constant_layer,
    error,
    random_layer,
    random_routing,
    reshuffled,
)

GPT_OSS = bs.SwiGLU(7.0, 1.702, 1.0)
every_pairing = pytest.mark.parametrize("pairing", PAIRINGS, ids="-".join)
main_pairings = pytest.mark.parametrize("pairing", MAIN_PAIRINGS, ids="-".join)


@every_pairing
@pytest.mark.parametrize("layout", ["halves", "interleaved"])
@pytest.mark.parametrize("tokens", [1, 19, 150])
def test_a_layer_matches_the_reference(device, pairing, layout, tokens):
    layer = random_layer(pairing, 5, 320, 96, device, layout, True, activation=GPT_OSS)
    layer.check(randn(tokens, 320, device=device) * 3, *random_routing(tokens, 5, 3, device))


@every_pairing
@pytest.mark.parametrize("tokens", [1, 8, 19])
@pytest.mark.parametrize("scale", [0.95, 1.05])
def test_the_bounds_notice_a_wrong_scale(pairing, tokens, scale):
    layer = random_layer(pairing, 5, 320, 96, "cpu")
    routing = random_routing(tokens, 5, 3, "cpu")
    trials = (
        (layer.moe(x, *routing, scale=scale), layer.expected(x, *routing))
        for x in reshuffled(randn(tokens, 320, device="cpu"))
    )
    with pytest.raises(AssertionError, match=r"in row|the median row"):
        layer.assert_rows(trials)


@main_pairings
@pytest.mark.parametrize(
    ("hidden", "width"), [(32, 32), (64, 160), (1152, 288), (672, 1056), (8320, 64), (96, 4224)]
)
@pytest.mark.parametrize("tokens", [3, 140])
def test_any_hidden_size_and_width(device, pairing, hidden, width, tokens):
    layer = random_layer(pairing, 3, hidden, width, device)
    layer.check(randn(tokens, hidden, device=device), *random_routing(tokens, 3, 2, device))


@pytest.mark.parametrize(
    "pairing", [("nvfp4", "bf16"), ("nvfp4", "nvfp4"), ("fp8", "fp8")], ids="-".join
)
@pytest.mark.parametrize("tokens", [3, 140])
def test_sizes_that_are_odd_multiples_of_16(device, pairing, tokens):
    layer = random_layer(pairing, 3, 464, 80, device, biases=True)
    layer.check(randn(tokens, 464, device=device), *random_routing(tokens, 3, 2, device))


def spread_scales(layer):
    """A block far below the rest makes the GPU decode these weights its slower way."""
    for w in (layer.gate_up, layer.down):
        w.scales.view(torch.uint8)[::2, 0, 0] = 115 if layer.input_format == "fp8" else 3
    return Layer(layer.gate_up, layer.down, layer.input_format)


@main_pairings
@pytest.mark.parametrize("is_x_fp8", [False, True])
@pytest.mark.parametrize(
    ("expected_rows", "most"), [(4, 8), (4, 16), (4, 32), (4, 150), (200, 470)]
)
def test_every_count_of_rows(gpu, pairing, is_x_fp8, expected_rows, most):
    """Each tile takes the main loop of its width, and the widest one sets how K is split."""
    counts = torch.tensor([*range(0, min(most, 240), 7), most - 1, most], device=gpu)
    layer = random_layer(pairing, len(counts), 1184, 160, gpu)
    x = randn(len(counts), most, 1184, device=gpu)
    x = bs.quantize_fp8(x) if is_x_fp8 else x
    layer.check_masked(x, counts, expected_rows=expected_rows)
    with bs.options(num_sms=3):
        layer.check_masked(x, counts, expected_rows=expected_rows)
    if pairing[0] == "mxfp4":
        spread_scales(layer).check_masked(x, counts, expected_rows=expected_rows)


@every_pairing
@pytest.mark.parametrize("biases", [False, True])
def test_masked_rows_beyond_the_counts_are_neither_read_nor_written(device, pairing, biases):
    layer = random_layer(pairing, 6, 192, 64, device, biases=biases)
    x = randn(6, 8, 192, device=device)
    counts = torch.tensor([8, 0, 1, 3, -5, 99], device=device)
    x[1], x[2, 1:], x[3, 3:], x[4] = NAN, NAN, NAN, NAN
    layer.check_masked(x, counts)
    layer.check_masked(bs.quantize_fp8(x), counts.int())


@main_pairings
@pytest.mark.parametrize("block", FP8_BLOCKS)
@pytest.mark.parametrize("e8m0", [False, True])
def test_an_fp8_x_is_not_quantized_again(device, pairing, block, e8m0):
    layer = random_layer(pairing, 4, 416, 64, device)
    x = random_fp8(37, 416, device=device, block=block, e8m0=e8m0)
    x.scales = x.scales.T.contiguous().T
    layer.check(x, *random_routing(37, 4, 2, device))


def recipe(layer, x, weights, ids):
    """DeepSeek-V4's own: FP8 in blocks of 128, and the routing weight applied to h."""

    def product(values, w):
        quantized = bs.reference.quantize_fp8(values, pow2_scales=True, amax_floor=1e-4)
        return bs.reference.linear(quantized, w).bfloat16().float()

    result = torch.zeros(x.shape, device=x.device)
    for e in range(len(layer.down)):
        token, slot = (ids == e).nonzero().T
        gate, up = product(x[token], layer.gate_up[e]).chunk(2, -1)
        h = torch.nn.functional.silu(gate.clamp(max=10)) * up.clamp(-10, 10)
        result[token] += product((h * weights[token, slot, None]).bfloat16(), layer.down[e])
    return result.bfloat16()


@main_pairings
@pytest.mark.parametrize("outlier", [1, 1000])
def test_the_error_against_float64(device, pairing, outlier):
    hidden, width = (4096, 2048) if device == "cuda" else (1024, 512)
    layer = random_layer(pairing, 4, hidden, width, device, activation=bs.SwiGLU(10.0))
    x, routing = randn(96, hidden, device=device), random_routing(96, 4, 3, device)
    x[:, 5] *= outlier
    exact = layer.expected(x, *routing, input_format=None)
    bound = 5e-3 if pairing[1] == "bf16" else 1.1 * error(recipe(layer, x, *routing), exact)
    assert error(layer.moe(x, *routing), exact) < bound


@pytest.mark.parametrize("pairing", [("mxfp4", "fp8"), ("fp8", "fp8")], ids="-".join)
@pytest.mark.parametrize("tokens", [2, 200])
def test_long_sums_of_positive_terms_lose_nothing(auto_device, pairing, tokens):
    layer = random_layer(pairing, 1, 64, 16384, auto_device)
    for w in (layer.gate_up, layer.down):
        w.data.view(torch.uint8).bitwise_and_(0x7F if w.format == "fp8" else 0x77)
    layer = Layer(layer.gate_up, layer.down, "fp8")
    x, routing = (
        randn(tokens, 64, device=auto_device).abs(),
        random_routing(tokens, 1, 1, auto_device),
    )
    with bs.options(batch_invariant=True):
        got = layer.moe(x, *routing, out_dtype=torch.float32)
    assert error(got, layer.expected(x, *routing)) < 4e-3


@main_pairings
@pytest.mark.parametrize(
    ("gate", "up", "limit", "expected"),
    [(1, 8, None, 5.85), (20, 20, 10, 99.995), (1, -20, 10, -7.31), (-20, 20, 10, -4.122e-7)],
)
def test_gate_and_up_keep_their_own_scales_and_limits(device, pairing, gate, up, limit, expected):
    layer = constant_layer(pairing, gate, up, device, activation=bs.SwiGLU(limit))
    ones = torch.ones(1, 128, device=device)
    got = layer.moe(ones, ones[:, :1], ones[:, :1].int() - 1)
    assert_equal(got.cpu(), torch.full((1, 128), expected).bfloat16().float())


@main_pairings
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_foreign_experts_add_nothing(device, pairing, dtype):
    layer = random_layer(pairing, 4, 128, 64, device, biases=True)
    x = randn(4, 128, device=device)
    far = torch.iinfo(dtype).max // 2 + 1
    ids = torch.tensor([[0, -1], [-1, -1], [3, 4], [far, -far]], dtype=dtype, device=device)
    weights = torch.tensor([[0.5, NAN], [NAN, NAN], [2, NAN], [NAN, NAN]], device=device)

    def call(x):
        out = layer.moe(x, weights, ids, out=torch.full_like(x, NAN))
        assert (out[1::2] == 0).all()
        return out[::2], layer.expected(x[::2], weights[::2, :1], ids[::2, :1])

    layer.assert_rows(map(call, reshuffled(x)))


@pytest.mark.parametrize("tokens", [9, 300])
def test_first_expert_and_expert_map_pick_the_local_experts(device, tokens):
    layer = random_layer(("mxfp4", "bf16"), 4, 64, 32, device, biases=True)
    x = randn(tokens, 64, device=device)
    weights = torch.rand(tokens, 5, device=device)
    ids = torch.randint(-1, 14, (tokens, 5), device=device)  # with repeats
    layer.check(x, weights, ids, first_expert=6, scale=2.5)
    expert_map = torch.tensor([3, -1, 0, 4, 1, 1, 2, -7, 2**32, 0], device=device)
    layer.check(x, weights, ids, expert_map=expert_map, first_expert=3)


@pytest.mark.parametrize(
    ("experts", "top_k", "tokens"), [(700, 8, 20), (4096, 2, 900), (40, 40, 5)]
)
def test_many_experts_and_slots(auto_device, experts, top_k, tokens):
    layer = random_layer(("nvfp4", "bf16"), experts, 32, 16, auto_device, biases=True)
    x = randn(tokens, 32, device=auto_device)
    routing = random_routing(tokens, experts, top_k, auto_device)
    assert error(layer.moe(x, *routing), layer.expected(x, *routing)) < 3e-3


@main_pairings
@pytest.mark.parametrize("poison", [NAN, math.inf])
def test_one_bad_row_spoils_no_other(device, pairing, poison):
    layer = random_layer(pairing, 2, 128, 64, device, activation=bs.SwiGLU(10.0))
    x, routing = randn(4, 128, device=device), random_routing(4, 2, 2, device)
    clean = layer.moe(x, *routing)
    x[3] = poison
    got = layer.moe(x, *routing)
    assert_equal(got[:3], clean[:3])
    assert got[3].isnan().all()


@every_pairing
def test_zero_and_tiny_rows_stay_finite(device, pairing):
    layer = random_layer(pairing, 2, 128, 64, device)
    x = torch.zeros(2, 128, dtype=torch.bfloat16, device=device)
    x[1, 0] = 2.0**-123
    assert (layer.moe(x, *random_routing(2, 2, 2, device)) == 0).all()


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("pairing", [("nvfp4", "bf16"), ("mxfp4", "fp8")], ids="-".join)
def test_views_and_types_change_nothing(device, pairing, dtype):
    layer = random_layer(pairing, 3, 96, 32, device)
    x = randn(6, 96, device=device, dtype=dtype)
    weights, ids = random_routing(6, 3, 2, device)
    weights = weights.to(dtype)
    expected = layer.moe(x, weights.float(), ids)
    assert expected.dtype == dtype
    out, buffer = inside(torch.zeros_like(x), 101, 1)
    layer.moe(inside(x, 99, 1)[0], inside(weights, 5, 1)[0], inside(ids, 3, 1, 1)[0], out=out)
    assert_equal(out, expected)
    assert buffer.isnan().sum() == buffer.numel() - out.numel()
    batched = layer.moe(x.view(2, 3, 96), weights.view(2, 3, 2), ids.view(2, 3, 2).long())
    assert_equal(batched, expected.view(2, 3, 96))
    assert_equal(layer.moe(x, weights, ids, out=x), expected)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_masked_views_and_types_change_nothing(device, dtype):
    layer = random_layer(("mxfp4", "fp8"), 3, 96, 32, device)
    x, counts = randn(3, 5, 96, device=device), torch.full((3,), 5, device=device)
    expected = layer.masked(x, counts).to(dtype)
    turned = x.to(dtype).transpose(0, 1).contiguous().transpose(0, 1)
    assert_equal(layer.masked(turned, counts, out=turned), expected)


def test_the_projections_may_differ_in_format(device):
    first = random_layer(("mxfp4", "fp8"), 3, 128, 64, device)
    x, routing = randn(30, 128, device=device), random_routing(30, 3, 2, device)
    for pairing in [("nvfp4", "bf16"), ("fp8", "bf16")]:
        second = random_layer(pairing, 3, 128, 64, device)
        got = bs.moe(x, first.packed[0], second.packed[1], *routing)
        quantized = bs.quantize_fp8(x, pow2_scales=True)
        assert error(got, bs.reference.moe(quantized, first.gate_up, second.down, *routing)) < 5e-3


@main_pairings
def test_gpt_oss_at_full_width(auto_device, pairing):
    layer = random_layer(
        pairing, 2, 2880, 2880, auto_device, "interleaved", True, activation=GPT_OSS
    )
    layer.check(randn(9, 2880, device=auto_device), *random_routing(9, 2, 2, auto_device))


@pytest.mark.parametrize("tokens", [2, 300])
def test_v4_pro_at_full_width(gpu, tokens):
    layer = random_layer(("mxfp4", "fp8"), 2, 7168, 3072, gpu, activation=bs.SwiGLU(10.0))
    layer.check(randn(tokens, 7168, device=gpu), *random_routing(tokens, 2, 2, gpu))
