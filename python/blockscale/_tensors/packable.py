"""Which weights `pack` accepts."""

import itertools
from collections.abc import Iterator

import torch

from blockscale._checks import bad
from blockscale._native import operator
from blockscale._tensors.matrices import e8m0_bytes
from blockscale._tensors.qtensor import QTensor, as_operand

_check_packable = operator("check_packable")


def each_expert(shape: torch.Size) -> Iterator[tuple[int, ...]]:
    return itertools.product(*map(range, shape[:-2]))


def fits_e4m3(w: QTensor) -> bool:
    if w.format != "mxfp4" or w.data.is_meta:
        return w.format == "fp8"
    try:
        check_scales(w, for_fp8=True)
    except ValueError:
        return False
    return True


def check_scales(w: QTensor, for_fp8: bool) -> None:
    if w.data.is_meta:
        return
    if w.format == "fp8":
        _check_fp8_scales(w)
        return
    if w.scales.dtype == torch.float32:
        wrong = w.scales[e8m0_bytes(w.scales) == 255]
        if wrong.numel() > 0:
            raise bad("pack", "float32 MXFP4 scales", "be finite powers of two", wrong[0].item())
    for e in each_expert(w.shape):
        try:
            _check_packable(*as_operand(w[e]), for_fp8)
        except ValueError as error:
            raise ValueError(f"{error} of w{list(e) or ''}") from None


def _check_fp8_scales(w: QTensor) -> None:
    for name, scales in (("scales", w.scales), ("global scales", w.global_scale)):
        if scales is None:
            continue
        is_bad = (
            ~scales.isfinite() if scales.dtype == torch.float32 else scales.view(torch.uint8) == 255
        )
        if is_bad.any():
            place = is_bad.nonzero()[0].tolist()
            raise ValueError(f"pack: {name} must be finite, got NaN or infinity at {place}")
