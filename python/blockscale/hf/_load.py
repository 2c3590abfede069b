"""Opens a checkpoint as a transformers model.

transformers loads the unquantized tensors. Meanwhile each quantized layer holds one number that
counts as its whole size, so that device maps are right and accelerate has nothing to move. The
layers are read last, straight onto their devices.
"""

import collections
import math
import os
import warnings
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils.logging import tqdm

from blockscale.checkpoint._checkpoint import check_input_format
from blockscale.checkpoint._experts import StoredExperts, bias_name
from blockscale.checkpoint._files import Files
from blockscale.checkpoint._formats import Stored
from blockscale.checkpoint._tensors import Tensors
from blockscale.checkpoint._weights import read_weight
from blockscale.hf._config import read_config, read_generation_config
from blockscale.hf._layers import install_experts, mend_norms, replace_linear
from blockscale.hf._matching import Matching
from blockscale.hf._originals import activation_of, expert_parameters, is_experts
from blockscale.hf._quantizer import Config
from blockscale.hf._sources import ExpertSource

_FILE_OPTIONS = (
    "revision",
    "subfolder",
    "cache_dir",
    "token",
    "local_files_only",
    "force_download",
)
_REFUSED_OPTIONS = (
    "quantization_config",
    "experts_implementation",
    "state_dict",
    "gguf_file",
    "variant",
    "tp_plan",
    "distributed_config",
)


def load_model(
    source: str | os.PathLike[str], input_format: str | None, options: dict[str, Any]
) -> Any:
    check_input_format("hf.load", input_format)
    for name in _REFUSED_OPTIONS:
        if options.get(name) is not None:
            raise ValueError(f"hf.load: {name} is not supported, got {options[name]!r}")
    files = Files(source, **{name: options.pop(name) for name in _FILE_OPTIONS if name in options})
    tensors = Tensors(files)
    config = options.pop("config", None)
    if config is None:
        config = read_config(tensors, options)
    elif getattr(config, "quantization_config", None) is not None:
        config = type(config).from_dict({**config.to_dict(), "quantization_config": None})
    matching = Matching(tensors, config, options.get("key_mapping"))
    matching.check_complete()
    return build_model(matching, config, StoredLayers(matching, input_format), options)


def build_model(
    matching: Matching, config: PreTrainedConfig, layers: "StoredLayers", options: dict[str, Any]
) -> Any:
    config.dtype = matching.dtype()
    if layers.parts.keys() & {
        key.rpartition(".")[0] for key in matching.model.all_tied_weights_keys
    }:
        config.tie_word_embeddings = False
    if matching.model.can_generate() and "generation_config" not in options:
        options["generation_config"] = read_generation_config(matching.tensors)

    loaded: Any = type(matching.model).from_pretrained(
        None,
        config=config,
        state_dict=layers.other_tensors(),
        **{**options, "quantization_config": Config(layers) if layers.is_needed() else None},
    )
    model = loaded[0] if options.get("output_loading_info") else loaded
    mend_norms(model)
    model.name_or_path = model.config.name_or_path = matching.tensors.files.source
    # Saving then restores the checkpoint's names for the quantized layers too.
    model._weight_conversions = None
    return loaded


class _Unread:
    """A tensor that is read when transformers indexes it."""

    def __init__(self, read: Callable[[], Tensor]) -> None:
        self._read = read

    def __getitem__(self, index: Any) -> Tensor:
        return self._read()[index]


def leave_out(module: nn.Module, keys: Iterable[str]) -> None:
    """So that transformers neither loads nor misses these parameters."""
    for key in (key for key in keys if getattr(module, key, None) is not None):
        delattr(module, key)
        # Some models' initializers see it, and want a matrix.
        module.register_buffer(key, torch.empty(1, 1, device="meta"), persistent=False)


class StoredLayers:
    def __init__(
        self, matching: Matching, input_format: str | None, skipped: Collection[str] = ()
    ) -> None:
        self._matching, self._tensors = matching, matching.tensors
        self._input_format = input_format
        self._device_map: dict[str, Any] = {}
        self._sizes: dict[str, int] = {}
        found = collections.defaultdict(list)
        for data, layer in matching.layers.items():
            if layer not in skipped:
                found[layer].append(matching.weights[data])
        self.parts: dict[str, list[Stored]] = {
            layer: parts for layer, parts in found.items() if any(part.format for part in parts)
        }
        try:
            self._activations = {
                name: activation_of(name, matching.model.get_submodule(name))
                for name in self.parts
                if name in matching.parents
            }
        except ValueError as error:
            raise self._tensors.config.error(error) from None
        # transformers stacks the unquantized matrices of experts for most models, but not for all.
        self._unstacked = [
            layer
            for layer, parts in found.items()
            if layer in matching.parents and layer not in self.parts
            if matching.place(parts[0].data) is None
        ]

    def is_needed(self) -> bool:
        return bool(self.parts)

    def taken_names(self) -> set[str]:
        parts = [part for parts in self.parts.values() for part in parts]
        return {name for part in parts for name in (part.data, bias_name(part))}

    def other_tensors(self) -> dict[str, _Unread]:
        ours, others = self.taken_names(), {}
        for layer in self._unstacked:
            source = ExpertSource(self._matching, layer, torch.device("cpu"))
            ours.update(source.names)
            for key in source.parameter_names():
                others[f"{source.parent}.{key}"] = _Unread(partial(source.parameter, key))
        for name in self._matching.names:
            stored = self._matching.weights.get(name)
            # No model has such a name, and transformers would print it as it is.
            if name in ours or not name.isprintable():
                continue
            if stored is None or stored.format is None:
                others[name] = _Unread(partial(self._tensors.read, name))
            else:
                others[f"{stored.module}.weight"] = _Unread(partial(self._dequantize, stored))
        return others

    def _dequantize(self, stored: Stored) -> Tensor:
        warnings.warn(
            f"{stored.module} is no plain linear or expert layer, so it is dequantized",
            stacklevel=1,
        )
        return read_weight(self._tensors, stored).dequantize()

    def make_room(self, model: PreTrainedModel) -> None:
        for name, parts in self.parts.items():
            module: Any = model.get_submodule(name)
            keys = expert_parameters(module) if is_experts(module) else ("weight", "bias")
            leave_out(module, keys)
            self._sizes[f"{name}.{keys[0]}"] = sum(map(_packed_bytes, parts))

    def placeholder_bytes(self, name: str) -> int | None:
        return self._sizes.get(name)

    def place(self, device_map: dict[str, Any]) -> None:
        self._device_map = device_map
        for name in self.parts:
            if self._device(name) == "disk":
                raise ValueError(
                    f"hf.load: the device map puts {name} on the disk, but a quantized layer "
                    "needs a GPU or the CPU; allow more memory in max_memory"
                )

    def _device(self, name: str) -> Any:
        while name and name not in self._device_map:
            name = name.rpartition(".")[0]
        return self._device_map.get(name, "cpu")

    def fill(self, model: PreTrainedModel) -> None:
        for name, parts in tqdm(self.parts.items(), desc="Packing quantized layers"):
            module, device = model.get_submodule(name), torch.device(self._device(name))
            if is_experts(module):
                self._fill_experts(model, name, device)
            else:
                self._fill_linear(model, name, parts[0], device)

    def _fill_linear(
        self, model: PreTrainedModel, name: str, stored: Stored, device: torch.device
    ) -> None:
        bias = None
        if model.get_submodule(name).bias is not None:
            bias = self._tensors.read(bias_name(stored)).to(device)
        w = read_weight(self._tensors, stored).to(device)
        try:
            replace_linear(model, name, w, bias, self._input_format)
        except ValueError as error:
            raise self._tensors.error(stored.data, error) from None

    def _fill_experts(self, model: PreTrainedModel, name: str, device: torch.device) -> None:
        stored = StoredExperts(self._tensors, self._matching.parents[name])
        experts = stored.load(
            range(stored.count), device, self._input_format, self._activations[name]
        )
        install_experts(model, name, experts)


def _packed_bytes(stored: Stored) -> int:
    """Codes, block scales, and a global scale for each row."""
    values, rows = math.prod(stored.shape), math.prod(stored.shape[:-1])
    scales = values // math.prod(stored.block or (128, 128))
    return (values + 4 * scales if stored.format == "fp8" else values // 2 + scales) + 4 * rows
