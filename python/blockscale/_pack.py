"""Weights rearranged for the kernels of one type of device."""

import copy
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from blockscale._checks import bad, check_choice, check_device, check_tensor
from blockscale._native import FORMAT_NUMBERS, ops
from blockscale._operands import as_operand, e8m0_bytes
from blockscale._qtensor import BLOCKS, QTensor


@dataclasses.dataclass(frozen=True)
class Spec:
    """All but the bytes. It leaves out the number of experts, so it also fits slices of them."""

    format: str
    rows: int
    columns: int
    input_format: str
    gate_up: str | None
    device_type: str


class PackedWeight:
    """What `pack` returns. Its bytes are private to a release: never store them."""

    __module__ = "blockscale"  # as pickles name it

    spec: Spec
    tensors: dict[str, Tensor]

    def __init__(self, spec: Spec, tensors: Mapping[str, Tensor]) -> None:
        if not isinstance(spec, Spec):
            raise bad("PackedWeight", "spec", "be the spec of a PackedWeight", spec)
        if not isinstance(tensors, Mapping) or list(tensors) != ["bytes"]:
            raise bad("PackedWeight", "tensors", "be a dict with the one key 'bytes'", tensors)
        check_tensor("PackedWeight", "tensors['bytes']", tensors["bytes"], (torch.uint8,))
        self.spec = spec
        self.tensors = dict(tensors)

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
        return self.tensors["bytes"].nbytes

    def unpack(self) -> QTensor:
        """The same values in the plain layout, with the shortest global scale that holds them."""
        blob = packed_bytes("unpack", "w", self)
        spec, leading = self.spec, self.shape[:-1]
        codes = blob.new_empty((*leading, spec.columns // 2))
        scales = blob.new_empty((*leading, spec.columns // BLOCKS[spec.format][0][1]))
        global_scale = blob.new_empty(leading, dtype=torch.float32)
        for e in _experts(self.shape):
            ops.unpack(codes[e], scales[e], global_scale[e], blob[e], FORMAT_NUMBERS[spec.format])
        w = QTensor(spec.format, codes, scales, global_scale)
        if spec.gate_up == "halves":
            w = _transpose_rows(w, spec.rows // 2, 2)
        w.global_scale = _shortest(w)
        return w

    def to(self, device: torch.device | str | int) -> "PackedWeight":
        """Moves the weight, and packs it anew if that is another type of device."""
        if isinstance(device, torch.dtype):
            raise bad("PackedWeight.to", "device", "be a device", device)
        spec = self.spec
        if torch.device(device).type == spec.device_type:
            return PackedWeight(spec, {"bytes": self.tensors["bytes"].to(device)})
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
    if blob.device.type != w.spec.device_type:
        raise ValueError(
            f"{operation}: {name} was packed for {w.spec.device_type}, but its tensors are on "
            f"{blob.device}; move it with its own .to(device)"
        )
    return blob


def allocate(spec: Spec, experts: Sequence[int], device: torch.device) -> PackedWeight:
    """A weight of zeros."""
    size = ops.packed_bytes(
        device.type == "cuda", FORMAT_NUMBERS[spec.format], spec.rows, spec.columns
    )
    blob = torch.zeros((*experts, size), dtype=torch.uint8, device=device)
    return PackedWeight(dataclasses.replace(spec, device_type=device.type), {"bytes": blob})


def pack(
    w: QTensor,
    *,
    input_format: str | None = None,
    gate_up: str | None = None,
    out: PackedWeight | None = None,
) -> PackedWeight:
    """Arranges an [N, K] or [E, N, K] weight for its device's kernels. It changes no value.

    `input_format` says how a float x is multiplied: "bf16", "nvfp4" or "fastest". `gate_up` names
    the order of a fused gate and up projection's rows: "halves" or "interleaved". With `out`, both
    default to its own, and it is refilled in place; a refused weight leaves it untouched.
    """
    if out is not None:
        if not isinstance(out, PackedWeight):
            raise bad("pack", "out", "be a PackedWeight", out)
        input_format = input_format or out.input_format
        gate_up = gate_up or out.spec.gate_up
    spec = _make_spec(w, input_format, gate_up)
    if out is not None:
        check_device("pack", "out", packed_bytes("pack", "out", out), w.device)
        if out.spec != spec or out.shape != w.shape:
            raise ValueError(
                f"pack: out must have shape {list(w.shape)} and {spec}, "
                f"got {list(out.shape)} and {out.spec}"
            )
    _check_scales(w)
    out = allocate(spec, w.shape[:-2], w.device) if out is None else out
    for e in _experts(w.shape):
        # Each gate row goes next to its up row, so that one thread holds the sums of both.
        part = _transpose_rows(w[e], 2, spec.rows // 2) if gate_up == "halves" else w[e]
        ops.pack(out.tensors["bytes"][e], *as_operand(part))
    return out


def _make_spec(w: QTensor, input_format: str | None, gate_up: str | None) -> Spec:
    if not isinstance(w, QTensor):
        raise bad("pack", "w", "be a QTensor", w)
    check_choice("pack", "w.format", w.format, FORMAT_NUMBERS)
    if w.data.dim() < 2:
        raise ValueError(f"pack: w must have shape [N, K] or [E, N, K], got {list(w.shape)}")
    check_choice("pack", "input_format", input_format, (None, "bf16", "nvfp4", "fastest"))
    check_choice("pack", "gate_up", gate_up, (None, "halves", "interleaved"))
    rows, columns = w.shape[-2:]
    if gate_up is not None and rows % 2 != 0:
        raise ValueError(f"pack: a gate_up weight must have an even N, got shape {list(w.shape)}")
    chosen = "nvfp4" if input_format == "nvfp4" else "bf16"
    return Spec(w.format, rows, columns, chosen, gate_up, w.device.type)


def _check_scales(w: QTensor) -> None:
    if w.data.is_meta:
        return
    if w.scales.dtype == torch.float32:
        wrong = w.scales[e8m0_bytes(w.scales) == 255]
        if wrong.numel() > 0:
            raise bad("pack", "float32 MXFP4 scales", "be finite powers of two", wrong[0].item())
    for e in _experts(w.shape):
        try:
            ops.check_packable(*as_operand(w[e]))
        except ValueError as error:
            raise ValueError(f"{error} of w{list(e) or ''}") from None


def _experts(shape: torch.Size) -> Iterator[tuple[int, ...]]:
    return itertools.product(*map(range, shape[:-2]))


def _transpose_rows(w: QTensor, outer: int, inner: int) -> QTensor:
    order = torch.arange(outer * inner, device=w.device).view(outer, inner).T.flatten()
    return w[..., order, :]


def _shortest(w: QTensor) -> Tensor | None:
    scale = w.global_scale
    if scale is None or scale.is_meta or scale.numel() == 0:
        return scale
    while scale.dim() > 0 and bool((scale == scale[..., :1]).all()):
        scale = scale[..., 0].clone()
    return None if w.format == "mxfp4" and bool((scale == 1).all()) else scale


def _unflatten(leaves: Iterable[Any], context: Any) -> PackedWeight:
    """Checks nothing, because a tree's leaves may be mapped to anything."""
    w = object.__new__(PackedWeight)
    w.spec = context
    (w.tensors,) = leaves
    return w


_pytree.register_pytree_node(
    PackedWeight,
    lambda w: ([w.tensors], w.spec),
    _unflatten,
    flatten_with_keys_fn=lambda w: ([(_pytree.GetAttrKey("tensors"), w.tensors)], w.spec),
)
