"""FlashMLA's shapes and conventions, as those of bs.attention.sparse."""

import contextlib
import math
from typing import Any

import torch
from torch import Tensor

import blockscale as bs
from blockscale.checks import bad, check_choice, check_fits, check_tensor

_ENTRY_SIZE, _ENTRY_BYTES = 512, 584
_BYTE_TYPES = (torch.uint8, torch.int8, torch.float8_e4m3fn)
_INDEX_TYPES = (torch.int32, torch.int64)
_DECODE, _PREFILL = "flash_mla_with_kvcache", "flash_mla_sparse_fwd"


class FlashMLASchedMeta:
    """Empty, since the kernels need no schedule. One serves any shapes and lengths."""


def get_mla_metadata(*arguments: object, **keywords: object) -> tuple[FlashMLASchedMeta, None]:
    """Ignores its arguments, as FlashMLA's does."""
    return FlashMLASchedMeta(), None


def _check_queries(operation: str, q: Tensor, leading: str) -> None:
    check_tensor(operation, "q", q, (torch.bfloat16,))
    if q.dim() != leading.count(",") + 2 or q.shape[-1] != _ENTRY_SIZE:
        rule = f"have V4's shape [{leading}, 512] (V3.2's heads of 576 are not supported)"
        raise bad(operation, "q", rule, q)


def _cache(name: str, cache: Tensor) -> Tensor:
    check_tensor(_DECODE, name, cache, _BYTE_TYPES)
    if cache.shape[2:] != (1, _ENTRY_BYTES):
        rule = "have V4's shape [pages, page_size, 1, 584] (V3.2's and V4.1's are not supported)"
        raise bad(_DECODE, name, rule, cache)
    return cache.view(torch.uint8)


def _lists(operation: str, name: str, indices: Tensor, rows: tuple[int, ...]) -> Tensor:
    check_tensor(operation, name, indices, _INDEX_TYPES)
    if indices.shape[:-1] != rows:
        raise bad(operation, name, f"have shape [{rows[0]}, {rows[1]}, k]", indices)
    return indices.flatten(0, 1)


def _lengths(name: str, lengths: Tensor | None, q: Tensor) -> Tensor | None:
    """A request's length holds for each of its tokens."""
    if lengths is None:
        return None
    check_fits(_DECODE, name, lengths, q.shape[:1], q.device, (torch.int32,))
    return lengths[:, None].expand(q.shape[:2]).flatten()


def _infinite_if_empty(lse: Tensor) -> Tensor:
    return lse.nan_to_num(nan=math.nan, posinf=math.inf, neginf=math.inf)


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: Any,
    num_splits: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    out: Tensor | None = None,
    enable_batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """The result [B, S, H, 512], and the lse [B, H, S], which is +inf for a row without entries.

    As in FlashMLA's sparse form, `block_table` and `cache_seqlens` are not read.
    """
    if indices is None:
        raise bad(_DECODE, "indices", "be given (dense attention is not supported)", indices)
    _check_queries(_DECODE, q, "B, S, H")
    check_choice(_DECODE, "head_dim_v", head_dim_v, (_ENTRY_SIZE,))
    check_choice(_DECODE, "num_splits", num_splits, (None,))
    check_choice(_DECODE, "causal", causal, (False,))
    check_choice(_DECODE, "is_fp8_kvcache", is_fp8_kvcache, (True,))
    batch, steps = rows = q.shape[:2]
    extra: dict[str, Any] = {"extra_lengths": _lengths("extra_topk_length", extra_topk_length, q)}
    if (extra_k_cache is None) != (extra_indices_in_kvcache is None):
        raise ValueError(
            f"{_DECODE}: extra_k_cache and extra_indices_in_kvcache must come together"
        )
    if extra_k_cache is not None and extra_indices_in_kvcache is not None:
        name = "extra_indices_in_kvcache"
        extra["extra_cache"] = _cache("extra_k_cache", extra_k_cache)
        extra["extra_slots"] = _lists(_DECODE, name, extra_indices_in_kvcache, rows)
    if out is None:
        out = q.new_empty(q.shape)
    check_fits(_DECODE, "out", out, q.shape, q.device, (torch.bfloat16,))
    if batch > 1 and steps > 1 and out.stride(0) != steps * out.stride(1):
        raise bad(_DECODE, "out", "have evenly spaced tokens", out.stride())
    with bs.options(batch_invariant=True) if enable_batch_invariant else contextlib.nullcontext():
        _, lse = bs.attention.sparse(
            q.flatten(0, 1),
            _cache("k_cache", k_cache),
            _lists(_DECODE, "indices", indices, rows),
            lengths=_lengths("topk_length", topk_length, q),
            **extra,
            sink=attn_sink,
            scale=_ENTRY_SIZE**-0.5 if softmax_scale is None else softmax_scale,
            return_lse=True,
            out=out.flatten(0, 1),
        )
    return out, _infinite_if_empty(lse).view(q.shape[:3]).mT


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The result [T, H, 512], the largest logits [T, H] and the lse [T, H].

    For a row without entries, the last two are -inf and +inf.
    """
    _check_queries(_PREFILL, q, "T, H")
    check_choice(_PREFILL, "d_v", d_v, (_ENTRY_SIZE,))
    check_tensor(_PREFILL, "kv", kv, (torch.bfloat16,))
    if kv.shape[1:] != (1, _ENTRY_SIZE):
        raise bad(_PREFILL, "kv", "have shape [N, 1, 512]", kv)
    result, lse, max_logits = bs.attention.sparse(
        q,
        kv[:, 0],
        _lists(_PREFILL, "indices", indices, (len(q), 1)),
        lengths=topk_length,
        sink=attn_sink,
        scale=sm_scale,
        return_lse=True,
        return_max_logits=True,
        out=out,
    )
    return result, max_logits, _infinite_if_empty(lse)
