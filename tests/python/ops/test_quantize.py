import functools

import pytest
import torch

import blockscale as bs
from support.common import (
    FLOAT_TYPES,
    INF,
    NAN,
    QUANTIZE,
    assert_equal,
    assert_same_bytes,
    every_pattern,
    randn,
    scale_bytes,
)

RULES = [
    ("quantize_mxfp4", {}),
    ("quantize_mxfp4", {"scale_rounding": "floor"}),
    ("quantize_nvfp4", {}),
    ("quantize_nvfp4", {"global_scale": "row", "divisor": 6 * 256}),
    ("quantize_nvfp4", {"global_scale": 1.0}),
    ("quantize_nvfp4", {"global_scale": 3e-39}),
]


@pytest.fixture(params=RULES, ids=lambda rule: "-".join(map(str, [rule[0], *rule[1].values()])))
def rule(request):
    """A quantizer, and its reference."""
    name, options = request.param
    return [functools.partial(getattr(module, name), **options) for module in (bs, bs.reference)]


def assert_follows(rule, x):
    assert_same_bytes(rule[0](x), rule[1](x.cpu()))


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize(
    "shape",
    [
        (32,),
        (3, 96),
        (2, 5, 7168),
        (1100, 4128),
        (2, 20000),
        (2, 40000),
        (0, 64),
        (2, 0, 32),
        (3, 0),
    ],
)
def test_random_values_give_the_reference_bytes(device, rule, dtype, shape):
    assert_follows(
        rule,
        (torch.randn(shape, device=device) * torch.randn(shape, device=device).exp()).to(dtype),
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_bit_pattern_gives_the_reference_bytes(device, rule, dtype):
    values = every_pattern(dtype, device)
    assert_follows(rule, values.view(-1, 128))
    assert_follows(rule, values[torch.randperm(2**16)].view(-1, 32))
    # Each value as its block's largest, over smaller ones; then under a largest of 6, for the ties.
    fractions = torch.linspace(-1, 1, 32, device=device)
    assert_follows(rule, (values[:, None].float() * fractions).to(dtype))
    small = values.nan_to_num(0).clamp(-6, 6).view(-1, 1)
    assert_follows(rule, torch.cat([small, torch.full_like(small, 6)], 1).view(-1, 32))


def test_float32_neighbours_of_the_ties(device, rule):
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6], device=device)
    near = (
        ties.view(torch.int32) + torch.arange(-2, 2, dtype=torch.int32, device=device)[:, None]
    ).view(torch.float32)
    powers = torch.arange(-149, 126, dtype=torch.float64, device=device).exp2()
    assert_follows(rule, (near.repeat(1, 4) * powers[:, None, None]).float())


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_views_are_read_like_copies(device, rule, dtype):
    buffer = torch.full((4, 2112), NAN, dtype=dtype, device=device)
    for view in (
        buffer[:3, :1536],
        buffer[:3, 1:1537],
        buffer[:, 0:128:2],
        buffer[:1, :64].expand(3, 64),
    ):
        buffer.fill_(NAN)
        view[: 1 if view.stride(0) == 0 else None].normal_()
        assert_same_bytes(rule[0](view), rule[0](view.contiguous()))


@pytest.mark.parametrize("dimensions", [0, 1, 2])
def test_a_given_global_scale_may_be_any_prefix(device, dimensions):
    x, scale = randn(3, 5, 64, device=device), torch.rand((3, 5)[:dimensions], device=device) / 100
    assert_same_bytes(
        bs.quantize_nvfp4(x, global_scale=scale), bs.reference.quantize_nvfp4(x, global_scale=scale)
    )


def test_zero_and_tiny_blocks_stay_finite(device, rule):
    x = torch.zeros(3, 128, dtype=torch.bfloat16, device=device)
    x[1], x[2, 0] = 448, 2.0**-123
    for rows in (x, x[:1], x[2:]):
        values = rule[0](rows).dequantize()
        assert values.isfinite().all()
        assert not values[rows == 0].any()


def test_nvfp4_saturates(device):
    q = bs.quantize_nvfp4(torch.full((16,), 6000.0, device=device), global_scale=1.0)
    assert scale_bytes(q).tolist() == [0x7E]
    assert q.dequantize().unique().tolist() == [2688]


@pytest.mark.parametrize(("rounding", "expected"), [("ceil", [6, 8]), ("floor", [6, 6])])
def test_the_mxfp4_scale_rules(device, rounding, expected):
    x = torch.tensor([[5.5], [7.0]], device=device).repeat(1, 32)
    assert bs.quantize_mxfp4(x, scale_rounding=rounding).dequantize()[:, 0].tolist() == expected


def test_a_negative_value_that_rounds_to_zero_keeps_its_sign(device, format):
    assert QUANTIZE[format](
        torch.tensor([6, -0.01] * 16, device=device)
    ).data.unique().tolist() == [0x87]


@pytest.mark.parametrize("bad", [NAN, INF, -INF])
def test_a_bad_value_marks_only_its_block(device, format, bad):
    x = randn(4, 128, device=device)
    x[3, 40] = 0
    expected = QUANTIZE[format](x)
    x[3, 40] = bad
    size = expected.block[1]
    scale_bytes(expected)[3, 40 // size] = {"nvfp4": 0x7F, "mxfp4": 0xFF}[format]
    expected.data.view(4, -1, size // 2)[3, 40 // size] = 0
    assert_same_bytes(QUANTIZE[format](x), expected)


def test_quantized_values_quantize_to_themselves(device):
    values = bs.quantize_mxfp4(randn(8, 256, device=device)).dequantize()
    assert_equal(bs.quantize_mxfp4(values).dequantize(), values)
