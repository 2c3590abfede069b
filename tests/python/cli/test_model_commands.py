import json
import math
from pathlib import Path

import pytest
import safetensors.torch
import torch

import blockscale as bs
from blockscale.checkpoint import _writer
from support.checkpoints import read_all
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
    bs.hf.quantize(model, any_format, for_engines=True)
    assert torch.equal(logits(bs.hf.load(tmp_path / "out")), logits(model))


@pytest.mark.parametrize("kind", ["deepseek_v4", "gpt_oss"])
def test_a_quantized_model_changes_its_format(tmp_path, kind):
    model = small_model(kind)
    save_official(tmp_path / "in", model)
    assert quantize(tmp_path / "in", tmp_path / "out", "--expert-format", "mxfp4").exit_code == 0
    bs.hf.quantize(model, "nvfp4", expert_format="mxfp4", for_engines=True)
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


def changed(**settings):
    return lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def cut_short(path):
    path.write_bytes(path.read_bytes()[:40])


@pytest.mark.parametrize(
    ("name", "spoil", "cause", "commands"),
    [
        ("config.json", changed(hidden_act="SiLU"), "hidden_act is 'SiLU'", "eval quantize"),
        (
            "config.json",
            changed(num_key_value_heads=0),
            "num_key_value_heads is 0",
            "eval quantize",
        ),
        ("config.json", changed(hidden_size="128"), "hidden_size", "eval quantize"),
        ("config.json", changed(num_hidden_layers=10**7), "at most 1024", "eval quantize inspect"),
        ("generation_config.json", changed(max_new_tokens=-1), "max_new_tokens", "eval quantize"),
        ("tokenizer.json", cut_short, "cannot be read as JSON", "eval quantize"),
        ("tokenizer_config.json", cut_short, "cannot be read as JSON", "eval quantize"),
        ("tokenizer.json", changed(model=3), "gives no working tokenizer", "eval"),
        ("tokenizer.json", Path.unlink, "is missing", "eval"),
        (
            "tokenizer.json",
            changed(model={"type": "WordLevel", "vocab": {"w0": 96, "w1": 1}, "unk_token": "w0"}),
            "the token 96, but config.json has a vocab_size of 96",
            "eval",
        ),
    ],
)
def test_a_bad_file_is_named_in_one_line(source, tmp_path, name, spoil, cause, commands):
    spoil(source / name)
    options = {"quantize": [tmp_path / "out", "--format", "fp8", "--device", "cpu"]}
    options |= {"eval": ["--device", "cpu"], "inspect": []}
    for each in commands.split():
        result = command(each, source, *options[each])
        line = result.stderr.splitlines()[-1]
        assert (result.exit_code, line.startswith("Error: ")) == (1, True)
        assert (name in line, cause in line) == (True, True), line


def test_a_shard_ends_with_the_layer_that_makes_it_large_enough(tmp_path, monkeypatch):
    small_model("mixtral", num_hidden_layers=12).save_pretrained(tmp_path / "in")
    quantize(tmp_path / "in", tmp_path / "small")
    names = sorted(path.name for path in (tmp_path / "small").glob("model*"))
    assert names == ["model-00001-of-00001.safetensors", "model.safetensors.index.json"]
    monkeypatch.setattr(_writer, "_LEAST_SHARD_BYTES", 180_000)  # a layer has 58 kB
    quantize(tmp_path / "in", tmp_path / "out")
    shards = json.loads((tmp_path / "out" / "model.safetensors.index.json").read_text())
    pairs = {(k.split(".")[2], v) for k, v in shards["weight_map"].items() if "layers" in k}
    assert (len(pairs), len({shard for _, shard in pairs})) == (12, 4)
