"""The dense matrix product, by one weight or several."""

from collections.abc import Sequence

import torch
from torch import Tensor

from blockscale._checks import (
    bad,
    check_choice,
    check_device,
    check_fits,
    check_not_negative,
    is_number,
)
from blockscale._native import operator
from blockscale._ops.plain_linear import plain_linear
from blockscale._ops.products import (
    Weight,
    check_operands,
    input_operand,
    make_output,
    native_operands,
    weight_operand,
)
from blockscale._tensors.matrices import as_output_matrix, as_rows
from blockscale._tensors.pack import PackedWeight
from blockscale._tensors.qtensor import QTensor

_is_compiling = torch.compiler.is_compiling

_MOST_WEIGHTS = 8

_linear = operator("linear")
_multi_linear = operator("multi_linear")


def linear(
    x: Tensor | QTensor,
    w: Weight,
    *,
    bias: Tensor | None = None,
    alpha: float | Tensor = 1.0,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    constant_weights: bool = False,
) -> Tensor:
    """alpha * x @ w.T + bias, for x [..., K] and w [N, K], summed in float32 and rounded once.

    A float x is multiplied as the weight's `input_format` says, a quantized x as it is. The result
    has a float x's type by default, else bfloat16. `out` may be x. No gradient is recorded.
    With `norm_weight`, a float x is first replaced by its RMSNorm in bfloat16.
    """
    has_extras = norm_weight is not None or constant_weights is not False
    is_bare = out is None and out_dtype is None and not has_extras and not _is_compiling()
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
    extras: tuple[object, ...] = ()
    if has_extras:
        check_choice("linear", "constant_weights", constant_weights, (False, True))
        extras = (*_norm("linear", x, [w], norm_weight, norm_eps), constant_weights)
    _linear(out_matrix, *native_operands("linear", x, w), bias, *factors, *extras)
    return out


def multi_linear(
    x: Tensor | QTensor,
    ws: Sequence[Weight],
    *,
    out_dtype: torch.dtype | Sequence[torch.dtype | None] | None = None,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    constant_weights: bool = False,
    fp8: QTensor | None = None,
) -> list[Tensor]:
    """`linear` of one x by each of up to 8 weights. `out_dtype` is for all, or has one for each.

    `fp8` is x as FP8, if the caller has that already. FP8 weights are then multiplied by it.
    """
    operation = "multi_linear"
    if not isinstance(ws, list | tuple) or not 1 <= len(ws) <= _MOST_WEIGHTS:
        got = len(ws) if isinstance(ws, list | tuple) else ws
        raise bad(operation, "ws", f"be a list of 1 to {_MOST_WEIGHTS} weights", got)
    dtypes = out_dtype if isinstance(out_dtype, Sequence) else [out_dtype] * len(ws)
    if len(dtypes) != len(ws):
        raise bad(operation, "out_dtype", "have a type for each weight", tuple(dtypes))
    check_choice(operation, "constant_weights", constant_weights, (False, True))
    outs: list[Tensor] = []
    tensors: list[Tensor | None] = []
    layouts = []
    for w, dtype in zip(ws, dtypes, strict=True):
        rows, _ = check_operands(operation, x, w, "NK")
        (data, scales, global_scale, number), input_format = weight_operand(operation, w)
        if input_format == "nvfp4":
            raise bad(operation, "each w", "have another input_format", input_format)
        outs.append(make_output(operation, x, rows, None, dtype))
        tensors += [data, scales, global_scale]
        layouts.append(2 * number + (input_format == "fp8"))
    _multi_linear(
        [as_rows(out) for out in outs],
        *input_operand(x, is_stacked=False),
        tensors,
        layouts,
        *_norm(operation, x, ws, norm_weight, norm_eps),
        constant_weights,
        *_fp8_operand(x, fp8, norm_weight),
    )
    return outs


def _fp8_operand(
    x: Tensor | QTensor, fp8: QTensor | None, norm_weight: Tensor | None
) -> tuple[object, ...]:
    if fp8 is None:
        return ()
    if not isinstance(fp8, QTensor) or fp8.format != "fp8" or fp8.shape != x.shape:
        raise bad("multi_linear", "fp8", f"be an FP8 QTensor of shape {list(x.shape)}", fp8)
    if norm_weight is not None:
        raise bad("multi_linear", "fp8", "be None if x is to be normalized", fp8)
    check_device("multi_linear", "fp8", fp8.data, x.device)
    return input_operand(fp8, is_stacked=False)


def _norm(
    operation: str, x: Tensor | QTensor, ws: Sequence[Weight], weight: Tensor | None, eps: float
) -> tuple[Tensor | None, float]:
    check_not_negative(operation, "norm_eps", eps)
    if weight is None:
        return None, eps
    if not isinstance(x, Tensor):
        raise bad(operation, "x", "be a float tensor to be normalized", x)
    if any(isinstance(w, PackedWeight) and w.input_format == "nvfp4" for w in ws):
        raise bad(operation, "w", "have another input_format to take a norm", "nvfp4")
    check_fits(operation, "norm_weight", weight, x.shape[-1:], x.device)
    return weight.contiguous(), eps


def _check_alpha(alpha: float | Tensor, device: torch.device) -> None:
    if isinstance(alpha, Tensor) and alpha.numel() == 1 and alpha.is_floating_point():
        check_device("linear", "alpha", alpha, device)
    elif not is_number(alpha):
        raise bad("linear", "alpha", "be a float or a float tensor of one element", alpha)
