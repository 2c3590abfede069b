"""Quantizes a transformers model in memory."""

import collections
import math
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from blockscale.checkpoint._checkpoint import check_input_format
from blockscale.checkpoint._compressed import check_format, largest_magnitude, quantize_weight
from blockscale.checkpoint._stacking import Expert, join_gate_and_up, stack_experts
from blockscale.hf._choice import choose_layers, joined_matrix
from blockscale.hf._layers import install_experts, mend_norms, replace_linear
from blockscale.hf._originals import activation_of, is_experts, split_gate_and_up
from blockscale.hf._quantizer import Config, Quantizer

_OPERATION = "hf.quantize"
_LARGEST_WEIGHT = 2.0**127  # whose MXFP4 scale is the largest that `pack` takes


@torch.no_grad()
def quantize_model(
    model: PreTrainedModel, format: str, expert_format: str, input_format: str | None
) -> PreTrainedModel:
    if not isinstance(model, PreTrainedModel):
        raise ValueError(f"{_OPERATION}: model must be a transformers model, got {type(model)}")
    check_format(_OPERATION, "format", format)
    check_format(_OPERATION, "expert_format", expert_format)
    check_input_format(_OPERATION, input_format)
    if getattr(model, "is_quantized", False):
        raise ValueError(f"{_OPERATION}: the model is quantized already")
    layers = choose_layers(model, format, expert_format)
    largest: dict[str, float] = collections.defaultdict(float)
    for name in layers:
        largest[joined_matrix(name)] = max(largest[joined_matrix(name)], _checked_amax(model, name))

    def convert(name: str, *, keep: bool) -> None:
        module: Any = model.get_submodule(name)
        if is_experts(module):
            experts = stack_experts(
                partial(_quantize_expert, module, layers[name]),
                range(len(module.down_proj)),
                module.down_proj.device,
                input_format,
                activation_of(name, module),
            )
            if keep:
                install_experts(module, experts)
        else:
            w = quantize_weight(module.weight, layers[name], largest[joined_matrix(name)])
            replace_linear(model, name, w, module.bias, input_format)
            if not keep:
                model.set_submodule(name, module)

    # Only packing tells whether FP4 weights fit FP8, and a refusal must leave the model whole.
    for name in (name for name in layers if input_format == "fp8" and layers[name] != "fp8"):
        try:
            convert(name, keep=False)
        except ValueError as error:
            raise ValueError(f"{_OPERATION}: {name}: {error}") from None
    for name in layers:
        convert(name, keep=True)
    mend_norms(model)
    quantizer: Any = Quantizer(Config(), pre_quantized=False)
    model.hf_quantizer = quantizer
    quantizer.preprocess_model(model)
    quantizer.postprocess_model(model)
    return model


def _checked_amax(model: PreTrainedModel, name: str) -> float:
    largest = 0.0
    for key, parameter in model.get_submodule(name).named_parameters(name):
        if parameter.is_meta:
            raise ValueError(
                f"{_OPERATION}: {key} is offloaded; `blockscale quantize` needs no room"
            )
        if not key.endswith("bias"):
            largest = max(check_amax(f"{_OPERATION}: {key}", largest_magnitude(parameter)), largest)
    return largest


def check_amax(subject: str, amax: float) -> float:
    if math.isnan(amax) or amax > _LARGEST_WEIGHT:
        raise ValueError(f"{subject} must be finite, and at most 2^127, but holds {amax}")
    return amax


def _quantize_expert(module: Any, format: str, expert: int) -> Expert:
    gate_up, down = (
        w[expert].T if module.is_transposed else w[expert]
        for w in (module.gate_up_proj, module.down_proj)
    )
    amaxes = [largest_magnitude(w) if format == "nvfp4" else 0.0 for w in (gate_up, down)]
    gate, up = (quantize_weight(w, format, amaxes[0]) for w in split_gate_and_up(module, gate_up))
    result = Expert(join_gate_and_up(gate, up), quantize_weight(down, format, amaxes[1]))
    if module.has_bias:
        result.gate_up_bias = torch.cat(split_gate_and_up(module, module.gate_up_proj_bias[expert]))
        result.down_bias = module.down_proj_bias[expert]
    return result
