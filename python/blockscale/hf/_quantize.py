"""Quantizes a transformers model in memory."""

from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from blockscale.checkpoint._checkpoint import check_input_format
from blockscale.checkpoint._recipes import Recipe, checked_amax
from blockscale.checkpoint._stacking import Expert, join_gate_and_up, stack_experts
from blockscale.hf._choice import Request, choose_layers
from blockscale.hf._layers import install_experts, mend_norms, replace_linear
from blockscale.hf._originals import activation_of, has_bias, is_experts, is_transposed, split_rows
from blockscale.hf._quantizer import Config, Quantizer

_OPERATION = "hf.quantize"


@torch.no_grad()
def quantize_model(
    model: PreTrainedModel, request: Request, input_format: str | None
) -> PreTrainedModel:
    if not isinstance(model, PreTrainedModel):
        raise ValueError(f"{_OPERATION}: model must be a transformers model, got {type(model)}")
    check_input_format(_OPERATION, input_format)
    if getattr(model, "is_quantized", False):
        raise ValueError(f"{_OPERATION}: the model is quantized already")
    choice = choose_layers(model, request)
    recipes = choice.recipes
    amaxes = {name: _checked_amax(model, name) for name in recipes}

    def convert(name: str, *, keep: bool) -> None:
        module: Any = model.get_submodule(name)
        if is_experts(module):
            experts = stack_experts(
                partial(_quantize_expert, module, recipes[name]),
                range(len(module.down_proj)),
                module.down_proj.device,
                input_format,
                activation_of(name, module),
            )
            if keep:
                install_experts(model, name, experts)
        else:
            w = recipes[name].quantize(module.weight, max(amaxes[n] for n in choice.joined[name]))
            replace_linear(model, name, w, module.bias, input_format)
            if not keep:
                model.set_submodule(name, module)

    # Only packing tells whether FP4 weights fit FP8, and a refusal must leave the model whole.
    for name in (
        name for name in recipes if input_format == "fp8" and recipes[name].format != "fp8"
    ):
        try:
            convert(name, keep=False)
        except ValueError as error:
            raise ValueError(f"{_OPERATION}: {name}: {error}") from None
    for name in recipes:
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
            largest = max(checked_amax(parameter, f"{_OPERATION}: {key}"), largest)
    return largest


def _quantize_expert(module: Any, recipe: Recipe, expert: int) -> Expert:
    gate_up, down = (
        w[expert].T if is_transposed(module) else w[expert]
        for w in (module.gate_up_proj, module.down_proj)
    )
    gate, up, down = recipe.quantize_expert([*split_rows(module, gate_up), down])
    result = Expert(join_gate_and_up(gate, up), down)
    if has_bias(module):
        result.gate_up_bias = torch.cat(split_rows(module, module.gate_up_proj_bias[expert]))
        result.down_bias = module.down_proj_bias[expert]
    return result
