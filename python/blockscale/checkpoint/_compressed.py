"""The compressed-tensors format, which is the one that we write."""

import collections
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

import blockscale as bs
from blockscale.checkpoint._engines import is_batched
from blockscale.checkpoint._stacking import row_scales

_FORMAT_NAMES = {
    "nvfp4": "nvfp4-pack-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "fp8": "float-quantized",
}
# For scales that serve part of one row.
_ROW_ARGUMENTS = {
    "nvfp4": {"scale_dtype": "torch.float8_e4m3fn", "strategy": "tensor_group"},
    "mxfp4": {"scale_dtype": "torch.uint8", "strategy": "group"},
    "fp8": {"strategy": "group"},
}
FORMATS = tuple(_FORMAT_NAMES)


class Scheme(NamedTuple):
    format: str
    block: tuple[int, int] | None  # None if FP8 has a scale for each row
    has_whole_blocks: bool  # along K


def check_format(operation: str, name: str, format: str) -> None:
    if format not in FORMATS:
        raise ValueError(f"{operation}: {name} must be one of {FORMATS}, got {format!r}")


def scheme_of(w: "bs.QTensor") -> Scheme:
    if row_scales(w) is not None:
        return Scheme("fp8", None, has_whole_blocks=True)
    return Scheme(w.format, w.block, w.shape[-1] % w.block[1] == 0)


def weight_tensors(module: str, w: "bs.QTensor") -> dict[str, Tensor]:
    """The tensors that store a matrix, on the CPU. They hold its values exactly."""
    w = w.to("cpu")
    if w.format == "mxfp4" and w.scales.dtype == torch.float32:
        w = bs.pack(w).unpack()  # which has bytes for scales
    scale = w.data.new_ones((), dtype=torch.float32) if w.global_scale is None else w.global_scale
    if (scales := row_scales(w)) is not None:
        parts = {"weight": w.data, "weight_scale": scales[:, None]}
    elif w.format == "fp8" and w.global_scale is None:
        parts = {"weight": w.data, "weight_scale": w.scales.float()}
    elif w.format == "mxfp4" and bool((scale == 1).all()):
        parts = {"weight_packed": w.data, "weight_scale": w.scales.view(torch.uint8)}
    elif w.format == "nvfp4" and len(scale.unique()) == 1:
        divisor = _divisor(scale.unique())
        parts = {"weight_packed": w.data, "weight_scale": w.scales, "weight_global_scale": divisor}
    else:
        raise ValueError(f"{module}: compressed-tensors cannot hold the global scales of {w}")
    contiguous = torch.contiguous_format
    return {f"{module}.{key}": t.clone(memory_format=contiguous) for key, t in parts.items()}


def _divisor(scale: Tensor) -> Tensor:
    """In float64 if the scale is no float32's reciprocal, as one of ModelOpt's may be."""
    return 1 / scale if bool(1 / (1 / scale) == scale) else 1 / scale.double()


def quantization_config(schemes: Mapping[str, Scheme], ignored: Iterable[str]) -> dict[str, Any]:
    """For the modules in `schemes`, in whose names * stands for every expert's number."""
    # Others cannot quantize an input in partial blocks, so such a layer is declared weight-only.
    partial = {m.partition("*")[0] for m, scheme in schemes.items() if not scheme.has_whole_blocks}
    schemes = {
        module: scheme._replace(has_whole_blocks=module.partition("*")[0] not in partial)
        for module, scheme in schemes.items()
    }
    is_mixed = len(set(schemes.values())) > 1
    # transformers gives experts the first group that names any, and the rest the first other one.
    targets = collections.defaultdict(list)
    for module, scheme in schemes.items():
        targets[scheme, is_mixed and "*" in module].append(_target(module))
    groups = {}
    for number, ((scheme, _), names) in enumerate(targets.items()):
        has_fp8_inputs = scheme.format == "fp8" and scheme.has_whole_blocks
        groups[f"group_{number}"] = {
            "targets": names if is_mixed else ["Linear", *filter(is_batched, names)],
            "format": _FORMAT_NAMES[scheme.format],
            "weights": _weight_arguments(scheme.format, scheme.block),
            "input_activations": _input_arguments(scheme.block) if has_fp8_inputs else None,
        }
    formats = {group["format"] for group in groups.values()}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": groups,
        "ignore": [_target(module) for module in dict.fromkeys(ignored)],
    }


def _target(module: str) -> str:
    return "re:" + re.escape(module).replace(r"\*", r"\d+") + "$" if "*" in module else module


def _weight_arguments(format: str, block: tuple[int, int] | None) -> dict[str, Any]:
    arguments: dict[str, Any] = {"type": "float", "symmetric": True, "dynamic": False}
    arguments["num_bits"] = bs.FORMATS[format].bits
    if block is None:
        return {**arguments, "strategy": "channel"}
    if block[0] > 1:
        return {**arguments, "strategy": "block", "block_structure": list(block)}
    return {**arguments, **_ROW_ARGUMENTS[format], "group_size": block[1]}


def _input_arguments(block: tuple[int, int] | None) -> dict[str, Any]:
    arguments = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": True}
    if block is None:
        return {**arguments, "strategy": "token"}
    return {**arguments, "strategy": "group", "group_size": block[1]}
