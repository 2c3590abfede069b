"""Builds an expert layer one expert at a time, so that it takes little more than its own memory."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

import blockscale as bs


@dataclasses.dataclass
class Expert:
    gate_up: "bs.QTensor"
    down: "bs.QTensor"
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    layout: str | None = "halves"  # None without a gate


class UnfitExpertError(ValueError):
    def __init__(self, expert: int, projection: str, cause: object) -> None:
        super().__init__(f"{projection} of expert {expert}: {cause}")
        self.expert, self.projection, self.cause = expert, projection, cause


def with_scales_for_each_row(w: "bs.QTensor") -> "bs.QTensor":
    """The same values, for an FP8 matrix that is to be cut or joined inside a block."""
    scales = w.scales.float().repeat_interleave(w.block[0], 0)[: w.shape[0]]
    return bs.QTensor(w.format, w.data, scales, w.global_scale, (1, w.block[1]))


def under_row_scales(data: Tensor, scales: Tensor) -> "bs.QTensor":
    """FP8 with one scale, or one a row. As global scales over ones, they keep the tuned kernel."""
    blocks = (-(-size // 128) for size in data.shape[-2:])
    ones = data.new_ones(*data.shape[:-2], *blocks, dtype=torch.float32)
    return bs.QTensor("fp8", data, ones, scales, (128, 128))


def row_scales(w: "bs.QTensor") -> Tensor | None:
    """The inverse of `under_row_scales`, if that made this matrix."""
    if w.format != "fp8" or w.global_scale is None or not bool((w.scales.float() == 1).all()):
        return None
    return w.global_scale.expand(w.shape[0])


def cut_rows(w: "bs.QTensor", rows: slice) -> "bs.QTensor":
    scales = row_scales(w)
    return w[rows] if scales is None else under_row_scales(w.data[rows], scales[rows])


def join_gate_and_up(gate: "bs.QTensor", up: "bs.QTensor") -> "bs.QTensor":
    if gate.shape[0] % gate.block[0] == 0:
        return bs.QTensor.cat([gate, up])
    joined = bs.QTensor.cat(map(with_scales_for_each_row, (gate, up)))
    scales = row_scales(joined)
    return joined if scales is None else under_row_scales(joined.data, scales)


def stack_experts(
    read: Callable[[int], Expert],
    experts: range,
    device: torch.device,
    input_format: str | None,
    activation: "bs.Activation",
) -> "bs.Experts":
    if input_format == "fastest":
        try:
            return stack_experts(read, experts, device, "fp8", activation)
        except UnfitExpertError:
            input_format = "bf16"
    first = read(experts[0] if experts else 0)
    layouts = {"gate_up": first.layout, "down": None}
    weights: dict[str, bs.PackedWeight] = {}
    biases: dict[str, Tensor] = {}
    for place, number in enumerate(experts or [0]):
        expert = first if place == 0 else read(number)
        for name, layout in layouts.items():
            w, bias = getattr(expert, name), getattr(expert, f"{name}_bias")
            try:
                _check_alike(w, bias, getattr(first, name), getattr(first, f"{name}_bias"))
                packed = bs.pack(w.to(device), input_format=input_format, gate_up=layout)
                if place == 0:
                    room = {
                        k: t.new_empty(len(experts), *t.shape) for k, t in packed.tensors.items()
                    }
                    weights[name] = bs.PackedWeight(packed.spec, room)
                    if bias is not None:
                        biases[name] = bias.new_empty(len(experts), len(bias), device=device)
                elif packed.spec != weights[name].spec:
                    raise ValueError("its scales must have the first expert's type")
            except ValueError as error:
                raise UnfitExpertError(number, name, error) from None
            for key, tensor in packed.tensors.items():
                weights[name].tensors[key][place : place + 1] = tensor
            if bias is not None:
                biases[name][place : place + 1] = bias.to(device)
    return bs.Experts(
        weights["gate_up"],
        weights["down"],
        activation=activation,
        gate_up_bias=biases.get("gate_up"),
        down_bias=biases.get("down"),
        first_expert=experts.start,
    )


def _check_alike(
    w: "bs.QTensor", bias: Tensor | None, first: "bs.QTensor", first_bias: Tensor | None
) -> None:
    if (w.format, w.block, w.shape) != (first.format, first.block, first.shape):
        raise ValueError(f"must be like the first expert's {first}, got {w}")
    if (bias is None) != (first_bias is None):
        raise ValueError("all experts or none must have a bias")
    if bias is not None and bias.shape != w.shape[:1]:
        raise ValueError(f"its bias must have shape {list(w.shape[:1])}, got {list(bias.shape)}")
