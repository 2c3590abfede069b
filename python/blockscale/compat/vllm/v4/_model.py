"""vLLM's DeepSeek-V4, from the embedding to the last norm."""

import functools
from typing import Any

from torch import Tensor
from vllm import envs
from vllm.distributed import get_pp_group
from vllm.forward_context import get_forward_context
from vllm.models.common.ops.sequence_parallel import sp_all_gather, sp_padding_mask, sp_shard
from vllm.models.deepseek_v4.nvidia import model as stock
from vllm.sequence import IntermediateTensors

import blockscale as bs
from blockscale.compat.vllm.v4._adoption import adopt, borrow
from blockscale.compat.vllm.v4._decoder import Decoder, Hidden
from blockscale.compat.vllm.v4._step import Step
from blockscale.compat.vllm.v4._weights import mixing


def run_layers(decoders: list[Decoder], streams: Tensor, step: Step, ids: Tensor) -> Tensor:
    """It updates the streams in place."""
    # Between two layers, a kernel of PyTorch's would keep ours from overlapping.
    layers = [decoder.bind(step, ids) for decoder in decoders]
    hidden: Hidden = streams
    for layer in layers:
        hidden = layer(hidden)
    assert isinstance(hidden, bs.v4.Pending)
    return bs.hyper.post(*hidden, out=streams)


def collapse(module: Any, norm: Any, streams: Tensor) -> Tensor:
    """By the head's hyper-connection, which the module holds."""
    w = mixing(module, "hc_head", norm)
    epsilons = {"eps": module.hc_eps, "norm_eps": module.rms_norm_eps}
    return bs.hyper.head(streams, w.fn, w.scale, w.base, norm_weight=w.norm, **epsilons)


def share_out_padding(positions: Tensor) -> None:
    """For vLLM's experts, which under sequence parallelism see a share of the tokens."""
    if envs.VLLM_MOE_SKIP_PADDING:
        context = get_forward_context()
        context.is_padding = sp_padding_mask(context.is_padding, positions)


def _with_equal_padding(ids: Tensor) -> Tensor:
    """Padding has stale ids. Once they are equal, all of it reads the same few experts."""
    is_padding = get_forward_context().is_padding
    if is_padding is None or len(ids) == 1 or not envs.VLLM_MOE_SKIP_PADDING:
        return ids
    return ids.masked_fill(is_padding, 0)


class DeepseekV4ForCausalLM(stock.DeepseekV4ForCausalLM):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        build = functools.partial(super().__init__, vllm_config=vllm_config, prefix=prefix)
        self._decoders = adopt(self, vllm_config, build)
        self._engine_config = vllm_config

    def process_weights_after_loading(self) -> None:
        super().process_weights_after_loading()
        borrow(self._decoders)

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: Tensor | None = None,
    ) -> Any:
        if not self._decoders:
            return super().forward(input_ids, positions, intermediate_tensors, inputs_embeds)
        model, stages = self.model, get_pp_group()
        ids = _with_equal_padding(input_ids)
        if stages.is_first_rank:
            x = model.embed_input_ids(ids) if inputs_embeds is None else inputs_embeds
            x = sp_shard(x) if model.use_sequence_parallel else x
            streams = x[:, None].repeat(1, model.hc_mult, 1)
        else:
            streams = intermediate_tensors["hidden_states"].clone()
        if model.use_sequence_parallel:
            share_out_padding(positions)
            ids = sp_shard(ids)
        step = Step(positions, self._engine_config)
        streams = run_layers(self._decoders, streams, step, ids)
        if not stages.is_last_rank:
            return IntermediateTensors({"hidden_states": streams})
        if model.use_sequence_parallel:
            streams = sp_all_gather(streams)[: step.rows]
        if (for_drafts := self.get_mtp_target_hidden_states()) is not None:
            for_drafts[: step.rows].copy_(streams.flatten(1))
        return collapse(model, model.norm, streams)
