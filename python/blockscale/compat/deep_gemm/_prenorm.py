"""The product that mixes DeepSeek-V4's residual streams."""

import torch
from torch import Tensor

from blockscale._checks import bad, check_count, check_device, check_fits, check_tensor
from blockscale._native import ops
from blockscale._operands import check_writable
from blockscale.compat.deep_gemm._runtime import unless_only_compiling


@unless_only_compiling
def tf32_hc_prenorm_gemm(
    a: Tensor, b: Tensor, d: Tensor, sqr_sum: Tensor, num_splits: int | None = None
) -> None:
    """d [M, N] = a @ b.T, and sqr_sum [M] = the sums of a's squares.

    With `num_splits`, both lead with that many partial sums.
    """
    operation = "tf32_hc_prenorm_gemm"
    for name, matrix, dtype in (("a", a, torch.bfloat16), ("b", b, torch.float32)):
        check_tensor(operation, name, matrix, (dtype,))
        if matrix.dim() != 2 or matrix.shape[1] != a.shape[1]:
            raise bad(operation, name, "be a matrix with a's number of columns", matrix)
        check_device(operation, name, matrix, a.device)
    if num_splits is not None:
        check_count(operation, "num_splits", num_splits, 1, 4096)
    leading = (len(a),) if num_splits is None else (num_splits, len(a))
    for name, result, shape in (("d", d, (*leading, len(b))), ("sqr_sum", sqr_sum, leading)):
        check_fits(operation, name, result, shape, a.device, (torch.float32,))
        check_writable(operation, name, result)
        if not result.is_contiguous():
            raise bad(operation, name, "be contiguous", result.stride())
    ops.prenorm_linear.default(d, sqr_sum, a, b, num_splits or 1)
