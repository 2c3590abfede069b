"""What the matrix products share: checking and converting their operands."""

import torch
from torch import Tensor

from blockscale._checks import (
    FLOAT_TYPES,
    INDEX_TYPES,
    MOST_ROWS,
    bad,
    check_choice,
    check_device,
    check_fits,
    check_floats,
    is_integer,
)
from blockscale._ops.quantize import quantize_nvfp4
from blockscale._tensors.formats import FORMATS
from blockscale._tensors.matrices import Operand, as_matrix, byte_view, with_contiguous_rows
from blockscale._tensors.pack import PackedWeight, packed_operand
from blockscale._tensors.qtensor import QTensor, as_operand, as_stack

Weight = PackedWeight | QTensor | Tensor


def check_operands(operation: str, x: Tensor | QTensor, w: Weight, axes: str) -> torch.Size:
    """Returns the shape of `w`, whose dimensions are called `axes`."""
    if not isinstance(w, PackedWeight | QTensor):
        if not isinstance(w, Tensor) or w.dtype != torch.bfloat16:
            raise bad(operation, "w", "be a PackedWeight, a QTensor or a bfloat16 tensor", w)
        check_floats(operation, "w", w)
    if isinstance(w, PackedWeight) and w.spec.gate_up == "halves":
        raise ValueError(
            f"{operation}: w must keep its row order, got one packed with gate_up='halves'"
        )
    shape = w.shape
    if len(shape) != len(axes):
        raise ValueError(
            f"{operation}: w must have shape [{', '.join(axes)}], got shape {list(shape)}"
        )
    if shape[-1] % 16 != 0:
        raise ValueError(f"{operation}: w must have K a multiple of 16, got shape {list(shape)}")
    if not isinstance(x, QTensor):
        check_floats(operation, "x", x)
    check_device(operation, "x", x.data if isinstance(x, QTensor) else x, w.device)
    if x.shape[-1] != shape[-1]:
        raise ValueError(
            f"{operation}: x must have K = {shape[-1]} like w, got shape {list(x.shape)}"
        )
    return shape


def make_output(
    operation: str, x: Tensor | QTensor, rows: int, out: Tensor | None, dtype: torch.dtype | None
) -> Tensor:
    shape = (*x.shape[:-1], rows)
    if dtype is not None:
        check_choice(operation, "out_dtype", dtype, FLOAT_TYPES)
    if out is None:
        if isinstance(x, Tensor):
            return x.new_empty(*shape, dtype=dtype)
        return x.data.new_empty(*shape, dtype=torch.bfloat16 if dtype is None else dtype)
    check_fits(operation, "out", out, shape, x.device, FLOAT_TYPES if dtype is None else (dtype,))
    return out


def as_index(operation: str, name: str, index: Tensor, size: int, device: torch.device) -> Tensor:
    check_fits(operation, name, index, (size,), device, INDEX_TYPES)
    if index.dtype == torch.int64:
        index = index.clamp(-1, MOST_ROWS).int()
    return index.contiguous()


def row_hint(operation: str, expected_rows: int | None) -> int:
    """0 stands for none."""
    if expected_rows is None:
        return 0
    if not is_integer(expected_rows) or expected_rows < 0:
        raise bad(operation, "expected_rows", "be an integer from 0 up", expected_rows)
    return min(max(expected_rows, 1), MOST_ROWS)


def with_a_scale_for_each_row(x: QTensor) -> QTensor:
    scales = byte_view(x.scales).repeat_interleave(x.block[0], -2)[..., : x.shape[-2], :]
    return QTensor("fp8", x.data, scales, x.global_scale, (1, x.block[1]))


def input_operand(x: Tensor | QTensor, is_stacked: bool, by_rows: bool = False) -> Operand:
    if isinstance(x, Tensor):
        return (with_contiguous_rows(x) if is_stacked else as_matrix(x), None, None, 0)
    if x.block[0] > 1 and (x.data.dim() > 2 or by_rows):
        x = with_a_scale_for_each_row(x)
    return as_stack(x) if is_stacked else as_operand(x)


def weight_operand(operation: str, w: Weight) -> tuple[Operand, str]:
    """With its input format."""
    if isinstance(w, PackedWeight):
        return packed_operand(operation, w), w.input_format
    if isinstance(w, Tensor):
        return (with_contiguous_rows(w), None, None, 0), "bf16"
    return as_stack(w) if w.data.dim() == 3 else as_operand(w), FORMATS[w.format].input_format


def native_operands(
    operation: str, x: Tensor | QTensor, w: Weight, *, is_stacked: bool = False
) -> tuple[Tensor | int | bool | None, ...]:
    """x, w, and whether a float x becomes FP8. A stacked x keeps its three dimensions."""
    weight, input_format = weight_operand(operation, w)
    if input_format == "nvfp4" and isinstance(x, Tensor):
        x = quantize_nvfp4(x, global_scale="row")
    return (*input_operand(x, is_stacked), *weight, input_format == "fp8")
