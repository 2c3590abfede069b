"""Which layers `blockscale quantize` takes, and that the result computes what its tensors say."""

import json
import re

import pytest
import torch

import blockscale as bs
from support.checkpoints import read_all, save, stored
from support.models import (
    BF16_ERROR,
    SETTINGS,
    UNUSUAL,
    logits,
    on_a_grid,
    quantize,
    save_official,
    small_model,
    worst_error,
)


def run(model, folder, *options, format="nvfp4"):
    """Returns the summary, the quantization config and the tensors."""
    if model is not None:
        model.save_pretrained(folder / "in")
    result = quantize(folder / "in", folder / "out", "--json", *options, format=format)
    assert result.exit_code == 0, result.stderr
    config = json.loads((folder / "out" / "config.json").read_text())["quantization_config"]
    return json.loads(result.stdout), config, read_all(folder / "out")


def is_among(name, targets):
    return any(re.match(t[3:], name) if t.startswith("re:") else t == name for t in targets)


def group_of(name, config):
    """As engines find it."""
    groups = config["config_groups"].values()
    found = [g for g in groups if "Linear" in g["targets"] or is_among(name, g["targets"])]
    (group,) = [None] if is_among(name, config["ignore"]) else found
    return group


def assert_all_declared(summary, config, tensors):
    for name, tensor in tensors.items():
        module = name.removesuffix(".weight")
        if name.endswith("weight_scale"):
            assert group_of(name.removesuffix(".weight_scale"), config) is not None, name
        elif tensor.dim() > 1 and tensor.element_size() > 1 and tensor.is_floating_point():
            assert re.sub(r"(?<=experts\.)\d+", "*", module) in summary["unquantized_layers"]
            assert group_of(module, config) is None, name


@pytest.mark.parametrize("kind", SETTINGS | UNUSUAL)
def test_the_result_has_the_sources_logits_and_lists_its_floats(tmp_path, kind):
    model = on_a_grid(small_model(kind))
    summary, config, tensors = run(model, tmp_path, format="mxfp4")
    if kind != "gpt_oss":
        assert_all_declared(summary, config, tensors)
    assert not any(".experts" in name for name in summary["unquantized_layers"])
    loaded = bs.hf.load(tmp_path / "out")
    assert worst_error(logits(loaded), logits(model)) < BF16_ERROR
    assert torch.equal(logits(bs.hf.quantize(model, "mxfp4", for_engines=True)), logits(loaded))
    for number, each in enumerate((model, loaded)):
        each.save_pretrained(tmp_path / str(number))
        assert torch.equal(logits(bs.hf.load(tmp_path / str(number))), logits(loaded))


@pytest.mark.parametrize(
    ("kind", "format", "layer", "reason"),
    [
        ("hunyuan_v1_moe", "nvfp4", "mlp.gate.wg", "a router"),
        ("jamba", "nvfp4", "mamba.dt_proj", "the model's code reads its weight"),
        ("deepseek_v4", "nvfp4", "attn.wo_a", "engines need it so"),
        ("deepseek_v4", "mxfp4", "attn.wo_a", "engines need it so"),
        ("deepseek_v32", "fp8", "indexer.wk", "engines need it so"),
        ("deepseek_v3", "nvfp4", "self_attn.kv_b_proj", "engines need it so"),
        ("gpt_oss", "mxfp4", "self_attn.q_proj", "engines need it so"),
        ("granitemoehybrid", "nvfp4", "mamba.out_proj", None),  # only training reads it
        ("deepseek_v4", "fp8", "attn.wo_a", None),
    ],
)
def test_layers_that_must_stay_floats(tmp_path, kind, format, layer, reason):
    summary, _, tensors = run(small_model(kind), tmp_path, format=format)
    modules = {name.rpartition(".")[0] for name in tensors if f".{layer}." in name}
    assert {summary["reasons"].get(module) for module in modules} == {reason}
    assert {f"{module}.weight_scale" in tensors for module in modules} == {reason is None}


def test_gpt_oss_is_written_as_its_makers_write_it(tmp_path):
    model = small_model("gpt_oss")
    summary, config, tensors = run(model, tmp_path, format="mxfp4")
    saved = bs.hf.quantize(small_model("gpt_oss"), "mxfp4", for_engines=True)
    saved.save_pretrained(tmp_path / "saved")
    official = read_all(save_official(tmp_path / "official", model, None, None))
    torch.testing.assert_close(tensors, official, rtol=0, atol=0)
    assert read_all(tmp_path / "saved").keys() == official.keys()
    assert (config["quant_method"], summary["notes"]) == ("mxfp4", [])
    assert "Only bs.hf.load opens" in quantize(tmp_path / "in", tmp_path / "other").stdout


@pytest.mark.parametrize(
    ("settings", "dense", "experts"),
    [
        ({}, "block", "block"),
        ({"intermediate_size": 160}, "channel", "block"),
        ({"moe_intermediate_size": 96}, "block", "channel"),
        ({"num_key_value_heads": 2}, "channel", "block"),  # k would end inside a block of qkv
    ],
)
def test_fp8_always_has_fp8_inputs(tmp_path, settings, dense, experts):
    sizes = {"intermediate_size": 128, "moe_intermediate_size": 128, "num_key_value_heads": 4}
    model = small_model("qwen3_moe", mlp_only_layers=[0], **sizes | settings)
    _, config, _ = run(model, tmp_path, format="fp8")
    for name, strategy in (("0.mlp.down_proj", dense), ("1.mlp.experts.1.up_proj", experts)):
        group = group_of(f"model.layers.{name}", config)
        assert group["weights"]["strategy"] == strategy
        assert (
            group["input_activations"]["strategy"]
            == {"block": "group", "channel": "token"}[strategy]
        )
    got = bs.Checkpoint(tmp_path / "out").weight("model.layers.0.mlp.down_proj").dequantize()
    expected = model.model.layers[0].mlp.down_proj.weight
    torch.testing.assert_close(got, expected, rtol=2**-4, atol=1e-6)


def test_fp8_as_vllm_needs_it_for_v4_and_llama_4(tmp_path):
    _, config, _ = run(small_model("deepseek_v4"), tmp_path / "v4", format="fp8")
    (group,) = config["config_groups"].values()
    assert is_among("model.layers.0.attn.wo_a", group["targets"])
    model = small_model("llama4_text", num_key_value_heads=4)
    _, config, _ = run(model, tmp_path / "llama4", format="fp8")
    assert group_of("model.layers.0.self_attn.q_proj", config)["weights"]["strategy"] == "channel"


def test_a_saved_layer_of_partial_blocks_leaves_the_others_their_fp8_inputs(tmp_path):
    save_official(tmp_path / "in", small_model("deepseek_v3"), "v3", "v3")
    bs.hf.load(tmp_path / "in").save_pretrained(tmp_path / "out")
    config = json.loads((tmp_path / "out" / "config.json").read_text())["quantization_config"]
    assert group_of("model.layers.0.mlp.down_proj", config)["input_activations"] is None
    assert group_of("model.layers.1.mlp.experts.0.down_proj", config)["input_activations"]


def test_a_saved_config_has_the_checkpoints_names(tmp_path):
    save_official(tmp_path / "in", small_model("deepseek_v4"))
    bs.hf.load(tmp_path / "in").save_pretrained(tmp_path / "out")
    config = json.loads((tmp_path / "out" / "config.json").read_text())["quantization_config"]
    scaled = [
        n.removesuffix(".weight_scale") for n in read_all(tmp_path / "out") if "weight_scale" in n
    ]
    assert any(name.endswith("attn.wq_b") for name in scaled)
    for name in scaled:
        assert group_of(name, config)["weights"]["num_bits"] == (4 if ".experts." in name else 8)


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_an_mtp_layer_keeps_its_values_and_size(tmp_path, format):
    tensors = read_all(save_official(tmp_path / "a", small_model("deepseek_v3"), "v3", "v3"))
    values = {}
    for name in ("self_attn.o_proj", "mlp.experts.0.up_proj", "self_attn.indexer.wk"):
        parts, values[name] = stored("v3", f"model.layers.2.{name}", torch.randn(128, 256))
        tensors |= parts
    tensors["model.layers.2.eh_proj.weight"] = torch.randn(128, 256)
    save(tmp_path / "in", tensors, json.loads((tmp_path / "a" / "config.json").read_text()))
    summary, config, written = run(None, tmp_path, format=format)
    assert_all_declared(summary, config, written)
    checkpoint = bs.Checkpoint(tmp_path / "out")
    assert torch.equal(
        checkpoint.weight("model.layers.2.self_attn.indexer.wk"), values.popitem()[1]
    )
    for name, expected in values.items():
        w = checkpoint.weight(f"model.layers.2.{name}")
        assert (w.format, torch.equal(w.dequantize(), expected)) == ("fp8", True)
        assert group_of(f"model.layers.2.{name}", config)["weights"]["num_bits"] == 8


@pytest.mark.parametrize("kind", ["qwen3_moe", "llama4_text", "qwen3_vl_moe", "gpt_oss"])
@pytest.mark.parametrize("is_quantized", [False, True])
def test_ignored_layers_stay_floats_with_those_joined_to_them(tmp_path, kind, is_quantized):
    model, patterns = on_a_grid(small_model(kind)), ["layers.0.*.experts", r"re:.*1\.self_attn\.k_"]
    if is_quantized:
        run(model, tmp_path / "first", format="mxfp4")
        (tmp_path / "first" / "out").rename(tmp_path / "in")
    options = [word for pattern in patterns for word in ("--ignore", pattern)]
    summary, config, tensors = run(
        None if is_quantized else model, tmp_path, *options, format="mxfp4"
    )
    assert_all_declared(summary, config, tensors)
    scaled = " ".join(name for name in tensors if name.endswith("weight_scale"))
    assert re.search(r"layers\.1\.\w+\.experts", scaled)
    assert not re.search(r"layers\.0\.\w+\.experts|layers\.1\.self_attn\.[qkv]_", scaled)
    loaded = logits(bs.hf.load(tmp_path / "out"))
    assert worst_error(loaded, logits(model)) < BF16_ERROR
    bs.hf.quantize(model, "mxfp4", ignore=patterns, for_engines=True)
    assert worst_error(loaded, logits(model)) < BF16_ERROR


def test_experts_alone(tmp_path):
    model = small_model("deepseek_v3")
    summary, config, tensors = run(model, tmp_path, "--experts-only")
    assert_all_declared(summary, config, tensors)
    assert {".experts." in name for name in tensors if name.endswith("weight_scale")} == {True}
    bs.hf.quantize(model, "nvfp4", experts_only=True)
    assert torch.equal(logits(bs.hf.load(tmp_path / "out")), logits(model))


def test_experts_alone_leave_other_quantized_layers_as_they_are(tmp_path):
    save_official(tmp_path / "in", small_model("deepseek_v4"), "v3", "v4")
    summary, config, tensors = run(None, tmp_path, "--experts-only", format="mxfp4")
    assert_all_declared(summary, config, tensors)
    before, after = (bs.Checkpoint(tmp_path / folder) for folder in ("in", "out"))
    for name in ("layers.1.attn.wo_a", "layers.1.ffn.shared_experts.w2"):
        assert torch.equal(after.weight(name).dequantize(), before.weight(name).dequantize())
    assert after.weight("layers.1.ffn.experts.0.w1").format == "mxfp4"
    assert logits(bs.hf.load(tmp_path / "out")).isfinite().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--ignore", "layers.7"], "'layers.7' matches no layer"),
        (["--ignore", "re:("], "'re:(' is bad"),
        (["--ignore", "layers"], "no expert or torch.nn.Linear layers to quantize; "),
        (["--experts-only"], "has no expert layers"),
    ],
)
def test_a_choice_that_means_nothing_is_refused(source, tmp_path, options, message):
    result = quantize(source, tmp_path / "out", *options)
    assert (result.exit_code, message in result.stderr) == (1, True)


@pytest.mark.parametrize(
    "kind", ["qwen3_moe", "llama4_text", "qwen3_vl_moe", "gpt_oss", "nemotron_h", "gemma4_text"]
)
@pytest.mark.parametrize("change", ["width", "fewer", "more"])
def test_experts_that_contradict_the_config_are_refused(tmp_path, kind, change):
    model = small_model(kind)
    model.save_pretrained(tmp_path / "in")
    config = model.config.get_text_config()
    count = next(
        key
        for key in ("num_experts", "num_local_experts", "n_routed_experts")
        if hasattr(config, key)
    )
    width = "moe_" * hasattr(config, "moe_intermediate_size") + "intermediate_size"
    key, step = {"width": (width, 32), "fewer": (count, -1), "more": (count, 1)}[change]
    setattr(config, key, getattr(config, key) + step)
    # The router and the shared experts follow the config, so that only the experts contradict it.
    type(model)(model.config).save_pretrained(tmp_path / "other")
    tensors = {n: t for n, t in read_all(tmp_path / "other").items() if ".experts." not in n}
    tensors |= {n: t for n, t in read_all(tmp_path / "in").items() if ".experts." in n}
    result = quantize(save(tmp_path / "other", tensors), tmp_path / "out")
    assert result.exit_code == 1
    assert re.search(r"tensor '.*experts.*(the config gives|no such tensor)", result.stderr)
