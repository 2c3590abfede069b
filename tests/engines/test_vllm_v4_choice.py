"""When V4's layers become ours, what the start-up table says, and what vLLM then compiles."""

# ruff: noqa: I001
from vllm_support import engine_config, skip_without_the_v4_layer, worker

import importlib.metadata
from types import SimpleNamespace

import pytest
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.warmup import kernel_warmup
from vllm.model_executor.warmup.jit_warmup import JitWarmupRegistry

from blockscale.compat._switches import switches
from blockscale.compat.vllm.v4._choice import why_not_whole
from tiny_models import rows, write_v4

skip_without_the_v4_layer()


@pytest.fixture(scope="module")
def v4(tmp_path_factory):
    return write_v4(tmp_path_factory.mktemp("v4") / "model")


def load(folder, **arguments):
    """The model, and the kernels that it has asked vLLM to compile."""
    with worker(engine_config(folder, **arguments)) as config:
        registry = JitWarmupRegistry(config)
        with registry.activate():
            return get_model(vllm_config=config), registry


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_the_layers_are_ours_and_nothing_of_them_is_compiled(v4, load_format):
    model, registry = load(v4, load_format=load_format)
    assert [row[:2] for row in rows(model)] == [
        ("V4 layers", "blockscale"),
        ("dense FP8", "blockscale"),
        ("experts MXFP4", "blockscale"),
    ]
    assert len(registry) == 0
    assert not kernel_warmup._ll_bf16_router_shapes_from_model(model)


def test_vllm_calls_the_experts_whose_ids_it_returns(v4):
    what, runner, why = rows(load(v4, enable_return_routed_experts=True)[0])[0]
    assert (what, runner) == ("V4 layers", "blockscale")
    assert why.endswith("but vLLM calls the experts to return their ids")


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        ({"block_size": 512}, "--block-size is not 256"),
        ({"attention_backend": "FLASHMLA_SPARSE_DSV4"}, "--attention-backend was given"),
        ({"hf_overrides": {"norm_topk_prob": False}}, "norm_topk_prob is False, not True"),
    ],
)
def test_what_the_layer_lacks_gets_the_separate_kernels_and_a_reason(v4, arguments, why):
    model, registry = load(v4, **arguments)
    assert ("V4 layers", "vLLM", why) in rows(model)
    assert ("batched FP8", "blockscale") in [row[:2] for row in rows(model)]
    assert len(registry) > 0


@pytest.mark.parametrize(
    ("part", "name", "value", "why"),
    [
        ("model", "model_type", "deepseek_v41", "V4.1's layers differ"),
        ("model", "vision_n_layers", 2, "this is the vision variant"),
        ("parallel", "decode_context_parallel_size", 2, "context parallelism is on"),
        ("all", "lora_config", SimpleNamespace(), "LoRA is on"),
        ("all", "speculative_config", SimpleNamespace(uses_aux_hidden_states=True), "the drafter"),
    ],
)
def test_other_models_and_layouts_have_their_reasons(v4, part, name, value, why):
    config = engine_config(v4)
    parts = {"model": config.model_config.hf_config, "parallel": config.parallel_config}
    with set_current_vllm_config(config):
        assert why_not_whole(config) is None
        setattr(parts.get(part, config), name, value)
        assert why_not_whole(config).startswith(why)


def test_another_release_keeps_its_layers(v4, monkeypatch):
    version = importlib.metadata.version
    monkeypatch.setattr(
        importlib.metadata, "version", lambda name: "0.37.0" if name == "vllm" else version(name)
    )
    why = "the caches' layouts were tested with vLLM 0.36, not 0.37.0"
    assert ("V4 layers", "vLLM", why) in rows(load(v4)[0])


def test_a_wrong_choice_is_named(monkeypatch):
    monkeypatch.setenv("BLOCKSCALE_V4", "whole")
    with pytest.raises(
        SystemExit, match="BLOCKSCALE_V4 must be one of layer, kernels, got 'whole'"
    ):
        switches()
