import functools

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

# A fused quantizer's name and options, and the plain one that it ends in.
FORMS = {
    "nvfp4": ("rmsnorm_quantize_nvfp4", {}, "quantize_nvfp4", {"global_scale": "row"}),
    "nvfp4-divisor": (
        "rmsnorm_quantize_nvfp4",
        {"divisor": 1536},
        "quantize_nvfp4",
        {"global_scale": "row"},
    ),
    "fp8": ("rmsnorm_quantize_fp8", {}, "quantize_fp8", {}),
    "fp8-pow2": (
        "rmsnorm_quantize_fp8",
        {"pow2_scales": True, "amax_floor": 3.0},
        "quantize_fp8",
        {},
    ),
}


class Form:
    def __init__(self, name, options, plain_name, plain_options):
        self.run = functools.partial(getattr(bs, name), **options)
        self.reference = functools.partial(getattr(bs.reference, name), **options)
        self.plain = functools.partial(
            getattr(bs.reference, plain_name), **options, **plain_options
        )

    def check(self, x, weight, residual=None, eps=1e-6):
        """inv_rms is right to float32's accuracy, and given it, every byte is."""
        values = x.float() if residual is None else x.float() + residual.float()
        q, inv_rms = self.run(x, weight, eps, residual=residual)
        torch.testing.assert_close(
            inv_rms, self.reference(values, weight, eps)[1], rtol=1e-6, atol=1e-44, equal_nan=True
        )
        if residual is not None:
            assert_equal(residual, values.to(residual.dtype))
        y = values * inv_rms[..., None] * (1 if weight is None else weight.float())
        assert_same_bytes(
            q, self.plain(torch.where(y.isfinite().all(-1, keepdim=True), y, NAN).cpu())
        )


@pytest.fixture(params=FORMS)
def form(request):
    return Form(*FORMS[request.param])


def near_one(columns, device, dtype=torch.bfloat16):
    return None if dtype is None else (1 + 0.1 * torch.randn(columns, device=device)).to(dtype)


@pytest.mark.parametrize("with_residual", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_any_shape(device, form, with_residual, dtype):
    shapes = [
        (16,),
        (2, 3, 144),
        (700, 512),
        (140, 7168),
        (140, 16384),
        (3, 2880),
        (9, 7168),
        (2, 8208),
        (2, 16400),
        (2, 32768),
        (3, 50000),
        (0, 64),
        (2, 0),
    ]
    for shape in shapes:
        x, residual = (randn(*shape, device=device, dtype=dtype) for _ in range(2))
        form.check(x, near_one(shape[-1], device), residual if with_residual else None)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("weight_type", [None, *FLOAT_TYPES])
def test_any_types(device, form, dtype, weight_type):
    x, weight = randn(5, 1040, device=device, dtype=dtype), near_one(1040, device, weight_type)
    form.check(x, weight, eps=0.25)
    for residual_type in FLOAT_TYPES:
        form.check(x, weight, randn(5, 1040, device=device, dtype=residual_type))


@pytest.mark.parametrize("weight_type", [None, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("shape", [(5000, 2880), (2300, 7168), (1200, 11264)])
def test_very_many_rows(gpu, weight_type, shape):
    x = randn(*shape, device=gpu)
    x[3, 5], x[4], x[-2, -1] = NAN, 1e30, INF
    Form(*FORMS["nvfp4"]).check(x, near_one(shape[1], gpu, weight_type))


@pytest.mark.parametrize("columns", [1, 131, 33001])
def test_fp8_rows_may_be_ragged(device, columns):
    buffer = torch.full((3, columns + 7), NAN, dtype=torch.bfloat16, device=device)
    Form(*FORMS["fp8"]).check(
        randn(3, columns, device=device), near_one(columns, device), buffer[:, :columns].normal_()
    )
    assert buffer[:, columns:].isnan().all()


def test_views_among_nan(device, form):
    for start in (0, 1):
        buffer = torch.full((4, 4224), NAN, dtype=torch.bfloat16, device=device)
        x, residual = (buffer[:3, first : first + 1536].normal_() for first in (start, 2112))
        form.check(x, near_one(1537, device)[start : start + 1536], residual)
        assert (~buffer.isnan()).sum() == 2 * x.numel()


@pytest.mark.parametrize("columns", [256, 40000])
def test_the_residual_may_be_x(device, form, columns):
    x = randn(3, columns, device=device)
    form.check(x, None, x)


def test_every_bit_pattern_even_where_squares_overflow(device, form):
    form.check(every_pattern(torch.bfloat16, device).view(-1, 128), near_one(128, device))
    values = form.run(torch.full((7168,), 3e38, device=device), None)[0].dequantize()
    torch.testing.assert_close(values, torch.ones_like(values))


def test_zero_and_tiny_rows_stay_finite(device, form):
    x = torch.zeros(3, 128, dtype=torch.bfloat16, device=device)
    x[1], x[2, 0] = 448, 2.0**-123
    q, inv_rms = form.run(x, None)
    torch.testing.assert_close(q.dequantize(), (x == 448).float())
    torch.testing.assert_close(inv_rms.cpu(), torch.tensor([1000, 1 / 448, 1000]))


@pytest.mark.parametrize("bad", [NAN, INF])
def test_a_bad_value_spoils_its_row_alone(device, form, bad):
    x, weight = randn(4, 1024, device=device), near_one(1024, device)
    expected = form.run(x, weight)[0]
    x[3, 700] = bad
    q = form.run(x, weight)[0]
    assert_same_bytes(q[:3], expected[:3])
    assert q.scales[3].float().isnan().all()
    assert not q.data[3].view(torch.uint8).any()
    weight[5] = bad
    assert form.run(x, weight)[0].scales.float().isnan().all()


def test_a_row_does_not_depend_on_the_batch_or_its_alignment(device, form):
    x, weight = randn(2500 if device == "cuda" else 20, 7168, device=device), near_one(7168, device)
    q, inv_rms = form.run(x, weight)
    assert_equal(form.run(x[:200], weight)[1], inv_rms[:200])
    for rows in (x[7:8], torch.cat([x[7:8, :1], x[7:8]], 1)[:, 1:]):
        one, one_inv_rms = form.run(rows, weight)
        assert_same_bytes(one, q[7:8])
        assert_equal(one_inv_rms, inv_rms[7:8])


@pytest.mark.parametrize("rows", [1, 8, 128])
@pytest.mark.parametrize("spread", [0, 0.1])
def test_nvfp4_stays_close_to_the_unfused_and_the_true_norm(device, rows, spread):
    x, weight = randn(rows, 7168, device=device), 1 + spread * randn(7168, device=device)
    q = bs.rmsnorm_quantize_nvfp4(x, weight)[0]
    true = bs.reference.rmsnorm(x, weight)[0]
    unfused = bs.quantize_nvfp4(true.bfloat16(), global_scale="row").dequantize(torch.float64)
    values = q.dequantize(torch.float64)
    assert torch.cosine_similarity(values, unfused).min() >= 0.995
    assert torch.cosine_similarity(values, true).min() >= 0.990
    torch.testing.assert_close(
        q.global_scale.double(), true.abs().amax(1) / 2688, rtol=4e-7, atol=0
    )
