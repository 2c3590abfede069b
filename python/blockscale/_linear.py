"""The dense matrix product."""

from typing import Any

import torch
from torch import Tensor

from blockscale._checks import FLOAT_TYPES, bad, check_device, check_fits, is_number
from blockscale._native import ops
from blockscale._operands import as_output_matrix
from blockscale._pack import PackedWeight, packed_operand
from blockscale._products import check_operands, make_output, native_operands
from blockscale._qtensor import QTensor

_TENSOR_TYPES = (Tensor, torch.nn.Parameter)
_is_compiling = torch.compiler.is_compiling
_packed_linear = ops.packed_linear.default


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
        result = _plain_product(x, w, bias)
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
    ops.linear.default(out_matrix, *native_operands("linear", x, w), bias, *factors)
    return out


def _plain_product(x: object, w: object, bias: object) -> Tensor | None:
    """Contiguous floats by a packed weight, in half the host time of the general way.

    It gives None for any other arguments, bad ones too, which the general way then explains.
    """
    if type(w) is not PackedWeight or type(x) is not Tensor:
        return None
    spec = w.spec
    if spec.gate_up == "halves" or spec.input_format == "nvfp4" or not _is_dense(x):
        return None
    shape = list(x.shape)
    if not shape or shape[-1] != spec.columns or x.dtype not in FLOAT_TYPES:
        return None
    if bias is not None and not (type(bias) in _TENSOR_TYPES and _is_dense(bias)):
        return None
    shape[-1] = spec.rows
    out = x.new_empty(*shape)
    try:  # The operator checks the rest, before any launch.
        blob, scales, global_scale, number = packed_operand("linear", w)
        rest = () if bias is None and scales is None else (bias, scales, global_scale)
        _packed_linear(out, x, blob, number, spec.input_format == "fp8", *rest)
    except ValueError:
        return None
    return out


def _is_dense(tensor: Any) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested and tensor.is_contiguous()


def _check_alpha(alpha: float | Tensor, device: torch.device) -> None:
    if isinstance(alpha, Tensor) and alpha.numel() == 1 and alpha.is_floating_point():
        check_device("linear", "alpha", alpha, device)
    elif not is_number(alpha):
        raise bad("linear", "alpha", "be a float or a float tensor of one element", alpha)
