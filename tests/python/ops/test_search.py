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
    ("quantize_nvfp4", {"global_scale": 1e37}),
]
CODES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


@pytest.fixture(params=RULES, ids=lambda rule: "-".join(map(str, [rule[0], *rule[1].values()])))
def rule(request):
    """A searching quantizer, and its reference."""
    name, options = request.param
    return [functools.partial(getattr(m, name), search=True, **options) for m in (bs, bs.reference)]


def assert_follows(rule, x, importance=None):
    on_host = None if importance is None else importance.cpu()
    assert_same_bytes(rule[0](x, importance=importance), rule[1](x.cpu(), importance=on_host))


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("shape", [(32,), (2, 5, 1056), (0, 64), (3, 0)])
def test_random_values_give_the_reference_bytes(device, rule, dtype, shape):
    x = (torch.randn(shape, device=device) * torch.randn(shape, device=device).exp()).to(dtype)
    assert_follows(rule, x)
    assert_follows(rule, x, (torch.rand(2 * shape[-1], device=device) ** 12).to(dtype)[::2])


def test_values_and_importance_of_every_size_give_the_reference_bytes(device, rule):
    largest = every_pattern(torch.bfloat16, device)[::97, None].float()
    x = largest * torch.rand(len(largest), 32, device=device)
    assert_follows(rule, x)
    for factor in (1e-42, 3e38):
        assert_follows(rule, x, torch.rand(32, device=device) * factor)


@pytest.mark.parametrize("power", [0, 2, 20])
def test_no_scale_of_the_format_has_a_smaller_error(device, format, power):
    """Rows reach down to where NVFP4's scales are subnormal, or zero."""
    x = torch.randn(48, 128) * torch.randn(48, 128).exp() * 2.0 ** -(torch.arange(48)[:, None] / 2)
    importance = torch.rand(128) ** power
    q = QUANTIZE[format](x.to(device), importance=importance.to(device)).to("cpu")

    def errors(misses):
        return (misses**2 * importance).unflatten(-1, (-1, q.block[1])).sum(-1)

    scales = torch.arange(127 if format == "nvfp4" else 255, dtype=torch.uint8).view(q.scales.dtype)
    steps = scales.double() * (1 if q.global_scale is None else q.global_scale.double())
    misses = (x.abs()[..., None] - steps[:, None, None, None] * CODES).abs().amin(-1)
    least = errors(misses).amin(0)
    torch.testing.assert_close(errors(bs.reference.dequantize(q) - x), least, rtol=1e-4, atol=0)
    assert least.sum() < errors(bs.reference.dequantize(QUANTIZE[format](x)) - x).sum()


def test_a_known_block_of_each_format(device):
    # Under the plain scale of 1, the fives become fours. A scale of 1.25 holds them.
    x = torch.tensor([6.0] + [5.0] * 15, device=device)
    values = bs.quantize_nvfp4(x, global_scale=1.0, importance=(x == 5).float()).dequantize()
    assert values.tolist() == [5.0] * 16
    x = torch.tensor([6.5] + [0.5] * 31, device=device)
    assert bs.quantize_mxfp4(x).dequantize().tolist() == [6.0] + [0.0] * 31
    assert bs.quantize_mxfp4(x, search=True).dequantize().tolist() == [6.0] + [0.5] * 31


def test_where_nothing_is_gained_the_plain_bytes_stay(device, format):
    x, quantize = randn(8, 64, device=device), QUANTIZE[format]
    assert_same_bytes(quantize(x, importance=torch.zeros(64, device=device)), quantize(x))
    assert_same_bytes(quantize(x * 0, search=True), quantize(x * 0))
    exact = bs.quantize_mxfp4(x).dequantize()
    assert_same_bytes(bs.quantize_mxfp4(exact, search=True), bs.quantize_mxfp4(exact))


def test_even_importance_is_the_plain_search(device, format):
    x, quantize = randn(8, 64, device=device), QUANTIZE[format]
    even = torch.full((64,), 0.25, device=device)
    assert_same_bytes(quantize(x, importance=even), quantize(x, search=True))


@pytest.mark.parametrize("bad", [NAN, INF, -1.0])
def test_a_bad_importance_marks_its_blocks_alone(device, format, bad):
    x, importance = randn(4, 96, device=device), torch.rand(96, device=device)
    clean = QUANTIZE[format](x, importance=importance)
    importance[40] = bad
    q = QUANTIZE[format](x, importance=importance)
    assert_same_bytes(q, getattr(bs.reference, f"quantize_{format}")(x, importance=importance))
    expected = scale_bytes(clean).clone()
    expected[:, 40 // q.block[1]] = 0x7F if format == "nvfp4" else 0xFF
    assert_equal(scale_bytes(q), expected)
    with pytest.raises(ValueError, match="NaN"):
        bs.pack(q)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"search": "yes"}, "search must be one of"),
        ({"importance": torch.ones(32)}, r"importance must have shape \[64\]"),
        ({"importance": torch.ones(2, 64)}, r"importance must have shape \[64\]"),
        ({"importance": torch.ones(64).long()}, "importance must be a tensor of"),
        ({"importance": [1.0] * 64}, "importance must be a tensor of"),
    ],
)
def test_bad_arguments_are_named(format, options, message):
    with pytest.raises(ValueError, match=f"quantize_{format}: {message}"):
        QUANTIZE[format](torch.ones(2, 64), **options)
