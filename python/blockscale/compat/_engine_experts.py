"""An engine's FP4 expert layer on `moe`. Both engines call its projections w13 and w2.

Packed bytes take the place of the codes in the layer's own parameter, where load balancing finds
them. To reload, an engine wants that parameter and the scales' in the checkpoint's shapes, and the
packed bytes at the same address afterwards. So those shapes are laid over the packed bytes' memory,
and between reloads the scales' parameter is an empty view of where they would start.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from blockscale._activation import SwiGLU
from blockscale._moe import moe
from blockscale._pack import PackedWeight, Spec, pack
from blockscale._qtensor import QTensor, plain

_PROJECTIONS = ("w13", "w2")


def not_run(what: str) -> NotImplementedError:
    return NotImplementedError(
        f"blockscale: the plug-in does not run {what}; unset BLOCKSCALE_EXPERTS"
    )


@dataclasses.dataclass(frozen=True)
class Scheme:
    """A checkpoint's format, and the names of its parameters after the projection's."""

    format: str
    codes: str = "weight"
    scales: str = "weight_scale"
    global_scale: str | None = None  # [E], or [E, 2] for gate and up
    divides: bool = False  # by the global scale


class EngineExperts:
    def __init__(self, scheme: Scheme, input_format: str) -> None:
        self._scheme = scheme
        self._input_format = input_format
        self._specs: dict[str, Spec] = {}
        self._plain: dict[str, list[Tensor]] = {}  # codes and scales, on the meta device

    def _parameters(self, layer: torch.nn.Module, name: str) -> list[Tensor]:
        return [
            layer.get_parameter(f"{name}_{part}")
            for part in (self._scheme.codes, self._scheme.scales)
        ]

    def _global_scale(self, layer: torch.nn.Module, name: str, rows: int) -> Tensor | None:
        if self._scheme.global_scale is None:
            return None
        scale = layer.get_parameter(f"{name}_{self._scheme.global_scale}").data
        scale = scale.reciprocal() if self._scheme.divides else scale
        return scale.repeat_interleave(rows // 2, 1) if scale.dim() == 2 else scale

    def _packed(self, layer: torch.nn.Module, name: str) -> PackedWeight:
        codes = getattr(layer, f"{name}_{self._scheme.codes}")
        if codes.dim() != 2:
            raise RuntimeError("blockscale: the experts are not packed; their load has not ended")
        return PackedWeight(self._specs[name], {"bytes": codes.data})

    def pack(self, layer: torch.nn.Module) -> None:
        """After a load. A reload keeps the input format, which captured graphs rely on."""
        for name in _PROJECTIONS:
            codes, scales = self._parameters(layer, name)
            if codes.dim() == 2:
                continue
            global_scale = self._global_scale(layer, name, codes.shape[1])
            packed = pack(
                QTensor(self._scheme.format, codes.data, scales.data, global_scale),
                input_format=self._specs[name].input_format
                if name in self._specs
                else self._input_format,
                gate_up="halves" if name == "w13" else None,
            )
            self._specs[name] = packed.spec
            self._plain[name] = [
                torch.empty_like(each.data, device="meta") for each in (codes, scales)
            ]
            blob, start = packed.tensors["bytes"], codes.numel()
            if codes.untyped_storage().data_ptr() == scales.untyped_storage().data_ptr():
                blob = plain(codes.data).as_strided(blob.shape, blob.stride()).copy_(blob)
            codes.data, scales.data = blob, blob.view(-1)[start:start]

    def unpack(self, layer: torch.nn.Module) -> None:
        """Before a reload, which may leave some tensors as they were."""
        for name, shapes in self._plain.items():
            parameters = self._parameters(layer, name)
            if parameters[0].dim() != 2:
                continue
            w, memory = self._packed(layer, name).unpack(), parameters[0].data.view(-1)
            for parameter, like, values in zip(parameters, shapes, (w.data, w.scales), strict=True):
                place, memory = memory[: like.numel()], memory[like.numel() :]
                parameter.data = place.view(like.shape).copy_(plain(values)).view(like.dtype)

    def run(
        self,
        layer: torch.nn.Module,
        x: Tensor,
        weights: Tensor,
        ids: Tensor,
        activation: SwiGLU,
        **options: Any,
    ) -> Tensor:
        gate_up, down = (self._packed(layer, name) for name in _PROJECTIONS)
        biases: dict[str, Any] = {
            "gate_up_bias": getattr(layer, "w13_bias", None),
            "down_bias": getattr(layer, "w2_bias", None),
        }
        return moe(x, gate_up, down, weights, ids, activation=activation, **biases, **options)
