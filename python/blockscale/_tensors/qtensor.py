"""Quantized tensors in the plain layouts of checkpoints."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from blockscale._checks import (
    FLOAT32_MAX,
    FLOAT_TYPES,
    bad,
    check_choice,
    check_device,
    check_global_scale,
    check_tensor,
    is_number,
)
from blockscale._native import operator
from blockscale._tensors.formats import FORMATS, NUMBERS, checked_block, scale_shape
from blockscale._tensors.matrices import (
    Operand,
    as_matrix,
    as_output_matrix,
    as_row_scales,
    as_rows,
    as_type,
    blocking,
    byte_view,
    e8m0_bytes,
    expand_prefix,
    with_contiguous_rows,
)

_dequantize_fp4 = operator("dequantize_fp4")
_dequantize_fp8 = operator("dequantize_fp8")


class QTensor:
    """A quantized [..., R, K] tensor. A value is code * block scale * global scale.

    The tensors are kept, not copied. docs/formats.md gives their types and shapes.
    """

    __module__ = "blockscale"  # as pickles name it

    format: str
    data: Tensor
    scales: Tensor
    global_scale: Tensor | None
    block: tuple[int, int]

    def __init__(
        self,
        format: str,
        data: Tensor,
        scales: Tensor,
        global_scale: Tensor | float | None = None,
        block: Sequence[int] | None = None,
    ) -> None:
        check_choice("QTensor", "format", format, FORMATS)
        traits = FORMATS[format]
        check_tensor("QTensor", f"{format} data", data, traits.data_dtypes)
        check_tensor("QTensor", f"{format} scales", scales, traits.scale_dtypes)
        check_device("QTensor", "scales", scales, data.device)
        self.format = format
        self.block = checked_block("QTensor", format, block)
        self.data = as_type(data, traits.data_dtypes[0])
        self.scales = as_type(scales, traits.scale_dtypes[0])
        self._check_shapes()
        if isinstance(global_scale, Tensor):
            global_scale = check_global_scale("QTensor", global_scale, data.shape[:-1], data.device)
        elif global_scale is not None:
            if not is_number(global_scale) or not abs(global_scale) <= FLOAT32_MAX:
                raise bad(
                    "QTensor", "global_scale", "be a finite float32 or a tensor", global_scale
                )
            global_scale = torch.full((), global_scale, dtype=torch.float32, device=data.device)
        self.global_scale = global_scale

    def _check_shapes(self) -> None:
        if self.data.dim() < (1 if self.block[0] == 1 else 2):
            raise bad("QTensor", "data", "have shape [..., R, K]", self.data)
        shape = self.shape
        if FORMATS[self.format].bits == 4 and shape[-1] % self.block[1] != 0:
            raise ValueError(
                f"QTensor: {self.format} must have K a multiple of {self.block[1]}, "
                f"got K = {shape[-1]}"
            )
        expected = scale_shape(shape, self.block)
        if self.scales.shape != expected:
            rule = f"have shape {list(expected)} for {self.format} of shape {list(shape)}"
            raise bad("QTensor", "scales", rule, self.scales)

    @property
    def shape(self) -> torch.Size:
        """The logical shape, which counts values and not bytes."""
        shape, bits = self.data.shape, FORMATS[self.format].bits
        return shape if bits == 8 else torch.Size((*shape[:-1], shape[-1] * (8 // bits)))

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in _flatten(self)[0])

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "QTensor":
        if isinstance(device, torch.dtype):
            raise bad("QTensor.to", "device", "be a device (dequantize gives floats)", device)
        tensors, context = _flatten(self)
        return _unflatten([t.to(device, non_blocking=non_blocking) for t in tensors], context)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values, computed in float32 (or float64, if that is asked for) and then rounded."""
        check_choice("dequantize", "dtype", dtype, (*FLOAT_TYPES, torch.float64))
        out = torch.empty(self.shape, dtype=dtype, device=self.device)
        matrix = as_output_matrix("dequantize", "out", out)
        if self.format == "fp8":
            _dequantize_fp8(matrix, *as_operand(self)[:3], *blocking(self.shape, self.block))
        else:
            _dequantize_fp4(matrix, *as_operand(self))
        return out

    def _global_scale_to(self, dimensions: int) -> Tensor:
        """The global scale, expanded to that many leading dimensions."""
        scale = self.global_scale
        if scale is None:
            scale = torch.ones((), dtype=torch.float32, device=self.device)
        return expand_prefix(scale, self.data.shape[:dimensions])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> "QTensor":
        """Indexes the dimensions before K. Blocks of several rows are sliced only whole."""
        parts = _spell_out(index, self.data.dim())
        scale_parts = parts
        indexed = sum(_dimensions_taken(part) for part in parts)
        if indexed == self.data.dim() - 1 and self.block[0] > 1:
            scale_parts = (*parts[:-1], _block_slice(parts[-1], self.shape[-2], self.block[0]))
        scale = self.global_scale
        if scale is not None and scale.dim() > 0:
            scale = self._global_scale_to(max(indexed, scale.dim()))[parts]
        return QTensor(
            self.format,
            _index(self.data, parts),
            _index(self.scales, scale_parts),
            scale,
            self.block,
        )

    @staticmethod
    def cat(parts: Iterable["QTensor"]) -> "QTensor":
        """Joins rows. Each part keeps its global scale, so the result has one a row."""
        parts = list(parts)
        _check_joinable(parts)
        first = parts[0]
        scales = [part.scales for part in parts]
        if any(scale.dtype != scales[0].dtype for scale in scales):
            scales = [scale.float() for scale in scales]
        global_scale = None
        if any(part.global_scale is not None for part in parts):
            global_scale = torch.cat(
                [part._global_scale_to(first.data.dim() - 1) for part in parts], -1
            )
        data = _cat_rows([part.data for part in parts])
        return QTensor(first.format, data, _cat_rows(scales), global_scale, first.block)

    def __getstate__(self) -> dict[str, Any]:
        """Plain pickle would write float8 tensors that it cannot read back."""
        return {**vars(self), "data": byte_view(self.data), "scales": byte_view(self.scales)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        data = as_type(state["data"], FORMATS[state["format"]].data_dtypes[0])
        vars(self).update(vars(QTensor(**{**state, "data": data})))

    def __repr__(self) -> str:
        return (
            f"QTensor({self.format!r}, shape={list(self.shape)}, block={self.block}, "
            f"device={self.device})"
        )


def _native_scales(q: QTensor) -> Tensor:
    is_converted = q.format == "mxfp4" and q.scales.dtype == torch.float32
    return e8m0_bytes(q.scales) if is_converted else byte_view(q.scales)


def as_operand(q: QTensor) -> Operand:
    """All leading dimensions become rows."""
    global_scale = as_row_scales(q.global_scale, q.data.shape[:-1])
    return (
        as_matrix(byte_view(q.data)),
        as_rows(_native_scales(q)),
        global_scale,
        NUMBERS[q.format][q.block],
    )


def as_stack(q: QTensor) -> Operand:
    """Both leading dimensions of a three-dimensional tensor stay, with their strides."""
    scale = q.global_scale
    global_scale = None if scale is None else expand_prefix(scale, q.data.shape[:-1])
    return (
        with_contiguous_rows(byte_view(q.data)),
        _native_scales(q),
        global_scale,
        NUMBERS[q.format][q.block],
    )


def _dimensions_taken(part: Any) -> int:
    if part is None or isinstance(part, bool):
        return 0
    return part.dim() if isinstance(part, Tensor) and part.dtype == torch.bool else 1


def _spell_out(index: Any, dimensions: int) -> tuple[Any, ...]:
    """`index` as a tuple without an ellipsis, or slices at its end that take everything."""
    parts: list[Any] = []
    given = index if isinstance(index, tuple) else (index,)
    named = sum(_dimensions_taken(part) for part in given if part is not ...)
    for part in given:
        parts += [slice(None)] * (dimensions - named) if part is ... else [part]
    while parts and isinstance(parts[-1], slice) and parts[-1] == slice(None):
        parts.pop()
    if sum(_dimensions_taken(part) for part in parts) >= dimensions:
        raise ValueError(f"QTensor: only the dimensions before K can be indexed, got {index!r}")
    return tuple(parts)


def _block_slice(part: Any, rows: int, height: int) -> slice:
    if isinstance(part, slice):
        start, stop, step = part.indices(rows)
        if step == 1 and start % height == 0 and (stop % height == 0 or stop == rows):
            return slice(start // height, (stop + height - 1) // height)
    raise ValueError(f"QTensor: rows must be sliced in whole blocks of {height}, got {part!r}")


def _index(tensor: Tensor, parts: tuple[Any, ...]) -> Tensor:
    return as_type(byte_view(tensor)[parts], tensor.dtype)


def _cat_rows(tensors: list[Tensor]) -> Tensor:
    return as_type(torch.cat([byte_view(tensor) for tensor in tensors], -2), tensors[0].dtype)


def _check_joinable(parts: list[QTensor]) -> None:
    if not parts:
        raise ValueError("QTensor.cat: there must be a part, got none")
    for part in parts:
        if not isinstance(part, QTensor):
            raise bad("QTensor.cat", "each part", "be a QTensor", part)
        if part.data.dim() < 2:
            raise ValueError(f"QTensor.cat: each part must have rows, got {part}")
    kinds = [(p.format, p.block, p.device, p.shape[:-2], p.shape[-1]) for p in parts]
    if any(kind != kinds[0] for kind in kinds):
        raise ValueError(f"QTensor.cat: parts must differ only in their rows, got {parts}")
    if any(part.shape[-2] % part.block[0] != 0 for part in parts[:-1]):
        raise ValueError(
            f"QTensor.cat: all parts but the last must end on a whole block, got {parts}"
        )


def _flatten(q: QTensor) -> tuple[list[Tensor], Any]:
    tensors = [q.data, q.scales] if q.global_scale is None else [q.data, q.scales, q.global_scale]
    return tensors, [q.format, *q.block]


def _flatten_with_keys(q: QTensor) -> tuple[list[tuple[Any, Any]], Any]:
    tensors, context = _flatten(q)
    keys = [_pytree.GetAttrKey(name) for name in ("data", "scales", "global_scale")]
    return list(zip(keys, tensors, strict=False)), context


def _unflatten(leaves: Iterable[Any], context: Any) -> QTensor:
    """Checks nothing, because a tree's leaves may be mapped to anything."""
    q = object.__new__(QTensor)
    q.data, q.scales, *rest = leaves
    q.global_scale = rest[0] if rest else None
    q.format, q.block = context[0], (context[1], context[2])
    return q


_pytree.register_pytree_node(
    QTensor,
    _flatten,
    _unflatten,
    serialized_type_name="blockscale.QTensor",
    flatten_with_keys_fn=_flatten_with_keys,
)
