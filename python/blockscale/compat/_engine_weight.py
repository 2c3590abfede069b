"""A quantized weight that lives in the parameters of an engine's layer.

Packed FP4 bytes take the place of the codes in the layer's own parameter, where load balancing
finds them. To reload, an engine wants that parameter and the scales' in the checkpoint's shapes,
and the packed bytes at the same address afterwards. So those shapes are laid over the packed bytes'
memory, and between reloads the scales' parameter is an empty view of where they would start.

Packing FP8 would only copy it, so those parameters are used as they are.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import blockscale as bs

FP8_BLOCK = (128, 128)  # which has the fastest kernel


@contextlib.contextmanager
def naming(layer: str) -> Iterator[None]:
    """Says whose weight was refused."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"blockscale: {layer}: {error}") from None


@dataclasses.dataclass(frozen=True)
class DenseScheme:
    """The names of a checkpoint's FP4 parameters, as they are loaded."""

    format: str
    codes: str
    global_scale: str | None = None  # one for each of the layers that the engine has joined
    divides: bool = False

    def row_scales(self, layer: Any) -> Tensor | None:
        if self.global_scale is None:
            return None
        scale: Tensor = getattr(layer, self.global_scale).data
        widths = torch.tensor(layer.logical_widths, device=scale.device)
        return (scale.reciprocal() if self.divides else scale).repeat_interleave(widths)


class EngineWeight:
    """`codes` and `scales` name the parameters. It keeps no tensor of theirs."""

    def __init__(
        self, format: str, codes: str, scales: str, input_format: str, gate_up: str | None = None
    ) -> None:
        self.format = format
        self.input_format = input_format
        self._names = (codes, scales)
        self._gate_up = gate_up
        self._shapes: list[Tensor] = []  # the codes and scales as loaded, on the meta device
        self._ones: Tensor | None = None  # FP8's global scales. Graphs hold it; sleep may wipe it.

    def _parameters(self, layer: torch.nn.Module) -> list[Tensor]:
        return [getattr(layer, name) for name in self._names]

    def is_packed(self, layer: torch.nn.Module) -> bool:
        return bool(self._shapes) and self._parameters(layer)[0].dim() < self._shapes[0].dim()

    def plain(self, layer: torch.nn.Module, global_scale: Tensor | None = None) -> bs.QTensor:
        """The weight as it was loaded, until it is packed."""
        codes, scales = self._parameters(layer)
        block = FP8_BLOCK if self.format == "fp8" else None
        return bs.QTensor(self.format, codes.data, scales.data, global_scale, block)

    def pack(self, layer: torch.nn.Module, global_scale: Tensor | None = None) -> None:
        """After a load. A reload keeps the input format, which captured graphs rely on."""
        w = self.plain(layer, global_scale)
        packed = bs.pack(
            w[:1] if self.format == "fp8" else w,
            input_format=self.input_format,
            gate_up=self._gate_up,
        )
        self._spec, self.input_format = packed.spec, packed.input_format
        if self.format == "fp8":
            ones = packed.tensors["global_scale"].repeat(len(w), 1)
            self._ones = ones if self._ones is None else self._ones.copy_(ones)
            return
        codes, scales = self._parameters(layer)
        self._shapes = [torch.empty_like(each.data, device="meta") for each in (codes, scales)]
        blob, start = packed.tensors["bytes"], codes.numel()
        if codes.untyped_storage().data_ptr() == scales.untyped_storage().data_ptr():
            blob = codes.data.view(torch.uint8).as_strided(blob.shape, blob.stride()).copy_(blob)
        codes.data, scales.data = blob, blob.view(-1)[start:start]

    def unpack(self, layer: torch.nn.Module) -> None:
        """Before a reload, which may leave some tensors as they were."""
        if not self.is_packed(layer):
            return
        parameters, w = self._parameters(layer), self.packed(layer).unpack()
        memory = parameters[0].data.view(-1)
        for parameter, like, values in zip(
            parameters, self._shapes, (w.data, w.scales), strict=True
        ):
            place, memory = memory[: like.numel()], memory[like.numel() :]
            parameter.data = place.view(like.shape).copy_(values.view(torch.uint8)).view(like.dtype)

    def packed(self, layer: torch.nn.Module) -> bs.PackedWeight:
        codes, scales = self._parameters(layer)
        if self._ones is not None:
            tensors = {
                "bytes": codes.view(torch.uint8).flatten(1),
                "scales": scales.view(torch.int32),
                "global_scale": self._ones,
            }
            return bs.PackedWeight(self._spec, tensors)
        if not self.is_packed(layer):
            raise RuntimeError("blockscale: the weights are not packed; their load has not ended")
        return bs.PackedWeight(self._spec, {"bytes": codes})
