"""The operands of the matrix products' cases, and the check of their results."""

import dataclasses
import functools
from collections.abc import Callable

import torch
from torch import Tensor

import blockscale as bs
from blockscale.bench._cache import kept
from blockscale.bench._case import random_values

TOLERANCE = 2.5e-3  # rounding to bfloat16 alone gives 1.7e-3


@dataclasses.dataclass(frozen=True)
class Variant:
    quantize_weight: Callable[[Tensor], bs.QTensor]
    input_format: str
    is_x_quantized: bool = False
    is_packed: bool = True

    def make_x(self, floats: Tensor) -> Tensor | bs.QTensor:
        return bs.quantize_fp8(floats) if self.is_x_quantized else floats


def _fp8(rows: int, columns: int) -> Callable[[Tensor], bs.QTensor]:
    return functools.partial(bs.quantize_fp8, block=(rows, columns))


def _with_e8m0_scales(block: tuple[int, int], floats: Tensor) -> bs.QTensor:
    """As checkpoints hold powers of two."""
    w = bs.quantize_fp8(floats, block=block, pow2_scales=True)
    return bs.QTensor("fp8", w.data, w.scales.to(torch.float8_e8m0fnu), None, block)


def _scaled_by_row(floats: Tensor) -> bs.QTensor:
    scales = floats.float().abs().amax(-1) / 448
    codes = (floats / scales[..., None]).to(torch.float8_e4m3fn)
    ones = scales.new_ones([-(-size // 128) for size in floats.shape])
    return bs.QTensor("fp8", codes, ones, scales, (128, 128))


VARIANTS = {
    "nvfp4": Variant(bs.quantize_nvfp4, "bf16"),
    "mxfp4": Variant(bs.quantize_mxfp4, "bf16"),
    "fp8": Variant(_fp8(128, 128), "fp8", True, False),
    "fp8 32 x 32": Variant(functools.partial(_with_e8m0_scales, (32, 32)), "fp8", True, False),
    "fp8 1 x 32": Variant(functools.partial(_with_e8m0_scales, (1, 32)), "fp8", True, False),
    "fp8 1 x 128": Variant(_fp8(1, 128), "fp8", True, False),
    "fp8 by row": Variant(_scaled_by_row, "fp8", True, False),
    "fp8 x bf16": Variant(_fp8(128, 128), "bf16"),
    "fp8 32 x 32 x bf16": Variant(functools.partial(_with_e8m0_scales, (32, 32)), "bf16"),
    "nvfp4 unpacked": Variant(bs.quantize_nvfp4, "bf16", is_packed=False),
    "fp8 x to fp8": Variant(_fp8(128, 128), "fp8"),
    "mxfp4 x fp8": Variant(bs.quantize_mxfp4, "fp8", True),
    "mxfp4 x to fp8": Variant(bs.quantize_mxfp4, "fp8"),
}


@kept
def make_weight(
    variant: str, shape: tuple[int, ...], device: torch.device
) -> tuple[bs.QTensor, bs.PackedWeight | bs.QTensor]:
    """The plain weight, and the one to multiply by."""
    chosen = VARIANTS[variant]
    w = chosen.quantize_weight(random_values(*shape, device=device) * 0.05)
    return w, bs.pack(w, input_format=chosen.input_format) if chosen.is_packed else w


def worst_row_error(got: Tensor, expected: Tensor) -> float:
    return float(((got - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
