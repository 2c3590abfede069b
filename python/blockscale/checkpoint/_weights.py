"""Reads a weight, and refuses scales that no quantizer writes."""

import math

import torch
from torch import Tensor

import blockscale as bs
from blockscale.checkpoint._formats import Stored, block_scale_shape
from blockscale.checkpoint._stacking import under_row_scales
from blockscale.checkpoint._tensors import Tensors

_LARGEST_MXFP4_SCALE = 2.0**125  # six times the next one overflows float32


def read_weight(tensors: Tensors, stored: Stored, index: int | None = None) -> "bs.QTensor":
    """A quantized weight, or that entry of a stack of them."""
    assert stored.format is not None
    data = tensors.read(stored.data, index)
    if data.dim() > len(stored.shape) - (index is not None):
        data = data.view(torch.uint8).flatten(-2)
    scales = read_scales(tensors, stored, index)
    if stored.block is not None:
        global_scale = read_global_scale(tensors, stored)
        return bs.QTensor(stored.format, data, scales, global_scale, stored.block)
    rows = () if scales.numel() == 1 else data.shape[:-1]
    return under_row_scales(data, scales.float().view(rows))


def read_scales(tensors: Tensors, stored: Stored, index: int | None = None) -> Tensor:
    assert stored.format is not None
    is_shared = stored.block is None and math.prod(tensors.header(stored.scales).shape) == 1
    scales = tensors.read(stored.scales, None if is_shared else index)
    scales = scales.view(block_scale_shape(tuple(scales.shape), stored.shape))
    if scales.dtype == torch.uint8:
        scales = scales.view(bs.FORMATS[stored.format].scale_dtypes[0])
    values = scales.float()
    _refuse(tensors, stored.scales, values, ~values.isfinite(), "finite", index)
    if stored.format == "mxfp4":
        is_huge = values > _LARGEST_MXFP4_SCALE
        _refuse(tensors, stored.scales, values, is_huge, "at most 2^125", index)
        if scales.dtype == torch.float32:
            is_other = (values.frexp().mantissa != 0.5) & (values != 0)
            _refuse(tensors, stored.scales, values, is_other, "powers of two", index)
    return scales if scales.element_size() == 1 else values


def read_global_scale(tensors: Tensors, stored: Stored) -> Tensor | None:
    """As a multiplier. compressed-tensors stores a divisor."""
    if not stored.global_scale:
        return None
    value = tensors.read(stored.global_scale).double().view(())
    scale = (1 / value if stored.global_scale.endswith("global_scale") else value).float()
    if not 0 < scale < torch.inf:
        raise tensors.error(stored.global_scale, f"must be positive and finite, got {value:g}")
    return scale


def _refuse(
    tensors: Tensors, name: str, values: Tensor, is_bad: Tensor, rule: str, index: int | None
) -> None:
    if is_bad.any():
        place = ([] if index is None else [index]) + is_bad.nonzero()[0].tolist()
        raise tensors.error(
            name,
            f"scales must be {rule}, but {int(is_bad.sum())} of them are not; "
            f"the first is {values[is_bad][0]:g} at {place}",
        )


def read_floats(
    tensors: Tensors, stored: Stored, device: torch.device, index: int | None = None
) -> Tensor:
    """A weight's values, whether it is quantized or not."""
    if stored.format is None:
        return tensors.read(stored.data).to(device)
    return read_weight(tensors, stored, index).to(device).dequantize()
