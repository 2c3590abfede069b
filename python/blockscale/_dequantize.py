"""Quantized tensors back to floats."""

import torch
from torch import Tensor

from blockscale._checks import FLOAT_TYPES, check_choice
from blockscale._native import ops
from blockscale._operands import as_operand, as_output_matrix, blocking
from blockscale._qtensor import QTensor


def dequantize(q: QTensor, dtype: torch.dtype) -> Tensor:
    check_choice("dequantize", "dtype", dtype, (*FLOAT_TYPES, torch.float64))
    out = torch.empty(q.shape, dtype=dtype, device=q.device)
    matrix = as_output_matrix("dequantize", "out", out)
    if q.format == "fp8":
        ops.dequantize_fp8.default(matrix, *as_operand(q)[:3], *blocking(q.shape, q.block))
    else:
        ops.dequantize_fp4.default(matrix, *as_operand(q))
    return out
