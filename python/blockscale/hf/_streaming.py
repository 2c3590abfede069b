"""Calibrates a checkpoint that need not fit in memory: a matrix is read when its turn comes."""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from blockscale.checkpoint._formats import Stored
from blockscale.checkpoint._weights import read_floats
from blockscale.hf._calibration import Observations, Track, calibrate
from blockscale.hf._config import read_config
from blockscale.hf._load import StoredLayers, build_model, leave_out
from blockscale.hf._matching import Matching
from blockscale.hf._originals import EXPERT_PARAMETERS, expert_sizes, has_plain_experts, is_experts
from blockscale.hf._sources import ExpertSource


def calibrate_checkpoint(
    matching: Matching, layers: Collection[str], windows: Tensor, device: torch.device, track: Track
) -> Observations:
    streamed = _StreamedLayers(matching, device)
    model = build_model(matching, read_config(matching.tensors, {}), streamed, {})
    model.to(device)
    streamed.attach(model)
    experts = {
        name: (expert_sizes(matching.model.get_submodule(name))[0], source.read)
        for name, source in streamed.experts.items()
    }
    return calibrate(model, layers, experts, windows, track)


class _StreamedLayers(StoredLayers):
    def __init__(self, matching: Matching, device: torch.device) -> None:
        model, tied = matching.model, matching.model.all_tied_weights_keys
        shared = {key.rpartition(".")[0] for key in (*tied.keys(), *tied.values())}
        self._target = device
        self._linears = {
            layer: matching.weights[data]
            for data, layer in matching.layers.items()
            if layer not in shared and not is_experts(model.get_submodule(layer))
        }
        self.experts = {
            layer: ExpertSource(matching, layer, device)
            for layer in matching.stored_names()
            if has_plain_experts(model.get_submodule(layer))
        }
        super().__init__(matching, None, skipped={*self._linears, *self.experts})

    def is_needed(self) -> bool:
        return True

    def taken_names(self) -> set[str]:
        names = {name for source in self.experts.values() for name in source.names}
        return super().taken_names() | names | {stored.data for stored in self._linears.values()}

    def make_room(self, model: PreTrainedModel) -> None:
        super().make_room(model)
        for name in self._linears:
            leave_out(model.get_submodule(name), ["weight"])
        for name in self.experts:
            leave_out(model.get_submodule(name), EXPERT_PARAMETERS)

    def attach(self, model: PreTrainedModel) -> None:
        for name, stored in self._linears.items():
            module = model.get_submodule(name)
            self._drop(stored, module)
            module.register_forward_pre_hook(partial(self._read, stored))
            module.register_forward_hook(partial(self._drop, stored))

    def _read(self, stored: Stored, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        module.weight = read_floats(self._tensors, stored, self._target).to(inputs[0].dtype)

    def _drop(self, stored: Stored, module: nn.Module, *_: Any) -> None:
        """A model's code may still ask for the weight's shape and device."""
        module.weight = torch.zeros((), device=self._target).expand(stored.shape)
