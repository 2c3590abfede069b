"""Lets a quantized model load the state dicts of release 0.1.0, which chose other layers."""

import functools
import types
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

import blockscale as bs
from blockscale.checkpoint._recipes import Recipe
from blockscale.hf._originals import expert_parameters, has_gate, is_unrouted

_PLAIN_KEYS = ("weight_data", "weight_scales", "weight_global_scale")


def accept_float_experts(module: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    """The release left these in floats. Given such weights, the layer goes back to floats."""
    if has_gate(module) and not is_unrouted(module):
        return
    # It follows the model's casts and moves, as the weights would have.
    module.register_buffer("_like_floats", torch.empty(0, dtype=dtype, device=device), False)
    module.register_load_state_dict_pre_hook(_restore_floats)


def _restore_floats(module: Any, state: Mapping[str, Any], prefix: str, *rest: Any) -> None:
    names = expert_parameters(module)[:2]
    if not hasattr(module, "quantized") or not all(prefix + name in state for name in names):
        return
    stacks = {}
    for name, w in zip(names, (module.quantized.gate_up, module.quantized.down), strict=True):
        count, rows, columns = w.shape
        shape = (count, columns, rows) if is_unrouted(module) else (count, rows, columns)
        given = state[prefix + name]
        if not isinstance(given, Tensor) or not given.is_floating_point() or given.shape != shape:
            errors = rest[-1]
            errors.append(f"{prefix}{name} must be floats of shape {list(shape)}")
            return
        stacks[name] = nn.Parameter(module._like_floats.new_empty(shape))
    del module.quantized
    for name, stack in stacks.items():
        setattr(module, name, stack)
    if is_unrouted(module) and hasattr(module, "_old_forward"):
        module._old_forward = types.MethodType(type(module).forward, module)
    elif is_unrouted(module):
        del module.forward


def accept_quantized_weight(module: nn.Module, format: str) -> None:
    """For a linear layer that is left in floats. Given a quantized weight, it takes the values."""
    hook = functools.partial(_dequantize, format)
    module.register_load_state_dict_pre_hook(hook)


def _dequantize(format: str, module: Any, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    keys = [prefix + key for key in _PLAIN_KEYS]
    if f"{prefix}weight" in state or not all(key in state for key in keys):
        return
    data, scales, global_scale = (state[key] for key in keys)
    if isinstance(data, Tensor) and data.dtype == torch.uint8:
        data = data.view(bs.FORMATS[format].data_dtypes[0])
    try:
        w = bs.QTensor(format, data, scales, global_scale, Recipe(format).block)
    except ValueError as error:
        errors = rest[-1]
        errors.append(f"While loading {prefix}: {error}")
        return
    state[f"{prefix}weight"] = w.dequantize(torch.float32).to(module.weight.dtype)
    for key in keys:
        del state[key]
