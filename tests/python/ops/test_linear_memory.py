"""Strides, alignment, aliasing and size."""

import pytest
import torch

import blockscale as bs
from support.common import (
    FLOAT_TYPES,
    assert_equal,
    assert_product,
    inside,
    randn,
    random_fp4,
    scale_bytes,
    unit_fp4,
)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize(("stride", "offset"), [(2112, 0), (1536, 1), (1537, 0), (1544, 8)])
def test_x_may_be_a_view_among_nan(device, format, dtype, stride, offset):
    x, w = (
        randn(3, 1536, device=device, dtype=dtype),
        bs.pack(random_fp4(format, 96, 1536, device=device)),
    )
    assert_equal(bs.linear(inside(x, stride, offset)[0], w), bs.linear(x, w))


def test_other_layouts_of_x_are_handled(device, format):
    w = bs.pack(random_fp4(format, 40, 64, device=device))
    base = randn(6, 64, 64, device=device)
    views = [
        base[0].T,
        base[:, :1].expand(6, 5, 64),
        base[0, :1].expand(9, 64),
        base.transpose(0, 1),
        base[..., 0],
        base.as_strided((20, 64), (8, 1)),
    ]
    for x in views:
        assert_equal(bs.linear(x, w), bs.linear(x.contiguous(), w))


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize(
    ("n", "stride", "offset"), [(200, 256, 0), (200, 200, 1), (197, 200, 8), (198, 199, 0)]
)
@pytest.mark.parametrize("m", [3, 150])
def test_nothing_around_out_is_written(device, dtype, n, stride, offset, m):
    x, w = randn(m, 256, device=device), random_fp4("nvfp4", n, 256, device=device)
    out, buffer = inside(torch.zeros(m, n, dtype=dtype, device=device), stride, offset)
    assert bs.linear(x, bs.pack(w), out=out) is out
    assert_product(out, x, w)
    assert (~buffer.isnan()).sum() == m * n


def test_quantized_operands_may_have_any_strides(device, format):
    x, w = random_fp4(format, 5, 192, device=device), random_fp4(format, 70, 192, device=device)

    def scattered(q):
        scales = inside(scale_bytes(q).T, 75, 3, 0xFF)[0].T
        global_scale = inside(q.global_scale[:, None], 3, 1)[0][:, 0]
        return bs.QTensor(format, inside(q.data, 101, 1, 0x77)[0], scales, global_scale)

    bias = randn(70, 2, device=device)[:, 0]
    for prepare in (bs.pack, lambda w: w):
        expected = bs.linear(x, prepare(w), bias=bias.contiguous())
        assert_equal(bs.linear(scattered(x), prepare(scattered(w)), bias=bias), expected)


@pytest.mark.parametrize("m", [2, 700])
def test_out_may_be_x(device, format, m):
    x, w = randn(m, 1024, device=device), bs.pack(random_fp4(format, 1024, 1024, device=device))
    expected = bs.linear(x, w)
    assert_equal(bs.linear(x, w, out=x), expected)


def test_offsets_reach_beyond_4_gib(gpu):
    w = unit_fp4("mxfp4", 2**20 + 64, 8192, gpu)
    w.data[-1] = 0x44
    expected = torch.full((len(w),), 8192.0, device=gpu)
    expected[-1] = 16384
    for weight in (w, bs.pack(w)):
        assert_equal(bs.linear(torch.ones(8192, device=gpu), weight), expected)
    del w, weight
    x = torch.ones(2**18 + 3, 8192, dtype=torch.bfloat16, device=gpu)
    x[-1] = 2
    for tokens in (x, bs.quantize_mxfp4(x)):
        y = bs.linear(tokens, bs.pack(unit_fp4("mxfp4", 64, 8192, gpu)))
        assert y[:-1].aminmax() == (8192, 8192)
        assert (y[-1] == 16384).all()
    for dtype in (torch.bfloat16, torch.float32):
        y = bs.linear(x[:, :32], bs.pack(unit_fp4("nvfp4", 8192, 32, gpu)), out_dtype=dtype)
        assert y[:-1].aminmax() == (32, 32)
        assert (y[-1] == 64).all()
        del y


@pytest.mark.parametrize(("rows", "stride"), [(10, 2**28), (2, 2**31 + 8)])
def test_rows_of_x_may_lie_gibibytes_apart(device, rows, stride):
    x = torch.empty_strided((rows, 64), (stride, 1), dtype=torch.bfloat16, device=device)
    values = torch.arange(1.0, rows + 1, device=device)[:, None]
    y = bs.linear(x.copy_(values), bs.pack(unit_fp4("mxfp4", 8, 64, device)))
    assert_equal(y.float(), (64 * values).expand(rows, 8))
