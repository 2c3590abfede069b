"""Matrix products with a weight for each group of rows. They take x and w as `linear` does."""

import torch
from torch import Tensor

from blockscale._checks import check_choice
from blockscale._native import operator
from blockscale._ops.products import (
    Weight,
    as_index,
    check_operands,
    make_output,
    native_operands,
    row_hint,
)
from blockscale._tensors.matrices import check_writable
from blockscale._tensors.qtensor import QTensor

_PRODUCT_NUMBERS = {
    "batched_linear": 0,
    "masked_linear": 1,
    "grouped_linear": 2,
    "indexed_linear": 3,
    "padded_linear": 4,
}
_ZEROS = (None, "tails", "all")

_grouped_linear = operator("grouped_linear")


def batched_linear(
    x: Tensor | QTensor,
    w: Weight,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """[T, G, K] x [G, N, K] -> [T, G, N]. Transposed views of x and `out` are not copied."""
    batch = check_operands("batched_linear", x, w, "GNK")[0]
    if len(x.shape) != 3 or x.shape[1] != batch:
        raise _bad_input("batched_linear", f"[T, {batch}, K]", x)
    return _multiply("batched_linear", x, w, None, out, out_dtype)


def masked_linear(
    x: Tensor | QTensor,
    w: Weight,
    counts: Tensor,
    *,
    expected_rows: int | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """[E, C, K] x [E, N, K] -> [E, C, N], for the first counts[e] rows of each expert.

    The other rows are not written. `expected_rows`, a typical count, only guides the tile size.
    """
    experts = check_operands("masked_linear", x, w, "ENK")[0]
    if len(x.shape) != 3 or x.shape[0] != experts:
        raise _bad_input("masked_linear", f"[{experts}, C, K]", x)
    hint = row_hint("masked_linear", expected_rows)
    counts = as_index("masked_linear", "counts", counts, experts, w.device)
    return _multiply("masked_linear", x, w, counts, out, out_dtype, hint)


def grouped_linear(
    x: Tensor | QTensor,
    w: Weight,
    offsets: Tensor,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """[M, K] x [E, N, K] -> [M, N]. Rows offsets[e]:offsets[e + 1] use w[e]; others are zero."""
    experts = check_operands("grouped_linear", x, w, "ENK")[0]
    if len(x.shape) != 2:
        raise _bad_input("grouped_linear", "[M, K]", x)
    offsets = as_index("grouped_linear", "offsets", offsets, experts + 1, w.device)
    return _multiply("grouped_linear", x, w, offsets, out, out_dtype)


def indexed_linear(
    x: Tensor | QTensor,
    w: Weight,
    row_experts: Tensor,
    *,
    zeros: str | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """[M, K] x [E, N, K] -> [M, N]. Row m uses w[row_experts[m]].

    Each expert's rows start at a multiple of 128. -1 marks padding, whose results are unspecified.
    `zeros="all"` sets them to zero, and "tails" those in a run of 128 rows that has an expert.
    """
    check_operands("indexed_linear", x, w, "ENK")
    if len(x.shape) != 2:
        raise _bad_input("indexed_linear", "[M, K]", x)
    row_experts = as_index("indexed_linear", "row_experts", row_experts, x.shape[0], w.device)
    return _multiply("indexed_linear", x, w, row_experts, out, out_dtype, zeros=zeros)


def padded_linear(
    x: Tensor | QTensor,
    w: Weight,
    ends: Tensor,
    *,
    zeros: str | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`indexed_linear`, given only where each expert's rows end.

    They start at the first multiple of 128 that no earlier expert has. All others are padding.
    """
    experts = check_operands("padded_linear", x, w, "ENK")[0]
    if len(x.shape) != 2:
        raise _bad_input("padded_linear", "[M, K]", x)
    ends = as_index("padded_linear", "ends", ends, experts, w.device)
    return _multiply("padded_linear", x, w, ends, out, out_dtype, zeros=zeros)


def _bad_input(operation: str, shape: str, x: Tensor | QTensor) -> ValueError:
    return ValueError(f"{operation}: x must have shape {shape}, got shape {list(x.shape)}")


def _multiply(
    operation: str,
    x: Tensor | QTensor,
    w: Weight,
    index: Tensor | None,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    expected_rows: int = 0,
    zeros: str | None = None,
) -> Tensor:
    check_choice(operation, "zeros", zeros, _ZEROS)
    out = make_output(operation, x, w.shape[1], out, out_dtype)
    check_writable(operation, "out", out)
    operands = native_operands(operation, x, w, is_stacked=out.dim() == 3)
    _grouped_linear(
        out, *operands, _PRODUCT_NUMBERS[operation], index, expected_rows, _ZEROS.index(zeros)
    )
    return out
