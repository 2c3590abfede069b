"""The compressed-tensors format, which is the one that we write."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

import blockscale as bs

_NVFP4_RANGE = 6 * 448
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
    block: tuple[int, int] | str  # or FP8's one scale for the "tensor", or for each "channel"
    has_whole_blocks: bool  # along K


def check_format(operation: str, name: str, format: str) -> None:
    if format not in FORMATS:
        raise ValueError(f"{operation}: {name} must be one of {FORMATS}, got {format!r}")


def largest_magnitude(weight: Tensor) -> float:
    """NaN if there is one."""
    low, high = weight.aminmax()
    return float(torch.maximum(-low, high))


def quantize_weight(weight: Tensor, format: str, amax: float) -> "bs.QTensor":
    """NVFP4's global scale comes from `amax`, as the reciprocal of a float32 divisor."""
    weight = weight.float() if weight.dtype == torch.float64 else weight
    divisor = torch.tensor(_NVFP4_RANGE / max(amax, 1e-8), dtype=torch.float32, device="cpu")
    quantizers: dict[str, Callable[[], bs.QTensor]] = {
        "nvfp4": lambda: bs.quantize_nvfp4(weight, global_scale=float(1 / divisor)),
        "mxfp4": lambda: bs.quantize_mxfp4(weight),
        "fp8": lambda: bs.quantize_fp8(weight, block=(128, 128)),
    }
    return quantizers[format]()


def scheme_of(w: "bs.QTensor") -> Scheme:
    if w.format == "fp8" and w.global_scale is not None:
        is_one = len(w.global_scale.unique()) == 1
        return Scheme("fp8", "tensor" if is_one else "channel", has_whole_blocks=True)
    return Scheme(w.format, w.block, w.shape[-1] % w.block[1] == 0)


def weight_tensors(module: str, w: "bs.QTensor") -> dict[str, Tensor]:
    """The tensors that store a matrix, on the CPU. They hold its values exactly."""
    w = w.to("cpu")
    scale = torch.ones(()) if w.global_scale is None else w.global_scale
    block = scheme_of(w).block
    if isinstance(block, str) and bool((w.scales.float() == 1).all()):
        scale = scale.unique() if block == "tensor" else scale[:, None]
        parts = {"weight": w.data, "weight_scale": scale}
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
    kinds = list(dict.fromkeys(scheme[:2] for scheme in schemes.values()))
    # Others cannot quantize an input in partial blocks, so such a model is declared weight-only.
    has_fp8_inputs = all(scheme.has_whole_blocks for scheme in schemes.values())
    groups = {}
    for number, (format, block) in enumerate(kinds):
        targets = [_target(module) for module, its in schemes.items() if its[:2] == (format, block)]
        inputs = _input_arguments(block) if format == "fp8" and has_fp8_inputs else None
        groups[f"group_{number}"] = {
            "targets": ["Linear"] if len(kinds) == 1 else targets,
            "format": _FORMAT_NAMES[format],
            "weights": _weight_arguments(format, block),
            "input_activations": inputs,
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


def _weight_arguments(format: str, block: tuple[int, int] | str) -> dict[str, Any]:
    arguments: dict[str, Any] = {"type": "float", "symmetric": True, "dynamic": False}
    arguments["num_bits"] = bs.FORMATS[format].bits
    if isinstance(block, str):
        return {**arguments, "strategy": block}
    if block[0] > 1:
        return {**arguments, "strategy": "block", "block_structure": list(block)}
    return {**arguments, **_ROW_ARGUMENTS[format], "group_size": block[1]}


def _input_arguments(block: tuple[int, int] | str) -> dict[str, Any]:
    arguments = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": True}
    if isinstance(block, str):
        return {**arguments, "strategy": "token"}
    return {**arguments, "strategy": "group", "group_size": block[1]}
