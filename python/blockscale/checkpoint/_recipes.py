"""How a checkpoint's weights are quantized."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import blockscale as bs
from blockscale.checkpoint._calibrated import Inputs, quantize_for
from blockscale.checkpoint._stacking import under_row_scales

_E4M3_MAX = 448
_NVFP4_RANGE = 6 * _E4M3_MAX
_LARGEST_WEIGHT = 2.0**127  # whose MXFP4 scale is the largest that `pack` takes


class Recipe(NamedTuple):
    format: str
    is_by_rows: bool = False  # FP8 with a scale for each row
    search: bool = False  # for FP4's block scales

    @property
    def block(self) -> tuple[int, int] | None:
        if self.format == "fp8":
            return None if self.is_by_rows else (128, 128)
        return bs.FORMATS[self.format].blocks[0]

    def quantize(self, weight: Tensor, amax: float, inputs: Inputs | None = None) -> "bs.QTensor":
        """NVFP4's global scale comes from `amax`, as the reciprocal of a float32 divisor."""
        weight = weight.float() if weight.dtype == torch.float64 else weight
        if self.block is None:
            return _quantize_rows(weight)
        divisor = torch.tensor(_NVFP4_RANGE / max(amax, 1e-8), dtype=torch.float32, device="cpu")
        quantizers: dict[str, Callable[..., bs.QTensor]] = {
            "nvfp4": partial(
                bs.quantize_nvfp4, global_scale=float(1 / divisor), search=self.search
            ),
            "mxfp4": partial(bs.quantize_mxfp4, search=self.search),
            "fp8": partial(bs.quantize_fp8, block=self.block),
        }
        if inputs is None or not self.search:
            return quantizers[self.format](weight)
        return quantize_for(inputs, weight, amax, self.block[1], quantizers[self.format])

    def quantize_expert(
        self, weights: Sequence[Tensor], inputs: tuple[Inputs | None, Inputs | None]
    ) -> list["bs.QTensor"]:
        """Any gate, up and down. Gate and up share their global scale, and `inputs[0]`."""
        *first, down = map(checked_amax, weights)
        gate_up = [self.quantize(w, max(first), inputs[0]) for w in weights[:-1]]
        return [*gate_up, self.quantize(weights[-1], down, inputs[1])]


def checked_amax(weight: Tensor, subject: str = "a weight") -> float:
    low, high = weight.aminmax()
    amax = float(torch.maximum(-low, high))
    if math.isnan(amax) or amax > _LARGEST_WEIGHT:
        raise ValueError(f"{subject} must be finite, and at most 2^127, but holds {amax}")
    return amax


def _quantize_rows(weight: Tensor) -> "bs.QTensor":
    amaxes = weight.abs().amax(1).float().clamp(min=1e-10)
    # Given a plain number, a GPU would multiply by its reciprocal, and give other bytes.
    scales = amaxes / torch.full_like(amaxes, _E4M3_MAX)
    codes = (weight.float() / scales[:, None]).clamp(-_E4M3_MAX, _E4M3_MAX)
    return under_row_scales(codes.contiguous().to(torch.float8_e4m3fn), scales)
