"""Quantizes a checkpoint into another, with one layer in memory at a time."""

import collections
import dataclasses
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import dot_natural_key

from blockscale.checkpoint._compressed import (
    Scheme,
    largest_magnitude,
    quantization_config,
    quantize_weight,
    scheme_of,
    weight_tensors,
)
from blockscale.checkpoint._destination import Destination
from blockscale.checkpoint._experts import layer_of
from blockscale.checkpoint._files import CONFIG, Files
from blockscale.checkpoint._formats import Stored
from blockscale.checkpoint._side_files import copy_side_files
from blockscale.checkpoint._tensors import Tensors
from blockscale.checkpoint._weights import read_weight
from blockscale.checkpoint._writer import ShardWriter, write_json
from blockscale.hf._choice import choose_layers, joined_matrix
from blockscale.hf._matching import Matching, projection_names, read_config, unquantized_settings
from blockscale.hf._originals import is_experts, split_gate_and_up
from blockscale.hf._quantize import check_amax
from blockscale.hf._quantizer import unquantized_matrices

_NUMBER_OF_EXPERT = re.compile(r"(?<=experts\.)\d+(?=\.)")


@dataclasses.dataclass
class Summary:
    out: str
    format: str
    expert_format: str
    quantized_matrices: int
    unquantized_layers: list[str]
    shards: int
    bytes: int
    files_not_copied: list[str]
    files_not_replaced: list[str]


def convert(
    source: str,
    out: Path,
    format: str,
    expert_format: str,
    *,
    revision: str | None,
    device: torch.device,
    overwrite: bool,
    track: Callable[[list[str]], Iterable[str]],
) -> Summary:
    files = Files(source, revision)
    destination = Destination(out, files, overwrite=overwrite)
    with destination.staging() as folder:
        tensors = Tensors(files)
        matching = Matching(tensors, read_config(tensors, {}))
        matching.check_complete()
        formats = choose_layers(matching.model, format, expert_format)
        not_copied = copy_side_files(files, folder)
        writer = ShardWriter(folder)
        converter = _Converter(matching, formats, device, writer)
        previous = None
        for name in track(sorted(matching.names, key=dot_natural_key)):
            layer = re.search(r"\.\d+\.", name)
            if layer and previous not in (None, name[: layer.end()]):
                writer.end_layer()
            previous = name[: layer.end()] if layer else previous
            converter.convert(name)
        writer.finish()
        left = [*unquantized_matrices(matching.model, converter.layers)]
        config = quantization_config(converter.schemes, [*left, *converter.ignored])
        write_json(folder / CONFIG, unquantized_settings(tensors) | {"quantization_config": config})
    return Summary(
        str(out),
        format,
        expert_format,
        converter.matrices,
        left,
        writer.shards,
        writer.bytes,
        not_copied,
        destination.kept,
    )


class _Converter:
    def __init__(
        self, matching: Matching, formats: dict[str, str], device: torch.device, writer: ShardWriter
    ) -> None:
        self._matching, self._tensors = matching, matching.tensors
        self._formats, self._device, self._writer = formats, device, writer
        self._dtype = matching.dtype()
        self._siblings = collections.defaultdict(list)
        for data, layer in matching.layers.items():
            if layer in formats:
                self._siblings[joined_matrix(matching.weights[data].module)].append(data)
        self._amaxes: dict[str, float] = {}
        # Layers go by the model's names, and matrices by the checkpoint's.
        self.layers: set[str] = set()
        self.schemes: dict[str, Scheme] = {}
        self.ignored: list[str] = []
        self.matrices = 0

    def convert(self, name: str) -> None:
        stored = self._matching.weights.get(name)
        layer = self._matching.layers.get(name) if stored else self._matching.experts_of(name)
        if layer is None or layer not in self._formats:
            self._keep(name, stored)
            return
        self.layers.add(layer)
        if stored is None or len(stored.shape) == 3:
            self._split_experts(name, layer)
            return
        amax = self._joined_amax(stored.module) if self._formats[layer] == "nvfp4" else None
        self._quantize(name, stored.module, layer, self._read(name), amax)

    def _read(self, name: str, index: int | None = None) -> Tensor:
        stored = self._matching.weights.get(name)
        if stored is None or stored.format is None:
            return self._tensors.read(name, index).to(self._device)
        return read_weight(self._tensors, stored, index).to(self._device).dequantize()

    def _amax(self, name: str, weight: Tensor) -> float:
        try:
            return check_amax("a weight", largest_magnitude(weight))
        except ValueError as error:
            raise self._tensors.error(name, error) from None

    def _joined_amax(self, module: str) -> float:
        joined = joined_matrix(module)
        if joined not in self._amaxes:
            self._amaxes[joined] = max(self._amax(n, self._read(n)) for n in self._siblings[joined])
        return self._amaxes[joined]

    def _quantize(
        self, name: str, module: str, layer: str, weight: Tensor, amax: float | None
    ) -> None:
        w = quantize_weight(weight, self._formats[layer], amax or self._amax(name, weight))
        self._writer.add(weight_tensors(module, w))
        # transformers matches a config against the model's names, engines against the checkpoint's.
        is_fused = is_experts(self._matching.model.get_submodule(layer))
        own = f"{layer}.*.{module.rpartition('.')[2]}" if is_fused else layer
        for pattern in (own, _NUMBER_OF_EXPERT.sub("*", module) if is_fused else module):
            self.schemes[pattern] = scheme_of(w)
        self.matrices += 1

    def _split_experts(self, name: str, layer: str) -> None:
        """A stack of weights or biases becomes a module for each expert and projection."""
        module: Any = self._matching.model.get_submodule(layer)
        stored = self._matching.weights.get(name)
        parent = (layer_of(stored) if stored else None) or name.rpartition(".")[0]
        projections = projection_names(self._matching.model)
        for expert in range(self._tensors.header(name).shape[0]):
            rows = self._read(name, expert)
            rows = rows.T if module.is_transposed and stored is None and rows.dim() == 2 else rows
            parts = {projections[2]: rows}
            if "gate_up" in name[len(parent) :]:
                parts = dict(zip(projections[:2], split_gate_and_up(module, rows), strict=True))
            for projection, part in parts.items():
                matrix = f"{parent}.{expert}.{projection}"
                if rows.dim() == 1:
                    self._writer.add({f"{matrix}.bias": part.contiguous().to("cpu", copy=True)})
                else:
                    self._quantize(name, matrix, layer, part, self._amax(name, rows))

    def _keep(self, name: str, stored: Stored | None) -> None:
        if stored is None or stored.format is None:
            self._writer.add({name: self._tensors.read(name)})
        elif len(stored.shape) == 2:
            self._writer.add({f"{stored.module}.weight": self._read(name).to("cpu", self._dtype)})
        else:
            raise self._tensors.error(name, "is quantized, but is none of the model's experts")
        if stored is not None and len(stored.shape) == 2:
            self.ignored.append(_NUMBER_OF_EXPERT.sub("*", stored.module))
