"""Gemma 4's GELU gates and Nemotron-H's experts without a gate, against transformers' own."""

import json

import pytest
import torch
import transformers

import blockscale as bs
from support.checkpoints import read_all, save, stored
from support.models import (
    BF16_ERROR,
    COMMON,
    IDS,
    UNUSUAL,
    command,
    logits,
    on_a_grid,
    quantize,
    small_model,
    total_error,
    worst_error,
)

# A kind of model, its settings, and its activation.
MODELS = {
    "gemma4": ("gemma4_text", {}, bs.GeGLU()),
    "gemma4-erf": ("gemma4_text", {"hidden_activation": "gelu"}, bs.GeGLU("none")),
    "nemotron": ("nemotron_h", {"moe_intermediate_size": 96}, bs.ReLU2()),
    "nemotron-latent": ("nemotron_h", {"moe_latent_size": 64}, bs.ReLU2()),
}
KINDS = ["gemma4_text", "nemotron_h"]


def expert_layers(model):
    return {name: module for name, module in model.named_modules() if name.endswith(".experts")}


def activations(model):
    return {layer.quantized.activation for layer in expert_layers(model).values()}


def save_with_quantized_experts(folder, model, style):
    """With a module for each expert and projection. `model` gets the dequantized weights."""
    model.save_pretrained(folder / "floats")
    tensors = {n: t for n, t in read_all(folder / "floats").items() if ".experts." not in n}
    parents = {}
    for name, layer in expert_layers(model).items():
        parents[name] = name.replace("model.", "backbone.") if "mixer" in name else name
        for key, stack in layer.state_dict().items():
            projections = ("gate_proj", "up_proj") if key == "gate_up_proj" else (key,)
            for expert, rows in enumerate(stack):
                for projection, weight in zip(
                    projections, rows.chunk(len(projections)), strict=True
                ):
                    parts, values = stored(style, f"{parents[name]}.{expert}.{projection}", weight)
                    tensors |= parts
                    weight.copy_(values)
    save(folder / "out", tensors, json.loads((folder / "floats" / "config.json").read_text()))
    return parents


@torch.no_grad()
def assert_same_experts(ours, theirs):
    x = torch.randn(9, ours.hidden_size).bfloat16().float()
    weights, ids = torch.rand(9, 2), torch.tensor([[0, 1]] * 9)
    got = ours(*(t.to(ours.down.device) for t in (x, weights, ids)))
    assert worst_error(got.cpu(), theirs(x, ids, weights)) < 5e-3


@pytest.mark.parametrize("style", ["modelopt", "ct-nvfp4", "ct-mxfp4", "ct-channel"])
@pytest.mark.parametrize("name", MODELS)
def test_checkpoints_match_transformers(auto_device, tmp_path, name, style):
    kind, settings, activation = MODELS[name]
    model, out = small_model(kind, **settings), tmp_path / "out"
    for layer, parent in save_with_quantized_experts(tmp_path, model, style).items():
        experts = bs.Checkpoint(out).experts(parent, auto_device, input_format="bf16")
        assert experts.activation == activation
        assert_same_experts(experts, model.get_submodule(layer))
    assert command("inspect", out).exit_code == 0
    loaded = bs.hf.load(out, device_map=auto_device, input_format="bf16")
    assert activations(loaded) == {activation}
    assert loaded.num_parameters() == model.num_parameters()
    assert worst_error(logits(loaded), logits(model)) < BF16_ERROR


@pytest.mark.parametrize("kind", KINDS)
def test_what_modelopt_exports_runs_as_in_transformers(tmp_path, kind):
    tool = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint

    model = small_model(kind)
    exported = small_model(kind)
    exported.load_state_dict(model.state_dict())
    tool.quantize(exported, tool.NVFP4_DEFAULT_CFG, lambda each: each(IDS))
    export_hf_checkpoint(exported, export_dir=tmp_path)
    loaded = bs.hf.load(tmp_path)
    for name, layer in expert_layers(model).items():
        ours = loaded.get_submodule(name).quantized
        for stack, w in zip(layer.state_dict().values(), (ours.gate_up, ours.down), strict=True):
            values = w.unpack().dequantize()
            assert total_error(values, stack) < 0.11  # NVFP4's noise is 0.095
            stack.copy_(values)
        parent = name.replace("model.", "backbone.") if "mixer" in name else name
        assert_same_experts(ours, layer)
        assert_same_experts(bs.Checkpoint(tmp_path).experts(parent), layer)


def test_the_language_model_inside_a_whole_gemma_4(tmp_path):
    text = COMMON | UNUSUAL["gemma4_text"] | {"initializer_range": 0.06}
    config = transformers.AutoConfig.for_model("gemma4", text_config=text)
    model = on_a_grid(transformers.AutoModelForImageTextToText.from_config(config).eval())
    model.save_pretrained(tmp_path / "in")
    assert quantize(tmp_path / "in", tmp_path / "out", format="mxfp4").exit_code == 0
    loaded = bs.hf.load(tmp_path / "out")
    assert activations(loaded) == {bs.GeGLU()}
    assert worst_error(logits(loaded), logits(model)) < BF16_ERROR
    experts = bs.Checkpoint(tmp_path / "out").experts("model.language_model.layers.1.experts")
    assert experts.activation == bs.GeGLU()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.filterwarnings("ignore:Use bs.hf.load")
def test_quantized_experts_are_saved_with_their_values(tmp_path, kind, any_format):
    model = small_model(kind)
    expected = logits(model)
    bs.hf.quantize(model, any_format, experts_only=True, input_format="bf16")
    assert 0 < total_error(logits(model), expected) < 0.3
    model.save_pretrained(tmp_path)
    loaded = bs.hf.load(tmp_path, input_format="bf16")
    for name, layer in expert_layers(model).items():
        both = layer.quantized, loaded.get_submodule(name).quantized
        for key in ("gate_up", "down"):
            assert torch.equal(*(getattr(each, key).unpack().dequantize() for each in both))
    assert worst_error(logits(loaded), logits(model)) < BF16_ERROR


def test_other_experts_without_a_gate_stay_in_floats():
    model = on_a_grid(small_model("nemotron_h", mlp_hidden_act="silu"))
    expected = logits(model)
    bs.hf.quantize(model, "mxfp4")
    assert not any(hasattr(layer, "quantized") for layer in expert_layers(model).values())
    assert worst_error(logits(model), expected) < BF16_ERROR


def test_a_gate_that_the_model_lacks_is_refused(tmp_path):
    save_with_quantized_experts(tmp_path, small_model("nemotron_h"), "modelopt")
    tensors = read_all(tmp_path / "out")
    ups = {name: t for name, t in tensors.items() if ".experts." in name and "up_proj" in name}
    tensors |= {name.replace("up_proj", "gate_proj"): t.clone() for name, t in ups.items()}
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    with pytest.raises(ValueError, match="no gate, but it has one"):
        bs.hf.load(save(tmp_path / "gated", tensors, config))
