"""Which part of a transformers model each tensor of a checkpoint belongs to."""

import collections
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from blockscale.checkpoint._experts import SEPARATE, StoredExperts, bias_name, layer_of
from blockscale.checkpoint._formats import FLOATS, UNUSED, Stored, describe, modules
from blockscale.checkpoint._shard import DTYPES
from blockscale.checkpoint._tensors import Tensors
from blockscale.hf._config import empty_model
from blockscale.hf._originals import (
    EXPERT_PARAMETERS,
    expert_parameters,
    expert_sizes,
    has_bias,
    has_gate,
    is_experts,
    is_linear,
)
from blockscale.hf._read_directly import layers_read_directly

_REARRANGING = {"MergeModulelist", "Concatenate", "Transpose"}


class Place(NamedTuple):
    """A parameter of the model, and what transformers does to the tensors that go into it."""

    key: str
    operations: list[Any]

    @property
    def module(self) -> str:
        return self.key.rpartition(".")[0]

    def does_only(self, *names: str) -> bool:
        return all(type(operation).__name__ in names for operation in self.operations)

    def transposes(self, shape: tuple[int, ...], expected: tuple[int, ...]) -> bool:
        """For one that does only that. Some do it only to a tensor that would not fit."""
        return any(
            not getattr(op, "check_dims", False) or shape != expected for op in self.operations
        )


class Stack(NamedTuple):
    """An unquantized tensor that is one of an expert layer's parameters."""

    name: str
    is_transposed: bool  # from the parameter


class Matching:
    """It reads only headers, and `model` is on the meta device."""

    def __init__(
        self,
        tensors: Tensors,
        config: PreTrainedConfig,
        key_mapping: Mapping[str, str] | None = None,
    ) -> None:
        self.tensors = tensors
        self.model = empty_model(tensors, config)
        self._parameters = self.model.state_dict()
        rules = get_model_conversion_mapping(self.model, dict(key_mapping or {}))
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._read_directly = layers_read_directly(self.model)

        # All weights by their data's name, and the model's layer for those that have one.
        self.weights: dict[str, Stored] = {}
        self.layers: dict[str, str] = {}
        # The checkpoint's name for each expert layer that it holds in matrices or quantized.
        self.parents: dict[str, str] = {}
        self._match_weights()
        scales = {name for stored in self.weights.values() for name in stored.tensors[1:]}
        # The tensors that are more than an aid to another.
        self.names = [
            name
            for name in tensors
            if name not in scales and not (name.endswith(UNUSED) and self.place(name) is None)
        ]
        self.stacks: dict[str, dict[str, Stack]] = {}  # by layer, then parameter
        self._values: collections.Counter[str] = collections.Counter()
        self._merged: dict[str, str] = {}  # a parameter of many tensors, and one of those
        self._found: set[str] = set()
        for name in self.names:
            if self.layers.get(name) not in self.parents:
                self._match_tensor(name)

    def dtype(self) -> torch.dtype:
        """The config's, or else that of the largest unquantized tensor."""
        if isinstance(self.model.config.dtype, torch.dtype):
            return self.model.config.dtype
        headers = [h for h in map(self.tensors.header, self.names) if h.dtype in FLOATS]
        largest = max(headers, key=lambda header: math.prod(header.shape), default=None)
        dtype: torch.dtype = DTYPES[largest.dtype if largest else "BF16"]
        return dtype

    def stored_names(self) -> dict[str, list[str]]:
        """The checkpoint's names for each layer that can be read from it by itself."""
        names = collections.defaultdict(list)
        for data, layer in self.layers.items():
            names[layer].append(self.weights[data].module)
        for layer, stacks in self.stacks.items():
            if set(expert_parameters(self.model.get_submodule(layer))[:2]) <= stacks.keys():
                names[layer] += [stack.name for stack in stacks.values()]
        return dict(names)

    def place(self, name: str) -> Place | None:
        stored = self.weights.get(name)
        name = f"{stored.module}.weight" if stored and stored.format else name
        prefix = self.model.base_model_prefix
        for renamings, converters in ((self._renamings, self._converters), ([], [])):
            key, pattern = rename_source_key(name, renamings, converters, prefix, self._parameters)
            if key in self._parameters:
                rules = (rule for rule in converters if pattern in rule.source_patterns)
                return Place(key, next((rule.operations for rule in rules), []))
        return None

    def check_complete(self) -> None:
        """transformers would fill what is missing with random numbers."""
        found, tied = self._found, self.model.all_tied_weights_keys
        optional = self.model._keys_to_ignore_on_load_missing or ()
        # A rule that splits a tensor names only its first part.
        optional = [*optional, *(p for rule in self._converters for p in rule.target_patterns[1:])]
        missing = [
            key
            for key in self._parameters
            if key not in found
            and not (key.rpartition(".")[0] in self.parents and key.endswith(EXPERT_PARAMETERS))
            and tied.get(key) not in found
            and not any(source == key and twin in found for twin, source in tied.items())
            and not any(re.search(pattern, key) for pattern in optional)
        ]
        if missing:
            self.tensors.files.check_whole_series()
            more = f", like {len(missing) - 1} more" if len(missing) > 1 else ""
            raise self.tensors.error(missing[0], f"the model needs it, but it is missing{more}")
        for key, name in self._merged.items():
            if self._values[key] != self._parameters[key].numel():
                shape = list(self._parameters[key].shape)
                cause = f"its tensors hold {self._values[key]} values"
                raise self.tensors.error(
                    name, f"the config gives {key} the shape {shape}, but {cause}"
                )
        for layer, parent in self.parents.items():
            experts = StoredExperts(self.tensors, parent)
            experts.check_present()
            module = self.model.get_submodule(layer)
            if experts.has_gate != has_gate(module):
                cause = (
                    "no gate, but it has one" if experts.has_gate else "a gate, but it is missing"
                )
                raise self.tensors.error(parent, f"the config gives {layer} {cause}")
            count = expert_sizes(module)[0]
            if experts.count != count:
                cause = f"the config gives {layer} {count} experts, got {experts.count}"
                raise self.tensors.error(parent, cause)

    def _match_weights(self) -> None:
        expert_layers: dict[str | None, str | None] = {None: None}
        for module in modules(self.tensors):
            stored = describe(self.tensors, module)
            self.weights[stored.data] = stored
            parent = layer_of(stored)
            if parent not in expert_layers:
                expert_layers[parent] = self._experts_of(parent or "", stored)
            if layer := expert_layers[parent]:
                self._check_expert(stored, layer)
                self.parents[layer], self.layers[stored.data] = parent or "", layer
            elif layer := self._linear_of(stored):
                self.layers[stored.data] = layer

    def _experts_of(self, parent: str, stored: Stored) -> str | None:
        place = self.place(f"{parent}.gate_up_proj") or self.place(f"{parent}.up_proj")
        # Its matrices may be gathered in another way, such as into two layers.
        own = self.place(stored.data)
        if place is None or (own and not own.does_only(*_REARRANGING)):
            return None
        return place.module if is_experts(self.model.get_submodule(place.module)) else None

    def _check_expert(self, stored: Stored, layer: str) -> None:
        module = self.model.get_submodule(layer)
        count, hidden, width = expert_sizes(module)
        is_down = stored.module.endswith(tuple(names[2] for names in SEPARATE))
        is_stack = stored.data.endswith("blocks")
        shape = (hidden, width) if is_down else (width * (1 + is_stack), hidden)
        self._check_shape(stored.data, stored.shape, layer, (count,) * is_stack + shape)
        if (bias_name(stored) in self.tensors) != has_bias(module):
            cause = f"the config gives {layer} {'a' if has_bias(module) else 'no'} bias"
            raise self.tensors.error(bias_name(stored), cause, beside=stored.data)

    def _linear_of(self, stored: Stored) -> str | None:
        place = self.place(stored.data)
        if place is None or place.operations or place.module in self._read_directly:
            return None
        is_weight = place.key.endswith(".weight")
        return (
            place.module
            if is_weight and is_linear(self.model.get_submodule(place.module))
            else None
        )

    def _match_tensor(self, name: str) -> None:
        """transformers would cast codes to floats, and checks no shapes under a quantizer."""
        place = self.place(name)
        if place is None or place.module in self.parents:
            if place is not None and not place.key.endswith(EXPERT_PARAMETERS):
                self._found.add(place.key)
            return
        self._found.add(place.key)
        stored, header = self.weights.get(name), self.tensors.header(name)
        is_quantized = stored is not None and stored.format is not None
        parameter, shape = self._parameters[place.key], stored.shape if stored else header.shape
        if parameter.is_floating_point() and not is_quantized and header.dtype not in FLOATS:
            raise self.tensors.error(name, f"is {header}, in a layout that is not supported")
        expected, last = tuple(parameter.shape), place.key.rpartition(".")[2]
        is_stack = last in EXPERT_PARAMETERS and is_experts(self.model.get_submodule(place.module))
        if is_stack and not is_quantized and place.does_only("Transpose"):
            is_transposed = place.transposes(shape, expected)
            if is_transposed:
                expected = (*expected[:-2], expected[-1], expected[-2])
            self._check_shape(name, shape, place.key, expected)
            self.stacks.setdefault(place.module, {})[last] = Stack(name, is_transposed)
        elif not place.operations:
            self._check_shape(name, shape, place.key, expected)
        elif place.does_only(*_REARRANGING):
            self._values[place.key] += math.prod(shape)
            self._merged[place.key] = name

    def _check_shape(
        self, name: str, shape: tuple[int, ...], subject: str, expected: tuple[int, ...]
    ) -> None:
        if shape != expected:
            cause = f"the config gives {subject} the shape {list(expected)}, got {list(shape)}"
            raise self.tensors.error(name, cause)
