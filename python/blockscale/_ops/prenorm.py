"""The product that mixes DeepSeek-V4's residual streams, with what their norm needs."""

import torch
from torch import Tensor

from blockscale._checks import bad, check_count, check_device, check_fits, check_tensor
from blockscale._native import operator
from blockscale._tensors.matrices import check_writable

_MOST_SPLITS = 4096

_prenorm_linear = operator("prenorm_linear")


def prenorm_linear(
    x: Tensor,
    w: Tensor,
    *,
    splits: int | None = None,
    out: Tensor | None = None,
    squares_out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """For bfloat16 x [M, K] and float32 w [N, K], x @ w.T and the sums [M] of x's squares.

    Both are float32. With `splits`, they lead with that many partial sums.
    """
    operation = "prenorm_linear"
    for name, matrix, dtype in (("x", x, torch.bfloat16), ("w", w, torch.float32)):
        check_tensor(operation, name, matrix, (dtype,))
        if matrix.dim() != 2 or matrix.shape[1] != x.shape[1]:
            raise bad(operation, name, "be a matrix with x's number of columns", matrix)
        check_device(operation, name, matrix, x.device)
    if splits is not None:
        check_count(operation, "splits", splits, 1, _MOST_SPLITS)
    leading = (x.shape[0],) if splits is None else (splits, x.shape[0])
    out = _result("out", out, (*leading, w.shape[0]), x)
    squares_out = _result("squares_out", squares_out, leading, x)
    _prenorm_linear(out, squares_out, x, w, splits or 1)
    return out, squares_out


def _result(name: str, given: Tensor | None, shape: tuple[int, ...], x: Tensor) -> Tensor:
    if given is None:
        return x.new_empty(shape, dtype=torch.float32)
    check_fits("prenorm_linear", name, given, shape, x.device, (torch.float32,))
    check_writable("prenorm_linear", name, given)
    if not given.is_contiguous():
        raise bad("prenorm_linear", name, "be contiguous", given.stride())
    return given
