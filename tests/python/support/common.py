import math

import torch

import blockscale as bs

BLOCK = {"nvfp4": 16, "mxfp4": 32}
UNIT_SCALE = {"nvfp4": 0x38, "mxfp4": 127}
QUANTIZE = {"nvfp4": bs.quantize_nvfp4, "mxfp4": bs.quantize_mxfp4}
FLOAT_TYPES = [torch.bfloat16, torch.float16, torch.float32]
FP8 = torch.float8_e4m3fn
FP8_BLOCKS = [(1, 128), (128, 128), (1, 32), (32, 32)]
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


def small_integers(*shape, device):
    """FP8 tensor cores sum these without loss, so tests of them can be as tight as any."""
    return torch.randint(-2, 3, shape, device=device).float()


def exact_floats(*shape, device, dtype=torch.bfloat16):
    """Small integers under a power of two for each 512 columns, which FP8 holds exactly."""
    *leading, columns = shape
    powers = 2.0 ** torch.randint(-3, 4, (*leading, -(-columns // 512)), device=device)
    values = small_integers(*shape, device=device)
    return (values * powers.repeat_interleave(512, -1)[..., :columns]).to(dtype)


def random_fp8(*shape, device, block=(1, 128), e8m0=False):
    """Small integers as codes, random block scales, and a global scale for each row."""
    *leading, rows, columns = shape
    size = (*leading, -(-rows // block[0]), -(-columns // block[1]))
    scales = torch.rand(size, device=device) * 4 + 0.25
    if e8m0:
        scales = torch.randint(125, 129, size, dtype=torch.uint8, device=device)
    data = small_integers(*shape, device=device).to(FP8)
    return bs.QTensor(
        "fp8", data, scales, (torch.rand(shape[:-1], device=device) + 0.5) / 16, block
    )


def unit_fp8(*shape, device, block=(1, 128)):
    """All values are 1."""
    q = random_fp8(*shape, device=device, block=block)
    return bs.QTensor(
        "fp8", torch.ones(shape, device=device).to(FP8), q.scales.fill_(1), None, block
    )


def random_weight(format, *shape, device):
    if format == "fp8":
        return random_fp8(*shape, device=device, block=(128, 128))
    return random_fp4(format, *shape, device=device)


def unit_weight(format, *shape, device):
    if format == "fp8":
        return unit_fp8(*shape, device=device, block=(128, 128))
    q = unit_fp4(format, math.prod(shape[:-1]), shape[-1], device)
    return bs.QTensor(format, *(torch.unflatten(t, 0, shape[:-1]) for t in (q.data, q.scales)))


def inside(tensor, stride, offset, fill=NAN):
    """A copy with that row stride, in a buffer that is otherwise `fill`."""
    rows, columns = tensor.shape
    buffer = tensor.new_full((offset + (rows + 300) * stride,), fill)
    return buffer.as_strided((rows, columns), (stride, 1), offset).copy_(tensor), buffer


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


def magnitudes(q):
    if isinstance(q, torch.Tensor):
        return q.abs()
    data = (q.data.view(torch.uint8) & (0x7F if q.format == "fp8" else 0x77)).view(q.data.dtype)
    return bs.QTensor(q.format, data, q.scales, q.global_scale, q.block)


def assert_product(got, x, w, *, bias=None, alpha=1.0, input_format=None):
    expected = bs.reference.linear(x, w, bias=bias, alpha=alpha, input_format=input_format)
    values = x.double() if isinstance(x, torch.Tensor) else bs.reference.dequantize(x)
    terms = values.abs() @ bs.reference.dequantize(w).abs().T * abs(float(alpha))
    assert_sums(got, expected, terms)


def assert_sums(got, expected, terms):
    """Each element is within one rounding to its type, and float32's error in its sum's terms."""
    assert got.shape == expected.shape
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
