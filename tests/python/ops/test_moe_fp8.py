"""FP8 experts, whose weights the fused kernel takes as they lie in memory."""

import pytest
import torch

import blockscale as bs
from support.common import FP8, randn, random_fp8, unit_fp8
from support.experts import Layer, random_layer, random_routing
from support.library import runs_hopper_code

PAIRING = ("fp8", "fp8")


@pytest.mark.parametrize("layout", ["halves", "interleaved"])
@pytest.mark.parametrize("e8m0", [False, True])
@pytest.mark.parametrize("tokens", [2, 40, 300])
@pytest.mark.parametrize(("hidden", "width"), [(8192, 160), (8208, 160), (400, 4256)])
def test_scales_of_either_type_keep_their_blocks(gpu, layout, e8m0, tokens, hidden, width):
    weights = [
        random_fp8(3, *shape, device=gpu, block=(128, 128), e8m0=e8m0)
        for shape in ((2 * width, hidden), (hidden, width))
    ]
    for w in weights:
        w.global_scale /= w[0].dequantize().std() * w.shape[-1] ** 0.5
    layer = Layer(*weights, "fp8", layout)
    layer.check(randn(tokens, hidden, device=gpu), *random_routing(tokens, 3, 2, gpu))


@pytest.mark.parametrize("layout", ["halves", "interleaved"])
@pytest.mark.parametrize("copies", [1, 9])
def test_each_block_of_gate_and_up_counts_under_its_own_scale(device, layout, copies):
    """Token t has ones in block t alone, and down passes on each channel of h."""
    blocks, width = 37, 256
    hidden = 128 * blocks
    gate_up = unit_fp8(1, 2 * width, hidden, device=device, block=(128, 128))
    gate_up.scales.copy_(2.0 ** torch.randint(-8, -4, gate_up.scales.shape))
    down = unit_fp8(1, hidden, width, device=device, block=(128, 128))
    down.data.copy_(torch.eye(hidden, width).to(FP8))
    layer = Layer(gate_up, down, "fp8", layout)
    x = torch.eye(blocks, device=device).repeat_interleave(128, 1).bfloat16()
    for part in x.repeat(copies, 1).split(copies**2 * 4):
        routing = random_routing(len(part), 1, 1, device)
        got = layer.moe(part, *routing, out_dtype=torch.float32)
        torch.testing.assert_close(got.double(), layer.expected(part, *routing), rtol=2**-7, atol=0)


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
@pytest.mark.parametrize("activation", [bs.SwiGLU(), bs.GeGLU(), bs.ReLU2()], ids=repr)
@pytest.mark.parametrize("is_x_fp8", [False, True])
def test_hopper_fuses_them(gpu, activation, is_x_fp8):
    layer = random_layer(PAIRING, 4, 512, 128, gpu, activation=activation)
    x, routing = randn(5, 512, device=gpu), random_routing(5, 4, 2, gpu)
    x = bs.quantize_fp8(x) if is_x_fp8 else x
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        layer.moe(x, *routing)
        torch.cuda.synchronize()
    launches = sum("experts_kernel" in event.name for event in profile.events())
    assert launches == (2 if bs.get_options().backend == "auto" and runs_hopper_code() else 0)
