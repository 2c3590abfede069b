"""The dense matrix product."""

import torch
from torch import Tensor

from blockscale._checks import bad, check_device, check_fits, is_number
from blockscale._native import operator
from blockscale._ops.plain_linear import plain_linear
from blockscale._ops.products import check_operands, make_output, native_operands
from blockscale._tensors.matrices import as_output_matrix
from blockscale._tensors.pack import PackedWeight
from blockscale._tensors.qtensor import QTensor

_is_compiling = torch.compiler.is_compiling

_linear = operator("linear")


def linear(
    x: Tensor | QTensor,
    w: PackedWeight | QTensor,
    *,
    bias: Tensor | None = None,
    alpha: float | Tensor = 1.0,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """alpha * x @ w.T + bias, for x [..., K] and w [N, K], summed in float32 and rounded once.

    A float x is multiplied as the weight's `input_format` says, a quantized x as it is. The result
    has a float x's type by default, else bfloat16. `out` may be x. No gradient is recorded.
    """
    is_bare = out is None and out_dtype is None and not _is_compiling()
    if is_bare and type(alpha) is float and alpha == 1:
        result = plain_linear(x, w, bias)
        if result is not None:
            return result
    rows, _ = check_operands("linear", x, w, "NK")
    device = w.device
    if bias is not None:
        check_fits("linear", "bias", bias, (rows,), device)
        bias = bias.contiguous()
    _check_alpha(alpha, device)
    out = make_output("linear", x, rows, out, out_dtype)
    out_matrix = as_output_matrix("linear", "out", out)
    factors = (1.0, alpha.view(1).float()) if isinstance(alpha, Tensor) else (alpha, None)
    _linear(out_matrix, *native_operands("linear", x, w), bias, *factors)
    return out


def _check_alpha(alpha: float | Tensor, device: torch.device) -> None:
    if isinstance(alpha, Tensor) and alpha.numel() == 1 and alpha.is_floating_point():
        check_device("linear", "alpha", alpha, device)
    elif not is_number(alpha):
        raise bad("linear", "alpha", "be a float or a float tensor of one element", alpha)
