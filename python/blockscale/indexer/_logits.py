"""The logits of paged and unpaged keys."""

import torch
from torch import Tensor

from blockscale._checks import check_choice, check_count
from blockscale._native import operator
from blockscale._tensors.qtensor import QTensor
from blockscale.indexer._arguments import paged, result, unpaged

_paged_indexer = operator("paged_indexer")
_unpaged_indexer = operator("unpaged_indexer")


def paged_logits(
    q: Tensor | QTensor,
    cache: Tensor,
    weights: Tensor,
    lengths: Tensor,
    block_table: Tensor,
    max_len: int,
    *,
    precision: str = "exact",
    fill: bool = True,
    out: Tensor | None = None,
) -> Tensor:
    """For q [B, next_n, heads, 128], float32 logits [B * next_n, max_len].

    Each row sees the first `lengths` [B, next_n] keys of its sequence's pages in `block_table`. The
    other positions are -inf, or with `fill=False` are not written. `precision="fast"` lets FP8
    tensor cores sum.
    """
    name = "paged_logits"
    arguments = paged(name, q, cache, weights, lengths, block_table, max_len, precision)
    check_choice(name, "fill", fill, (True, False))
    out = result(name, "out", out, (q.shape[0] * q.shape[1], max_len), torch.float32, q.device)
    _paged_indexer(out, None, *arguments, fill, None)
    return out


def logits(
    q: Tensor | QTensor,
    keys: QTensor,
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    *,
    max_len: int | None = None,
    precision: str = "exact",
    fill: bool = True,
    out: Tensor | None = None,
) -> Tensor:
    """For q [M, heads, 128] and keys [N, 128], float32 logits [M, N].

    Row m sees starts[m] <= p < ends[m]. With `max_len` the result is [M, max_len], counted from
    each row's start. The other options are those of `paged_logits`.
    """
    arguments = unpaged("logits", q, keys, weights, starts, ends, precision)
    check_choice("logits", "fill", fill, (True, False))
    if max_len is not None:
        check_count("logits", "max_len", max_len, 0)
    shape = (q.shape[0], len(keys) if max_len is None else max_len)
    out = result("logits", "out", out, shape, torch.float32, q.device)
    _unpaged_indexer(out, *arguments, max_len is not None, fill, None)
    return out
