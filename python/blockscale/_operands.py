"""Turns users' tensors into the matrices that the native operators take."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from blockscale._checks import bad
from blockscale._native import FORMAT_NUMBERS, FP8_NUMBERS
from blockscale._qtensor import QTensor, expand_prefix, plain

# Codes or floats, block scales, global scales, and the format's number.
Operand = tuple[Tensor, Tensor | None, Tensor | None, int]


def _flat(tensor: Tensor) -> Tensor:
    if tensor.dim() == 2:
        return tensor
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def with_contiguous_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def as_matrix(tensor: Tensor) -> Tensor:
    """[..., K] as [rows, K] with contiguous rows; a copy only if no view will do."""
    return with_contiguous_rows(_flat(tensor))


def check_writable(operation: str, name: str, tensor: Tensor) -> None:
    if tensor.requires_grad and torch.is_grad_enabled():
        raise bad(operation, name, "not require a gradient", tensor)


def as_output_matrix(operation: str, name: str, tensor: Tensor) -> Tensor:
    """as_matrix for a tensor to be written, which must be a view."""
    check_writable(operation, name, tensor)
    if not tensor.is_contiguous():
        steps = [
            (size, tensor.stride(dim)) for dim, size in enumerate(tensor.shape[:-1]) if size != 1
        ]
        is_even = all(steps[i - 1][1] == steps[i][0] * steps[i][1] for i in range(1, len(steps)))
        if not is_even or (tensor.stride(-1) != 1 and tensor.shape[-1] != 1):
            raise ValueError(
                f"{operation}: {name} must have contiguous, evenly spaced rows, "
                f"got strides {list(tensor.stride())} for shape {list(tensor.shape)}"
            )
    return _flat(tensor)


def as_row_scales(scale: Tensor | None, leading: Sequence[int]) -> Tensor | None:
    """A global scale as a vector: one value, or one for each row."""
    if scale is None:
        return None
    return scale.view(1) if scale.dim() == 0 else expand_prefix(scale, leading).reshape(-1)


def e8m0_bytes(scales: Tensor) -> Tensor:
    """Float32 powers of two as E8M0 bytes. Zero becomes the smallest, and anything else NaN."""
    bits = scales.view(torch.int32)
    is_exact = ((bits & ~0x7F800000) == 0) | (bits == 1 << 22)
    return torch.where(is_exact, bits >> 23, 255).to(torch.uint8)


def _native_scales(q: QTensor) -> Tensor:
    is_converted = q.format != "fp8" and q.scales.dtype == torch.float32
    return e8m0_bytes(q.scales) if is_converted else plain(q.scales)


def _format_number(q: QTensor) -> int:
    return FP8_NUMBERS[q.block] if q.format == "fp8" else FORMAT_NUMBERS[q.format]


def blocking(shape: Sequence[int], block: tuple[int, int]) -> tuple[int, int, int]:
    """The block, and the number of matrices that each have their own rows of blocks."""
    return (*block, 1 if block[0] == 1 else max(math.prod(shape[:-2]), 1))


def as_operand(q: QTensor) -> Operand:
    """All leading dimensions become rows."""
    global_scale = as_row_scales(q.global_scale, q.data.shape[:-1])
    return as_matrix(plain(q.data)), _flat(_native_scales(q)), global_scale, _format_number(q)


def as_stack(q: QTensor) -> Operand:
    """Both leading dimensions of a three-dimensional tensor stay, with their strides."""
    scale = q.global_scale
    global_scale = None if scale is None else expand_prefix(scale, q.data.shape[:-1])
    return with_contiguous_rows(plain(q.data)), _native_scales(q), global_scale, _format_number(q)
