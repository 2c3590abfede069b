"""Weights rearranged for the kernels of one type of device."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from blockscale._checks import bad, check_choice, check_device, check_tensor
from blockscale._native import operator, ops
from blockscale._tensors.formats import FORMATS, NUMBERS, scale_shape
from blockscale._tensors.matrices import Operand
from blockscale._tensors.packable import check_scales, each_expert, fits_e4m3
from blockscale._tensors.qtensor import QTensor, as_operand

_pack = operator("pack")
_unpack = operator("unpack")


@dataclasses.dataclass(frozen=True)
class Spec:
    """All but the bytes. It leaves out the number of experts, so it also fits slices of them."""

    __module__ = "blockscale._pack"  # as pickles name it

    format: str
    rows: int
    columns: int
    input_format: str
    gate_up: str | None
    device_type: str
    block: tuple[int, int]
    has_float_scales: bool

    @property
    def tensor_types(self) -> dict[str, torch.dtype]:
        """FP8 keeps the plain layout, with float32 viewed as int32."""
        if self.format != "fp8":
            return {"bytes": torch.uint8}
        scale_type = torch.int32 if self.has_float_scales else torch.uint8
        return {"bytes": torch.uint8, "scales": scale_type, "global_scale": torch.int32}


class PackedWeight:
    """What `pack` returns. Its bytes are private to a release: never store them."""

    __module__ = "blockscale"  # as pickles name it

    spec: Spec
    tensors: dict[str, Tensor]

    def __init__(self, spec: Spec, tensors: Mapping[str, Tensor]) -> None:
        if not isinstance(spec, Spec):
            raise bad("PackedWeight", "spec", "be the spec of a PackedWeight", spec)
        types = spec.tensor_types
        if not isinstance(tensors, Mapping) or sorted(tensors.keys()) != sorted(types.keys()):
            raise bad("PackedWeight", "tensors", f"be a dict with the keys {list(types)}", tensors)
        for name, dtype in types.items():
            check_tensor("PackedWeight", f"tensors['{name}']", tensors[name], (dtype,))
        self.spec = spec
        self.tensors = {name: tensors[name] for name in types}

    @property
    def format(self) -> str:
        return self.spec.format

    @property
    def input_format(self) -> str:
        return self.spec.input_format

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.tensors["bytes"].shape[:-1], self.spec.rows, self.spec.columns))

    @property
    def device(self) -> torch.device:
        return self.tensors["bytes"].device

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def unpack(self) -> QTensor:
        """The same values in the plain layout, with the shortest global scale that holds them."""
        w = _unpack_fp8(self) if self.format == "fp8" else _unpack_fp4(self)
        w.global_scale = _shortest(w)
        return w

    def to(self, device: torch.device | str | int) -> "PackedWeight":
        """Moves the weight, and packs it anew if that is another type of device."""
        if isinstance(device, torch.dtype):
            raise bad("PackedWeight.to", "device", "be a device", device)
        spec = self.spec
        if torch.device(device).type == spec.device_type:
            return PackedWeight(spec, {name: t.to(device) for name, t in self.tensors.items()})
        return pack(self.unpack().to(device), input_format=spec.input_format, gate_up=spec.gate_up)

    def __copy__(self) -> "PackedWeight":
        return PackedWeight(self.spec, self.tensors)

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedWeight":
        return PackedWeight(self.spec, copy.deepcopy(self.tensors, memo))

    def __getstate__(self) -> dict[str, Any]:
        """Pickles hold the plain layout, so that later releases can open them."""
        return {"w": self.unpack(), "input_format": self.input_format, "gate_up": self.spec.gate_up}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(pack(**state)))

    def __repr__(self) -> str:
        return (
            f"PackedWeight({self.format!r}, shape={list(self.shape)}, "
            f"input_format={self.input_format!r}, device={self.device})"
        )


def packed_bytes(operation: str, name: str, w: PackedWeight) -> Tensor:
    blob = w.tensors["bytes"]
    device_type = (
        "cuda" if blob.is_cuda else "cpu" if blob.is_cpu else blob.device.type
    )  # for speed
    if device_type != w.spec.device_type:
        raise ValueError(
            f"{operation}: {name} was packed for {w.spec.device_type}, but its tensors are on "
            f"{blob.device}; move it with its own .to(device)"
        )
    return blob


def packed_operand(operation: str, w: PackedWeight, name: str = "w") -> Operand:
    blob, spec = packed_bytes(operation, name, w), w.spec
    number = NUMBERS[spec.format][spec.block]
    return blob, w.tensors.get("scales"), w.tensors.get("global_scale"), number


def allocate(spec: Spec, experts: Sequence[int], device: torch.device) -> PackedWeight:
    """A weight of zeros."""
    rows, columns = spec.rows, spec.columns
    shapes: list[tuple[int, ...]]
    if spec.format == "fp8":
        shapes = [(rows * columns,), scale_shape((rows, columns), spec.block), (rows,)]
    else:
        number = NUMBERS[spec.format][spec.block]
        shapes = [(ops.packed_bytes(device.type == "cuda", number, rows, columns),)]
    tensors = {
        name: torch.zeros((*experts, *shape), dtype=dtype, device=device)
        for (name, dtype), shape in zip(spec.tensor_types.items(), shapes, strict=True)
    }
    return PackedWeight(dataclasses.replace(spec, device_type=device.type), tensors)


def pack(
    w: QTensor,
    *,
    input_format: str | None = None,
    gate_up: str | None = None,
    out: PackedWeight | None = None,
) -> PackedWeight:
    """Arranges an [N, K] or [E, N, K] weight for its device's kernels. It changes no value.

    `input_format` says how a float x is multiplied: "bf16", "fp8", "nvfp4" or "fastest". `gate_up`
    names the order of a fused gate and up projection's rows: "halves" or "interleaved". With `out`,
    both default to its own, and it is refilled in place; a refused weight leaves it untouched.
    """
    if out is not None:
        if not isinstance(out, PackedWeight):
            raise bad("pack", "out", "be a PackedWeight", out)
        if input_format is None or (input_format == "fastest" and out.input_format != "nvfp4"):
            input_format = out.input_format
        gate_up = gate_up or out.spec.gate_up
    spec = _make_spec(w, input_format, gate_up)
    if out is not None:
        check_device("pack", "out", packed_bytes("pack", "out", out), w.device)
        if out.spec != spec or out.shape != w.shape:
            raise ValueError(
                f"pack: out must have shape {list(w.shape)} and {spec}, "
                f"got {list(out.shape)} and {out.spec}"
            )
    check_scales(w, spec.input_format == "fp8")
    out = allocate(spec, w.shape[:-2], w.device) if out is None else out
    (_pack_fp8 if w.format == "fp8" else _pack_fp4)(w, out)
    return out


def _make_spec(w: QTensor, input_format: str | None, gate_up: str | None) -> Spec:
    if not isinstance(w, QTensor):
        raise bad("pack", "w", "be a QTensor", w)
    if w.data.dim() < 2:
        raise ValueError(f"pack: w must have shape [N, K] or [E, N, K], got {list(w.shape)}")
    check_choice("pack", "input_format", input_format, (None, "bf16", "fp8", "nvfp4", "fastest"))
    check_choice("pack", "gate_up", gate_up, (None, "halves", "interleaved"))
    rows, columns = w.shape[-2:]
    if columns % 16 != 0:
        raise ValueError(f"pack: w must have K a multiple of 16, got shape {list(w.shape)}")
    if gate_up is not None and rows % 2 != 0:
        raise ValueError(f"pack: a gate_up weight must have an even N, got shape {list(w.shape)}")
    if input_format == "fp8" and w.format == "nvfp4":
        raise ValueError(
            "pack: w must be fp8 or mxfp4 for input_format 'fp8', since E4M3 cannot hold the "
            "products of NVFP4's codes and scales, got nvfp4"
        )
    if input_format == "fastest":
        input_format = "fp8" if fits_e4m3(w) else "bf16"
    input_format = input_format or FORMATS[w.format].input_format
    has_float_scales = w.format == "fp8" and w.scales.dtype == torch.float32
    return Spec(
        w.format, rows, columns, input_format, gate_up, w.device.type, w.block, has_float_scales
    )


def _pack_fp4(w: QTensor, out: PackedWeight) -> None:
    spec = out.spec
    for e in each_expert(w.shape):
        # Each gate row goes next to its up row, so that one thread holds the sums of both.
        part = _transpose_rows(w[e], 2, spec.rows // 2) if spec.gate_up == "halves" else w[e]
        _pack(out.tensors["bytes"][e], *as_operand(part), spec.input_format == "fp8")


def _unpack_fp4(packed: PackedWeight) -> QTensor:
    blob = packed_bytes("unpack", "w", packed)
    spec, leading = packed.spec, packed.shape[:-1]
    codes = blob.new_empty((*leading, spec.columns // 2))
    scales = blob.new_empty((*leading, spec.columns // spec.block[1]))
    global_scale = blob.new_empty(leading, dtype=torch.float32)
    layout = (NUMBERS[spec.format][spec.block], spec.input_format == "fp8")
    for e in each_expert(packed.shape):
        _unpack(codes[e], scales[e], global_scale[e], blob[e], *layout)
    w = QTensor(spec.format, codes, scales, global_scale)
    return _transpose_rows(w, spec.rows // 2, 2) if spec.gate_up == "halves" else w


def _pack_fp8(w: QTensor, out: PackedWeight) -> None:
    sources = (w.data, w.scales, w._global_scale_to(w.data.dim() - 1))
    for name, source in zip(out.spec.tensor_types, sources, strict=True):
        target = out.tensors[name]
        target.view(source.shape).copy_(source.detach().view(target.dtype))


def _unpack_fp8(packed: PackedWeight) -> QTensor:
    blob, spec = packed_bytes("unpack", "w", packed), packed.spec
    if blob.shape[-1:] != (spec.rows * spec.columns,):
        raise bad("unpack", "w", "hold the contiguous bytes that pack made for its spec", blob)
    scales, global_scale = (packed.tensors[name].clone() for name in ("scales", "global_scale"))
    return QTensor(
        "fp8",
        blob.view(packed.shape).clone().view(torch.float8_e4m3fn),
        scales.view(torch.float32) if spec.has_float_scales else scales,
        global_scale.view(torch.float32),
        spec.block,
    )


def _transpose_rows(w: QTensor, outer: int, inner: int) -> QTensor:
    order = torch.arange(outer * inner, device=w.device).view(outer, inner).T.flatten()
    return w[..., order, :]


def _shortest(w: QTensor) -> Tensor | None:
    scale = w.global_scale
    if scale is None or scale.is_meta or scale.numel() == 0:
        return scale
    while scale.dim() > 0 and bool((scale == scale[..., :1]).all()):
        scale = scale[..., 0].clone()
    is_needed = FORMATS[w.format].has_global_scale or not bool((scale == 1).all())
    return scale if is_needed else None


def unchecked(spec: Spec, tensors: dict[str, Tensor]) -> PackedWeight:
    w = object.__new__(PackedWeight)
    w.spec, w.tensors = spec, tensors
    return w


_pytree.register_pytree_node(
    PackedWeight,
    lambda w: ([w.tensors], w.spec),
    lambda leaves, spec: unchecked(spec, *leaves),  # a tree's leaves may be mapped to anything
    flatten_with_keys_fn=lambda w: ([(_pytree.GetAttrKey("tensors"), w.tensors)], w.spec),
)
