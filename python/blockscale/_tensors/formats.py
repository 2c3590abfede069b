"""What sets the formats apart. docs/formats.md describes them."""

import dataclasses
from collections.abc import Mapping, Sequence

import torch

from blockscale._checks import check_choice


@dataclasses.dataclass(frozen=True, kw_only=True)
class Format:
    """In each tuple, the first entry is the default, or the type that a QTensor holds."""

    __module__ = "blockscale"  # as pickles name it

    bits: int  # of a code
    blocks: tuple[tuple[int, int], ...]
    data_dtypes: tuple[torch.dtype, ...]
    scale_dtypes: tuple[torch.dtype, ...]
    has_global_scale: bool  # in its definition; a QTensor of any format may have one
    k_multiple: int  # that products need
    input_format: str  # pack's default
    _numbers: tuple[int, ...] = dataclasses.field(repr=False)  # the operators', one for each block


_E2M1_PAIRS = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
_E8M0_OR_FLOAT = (torch.float8_e8m0fnu, torch.uint8, torch.float32)

FORMATS: Mapping[str, Format] = {
    "nvfp4": Format(
        bits=4,
        blocks=((1, 16),),
        data_dtypes=_E2M1_PAIRS,
        scale_dtypes=(torch.float8_e4m3fn, torch.uint8),
        has_global_scale=True,
        k_multiple=16,
        input_format="bf16",
        _numbers=(0,),
    ),
    "mxfp4": Format(
        bits=4,
        blocks=((1, 32),),
        data_dtypes=_E2M1_PAIRS,
        scale_dtypes=_E8M0_OR_FLOAT,
        has_global_scale=False,
        k_multiple=32,
        input_format="bf16",
        _numbers=(1,),
    ),
    "fp8": Format(
        bits=8,
        blocks=((1, 128), (128, 128), (1, 32), (32, 32)),
        data_dtypes=(torch.float8_e4m3fn,),
        scale_dtypes=_E8M0_OR_FLOAT,
        has_global_scale=False,
        k_multiple=16,
        input_format="fp8",
        _numbers=(2, 3, 4, 5),
    ),
}
NUMBERS = {name: dict(zip(f.blocks, f._numbers, strict=True)) for name, f in FORMATS.items()}


def checked_block(operation: str, format: str, block: Sequence[int] | None) -> tuple[int, int]:
    blocks = FORMATS[format].blocks
    if block is None:
        return blocks[0]
    pair = tuple(block) if isinstance(block, list | tuple) else block
    check_choice(operation, f"{format} block", pair, blocks)
    return (int(pair[0]), int(pair[1]))


def scale_shape(shape: Sequence[int], block: tuple[int, int]) -> tuple[int, ...]:
    rows = [(size + block[0] - 1) // block[0] for size in shape[-2:-1]]
    return (*shape[:-2], *rows, (shape[-1] + block[1] - 1) // block[1])
