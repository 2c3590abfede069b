"""Which part of a transformers model each tensor of a checkpoint belongs to."""

import copy
import json
import re
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from blockscale.checkpoint._experts import SEPARATE, StoredExperts, layer_of
from blockscale.checkpoint._files import CONFIG
from blockscale.checkpoint._formats import FLOATS, UNUSED, Stored, describe, modules
from blockscale.checkpoint._tensors import Tensors
from blockscale.hf._originals import is_experts, is_linear

_DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def unquantized_settings(tensors: Tensors) -> dict[str, Any]:
    """The config, without what it says of quantization."""
    path = tensors.files.folder / CONFIG
    if not tensors.config:
        raise ValueError(f"{path}: the file is missing or empty, and a model needs it")
    if re.search(r'"location": "(?!weight_)', json.dumps(tensors.setting("quantization_config"))):
        raise ValueError(f"{path}: transforms of activations are not supported")
    settings = copy.deepcopy(tensors.config)
    for part in (settings, settings.get("text_config") or {}):
        for key in ("quantization_config", "compression_config", "expert_dtype"):
            part.pop(key, None)
    return settings


def read_config(tensors: Tensors, options: dict[str, Any]) -> PreTrainedConfig:
    """Takes the options that override the config's settings out of `options`."""
    path, settings = tensors.files.folder / CONFIG, unquantized_settings(tensors)
    kind = settings.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"{path}: transformers {transformers.__version__} has no model_type {kind!r}, and a "
            "checkpoint's own code is never run"
        )
    config_class = transformers.CONFIG_MAPPING[kind]
    try:
        config: PreTrainedConfig = config_class.from_dict(copy.deepcopy(settings))
        keys = [key for key in options if "dtype" not in key and hasattr(config, key)]
        config = config_class.from_dict(settings | {key: options.pop(key) for key in keys})
    except Exception as error:  # configs raise errors of many types
        raise ValueError(f"{path}: transformers refuses it: {error}") from error
    return config


def model_class_of(config: PreTrainedConfig) -> type[PreTrainedModel]:
    named = getattr(transformers, (config.architectures or ["none"])[0], None)
    if isinstance(named, type) and issubclass(named, PreTrainedModel):
        return named
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(f"transformers has no class for the architecture {config.architectures}")
    found: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    return found  # type: ignore[no-any-return]


def projection_names(model: PreTrainedModel) -> tuple[str, str, str]:
    """What this kind of model's checkpoints call an expert's gate, up and down."""
    patterns = (p for rule in get_model_conversion_mapping(model) for p in rule.source_patterns)
    return SEPARATE[any(re.search(r"experts.*\.w1", pattern) for pattern in patterns)]


class Matching:
    """It reads only headers, and `model` is on the meta device."""

    def __init__(
        self,
        tensors: Tensors,
        config: PreTrainedConfig,
        key_mapping: Mapping[str, str] | None = None,
    ) -> None:
        self.tensors = tensors
        with torch.device("meta"):
            self.model = model_class_of(config)(copy.deepcopy(config))
        self._parameters = self.model.state_dict()
        rules = get_model_conversion_mapping(self.model, dict(key_mapping or {}))
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]

        # All weights by their data's name, and the model's layer for those that have one.
        self.weights: dict[str, Stored] = {}
        self.layers: dict[str, str] = {}
        expert_layers: dict[str | None, str | None] = {None: None}
        for module in modules(tensors):
            stored = describe(tensors, module)
            self.weights[stored.data] = stored
            parent = layer_of(stored)
            if parent not in expert_layers:
                expert_layers[parent] = self.experts_of(f"{parent}.gate_up_proj")
            if layer := expert_layers[parent] or self._linear_of(stored):
                self.layers[stored.data] = layer
        scales = {name for stored in self.weights.values() for name in stored.tensors[1:]}
        # The tensors that are more than an aid to another.
        self.names = [
            name
            for name in tensors
            if name not in scales and not (name.endswith(UNUSED) and self.parameter(name) is None)
        ]
        for name in self.names:
            if name not in self.layers:
                self._check(name)

    def dtype(self) -> torch.dtype:
        """The config's, or else that of the largest unquantized tensor."""
        if isinstance(self.model.config.dtype, torch.dtype):
            return self.model.config.dtype
        headers = [h for h in map(self.tensors.header, self.names) if h.dtype in FLOATS]
        largest = max(headers, key=lambda h: torch.Size(h.shape).numel(), default=None)
        dtype: torch.dtype = getattr(torch, _DTYPES[largest.dtype if largest else "BF16"])
        return dtype

    def parameter(self, name: str) -> str | None:
        """The model's name for a tensor that it takes as it is."""
        key, is_converted = self._rename(name)
        return None if is_converted else key

    def experts_of(self, name: str) -> str | None:
        """The model's expert layer, if this names one of its fused parameters."""
        layer = (self.parameter(name) or "").rpartition(".")[0]
        return layer if is_experts(self.model.get_submodule(layer)) else None

    def check_complete(self) -> None:
        """transformers would fill what is missing with random numbers."""
        filled = {name for name, module in self.model.named_modules() if is_experts(module)}
        filled &= set(self.layers.values())
        others = (name for name in self.names if self.layers.get(name) not in filled)
        found = {self._rename(self._as_unquantized(name))[0] or "" for name in others}
        tied = self.model.all_tied_weights_keys
        optional = self.model._keys_to_ignore_on_load_missing or ()
        # A rule that splits a tensor names only its first part.
        optional = [*optional, *(p for rule in self._converters for p in rule.target_patterns[1:])]
        missing = [
            key
            for key in self._parameters
            if key not in found
            and key.rpartition(".")[0] not in filled
            and tied.get(key) not in found
            and not any(source == key and twin in found for twin, source in tied.items())
            and not any(re.search(pattern, key) for pattern in optional)
        ]
        if missing:
            more = f", like {len(missing) - 1} more" if len(missing) > 1 else ""
            raise self.tensors.error(missing[0], f"the model needs it, but it is missing{more}")
        samples = {layer: data for data, layer in self.layers.items() if layer in filled}
        for data in samples.values():
            StoredExperts(self.tensors, layer_of(self.weights[data]) or "").check_present()

    def _as_unquantized(self, name: str) -> str:
        stored = self.weights.get(name)
        return f"{stored.module}.weight" if stored and stored.format else name

    def _linear_of(self, stored: Stored) -> str | None:
        key = self.parameter(f"{stored.module}.weight")
        if key is None or not is_linear(self.model.get_submodule(key.rpartition(".")[0])):
            return None
        self._check_shape(stored.data, stored.shape, key)
        return key.rpartition(".")[0]

    def _rename(self, name: str) -> tuple[str | None, bool]:
        prefix = self.model.base_model_prefix
        for renamings, converters in ((self._renamings, self._converters), ([], [])):
            key, pattern = rename_source_key(name, renamings, converters, prefix, self._parameters)
            if key in self._parameters:
                return key, pattern is not None
        return None, False

    def _check(self, name: str) -> None:
        """transformers would cast codes to floats, and checks no shapes under a quantizer."""
        stored, header = self.weights.get(name), self.tensors.header(name)
        is_quantized = stored is not None and stored.format is not None
        key, is_converted = self._rename(self._as_unquantized(name))
        if key is None:
            return
        is_float = is_quantized or header.dtype in FLOATS
        if self._parameters[key].is_floating_point() and not is_float:
            raise self.tensors.error(name, f"is {header}, in a layout that is not supported")
        if not is_converted:
            self._check_shape(name, stored.shape if stored else header.shape, key)

    def _check_shape(self, name: str, shape: tuple[int, ...], key: str) -> None:
        expected = list(self._parameters[key].shape)
        if list(shape) != expected:
            cause = f"the config gives {key} the shape {expected}, got {list(shape)}"
            raise self.tensors.error(name, cause)
