"""Quantizers. docs/formats.md states their rounding rules."""

import torch
from torch import Tensor

from blockscale._checks import bad, check_choice, check_floats, check_global_scale, check_positive
from blockscale._native import ops
from blockscale._operands import as_matrix, as_row_scales
from blockscale._qtensor import BLOCKS, QTensor


def _allocate(operation: str, format: str, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Checks `x`, and returns it as a matrix, with room for its codes and scales."""
    check_floats(operation, "x", x)
    block = BLOCKS[format][0][1]
    if x.shape[-1] % block != 0:
        raise bad(operation, "x", f"have K a multiple of {block}", x)
    matrix = as_matrix(x)
    rows, columns = matrix.shape
    codes = x.new_empty((rows, columns // 2), dtype=torch.uint8)
    return matrix, codes, x.new_empty((rows, columns // block), dtype=torch.uint8)


def _shaped_like(x: Tensor, matrix: Tensor) -> Tensor:
    return matrix if x.dim() == 2 else matrix.view(*x.shape[:-1], matrix.shape[1])


def quantize_mxfp4(x: Tensor, *, scale_rounding: str = "ceil") -> QTensor:
    """Quantizes [..., K] with a power-of-two scale for each 32 values.

    "ceil" takes the smallest scale that clips nothing; "floor" is the OCP rule.
    """
    check_choice("quantize_mxfp4", "scale_rounding", scale_rounding, ("ceil", "floor"))
    matrix, codes, scales = _allocate("quantize_mxfp4", "mxfp4", x)
    ops.quantize_mxfp4.default(codes, scales, matrix, scale_rounding == "ceil")
    return QTensor("mxfp4", _shaped_like(x, codes), _shaped_like(x, scales))


def quantize_nvfp4(
    x: Tensor, *, global_scale: str | float | Tensor = "tensor", divisor: float = 6 * 448
) -> QTensor:
    """Quantizes [..., K] with an E4M3 scale for each 16 values, under a float32 global scale.

    That is max(amax, 1e-8) / divisor over the "tensor" or each "row", or else the one given.
    """
    check_positive("quantize_nvfp4", "divisor", divisor)
    matrix, codes, scales = _allocate("quantize_nvfp4", "nvfp4", x)
    leading = x.shape[:-1]
    if isinstance(global_scale, str):
        check_choice("quantize_nvfp4", "global_scale", global_scale, ("tensor", "row"))
        per_row = global_scale == "row"
        computed = x.new_empty(matrix.shape[0] if per_row else 1, dtype=torch.float32)
        ops.quantize_nvfp4.default(codes, scales, computed, matrix, None, per_row, divisor)
        scale = computed.view(leading if per_row else ())
    else:
        if isinstance(global_scale, Tensor):
            scale = check_global_scale("quantize_nvfp4", global_scale, leading, x.device)
        else:
            check_positive("quantize_nvfp4", "global_scale", global_scale)
            scale = x.new_full((), global_scale, dtype=torch.float32)
        given = as_row_scales(scale, leading)
        ops.quantize_nvfp4.default(codes, scales, None, matrix, given, False, divisor)
    return QTensor("nvfp4", _shaped_like(x, codes), _shaped_like(x, scales), scale)
