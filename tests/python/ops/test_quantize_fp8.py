import pytest
import torch

import blockscale as bs
from support.common import (
    FLOAT_TYPES,
    INF,
    NAN,
    assert_equal,
    assert_same_bytes,
    every_pattern,
    randn,
)


@pytest.fixture(params=[(1, 128), (128, 128), (1, 32), (32, 32)], ids=str)
def block(request):
    return request.param


def assert_follows(x, **options):
    assert_same_bytes(bs.quantize_fp8(x, **options), bs.reference.quantize_fp8(x.cpu(), **options))


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("pow2_scales", [False, True])
def test_any_shape_gives_the_reference_bytes(device, block, dtype, pow2_scales):
    shapes = [
        (1, 1),
        (3, 7168),
        (576, 192),
        (129, 131),
        (2, 3, 70, 272),
        (3, 130, 40),
        (0, 64),
        (0, 5, 64),
        (2, 0, 64),
        (3, 0),
    ]
    for shape in shapes:
        x = torch.randn(shape, device=device) * torch.randn(shape, device=device).mul(2).exp()
        assert_follows(x.to(dtype), block=block, pow2_scales=pow2_scales)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "options",
    [{}, {"pow2_scales": True}, {"amax_floor": 0}, {"amax_floor": 0, "pow2_scales": True}],
    ids=str,
)
def test_every_bit_pattern_gives_the_reference_bytes(device, dtype, options):
    values = every_pattern(dtype, device)
    assert_follows(values.view(-1, 128), **options)
    assert_follows(values.view(-1, 256), block=(32, 32), **options)
    # Each value as its block's largest, over smaller ones; then under 448, for the ties.
    assert_follows(
        (values[:, None].float() * torch.linspace(-1, 1, 32, device=device)).to(dtype),
        block=(1, 32),
        **options,
    )
    small = values.nan_to_num(0).clamp(-448, 448).view(-1, 1)
    assert_follows(torch.cat([small, torch.full_like(small, 448)], 1).view(-1, 128), **options)


def test_the_scale_rule(device):
    x = torch.tensor([[0.0], [448], [449], [3]], device=device).repeat(1, 128)
    assert_equal(
        bs.quantize_fp8(x, amax_floor=1e-4).scales.cpu(),
        torch.tensor([[1e-4], [448], [449], [3]]) / 448,
    )
    assert bs.quantize_fp8(x, pow2_scales=True, amax_floor=7).scales[:, 0].tolist() == [
        2**-6,
        1,
        2,
        2**-6,
    ]
    assert bs.quantize_fp8(x[1]).scales.tolist() == [1]


def test_zero_and_tiny_blocks_stay_finite(device, block):
    x = torch.zeros(3, 128, dtype=torch.bfloat16, device=device)
    x[1], x[2, 0] = 448, 2.0**-123
    for rows in (x, x[:1], x[2:]):
        for floor in (1e-10, 0):
            values = bs.quantize_fp8(rows, block=block, amax_floor=floor).dequantize()
            assert values.isfinite().all()
            assert not values[rows == 0].any()


@pytest.mark.parametrize("bad", [NAN, -INF])
def test_a_bad_value_marks_only_its_block(device, block, bad):
    x = randn(200, 384, device=device)
    expected = bs.quantize_fp8(x, block=block)
    x[130, 200] = bad
    row, column = 130 // block[0], 200 // block[1]
    expected.scales.view(torch.int32)[row, column] = 0x7FC00000
    expected.data.view(torch.uint8).split(block[0])[row].split(block[1], 1)[column].zero_()
    assert_same_bytes(bs.quantize_fp8(x, block=block), expected)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_views_are_read_like_copies(device, block, dtype):
    buffer = torch.empty(2, 40, 2112, dtype=dtype, device=device)
    for view in (
        buffer[0, :3, :1536],
        buffer[0, :3, :1552],
        buffer[0, :, 1:200],
        buffer[:, :33, :64],
        buffer[..., :70].mT,
    ):
        buffer.fill_(NAN)
        assert_follows(view.normal_(), block=block)
