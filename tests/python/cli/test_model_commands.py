import json
import math

import pytest
import safetensors.torch
import torch

import blockscale as bs
from blockscale.checkpoint import _writer
from support.checkpoints import read_all, save, stored, stored_experts
from support.models import (
    SETTINGS,
    WORDS,
    command,
    logits,
    quantize,
    save_official,
    small_model,
    worst_error,
)


@pytest.mark.parametrize("kind", SETTINGS)
def test_the_command_quantizes_as_the_function_does(auto_device, tmp_path, kind, any_format):
    model = small_model(kind)
    model.save_pretrained(tmp_path / "in", max_shard_size="500KB")
    result = quantize(
        tmp_path / "in", tmp_path / "out", "--json", format=any_format, device=auto_device
    )
    assert json.loads(result.stdout)["bytes"] == sum(
        t.nbytes for t in read_all(tmp_path / "out").values()
    )
    assert torch.equal(
        logits(bs.hf.load(tmp_path / "out")), logits(bs.hf.quantize(model, any_format))
    )


@pytest.mark.parametrize("kind", ["deepseek_v4", "gpt_oss"])
def test_a_quantized_model_changes_its_format(tmp_path, kind):
    model = small_model(kind)
    save_official(tmp_path / "in", model)
    assert quantize(tmp_path / "in", tmp_path / "out", "--expert-format", "mxfp4").exit_code == 0
    bs.hf.quantize(model, "nvfp4", expert_format="mxfp4")
    assert worst_error(logits(bs.hf.load(tmp_path / "out")), logits(model)) < 0.02


def test_fused_experts_are_split(tmp_path):
    model = small_model("qwen3_moe")
    model.save_pretrained(tmp_path / "in", save_original_format=False)
    quantize(tmp_path / "in", tmp_path / "out")
    assert "model.layers.1.mlp.experts.1.up_proj.weight_packed" in read_all(tmp_path / "out")
    assert torch.equal(logits(bs.hf.load(tmp_path / "out")), logits(bs.hf.quantize(model, "nvfp4")))


def test_matrices_that_engines_join_share_a_global_scale(source, tmp_path):
    quantize(source, tmp_path / "out")
    scales = {k: float(t) for k, t in read_all(tmp_path / "out").items() if "global" in k}
    for names in (["self_attn.q", "self_attn.k", "self_attn.v"], ["mlp.gate", "mlp.up"]):
        assert len({scales[f"model.layers.1.{n}_proj.weight_global_scale"] for n in names}) == 1
    assert len(set(scales.values())) == 8


@pytest.mark.parametrize(("value", "cause"), [(math.nan, "must be finite"), (None, "is missing")])
def test_a_bad_weight_is_named_and_nothing_is_written(source, tmp_path, any_format, value, cause):
    tensors, name = read_all(source), "model.layers.1.mlp.up_proj.weight"
    tensors = {key: tensor.clone() for key, tensor in tensors.items() if value or key != name}
    if value:
        tensors[name][3, 3] = value
    safetensors.torch.save_file(tensors, source / "model.safetensors")
    result = quantize(source, tmp_path / "out", format=any_format)
    assert (result.exit_code, name in result.stderr, cause in result.stderr) == (1, True, True)
    assert list(tmp_path.iterdir()) == [source]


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
        ("v4.1", "fp8", "general"),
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


def test_eval_agrees_with_a_direct_computation(auto_device, source, tmp_path):
    ids = torch.randint(96, (41,))
    (tmp_path / "text").write_text(" ".join(WORDS[number] for number in ids), "utf-8-sig")
    options = ["--text", tmp_path / "text", "--context", 25, "--device", auto_device, "--json"]
    plain, nvfp4 = json.loads(command("eval", source, "--format", "nvfp4", *options).stdout)[
        "results"
    ]

    def predict(model):
        with torch.no_grad():
            parts = [model(part[None]).logits[0] for part in ids[:-1].split(25)]
        return torch.cat(parts).log_softmax(-1)

    model = bs.hf.load(source)
    p, q = predict(model), predict(bs.hf.quantize(model, "nvfp4"))
    for row, predicted in ((plain, p), (nvfp4, q)):
        perplexity = torch.nn.functional.nll_loss(predicted, ids[1:]).exp()
        assert row["perplexity"] == pytest.approx(float(perplexity), rel=2e-3)
        assert row["tokens_per_second"] > 0
    divergence = torch.nn.functional.kl_div(q, p, reduction="batchmean", log_target=True)
    assert (plain["kl_divergence"], nvfp4["kl_divergence"]) == (
        0,
        pytest.approx(float(divergence), 0.02),
    )
    assert nvfp4["weight_bytes"] < plain["weight_bytes"] / 3

    quantize(source, tmp_path / "out")
    rows = json.loads(command("eval", tmp_path / "out", "--baseline", source, *options).stdout)
    assert rows["results"][1]["kl_divergence"] == pytest.approx(nvfp4["kl_divergence"])
    assert "needs --baseline" in command("eval", tmp_path / "out", *options[:-1]).stdout


def test_eval_names_what_is_wrong(source, tmp_path):
    (tmp_path / "short").write_text("w1")
    (tmp_path / "binary").write_bytes(b"\xff\xfe\xff")
    quantize(source, tmp_path / "out")
    small_model("llama").save_pretrained(tmp_path / "bare")
    for arguments, message in [
        ([source, "--text", tmp_path / "short"], "at least two tokens"),
        ([source, "--text", tmp_path / "binary"], "binary: is not UTF-8"),
        ([tmp_path / "out", "--format", "fp8"], "quantized already"),
        ([tmp_path / "bare"], "holds no tokenizer"),
    ]:
        result = command("eval", *arguments, "--device", "cpu")
        assert (result.exit_code, message in result.stderr) == (1, True)


def test_a_shard_ends_with_the_layer_that_makes_it_large_enough(tmp_path, monkeypatch):
    small_model("mixtral", num_hidden_layers=12).save_pretrained(tmp_path / "in")
    quantize(tmp_path / "in", tmp_path / "small")
    assert [path.name for path in (tmp_path / "small").glob("model*")] == ["model.safetensors"]
    monkeypatch.setattr(_writer, "_LEAST_SHARD_BYTES", 180_000)  # a layer has 58 kB
    quantize(tmp_path / "in", tmp_path / "out")
    shards = json.loads((tmp_path / "out" / "model.safetensors.index.json").read_text())
    pairs = {(k.split(".")[2], v) for k, v in shards["weight_map"].items() if "layers" in k}
    assert (len(pairs), len({shard for _, shard in pairs})) == (12, 4)
