"""The NVFP4 experts that SGLang's own Gemma 4 and Nemotron blocks build, against plain PyTorch."""

from sglang_support import CPU, worker

# isort: split
import functools

import pytest
import torch
from sglang.srt.configs.nemotron_h import NemotronHConfig
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.models.gemma4_causal import Gemma4MoE
from sglang.srt.models.nemotron_h import NemotronHMoE
from torch.nn.functional import gelu
from transformers import Gemma4TextConfig

import checkpoints
from blockscale.compat.sglang._loading import take_layers
from checkpoints import EXPERTS, HIDDEN, SCALE, TOP_K, WIDTH, assert_close
from schemes import KINDS
from test_sglang_experts import config_of

kinds = pytest.mark.parametrize("kind", ["modelopt nvfp4", "compressed w4a4"])


def check(block, kind, shards, activate, scale=1.0):
    """`activate` takes a product for each of the first projection's shards."""
    layer, stored = block.experts, checkpoints.random_layer("nvfp4", 0)
    take_layers(block)
    for expert, shard, last, tensor in stored.tensors(KINDS[kind].tensors):
        name = f"{'w2' if shard == 'w2' else 'w13'}_{last}"
        if shard in (*shards, "w2"):
            parameter = layer.get_parameter(name)
            parameter.weight_loader(parameter, tensor, name, shard_id=shard, expert_id=expert)
    DefaultModelLoader.postprocess_weights(layer, CPU)
    assert layer.blockscale_check == "passed"
    assert not block.topk.topk_config.apply_routed_scaling_factor_on_output

    x, logits, weights, ids = checkpoints.random_tokens()
    values = {shard: w.dequantize(torch.float64)[ids] for shard, w in stored.weights.items()}
    h = activate(*(torch.einsum("th,tkih->tki", x.double(), values[shard]) for shard in shards))
    expected = torch.einsum("tk,tki,tkhi->th", scale * weights.double(), h, values["w2"])
    assert_close(layer(x, StandardTopKOutput(weights, ids, logits)), expected)


@kinds
@pytest.mark.parametrize(("name", "approximate"), [("gelu", "none"), ("gelu_tanh", "tanh")])
def test_gemma_4_has_gelu_gates(llama, kind, name, approximate):
    config = Gemma4TextConfig(
        hidden_size=HIDDEN, num_experts=EXPERTS, top_k_experts=TOP_K, moe_intermediate_size=WIDTH
    )
    with worker(llama):
        with set_default_torch_dtype(torch.bfloat16):
            block = Gemma4MoE(HIDDEN, 0, config, config_of(kind), "moe", name)
        gate = functools.partial(gelu, approximate=approximate)
        check(block, kind, ("w1", "w3"), lambda g, u: gate(g) * u)
    assert block.experts.quant_method._activation.approximate == approximate


@kinds
def test_nemotron_has_relu_squared_and_no_gate(llama, kind):
    config = NemotronHConfig(
        hidden_size=HIDDEN,
        n_routed_experts=EXPERTS,
        num_experts_per_tok=TOP_K,
        moe_intermediate_size=WIDTH,
        n_shared_experts=0,
        routed_scaling_factor=SCALE,
    )
    with worker(llama):
        with set_default_torch_dtype(torch.bfloat16):
            block = NemotronHMoE(config, 0, config_of(kind), "mixer")
        check(block, kind, ("w1",), lambda up: up.relu().square(), SCALE)
