"""The sparse-attention indexer, a row at a time."""

import math

import torch
from torch import Tensor

from blockscale._tensors.qtensor import QTensor
from blockscale.reference._moe import best_places
from blockscale.reference._quantize import dequantize

__all__ = ["gather_cache", "logits", "paged_logits", "top_k"]

_PAGE_KEYS = 64


def gather_cache(cache: Tensor, slots: Tensor) -> QTensor:
    size = cache.shape[-1] - 4
    exists = (slots >= 0) & (slots < len(cache) * _PAGE_KEYS)
    inside = slots[exists].long()
    pages = cache.flatten(1).split([_PAGE_KEYS * size, _PAGE_KEYS * 4], 1)
    codes, scales = (cache.new_zeros((*slots.shape, each)) for each in (size, 4))
    for part, source in zip((codes, scales), pages, strict=True):
        part[exists] = source.unflatten(1, (_PAGE_KEYS, -1))[
            inside // _PAGE_KEYS, inside % _PAGE_KEYS
        ]
    if size == 64:
        return QTensor("mxfp4", codes, scales)
    return QTensor("fp8", codes.view(torch.float8_e4m3fn), scales.view(torch.float32))


def _values_and_scales(keys: QTensor) -> tuple[Tensor, Tensor | float]:
    """An FP8 key's scale applies after the heads are summed."""
    if keys.format != "fp8":
        return dequantize(keys), 1.0
    ones = torch.ones_like(keys.data, dtype=torch.float32).to(keys.data.dtype)
    return keys.data.double(), dequantize(QTensor("fp8", ones, keys.scales, keys.global_scale))[
        :, 0
    ]


def _score(q: Tensor | QTensor, keys: QTensor, weights: Tensor) -> Tensor:
    heads = dequantize(q) if isinstance(q, QTensor) else q.double()
    values, scales = _values_and_scales(keys)
    return weights.double() @ (heads @ values.T).relu() * scales


def paged_logits(
    q: Tensor | QTensor,
    cache: Tensor,
    weights: Tensor,
    lengths: Tensor,
    block_table: Tensor,
    max_len: int,
) -> Tensor:
    next_n, heads = q.shape[1:3]
    result = cache.new_full((lengths.numel(), max_len), -math.inf, dtype=torch.float64)
    limit = min(max_len, block_table.shape[1] * _PAGE_KEYS)
    for row, length in enumerate(lengths.flatten().clamp(0, limit).tolist()):
        positions = torch.arange(length, device=cache.device)
        pages = block_table[row // next_n, positions // _PAGE_KEYS].long()
        keys = gather_cache(cache, pages * _PAGE_KEYS + positions % _PAGE_KEYS)
        scores = _score(q[row // next_n, row % next_n], keys, weights.reshape(-1, heads)[row])
        result[row, :length] = scores.where((pages >= 0) & (pages < len(cache)), -math.inf)
    return result


def _ranges(starts: Tensor, ends: Tensor, limit: int) -> list[tuple[int, int]]:
    starts = starts.clamp(0, limit)
    ends = ends.flatten().maximum(starts).clamp(max=limit)
    return list(zip(starts.tolist(), ends.tolist(), strict=True))


def logits(
    q: Tensor | QTensor,
    keys: QTensor,
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    *,
    max_len: int | None = None,
) -> Tensor:
    columns = len(keys) if max_len is None else max_len
    result = weights.new_full((len(starts), columns), -math.inf, dtype=torch.float64)
    for row, (start, end) in enumerate(_ranges(starts, ends, len(keys))):
        scores = _score(q[row], keys[start : min(end, start + columns)], weights[row])
        result[row, start if max_len is None else 0 :][: len(scores)] = scores
    return result


def top_k(logits: Tensor, ends: Tensor, k: int, *, starts: Tensor | None = None) -> Tensor:
    result = logits.new_full((len(logits), k), -1, dtype=torch.int32)
    starts = ends.new_zeros(len(logits)) if starts is None else starts
    for row, (start, end) in enumerate(_ranges(starts, ends, logits.shape[1])):
        best = best_places(logits[row, start:end], k).sort().values
        result[row, : len(best)] = best
    return result
