import torch

import blockscale as bs

BLOCK = {"nvfp4": 16, "mxfp4": 32}
UNIT_SCALE = {"nvfp4": 0x38, "mxfp4": 127}
QUANTIZE = {"nvfp4": bs.quantize_nvfp4, "mxfp4": bs.quantize_mxfp4}
FLOAT_TYPES = [torch.bfloat16, torch.float16, torch.float32]
NAN = float("nan")
INF = float("inf")


def randn(*shape, device, dtype=torch.bfloat16):
    return torch.randn(shape, device=device).to(dtype)


def every_pattern(dtype, device):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(dtype)


def random_fp4(format, *shape, device):
    """Random codes, block scales over four octaves, and a global scale for each row."""
    *leading, columns = shape
    low, high = (0x28, 0x48) if format == "nvfp4" else (125, 129)
    data = torch.randint(256, (*leading, columns // 2), dtype=torch.uint8, device=device)
    scales = torch.randint(
        low, high, (*leading, columns // BLOCK[format]), dtype=torch.uint8, device=device
    )
    return bs.QTensor(format, data, scales, (torch.rand(leading, device=device) + 0.5) / 16)


def unit_fp4(format, rows, columns, device):
    """All values are 1."""
    data = torch.full((rows, columns // 2), 0x22, dtype=torch.uint8, device=device)
    return bs.QTensor(
        format, data, data.new_full((rows, columns // BLOCK[format]), UNIT_SCALE[format])
    )


def scale_bytes(q):
    return q.scales.view(torch.int32 if q.scales.dtype == torch.float32 else torch.uint8)


def assert_equal(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


def assert_same_bytes(got, expected):
    assert (got.format, got.block, got.scales.dtype) == (
        expected.format,
        expected.block,
        expected.scales.dtype,
    )
    assert_equal(scale_bytes(got).cpu(), scale_bytes(expected).cpu())
    assert_equal(got.data.view(torch.uint8).cpu(), expected.data.view(torch.uint8).cpu())
    assert (got.global_scale is None) == (expected.global_scale is None)
    if got.global_scale is not None:
        assert_equal(got.global_scale.cpu(), expected.global_scale.cpu())


def assert_product(got, x, w, *, bias=None, alpha=1.0, input_format="bf16"):
    """Each element is within one rounding to its type, and float32's error in its sum's terms."""
    expected = bs.reference.linear(x, w, bias=bias, alpha=alpha, input_format=input_format)
    assert got.shape == expected.shape
    values = x.double() if isinstance(x, torch.Tensor) else bs.reference.dequantize(x)
    terms = values.abs() @ bs.reference.dequantize(w).abs().T * abs(float(alpha))
    kind = torch.finfo(got.dtype)
    allowed = 1e-6 * terms + kind.eps * (0.501 * expected.abs() + kind.smallest_normal)
    wrong = ~((got.double() - expected).abs() <= allowed)
    assert not wrong.any(), (
        f"at {wrong.nonzero()[:4].tolist()}: {got[wrong][:4]}, not {expected[wrong][:4]}"
    )


def capture(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result
