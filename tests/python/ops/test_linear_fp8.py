"""`linear` with FP8 on either side."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import blockscale as bs
from support.common import (
    FLOAT_TYPES,
    FP8,
    FP8_BLOCKS,
    INF,
    NAN,
    assert_equal,
    assert_product,
    capture,
    exact_floats,
    inside,
    randn,
    random_fp4,
    random_fp8,
    random_weight,
    scale_bytes,
    unit_fp4,
    unit_fp8,
    unit_weight,
)
from support.library import runs_hopper_code

F32 = torch.float32


def for_fp8(w):
    return bs.pack(w, input_format="fp8")


def quantize_weight(format, w):
    return bs.quantize_fp8(w, block=(128, 128)) if format == "fp8" else bs.quantize_mxfp4(w)


def relative_error(got, expected):
    return float((got - expected).norm() / expected.norm())


@settings(max_examples=40)
@given(
    m=st.integers(1, 300),
    n=st.integers(1, 400),
    blocks=st.integers(1, 90),
    dtype=st.sampled_from(FLOAT_TYPES),
    e8m0=st.booleans(),
)
def test_any_shape_matches_the_reference(device, fp8_format, m, n, blocks, dtype, e8m0):
    k = blocks * (16 if fp8_format == "fp8" else 32)
    w, bias = random_weight(fp8_format, n, k, device=device), randn(n, device=device)
    packed = for_fp8(w)
    for x in (random_fp8(m, k, device=device, e8m0=e8m0), exact_floats(m, k, device=device)):
        y = bs.linear(x, packed, bias=bias, alpha=0.3, out_dtype=dtype)
        assert_product(y, x, w, bias=bias, alpha=0.3, input_format="fp8")


@pytest.mark.parametrize(
    ("n", "k"), [(520, 4128), (1536, 2048), (4104, 1056), (7168, 1024), (17000, 288), (4352, 3104)]
)
def test_every_tile_and_split_matches_the_reference(gpu, fp8_format, n, k):
    w, bias = random_weight(fp8_format, n, k, device=gpu), randn(n, device=gpu)
    packed = for_fp8(w)
    for m in [*range(1, 280, 7), 384, 513, 640, 1025, 1536, 2049, 4097]:
        x = exact_floats(m, k, device=gpu)
        assert_product(bs.linear(x, packed, bias=bias), x, w, bias=bias, input_format="fp8")
        xq = random_fp8(m, k, device=gpu)
        assert_product(bs.linear(xq, packed, out_dtype=FLOAT_TYPES[1 + m % 2]), xq, w)


@pytest.mark.parametrize("num_sms", [1, 2, 3, 7])
def test_scales_keep_their_columns_through_many_chunks_and_uneven_splits(gpu, fp8_format, num_sms):
    k = 213 * 128 - 32
    w = random_weight(fp8_format, 120, k, device=gpu)
    packed = for_fp8(w)
    for m in (5, 29, 61, 125, 181, 189):
        for x in (exact_floats(m, k, device=gpu), random_fp8(m, k, device=gpu)):
            with bs.options(num_sms=num_sms):
                assert_product(bs.linear(x, packed), x, w, input_format="fp8")


@pytest.mark.parametrize(("x_block", "w_block"), list(itertools.product(FP8_BLOCKS, repeat=2)))
@pytest.mark.parametrize("e8m0", [False, True])
def test_every_pair_of_blocks(device, x_block, w_block, e8m0):
    w = random_fp8(200, 336, device=device, block=w_block, e8m0=e8m0)
    for shape in [(3, 336), (2, 140, 336)]:
        x = random_fp8(*shape, device=device, block=x_block, e8m0=not e8m0)
        assert_product(bs.linear(x, w, out_dtype=F32), x, w)


@pytest.mark.parametrize("x_format", ["nvfp4", "mxfp4", "fp8"])
@pytest.mark.parametrize("input_format", [None, "bf16", "fastest", "nvfp4"])
@pytest.mark.parametrize("m", [5, 70])
def test_a_quantized_x_is_used_as_it_is_by_every_weight(
    device, any_format, x_format, input_format, m
):
    w = random_weight(any_format, 70, 288, device=device)
    prepared = w if input_format is None else bs.pack(w, input_format=input_format)
    if x_format == "fp8":
        x = random_fp8(m, 288, device=device, block=(1, 32) if m == 5 else (1, 128))
    else:
        x = random_fp4(x_format, m, 288, device=device)
    assert_product(bs.linear(x, prepared, out_dtype=F32), x, w)


@pytest.mark.parametrize("input_format", ["bf16", "nvfp4"])
def test_fp8_weights_take_other_input_formats(device, input_format):
    x, w = randn(9, 256, device=device, dtype=F32), random_weight("fp8", 70, 256, device=device)
    y = bs.linear(x, bs.pack(w, input_format=input_format))
    assert_product(y, x, w, input_format=input_format)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_a_float_x_is_quantized_as_documented(device, fp8_format, dtype):
    """The weight is the identity. Outliers make values subnormal, where a scale's width shows."""
    x = randn(7, 1184, device=device, dtype=dtype) / 64
    x[:, ::300] = 3000
    w = quantize_weight(fp8_format, torch.eye(1184, device=device) * 448)
    w.global_scale = 1 / w.dequantize()[0, 0]
    got = bs.linear(x, for_fp8(w), out_dtype=F32)
    assert_product(got, x, w, input_format="fp8")
    narrow = bs.quantize_fp8(x, pow2_scales=True).dequantize()
    assert torch.allclose(got, narrow, rtol=1e-6, atol=0) == (fp8_format == "fp8")


@pytest.mark.parametrize("tokens", [1, 256])
def test_every_fp8_code_is_exact(device, tokens):
    codes = (torch.arange(256, device=device)[:, None] + torch.arange(256, device=device)) % 256
    codes = torch.where(codes % 128 == 127, 0, codes).to(torch.uint8).view(FP8)
    one, eye = torch.ones(2, 2, device=device), torch.eye(256, device=device).to(FP8)
    rows = torch.ones(256, 2, device=device)
    for x, w in [(eye, codes), (codes, eye)]:
        x, w = bs.QTensor("fp8", x, rows), bs.QTensor("fp8", w, one, block=(128, 128))
        y = torch.cat([bs.linear(x[i : i + tokens], w) for i in range(0, 256, tokens)])
        assert_equal(y.float(), codes.float())


@pytest.mark.parametrize("span", [11, 12, 14])
@pytest.mark.parametrize("bottom", [20, 120, 230])
@pytest.mark.parametrize("tokens", [16, 512])
def test_every_mxfp4_level_is_exact(device, span, bottom, tokens):
    w = random_fp4("mxfp4", 200, 512, device=device)
    levels = (torch.arange(200)[:, None] + torch.arange(16)) % (span + 1)
    scale_bytes(w).copy_(bottom + levels + torch.arange(200)[:, None] % 3)
    w.global_scale = None
    packed = bs.pack(w, input_format="fastest")
    assert packed.input_format == "fp8"
    identity = torch.eye(512, device=device)
    y = torch.cat([bs.linear(x, packed) for x in identity.split(tokens)])
    assert_equal(y.T.double(), bs.reference.dequantize(w))


@pytest.mark.parametrize("distribution", [torch.rand, torch.randn])
def test_positive_sums_of_16384_are_within_4e_minus_3(device, fp8_format, distribution):
    n, token_counts = (2048, (1, 64, 4096)) if device == "cuda" else (64, (1, 40))
    w = quantize_weight(fp8_format, distribution(n, 16384, device=device).abs())
    packed = for_fp8(w)
    for m in token_counts:
        x = distribution(m, 16384, device=device).abs().bfloat16()
        for each in (x, bs.quantize_fp8(x)):
            expected = bs.reference.linear(each, w, input_format="fp8")
            assert relative_error(bs.linear(each, packed), expected) < 4e-3


def test_long_sums(device, fp8_format):
    m = 4096 if device == "cuda" else 20
    w = for_fp8(unit_weight(fp8_format, 128, 16384, device=device))
    for x in (unit_fp8(m, 16384, device=device), torch.ones(m, 16384, device=device)):
        assert (bs.linear(x, w, out_dtype=F32) == 16384).all()


def test_zero_and_tiny_blocks(device, fp8_format):
    w = for_fp8(unit_weight(fp8_format, 8, 128, device=device))
    x = torch.zeros(3, 128, dtype=torch.bfloat16, device=device)
    assert not bs.linear(x, w).any()
    x[1], x[2, 0] = 448, 2.0**-123
    for each in (x, bs.quantize_fp8(x)):
        assert bs.linear(each, w)[:, 0].tolist() == [0, 128 * 448, 0]


def test_padded_shards_pack_for_fp8(device):
    w = unit_fp4("mxfp4", 3, 128, device)
    w.data[:, 48:], scale_bytes(w)[:, 3] = 0, 0
    w.data[2], scale_bytes(w)[2] = 0, 0
    assert bs.linear(torch.ones(128, device=device), for_fp8(w)).tolist() == [96, 96, 0]


@pytest.mark.parametrize("m", [3, 2000])
def test_shard_shapes(device, m):
    w = unit_weight("fp8", 576, 192, device=device)
    w.scales[:, 1] = 2
    assert (bs.linear(unit_fp8(m, 192, device=device), w) == 256).all()


@pytest.mark.parametrize("bad", [NAN, INF])
@pytest.mark.parametrize("m", [4, 1000])
def test_one_bad_row_harms_no_other(device, fp8_format, bad, m):
    x = randn(m, 128, device=device)
    w = for_fp8(random_weight(fp8_format, 72, 128, device=device))
    spoiled = x.clone()
    x[-1], spoiled[-1] = 0, bad
    for convert in (torch.clone, bs.quantize_fp8):
        y = bs.linear(convert(spoiled), w)
        assert_equal(y[:-1], bs.linear(convert(x), w)[:-1])
        assert y[-1].isnan().all()


def test_nan_codes_give_nan(device):
    x, w = unit_fp8(3, 64, device=device), unit_weight("fp8", 3, 64, device=device)
    x.data.view(torch.uint8)[0, 5], w.data.view(torch.uint8)[1, 62] = 0x7F, 0xFF
    expected = torch.tensor([[NAN, NAN, NAN], [64, NAN, 64], [64, NAN, 64]])
    assert_equal(bs.linear(x, w, out_dtype=F32).cpu(), expected)


@pytest.mark.parametrize("m", [5, 300])
@pytest.mark.parametrize(("stride", "offset"), [(448, 16), (416, 1), (419, 0)])
def test_operands_may_have_any_strides_among_nan(device, fp8_format, m, stride, offset):
    def scattered(q):
        data = inside(q.data.view(torch.uint8), stride, offset, 0x7F)[0].view(FP8)
        scales = inside(q.scales.T, 307, 3)[0].T
        return bs.QTensor(
            "fp8", data, scales, inside(q.global_scale[:, None], 3, 1)[0][:, 0], q.block
        )

    x, w = random_fp8(m, 416, device=device), random_weight(fp8_format, 270, 416, device=device)
    prepared = scattered(w) if fp8_format == "fp8" else for_fp8(w)
    assert_product(bs.linear(scattered(x), prepared, out_dtype=F32), x, w)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize(("n", "stride", "offset"), [(200, 256, 0), (197, 200, 8), (198, 199, 1)])
@pytest.mark.parametrize("m", [3, 150, 20001])
def test_nothing_around_out_is_written(auto_device, dtype, n, stride, offset, m):
    x = random_fp8(m, 64, device=auto_device)
    w = random_weight("fp8", n, 64, device=auto_device)
    out, buffer = inside(torch.zeros(m, n, dtype=dtype, device=auto_device), stride, offset)
    assert_product(bs.linear(x, w, out=out), x, w)
    assert (~buffer.isnan()).sum() == m * n


def test_out_may_be_x(device, fp8_format):
    x = randn(300, 512, device=device)
    w = for_fp8(random_weight(fp8_format, 512, 512, device=device))
    expected = bs.linear(x, w)
    assert_equal(bs.linear(x, w, out=x), expected)


@pytest.mark.parametrize(("m", "n", "k"), [(0, 64, 64), (3, 0, 64), (3, 64, 0)])
def test_empty_dimensions(device, fp8_format, m, n, k):
    w, bias = for_fp8(random_weight(fp8_format, n, k, device=device)), randn(n, device=device)
    for x in (randn(m, k, device=device), random_fp8(m, k, device=device)):
        assert_equal(bs.linear(x, w, bias=bias), bias.expand(m, n))


def test_batch_invariant_rows_depend_on_nothing_else(device, fp8_format):
    m, n, k = (4000, 4096, 4128) if device == "cuda" else (70, 100, 1056)
    x, bias = randn(m, k, device=device), randn(n, device=device)
    w = for_fp8(quantize_weight(fp8_format, randn(n, k, device=device)))
    for each in (x, bs.quantize_fp8(x)):
        with bs.options(batch_invariant=True):
            expected = bs.linear(each, w, bias=bias, out_dtype=F32)
            for count, num_sms in [(1, None), (2, 1), (16, 5), (33, None), (129, 64), (600, 3)]:
                with bs.options(num_sms=num_sms):
                    y = bs.linear(each[3 : 3 + count], w, bias=bias, out_dtype=F32)
                assert_equal(y, expected[3 : 3 + count])


@pytest.mark.parametrize("m", [16, 600])
def test_fresh_weights_are_seen_by_the_next_kernel(gpu, m):
    x = torch.ones(m, 512, dtype=torch.bfloat16, device=gpu)
    sources = [torch.full((256, 512), value, device=gpu) for value in (1.0, 2.0, 3.0)]
    graph, results = capture(
        lambda: [
            bs.linear(x, bs.quantize_fp8(sources[i % 3], block=(128, 128), pow2_scales=True))
            for i in range(1000)
        ]
    )
    graph.replay()
    assert all((torch.stack(results[i::3]) == 512 * (i + 1)).all() for i in range(3))


def test_a_graph_sees_a_refilled_weight(gpu, fp8_format):
    x = exact_floats(2, 512, device=gpu)
    packed = for_fp8(random_weight(fp8_format, 128, 512, device=gpu))
    graph, y = capture(lambda: bs.linear(x, packed))
    w = random_weight(fp8_format, 128, 512, device=gpu)
    bs.pack(w, out=packed)
    graph.replay()
    assert_product(y, x, w)


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_a_quantized_x_takes_one_launch(gpu, fp8_format):
    x = random_fp8(300, 512, device=gpu)
    w = for_fp8(random_weight(fp8_format, 256, 512, device=gpu))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        bs.linear(x, w)
        torch.cuda.synchronize()
    (name,) = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
    is_tuned = bs.get_options().backend == "auto" and runs_hopper_code()
    assert ("sm90" if is_tuned else "sm80") in name
