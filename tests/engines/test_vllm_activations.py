"""Experts with Gemma's GELU gates, and with Nemotron's ReLU squared, which has no gate."""

# ruff: noqa: I001
from vllm_support import finish, reload_weights
from tiny_models import rows

import pytest
import torch
from torch.nn import functional
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import reload

from checkpoints import SCALE, SHARDS, random_tokens
from schemes import KINDS
from test_vllm_experts import addresses, build, load

# By vLLM's names, from the sums of w1 and w3.
ACTIVATIONS = {
    "gelu": lambda gate, up: functional.gelu(gate) * up,
    "gelu_tanh": lambda gate, up: functional.gelu(gate, approximate="tanh") * up,
    "relu2_no_mul": lambda up, _: up.relu().square(),
}


def check(config, layer, expected, activation, kind):
    x, logits, weights, ids = random_tokens()
    with set_forward_context(None, config):
        got = layer(x.clone(), logits)
    w1, w3, w2 = (expected.weights[shard].dequantize(torch.float64)[ids] for shard in SHARDS)
    h = ACTIVATIONS[activation](*(torch.einsum("th,tkih->tki", x.double(), w) for w in (w1, w3)))
    exact = SCALE * torch.einsum("tki,tkhi,tk->th", h, w2, weights.double())
    most = 0.08 if KINDS[kind].format == "fp8" else 0.01  # FP8 activations give up to 0.06
    assert (got - exact).norm() < most * exact.norm()


@pytest.mark.parametrize("kind", ["modelopt nvfp4", "compressed w4a4", "compressed mxfp4", "v3"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_they_load_run_and_reload(vllm_config, reload_mode, kind, activation):
    names = ("w1", "w2", None if activation.endswith("no_mul") else "w3")
    layer = build(vllm_config, kind, activation=activation, swiglu_limit=None, ckpt_names=names)
    reload.record_metadata_for_reloading(layer)
    expected = load(layer, kind, 0, names)
    finish(vllm_config, layer)
    assert rows(layer)[0][1] == "blockscale"
    check(vllm_config, layer, expected, activation, kind)
    before = addresses(layer)
    expected = reload_weights(vllm_config, layer, lambda: load(layer, kind, 1, names))
    assert addresses(layer) == before
    check(vllm_config, layer, expected, activation, kind)


@pytest.mark.parametrize(("activation", "form"), [("gelu", "none"), ("gelu_tanh", "tanh")])
def test_each_gelu_keeps_its_form(vllm_config, activation, form):
    """They differ by less than bfloat16's rounding."""
    layer = build(vllm_config, "modelopt nvfp4", activation=activation, swiglu_limit=None)
    assert layer.routed_experts.quant_method.activation.approximate == form
