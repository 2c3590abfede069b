"""vLLM's drafter for DeepSeek-V4: a decoder layer over the target's streams and the next token."""

import functools
from typing import Any

from torch import Tensor
from torch.nn import functional
from vllm.models.common.ops.sequence_parallel import sp_all_gather, sp_shard
from vllm.models.deepseek_v4.nvidia import mtp as stock

from blockscale.compat.vllm.v4._adoption import adopt, borrow
from blockscale.compat.vllm.v4._model import collapse, run_layers, share_out_padding
from blockscale.compat.vllm.v4._step import Step


def _normed(norm: Any, x: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], norm.weight.data, norm.variance_epsilon)


class DeepSeekV4MTP(stock.DeepSeekV4MTP):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        build = functools.partial(super().__init__, vllm_config=vllm_config, prefix=prefix)
        self._decoders = adopt(self, vllm_config, build)
        self._engine_config = vllm_config

    def process_weights_after_loading(self) -> None:
        borrow(self._decoders)

    def _layer(self, draft: int) -> tuple[int, Any]:
        number = draft % self.model.num_mtp_layers
        return number, self.model.layers[str(self.model.mtp_start_layer_idx + number)]

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        hidden_states: Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: Tensor | None = None,
        spec_step_idx: int = 0,
    ) -> Any:
        if not self._decoders:
            rest = intermediate_tensors, inputs_embeds, spec_step_idx
            return super().forward(input_ids, positions, hidden_states, *rest)
        number, layer = self._layer(spec_step_idx)
        x = self.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds
        x = x.masked_fill(positions[:, None] == 0, 0)
        streams = hidden_states.unflatten(1, (layer.hc_mult, -1))
        if is_shared_out := layer.mtp_block.use_sequence_parallel:
            share_out_padding(positions)
            x, streams, input_ids = sp_shard(x), sp_shard(streams), sp_shard(input_ids)
        streams = layer.h_proj(_normed(layer.hnorm, streams))
        streams += layer.e_proj(_normed(layer.enorm, x))[:, None]
        step = Step(positions, self._engine_config)
        streams = run_layers(self._decoders[number : number + 1], streams, step, input_ids)
        return (sp_all_gather(streams)[: step.rows] if is_shared_out else streams).flatten(1)

    def compute_logits(self, hidden_states: Tensor, spec_step_idx: int = 0) -> Any:
        if not self._decoders:
            return super().compute_logits(hidden_states, spec_step_idx)
        _, layer = self._layer(spec_step_idx)
        x = collapse(layer, layer.shared_head.norm, hidden_states.unflatten(1, (layer.hc_mult, -1)))
        return self.model.logits_processor(layer.shared_head.head, x)
