"""One forward pass's tokens and caches, as `bs.v4.Layer` takes them.

A graph holds the whole pass, even for mixed batches, where vLLM would break it at each attention.
Such a graph is replayed for any requests and lengths, so neither may be read on the host. It is
captured with a row in each table for every token, or for as many requests as there can be.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context

import blockscale as bs
from blockscale.compat.vllm.v4._backends import Metadata
from blockscale.compat.vllm.v4._choice import PAGE_TOKENS

Batch = tuple[bs.v4.Tokens, bs.v4.Caches]

_SHORT_RATIO = 4


def _holders(attention: Any) -> list[tuple[Any, int]]:
    """The modules with a layer's caches, in the order of `Caches`, and their tokens an entry."""
    holders, ratio = [(attention.swa_cache_layer, 1)], attention.compress_ratio
    if attention.compressor is not None:
        holders += [(attention, ratio), (attention.compressor.state_cache, 1)]
    if (indexer := attention.indexer) is not None:
        holders += [(indexer.k_cache, ratio), (indexer.compressor.state_cache, 1)]
    return holders


def _requests(window: Metadata, count: int, has_any_split: bool) -> Tensor | None:
    if window.max_query_len == 1 and not has_any_split and len(window.table) >= count:
        return None
    starts = window.query_starts
    if len(starts) == 2:
        return starts.new_zeros(count)
    tokens = torch.arange(count, dtype=starts.dtype, device=starts.device)
    return torch.searchsorted(starts[1:-1], tokens, right=True, out_int32=True)


def _may_share_new_prefix(window: Metadata, has_any_split: bool) -> bool:
    """vLLM offers a page to other requests as soon as its tokens are scheduled."""
    return has_any_split or (len(window.query_starts) > 2 and window.max_query_len >= _SHORT_RATIO)


class Step:
    def __init__(self, positions: Tensor, config: Any) -> None:
        context = get_forward_context()
        self.rows = len(positions)
        self._positions, self._max_model_len = positions, config.model_config.max_model_len
        self._caches_prefixes = config.cache_config.enable_prefix_caching
        self._metadata: dict[str, Metadata] | None = context.attn_metadata
        self._is_captured = context.cudagraph_runtime_mode != CUDAGraphMode.NONE
        self._has_any_split = context.cudagraph_runtime_mode == CUDAGraphMode.PIECEWISE
        self._tokens: bs.v4.Tokens | None = None
        self._entry_slots: dict[tuple[int, int], Tensor] = {}

    def batch(self, attention: Any) -> Batch:
        """For the layer of one of vLLM's attention modules."""
        rope = attention.rotary_emb.cos_sin_cache
        if not self._metadata:
            return self._padding(attention, rope)
        if self._tokens is None:
            window = self._metadata[attention.swa_cache_layer.prefix]
            positions = self._positions[: len(window.slots)]
            requests = _requests(window, len(positions), self._has_any_split)
            max_len = self._max_model_len if self._is_captured else window.max_len
            shares = self._caches_prefixes and _may_share_new_prefix(window, self._has_any_split)
            self._tokens = bs.v4.Tokens(positions, requests, rope, max_len, bool(shares))
        caches = []
        for holder, ratio in _holders(attention):
            metadata = self._metadata[holder.prefix]
            slots = metadata.slots if ratio == 1 else self._slots_of_entries(metadata.slots, ratio)
            caches.append(bs.v4.Paged(holder.kv_cache, metadata.table, slots))
        return self._tokens._replace(rope=rope), bs.v4.Caches(*caches)

    def _slots_of_entries(self, slots: Tensor, ratio: int) -> Tensor:
        """A page holds whole entries. Only a token that completes one writes it."""
        key = slots.data_ptr(), ratio
        if key not in self._entry_slots:
            self._entry_slots[key] = slots // ratio
        return self._entry_slots[key]

    def _padding(self, attention: Any, rope: Tensor) -> Batch:
        """vLLM measures memory before it has caches. These take as much as the longest prompt."""
        device, ratio = self._positions.device, attention.compress_ratio
        memory = [bs.attention.new_cache(1, device=device)]
        if attention.compressor is not None:
            memory.append(bs.attention.new_cache(1, PAGE_TOKENS // ratio, device=device))
            memory.append(bs.attention.new_state(1, ratio, device=device))
        if attention.indexer is not None:
            memory.append(bs.indexer.new_cache(1, device=device))
            memory.append(
                bs.attention.new_state(1, ratio, width=bs.indexer.KEY_SIZE, device=device)
            )
        requests = torch.zeros_like(self._positions, dtype=torch.int32)
        table = requests.new_zeros(1, -(-self._max_model_len // PAGE_TOKENS))
        slots = torch.full_like(self._positions, -1)
        caches = bs.v4.Caches(*(bs.v4.Paged(cache, table, slots) for cache in memory))
        return bs.v4.Tokens(self._positions, requests, rope, self._max_model_len), caches
