"""Our methods for vLLM's expert layers. The one that vLLM chose still creates the parameters."""

import re
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel

import blockscale as bs
from blockscale.compat._engine_experts import EngineExperts, Scheme
from blockscale.compat._engine_policy import tritons_rows
from blockscale.compat._engine_weight import FP8_BLOCK, naming
from blockscale.compat.vllm._activations import gating_of
from blockscale.compat.vllm._modular import BlockscaleBatchedExperts, BlockscaleExperts


class ExpertsMethod(FusedMoEMethodBase):
    def __init__(self, layer: Any, stock: Any, scheme: Scheme, input_format: str) -> None:
        super().__init__(stock.moe)
        gating = gating_of(layer)
        assert gating is not None
        self.activation = gating.activation
        self.experts = EngineExperts(scheme, input_format, gating.gate_up)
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
        with naming(layer.layer_name):
            self.experts.pack(layer)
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
                experts_kwargs={"layer": layer, "method": self},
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


class GptOssExpertsMethod(ExpertsMethod):
    """Its loader gives ranks whole blocks, and leaves zeros where the last ones get fewer."""

    weight_dtype = "gpt_oss_mxfp4"  # which that loader reads

    def maybe_roundup_sizes(self, *arguments: Any, **options: Any) -> tuple[int, int]:
        hidden, width = super().maybe_roundup_sizes(*arguments, **options)
        return hidden, width + -width % bs.FORMATS["mxfp4"].k_multiple


class Fp8ExpertsMethod(ExpertsMethod):
    """Both kernels read the checkpoint's layout, so each call goes to the faster one."""

    def _tritons_tokens(self) -> range:
        least, most = (
            rows * self.moe.num_experts // self.moe.experts_per_token
            for rows in tritons_rows(self.moe.intermediate_size_per_partition)
        )
        return range(least + 1, most)

    def process_weights_after_loading(self, layer: Any) -> None:
        self._stock.process_weights_after_loading(layer)
        super().process_weights_after_loading(layer)
        if tokens := self._tritons_tokens():
            triton = self._stock.moe_kernel.fused_experts
            self.moe_kernel.fused_experts.reserve_workspace(triton, tokens.stop)

    def apply(self, layer: Any, x: Tensor, *arguments: Any, **options: Any) -> Any:
        if len(x) in self._tritons_tokens() and not bs.get_options().batch_invariant:
            return self._stock.apply(layer, x, *arguments, **options)
        return super().apply(layer, x, *arguments, **options)
