"""Puts the plug-in's parts into SGLang. It runs in each of SGLang's processes."""

import functools
import inspect
from typing import Any
from unittest import mock

from sglang.srt.arg_groups.model_override_base import register_model_override_predicate
from sglang.srt.layers.moe.ep_moe.layer import DeepEPMoE
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.model_executor.model_runner_components import load_model_utils
from sglang.srt.model_loader import loader
from sglang.srt.runtime_context import get_exec, get_parallel

import blockscale as bs
from blockscale.compat._engine_hooks import replace_everywhere
from blockscale.compat._switches import switches
from blockscale.compat.sglang._experts import choose_method, runner_for_v4
from blockscale.compat.sglang._loading import report, take_layers
from blockscale.compat.sglang._methods import ExpertsMethod
from blockscale.compat.sglang._policy import logger
from blockscale.compat.sglang._v4 import allow_deterministic_v4, check_v4, take_v4

_build_stock_experts = FusedMoE.__init__
_build_stock_deep_ep_experts = DeepEPMoE.__init__
_build_stock_model = loader._initialize_model
_load_stock_model = load_model_utils.load_model_with_memory_saver


@functools.wraps(_build_stock_experts)
def _build_experts(*arguments: Any, **options: Any) -> None:
    given = inspect.signature(_build_stock_experts).bind(*arguments, **options).arguments
    if (config := given.get("quant_config")) is None:
        _build_stock_experts(*arguments, **options)
        return
    choose_stock = config.get_quant_method

    def choose(layer: Any, prefix: str) -> Any:
        method, layer.blockscale_verdict = choose_method(layer, choose_stock(layer, prefix))
        return method

    with mock.patch.object(config, "get_quant_method", choose):
        _build_stock_experts(*arguments, **options)


@functools.wraps(_build_stock_deep_ep_experts)
def _build_deep_ep_experts(layer: Any, *arguments: Any, **options: Any) -> None:
    _build_stock_deep_ep_experts(layer, *arguments, **options)
    if isinstance(layer.quant_method, ExpertsMethod):
        layer.deprecate_flag = True  # only then does the layer call its method
        sent = "fp8" if layer.quant_method.sends_fp8 else "bf16"
        layer.dispatcher.set_quant_config({"dispatcher_output_dtype": sent})


@functools.wraps(_build_stock_model)
def _build_model(*arguments: Any, **options: Any) -> Any:
    model = _build_stock_model(*arguments, **options)
    take_layers(model)
    take_v4(model)
    return model


@functools.wraps(_load_stock_model)
def _load_model(*arguments: Any, **options: Any) -> Any:
    # SGLang turns its own kernels invariant only after the load, too late for our checks.
    if get_exec().deterministic.enable_deterministic_inference:
        bs.set_options(batch_invariant=True)
    loaded = _load_stock_model(*arguments, **options)
    check_v4(loaded.model)
    report(loaded.model, is_logged=get_parallel().tp_rank == 0)
    return loaded


def _overrides_for_v4(arguments: Any, hf_config: Any) -> dict[str, str]:
    is_deterministic = arguments.enable_deterministic_inference or arguments.rl_on_policy_target
    if is_deterministic and switches().is_under_run:
        allow_deterministic_v4()
    return runner_for_v4(arguments)


def install_hooks(untested: str | None) -> None:
    if untested:
        logger.warning(
            "blockscale: %s. Its hooks fit, and a layer of each kind will be checked.", untested
        )
    register_model_override_predicate(lambda name: name == "DeepseekV4ForCausalLM")(
        _overrides_for_v4
    )
    FusedMoE.__init__ = _build_experts
    DeepEPMoE.__init__ = _build_deep_ep_experts
    replace_everywhere("sglang", _build_stock_model, _build_model)
    replace_everywhere("sglang", _load_stock_model, _load_model)
