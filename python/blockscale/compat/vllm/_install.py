"""Puts the plug-in's parts into vLLM. It runs in each of vLLM's processes."""

import functools
from typing import Any

import torch
from vllm import envs
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader import utils as loader_utils

import blockscale as bs
from blockscale.compat._engine_hooks import replace_everywhere
from blockscale.compat._engine_policy import has_stand_in
from blockscale.compat._switches import switches
from blockscale.compat.vllm._experts import choose_method
from blockscale.compat.vllm._loading import finish_loading
from blockscale.compat.vllm._stand_in import install_stand_in
from blockscale.compat.vllm._top_k import install_top_k
from blockscale.compat.vllm.v4 import register_models

_choose_stock_method = RoutedExperts._get_quant_method
_prepare_stock_weights = loader_utils.process_weights_after_loading


@functools.wraps(_choose_stock_method)
def _choose_method(layer: Any, *arguments: Any, **options: Any) -> Any:
    choose_stock = functools.partial(_choose_stock_method, layer, *arguments, **options)
    method, layer.blockscale_verdict = choose_method(layer, choose_stock)
    return method


@functools.wraps(_prepare_stock_weights)
def _prepare_weights(
    model: Any, model_config: Any, target_device: torch.device, *more: Any, **options: Any
) -> None:
    def prepare() -> None:
        _prepare_stock_weights(model, model_config, target_device, *more, **options)

    finish_loading(model, target_device, prepare)


def install_hooks(untested: str | None) -> None:
    if untested:
        init_logger("vllm.blockscale").warning_once(
            "blockscale: %s. Its hooks fit, and a layer of each kind will be checked.", untested
        )
    RoutedExperts._get_quant_method = _choose_method
    replace_everywhere("vllm", _prepare_stock_weights, _prepare_weights)
    if switches().is_under_run:
        install_top_k()
    register_models()
    if has_stand_in():
        install_stand_in()
    if envs.VLLM_BATCH_INVARIANT:
        bs.set_options(batch_invariant=True)
    # vLLM's variables are the key of its cache of compiled graphs, which hold a layer's kernel.
    envs.environment_variables["BLOCKSCALE_PLUG_IN"] = lambda: f"{bs.__version__} {switches()}"
