import json

import pytest
import torch

from support.checkpoints import save, stored, stored_experts
from support.models import command

NAMES = ("gate_proj", "up_proj", "down_proj")


def test_inspect_tells_formats_sizes_scales_and_kernels(tmp_path):
    tensors = stored_experts("v4-experts", "l.0.experts", 2, 64, 64)[0]
    tensors["l.0.experts.1.w2.scale"].view(torch.uint8)[0] = torch.tensor([100, 130])
    for style in ("v4", "v4.1", "modelopt"):
        tensors |= stored(style, style, torch.full((128, 128), 448.0))[0]
    tensors["head.weight"] = torch.ones(3, 5).bfloat16()
    result = command("inspect", "--json", save(tmp_path, tensors, shards=2))
    found = json.loads(result.stdout)
    assert (result.exit_code, found["problems"]) == (0, [])
    assert found["bytes"] == sum(tensor.nbytes for tensor in tensors.values())
    weights = {w["name"]: w for w in found["weights"]}
    for name, format, kernel in [
        ("v4", "fp8", "tuned, FP8 input"),
        ("v4.1", "fp8", "tuned, FP8 input"),
        ("modelopt", "nvfp4", "tuned, bf16 input"),
        ("l.0.experts.0.w2", "mxfp4", "fused, bf16 or FP8 input"),
        ("l.0.experts.1.w2", "mxfp4", "fused, bf16 input"),
        ("head", "bf16", "PyTorch"),
    ]:
        assert (weights[name]["format"], weights[name]["kernel"]) == (format, kernel)
    assert weights["l.0.experts.1.w2"]["scale_range"] == [2**-27, 8]
    assert weights["modelopt"]["scale_range"] == pytest.approx([448 / 6] * 2)

    shown = command("inspect", tmp_path, "--json", tmp_path / "found.json").stdout
    assert ["l.*.experts.*.w1", "2", "mxfp4"] in [line.split()[:3] for line in shown.splitlines()]
    assert json.loads((tmp_path / "found.json").read_text()) == found


def test_inspect_lists_every_problem(tmp_path):
    tensors = {}
    for module in "abc":
        tensors |= stored("modelopt", module, torch.randn(32, 32))[0]
    tensors["a.weight_scale"].view(torch.uint8)[0, 0] = 0x7F
    del tensors["b.weight_scale"]
    result = command("inspect", save(tmp_path, tensors))
    assert result.exit_code == 1
    assert all(part in result.stdout for part in ("Problems: 2", "'a.weight_scale'", "'b.weight'"))
    result = command("inspect", tmp_path / "absent")
    assert (result.exit_code, "no such file or folder" in result.stderr) == (1, True)


def drop(part):
    return lambda tensors: {name: tensor for name, tensor in tensors.items() if part not in name}


def add(extra):
    return lambda tensors: tensors | extra


@pytest.mark.parametrize(
    ("change", "config", "cause"),
    [
        (drop("1.up_proj"), {}, "1.up_proj.weight': the checkpoint has no such tensor"),
        (drop("up_proj"), {}, "0.up_proj.weight': the checkpoint has no such tensor"),
        (drop("gate_proj"), {}, "these experts have no gate"),
        (dict, {"num_experts": 3}, "2.gate_proj.weight': the checkpoint has no such tensor"),
        (
            add({"layers.2.norm.weight": torch.ones(4)}),
            {"num_hidden_layers": 3},
            "no tensor belongs to layer 1",
        ),
        (dict, {"hidden_act": "relu"}, "hidden_act must be silu"),
        (
            dict,
            {"quantization_config": {"transform_config": [{"location": "input"}]}},
            "transform_config",
        ),
        (
            add(stored("ct-mxfp4", "layers.0.experts.1.up_proj", torch.ones(64, 32))[0]),
            {},
            "must have the shape",
        ),
        (
            add({"stack": torch.ones(2, 4, 4).to(torch.float8_e4m3fn)}),
            {},
            "layout that is not supported",
        ),
    ],
)
def test_inspect_finds_what_loading_would_refuse(tmp_path, change, config, cause):
    tensors = stored_experts("ct-mxfp4", "layers.0.experts", 2, 32, 32, NAMES)[0]
    result = command("inspect", save(tmp_path, change(tensors), config), "--json")
    (problem,) = json.loads(result.stdout)["problems"]
    assert (result.exit_code, cause in problem) == (1, True)


def test_inspect_misses_no_shard_or_tensor(tmp_path):
    first = tmp_path / "model-00001-of-00002.safetensors"
    (
        save(tmp_path, {"a.weight": torch.ones(2, 2), "b": torch.ones(1)}) / "model.safetensors"
    ).rename(first)
    for path in (tmp_path, first):
        assert (
            "00002-of-00002.safetensors: this shard of 2 is missing"
            in command("inspect", path).stdout
        )
    first.rename(tmp_path / "shard.safetensors")
    index = {"weight_map": {"a.weight": "shard.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "'b': the shard has it, but the index does not" in command("inspect", tmp_path).stdout


def test_names_stay_text_in_a_terminal(tmp_path):
    names = {"a:smile:b": "a:smile:b", "[red]c": "[red]c", "d\x1b[2J\u202ee": r"d\x1b[2J\u202ee"}
    folder = save(tmp_path / "f\x1b[31m", {f"{name}.weight": torch.ones(2, 2) for name in names})
    shown = command("inspect", folder).stdout
    assert all(text in shown for text in names.values())
    save(folder, {"g:smile:.weight": torch.ones(2, 2).to(torch.float8_e4m3fn)})
    for result in (command("inspect", folder), command("inspect", folder / "absent")):
        assert r"f\x1b[31m" in result.output
        assert "\x1b" not in result.output
    assert "g:smile:" in command("inspect", folder).stdout
