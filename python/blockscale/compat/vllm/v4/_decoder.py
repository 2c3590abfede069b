"""Runs one of vLLM's decoder layers as a `bs.v4.Layer`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from vllm.distributed import get_tensor_model_parallel_world_size, tensor_model_parallel_all_reduce
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.models.common.ops.sequence_parallel import sp_all_gather, sp_reduce_scatter

import blockscale as bs
from blockscale.compat._engine_report import Verdict
from blockscale.compat.vllm._methods import ExpertsMethod
from blockscale.compat.vllm.v4 import _weights
from blockscale.compat.vllm.v4._backends import replace_backends
from blockscale.compat.vllm.v4._step import Batch, Step

Hidden = Tensor | bs.v4.Pending


def _why_not_the_experts(ffn: Any, config: Any) -> str | None:
    routed = ffn.experts.routed_experts
    parallel = routed.moe_config.moe_parallel_config
    if parallel.use_ep or parallel.dp_size > 1:
        return "under data or expert parallelism"
    if config.aux_output_config.enabled:
        return "to return their ids"
    mlp = ffn.shared_experts
    if mlp is None or _weights.is_plain(mlp.gate_up_proj) or _weights.is_plain(mlp.down_proj):
        return "without a shared one in FP8"
    return None if isinstance(routed.quant_method, ExpertsMethod) else "on its own kernels"


def _unused(*_: Tensor) -> Tensor:
    raise AssertionError("vLLM's module routes and runs these experts")


class Decoder:
    """It is no module, so that vLLM finds each weight once, and under its own name."""

    def __init__(self, module: Any, config: Any) -> None:
        self._module, self._config = module, config.model_config.hf_config
        self._experts: bs.Experts | None = None
        why = _why_not_the_experts(module.ffn, config)
        self._runs_experts = why is None
        self._replaced = [*(module if self._runs_experts else module.attn).modules()]
        for part in self._replaced:
            part.blockscale_is_replaced = True
            vars(part).pop("_input_quant_key", None)  # nothing quantizes for vLLM's kernel now
        but = "" if why is None else f", but vLLM calls the experts {why}"
        module.blockscale_layer = Verdict("V4 layers", True, f"in place of vLLM's own{but}")
        replace_backends(module.attn)
        module.attn.wo_a.is_bmm = False  # or it would be laid out for DeepGEMM
        if self._runs_experts:  # vLLM compiles a kernel for any module of the gate's class
            module.ffn.gate.__class__ = ReplicatedLinear

    def borrow(self) -> None:
        """After each load or reload."""
        module, config = self._module, self._config
        for part in self._replaced:
            vars(part).pop("use_skinny_gemm", None)  # which vLLM would compile too
        if self._runs_experts:
            self._experts = _weights.experts(module.ffn, self._experts)
        is_split = get_tensor_model_parallel_world_size() > 1
        reduce = tensor_model_parallel_all_reduce if is_split else None
        self._layer = bs.v4.Layer(
            _weights.layer_weights(module),
            _unused if self._experts is None else self._experts,
            index_top_k=config.index_topk,
            route_scale=config.routed_scaling_factor,
            experts_per_token=config.num_experts_per_tok,
            window=config.sliding_window,
            sinkhorn_iterations=config.hc_sinkhorn_iters,
            hc_eps=config.hc_eps,
            norm_eps=config.rms_norm_eps,
            reduce_attention=reduce,
            reduce_experts=reduce,
            constant_weights=True,
        )

    def bind(self, step: Step, ids: Tensor) -> Callable[[Hidden], bs.v4.Pending]:
        """The layer in this step. Its slots and its hashed experts are looked up at once."""
        module, layer = self._module, self._layer
        batch = step.batch(module.attn)
        if self._runs_experts:
            table = module.ffn.gate.tid2eid
            expert_ids = None if table is None else table[ids]
            return lambda hidden: layer(hidden, *batch, expert_ids)

        def with_vllms_experts(hidden: Hidden) -> bs.v4.Pending:
            mixed = layer.mix_for_experts(self._attention(hidden, batch, step.rows))
            return mixed.pending(module.ffn(mixed.x, ids))

        return with_vllms_experts

    def _attention(self, hidden: Hidden, batch: Batch, rows: int) -> bs.v4.Pending:
        """Under sequence parallelism, the streams are those of this rank's share of the tokens."""
        layer, is_shared_out = self._layer, self._module.use_sequence_parallel
        mixed = layer.mix_for_attention(hidden)
        if is_shared_out:
            queries = layer.project(sp_all_gather(mixed.x)[:rows], *batch)
        else:
            queries = layer.project(mixed.x, *batch, fp8=mixed.fp8)
        y = layer.output(layer.attend(queries, *batch))
        reduce = sp_reduce_scatter if is_shared_out else layer.reduce_attention
        return mixed.pending(y if reduce is None else reduce(y))
