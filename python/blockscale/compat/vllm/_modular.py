"""Our expert layer as vLLM's modular kernel, which vLLM pairs with a way to exchange tokens."""

import weakref
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.fused_moe.modular_kernel import (
    FusedMoEActivationFormat,
    FusedMoEExpertsModular,
)
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)

import blockscale as bs
from blockscale.compat._engine_experts import EngineExperts

_Shape = tuple[int, ...]


def _is_supported(*_: Any) -> bool:
    """vLLM asks only the kernels among which it chooses for itself."""
    return True


class _Experts(FusedMoEExpertsModular):
    _supports_activation = staticmethod(_is_supported)
    _supports_current_device = staticmethod(_is_supported)
    _supports_no_act_and_mul = staticmethod(_is_supported)
    _supports_parallel_config = staticmethod(_is_supported)
    _supports_quant_scheme = staticmethod(_is_supported)

    def __init__(self, layer: Any, method: Any, **configs: Any) -> None:
        super().__init__(**configs)
        self._layer: Any = weakref.proxy(layer)
        self._experts: EngineExperts = method.experts
        self._activation = method.activation

    @property
    def post_gemm2_hook(self) -> None:
        return None

    @post_gemm2_hook.setter
    def post_gemm2_hook(self, hook: Any) -> None:
        raise NotImplementedError(
            "blockscale: this model changes each expert's result before the sum; "
            "set BLOCKSCALE_EXPERTS to nothing, to leave its experts with vLLM"
        )

    def moe_problem_size(self, a1: Tensor, w1: Tensor, w2: Tensor, topk_ids: Tensor) -> _Shape:
        parts = 1 if self._experts.gate_up is None else 2
        rows = parts * self.moe_config.intermediate_size_per_partition
        return len(w1), a1.shape[-2], rows, a1.shape[-1], topk_ids.shape[1]

    @staticmethod
    def _input(x: Tensor, scales: Tensor | None) -> Tensor | bs.QTensor:
        return x if scales is None else bs.QTensor("fp8", x, scales)


class BlockscaleExperts(_Experts):
    """Tokens in rows, each with its slots: alone, after an all-gather, or from DeepEP."""

    _other: tuple[Any, int] | None = None

    @staticmethod
    def activation_format() -> Any:
        return FusedMoEActivationFormat.Standard

    @property
    def expects_unquantized_inputs(self) -> bool:
        return self.quant_config.quant_dtype is None

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def reserve_workspace(self, other: Any, most_tokens: int) -> None:
        """For a kernel that takes some calls. vLLM sizes it by the largest call, and locks it."""
        self._other = other, most_tokens

    def workspace_shapes(self, M: int, N: int, K: int, *rest: Any) -> tuple[_Shape, ...]:
        if self._other is None:
            return (0,), (0,), (M, K)
        other, most_tokens = self._other
        return *other.workspace_shapes(min(M, most_tokens), N, K, *rest)[:2], (M, K)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        *,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        a1q_scale: Tensor | None,
        **_: Any,
    ) -> None:
        x = self._input(hidden_states, a1q_scale)
        self._experts.run(
            self._layer,
            x,
            topk_weights,
            topk_ids,
            self._activation,
            expert_map=expert_map,
            out=output,
        )


class BlockscaleBatchedExperts(_Experts):
    """A buffer of rows for each expert, from DeepEP's low-latency mode, which weighs and sums."""

    @staticmethod
    def activation_format() -> Any:
        return FusedMoEActivationFormat.BatchedExperts

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceDelegate()

    def workspace_shapes(
        self, M: int, N: int, K: int, topk: int, experts: int, local_experts: int, *_: Any
    ) -> tuple[_Shape, ...]:
        return (0,), (0,), (local_experts, M, K)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        *,
        topk_ids: Tensor,
        global_num_experts: int,
        a1q_scale: Tensor | None,
        expert_tokens_meta: Any,
        **_: Any,
    ) -> None:
        self._experts.run_masked(
            self._layer,
            self._input(hidden_states, a1q_scale),
            expert_tokens_meta.expert_num_tokens,
            self._activation,
            expected_rows=topk_ids.numel() * self.num_dispatchers // global_num_experts + 1,
            out=output,
        )
