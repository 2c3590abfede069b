import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import blockscale as bs
from support.common import (
    BLOCK,
    FLOAT_TYPES,
    INF,
    NAN,
    QUANTIZE,
    assert_equal,
    assert_product,
    randn,
    random_fp4,
    random_fp8,
    random_weight,
    scale_bytes,
    unit_fp4,
)

F32 = torch.float32


@pytest.fixture(params=["packed", "plain"])
def prepare(request):
    return bs.pack if request.param == "packed" else lambda w: w


@settings(max_examples=40)
@given(
    m=st.integers(1, 300),
    n=st.integers(1, 400),
    blocks=st.integers(1, 50),
    dtype=st.sampled_from(FLOAT_TYPES),
)
def test_any_shape_matches_the_reference(device, format, prepare, m, n, blocks, dtype):
    k = blocks * BLOCK[format]
    x, w, bias = (
        randn(m, k, device=device),
        random_fp4(format, n, k, device=device),
        randn(n, device=device),
    )
    assert_product(bs.linear(x, prepare(w), bias=bias, out_dtype=dtype), x, w, bias=bias)


@pytest.mark.parametrize(
    ("n", "k"), [(520, 4128), (1536, 2048), (4104, 1056), (7168, 1024), (17000, 288)]
)
def test_every_tile_and_split_matches_the_reference(gpu, format, n, k):
    w, bias = random_fp4(format, n, k, device=gpu), randn(n, device=gpu)
    packed = bs.pack(w)
    for m in [*range(1, 280, 7), 384, 513, 640, 1025, 1536, 2049, 4097]:
        x = randn(m, k, device=gpu)
        assert_product(bs.linear(x, packed, bias=bias), x, w, bias=bias)
        xq = bs.quantize_nvfp4(x, global_scale="row")
        assert_product(bs.linear(xq, packed, out_dtype=F32), xq, w)


@pytest.mark.parametrize(("x_type", "bias_type"), list(itertools.product(FLOAT_TYPES, repeat=2)))
def test_floats_are_rounded_to_bfloat16_and_keep_their_type(device, format, x_type, bias_type):
    x, bias = (
        randn(2, 3, 96, device=device, dtype=x_type),
        randn(70, device=device, dtype=bias_type),
    )
    w = random_fp4(format, 70, 96, device=device)
    y = bs.linear(x, bs.pack(w), bias=bias, alpha=-0.37)
    assert y.dtype == x_type
    assert_product(y, x, w, bias=bias, alpha=-0.37)
    assert_product(bs.linear(x[0, 0], w), x[0, 0], w)


@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 32, 32), (4, 128, 64), (33, 232, 464), (200, 512, 2048)]
)
@pytest.mark.parametrize("alpha", [1.0, 4.6e-5])
def test_nvfp4_times_nvfp4_with_alpha(device, prepare, m, n, k, alpha):
    x, w = random_fp4("nvfp4", m, k, device=device), random_fp4("nvfp4", n, k, device=device)
    for q in (x, w):
        scale_bytes(q).random_(0, 0x7F)
    for factor in (alpha, torch.tensor([alpha], device=device)):
        y = bs.linear(x, prepare(w), alpha=factor)
        assert y.dtype == torch.bfloat16
        assert_product(y, x, w, alpha=alpha)


@pytest.mark.parametrize("x_format", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("scale_dimensions", [0, 1, 2])
def test_quantized_x_is_used_as_it_is(device, format, x_format, scale_dimensions):
    x, w = (
        random_fp4(x_format, 3, 5, 128, device=device),
        random_fp4(format, 40, 128, device=device),
    )
    x = bs.QTensor(x_format, x.data, x.scales, torch.rand((3, 5)[:scale_dimensions], device=device))
    assert_product(bs.linear(x, bs.pack(w, input_format="nvfp4"), out_dtype=F32), x, w)


def test_input_format_nvfp4_quantizes_each_row(device, format):
    x, w = randn(9, 256, device=device, dtype=F32), random_fp4(format, 64, 256, device=device)
    y = bs.linear(x, bs.pack(w, input_format="nvfp4"))
    assert y.dtype == F32
    assert_product(y, x, w, input_format="nvfp4")


@pytest.mark.parametrize(
    ("format", "scales"),
    [
        ("nvfp4", [byte for byte in range(256) if byte & 0x7F != 0x7F]),
        ("mxfp4", range(2, 253)),
        ("mxfp4", range(9, 136)),
    ],
)
@pytest.mark.parametrize("tokens", [1, 64])
def test_every_code_times_every_scale_is_exact(device, prepare, format, scales, tokens):
    scales = torch.tensor(scales, dtype=torch.uint8, device=device)
    codes = (torch.arange(16, device=device)[:, None] + torch.arange(64, device=device)) % 16
    data = (codes[:, 0::2] | codes[:, 1::2] << 4).to(torch.uint8).repeat(len(scales), 1)
    columns = [scales.roll(7 * block).repeat_interleave(16) for block in range(64 // BLOCK[format])]
    w = bs.QTensor(format, data, torch.stack(columns, 1))
    prepared = prepare(w)
    identity = torch.eye(64, dtype=torch.bfloat16, device=device)
    for dtype in (F32, torch.bfloat16):
        y = torch.cat([bs.linear(x, prepared, out_dtype=dtype) for x in identity.split(tokens)])
        assert_equal(y.double().T, bs.reference.dequantize(w))


@pytest.mark.parametrize("k", [7168, 16384])
@pytest.mark.parametrize("positive", [False, True])
def test_float32_results_are_within_2e_minus_5(device, format, k, positive):
    rows = 7168 if device == "cuda" else 64
    w = torch.randn(rows, k, device=device)
    w = QUANTIZE[format](w.abs() if positive else w)
    packed = bs.pack(w)
    for m in (1, 128, 4096) if device == "cuda" else (1, 40):
        x = randn(m, k, device=device)
        x = x.abs() if positive else x
        expected = bs.reference.linear(x, w)
        assert (bs.linear(x, packed, out_dtype=F32) - expected).norm() < 2e-5 * expected.norm()


@pytest.mark.parametrize("m", [3, 300])
def test_a_long_float32_sum_adds_its_bias_once(device, format, m):
    x, w = randn(m, 15008, device=device), random_fp4(format, 67, 15008, device=device)
    bias, out = randn(67, device=device), torch.full((m, 67), NAN, device=device)
    assert_product(
        bs.linear(x, bs.pack(w), bias=bias, alpha=0.5, out=out), x, w, bias=bias, alpha=0.5
    )


def test_zero_blocks_stay_zero(device, format):
    x = torch.zeros(2, 128, dtype=torch.bfloat16, device=device)
    w = bs.pack(unit_fp4(format, 8, 128, device))
    assert not bs.linear(QUANTIZE[format](x), w).any()
    x[1] = 448
    value = {"nvfp4": 448, "mxfp4": 512}[format]
    assert bs.linear(QUANTIZE[format](x), w)[:, 0].tolist() == [0, 128 * value]


def test_extreme_weight_scales(device, prepare):
    w = unit_fp4("nvfp4", 128, 128, device)
    scale_bytes(w)[:4] = torch.tensor([[0x00], [0x01], [0x08], [0x7E]], dtype=torch.uint8)
    assert bs.linear(torch.ones(128, device=device), prepare(w))[:4].tolist() == [0, 0.25, 2, 57344]


def test_an_extreme_mxfp4_span_loses_nothing(device):
    w = unit_fp4("mxfp4", 1, 64, device)
    scale_bytes(w)[0] = torch.tensor([100, 130], dtype=torch.uint8)
    packed = bs.pack(w, input_format="fastest")
    assert packed.input_format == "bf16"
    assert bs.linear((torch.arange(64, device=device) < 32).float(), packed).item() == 32 * 2.0**-27
    with pytest.raises(ValueError, match="fp8"):
        bs.pack(w, input_format="fp8")


def test_long_sums(device, format):
    x = torch.ones(4096 if device == "cuda" else 20, 16384, dtype=torch.bfloat16, device=device)
    assert (
        bs.linear(x, bs.pack(unit_fp4(format, 128, 16384, device)), out_dtype=F32) == 16384
    ).all()


def test_shard_shapes(device, prepare):
    y = bs.linear(torch.ones(3, 464, device=device), prepare(unit_fp4("nvfp4", 232, 464, device)))
    assert_equal(y, torch.full((3, 232), 464.0, device=device))


@pytest.mark.parametrize("bad", [NAN, INF])
def test_one_bad_row_harms_no_other(device, format, bad):
    x, w = randn(4, 128, device=device), bs.pack(random_fp4(format, 72, 128, device=device))
    spoiled = x.clone()
    x[3], spoiled[3] = 0, bad
    for convert in (torch.clone, QUANTIZE[format]):
        y = bs.linear(convert(spoiled), w)
        assert_equal(y[:3], bs.linear(convert(x), w)[:3])
        assert not y[3].isfinite().any()


def test_a_nan_scale_in_a_plain_weight_gives_nan(device, format):
    w = unit_fp4(format, 3, 64, device)
    scale_bytes(w)[1, 1] = 0xFF
    assert_equal(bs.linear(torch.ones(64, device=device), w).cpu(), torch.tensor([64, NAN, 64]))


@pytest.mark.parametrize(("m", "n", "k"), [(0, 64, 64), (3, 0, 64), (3, 64, 0), (0, 0, 0)])
def test_empty_dimensions(device, format, prepare, m, n, k):
    w, bias = prepare(random_fp4(format, n, k, device=device)), randn(n, device=device)
    x = randn(2, m, k, device=device)
    for given_x in (x, QUANTIZE[format](x)):
        assert_equal(bs.linear(given_x, w, bias=bias), bias.expand(2, m, n))


@pytest.mark.parametrize("leading", [(), (3,), (2, 1, 3), (2, 0)])
@pytest.mark.parametrize("input_format", ["bf16", "fastest", "nvfp4"])
def test_a_call_without_options_gives_the_same_bits(device, any_format, input_format, leading):
    w = bs.pack(random_weight(any_format, 40, 160, device=device), input_format=input_format)
    bias = torch.nn.Parameter(randn(80, device=device))
    for dtype, each in itertools.product(FLOAT_TYPES, [None, bias[:40], bias[::2]]):
        x = randn(*leading, 160, device=device, dtype=dtype).requires_grad_()
        y = bs.linear(x, w, bias=each)
        assert_equal(y, bs.linear(x, w, bias=each, out_dtype=dtype))
        assert y.dtype == dtype
        assert not y.requires_grad


@pytest.mark.parametrize("columns", [96, 112, 128, 144, 176, 192, 256])
def test_a_call_without_options_refuses_another_k(device, any_format, columns):
    w = bs.pack(random_weight(any_format, 40, 160, device=device))
    with pytest.raises(ValueError, match="K = 160"):
        bs.linear(randn(3, columns, device=device), w)


def test_a_call_without_options_takes_fp8_weights_in_any_strides(device):
    w, x = random_fp8(40, 160, device=device, block=(128, 128)), randn(3, 160, device=device)
    codes = w.data.view(torch.uint8)
    for data in (codes.mT.contiguous().mT, codes.repeat(1, 2)[:, :160]):
        strided = bs.QTensor("fp8", data.view(w.data.dtype), w.scales, block=w.block)
        assert_equal(bs.linear(x, strided), bs.linear(x, strided, out_dtype=x.dtype))


@pytest.mark.parametrize("e8m0", [False, True])
@pytest.mark.parametrize("packs", [False, True])
def test_an_fp8_call_without_options_gives_the_same_bits(device, any_format, packs, e8m0):
    w = random_weight(any_format, 40, 160, device=device)
    if any_format == "fp8":
        w = random_fp8(40, 160, device=device, block=(128, 128), e8m0=e8m0)
        w.global_scale = None
    w = bs.pack(w, input_format="fastest") if packs else w
    scaled = random_fp8(5, 160, device=device, e8m0=e8m0)
    x = bs.QTensor("fp8", scaled.data, scaled.scales)
    by_columns = bs.QTensor("fp8", x.data, x.scales.mT.contiguous().mT)
    for each in (x, by_columns, scaled, x[None], x[:0], x.dequantize(torch.bfloat16)):
        for bias in (None, randn(40, device=device)):
            y = bs.linear(each, w, bias=bias)
            assert_equal(y, bs.linear(each, w, bias=bias, out_dtype=torch.bfloat16))
