"""What `blockscale quantize` writes for Gemma 4 and Nemotron-H, through vLLM's loader."""

# ruff: noqa: I001
from vllm_support import DEVICE, engine_config, worker
from tiny_models import rows

import pytest
import torch
import transformers
import vllm
from torch.nn import functional
from typer.testing import CliRunner
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model

import blockscale as bs
from blockscale.cli import app
from checkpoints import EXPERTS, assert_close, random_tokens

COMMON = {"vocab_size": 128, "hidden_size": 128, "num_hidden_layers": 2, "head_dim": 64}
COMMON |= {"num_attention_heads": 2, "num_key_value_heads": 2, "moe_intermediate_size": 192}
COMMON |= {"intermediate_size": 128, "max_position_embeddings": 1024, "initializer_range": 0.1}
GEMMA = COMMON | {"enable_moe_block": True, "num_experts": EXPERTS, "top_k_experts": 2}
GEMMA |= {"layer_types": ["sliding_attention", "full_attention"], "global_head_dim": 128}
GEMMA |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA |= {"hidden_size_per_layer_input": 0}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
VISION |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 16}
NEMOTRON = COMMON | {"n_routed_experts": EXPERTS, "num_experts_per_tok": 2, "num_hidden_layers": 3}
NEMOTRON |= {"layers_block_type": ["mamba", "moe", "attention"], "mamba_num_heads": 4}
NEMOTRON |= {"n_groups": 1, "moe_shared_expert_intermediate_size": 128}
# A kind of model, its settings, and the checkpoint's name for its layer 1.
MODELS = {
    "gemma4": ("gemma4_text", GEMMA, "model.layers.1"),
    "gemma4-whole": (
        "gemma4",
        {"text_config": GEMMA, "vision_config": VISION},
        "model.language_model.layers.1",
    ),
    "nemotron": ("nemotron_h", NEMOTRON, "backbone.layers.1.mixer"),
    "nemotron-latent": (
        "nemotron_h",
        NEMOTRON | {"hidden_size": 256, "moe_latent_size": 128},
        "backbone.layers.1.mixer",
    ),
}
FAILS_IN_VLLM_0_35 = pytest.mark.xfail(
    vllm.__version__.startswith("0.35."),
    reason="For experts without a gate, it looks up the scheme of a projection called None",
    raises=ValueError,
    strict=True,
)


def write(folder, name, *options, **changes):
    kind, settings, _ = MODELS[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **settings | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder / "in")
    words = ["quantize", str(folder / "in"), str(folder / "out"), *options]
    result = CliRunner().invoke(app, words)
    assert result.exit_code == 0, result.output
    return folder / "out"


def loaded_rows(out):
    with worker(engine_config(out, language_model_only=True)) as config:
        return rows(get_model(vllm_config=config))


def exact_result(checkpoint, layer, x, weights, ids):
    def matrices(projection):
        names = (f"{layer}.experts.{expert}.{projection}" for expert in range(EXPERTS))
        return torch.stack([checkpoint.weight(n).dequantize(torch.float64).to(x) for n in names])

    def sums(projection):
        return torch.einsum("th,tkih->tki", x, matrices(projection)[ids])

    if layer.endswith("mixer"):
        h = sums("up_proj").relu().square()
    else:
        h = functional.gelu(sums("gate_proj"), approximate="tanh") * sums("up_proj")
    return torch.einsum("tki,tkhi,tk->th", h, matrices("down_proj")[ids], weights.double())


@pytest.mark.parametrize(
    ("format", "expert_format"), [("nvfp4", "nvfp4"), ("mxfp4", "mxfp4"), ("fp8", "nvfp4")]
)
@pytest.mark.parametrize("name", MODELS)
def test_the_experts_are_ours_and_have_the_written_values(
    request, tmp_path, name, format, expert_format
):
    if name.startswith("nemotron") and format != expert_format:
        request.applymarker(FAILS_IN_VLLM_0_35)
    options = ("--format", format, "--expert-format", expert_format, "--all-experts")
    out = write(tmp_path, name, *options)
    with worker(engine_config(out, language_model_only=True)) as config:
        model = get_model(vllm_config=config)
        layer = next(
            module
            for path, module in model.named_modules()
            if ".layers.1." in path and path.endswith(".routed_experts")
        )
        x, _, weights, ids = random_tokens()
        with set_forward_context(None, config):
            got = layer.forward_modular(x.clone(), weights, ids)
    ours = {what for what, who, _ in rows(model) if who == "blockscale"}
    assert ours >= {f"dense {format.upper()}", f"experts {expert_format.upper()}"}
    exact = exact_result(bs.Checkpoint(out), MODELS[name][2], x.double(), weights, ids)
    assert_close(got, exact)


@FAILS_IN_VLLM_0_35
def test_nemotrons_experts_that_are_left_in_floats_load(tmp_path):
    out = write(tmp_path, "nemotron", "--format", "fp8", "--expert-format", "nvfp4")
    with worker(engine_config(out)) as config:
        model = get_model(vllm_config=config)
    down = bs.Checkpoint(out).weight("backbone.layers.1.mixer.experts.3.down_proj", DEVICE)
    assert torch.equal(model.model.layers[1].mixer.experts.routed_experts.w2_weight[3], down)


@pytest.mark.parametrize("name", ["gemma4", "gemma4-whole", "nemotron"])
def test_the_experts_alone_are_quantized(tmp_path, name):
    out = write(tmp_path, name, "--format", "nvfp4", "--experts-only")
    assert [what for what, who, _ in loaded_rows(out) if who == "blockscale"] == ["experts NVFP4"]


@pytest.mark.parametrize("name", ["gemma4", pytest.param("nemotron", marks=FAILS_IN_VLLM_0_35)])
@pytest.mark.parametrize("size", [64, 128])
def test_fp8_loads_with_and_without_whole_blocks(tmp_path, name, size):
    sizes = {"moe_intermediate_size": 128 + size, "head_dim": size, "global_head_dim": size}
    out = write(tmp_path, name, "--format", "fp8", **sizes)
    assert {what for what, _, _ in loaded_rows(out)} >= {"dense FP8", "experts FP8"}
