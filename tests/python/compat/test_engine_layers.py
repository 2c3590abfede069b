"""The parts of a layer that both engines' plug-ins share, without an engine."""

import pytest
import torch

import blockscale as bs
from blockscale.compat import _engine_policy as policy
from blockscale.compat._engine_experts import EngineExperts, Scheme
from blockscale.compat._engine_probes import ExpertsSample
from blockscale.compat._engine_traced import name_weight_only_layout, weight_only_linear

EXPERTS, HIDDEN, WIDTH = 3, 160, 96


@pytest.mark.parametrize(
    ("gpu", "runs", "runs_fp8"),
    [
        (None, False, False),
        ((7, 5), False, False),
        ((8, 0), True, False),
        ((8, 9), True, False),
        ((9, 0), True, True),
        ((10, 0), False, False),
        ((12, 0), False, False),
    ],
)
def test_ampere_and_ada_get_fp4_with_bfloat16_activations(gpu, runs, runs_fp8):
    assert (policy.why_not_on(gpu) is None) == runs
    assert (policy.why_not_fp8_on(gpu) is None) == runs_fp8
    assert policy.fp4_input_format(gpu, expects_fp8=True) == ("fastest" if runs_fp8 else "bf16")
    assert policy.fp4_input_format(gpu, expects_fp8=False) == "bf16"


@pytest.mark.parametrize("scale_type", [torch.float32, torch.float8_e8m0fnu])
@pytest.mark.parametrize("block", [(1, 32), (32, 32), (128, 128)])
def test_weight_only_fp8_reads_the_parameters_and_does_not_round_x(device, block, scale_type):
    w = bs.quantize_fp8(torch.randn(96, 256, device=device), block=block, pow2_scales=True)
    w = bs.QTensor("fp8", w.data, w.scales.to(scale_type), block=block)
    x, bias = torch.randn(5, 256, device=device).bfloat16(), torch.randn(96, device=device)
    layout = name_weight_only_layout(w)
    traced = torch.compile(weight_only_linear, backend="eager", fullgraph=True)
    w.data.view(torch.uint8)[:48] ^= 0x80
    expected = x.double() @ w.dequantize(torch.float64).T + bias
    for call in (weight_only_linear, traced):
        got = call(x, w.data, w.scales, layout, bias)
        torch.testing.assert_close(got.double(), expected, rtol=2**-8, atol=1e-3)


def nvfp4_layer(device, rows, parts):
    layer, weights = torch.nn.Module(), []
    layer.params_dtype = torch.bfloat16
    for name, shape, count in (("w13", (rows, HIDDEN), parts), ("w2", (HIDDEN, WIDTH), ())):
        w = bs.quantize_nvfp4(torch.randn(EXPERTS, *shape, device=device) / 8, global_scale=1.0)
        tensors = {
            "weight": w.data,
            "weight_scale": w.scales,
            "factor": torch.rand(EXPERTS, *count, device=device) + 0.5,
            "offset": torch.randn(EXPERTS, shape[0], device=device),
        }
        for last, tensor in tensors.items():
            setattr(layer, f"{name}_{last}", torch.nn.Parameter(tensor, requires_grad=False))
        weights.append(w.dequantize(torch.float64))
    return layer, *weights


def run_and_check(layer, experts, activation, hidden_of, down):
    """Against plain PyTorch. `hidden_of` gives h for an expert and x."""
    sample = ExpertsSample(layer, experts)
    experts.pack(layer)
    got = experts.run(layer, sample.x, sample.weights, sample.ids, activation)
    sample.check(got, activation)
    expected = sum(
        sample.weights[:, e, None]
        * (hidden_of(e, sample.x.double()) @ down[e].T * layer.w2_factor[e] + layer.w2_offset[e])
        for e in range(2)
    )
    assert ((got - expected).norm(dim=1) / expected.norm(dim=1)).max() < 1e-2


SCHEME = Scheme("nvfp4", global_scale="factor", bias="offset")


def test_interleaved_rows_get_their_own_scales_and_biases(device):
    layer, first, down = nvfp4_layer(device, 2 * WIDTH, (2,))

    def hidden_of(e, x):
        both = (x @ first[e].T).view(-1, WIDTH, 2) * layer.w13_factor[e]
        gate, up = (both + layer.w13_offset[e].view(WIDTH, 2)).unbind(-1)
        gate = gate.clamp(max=2.0)
        return gate * (1.702 * gate).sigmoid() * (up.clamp(-2.0, 2.0) + 1)

    experts = EngineExperts(SCHEME, "bf16", "interleaved")
    run_and_check(layer, experts, bs.SwiGLU(2.0, 1.702, 1.0), hidden_of, down)


@pytest.mark.parametrize("parts", [(), (1,), (2,)])
def test_without_a_gate_only_the_first_global_scale_counts(device, parts):
    layer, first, down = nvfp4_layer(device, WIDTH, parts)
    factors = layer.w13_factor.view(EXPERTS, -1)[:, 0].clone()

    def hidden_of(e, x):
        return (x @ first[e].T * factors[e] + layer.w13_offset[e]).relu().square()

    run_and_check(layer, EngineExperts(SCHEME, "bf16", None), bs.ReLU2(), hidden_of, down)
