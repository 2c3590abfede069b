import copy
import json

import pytest
import torch
import transformers

import blockscale as bs
from blockscale.checkpoint._calibrated import Inputs
from blockscale.checkpoint._recipes import Recipe
from blockscale.checkpoint._tensors import Tensors
from blockscale.hf import _calibration
from support.checkpoints import read_all
from support.models import (
    IDS,
    SETTINGS,
    UNUSUAL,
    WORDS,
    command,
    logits,
    quantize,
    save_official,
    save_with_tokenizer,
    small_model,
    total_error,
)

SAMPLE = torch.randint(2, 96, (70,), generator=torch.Generator().manual_seed(2))
TEXT = " ".join(WORDS[number] for number in SAMPLE)


@pytest.fixture
def text(tmp_path):
    """As Windows saves it."""
    (tmp_path / "text").write_text(TEXT.replace(" ", "\r\n", 5), "utf-8-sig")
    return tmp_path / "text"


def with_loud_columns(model):
    """A few inputs of each layer matter far more than the others, as in trained models."""
    for name, parameter in model.named_parameters():
        if name.endswith("layernorm.weight"):
            parameter.data = torch.where(torch.arange(len(parameter)) % 16 == 0, 3.0, 0.1)
    return model


def measured(model, layers, windows=SAMPLE[None]):
    return _calibration.calibrate_model(model, layers, windows, iter)


def expected_inputs(x):
    x = x / x.square().mean().sqrt()
    return Inputs(x.mean(0), x.square().mean(0) + _calibration._PRIOR_TOKENS / len(x))


@pytest.mark.parametrize("kind", [*SETTINGS, *UNUSUAL])
def test_the_command_calibrates_as_the_function_does(tmp_path, text, kind):
    source = save_with_tokenizer(tmp_path / "in", small_model(kind))
    result = quantize(source, tmp_path / "out", "--calibration", text, "--json")
    assert json.loads(result.stdout)["calibration_tokens"] == len(SAMPLE)
    got = logits(bs.hf.load(tmp_path / "out"))
    calibrated, searched = (
        logits(bs.hf.quantize(bs.hf.load(source), "nvfp4", for_engines=True, **how))
        for how in ({"calibration": TEXT}, {"search": True})
    )
    assert torch.equal(got, calibrated)
    assert not torch.equal(got, searched)


@pytest.mark.parametrize("options", [["--experts-only"], ["--ignore", "layers.0"]])
@pytest.mark.parametrize("kind", ["deepseek_v4", "gpt_oss"])
def test_a_quantized_checkpoint_is_calibrated_on_its_values(tmp_path, text, kind, options):
    model = small_model(kind)
    save_with_tokenizer(tmp_path / "floats", model)
    save_official(tmp_path / "in", model)
    for file in (tmp_path / "floats").glob("tokenizer*"):
        file.rename(tmp_path / "in" / file.name)
    assert (
        quantize(tmp_path / "in", tmp_path / "out", "--calibration", text, *options).exit_code == 0
    )
    which = {"ignore": options[1:], "experts_only": len(options) == 1}
    bs.hf.quantize(model, "nvfp4", calibration=SAMPLE, for_engines=True, **which)
    name, got = "model.layers.1.mlp.experts.quantized", bs.hf.load(tmp_path / "out")
    ours, theirs = (m.get_submodule(name).down_proj.packed for m in (got, model))
    assert (ours == theirs).float().mean() > 0.999


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_each_step_lowers_the_error_on_other_tokens(auto_device, format, kind):
    model = with_loud_columns(small_model(kind)).to(auto_device)
    plain, searched, calibrated = (
        total_error(logits(bs.hf.quantize(copy.deepcopy(model), format, **how)), logits(model))
        for how in ({}, {"search": True}, {"calibration": SAMPLE.tolist()})
    )
    assert calibrated < 0.9 * min(plain, searched)


@pytest.mark.parametrize("columns", [160, 1024])
def test_inputs_with_a_mean_get_less_error_than_the_search_gives(auto_device, format, columns):
    generator = torch.Generator().manual_seed(3)
    w, x, means = (torch.randn(n, columns, generator=generator) for n in (64, 512, 1))
    w, x = w.to(auto_device), (x + 2 * means).to(auto_device)
    inputs, amax = expected_inputs(x[:256]), float(w.abs().max())
    searched = getattr(bs, f"quantize_{format}")(w, importance=inputs.squares)
    calibrated = Recipe(format, search=True).quantize(w, amax, inputs)
    before, after = (x[256:] @ (q.dequantize() - w).T for q in (searched, calibrated))
    assert after.norm() < 0.8 * before.norm()


@pytest.mark.parametrize("columns", [32, 160])
def test_inputs_without_a_mean_get_the_weighted_search(auto_device, format, columns):
    w, squares = torch.randn(8, columns, device=auto_device), torch.rand(columns)
    options = {"global_scale": 2.0**-8} if format == "nvfp4" else {}
    expected = getattr(bs, f"quantize_{format}")(w, importance=squares.to(auto_device), **options)
    got = Recipe(format, search=True).quantize(w, 10.5, Inputs(0 * squares, squares))
    assert torch.equal(got.dequantize(), expected.dequantize())


def test_the_search_alone_is_the_quantizers(tmp_path):
    source = save_with_tokenizer(tmp_path / "in", small_model("llama"))
    assert quantize(source, tmp_path / "out", "--search", format="mxfp4").exit_code == 0
    name = "model.layers.1.mlp.up_proj"
    expected = bs.quantize_mxfp4(read_all(source)[f"{name}.weight"], search=True)
    assert torch.equal(bs.Checkpoint(tmp_path / "out").weight(name).data, expected.data)


def test_a_layers_inputs_are_averaged_over_all_passes():
    model, name, inputs = small_model("llama"), "model.layers.1.mlp.down_proj", []
    windows = torch.randint(96, (_calibration._WINDOWS_A_PASS + 3, 5))
    got = measured(model, [name], windows).of_linear(name)
    model.get_submodule(name).register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    model(windows)
    torch.testing.assert_close(got, expected_inputs(inputs[0].flatten(0, 1)))


def test_an_expert_counts_its_own_tokens_by_their_shares():
    model, name, inputs = small_model("qwen3_moe", num_experts=4), "model.layers.0.mlp.experts", []
    gate_up, down = measured(model, [name]).of_expert(name, 3)
    module = model.get_submodule(name)
    module.register_forward_pre_hook(lambda _, args: inputs.extend(args))
    model(SAMPLE[None])
    x, ids, weights = inputs
    x, shares = x[(ids == 3).any(1)], weights[ids == 3][:, None]
    g, u = (x @ module.gate_up_proj[3].T).chunk(2, -1)
    assert 0 < len(x) < len(SAMPLE)
    torch.testing.assert_close(gate_up, expected_inputs(x * shares))
    torch.testing.assert_close(down, expected_inputs(g * g.sigmoid() * u * shares))


@pytest.mark.parametrize(
    "kind", ["deepseek_v4", "gpt_oss", "llama4_text", "qwen3_vl_moe", "gemma4_text", "nemotron_h"]
)
def test_while_it_is_observed_a_model_computes_what_it_did(kind):
    model, seen = small_model(kind).train(), []
    state = {name: dict(vars(module)) for name, module in model.named_modules()}
    with model.register_forward_hook(lambda *args: seen.append(args[2].logits[:, -1])):
        measured(model, [], IDS)
    assert all(vars(m).keys() == state[n].keys() and m.training for n, m in model.named_modules())
    torch.testing.assert_close(seen[0], logits(model.eval())[:, -1], rtol=1e-3, atol=1e-4)


def test_an_expert_that_no_token_reached_gets_the_plain_search(tmp_path, text):
    model = small_model("qwen3_moe", num_experts=4, num_experts_per_tok=1, num_hidden_layers=1)
    source = save_with_tokenizer(tmp_path / "in", model)
    options = ["--calibration", text, "--calibration-tokens", 1]
    summary = json.loads(quantize(source, tmp_path / "calibrated", *options, "--json").stdout)
    quantize(source, tmp_path / "searched", "--search")
    calibrated, searched = (read_all(tmp_path / name) for name in ("calibrated", "searched"))
    experts = [f"model.layers.0.mlp.experts.{number}" for number in range(4)]
    keys = {expert: f"{expert}.down_proj.weight_packed" for expert in experts}
    same = [expert for expert, key in keys.items() if torch.equal(calibrated[key], searched[key])]
    assert (summary["not_calibrated"], len(same)) == (same, 3)
    shown = quantize(source, tmp_path / "again", *options).stdout
    assert "Reached by no token, so only searched: model.layers.*.mlp.experts.* (3)" in shown


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "gpt_oss"])
def test_the_command_holds_few_matrices_while_it_calibrates(tmp_path, text, monkeypatch, kind):
    source = save_with_tokenizer(tmp_path / "in", small_model(kind, num_hidden_layers=6))
    held, counts, read = [], [], Tensors.read

    def watched(self, name, *index):
        tensor = read(self, name, *index)
        if "proj" in name and "bias" not in name:
            held.append(torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage()))
            counts.append(sum(not storage.expired() for storage in held))
        return tensor

    monkeypatch.setattr(Tensors, "read", watched)
    assert quantize(source, tmp_path / "out", "--calibration", text).exit_code == 0
    assert len(counts) > 80
    assert max(counts) <= 6


def test_windows_come_from_all_over_a_long_text():
    windows = _calibration.calibration_windows(small_model("llama"), torch.arange(10000), 2000)
    assert windows.shape == (3, 512)
    assert (windows[:, 0].tolist(), int(windows[-1, -1])) == ([0, 4744, 9488], 9999)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "fp8", "search": True}, "serve FP4, but all layers become fp8"),
        ({"search": "yes"}, "search must be one of"),
        ({"calibration": TEXT}, "has no tokenizer; give calibration as token ids"),
        ({"calibration": []}, "calibration must be a text, or some token ids"),
        ({"calibration": [TEXT]}, "calibration must be a text, or some token ids"),
        ({"calibration": torch.ones(4)}, "calibration must be a text, or some token ids"),
        ({"calibration": [3, 96]}, "each id of calibration must be an integer from 0 to 95"),
        ({"calibration": [3], "calibration_tokens": 0}, "calibration_tokens must be an integer"),
        ({"calibration": [1]}, r"layers\.0\.self_attn\.q_proj: calibration gives it .* NaN"),
    ],
)
def test_a_refusal_leaves_the_model_as_it_was(options, message):
    model = small_model("qwen3_moe")
    model.get_input_embeddings().weight.data[1] = torch.nan
    before = logits(model)
    with pytest.raises(ValueError, match=message):
        bs.hf.quantize(model, **{"format": "nvfp4"} | options)
    assert torch.equal(logits(model), before)
    assert not any(m._forward_pre_hooks or "forward" in vars(m) for m in model.modules())


def test_a_model_that_takes_more_than_a_text_is_refused():
    config = transformers.BartConfig(d_model=32, encoder_layers=1, decoder_layers=1, vocab_size=96)
    with pytest.raises(ValueError, match="runs on one text alone, got BartModel"):
        bs.hf.quantize(transformers.BartModel(config), "nvfp4", calibration=SAMPLE)


def test_a_bad_text_is_named_and_nothing_is_written(tmp_path):
    source = save_with_tokenizer(tmp_path / "in", small_model("llama"))
    for content, message in [
        (b" \r\n", "holds no text"),
        (TEXT.encode("utf-16"), "is not UTF-8"),
        (bytes((16 << 20) + 1), "a text for calibration may have 16777216 bytes"),
    ]:
        (tmp_path / "text").write_bytes(content)
        result = quantize(source, tmp_path / "out", "--calibration", tmp_path / "text")
        assert (result.exit_code, f"text: {message}" in result.stderr) == (1, True)
        assert not (tmp_path / "out").exists()


def test_eval_scores_mixes_as_the_command_writes_them(tmp_path, text):
    source = save_with_tokenizer(tmp_path / "in", small_model("qwen3_moe"))
    (tmp_path / "scored").write_text(" ".join(WORDS))
    common = ["--text", tmp_path / "scored", "--device", "cpu", "--json"]
    mixes = ["--format", "fp8", "--expert-format", "fp8", "--expert-format", "mxfp4"]
    result = command("eval", source, *mixes, "--search", "--calibration", text, *common)
    rows = {row["format"]: row["kl_divergence"] for row in json.loads(result.stdout)["results"]}
    ways = {"": [], ", searched": ["--search"], ", calibrated": ["--calibration", text]}
    assert list(rows) == ["float32", "fp8", *(f"fp8, mxfp4 experts{way}" for way in ways)]
    for way, options in ways.items():
        out = tmp_path / f"out{way}"
        quantize(source, out, "--expert-format", "mxfp4", *options, format="fp8")
        stored = json.loads(command("eval", out, "--baseline", source, *common).stdout)["results"]
        assert stored[1]["kl_divergence"] == rows[f"fp8, mxfp4 experts{way}"]


def test_eval_refuses_options_that_would_do_nothing_or_flatter(tmp_path, text):
    source = save_with_tokenizer(tmp_path / "in", small_model("llama"))
    quantize(source, tmp_path / "out")
    for arguments, message in [
        ([source, "--expert-format", "mxfp4"], "has no experts"),
        ([source, "--format", "fp8", "--search"], "only fp8 is tried"),
        ([source, "--text", text, "--calibration", text], "is the text that is scored"),
        ([tmp_path / "out", "--calibration", text], "so --calibration does not apply"),
    ]:
        result = command("eval", *arguments, "--device", "cpu")
        assert (result.exit_code, message in result.stderr) == (1, True)
