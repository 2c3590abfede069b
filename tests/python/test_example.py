import runpy
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers

import blockscale as bs

EXAMPLES = Path(__file__).parents[2] / "examples"
EXAMPLE = runpy.run_path(str(EXAMPLES / "real_layers.py"))


def test_recorded_layers_run_offline(auto_device, tmp_path, monkeypatch, capsys):
    config = transformers.LlamaConfig(
        vocab_size=32,
        hidden_size=96,
        intermediate_size=160,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    tensors = EXAMPLE["record"](
        transformers.LlamaForCausalLM(config).bfloat16(), torch.arange(9)[None], [1]
    )
    safetensors.torch.save_file(tensors, tmp_path / "layers")
    monkeypatch.setattr(
        sys, "argv", ["", "--load", str(tmp_path / "layers"), "--device", auto_device]
    )
    EXAMPLE["main"]()
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if line.startswith("1.")]
    assert len(rows) == 7
    for kernel, total, narrow, wide in (map(float, row[-4:]) for row in rows):
        assert kernel < 2e-5
        assert 0.05 < total < 0.2
        assert 0.01 < narrow < 0.05
        assert wide == pytest.approx(narrow, rel=0.01)


def test_a_damaged_file_is_named(tmp_path, monkeypatch):
    (tmp_path / "layers").write_text("damaged")
    monkeypatch.setattr(sys, "argv", ["", "--load", str(tmp_path / "layers")])
    with pytest.raises(SystemExit, match="layers: "):
        EXAMPLE["main"]()


@pytest.fixture(scope="module")
def real_model():
    example = runpy.run_path(str(EXAMPLES / "real_model.py"))
    try:
        bs.Checkpoint(example["MODEL"])
    except ValueError as error:
        pytest.skip(f"the Hub cannot be reached: {error}")
    return example


def test_a_real_model_talks_and_matches_plain_pytorch(real_model, any_format):
    tokenizer = transformers.AutoTokenizer.from_pretrained(real_model["MODEL"])
    ours, plain = real_model["both_models"](real_model["MODEL"], any_format)
    assert "Paris" in real_model["answer"](ours, tokenizer)

    errors = []
    for name, layer in ours.named_modules():
        if isinstance(layer, bs.Linear):
            layer.register_forward_hook(
                lambda _, x, y, name=name: errors.append(
                    float((y - plain.get_submodule(name)(*x)).norm() / y.norm())
                )
            )
    ids = real_model["windows"](tokenizer, 1)
    perplexity = real_model["perplexity"](ours, ids)
    assert len(errors) == 210
    assert max(errors) < 2e-5
    if any_format != "fp8":  # which takes the example's 32 windows to settle
        assert perplexity == pytest.approx(real_model["perplexity"](plain, ids), rel=0.005)


def test_the_layers_of_v4_are_timed(auto_device, monkeypatch, capsys):
    arguments = ["--shrink", "32", "--layers", "3", "--device", auto_device]
    monkeypatch.setattr(sys, "argv", ["", *arguments])
    runpy.run_path(str(EXAMPLES / "v4_layers.py"), run_name="__main__")
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[-2:]]
    assert [row[0] for row in rows] == ["transformers", "blockscale"]
    assert float(rows[1][1]) < float(rows[0][1])
