"""Checks the indexer's arguments, and turns them into those of the native operators."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from blockscale._checks import (
    INDEX_TYPES,
    MOST_ROWS,
    bad,
    check_choice,
    check_count,
    check_device,
    check_fits,
    check_tensor,
    describe,
)
from blockscale._ops.products import as_index
from blockscale._tensors.matrices import as_output_matrix, byte_view, with_contiguous_rows
from blockscale._tensors.qtensor import QTensor, as_operand
from blockscale.indexer._cache import KEY_SIZE, SCALE_BYTES, as_pages

Arguments = tuple[Tensor | int | bool | None, ...]


def _queries(
    operation: str, q: Tensor | QTensor, axes: Sequence[str], weights: Tensor, precision: str
) -> Arguments:
    check_choice(operation, "precision", precision, ("exact", "fast"))
    if not isinstance(q, QTensor):
        check_tensor(operation, "q", q, (torch.float8_e4m3fn,))
    elif q.format != "mxfp4" or q.global_scale is not None:
        raise ValueError(
            f"{operation}: q must be float8_e4m3fn, or MXFP4 without a global scale, got {q}; "
            "fold other scales into the weights"
        )
    shape = q.shape
    if len(shape) != len(axes) + 2 or shape[-1] != KEY_SIZE:
        rule = f"have shape [{', '.join(axes)}, heads, 128]"
        raise ValueError(f"{operation}: q must {rule}, got shape {list(shape)}")
    rows, heads = math.prod(shape[:-2]), shape[-2]
    has_axes = isinstance(weights, Tensor) and weights.dim() == len(shape) - 1
    check_fits(operation, "weights", weights, shape[:-1] if has_axes else (rows, heads), q.device)
    codes = byte_view(q.data if isinstance(q, QTensor) else q)
    scales = as_operand(q)[1] if isinstance(q, QTensor) else None
    return (
        with_contiguous_rows(codes.reshape(rows, heads, codes.shape[-1])),
        None if scales is None else scales.contiguous(),
        with_contiguous_rows(weights.reshape(rows, heads)),
        precision == "fast",
    )


def as_table(
    operation: str, table: Tensor, device: torch.device, name: str = "block_table"
) -> Tensor:
    check_tensor(operation, name, table, INDEX_TYPES)
    check_device(operation, name, table, device)
    if table.dim() != 2:
        raise bad(operation, name, "have shape [sequences, pages]", table)
    return with_contiguous_rows(
        table.clamp(-1, MOST_ROWS).int() if table.dtype == torch.int64 else table
    )


def paged(
    operation: str,
    q: Tensor | QTensor,
    cache: Tensor,
    weights: Tensor,
    lengths: Tensor,
    table: Tensor,
    max_len: int,
    precision: str,
) -> Arguments:
    queries = _queries(operation, q, ("B", "next_n"), weights, precision)
    batch, next_n = q.shape[:2]
    pages = as_pages(operation, cache)
    check_device(operation, "cache", cache, q.device)
    is_flat = isinstance(lengths, Tensor) and lengths.dim() == 1 and next_n == 1
    check_fits(
        operation,
        "lengths",
        lengths,
        (batch,) if is_flat else (batch, next_n),
        q.device,
        INDEX_TYPES,
    )
    lengths = as_index(operation, "lengths", lengths.flatten(), batch * next_n, q.device)
    table = as_table(operation, table, q.device)
    if table.shape[0] != batch:
        raise bad(operation, "block_table", f"have a row for each of the {batch} sequences", table)
    check_count(operation, "max_len", max_len, 0)
    return (*queries, pages, lengths, table, max_len)


def _keys(operation: str, keys: QTensor, device: torch.device) -> Arguments:
    if not isinstance(keys, QTensor) or keys.shape[1:] != (KEY_SIZE,):
        raise ValueError(f"{operation}: keys must be a QTensor [N, 128], got {_name(keys)}")
    is_fp8 = keys.format == "fp8" and keys.block == (1, KEY_SIZE)
    if not is_fp8 and (keys.format != "mxfp4" or keys.global_scale is not None):
        raise ValueError(
            f"{operation}: keys must be FP8 in blocks of (1, 128), or MXFP4 without a global "
            f"scale, got {keys}"
        )
    check_device(operation, "keys", keys.data, device)
    codes, scales, global_scale, _ = as_operand(keys)
    if is_fp8:
        scales = keys.scales.float()[:, 0]
        scales = scales if global_scale is None else scales * global_scale
    assert scales is not None
    # One key's scale is contiguous with any stride, but only a stride of 1 can be viewed as bytes.
    scales = scales.contiguous().unsqueeze(-1).view(torch.uint8)
    return codes, scales.view(len(keys), SCALE_BYTES)


def _name(value: object) -> str:
    return repr(value) if isinstance(value, QTensor) else describe(value)


def unpaged(
    operation: str,
    q: Tensor | QTensor,
    keys: QTensor,
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    precision: str,
) -> Arguments:
    return (
        *_queries(operation, q, ("M",), weights, precision),
        *_keys(operation, keys, q.device),
        as_index(operation, "starts", starts, q.shape[0], q.device),
        as_index(operation, "ends", ends, q.shape[0], q.device),
    )


def result(
    operation: str,
    name: str,
    given: Tensor | None,
    shape: tuple[int, int],
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    if given is None:
        return torch.empty(shape, dtype=dtype, device=device)
    check_fits(operation, name, given, shape, device, (dtype,))
    return as_output_matrix(operation, name, given)
