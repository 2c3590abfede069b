"""The product that mixes DeepSeek-V4's residual streams."""

from torch import Tensor

from blockscale import prenorm_linear
from blockscale.checks import bad
from blockscale.compat.deep_gemm._runtime import unless_only_compiling


@unless_only_compiling
def tf32_hc_prenorm_gemm(
    a: Tensor, b: Tensor, d: Tensor, sqr_sum: Tensor, num_splits: int | None = None
) -> None:
    """d [M, N] = a @ b.T, and sqr_sum [M] = the sums of a's squares.

    With `num_splits`, both lead with that many partial sums.
    """
    for name, result in (("d", d), ("sqr_sum", sqr_sum)):
        if result is None:
            raise bad("tf32_hc_prenorm_gemm", name, "be a tensor", result)
    prenorm_linear(a, b, splits=num_splits, out=d, squares_out=sqr_sum)
