"""FP8 weights in every kind of block, with an FP8 or a bfloat16 x."""

import dataclasses

import pytest
import torch

import blockscale as bs
from support.common import (
    FLOAT_TYPES,
    FP8,
    NAN,
    assert_equal,
    assert_product,
    assert_sums,
    inside,
    magnitudes,
    randn,
    random_fp8,
    unit_fp8,
)
from support.library import runs_hopper_code

F32 = torch.float32


@dataclasses.dataclass
class Blocks:
    weight: tuple
    x: int | None  # the columns that share a scale, or None for bfloat16

    def make_weight(self, *shape, device, e8m0=False):
        """The plain one, and the one to multiply by."""
        w = random_fp8(*shape, device=device, block=self.weight, e8m0=e8m0)
        return w, self.prepare(w)

    def prepare(self, w):
        return w if self.x else bs.pack(w, input_format="bf16")

    def make_x(self, *shape, device, e8m0=False):
        if self.x is None:
            return randn(*shape, device=device)
        return random_fp8(*shape, device=device, block=(1, self.x), e8m0=e8m0)


@pytest.fixture(
    params=[
        Blocks((1, 128), 128),
        Blocks((32, 32), 128),
        Blocks((1, 32), 32),
        Blocks((128, 128), 32),
        Blocks((128, 128), None),
        Blocks((1, 32), None),
    ],
    ids=lambda each: f"{each.weight[0]}x{each.weight[1]}-{each.x or 'bf16'}",
)
def blocks(request):
    return request.param


@pytest.mark.parametrize(("n", "k"), [(520, 4112), (4104, 1040), (17000, 272), (7168, 3104)])
def test_every_tile_and_split_matches_the_reference(gpu, blocks, n, k):
    w, prepared = blocks.make_weight(n, k, device=gpu, e8m0=n == 4104)
    bias = randn(n, device=gpu)
    for m in [1, 8, 15, 24, 32, 47, 64, 90, 111, 128, 159, 385, 1025]:
        x = blocks.make_x(m, k, device=gpu, e8m0=m % 2 == 0)
        got = bs.linear(x, prepared, bias=bias, out_dtype=FLOAT_TYPES[m % 3])
        assert_product(got, x, w, bias=bias, input_format="bf16")


@pytest.mark.parametrize("num_sms", [1, 3, 7])
def test_scales_keep_their_columns_through_uneven_splits(gpu, blocks, num_sms):
    k = 213 * 128 - 48
    w, prepared = blocks.make_weight(120, k, device=gpu)
    for m in (5, 29, 61, 109, 300):
        x = blocks.make_x(m, k, device=gpu)
        with bs.options(num_sms=num_sms):
            assert_product(bs.linear(x, prepared), x, w, input_format="bf16")


@pytest.mark.parametrize("counts", [[3, 0, 9], [70, 1, 200]])
def test_groups_have_their_own_scales(device, blocks, counts):
    w, prepared = blocks.make_weight(3, 200, 336, device=device)
    offsets = torch.tensor([0, *counts], device=device).cumsum(0).int()
    calls = {"batched_linear": [(counts[2], 3)], "grouped_linear": [(sum(counts),), offsets]}
    for name, (leading, *index) in calls.items():
        x, reference = blocks.make_x(*leading, 336, device=device), getattr(bs.reference, name)
        assert_sums(
            getattr(bs, name)(x, prepared, *index),
            reference(x, w, *index, input_format="bf16"),
            reference(magnitudes(x), magnitudes(w), *index, input_format="bf16"),
        )


@pytest.mark.parametrize("block", [(1, 128), (32, 32), (1, 32)])
@pytest.mark.parametrize("m", [5, 300])
def test_scales_may_have_any_strides_among_nan(device, block, m):
    x, w = random_fp8(m, 400, device=device), random_fp8(270, 400, device=device, block=block)
    data = inside(w.data.view(torch.uint8), 448, 16, 0x7F)[0].view(FP8)
    scattered = bs.QTensor("fp8", data, inside(w.scales.T, 307, 3)[0].T, w.global_scale, block)
    assert_product(bs.linear(x, scattered, out_dtype=F32), x, w)


@pytest.mark.parametrize("tokens", [8, 256])
def test_every_code_is_exact_and_nan_stays_in_its_row(device, blocks, tokens):
    w = unit_fp8(256, 256, device=device, block=blocks.weight)
    w.data.view(torch.uint8).copy_(torch.arange(256).diag())
    eye = torch.eye(256, device=device)
    x = eye if blocks.x is None else bs.quantize_fp8(eye, block=(1, blocks.x), pow2_scales=True)
    prepared = blocks.prepare(w)
    parts = [bs.linear(x[i : i + tokens], prepared, out_dtype=F32) for i in range(0, 256, tokens)]
    expected = w.data.float()
    expected[:, [0x7F, 0xFF]] = NAN
    assert torch.allclose(torch.cat(parts), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("power", [-120, 120])
@pytest.mark.parametrize("block", [(1, 128), (32, 32)])
@pytest.mark.parametrize("m", [4, 200])
def test_the_scales_of_both_sides_may_cancel(gpu, power, block, m):
    x, w = unit_fp8(m, 256, device=gpu), unit_fp8(40, 256, device=gpu, block=block)
    w.data.copy_(torch.tensor(448 if power > 0 else 2**-9))
    w.scales.fill_(1.25 * 2.0**power)
    x.scales.fill_(2.0**-power)
    assert (bs.linear(x, w, out_dtype=F32) == 320 * w.data[0, 0].item()).all()


@pytest.mark.parametrize("block", [(128, 128), (1, 32)])
@pytest.mark.parametrize("m", [4, 1000])
def test_a_bfloat16_x_meets_scales_of_any_size_and_sign(device, block, m):
    w = random_fp8(136, 1024, device=device, block=block)
    count = w.scales.shape[1]
    factors = torch.tensor([1, 0, -1, 2.0**-100, 2.0**100, 0, 2.0**-60, 1], device=device)
    w.scales *= factors.repeat_interleave(count // 8)
    x = randn(m, 1024, device=device) / factors.where(factors != 0, 1).repeat_interleave(128)
    x = x.bfloat16()
    got = bs.linear(x, bs.pack(w, input_format="bf16"), out_dtype=F32)
    assert_product(got, x, w, input_format="bf16")


@pytest.mark.parametrize("e8m0", [False, True])
def test_batch_invariant_rows_depend_on_nothing_else(gpu, blocks, e8m0):
    w = bs.quantize_fp8(randn(4096, 2080, device=gpu), block=blocks.weight, pow2_scales=e8m0)
    if e8m0:
        w = bs.QTensor("fp8", w.data, w.scales.to(torch.float8_e8m0fnu), None, blocks.weight)
    w = blocks.prepare(w)
    x = randn(4000, 2080, device=gpu)
    x = x if blocks.x is None else bs.quantize_fp8(x, block=(1, blocks.x))
    with bs.options(batch_invariant=True):
        expected = bs.linear(x, w, out_dtype=F32)
        for count, num_sms in [(1, None), (16, 5), (30, None), (60, 9), (129, 64), (600, 3)]:
            with bs.options(num_sms=num_sms):
                got = bs.linear(x[3 : 3 + count], w, out_dtype=F32)
            assert_equal(got, expected[3 : 3 + count])


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_a_module_names_the_kernel_that_it_runs(gpu, blocks):
    w = random_fp8(256, 512, device=gpu, block=blocks.weight)
    layer = bs.Linear(w, input_format="fp8" if blocks.x else "bf16")
    x = randn(300, 512, device=gpu)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        layer(x)
        torch.cuda.synchronize()
    (name,) = [event.name for event in profile.events() if "gemm_kernel" in event.name]
    ran = "hopper" if "sm90" in name else "general" if "general" in name else "portable"
    assert f"kernel={ran}" in repr(layer)
    assert (ran == "hopper") == (bs.get_options().backend == "auto" and runs_hopper_code())


def test_a_module_on_the_cpu_says_so():
    assert "kernel=cpu" in repr(bs.Linear(random_fp8(8, 32, device="cpu")))
