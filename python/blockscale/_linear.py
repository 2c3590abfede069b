"""Matrix products."""

import torch
from torch import Tensor

from blockscale._checks import (
    FLOAT_TYPES,
    bad,
    check_choice,
    check_device,
    check_fits,
    check_floats,
    is_number,
)
from blockscale._native import FORMAT_NUMBERS, ops
from blockscale._operands import Operand, as_matrix, as_operand, as_output_matrix
from blockscale._pack import PackedWeight, packed_bytes
from blockscale._qtensor import QTensor
from blockscale._quantize import quantize_nvfp4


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
    rows, columns = _weight_shape(w)
    device = w.device
    _check_input(x, columns, device)
    if bias is not None:
        check_fits("linear", "bias", bias, (rows,), device)
        bias = bias.contiguous()
    _check_alpha(alpha, device)
    out = _make_output(x, rows, out, out_dtype)
    out_matrix = as_output_matrix("linear", "out", out)

    weight: Operand
    if isinstance(w, PackedWeight):
        weight = (packed_bytes("linear", "w", w), None, None, FORMAT_NUMBERS[w.spec.format])
        if w.spec.input_format == "nvfp4" and isinstance(x, Tensor):
            x = quantize_nvfp4(x, global_scale="row")
    else:
        weight = as_operand(w)
    tokens = (as_matrix(x), None, None, 0) if isinstance(x, Tensor) else as_operand(x)
    factors = (1.0, alpha.view(1).float()) if isinstance(alpha, Tensor) else (alpha, None)
    ops.linear.default(out_matrix, *tokens, *weight, bias, *factors)
    return out


def _weight_shape(w: PackedWeight | QTensor) -> torch.Size:
    if isinstance(w, QTensor):
        check_choice("linear", "w.format", w.format, FORMAT_NUMBERS)
    elif not isinstance(w, PackedWeight):
        raise bad("linear", "w", "be a PackedWeight or a QTensor", w)
    elif w.spec.gate_up == "halves":
        raise ValueError("linear: w must keep its row order, got one packed with gate_up='halves'")
    shape = w.shape
    if len(shape) != 2:
        raise ValueError(f"linear: w must have shape [N, K], got shape {list(shape)}")
    return shape


def _check_input(x: Tensor | QTensor, columns: int, device: torch.device) -> None:
    if isinstance(x, QTensor):
        check_choice("linear", "x.format", x.format, FORMAT_NUMBERS)
        check_device("linear", "x", x.data, device)
    else:
        check_floats("linear", "x", x)
        check_device("linear", "x", x, device)
    if x.shape[-1] != columns:
        raise ValueError(f"linear: x must have K = {columns} like w, got shape {list(x.shape)}")


def _check_alpha(alpha: float | Tensor, device: torch.device) -> None:
    if isinstance(alpha, Tensor) and alpha.numel() == 1 and alpha.is_floating_point():
        check_device("linear", "alpha", alpha, device)
    elif not is_number(alpha):
        raise bad("linear", "alpha", "be a float or a float tensor of one element", alpha)


def _make_output(
    x: Tensor | QTensor, rows: int, out: Tensor | None, dtype: torch.dtype | None
) -> Tensor:
    shape = (*x.shape[:-1], rows)
    if dtype is not None:
        check_choice("linear", "out_dtype", dtype, FLOAT_TYPES)
    if out is None:
        default = x.dtype if isinstance(x, Tensor) else torch.bfloat16
        return torch.empty(shape, dtype=default if dtype is None else dtype, device=x.device)
    check_fits("linear", "out", out, shape, x.device, FLOAT_TYPES if dtype is None else (dtype,))
    return out
