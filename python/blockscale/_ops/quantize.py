"""Quantizers, plain and after RMSNorm. docs/formats.md states their rounding rules."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from blockscale._checks import (
    bad,
    check_choice,
    check_fits,
    check_floats,
    check_global_scale,
    check_not_negative,
    check_positive,
    check_search,
)
from blockscale._native import operator
from blockscale._tensors.formats import FORMATS, NUMBERS, checked_block, scale_shape
from blockscale._tensors.matrices import as_matrix, as_output_matrix, as_row_scales, blocking
from blockscale._tensors.qtensor import QTensor

_quantize_fp8 = operator("quantize_fp8")
_quantize_mxfp4 = operator("quantize_mxfp4")
_quantize_nvfp4 = operator("quantize_nvfp4")
_search_scales = operator("search_scales")
_rmsnorm_quantize_fp8 = operator("rmsnorm_quantize_fp8")
_rmsnorm_quantize_nvfp4 = operator("rmsnorm_quantize_nvfp4")


def _allocate(operation: str, format: str, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Checks `x`, and returns it as a matrix, with room for its codes and scales."""
    check_floats(operation, "x", x)
    block = FORMATS[format].blocks[0][1]
    if x.shape[-1] % block != 0:
        raise bad(operation, "x", f"have K a multiple of {block}", x)
    matrix = as_matrix(x)
    rows, columns = matrix.shape
    codes = x.new_empty((rows, columns // 2), dtype=torch.uint8)
    return matrix, codes, x.new_empty((rows, columns // block), dtype=torch.uint8)


def _shaped_like(x: Tensor, matrix: Tensor) -> Tensor:
    return matrix if x.dim() == 2 else matrix.view(*x.shape[:-1], matrix.shape[1])


def _allocate_fp8(
    operation: str, x: Tensor, block: tuple[int, int]
) -> tuple[Tensor, Tensor, Tensor]:
    check_floats(operation, "x", x)
    if block[0] > 1 and x.dim() < 2:
        raise bad(operation, "x", f"have shape [..., R, K] for blocks of {block}", x)
    matrix = as_matrix(x)
    shape = scale_shape(x.shape, block)
    scales = x.new_empty((math.prod(shape[:-1]), shape[-1]), dtype=torch.float32)
    return matrix, x.new_empty(matrix.shape, dtype=torch.uint8), scales


def _fp8_result(x: Tensor, codes: Tensor, scales: Tensor, block: tuple[int, int]) -> QTensor:
    data = _shaped_like(x, codes).view(torch.float8_e4m3fn)
    return QTensor("fp8", data, scales.view(scale_shape(x.shape, block)), None, block)


def _check_fp8_rule(operation: str, pow2_scales: bool, amax_floor: float) -> None:
    check_choice(operation, "pow2_scales", pow2_scales, (False, True))
    check_not_negative(operation, "amax_floor", amax_floor)


def quantize_fp8(
    x: Tensor,
    *,
    block: Sequence[int] = (1, 128),
    pow2_scales: bool = False,
    amax_floor: float = 1e-10,
) -> QTensor:
    """Quantizes [..., R, K] to E4M3, with a float32 scale of max(amax, amax_floor) / 448 a block.

    `block` is (1, 128), (128, 128), (1, 32) or (32, 32); blocks at the edges may be partial.
    `pow2_scales` rounds each scale up to a power of two.
    """
    pair = checked_block("quantize_fp8", "fp8", block)
    _check_fp8_rule("quantize_fp8", pow2_scales, amax_floor)
    matrix, codes, scales = _allocate_fp8("quantize_fp8", x, pair)
    _quantize_fp8(codes, scales, matrix, *blocking(x.shape, pair), pow2_scales, amax_floor)
    return _fp8_result(x, codes, scales, pair)


def _search(
    format: str, parts: tuple[Tensor, Tensor, Tensor | None], x: Tensor, importance: Tensor | None
) -> None:
    number = NUMBERS[format][FORMATS[format].blocks[0]]
    _search_scales(*parts, x, number, None if importance is None else importance.contiguous())


def quantize_mxfp4(
    x: Tensor,
    *,
    scale_rounding: str = "ceil",
    search: bool = False,
    importance: Tensor | None = None,
) -> QTensor:
    """Quantizes [..., K] with a power-of-two scale for each 32 values.

    "ceil" takes the smallest scale that clips nothing; "floor" is the OCP rule. `search` takes the
    one with the least squared error instead. `importance` [K] weighs that error, and implies it.
    """
    check_choice("quantize_mxfp4", "scale_rounding", scale_rounding, ("ceil", "floor"))
    matrix, codes, scales = _allocate("quantize_mxfp4", "mxfp4", x)
    search = check_search("quantize_mxfp4", x, search, importance)
    _quantize_mxfp4(codes, scales, matrix, scale_rounding == "ceil")
    if search:
        _search("mxfp4", (codes, scales, None), matrix, importance)
    return QTensor("mxfp4", _shaped_like(x, codes), _shaped_like(x, scales))


def quantize_nvfp4(
    x: Tensor,
    *,
    global_scale: str | float | Tensor = "tensor",
    divisor: float = 6 * 448,
    search: bool = False,
    importance: Tensor | None = None,
) -> QTensor:
    """Quantizes [..., K] with an E4M3 scale for each 16 values, under a float32 global scale.

    That is max(amax, 1e-8) / divisor over the "tensor" or each "row", or else the one given.
    `search` gives each block the scale with the least squared error. `importance` [K] weighs that
    error, and implies it.
    """
    check_positive("quantize_nvfp4", "divisor", divisor)
    matrix, codes, scales = _allocate("quantize_nvfp4", "nvfp4", x)
    search = check_search("quantize_nvfp4", x, search, importance)
    leading = x.shape[:-1]
    if isinstance(global_scale, str):
        check_choice("quantize_nvfp4", "global_scale", global_scale, ("tensor", "row"))
        per_row = global_scale == "row"
        computed = x.new_empty(matrix.shape[0] if per_row else 1, dtype=torch.float32)
        _quantize_nvfp4(codes, scales, computed, matrix, None, per_row, divisor)
        scale = computed.view(leading if per_row else ())
    else:
        if isinstance(global_scale, Tensor):
            scale = check_global_scale("quantize_nvfp4", global_scale, leading, x.device)
        else:
            check_positive("quantize_nvfp4", "global_scale", global_scale)
            scale = x.new_full((), global_scale, dtype=torch.float32)
        given = as_row_scales(scale, leading)
        _quantize_nvfp4(codes, scales, None, matrix, given, False, divisor)
    if search:
        _search("nvfp4", (codes, scales, as_row_scales(scale, leading)), matrix, importance)
    return QTensor("nvfp4", _shaped_like(x, codes), _shaped_like(x, scales), scale)


def _norm_operands(
    operation: str, x: Tensor, weight: Tensor | None, eps: float, residual: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    check_not_negative(operation, "eps", eps)
    if weight is not None:
        check_fits(operation, "weight", weight, x.shape[-1:], x.device)
        weight = weight.contiguous()
    if residual is not None:
        check_fits(operation, "residual", residual, x.shape, x.device)
        residual = as_output_matrix(operation, "residual", residual)
    return weight, residual


def rmsnorm_quantize_nvfp4(
    x: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    divisor: float = 6 * 448,
    *,
    residual: Tensor | None = None,
) -> tuple[QTensor, Tensor]:
    """Quantizes x * inv_rms * weight straight from float32, with a global scale for each row.

    Returns that and inv_rms. With `residual`, the input is x + residual, which is stored there.
    """
    operation = "rmsnorm_quantize_nvfp4"
    check_positive(operation, "divisor", divisor)
    matrix, codes, scales = _allocate(operation, "nvfp4", x)
    weight, residual = _norm_operands(operation, x, weight, eps, residual)
    global_scale = x.new_empty(matrix.shape[0], dtype=torch.float32)
    inv_rms = x.new_empty(x.shape[:-1], dtype=torch.float32)
    _rmsnorm_quantize_nvfp4(
        codes, scales, global_scale, inv_rms, residual, matrix, weight, eps, divisor
    )
    data, scales = _shaped_like(x, codes), _shaped_like(x, scales)
    return QTensor("nvfp4", data, scales, global_scale.view(x.shape[:-1])), inv_rms


def rmsnorm_quantize_fp8(
    x: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    pow2_scales: bool = False,
    amax_floor: float = 1e-10,
    residual: Tensor | None = None,
) -> tuple[QTensor, Tensor]:
    """Quantizes x * inv_rms * weight straight from float32, in blocks of (1, 128).

    Returns that and inv_rms. With `residual`, the input is x + residual, which is stored there.
    """
    operation = "rmsnorm_quantize_fp8"
    _check_fp8_rule(operation, pow2_scales, amax_floor)
    matrix, codes, scales = _allocate_fp8(operation, x, (1, 128))
    weight, residual = _norm_operands(operation, x, weight, eps, residual)
    inv_rms = x.new_empty(x.shape[:-1], dtype=torch.float32)
    _rmsnorm_quantize_fp8(
        codes, scales, inv_rms, residual, matrix, weight, eps, pow2_scales, amax_floor
    )
    return _fp8_result(x, codes, scales, (1, 128)), inv_rms
