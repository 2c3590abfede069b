"""Quantizes a checkpoint into another, with one layer in memory at a time."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import dot_natural_key

from blockscale.checkpoint._destination import Destination
from blockscale.checkpoint._engines import must_be_floats
from blockscale.checkpoint._experts import layer_of
from blockscale.checkpoint._files import CONFIG, Files
from blockscale.checkpoint._formats import FLOATS, Stored
from blockscale.checkpoint._output import Matrix, Output
from blockscale.checkpoint._recipes import checked_amax
from blockscale.checkpoint._side_files import copy_side_files
from blockscale.checkpoint._tensors import Tensors
from blockscale.checkpoint._weights import read_floats, read_weight
from blockscale.checkpoint._writer import ShardWriter, write_json
from blockscale.hf._calibration import Observations, calibration_windows
from blockscale.hf._choice import FOR_ENGINES, NOT_EXPERTS, Choice, Request, choose_layers
from blockscale.hf._config import read_config, read_generation_config, unquantized_settings
from blockscale.hf._matching import Matching
from blockscale.hf._originals import expert_sizes, is_experts, is_transposed
from blockscale.hf._saving import new_output, portability_notes, unquantized_matrices
from blockscale.hf._sources import ExpertSource
from blockscale.hf._streaming import calibrate_checkpoint
from blockscale.hf._tokenizer import tokenize

_NUMBER_OF_EXPERT = re.compile(r"(?<=experts\.)\d+(?=\.)")


@dataclasses.dataclass
class Summary:
    out: str
    format: str
    expert_format: str
    search: bool
    calibration_tokens: int
    not_calibrated: list[str]  # layers and experts that no token reached
    quantized_matrices: int
    unquantized_layers: list[str]
    reasons: dict[str, str]  # for each of those
    kept_as_stored: list[str]  # which were quantized already
    shards: int
    bytes: int
    files_not_copied: list[str]
    files_not_replaced: list[str]
    notes: list[str]


def convert(
    source: str,
    out: Path,
    request: Request,
    *,
    revision: str | None,
    device: torch.device,
    overwrite: bool,
    calibration: str | None,
    calibration_tokens: int,
    track: Callable[[str, list[str]], Iterable[str]],
) -> Summary:
    files = Files(source, revision)
    destination = Destination(out, files, overwrite=overwrite)
    with destination.staging() as folder:
        tensors = Tensors(files)
        matching = _checked_matching(tensors)
        read_generation_config(tensors)
        choice = choose_layers(matching.model, request, matching.stored_names(), matching.names)
        not_copied = copy_side_files(files, folder)
        seen = Observations()
        if calibration is not None:
            ids = tokenize(files, matching.model.config, calibration)
            windows = calibration_windows(matching.model, ids, calibration_tokens)
            seen = calibrate_checkpoint(
                matching, choice.searched(), windows, device, partial(track, "Calibrating")
            )
        writer = ShardWriter(folder)
        converter = _Converter(matching, choice, request, seen, device, writer)
        previous = None
        for name in track("Quantizing", sorted(matching.names, key=dot_natural_key)):
            layer = re.search(r"\.\d+\.", name)
            if layer and previous not in (None, name[: layer.end()]):
                writer.end_layer()
            previous = name[: layer.end()] if layer else previous
            converter.convert(name)
        writer.finish()
        config = converter.config()
        write_json(folder / CONFIG, unquantized_settings(tensors) | {"quantization_config": config})
        try:
            _checked_matching(Tensors(Files(folder)))
        except ValueError as error:
            raise ValueError(f"{source}: the quantized model would not load: {error}") from None
    return Summary(
        out=str(out),
        format=request.format,
        expert_format=request.expert_format,
        search=request.search,
        calibration_tokens=seen.tokens,
        not_calibrated=seen.unreached(matching.model, choice.searched()),
        quantized_matrices=converter.output.matrices,
        unquantized_layers=list(converter.left),
        reasons=converter.left,
        kept_as_stored=list(converter.kept),
        shards=writer.shards,
        bytes=writer.bytes,
        files_not_copied=not_copied,
        files_not_replaced=destination.kept,
        notes=portability_notes(matching.model, choice.recipes),
    )


def _checked_matching(tensors: Tensors) -> Matching:
    matching = Matching(tensors, read_config(tensors, {}))
    matching.check_complete()
    tensors.check_indexed()
    return matching


class _Converter:
    """Layers go by the model's names, and matrices by the checkpoint's."""

    def __init__(
        self,
        matching: Matching,
        choice: Choice,
        request: Request,
        seen: Observations,
        device: torch.device,
        writer: ShardWriter,
    ) -> None:
        self._matching, self._tensors = matching, matching.tensors
        self._choice, self._request, self._device, self._writer = choice, request, device, writer
        self._seen, self._dtype = seen, matching.dtype()
        self._data = {layer: data for data, layer in matching.layers.items()}
        self._experts = {
            layer: ExpertSource(matching, layer, device)
            for layer in choice.recipes
            if is_experts(matching.model.get_submodule(layer))
        }
        self._owners = {name: layer for layer, e in self._experts.items() for name in e.names}
        self._amaxes: dict[tuple[str, ...], float] = {}
        self._quantized: set[str] = set()
        self.output: Output = new_output(matching.model, choice.recipes)
        self.left: dict[str, str] = {}
        self.kept: dict[str, None] = {}

    def convert(self, name: str) -> None:
        stored, layer = self._matching.weights.get(name), self._matching.layers.get(name)
        if name in self._owners:
            self._quantize_experts(self._owners[name])
        elif stored is not None and layer is not None and layer in self._choice.recipes:
            self._quantize_linear(stored, layer)
        elif stored is not None and stored.format is not None:
            self._pass_on_quantized(stored, layer)
        else:
            tensor = self._tensors.read(name)
            self._writer.add({name: tensor})
            if tensor.dim() > 1 and self._tensors.header(name).dtype in FLOATS:
                self._note_left(name, name.removesuffix(".weight"))

    def config(self) -> dict[str, Any]:
        model = self._matching.model
        ignored = [*unquantized_matrices(model, self._quantized), *self.left]
        for layer, stacks in self._matching.stacks.items():
            if layer not in self._quantized:
                parent = next(iter(stacks.values())).name.rpartition(".")[0]
                ignored += [n.replace(layer, parent) for n in ignored if n.startswith(f"{layer}.*")]
        return self.output.config(ignored)

    def _quantize_linear(self, stored: Stored, layer: str) -> None:
        recipe, weight = self._choice.recipes[layer], self._read(stored)
        amax, joined = self._amax(stored, weight), self._choice.joined[layer]
        if recipe.format == "nvfp4" and len(joined) > 1:
            if joined not in self._amaxes:
                parts = (self._matching.weights[self._data[each]] for each in joined)
                self._amaxes[joined] = max(self._amax(part, self._read(part)) for part in parts)
            amax = self._amaxes[joined]
        self._quantized.add(layer)
        w = recipe.quantize(weight, amax, self._seen.of_linear(layer))
        self._writer.add(self.output.linear([stored.module, layer], w))

    def _quantize_experts(self, layer: str) -> None:
        if layer in self._quantized:
            return
        self._quantized.add(layer)
        source, recipe = self._experts[layer], self._choice.recipes[layer]

        def experts() -> Iterator[list[Matrix]]:
            for number in range(expert_sizes(self._matching.model.get_submodule(layer))[0]):
                weights, biases = source.read(number)
                ws = recipe.quantize_expert(weights, self._seen.of_expert(layer, number))
                yield list(zip(ws, biases, strict=True))

        for tensors in self.output.experts([source.parent, layer], experts(), source.projections):
            self._writer.add(tensors)

    def _pass_on_quantized(self, stored: Stored, layer: str | None) -> None:
        """What the request does not concern, such as an MTP layer, keeps its values and size."""
        if len(stored.shape) != 2 and (layer is None or layer_of(stored) is None):
            raise self._tensors.error(
                stored.data, "is quantized, but is none of the model's experts"
            )
        assert stored.format is not None
        is_foreign = layer is None and self._matching.place(stored.data) is None
        is_kept = is_foreign or self._choice.left.get(layer or "") == NOT_EXPERTS
        if is_kept and self._request.matches(stored.module):
            self._dequantize(stored, layer, "ignored")
        elif is_kept and must_be_floats(stored.module, stored.format, stored.block):
            self._dequantize(stored, layer, FOR_ENGINES)
        elif not is_kept or self.output.is_gpt_oss:
            self._dequantize(stored, layer, None)
        else:
            w = read_weight(self._tensors, stored)
            self.kept[_NUMBER_OF_EXPERT.sub("*", stored.module)] = None
            if layer_of(stored):
                self._writer.add(self.output.one_expert(stored.module, w))
            else:
                self._quantized.add(layer or stored.module)
                self._writer.add(self.output.linear([stored.module, layer or stored.module], w))

    def _dequantize(self, stored: Stored, layer: str | None, reason: str | None) -> None:
        values, name = self._read(stored).to("cpu", self._dtype), f"{stored.module}.weight"
        if values.dim() == 3:
            module, name = self._matching.model.get_submodule(layer or ""), stored.module
            values = values.mT.contiguous() if is_transposed(module) else values
        self._writer.add({name: values})
        self._note_left(stored.data, stored.module, reason)

    def _note_left(self, name: str, module: str, reason: str | None = None) -> None:
        module = _NUMBER_OF_EXPERT.sub("*", module)
        if module in self.left:
            return
        place = self._matching.place(name)
        layer = self._matching.layers.get(name) or (place.module if place else None)
        known = "not in transformers' model" if layer is None else self._choice.left.get(layer)
        if layer is not None and isinstance(
            self._matching.model.get_submodule(layer), nn.Embedding
        ):
            known = "an embedding"
        self.left[module] = reason or known or "no plain linear or expert layer"

    def _read(self, stored: Stored) -> Tensor:
        return read_floats(self._tensors, stored, self._device)

    def _amax(self, stored: Stored, weight: Tensor) -> float:
        try:
            return checked_amax(weight)
        except ValueError as error:
            raise self._tensors.error(stored.data, error) from None
