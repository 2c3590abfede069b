"""Agreement with code that we did not write. docs/formats.md says where recipes differ."""

import ml_dtypes
import numpy as np
import pytest
import torch

import blockscale as bs
from support.common import assert_equal, every_pattern, randn, scale_bytes


def torchao(module):
    return pytest.importorskip(f"torchao.prototype.mx_formats.{module}")


def foreign_bytes(values, dtype):
    return torch.from_numpy(values.float().cpu().numpy().astype(dtype).view(np.uint8))


def under(largest, device):
    """Every bfloat16 up to `largest`, in blocks that also hold it; and float32 values between."""
    values = every_pattern(torch.bfloat16, device).float()
    values = torch.cat([values.nan_to_num(0), torch.randn(2**16, device=device) * largest / 3])
    return torch.stack([values.clamp(-largest, largest), torch.full_like(values, largest)], 1).view(
        -1, 128
    )


def test_e4m3_casts_equal_ml_dtypes(device):
    x = under(448, device)
    assert_equal(
        bs.quantize_fp8(x).data.view(torch.uint8).cpu(), foreign_bytes(x, ml_dtypes.float8_e4m3fn)
    )


def test_e2m1_casts_equal_ml_dtypes(device):
    x = under(6, device)
    codes = foreign_bytes(x, ml_dtypes.float4_e2m1fn)
    for q in (bs.quantize_mxfp4(x), bs.quantize_nvfp4(x, global_scale=1.0)):
        assert_equal(q.data.cpu(), codes[:, 0::2] | codes[:, 1::2] << 4)


def test_nvfp4_scale_casts_equal_ml_dtypes(device):
    scales = (
        every_pattern(torch.bfloat16, device).float().nan_to_num(0).abs().clamp(max=448)[:, None]
    )
    q = bs.quantize_nvfp4((6 * scales).expand(-1, 16), global_scale=1.0)
    assert_equal(scale_bytes(q).cpu(), foreign_bytes(scales, ml_dtypes.float8_e4m3fn))


def test_decoded_values_equal_ml_dtypes(device):
    every = np.arange(256, dtype=np.uint8)
    codes = torch.from_numpy(every).to(device)[:, None]
    one = torch.full_like(codes, 127)
    cases = [
        (
            bs.QTensor("fp8", codes.view(torch.float8_e4m3fn), one),
            every.view(ml_dtypes.float8_e4m3fn),
        ),
        (bs.QTensor("mxfp4", codes.repeat(1, 16), one), (every & 15).view(ml_dtypes.float4_e2m1fn)),
        (
            bs.QTensor("mxfp4", codes.new_full((256, 16), 2), codes),
            every.view(ml_dtypes.float8_e8m0fnu),
        ),
    ]
    for q, expected in cases:
        assert_equal(q.dequantize()[:, 0].cpu(), torch.from_numpy(expected.astype(np.float32)))


@pytest.mark.parametrize("shape", [(1, 3), (128, 4), (129, 448), (300, 67)])
def test_the_swizzle_equals_torchaos(auto_device, shape):
    scales = torch.randint(256, shape, dtype=torch.uint8)
    expected = torchao("utils").to_blocked(scales).flatten()
    assert_equal(bs.swizzle_scales(scales.to(auto_device)).flatten().cpu(), expected)


@pytest.mark.parametrize(("rounding", "mode"), [("floor", "FLOOR"), ("ceil", "RCEIL")])
def test_the_mxfp4_rules_equal_torchaos(device, rounding, mode):
    x = randn(512, 1024, device="cpu") * torch.randint(-40, 40, (512, 1)).bfloat16().exp2()
    mode = torchao("config").ScaleCalculationMode[mode]
    scales, data = torchao("mx_tensor").to_mx(x, torch.float4_e2m1fn_x2, 32, mode)
    q = bs.quantize_mxfp4(x.to(device), scale_rounding=rounding).to("cpu")
    assert_equal(scale_bytes(q), scales.view(torch.uint8))
    assert_equal(q.data, data.view(torch.uint8))


def test_nvfp4_values_equal_torchaos(device):
    module = torchao("nvfp4_tensor")
    x = torch.randn(256, 1024)
    q = bs.quantize_nvfp4(x.to(device)).to("cpu")
    assert_equal(q.global_scale, module.per_tensor_amax_to_scale(x.abs().max()))
    # The recipes multiply and divide in other orders, which a power of two makes immaterial.
    for scale, share in ((torch.tensor(2.0**-9), 0), (q.global_scale, 1e-4)):
        theirs = module.NVFP4Tensor.to_nvfp4(x, per_tensor_scale=scale).dequantize(torch.float32)
        ours = bs.quantize_nvfp4(x.to(device), global_scale=scale.to(device)).dequantize().cpu()
        assert (
            ~torch.isclose(ours, theirs, rtol=2e-7 if share else 0, atol=0)
        ).float().mean() <= share
