"""An engine's expert layer on `moe`. Both engines call its projections w13 and w2."""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor

import blockscale as bs
from blockscale.compat._engine_weight import EngineWeight


@dataclasses.dataclass(frozen=True)
class Scheme:
    """A checkpoint's format, and the names of its parameters after the projection's."""

    format: str
    codes: str = "weight"
    scales: str = "weight_scale"
    global_scale: str | None = None  # [E], or [E, 2] for gate and up
    divides: bool = False  # by the global scale
    bias: str = "bias"  # if the layer has any


class Gating(NamedTuple):
    activation: bs.Activation
    gate_up: str | None  # the order of the first projection's rows, as for `pack`


class EngineExperts:
    """`gate_up` is the order of w13's rows, as for `pack`. It is None if there is no gate."""

    def __init__(self, scheme: Scheme, input_format: str, gate_up: str | None = "halves") -> None:
        self.scheme = scheme
        self.gate_up = gate_up
        self.weights = {
            name: EngineWeight(
                scheme.format,
                f"{name}_{scheme.codes}",
                f"{name}_{scheme.scales}",
                input_format,
                order,
            )
            for name, order in (("w13", gate_up), ("w2", None))
        }

    def _global_scale(self, layer: torch.nn.Module, name: str) -> Tensor | None:
        if self.scheme.global_scale is None:
            return None
        scale = layer.get_parameter(f"{name}_{self.scheme.global_scale}").data
        scale = scale.reciprocal() if self.scheme.divides else scale
        if scale.dim() == 1:
            return scale
        if self.gate_up is None:  # an engine may leave room for a gate's
            return scale[:, 0].contiguous()
        width = layer.get_parameter(f"{name}_{self.scheme.codes}").shape[1] // 2
        is_halves = self.gate_up == "halves"
        return scale.repeat_interleave(width, 1) if is_halves else scale.repeat(1, width)

    def plain(self, layer: torch.nn.Module) -> list[bs.QTensor]:
        """Gate and up, then down, as they were loaded, until they are packed."""
        return [w.plain(layer, self._global_scale(layer, name)) for name, w in self.weights.items()]

    def pack(self, layer: torch.nn.Module) -> None:
        for name, w in self.weights.items():
            if not w.is_packed(layer):
                w.pack(layer, self._global_scale(layer, name))

    def unpack(self, layer: torch.nn.Module) -> None:
        for w in self.weights.values():
            w.unpack(layer)

    def packed(self, layer: torch.nn.Module) -> list[bs.PackedWeight]:
        return [w.packed(layer) for w in self.weights.values()]

    def biases(self, layer: torch.nn.Module) -> dict[str, Any]:
        return {
            "gate_up_bias": getattr(layer, f"w13_{self.scheme.bias}", None),
            "down_bias": getattr(layer, f"w2_{self.scheme.bias}", None),
        }

    def run(
        self,
        layer: torch.nn.Module,
        x: Tensor | bs.QTensor,
        weights: Tensor,
        ids: Tensor,
        activation: bs.Activation,
        **options: Any,
    ) -> Tensor:
        gate_up, down = self.packed(layer)
        options |= self.biases(layer)
        return bs.moe(x, gate_up, down, weights, ids, activation=activation, **options)

    def run_masked(
        self,
        layer: torch.nn.Module,
        x: Tensor | bs.QTensor,
        counts: Tensor,
        activation: bs.Activation,
        **options: Any,
    ) -> Tensor:
        gate_up, down = self.packed(layer)
        options |= self.biases(layer)
        return bs.masked_moe(x, gate_up, down, counts, activation=activation, **options)
