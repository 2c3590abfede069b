import pytest
import torch

import blockscale as bs
from support.common import FLOAT_TYPES, assert_equal, random_fp4, scale_bytes, unit_fp4


def assert_matches_the_reference(q):
    expected = bs.reference.dequantize(q)
    assert_equal(q.dequantize(torch.float64), expected)
    for dtype in FLOAT_TYPES:
        assert_equal(q.dequantize(dtype), expected.float().to(dtype))


def test_every_fp4_code_under_every_scale(device, format):
    q = unit_fp4(format, 256, 512, device)
    q.data[:] = torch.arange(256, device=device)
    scale_bytes(q)[:] = torch.arange(256, device=device)[:, None]
    assert_matches_the_reference(q)


def test_every_fp8_code_under_every_scale_byte(device):
    codes = torch.arange(256, dtype=torch.uint8, device=device).repeat(256, 1)
    assert_matches_the_reference(bs.QTensor("fp8", codes.view(torch.float8_e4m3fn), codes.T[:, :2]))


@pytest.mark.parametrize("shape", [(64,), (3, 5, 96), (0, 32), (2, 0)])
def test_fp4_with_any_global_scale_and_strides(device, format, shape):
    q = random_fp4(format, *shape, device=device)
    data = torch.nn.functional.pad(q.data, (1, 2))[..., 1:-2]
    scales = scale_bytes(q).repeat_interleave(2, -1)[..., ::2]
    for dimensions in range(len(shape)):
        assert_matches_the_reference(
            bs.QTensor(format, data, scales, torch.rand(shape[:dimensions], device=device))
        )


@pytest.mark.parametrize("block", [(1, 128), (128, 128), (1, 32), (32, 32)], ids=str)
@pytest.mark.parametrize("shape", [(576, 192), (3, 130, 131), (2, 2, 1, 7), (0, 4, 16)])
def test_fp8_with_any_block_and_strides(device, block, shape):
    q = bs.quantize_fp8(torch.randn(shape, device=device), block=block)
    assert_matches_the_reference(q)
    powers = torch.randint(-3, 3, shape[:1], device=device).float().exp2()
    assert_matches_the_reference(
        bs.QTensor("fp8", q.data, q.scales.mT.contiguous().mT, powers, block)
    )


def test_offsets_reach_beyond_4_gib(gpu):
    x = torch.ones(2**19 + 128, 8192, dtype=torch.bfloat16, device=gpu)
    x[-1, -128:] = 2
    for quantize in (
        bs.quantize_fp8,
        lambda x: bs.quantize_fp8(x, block=(128, 128)),
        lambda x: bs.rmsnorm_quantize_fp8(x, None)[0],
    ):
        values = quantize(x).dequantize(torch.bfloat16)
        assert values[:-1].aminmax() == (1, 1)
        assert values[-1, -1] == 2 * values[-1, 0] > 1.9
        del values
