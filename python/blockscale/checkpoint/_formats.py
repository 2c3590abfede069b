"""Tells a weight's format from its tensors' types, shapes and siblings."""

import dataclasses
import math
from collections.abc import Iterator

from blockscale.checkpoint._shard import Header
from blockscale.checkpoint._tensors import Tensors

# What follows a module's name in the names of its tensors.
_DATA = (".weight", ".weight_packed", "_blocks", ".blocks")
_SCALES = (".weight_scale", ".weight_scale_inv", ".scale", "_scales", ".scales")
_GLOBAL_SCALES = (".weight_scale_2", ".weight_global_scale")
# These change a weight's values, or its input.
_UNSUPPORTED = (".qweight", ".weight_zero_point", ".weight_g_idx", ".pre_quant_scale")
# These serve kernels that calibrate their inputs, or say nothing new.
UNUSED = (".input_scale", ".input_global_scale", ".k_scale", ".v_scale", ".weight_shape")

FLOATS = ("F64", "F32", "F16", "BF16")
_FP4 = ("U8", "I8", "F4")
_E8M0 = ("F8_E8M0", "U8")
_FP8_BLOCKS = ((128, 128), (1, 128), (32, 32), (1, 32))


@dataclasses.dataclass(frozen=True)
class Stored:
    """A weight, by the names of its tensors. An unquantized one has no format."""

    module: str
    data: str
    shape: tuple[int, ...]
    format: str | None = None
    block: tuple[int, int] | None = None  # None if FP8 has one scale, or one for each row
    scales: str = ""
    global_scale: str = ""

    @property
    def tensors(self) -> list[str]:
        return [name for name in (self.data, self.scales, self.global_scale) if name]


def modules(tensors: Tensors) -> Iterator[str]:
    """All that have a weight, or what is left of one."""
    suffixes = (*_DATA, *_SCALES[:2], *_GLOBAL_SCALES, ".qweight")
    found = (name.removesuffix(s) for name in tensors for s in suffixes if name.endswith(s))
    return iter(dict.fromkeys(found))


def describe(tensors: Tensors, module: str) -> Stored:
    """Reads only headers."""
    if extra := _sibling(tensors, module, _UNSUPPORTED):
        raise tensors.error(extra, "integer, asymmetric and rescaled weights are not supported")
    data = _sibling(tensors, module, _DATA) or (module if module in tensors else "")
    scales = _sibling(tensors, module, _SCALES)
    if not data:
        raise tensors.error(f"{module}.weight", "the checkpoint has no such tensor", beside=scales)
    header = tensors.header(data)
    if header.dtype in FLOATS or data == module:
        if data == module and header.dtype.startswith(("F8", "F4")):
            raise tensors.error(data, f"is {header}; name a quantized weight by its module")
        # A norm may have a weight and a scale of its own.
        is_matrix = data != module and len(header.shape) > 1
        scales = scales or _sibling(tensors, module, _GLOBAL_SCALES)
        if scales and (is_matrix or scales.startswith(f"{module}.weight_")):
            cause = f"has scales, but is {header} and not quantized; they are in {scales!r}"
            raise tensors.error(data, cause)
        return Stored(module, data, header.shape)
    if header.dtype not in ("F8_E4M3", *_FP4) or len(header.shape) < 2:
        raise tensors.error(data, f"{header} is not supported: only FP8, NVFP4 and MXFP4 are")
    if not scales:
        sought = ", ".join(module.rpartition(".")[2] + suffix for suffix in _SCALES[:4])
        raise tensors.error(data, f"is {header}, but its scales are missing (sought {sought})")
    stored = Stored(module, data, header.shape, scales=scales)
    return (_as_fp8 if header.dtype == "F8_E4M3" else _as_fp4)(tensors, stored)


def _sibling(tensors: Tensors, module: str, suffixes: tuple[str, ...]) -> str:
    found = [module + suffix for suffix in suffixes if module + suffix in tensors]
    if len(found) > 1 and suffixes is not _UNSUPPORTED:
        raise tensors.error(found[0], f"{found[1]!r} has the same role, so either may be meant")
    return found[0] if found else ""


def _scale_shape(shape: tuple[int, ...], block: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1]))


def _misfit(tensors: Tensors, stored: Stored) -> ValueError:
    scales, data = tensors.header(stored.scales), tensors.header(stored.data)
    return tensors.error(stored.scales, f"{scales} fits no supported format for a weight of {data}")


def _as_fp4(tensors: Tensors, stored: Stored) -> Stored:
    data, scales = tensors.header(stored.data), tensors.header(stored.scales)
    shape = data.shape
    if stored.data.endswith("blocks") and len(shape) > 2:
        shape = (*shape[:-2], shape[-2] * shape[-1])
    if data.dtype != "F4":
        shape = (*shape[:-1], shape[-1] * 2)
    global_scale = _sibling(tensors, stored.module, _GLOBAL_SCALES)

    def fits(width: int, dtypes: tuple[str, ...]) -> bool:
        return scales.dtype in dtypes and scales.shape == (*shape[:-1], shape[-1] / width)

    if fits(32, (*_E8M0, "F32")):
        format, block = "mxfp4", (1, 32)
    elif fits(16, ("F8_E4M3", "U8")):
        format, block = "nvfp4", (1, 16)
        if not global_scale:
            raise tensors.error(
                stored.data, "is NVFP4, but its weight_scale_2 or weight_global_scale is missing"
            )
    else:
        raise _misfit(tensors, stored)
    if global_scale and not _is_scalar(header := tensors.header(global_scale)):
        raise tensors.error(global_scale, f"must be one float, got {header}")
    return dataclasses.replace(
        stored, shape=shape, format=format, block=block, global_scale=global_scale
    )


def _is_scalar(header: Header) -> bool:
    return header.dtype in FLOATS and math.prod(header.shape) == 1


def _as_fp8(tensors: Tensors, stored: Stored) -> Stored:
    scales, shape = tensors.header(stored.scales), stored.shape
    if scales.dtype not in (*FLOATS, *_E8M0):
        raise _misfit(tensors, stored)
    if global_scale := _sibling(tensors, stored.module, _GLOBAL_SCALES):
        raise tensors.error(global_scale, "only FP4 weights have a global scale, but this is FP8")
    scales = scales._replace(shape=block_scale_shape(scales.shape, shape))
    blocks = [block for block in _FP8_BLOCKS if _scale_shape(shape, block) == scales.shape]
    # On a small weight, blocks of another size can give scales of the same shape.
    declared = [
        block
        for block in tensors.config.declared_blocks
        if _scale_shape(shape, block) == scales.shape
    ]
    if declared and not set(declared) & set(blocks):
        raise tensors.error(stored.scales, f"blocks of {list(declared[0])} are not supported")
    if not blocks and not _is_scalar(scales) and scales.shape not in (shape[:-1], (*shape[:-1], 1)):
        raise _misfit(tensors, stored)
    # One block a row is one scale a row, which has the faster kernel.
    is_by_rows = not blocks or (blocks[0][0] == 1 and scales.shape[-1] == 1)
    return dataclasses.replace(stored, format="fp8", block=None if is_by_rows else blocks[0])


def block_scale_shape(scales: tuple[int, ...], weight: tuple[int, ...]) -> tuple[int, ...]:
    """ModelOpt keeps a dimension of 1 for the inside of a block, after each that counts blocks."""
    return (
        scales[::2] if len(weight) == 2 and len(scales) == 4 and scales[1::2] == (1, 1) else scales
    )
