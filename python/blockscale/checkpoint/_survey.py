"""What a checkpoint holds, and how it would run. It reads scales, and rarely more."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

import blockscale as bs
from blockscale.checkpoint._experts import StoredExperts, layer_of
from blockscale.checkpoint._formats import Stored, describe, modules
from blockscale.checkpoint._tensors import Tensors
from blockscale.checkpoint._weights import read_global_scale, read_scales, read_weight

_LARGEST_E4M3_SPAN = 2.0**14
_LAYER_NUMBER = re.compile(r"(?:^|\.)([0-9]{1,9})\.")
_SAFE_FACTORS = (2.0**-100, 2.0**100)


@dataclasses.dataclass
class Weight:
    name: str
    format: str
    block: tuple[int, int] | None
    shape: tuple[int, ...]
    bytes: int
    kernel: str
    scale_range: tuple[float, float] | None = None  # block scale times global scale


@dataclasses.dataclass
class Survey:
    checkpoint: str
    bytes: int = 0
    bytes_by_format: dict[str, int] = dataclasses.field(default_factory=dict)
    weights: list[Weight] = dataclasses.field(default_factory=list)
    problems: list[str] = dataclasses.field(default_factory=list)


def survey(tensors: Tensors, track: Callable[[list[str]], Iterable[str]]) -> Survey:
    """A fault is noted, and the survey goes on."""
    result = Survey(tensors.files.source)

    @contextlib.contextmanager
    def noting() -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            result.problems.append(str(error))

    with noting():
        tensors.files.check_whole_series()
    with noting():
        tensors.config.check_no_transforms()
    seen: set[str] = set()
    faulty: set[str] = set()
    is_quantized: dict[str, bool] = {}  # for each expert layer
    for module in track(list(modules(tensors))):
        faulty.add(module)
        with noting():
            stored = describe(tensors, module)
            faulty.remove(module)
            seen.update(stored.tensors)
            if layer := layer_of(stored):
                is_quantized[layer] = is_quantized.get(layer, False) or stored.format is not None
            weight = _weigh(tensors, stored)
            result.weights.append(weight)
            if stored.format is not None:
                _add_scales(tensors, stored, weight)
    for layer in is_quantized:
        with noting():
            experts = StoredExperts(tensors, layer)
            experts.check_present()
            if is_quantized[layer]:
                experts.check_supported()
                experts.activation()
    totals = result.bytes_by_format
    for weight in result.weights:
        totals[weight.format] = totals.get(weight.format, 0) + weight.bytes
    for name in (name for name in tensors if name not in seen):
        with noting():
            header = tensors.header(name)
            totals["other"] = totals.get("other", 0) + header.nbytes
            is_noted = not faulty.isdisjoint(name.rpartition(mark)[0] for mark in "._")
            if header.dtype.startswith(("F8", "F6", "F4")) and not is_noted:
                raise tensors.error(name, f"is {header}, in a layout that is not supported")
    with noting():
        tensors.check_indexed()
    if not result.problems:  # which may be the cause
        with noting():
            _check_layers(tensors)
    result.bytes = sum(totals.values())
    result.problems = list(dict.fromkeys(result.problems))
    return result


def _check_layers(tensors: Tensors) -> None:
    """Only a gap tells, since num_hidden_layers may count a layer as often as it runs."""
    found = {int(match[1]) for name in tensors if (match := _LAYER_NUMBER.search(name))}
    count = tensors.config.text.get("num_hidden_layers")
    if type(count) is int and (gaps := set(range(min(count, max(found, default=0)))) - found):
        cause = f"num_hidden_layers is {count}, but no tensor belongs to layer {min(gaps)}"
        raise tensors.config.error(cause)


def _weigh(tensors: Tensors, stored: Stored) -> Weight:
    size = sum(tensors.header(name).nbytes for name in stored.tensors)
    format = stored.format or tensors.header(stored.data).dtype.lower()
    kernel = "PyTorch" if stored.format is None else "none"
    return Weight(stored.module, format, stored.block, stored.shape, size, kernel)


def _add_scales(tensors: Tensors, stored: Stored, weight: Weight) -> None:
    scales = read_scales(tensors, stored).float()
    factor = read_global_scale(tensors, stored)
    scales = scales if factor is None else scales * factor
    if scales.numel() > 0:
        weight.scale_range = (float(scales.min()), float(scales.max()))
    if stored.shape[-1] % 16 != 0:
        raise tensors.error(stored.data, f"K must be a multiple of 16, got {list(stored.shape)}")
    weight.kernel = _kernel(tensors, stored, scales)


def _kernel(tensors: Tensors, stored: Stored, scales: Tensor) -> str:
    """On Hopper."""
    is_expert = layer_of(stored) is not None
    if stored.format == "fp8":
        return "tuned, FP8 input"
    inputs = "bf16 or FP8" if _fits_fp8(tensors, stored, scales) else "bf16"
    return f"{'fused' if is_expert else 'tuned'}, {inputs} input"


def _fits_fp8(tensors: Tensors, stored: Stored, scales: Tensor) -> bool:
    if stored.format != "mxfp4" or scales.numel() == 0:
        return False
    low, high = torch.aminmax(scales, dim=-1)
    is_safe = _SAFE_FACTORS[0] <= low.min() and high.max() <= _SAFE_FACTORS[1]
    if is_safe and bool((high <= low * _LARGEST_E4M3_SPAN).all()):
        return True
    # The scales of blocks of zeros do not count, so the codes decide.
    parts = range(stored.shape[0]) if len(stored.shape) == 3 else [None]
    return all(
        bs.pack(read_weight(tensors, stored, part), input_format="fastest").input_format == "fp8"
        for part in parts
    )
