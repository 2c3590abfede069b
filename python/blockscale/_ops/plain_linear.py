"""The commonest calls of `linear`, in half the host time of the general way.

The operator checks what this does not, before any launch. It is never traced.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from blockscale._checks import FLOAT_TYPES
from blockscale._native import ops
from blockscale._tensors.formats import NUMBERS
from blockscale._tensors.matrices import byte_view
from blockscale._tensors.pack import PackedWeight
from blockscale._tensors.qtensor import QTensor

_TENSOR_TYPES = (Tensor, torch.nn.Parameter)

# So its result records no gradient. It has no fake, and therefore refuses meta tensors.
_library = torch.library.Library("blockscale", "IMPL")
_library.impl("plain_linear", torch.library.fallthrough_kernel, "Autograd")
_operator: Callable[..., Tensor] = ops.plain_linear.default.op


def plain_linear(x: Any, w: Any, bias: Any) -> Tensor | None:
    """Contiguous floats or FP8, by a packed weight or an FP8 one.

    It gives None for any other arguments, bad ones too, which the general way then explains. Each
    call of a helper would cost a tenth of a microsecond or more.
    """
    try:
        if type(x) is Tensor:
            x_scales = None
            if x.dtype not in FLOAT_TYPES:
                return None
        elif type(x) is QTensor and x.block == (1, 128) and x.global_scale is None:
            x, x_scales = x.data, x.scales  # only FP8 has such blocks
            if x.ndim != 2 or x_scales.dtype is not torch.float32:
                return None
        else:
            return None
        if not x.is_contiguous():
            return None
        if bias is not None and not (type(bias) in _TENSOR_TYPES and bias.is_contiguous()):
            return None

        w_scales = global_scale = None
        if type(w) is PackedWeight:
            spec, tensors = w.spec, w.tensors
            data, device_type = tensors["bytes"], spec.device_type
            if (
                spec.gate_up == "halves"
                or spec.input_format == "nvfp4"
                or not (data.is_cuda if device_type == "cuda" else data.is_cpu)
                or x.shape[-1] != spec.columns  # which padded bytes do not tell
            ):
                return None
            if spec.format == "fp8":
                w_scales, global_scale = tensors["scales"], tensors["global_scale"]
            number = NUMBERS[spec.format][spec.block]
            layout = 16 * spec.rows + 2 * number + (spec.input_format == "fp8")
        elif type(w) is QTensor and w.format == "fp8" and w.global_scale is None:
            data, w_scales = w.data, w.scales
            if w_scales.dtype is not torch.float32:
                w_scales = byte_view(w_scales)
            rows, _ = data.shape
            layout = 16 * rows + 2 * NUMBERS["fp8"][w.block] + 1
        else:
            return None

        # An argument that is left out costs nothing, unlike one that is None.
        if bias is not None:
            return _operator(x, data, layout, w_scales, global_scale, x_scales, bias)
        if x_scales is not None:
            return _operator(x, data, layout, w_scales, global_scale, x_scales)
        if global_scale is not None:
            return _operator(x, data, layout, w_scales, global_scale)
        if w_scales is not None:
            return _operator(x, data, layout, w_scales)
        return _operator(x, data, layout)
    except (ValueError, IndexError, MemoryError, RuntimeError):
        return None
