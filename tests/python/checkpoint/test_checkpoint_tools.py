"""Checkpoints pass between us and the formats' own tools, where those are installed."""

import pytest
import torch
import transformers

import blockscale as bs
from support.models import IDS, command, logits, save_official, small_model, worst_error

SCHEMES = ["NVFP4", "NVFP4A16", "MXFP4A16", "FP8_BLOCK", "FP8_DYNAMIC"]


def linear_layers(model):
    return {n: m for n, m in model.named_modules() if "layers" in n and hasattr(m, "in_features")}


def calibrate(tool, layer):
    """Gives it the scales that the tool computes from each block's extremes."""
    arguments, weight = layer.quantization_scheme.weights, layer.weight.data
    global_scale = None
    if hasattr(layer, "weight_global_scale"):
        global_scale = tool.utils.generate_gparam(weight.min(), weight.max())
        layer.weight_global_scale.data = global_scale
    if hasattr(layer, "input_global_scale"):
        layer.input_global_scale.data.fill_(100)
    block = arguments.block_structure or (1, arguments.group_size or weight.shape[1])
    amax = torch.nn.functional.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0]
    scale, _ = tool.utils.calculate_qparams(-amax, amax, arguments, global_scale)
    layer.weight_scale.data = scale.to(weight.dtype)


def decompressed(folder):
    config = transformers.CompressedTensorsConfig(dequantize=True)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)


def assert_same_weights(folder, model):
    """The tool dequantizes FP4 to bfloat16, through a scale that it rounds to that too."""
    checkpoint = bs.Checkpoint(folder)
    assert len(linear_layers(model)) == 14
    for name, layer in linear_layers(model).items():
        w = checkpoint.weight(name)
        tolerance = 2**-7 if w.format == "nvfp4" else 0
        torch.testing.assert_close(w.dequantize(), layer.weight.float(), rtol=tolerance, atol=0)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_what_compressed_tensors_writes_gives_its_values(tmp_path, scheme):
    library = pytest.importorskip("compressed_tensors")
    tool, model = library.quantization, small_model("llama", intermediate_size=256)
    config = tool.QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    tool.apply_quantization_config(model, config)
    expected = {}
    for name, layer in linear_layers(model).items():
        calibrate(tool, layer)
        expected[name] = tool.fake_quantize(
            layer.weight.data,
            layer.weight_scale.data,
            None,
            layer.quantization_scheme.weights,
            global_scale=getattr(layer, "weight_global_scale", None),
        )
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)

    assert_same_weights(tmp_path, decompressed(tmp_path))
    for name, layer in linear_layers(bs.hf.load(tmp_path)).items():
        got = layer.weight.unpack().dequantize()
        torch.testing.assert_close(got, expected.pop(name), rtol=3e-7, atol=0)
    assert not expected


@pytest.mark.parametrize("writer", ["command", "save_pretrained"])
@pytest.mark.parametrize("width", [160, 256])
def test_what_we_write_opens_in_compressed_tensors(tmp_path, any_format, writer, width):
    pytest.importorskip("compressed_tensors")
    model, out = small_model("llama", intermediate_size=width), tmp_path / "out"
    if writer == "command":
        model.save_pretrained(tmp_path / "in")
        command("quantize", tmp_path / "in", out, "--format", any_format, "--device", "cpu")
    else:
        bs.hf.quantize(model, any_format).save_pretrained(out)
    theirs = decompressed(out).float()
    assert_same_weights(out, theirs)
    tolerance = 0.2 if any_format == "fp8" else 0.02
    assert worst_error(logits(bs.hf.load(out)), logits(theirs)) < tolerance


@pytest.mark.parametrize("style", ["modelopt-fp8", "ct-channel", "v4.1", "modelopt"])
def test_other_publishers_weights_open_in_compressed_tensors_once_saved(tmp_path, style):
    pytest.importorskip("compressed_tensors")
    save_official(tmp_path / "in", small_model("llama", hidden_size=256), dense=style)
    bs.hf.load(tmp_path / "in").save_pretrained(tmp_path / "out")
    assert_same_weights(tmp_path / "in", decompressed(tmp_path / "out"))


def test_our_experts_open_in_compressed_tensors(tmp_path):
    pytest.importorskip("compressed_tensors")
    small_model("qwen3_moe").bfloat16().save_pretrained(tmp_path / "in")
    command("quantize", tmp_path / "in", tmp_path / "out", "--format", "mxfp4", "--device", "cpu")
    ours, theirs = (
        read(tmp_path / "out").model.layers[1].mlp.experts for read in (bs.hf.load, decompressed)
    )
    assert torch.equal(ours.quantized.gate_up.unpack().dequantize(), theirs.gate_up_proj.float())
    assert torch.equal(ours.quantized.down.unpack().dequantize(), theirs.down_proj.float())


def test_a_config_of_mixed_formats_gives_each_layer_its_own(tmp_path):
    tool = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.utils import is_match

    model = bs.hf.quantize(small_model("qwen3_moe"), "fp8", expert_format="nvfp4")
    model.save_pretrained(tmp_path)
    saved = transformers.AutoConfig.from_pretrained(tmp_path).quantization_config
    config, layer = tool.QuantizationConfig.model_validate(saved), torch.nn.Linear(1, 1)
    for name, bits in [("self_attn.q_proj", [8]), ("mlp.experts.1.up_proj", [4]), ("mlp.gate", [])]:
        assert bits == [
            group.weights.num_bits
            for group in config.config_groups.values()
            if is_match(f"model.layers.1.{name}", layer, group.targets, config.ignore)
        ]


def test_what_modelopt_exports_gives_its_values(tmp_path):
    tool = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    model = small_model("llama")
    tool.quantize(model, tool.NVFP4_DEFAULT_CFG, lambda each: each(IDS))
    export_hf_checkpoint(model, export_dir=tmp_path)
    ours = linear_layers(bs.hf.load(tmp_path))
    assert len(ours) == 14
    for name, layer in linear_layers(model).items():
        codes = NVFP4QTensor(ours[name].weight.shape, torch.float32, layer.weight.data)
        expected = codes.dequantize(
            scale=layer.weight_scale, double_scale=layer.weight_scale_2, block_sizes={-1: 16}
        )
        got = ours[name].weight.unpack().dequantize()
        torch.testing.assert_close(got, expected, rtol=3e-7, atol=0)
