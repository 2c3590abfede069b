"""The plug-in for vLLM. The method that vLLM chose still creates the parameters; ours runs them."""

import functools
import re
from typing import Any

from torch import Tensor
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.quantization.online.requantization import (
    skip_checkpoint_backend_selection,
)

from blockscale._activation import SwiGLU
from blockscale.compat._engine_experts import EngineExperts, Scheme, not_run

_SCHEMES = {
    "Mxfp4MoEMethod": Scheme("mxfp4"),
    "ModelOptNvFp4FusedMoE": Scheme("nvfp4", global_scale="weight_scale_2"),
    "CompressedTensorsW4A4Mxfp4MoEMethod": Scheme("mxfp4", "weight_packed"),
    "CompressedTensorsW4A4Nvfp4MoEMethod": Scheme(
        "nvfp4", "weight_packed", global_scale="weight_global_scale", divides=True
    ),
}


_choose_method = RoutedExperts._get_quant_method


def _check(layer: Any) -> None:
    parallel = layer.moe_config.moe_parallel_config
    if parallel.use_all2all_kernels and not parallel.use_ag_rs_all2all_kernels:
        raise not_run(f"--all2all-backend {parallel.all2all_backend}, only allgather_reducescatter")
    is_plain = layer.swiglu_alpha in (None, 1) and layer.swiglu_beta in (None, 0)
    if layer.activation.value != "silu" or not is_plain:
        raise not_run("activations other than DeepSeek's SwiGLU")
    if layer.apply_router_weight_on_input:
        raise not_run("routing weights that scale the input")
    if layer.moe_config.is_lora_enabled:
        raise not_run("LoRA")


class _Method(FusedMoEMethodBase):
    def __init__(self, layer: Any, stock: Any, input_format: str) -> None:
        super().__init__(stock.moe)
        self._experts = EngineExperts(_SCHEMES[type(stock).__name__], input_format)
        self._activation = SwiGLU(layer.swiglu_limit or None)
        self._stock = stock

    @property
    def supports_eplb(self) -> bool:
        return True

    def uses_weight_scale_2_pattern(self) -> bool:
        return bool(self._stock.uses_weight_scale_2_pattern())

    def create_weights(self, *arguments: Any, **options: Any) -> None:
        self._stock.create_weights(*arguments, **options)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        self._experts.pack(layer)
        for name, parameter in layer.named_parameters(recurse=False):
            if re.fullmatch(r"w\d+_input_\w*scale", name):
                parameter.retired = True  # so that load balancing leaves it alone

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any
    ) -> Tensor:
        return self._experts.run(
            layer, x, topk_weights, topk_ids, self._activation, expert_map=layer.expert_map
        )


def _replace_method(layer: Any, *arguments: Any, input_format: str) -> Any:
    with skip_checkpoint_backend_selection():
        stock = _choose_method(layer, *arguments)
    name = type(stock).__name__
    if "fp4" not in name.lower():
        return _choose_method(layer, *arguments)
    if name not in _SCHEMES:
        raise not_run(f"the experts of vLLM's {name}")
    _check(layer)
    init_logger("vllm.blockscale").info_once("blockscale runs the experts in place of %s", name)
    # vLLM's loader goes by the name of the method's class.
    return type(name, (_Method,), {"__module__": __name__})(layer, stock, input_format)


def install(input_format: str) -> None:
    RoutedExperts._get_quant_method = functools.partialmethod(
        _replace_method, input_format=input_format
    )
