"""Turns users' tensors into the matrices that the native operators take."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from blockscale._checks import bad

# Codes or floats, block scales, global scales, and the format's number.
Operand = tuple[Tensor, Tensor | None, Tensor | None, int]


def as_type(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Views one-byte values as another such type. Float32 scales stay as they are."""
    return tensor if tensor.dtype in (dtype, torch.float32) else tensor.view(dtype)


def byte_view(tensor: Tensor) -> Tensor:
    """PyTorch lacks many kernels for the float8 types."""
    return as_type(tensor, torch.uint8)


def expand_prefix(scale: Tensor, shape: Sequence[int]) -> Tensor:
    """Broadcasts from the left, as global scales do."""
    return scale[(..., *[None] * (len(shape) - scale.dim()))].expand(shape)


def as_rows(tensor: Tensor) -> Tensor:
    if tensor.dim() == 2:
        return tensor
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def with_contiguous_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def as_matrix(tensor: Tensor) -> Tensor:
    """[..., K] as [rows, K] with contiguous rows; a copy only if no view will do."""
    return with_contiguous_rows(as_rows(tensor))


def as_aligned_matrix(matrix: Tensor) -> Tensor:
    """With rows that are contiguous and aligned to 16 bytes. Tracing sees no addresses."""
    size = matrix.element_size()
    is_aligned = torch.compiler.is_compiling() or matrix.data_ptr() % 16 == 0
    if is_aligned and matrix.stride(1) == 1 and matrix.stride(0) * size % 16 == 0:
        return matrix
    return matrix.clone(memory_format=torch.contiguous_format)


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
    return as_rows(tensor)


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


def blocking(shape: Sequence[int], block: tuple[int, int]) -> tuple[int, int, int]:
    """The block, and the number of matrices that each have their own rows of blocks."""
    return (*block, 1 if block[0] == 1 else max(math.prod(shape[:-2]), 1))
