"""The expert layer with GELU gates, and with ReLU squared and no gate."""

import copy
import math
import pickle

import pytest
import torch

import blockscale as bs
from support.common import NAN, assert_equal, randn, unit_weight
from support.experts import MAIN_PAIRINGS, PAIRINGS, Layer, random_layer, random_routing
from support.shared_expert import packed, random_shared

RELU2 = bs.ReLU2()
ACTIVATIONS = [bs.GeGLU(), bs.GeGLU("none"), RELU2]
every_activation = pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
both_kinds = pytest.mark.parametrize("activation", [bs.GeGLU(), RELU2], ids=str)
main_pairings = pytest.mark.parametrize("pairing", MAIN_PAIRINGS, ids="-".join)


def by_torch(activation, gate, up):
    if activation == RELU2:
        return up.relu().square()
    return torch.nn.functional.gelu(gate, approximate=activation.approximate) * up


@every_activation
def test_the_reference_is_torchs_own_activation(activation):
    layer = random_layer(("nvfp4", "bf16"), 1, 64, 48, "cpu", activation=activation)
    x, ones = randn(9, 64, device="cpu").double() * 3, torch.ones(9, 1)
    sums = x @ bs.reference.dequantize(layer.gate_up[0]).T
    h = by_torch(activation, sums[:, :48], sums[:, -48:])
    got = layer.expected(x, ones, ones.int() - 1, input_format=None)
    torch.testing.assert_close(got, h @ bs.reference.dequantize(layer.down[0]).T)


@every_activation
@pytest.mark.parametrize("format", ["nvfp4", "fp8"])
@pytest.mark.parametrize("tokens", [1, 40])
def test_each_value_of_h_is_rounded_once(device, activation, format, tokens):
    """The sums are the bias, and down is the identity. This tells the two GELUs apart."""
    experts, width = 8, 128
    values = torch.linspace(-6.5, 9, experts * width, device=device)
    values[:6] = torch.tensor([0, 1e-4, -1e-4, 1e4, -1e4, -1e30])
    values = values.view(experts, width)
    ups = torch.full_like(values, -1.5) if activation.is_gated else values
    bias = torch.cat([values, ups], 1) if activation.is_gated else values
    down = unit_weight(format, experts, width, width, device=device)
    eye = torch.eye(width, dtype=torch.uint8, device=device)
    down.data.view(torch.uint8)[:] = (
        eye * 0x38 if format == "fp8" else eye[:, ::2] * 2 + eye[:, 1::2] * 32
    )
    gate_up = unit_weight(format, *bias.shape, width, device=device)
    layer = Layer(gate_up, down, "bf16", options={"activation": activation, "gate_up_bias": bias})
    x = torch.zeros(experts, tokens, width, device=device)
    got = layer.masked(x, torch.full((experts,), tokens, device=device), expected_rows=tokens)
    expected = by_torch(activation, values.double(), ups.double())[:, None].expand_as(got)
    torch.testing.assert_close(got.double(), expected, rtol=2**-8 + 2e-5, atol=1e-14)


@every_activation
@pytest.mark.parametrize("pairing", PAIRINGS, ids="-".join)
@pytest.mark.parametrize(
    ("tokens", "layout"), [(1, "halves"), (19, "interleaved"), (150, "halves")]
)
def test_a_layer_matches_the_reference(device, activation, pairing, tokens, layout):
    layer = random_layer(pairing, 5, 320, 96, device, layout, True, activation=activation)
    layer.check(randn(tokens, 320, device=device) * 2, *random_routing(tokens, 5, 3, device))


@both_kinds
@pytest.mark.parametrize(
    ("pairing", "width"),
    [(each, width) for each in MAIN_PAIRINGS for width in (32, 160, 704)]
    + [(each, width) for each in [("nvfp4", "bf16"), ("fp8", "fp8")] for width in (16, 80, 240)],
    ids=str,
)
@pytest.mark.parametrize("tokens", [3, 140])
def test_padding_is_zero_whatever_the_workspace_held(device, activation, pairing, width, tokens):
    layer = random_layer(pairing, 3, 96, width, device, biases=True, activation=activation)
    x, routing = randn(tokens, 96, device=device), random_routing(tokens, 3, 2, device)
    size = bs.moe_workspace_bytes(*layer.packed, tokens * 2)
    workspace = torch.full((size,), 0xFF, dtype=torch.uint8, device=device)
    assert_equal(layer.moe(x, *routing, workspace=workspace), layer.moe(x, *routing))
    layer.check(x, *routing)


@pytest.mark.parametrize(
    ("activation", "hidden", "width"),
    [(bs.GeGLU(), 2816, 704), (RELU2, 2688, 1856), (RELU2, 1024, 2688)],
    ids=["gemma-4", "nemotron-nano", "nemotron-super"],
)
@main_pairings
@pytest.mark.parametrize("tokens", [2, 300])
def test_real_models_at_full_width(gpu, activation, hidden, width, pairing, tokens):
    layer = random_layer(pairing, 2, hidden, width, gpu, activation=activation)
    layer.check(randn(tokens, hidden, device=gpu), *random_routing(tokens, 2, 2, gpu))


@pytest.mark.parametrize(("activation", "width"), [(bs.GeGLU(), 352), (RELU2, 736)], ids=str)
def test_a_long_prefill_of_narrow_experts(gpu, activation, width):
    """The first product then picks its own rows of x."""
    layer = random_layer(("mxfp4", "fp8"), 8, 256, width, gpu, activation=activation)
    layer.check(randn(2100, 256, device=gpu), *random_routing(2100, 8, 4, gpu))


@both_kinds
@main_pairings
@pytest.mark.parametrize("expected_rows", [4, 200])
def test_masked_experts_with_any_count(device, activation, pairing, expected_rows):
    counts = torch.tensor([0, 1, 8, 17, 33, 100, 230], device=device)
    layer = random_layer(pairing, len(counts), 160, 96, device, activation=activation)
    x = randn(len(counts), 230, 160, device=device)
    layer.check_masked(x, counts, expected_rows=expected_rows)
    layer.check_masked(bs.quantize_fp8(x), counts, expected_rows=expected_rows)


@every_activation
@main_pairings
@pytest.mark.parametrize("poison", [NAN, math.inf])
def test_one_bad_row_spoils_no_other(device, activation, pairing, poison):
    layer = random_layer(pairing, 2, 128, 64, device, activation=activation)
    x, routing = randn(4, 128, device=device), random_routing(4, 2, 2, device)
    clean = layer.moe(x, *routing)
    x[3] = poison
    got = layer.moe(x, *routing)
    assert_equal(got[:3], clean[:3])
    assert got[3].isnan().all()


@every_activation
@main_pairings
@pytest.mark.parametrize("tokens", [2, 70])
def test_the_shared_expert_has_the_same_activation(device, activation, pairing, tokens):
    """With two tokens in MXFP4 under FP8, SwiGLU's layer would be thin."""
    layer = random_layer(pairing, 4, 512, 128, device, activation=activation)
    shared = random_shared(pairing[0], 512, 384, device, activation=activation)
    x, routing = randn(tokens, 512, device=device), random_routing(tokens, 4, 2, device)
    layer.check(x, *routing, shared=shared)
    shared = packed(shared, pairing[1], "halves" if activation.is_gated else None)
    layer.check(x, *routing, shared=shared)
    size = bs.moe_workspace_bytes(*layer.packed, tokens * 2, shared=shared)
    workspace = torch.full((size,), 0xFF, dtype=torch.uint8, device=device)
    got = layer.moe(x, *routing, shared=shared, workspace=workspace)
    assert_equal(got, layer.moe(x, *routing, shared=shared))


@both_kinds
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "fp8"])
def test_the_module_computes_saves_and_compiles(device, activation, format):
    def make():
        layer = random_layer(
            (format, "bf16"), 3, 128, 96, device, biases=True, activation=activation
        )
        shared = random_shared(format, 128, 160, device, activation=activation)
        return (
            layer,
            shared,
            bs.Experts(
                layer.gate_up, layer.down, input_format="bf16", shared=shared, **layer.options
            ),
        )

    layer, shared, experts = make()
    x, routing = randn(5, 128, device=device), random_routing(5, 3, 2, device)
    expected = layer.moe(x, *routing, shared=experts.shared)
    assert (experts.intermediate_size, experts.shared_intermediate_size) == (96, 160)
    assert_equal(experts.shared[0].unpack().dequantize(), shared[0].dequantize())
    loaded = make()[2]
    loaded.load_state_dict(experts.state_dict())
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
    for each in (
        experts,
        loaded,
        compiled,
        copy.deepcopy(experts),
        pickle.loads(pickle.dumps(experts)),
    ):
        assert_equal(each(x, *routing), expected)


def test_weights_of_the_other_kind_are_refused():
    gated = random_layer(("nvfp4", "bf16"), 2, 64, 32, "cpu")
    plain = random_layer(("nvfp4", "bf16"), 2, 64, 32, "cpu", activation=RELU2)
    inputs = torch.ones(3, 64), *random_routing(3, 2, 2, "cpu")
    gated_shared = gated.gate_up[0], gated.down[0]
    for call, message in [
        (lambda: gated.moe(*inputs, activation=RELU2), "gate_up must be packed without gate_up="),
        (
            lambda: bs.moe(inputs[0], *plain.packed, *inputs[1:]),
            "gate_up must be packed with gate_up=",
        ),
        (lambda: bs.Experts(gated.gate_up, gated.down, activation=RELU2), r"= \[E, I, H\], got"),
        (lambda: bs.Experts(plain.gate_up, plain.down), r"= \[E, 2 I, H\], got"),
        (lambda: plain.moe(*inputs, gate_up_bias=torch.ones(2, 64)), r"must have shape \[2, 32\]"),
        (lambda: plain.moe(*inputs, shared=gated_shared), r"= \[I', H\], got"),
        (
            lambda: plain.moe(
                *inputs, shared=packed((plain.gate_up[0], plain.down[0]), None, "halves")
            ),
            "shared gate_up must be packed without gate_up=",
        ),
        (lambda: bs.GeGLU("erf"), "^GeGLU: approximate must"),
        (lambda: gated.expected(*inputs, activation=bs.GeGLU), "activation must be a SwiGLU, a"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
