"""Reads a checkpoint's expert layer as floats, one expert at a time, whatever its layout."""

from typing import Any

import torch
from torch import Tensor

from blockscale.checkpoint._experts import StoredExperts, bias_name
from blockscale.checkpoint._recipes import checked_amax
from blockscale.checkpoint._weights import read_floats
from blockscale.hf._matching import Matching
from blockscale.hf._originals import (
    ExpertValues,
    expert_parameters,
    expert_sizes,
    has_bias,
    is_transposed,
    join_rows,
    projection_names,
    split_rows,
)


class ExpertSource:
    parent: str  # the checkpoint's name for the layer
    projections: tuple[str, ...]
    names: list[str]  # of its weights' data, and its biases

    def __init__(self, matching: Matching, layer: str, device: torch.device) -> None:
        self._matching, self._tensors, self._device = matching, matching.tensors, device
        self._module: Any = matching.model.get_submodule(layer)
        self._stacks = {} if layer in matching.parents else matching.stacks[layer]
        self._stored = None
        if self._stacks:
            self.names = [stack.name for stack in self._stacks.values()]
            parent, _, last = self._stacks["down_proj"].name.rpartition(".")
            self.parent = parent if last == "down_proj" and parent.endswith("experts") else layer
        else:
            self.parent = matching.parents[layer]
            self._stored = StoredExperts(self._tensors, self.parent)
            count = 1 if self._stored.is_stacked else self._stored.count
            parts = [part for expert in range(count) for part in self._stored.parts(expert)]
            self.names = [name for part in parts for name in (part.data, bias_name(part))]
        is_separate = self._stored is not None and not self._stored.is_stacked
        self.projections = (
            self._stored.projections
            if self._stored and is_separate
            else projection_names(matching.model)
        )

    def read(self, expert: int) -> ExpertValues:
        found = self._from_stacks(expert) if self._stacks else self._from_parts(expert)
        for name, weight, _ in found:
            try:
                checked_amax(weight)
            except ValueError as error:
                raise self._tensors.error(name, error) from None
        weights, biases = [w for _, w, _ in found], [bias for _, _, bias in found]
        if len(found) == 2:
            weights = [*split_rows(self._module, weights[0]), weights[1]]
            halves = (
                [None] * (len(weights) - 1)
                if biases[0] is None
                else split_rows(self._module, biases[0])
            )
            biases = [*halves, biases[1]]
        return weights, biases

    def parameter_names(self) -> tuple[str, ...]:
        return expert_parameters(self._module)[: 4 if has_bias(self._module) else 2]

    def parameter(self, name: str) -> Tensor:
        """As transformers takes it from a checkpoint."""
        stack = []
        for expert in range(expert_sizes(self._module)[0]):
            parts: list[Any] = self.read(expert)[name.endswith("bias")]
            is_down = name.startswith("down")
            stack.append(parts[-1] if is_down else join_rows(self._module, *parts[:-1]))
        tensor, place = torch.stack(stack), self._matching.place(f"{self.parent}.{name}")
        is_turned = place is not None and place.transposes((), ())
        is_matrix = tensor.dim() == 3
        return (
            tensor.mT.contiguous()
            if is_matrix and is_transposed(self._module) != is_turned
            else tensor
        )

    def _from_stacks(self, expert: int) -> list[tuple[str, Tensor, Tensor | None]]:
        found = []
        for key in expert_parameters(self._module)[:2]:
            stack, biases = self._stacks[key], self._stacks.get(f"{key}_bias")
            rows = self._tensors.read(stack.name, expert).to(self._device)
            rows = rows.T if stack.is_transposed != is_transposed(self._module) else rows
            found.append(
                (stack.name, rows, self._tensors.read(biases.name, expert) if biases else None)
            )
        return found

    def _from_parts(self, expert: int) -> list[tuple[str, Tensor, Tensor | None]]:
        assert self._stored is not None
        tensors, index = self._tensors, expert if self._stored.is_stacked else None
        found = []
        for part in self._stored.parts(expert):
            rows = read_floats(tensors, part, self._device, index)
            bias = tensors.read(bias_name(part), index) if bias_name(part) in tensors else None
            found.append((part.data, rows, bias))
        return found
