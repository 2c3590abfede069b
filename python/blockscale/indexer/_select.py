"""The exact top-k, of given logits or of the keys' own."""

import torch
from torch import Tensor

from blockscale._checks import bad, check_count, check_tensor
from blockscale._native import operator
from blockscale._ops.products import as_index
from blockscale._tensors.matrices import with_contiguous_rows
from blockscale._tensors.qtensor import QTensor
from blockscale.indexer._arguments import as_table, paged, result, unpaged
from blockscale.indexer._cache import PAGE_KEYS, check_page_size

MOST_SELECTED = 4096
_WORKSPACE_BYTES = 256 << 20
MOST_BYTES = 1 << 62

_paged_indexer = operator("paged_indexer")
_top_k = operator("top_k")
_unpaged_indexer = operator("unpaged_indexer")


def _results(
    operation: str,
    rows: int,
    k: int,
    device: torch.device,
    out: Tensor | None,
    slots: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    check_count(operation, "k", k, 0, MOST_SELECTED)
    if slots is not None:
        slots = result(operation, "slots_out", slots, (rows, k), torch.int32, device)
    return result(operation, "out", out, (rows, k), torch.int32, device), slots


def top_k(
    logits: Tensor,
    ends: Tensor,
    k: int,
    *,
    starts: Tensor | None = None,
    block_table: Tensor | None = None,
    page_size: int = PAGE_KEYS,
    out: Tensor | None = None,
    slots_out: Tensor | None = None,
) -> Tensor:
    """The k best of each row's columns starts <= p < ends, as int32 [rows, k].

    Positions count from the row's start. They ascend, and then are -1. Ties go to the lower one, -0
    equals +0, and NaN ranks last. `slots_out` also gets their cache slots, through `block_table`.
    """
    check_tensor("top_k", "logits", logits, (torch.float32,))
    if logits.dim() != 2:
        raise bad("top_k", "logits", "have shape [rows, positions]", logits)
    rows, device = logits.shape[0], logits.device
    is_by_sequence = isinstance(ends, Tensor) and ends.dim() == 2
    ends = as_index("top_k", "ends", ends.flatten() if is_by_sequence else ends, rows, device)
    starts = None if starts is None else as_index("top_k", "starts", starts, rows, device)
    if (block_table is None) != (slots_out is None):
        raise ValueError("top_k: block_table and slots_out must be given together, got only one")
    check_page_size("top_k", page_size)
    table = None if block_table is None else as_table("top_k", block_table, device)
    out, slots = _results("top_k", rows, k, device, out, slots_out)
    _top_k(out, slots, with_contiguous_rows(logits), starts, ends, table, page_size != PAGE_KEYS)
    return out


def paged_select(
    q: Tensor | QTensor,
    cache: Tensor,
    weights: Tensor,
    lengths: Tensor,
    block_table: Tensor,
    max_len: int,
    k: int,
    *,
    precision: str = "exact",
    workspace_bytes: int = _WORKSPACE_BYTES,
    out: Tensor | None = None,
    slots_out: Tensor | None = None,
) -> Tensor:
    """`top_k` of `paged_logits`, of which no more than `workspace_bytes` exist at a time."""
    name = "paged_select"
    arguments = paged(name, q, cache, weights, lengths, block_table, max_len, precision)
    check_count(name, "workspace_bytes", workspace_bytes, 1, MOST_BYTES)
    out, slots = _results(name, q.shape[0] * q.shape[1], k, q.device, out, slots_out)
    _paged_indexer(out, slots, *arguments, False, workspace_bytes)
    return out


def select(
    q: Tensor | QTensor,
    keys: QTensor,
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    k: int,
    *,
    precision: str = "exact",
    workspace_bytes: int = _WORKSPACE_BYTES,
    out: Tensor | None = None,
) -> Tensor:
    """`top_k` of `logits`, of which no more than `workspace_bytes` exist at a time."""
    arguments = unpaged("select", q, keys, weights, starts, ends, precision)
    check_count("select", "workspace_bytes", workspace_bytes, 1, MOST_BYTES)
    out = _results("select", q.shape[0], k, q.device, out, None)[0]
    _unpaged_indexer(out, *arguments, False, False, workspace_bytes)
    return out
