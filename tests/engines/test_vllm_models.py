"""Whole models through vLLM's loader, its start-up, and the indexer."""

# ruff: noqa: I001
from vllm_support import DEVICE, engine_config, worker
from tiny_models import rows

import importlib.metadata
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner
from vllm import envs
from vllm.model_executor.layers.indexer_topk import SparseIndexerTopk
from vllm.model_executor.model_loader import get_model
from vllm.utils import deep_gemm as wrappers

import blockscale as bs
from blockscale.cli import app
from blockscale.compat import _plugins
from checkpoints import assert_close


@pytest.fixture
def separate_kernels(monkeypatch):
    monkeypatch.setenv("BLOCKSCALE_V4", "kernels")


@pytest.fixture
def invariant():
    with bs.options(batch_invariant=True):
        yield


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_v4_gets_every_kernel_and_one_table(v4, load_format, separate_kernels):
    with worker(engine_config(v4, load_format=load_format)) as config:
        model = get_model(vllm_config=config)
    assert [row[:2] for row in rows(model)] == [
        ("dense FP8", "blockscale"),
        ("batched FP8", "blockscale"),
        ("experts MXFP4", "blockscale"),
        ("indexer logits", "blockscale"),
        ("V4 layers", "vLLM"),
        ("attention and caches", "vLLM"),
        ("dense", "vLLM"),
        ("indexer top-k", "vLLM"),
    ]
    assert type(model.model.layers[0].ffn.experts._quant_method).__name__ == "MarlinMxfp4MoEMethod"


def test_batch_invariance_brings_our_top_k(v4, invariant, separate_kernels, caplog):
    with worker(engine_config(v4)) as config:
        assert ("indexer top-k", "blockscale") in [
            r[:2] for r in rows(get_model(vllm_config=config))
        ]
    assert "batch-invariant. Checked against the reference: dense FP8, " in caplog.text


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "fp8"])
def test_what_quantize_writes_is_served(llama, tmp_path, format, caplog):
    result = CliRunner().invoke(
        app, ["quantize", str(llama), str(tmp_path / "out"), "--format", format]
    )
    assert result.exit_code == 0, result.output
    with worker(engine_config(tmp_path / "out")) as config:
        model = get_model(vllm_config=config)
        x = torch.randn(3, 256)
        layer = model.model.layers[1].self_attn.qkv_proj
        got = layer.quant_method.apply(layer, x)
    assert rows(model)[0][:2] == (f"dense {format.upper()}", "blockscale")
    assert caplog.text.count(model.blockscale_table) == 1
    checkpoint = bs.Checkpoint(tmp_path / "out")
    weights = [checkpoint.weight(f"model.layers.1.self_attn.{name}_proj") for name in "qkv"]
    assert_close(got, torch.cat([bs.reference.linear(x, w.to(DEVICE)) for w in weights], 1))


@pytest.mark.parametrize("lengths", [[700, 3, 0], [[699, 700], [2, 3], [0, 0]]])
def test_decode_selects_for_each_draft(lengths, invariant):
    logits, buffer = torch.randn(6, 1024, device=DEVICE), torch.zeros(9, 600, device=DEVICE).int()
    given, ends = (
        torch.tensor(each, device=DEVICE).int() for each in (lengths, [699, 700, 2, 3, 0, 0])
    )
    SparseIndexerTopk("auto")(logits, given, 2, buffer[:6, :512], 512, 700)
    assert buffer[:6, :512].tolist() == bs.reference.indexer.top_k(logits, ends, 512).tolist()
    assert buffer.count_nonzero() == buffer[:6, :512].count_nonzero()


def test_prefill_selects_from_each_rows_start(invariant):
    logits, out = torch.randn(2, 1024, device=DEVICE), torch.zeros(2, 512, device=DEVICE).int()
    starts, ends = torch.tensor([[0, 300], [300, 1000]], device=DEVICE).int()
    SparseIndexerTopk("auto").forward_prefill(logits, starts, ends, out, 512)
    assert out.tolist() == bs.reference.indexer.top_k(logits, ends, 512, starts=starts).tolist()


def test_a_chosen_top_k_is_kept(invariant):
    out = torch.zeros(1, 2, device=DEVICE).int()
    logits, ends = torch.arange(4.0, device=DEVICE)[None], torch.tensor([4], device=DEVICE).int()
    SparseIndexerTopk("torch")(logits, ends, 1, out, 2, 4)
    assert out.tolist() == [[3, 2]]  # where ours ascend


def test_the_stand_in_needs_no_compiler(monkeypatch):
    monkeypatch.setenv("CUDA_HOME", "/nowhere")
    wrappers.is_deep_gemm_supported.cache_clear()
    assert wrappers.is_deep_gemm_supported()


def test_what_the_stand_in_refuses_goes_to_vllms_own_with_a_warning(monkeypatch, caplog):
    bundled = SimpleNamespace(get_paged_mqa_logits_metadata=lambda *_, **__: "a schedule")
    monkeypatch.setitem(sys.modules, "vllm.third_party.deep_gemm", bundled)
    lengths = torch.ones(1, 1, dtype=torch.int32)
    assert wrappers.get_paged_mqa_logits_metadata(lengths, 64, 132).shape == (133, 2)
    assert wrappers.get_paged_mqa_logits_metadata(lengths, 128, 132) == "a schedule"
    assert "pages of 128 keys" in caplog.text


def test_compiled_graphs_are_cached_apart(monkeypatch):
    ours = envs.compile_factors()
    monkeypatch.delenv("BLOCKSCALE_UNDER_RUN")
    assert envs.compile_factors() != ours


def test_vllms_batch_invariance_turns_on_ours(monkeypatch):
    with bs.options(batch_invariant=False):
        _plugins.vllm()
        assert not bs.get_options().batch_invariant
        monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
        _plugins.vllm()
        assert bs.get_options().batch_invariant


def test_an_untested_release_warns_once_and_goes_on(v4, monkeypatch, caplog):
    version = importlib.metadata.version
    monkeypatch.setattr(
        importlib.metadata, "version", lambda name: "0.99.0" if name == "vllm" else version(name)
    )
    _plugins.vllm()
    _plugins.vllm()
    with worker(engine_config(v4)) as config:
        assert rows(get_model(vllm_config=config))[0][1] == "blockscale"
    assert caplog.text.count("tested with vllm 0.35 and 0.36, got 0.99.0") == 1


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (None, r"forward_prefill is missing"),
        (lambda self, logits, ends: None, r"forward_prefill takes \(self, logits, ends\), not"),
    ],
)
def test_a_hook_that_has_changed_is_named(monkeypatch, hook, message):
    monkeypatch.delattr(SparseIndexerTopk, "forward_prefill")
    if hook:
        monkeypatch.setattr(SparseIndexerTopk, "forward_prefill", hook, raising=False)
    with pytest.raises(SystemExit, match=f"does not fit vllm .*{message}"):
        _plugins.vllm()


def test_it_is_inert_until_it_is_turned_on():
    program = (
        "import sys, vllm.plugins; vllm.plugins.load_general_plugins();"
        "assert 'blockscale.compat._plugins' in sys.modules;"
        "assert 'blockscale.compat.vllm' not in sys.modules"
    )
    off = {"BLOCKSCALE_UNDER_RUN": "", "BLOCKSCALE_EXPERTS": ""}
    subprocess.run([sys.executable, "-c", program], env=os.environ | off, check=True)
