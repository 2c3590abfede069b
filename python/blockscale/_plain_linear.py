"""The commonest calls of `linear`, in half the host time of the general way.

The operator checks what this does not, before any launch. It is never traced.
"""

from typing import Any

import torch
from torch import Tensor

from blockscale._checks import FLOAT_TYPES
from blockscale._native import FP8_NUMBERS, ops
from blockscale._pack import PackedWeight, packed_operand
from blockscale._qtensor import QTensor, plain

_TENSOR_TYPES = (Tensor, torch.nn.Parameter)

# So its result records no gradient. It has no fake, and therefore refuses meta tensors.
_library = torch.library.Library("blockscale", "IMPL")
_library.impl("plain_linear", torch.library.fallthrough_kernel, "Autograd")
_operator = ops.plain_linear.default.op


def _is_dense(tensor: Any) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested and tensor.is_contiguous()


def _is_bare_fp8(q: Any) -> bool:
    return type(q) is QTensor and q.format == "fp8" and q.global_scale is None


def plain_linear(x: Any, w: Any, bias: Any) -> Tensor | None:
    """Contiguous floats or FP8, by a packed weight or an FP8 one.

    It gives None for any other arguments, bad ones too, which the general way then explains.
    """
    x_scales = w_scales = global_scale = None
    if type(x) is Tensor:
        if x.dtype not in FLOAT_TYPES or not _is_dense(x):
            return None
    elif _is_bare_fp8(x) and x.block == (1, 128):
        x, x_scales = x.data, x.scales
        if x.ndim != 2 or x_scales.dtype is not torch.float32 or not x.is_contiguous():
            return None
    else:
        return None
    if bias is not None and not (type(bias) in _TENSOR_TYPES and _is_dense(bias)):
        return None

    if type(w) is PackedWeight:
        spec = w.spec
        if spec.gate_up == "halves" or spec.input_format == "nvfp4":
            return None
        try:
            data, w_scales, global_scale, number = packed_operand("linear", w)
            if x.shape[-1] != spec.columns:  # which padded bytes do not tell
                return None
        except (ValueError, IndexError):
            return None
        layout = 16 * spec.rows + 2 * number + (spec.input_format == "fp8")
    elif _is_bare_fp8(w) and len(shape := w.data.shape) == 2:
        data, w_scales = w.data, plain(w.scales)
        layout = 16 * shape[0] + 2 * FP8_NUMBERS[w.block] + 1
    else:
        return None

    # An argument that is left out costs nothing, unlike one that is None.
    optional = [w_scales, global_scale, x_scales, bias]
    while optional and optional[-1] is None:
        optional.pop()
    try:
        result: Tensor = _operator(x, data, layout, *optional)
    except (ValueError, RuntimeError):  # of which the second may be a lack of memory
        return None
    return result
