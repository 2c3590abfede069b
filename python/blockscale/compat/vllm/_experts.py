"""vLLM's expert layers. The method that vLLM chose still creates the parameters; ours runs them.

It is swapped in as the layer is built, because vLLM's own would pad the weights for its kernel.
"""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.layers.quantization.online.requantization import (
    skip_checkpoint_backend_selection,
)

from blockscale.compat._engine_experts import EngineExperts, Scheme
from blockscale.compat._engine_weight import FP8_BLOCK
from blockscale.compat._switches import switches
from blockscale.compat.vllm._modular import BlockscaleBatchedExperts, BlockscaleExperts
from blockscale.compat.vllm._policy import (
    ONLY_UNDER_RUN,
    SLOW_BLOCKS,
    input_format_for,
    why_not_here,
    why_not_in_this_model,
)
from blockscale.compat.vllm._report import Verdict

_SCHEMES = {
    "Mxfp4MoEMethod": Scheme("mxfp4"),
    "MarlinMxfp4MoEMethod": Scheme("mxfp4"),  # DeepSeek-V4's, on Hopper and Ampere
    "ModelOptNvFp4FusedMoE": Scheme("nvfp4", global_scale="weight_scale_2"),
    "PackedMxfp4MoEMethod": Scheme("mxfp4", "weight_packed"),
    "CompressedTensorsW4A8Mxfp4MoEMethod": Scheme("mxfp4", "weight_packed"),
    "CompressedTensorsW4A4Mxfp4MoEMethod": Scheme("mxfp4", "weight_packed"),
    "CompressedTensorsW4A4Nvfp4MoEMethod": Scheme(
        "nvfp4", "weight_packed", global_scale="weight_global_scale", divides=True
    ),
    "Fp8MoEMethod": Scheme("fp8", scales="weight_scale_inv"),
    "CompressedTensorsW8A8Fp8MoEMethod": Scheme("fp8"),
}
_WIDTH_MULTIPLES = {"nvfp4": 16, "mxfp4": 32, "fp8": 128}
_EXCHANGES = ("allgather_reducescatter", "deepep_high_throughput", "deepep_low_latency")


class ExpertsMethod(FusedMoEMethodBase):
    def __init__(self, stock: Any, scheme: Scheme, input_format: str) -> None:
        super().__init__(stock.moe)
        self.experts = EngineExperts(scheme, input_format)
        self._stock = stock
        # All ranks must agree on this, so it cannot wait for what "fastest" finds in the weights.
        parallel = stock.moe.moe_parallel_config
        self._sends_fp8 = (
            (parallel.use_deepep_ht_kernels or parallel.use_deepep_ll_kernels)
            and input_format != "bf16"
            and scheme.format != "nvfp4"
        )

    @property
    def supports_eplb(self) -> bool:
        return True

    def uses_weight_scale_2_pattern(self) -> bool:
        return bool(self._stock.uses_weight_scale_2_pattern())

    def create_weights(self, *arguments: Any, **options: Any) -> None:
        self._stock.create_weights(*arguments, **options)

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        """It only tells vLLM how to send the tokens."""
        if self._sends_fp8:
            return FusedMoEQuantConfig.make(torch.float8_e4m3fn, block_shape=list(FP8_BLOCK))
        return FusedMoEQuantConfig.make()

    def process_weights_after_loading(self, layer: Any) -> None:
        try:
            self.experts.pack(layer)
        except ValueError as error:
            raise ValueError(f"blockscale: {layer.layer_name}: {error}") from None
        for name, parameter in layer.named_parameters(recurse=False):
            if re.fullmatch(r"w\d+_input_\w*scale", name):
                parameter.retired = True  # so that load balancing leaves it alone
        if self.moe_kernel is None:
            is_batched = self.moe.moe_parallel_config.use_deepep_ll_kernels
            self.moe_quant_config = self.get_fused_moe_quant_config(layer)
            self.moe_kernel: Any = make_moe_kernel(
                self.moe_quant_config,
                self.moe,
                BlockscaleBatchedExperts if is_batched else BlockscaleExperts,
                layer._expert_routing_tables(),
                experts_kwargs={"layer": layer, "experts": self.experts},
            )

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any = None,
        shared_experts_input: Tensor | None = None,
    ) -> Any:
        codes = self.experts.scheme.codes
        return self.moe_kernel.apply(
            x,
            getattr(layer, f"w13_{codes}"),
            getattr(layer, f"w2_{codes}"),
            topk_weights,
            topk_ids,
            layer.activation,
            layer.global_num_experts,
            layer.expert_map,
            False,
            shared_experts,
            shared_experts_input,
        )


def _why_not_possible(layer: Any, stock: Any, format: str) -> str | None:
    moe = layer.moe_config
    parallel = moe.moe_parallel_config
    if parallel.use_all2all_kernels and parallel.all2all_backend not in _EXCHANGES:
        return f"blockscale has no kernel for --all2all-backend {parallel.all2all_backend}"
    is_plain = layer.swiglu_alpha in (None, 1) and layer.swiglu_beta in (None, 0)
    if layer.activation.value != "silu" or not is_plain:
        return "the activation is not DeepSeek's SwiGLU"
    if layer.apply_router_weight_on_input:
        return "the routing weights scale the input"
    if moe.is_lora_enabled:
        return "LoRA is on"
    if get_current_vllm_config().parallel_config.enable_elastic_ep:
        return "expert parallelism is elastic"
    if type(layer).__name__ != "RoutedExperts":
        return f"the model has a layer of its own, {type(layer).__name__}"
    if format == "fp8" and tuple(stock.weight_block_size or ()) != FP8_BLOCK:
        return SLOW_BLOCKS
    multiple = _WIDTH_MULTIPLES[format]
    if moe.intermediate_size_per_partition % multiple or moe.hidden_dim % multiple:
        return f"a shard's sizes are no multiples of {multiple}"
    return None


def _why_not_wanted(layer: Any, format: str) -> str | None:
    if switches().experts == "":
        return "BLOCKSCALE_EXPERTS is empty"
    if switches().experts and format != "fp8":
        return None
    if not switches().is_under_run:
        return ONLY_UNDER_RUN
    if layer.moe_config.moe_backend != "auto":
        return "--moe-backend was given"
    return why_not_here() or why_not_in_this_model(layer.params_dtype)


def choose_method(layer: Any, choose_stock: Callable[[], Any]) -> Any:
    """Ours, unless there is a reason not to. The layer's `blockscale_verdict` says which."""
    with skip_checkpoint_backend_selection():
        stock = choose_stock()
    name = type(stock).__name__
    if (scheme := _SCHEMES.get(name)) is None:
        why = "not quantized" if "Unquantized" in name else f"blockscale has no kernel for {name}"
        layer.blockscale_verdict = Verdict("experts", False, why)
        return choose_stock()
    format = scheme.format
    what = f"experts {format.upper()}"
    if reason := _why_not_wanted(layer, format) or _why_not_possible(layer, stock, format):
        layer.blockscale_verdict = Verdict(what, False, reason)
        return choose_stock()
    layer.blockscale_verdict = Verdict(what, True, "in place of vLLM's own")
    input_format = switches().experts or input_format_for(getattr(stock, "activation_key", None))
    # vLLM's loader goes by the name of the method's class.
    method = type(name, (ExpertsMethod,), {"__module__": __name__})
    return method(stock, scheme, "fp8" if format == "fp8" else input_format)
