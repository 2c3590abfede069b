"""The sparse-attention indexer, a row at a time."""

import math

import torch
from torch import Tensor

from blockscale._tensors.qtensor import QTensor
from blockscale.reference._moe import best_places
from blockscale.reference._quantize import dequantize, quantize_fp8

__all__ = ["gather_cache", "logits", "paged_logits", "prepare_queries", "select_slots", "top_k"]


def gather_cache(cache: Tensor, slots: Tensor) -> QTensor:
    page_keys, size = cache.shape[1], cache.shape[-1] - 4
    exists = (slots >= 0) & (slots < len(cache) * page_keys)
    inside = slots[exists].long()
    pages = cache.flatten(1).split([page_keys * size, page_keys * 4], 1)
    codes, scales = (cache.new_zeros((*slots.shape, each)) for each in (size, 4))
    for part, source in zip((codes, scales), pages, strict=True):
        part[exists] = source.unflatten(1, (page_keys, -1))[inside // page_keys, inside % page_keys]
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
    next_n, heads, page_keys = q.shape[1], q.shape[2], cache.shape[1]
    result = cache.new_full((lengths.numel(), max_len), -math.inf, dtype=torch.float64)
    limit = min(max_len, block_table.shape[1] * page_keys)
    for row, length in enumerate(lengths.flatten().clamp(0, limit).tolist()):
        positions = torch.arange(length, device=cache.device)
        pages = block_table[row // next_n, positions // page_keys].long()
        keys = gather_cache(cache, pages * page_keys + positions % page_keys)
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


def prepare_queries(
    q: Tensor, weights: Tensor, positions: Tensor, rope: Tensor
) -> tuple[Tensor, Tensor]:
    """The FP8 queries and float32 weights with which `select_slots` scores.

    The rotation is in float32, as the model's is: its rounding decides the codes.
    """
    cos, sin = rope[positions.long().clamp(0, len(rope) - 1), None].chunk(2, -1)
    a, b = q[..., 64::2].float(), q[..., 65::2].float()
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2).bfloat16()
    heads = quantize_fp8(torch.cat([q[..., :64], turned], -1), pow2_scales=True, amax_floor=1e-4)
    return heads.data, weights.float() * (128 * q.shape[1]) ** -0.5 * heads.scales[..., 0]


def select_slots(
    q: Tensor,
    cache: Tensor,
    weights: Tensor,
    positions: Tensor,
    block_table: Tensor,
    max_len: int,
    k: int,
    *,
    rope: Tensor,
    requests: Tensor | None = None,
    window_slots: Tensor | None = None,
    ratio: int = 4,
    slot_table: Tensor | None = None,
    page_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    slot_table = block_table if slot_table is None else slot_table
    page_size = page_size or cache.shape[1]
    limit = min(max_len, block_table.shape[1] * cache.shape[1], slot_table.shape[1] * page_size)
    codes, folded = prepare_queries(q, weights, positions, rope)
    slots = q.new_full((len(q), k), -1, dtype=torch.int32)
    lengths = slots.new_zeros(len(q))
    for t, position in enumerate(positions.tolist()):
        request = t if requests is None else int(requests[t])
        is_padding = window_slots is not None and window_slots[t] < 0
        if is_padding or position < 0 or not 0 <= request < len(block_table):
            continue
        count = min((position + 1) // ratio, limit)
        seen, table = lengths.new_full((1,), count), block_table[request, None]
        scores = paged_logits(codes[t, None, None], cache, folded[t], seen, table, count)
        keys = best_places(scores[0], k).sort().values
        pages = slot_table[request, keys // page_size].long()
        exists = (pages >= 0) & (pages < 2**31 // page_size)
        slots[t, : len(keys)] = (pages * page_size + keys % page_size).where(exists, -1)
        lengths[t] = len(keys)
    return slots, lengths
