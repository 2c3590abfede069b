"""The commonest calls of `linear`, in half the host time of the general way.

The operators check what this does not, before any launch. They are never traced.
"""

from typing import Any

import torch
from torch import Tensor

from blockscale._checks import FLOAT_TYPES
from blockscale._native import FP8_NUMBERS, ops
from blockscale._pack import PackedWeight, packed_operand
from blockscale._qtensor import QTensor, plain

_TENSOR_TYPES = (Tensor, torch.nn.Parameter)

# So their results record no gradient. They have no fakes, and therefore refuse meta tensors.
_library = torch.library.Library("blockscale", "IMPL")
for _name in ("plain_linear", "plain_scaled_linear"):
    _library.impl(_name, torch.library.fallthrough_kernel, "Autograd")
_unscaled = ops.plain_linear.default.op
_scaled = ops.plain_scaled_linear.default.op


def _is_dense(tensor: Any) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested and tensor.is_contiguous()


def _is_fp8_matrix(q: Any) -> bool:
    is_bare = type(q) is QTensor and q.format == "fp8" and q.global_scale is None
    return is_bare and q.data.dim() == 2 and q.data.is_contiguous()


def plain_linear(x: Any, w: Any, bias: Any) -> Tensor | None:
    """Contiguous floats or FP8, by a packed weight or an FP8 one.

    It gives None for any other arguments, bad ones too, which the general way then explains.
    """
    x_scales = w_scales = global_scale = None
    if type(x) is Tensor:
        if x.dtype not in FLOAT_TYPES or not _is_dense(x):
            return None
    elif _is_fp8_matrix(x) and x.block == (1, 128) and x.scales.dtype is torch.float32:
        x, x_scales = x.data, x.scales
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
        except ValueError:
            return None
        rows, columns, kind = spec.rows, spec.columns, 2 * number + (spec.input_format == "fp8")
    elif _is_fp8_matrix(w):
        data, w_scales, kind = w.data, plain(w.scales), 2 * FP8_NUMBERS[w.block] + 1
        rows, columns = data.shape
    else:
        return None

    result: Tensor
    try:
        if x_scales is None and w_scales is None:
            result = _unscaled(x, data, rows, columns, kind, bias)
        else:
            result = _scaled(x, data, rows, columns, kind, bias, x_scales, w_scales, global_scale)
    except (ValueError, RuntimeError):  # of which the second may be a lack of memory
        return None
    return result
