import runpy
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "real_layers.py"))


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
