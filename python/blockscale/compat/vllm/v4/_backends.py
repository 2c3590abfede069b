"""The backends of V4's caches. They keep vLLM's layouts, and launch nothing for a step.

What a layer needs beyond the runner's own buffers is made inside the model's graph, by `Step`.
"""

from typing import Any, NamedTuple

from torch import Tensor
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.models.deepseek_v4.compressor import CompressorBackend
from vllm.models.deepseek_v4.nvidia.flashmla import DeepseekSparseSWAFlashMLABackend
from vllm.models.deepseek_v4.sparse_mla import DeepseekV4FlashMLABackend
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder
from vllm.v1.attention.backends.mla.indexer import DeepseekV4IndexerBackend


class Metadata(NamedTuple):
    """The tensors are views of buffers that the runner refills for each step."""

    table: Tensor
    slots: Tensor  # of tokens, even in a compressed cache; -1 for padding
    query_starts: Tensor  # [requests + 1]
    max_query_len: int
    max_len: int


class Builder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Metadata:
        common = common_attn_metadata
        return Metadata(
            common.block_table_tensor,
            common.slot_mapping,
            common.query_start_loc,
            common.max_query_len,
            common.max_seq_len,
        )

    def update_draft_decode_metadata(self, metadata: Metadata) -> None:
        """The drafter has already moved the slots, and nothing else changes."""


class _Ours:
    @classmethod
    def get_name(cls) -> str:
        return cls.__name__

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


class BlockscaleWindow(_Ours, DeepseekSparseSWAFlashMLABackend):
    pass


class BlockscaleCompressed(_Ours, DeepseekV4FlashMLABackend):
    pass


class BlockscaleState(_Ours, CompressorBackend):
    pass


class BlockscaleKeys(_Ours, DeepseekV4IndexerBackend):
    pass


_REPLACEMENTS = {ours.__bases__[1]: ours for ours in _Ours.__subclasses__()}


def replace_backends(attention: Any) -> None:
    """Of all caches in one of vLLM's attention modules."""
    for module in attention.modules():
        if isinstance(module, AttentionLayerBase):
            ours = _REPLACEMENTS[module.get_attn_backend()]
            module.get_attn_backend = lambda ours=ours: ours
