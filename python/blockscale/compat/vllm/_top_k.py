"""The indexer's selection on `indexer.top_k`. vLLM's backends for it are a fixed list."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.indexer_topk import SparseIndexerTopk

import blockscale as bs
from blockscale.compat._engine_report import Verdict
from blockscale.compat.vllm._policy import why_not_the_indexer_here

_MOST_SELECTED = 4096

_stock_decode = SparseIndexerTopk.forward
_stock_prefill = SparseIndexerTopk.forward_prefill


def _why_not(backend: str, k: int) -> str | None:
    if not bs.get_options().batch_invariant:
        return "blockscale would be slower, as it sorts; it runs under VLLM_BATCH_INVARIANT=1"
    if backend != "auto":
        return "--sparse-indexer-topk-backend was given"
    return None if k <= _MOST_SELECTED else f"k is over {_MOST_SELECTED}"


def _is_ours(selector: Any, logits: Tensor, k: int) -> bool:
    return logits.dtype == torch.float32 and _why_not(selector._backend, k) is None


def _decode(
    self: Any,
    logits: Tensor,
    seq_lens: Tensor,
    next_n: int,
    topk_indices: Tensor,
    topk_tokens: int,
    max_seq_len: int,
) -> None:
    if not _is_ours(self, logits, topk_tokens):
        _stock_decode(self, logits, seq_lens, next_n, topk_indices, topk_tokens, max_seq_len)
        return
    ends = self._row_ends(seq_lens, next_n, len(logits))
    bs.indexer.top_k(logits, ends, topk_tokens, out=topk_indices[: len(logits), :topk_tokens])


def _prefill(
    self: Any,
    logits: Tensor,
    row_starts: Tensor | None,
    row_ends: Tensor,
    topk_indices: Tensor,
    topk_tokens: int,
) -> None:
    if not _is_ours(self, logits, topk_tokens):
        _stock_prefill(self, logits, row_starts, row_ends, topk_indices, topk_tokens)
        return
    out = topk_indices[: len(logits), :topk_tokens]
    bs.indexer.top_k(logits, row_ends, topk_tokens, starts=row_starts, out=out)


def install_top_k() -> None:
    if why_not_the_indexer_here() is None:
        SparseIndexerTopk.forward = _decode
        SparseIndexerTopk.forward_prefill = _prefill


def top_k_verdict(indexer: Any) -> Verdict:
    why = why_not_the_indexer_here() or _why_not(indexer.topk_backend, indexer.topk_tokens)
    return Verdict("indexer top-k", why is None, why or "in place of vLLM's own")
