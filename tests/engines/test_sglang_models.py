"""Whole models, through SGLang's own arguments and loader, and the plug-in's start."""

from sglang_support import load_model, worker

# isort: split
import importlib.metadata
import json
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from sglang.srt.batch_invariant_ops import batch_invariant_ops
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import get_moe_runner_backend
from typer.testing import CliRunner

import blockscale as bs
from blockscale.cli import app
from blockscale.compat import _plugins
from checkpoints import assert_close
from tiny_models import TINY_V4, rows


@pytest.fixture(autouse=True)
def _log_and_options(caplog):
    with caplog.at_level(logging.INFO, "sglang.blockscale"), bs.options(batch_invariant=False):
        yield


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_v4_needs_no_flag_and_gets_one_table(v4, load_format, caplog):
    with worker(v4, load_format=load_format) as arguments:
        assert get_moe_runner_backend().value == "flashinfer_mxfp4"
        model = load_model(arguments)
    assert [row[:2] for row in rows(model)] == [
        ("hyper-connections", "blockscale"),
        ("sparse attention", "blockscale"),
        ("dense FP8", "blockscale"),
        ("experts MXFP4", "blockscale"),
        ("indexer logits", "blockscale"),
        ("caches and compressors", "SGLang"),
        ("dense", "SGLang"),
        ("indexer top-k", "SGLang"),
    ]
    assert rows(model)[3][2] == "in place of Mxfp4FlashinferCutlassMoEMethod"
    assert caplog.text.count(model.blockscale_table) == 1
    assert "reference: hyper-connections, sparse attention, experts MXFP4." in caplog.text
    assert not bs.get_options().batch_invariant


def experts_in(folder, layer):
    tensors = {}
    for path in folder.glob("*.safetensors"):
        tensors |= load_file(path)

    def stack(name, part):
        names = (f"layers.{layer}.ffn.experts.{e}.{name}.{part}" for e in range(TINY_V4.experts))
        return torch.stack([tensors[name].view(torch.uint8) for name in names])

    gate, up, down = (
        bs.QTensor("mxfp4", stack(name, "weight"), stack(name, "scale"))
        for name in ("w1", "w3", "w2")
    )
    return bs.QTensor.cat([gate, up]), down


def test_v4s_own_forward_scales_the_routed_experts_once(v4, monkeypatch):
    monkeypatch.setenv("BLOCKSCALE_EXPERTS", "bf16")
    config = json.loads((v4 / "config.json").read_text())
    x, logits = torch.randn(5, TINY_V4.hidden).bfloat16(), torch.randn(5, TINY_V4.experts)
    weights, ids = bs.route(logits, 6, "softmax")
    with worker(v4) as arguments:
        mlp = load_model(arguments).model.layers[3].mlp
        assert not mlp.topk.topk_config.apply_routed_scaling_factor_on_output
        mlp.gate.forward = mock.Mock(return_value=logits)
        mlp.topk.forward = mock.Mock(return_value=StandardTopKOutput(weights, ids, logits))
        mlp.shared_experts.forward = mock.Mock(return_value=torch.zeros_like(x))
        got = mlp.forward_normal(x.clone())
    options = {
        "activation": bs.SwiGLU(config["swiglu_limit"]),
        "scale": config["routed_scaling_factor"],
    }
    assert_close(got, bs.reference.moe(x, *experts_in(v4, 3), weights, ids, **options))


def test_v4_with_nvfp4_experts_needs_no_flag(v4, tmp_path):
    folder = shutil.copytree(v4, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    hybrid = {"quant_algo": "MIXED_PRECISION", "moe_quant_algo": "NVFP4", "group_size": 16}
    config["quantization_config"] |= hybrid
    (folder / "config.json").write_text(json.dumps(config))
    with worker(folder, load_format="dummy") as arguments:
        assert ("experts NVFP4", "blockscale") in [row[:2] for row in rows(load_model(arguments))]


def test_v41_gets_our_dense_layers_and_experts_and_keeps_its_attention(v4, tmp_path):
    config = json.loads((v4 / "config.json").read_text())
    config |= {"model_type": "deepseek_v41", "compress_ratios": [0] * TINY_V4.layers}
    config["quantization_config"]["weight_block_size"] = [32, 32]
    (tmp_path / "config.json").write_text(json.dumps(config))
    with worker(
        tmp_path, load_format="dummy", enable_decoder_swa_bounded_replay=False
    ) as arguments:
        model = load_model(arguments)
    assert [row[0] for row in rows(model) if row[1] == "blockscale"] == [
        "dense FP8",
        "experts MXFP4",
    ]
    assert "with bfloat16 activations" in rows(model)[0][2]
    assert sum("V4.1" in row[2] for row in rows(model)) == 2


def test_on_an_a100():
    cases = Path(__file__).with_name("sglang_ampere_cases.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", str(cases)]
    assert (
        subprocess.run(command, env=os.environ | {"PRETENDED_GPU": "A100"}, check=False).returncode
        == 0
    )


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "fp8"])
def test_what_quantize_writes_is_served(llama, tmp_path, format):
    if format == "mxfp4" and importlib.metadata.version("sglang").startswith("0."):
        pytest.skip("SGLang reads dense MXFP4 from 1.0 on")
    command = ["quantize", str(llama), str(tmp_path / "out"), "--format", format]
    assert CliRunner().invoke(app, command).exit_code == 0
    with worker(tmp_path / "out") as arguments:
        model = load_model(arguments)
    assert rows(model)[0][:2] == (f"dense {format.upper()}", "blockscale")
    if format != "fp8":
        layer, x = model.model.layers[1].mlp.down_proj, torch.randn(3, 384).bfloat16()
        tensors = {}
        for path in (tmp_path / "out").glob("*.safetensors"):
            tensors |= load_file(path)
        codes, scales, divisor = (
            tensors.get(f"model.layers.1.mlp.down_proj.weight_{part}")
            for part in ("packed", "scale", "global_scale")
        )
        w = bs.QTensor(format, codes, scales, None if divisor is None else 1 / divisor[0])
        assert_close(layer.quant_method.apply(layer, x), bs.reference.linear(x, w))


def test_sglangs_deterministic_mode_turns_on_ours_and_its_products_run(llama, caplog):
    with worker(llama, enable_deterministic_inference=True) as arguments:
        load_model(arguments)
    assert "LlamaForCausalLM, batch-invariant." in caplog.text
    x, w = torch.randn(70, 264).bfloat16(), torch.randn(48, 264).bfloat16()
    got = batch_invariant_ops.matmul_persistent(x, w.T)
    assert_close(got, x.double() @ w.double().T)
    assert torch.equal(batch_invariant_ops.matmul_persistent(x[9:10], w.T), got[9:10])
    assert bs.get_options().batch_invariant


def test_an_untested_release_warns_and_goes_on(v4, monkeypatch, caplog):
    version = importlib.metadata.version
    monkeypatch.setattr(
        importlib.metadata, "version", lambda name: "9.0.0" if name == "sglang" else version(name)
    )
    _plugins.sglang()
    assert "tested with sglang 0.5.23 and 1.0.1, got 9.0.0" in caplog.text
    with worker(v4) as arguments:
        assert ("experts MXFP4", "blockscale") in [row[:2] for row in rows(load_model(arguments))]


def test_a_hook_that_has_changed_is_named(monkeypatch):
    monkeypatch.setattr(FusedMoE, "run_moe_core", lambda self, x, routing: None)
    with pytest.raises(SystemExit, match=r"does not fit sglang .*run_moe_core takes \(self, x, "):
        _plugins.sglang()


def start_plugins(switch):
    program = (
        "import sys, sglang.srt.plugins as p; p.load_plugins();"
        "print([f'blockscale.compat.{name}' in sys.modules for name in ('_plugins', 'sglang')])"
    )
    return subprocess.run(
        [sys.executable, "-c", program],
        env=os.environ | {"BLOCKSCALE_UNDER_RUN": "", "BLOCKSCALE_EXPERTS": switch},
        capture_output=True,
        text=True,
        check=False,
    )


def test_it_is_inert_until_it_is_turned_on():
    assert start_plugins("").stdout.endswith("[True, False]\n")


def test_sglang_cannot_go_on_without_it():
    result = start_plugins("fp4")
    assert result.returncode == 1
    assert "BLOCKSCALE_EXPERTS must be one of" in result.stderr
