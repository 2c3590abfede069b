"""Quantizes a transformers model in memory."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils.logging import tqdm

import blockscale as bs
from blockscale.checkpoint._calibrated import Inputs
from blockscale.checkpoint._checkpoint import check_input_format
from blockscale.checkpoint._files import Files
from blockscale.checkpoint._recipes import Recipe, checked_amax
from blockscale.checkpoint._stacking import Expert, join_gate_and_up, stack_experts
from blockscale.hf._calibration import Observations, calibrate_model, calibration_windows
from blockscale.hf._choice import Request, choose_layers
from blockscale.hf._layers import install_experts, mend_norms, replace_linear
from blockscale.hf._limits import MOST_CALIBRATION_BYTES
from blockscale.hf._originals import activation_of, is_experts, is_linear, read_expert
from blockscale.hf._quantizer import Config, Quantizer
from blockscale.hf._state_dicts import accept_quantized_weight
from blockscale.hf._tokenizer import tokenize

_OPERATION = "hf.quantize"


@torch.no_grad()
def quantize_model(
    model: PreTrainedModel,
    request: Request,
    input_format: str | None,
    measure: Callable[[list[str]], Observations],
) -> PreTrainedModel:
    """`measure` is given the layers that are searched, once the model has passed all checks."""
    if not isinstance(model, PreTrainedModel):
        raise ValueError(f"{_OPERATION}: model must be a transformers model, got {type(model)}")
    check_input_format(_OPERATION, input_format)
    if getattr(model, "is_quantized", False):
        raise ValueError(f"{_OPERATION}: the model is quantized already")
    choice = choose_layers(model, request)
    recipes = choice.recipes
    amaxes = {name: _checked_amax(model, name) for name in recipes}
    seen = measure(choice.searched())

    def convert(name: str, *, keep: bool) -> None:
        module: Any = model.get_submodule(name)
        if is_experts(module):
            experts = stack_experts(
                partial(_quantize_expert, module, recipes[name], partial(seen.of_expert, name)),
                range(len(module.down_proj)),
                module.down_proj.device,
                input_format,
                activation_of(name, module),
            )
            if keep:
                install_experts(model, name, experts)
        else:
            amax = max(amaxes[n] for n in choice.joined[name])
            w = recipes[name].quantize(module.weight, amax, seen.of_linear(name))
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
    for module in map(model.get_submodule, choice.left):
        if is_linear(module):
            accept_quantized_weight(module, request.format)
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


def _quantize_expert(
    module: Any,
    recipe: Recipe,
    inputs: Callable[[int], tuple[Inputs | None, Inputs | None]],
    expert: int,
) -> Expert:
    weights, biases = read_expert(module, expert)
    *first, down = recipe.quantize_expert(weights, inputs(expert))
    has_gate = len(first) == 2
    result = (
        Expert(join_gate_and_up(*first), down) if has_gate else Expert(first[0], down, layout=None)
    )
    if found := [bias for bias in biases if bias is not None]:
        result.gate_up_bias, result.down_bias = torch.cat(found[:-1]), found[-1]
    return result


def observations_of(
    model: PreTrainedModel,
    calibration: str | Tensor | Sequence[int] | None,
    tokens: int,
    layers: list[str],
) -> Observations:
    bs.checks.check_count(_OPERATION, "calibration_tokens", tokens, 1)
    if calibration is None:
        return Observations()
    windows = calibration_windows(model, _token_ids(model, calibration), tokens)
    return calibrate_model(model, layers, windows, partial(tqdm, desc="Calibrating"))


def _token_ids(model: PreTrainedModel, calibration: str | Tensor | Sequence[int]) -> Tensor:
    if isinstance(calibration, str):
        if not model.name_or_path:
            raise ValueError(
                f"{_OPERATION}: the model was not loaded from a checkpoint, so it has no "
                "tokenizer; give calibration as token ids"
            )
        if (length := len(calibration.encode())) > MOST_CALIBRATION_BYTES:
            rule = f"have at most {MOST_CALIBRATION_BYTES} bytes"
            raise bs.checks.bad(_OPERATION, "calibration", rule, length)
        files = Files(model.name_or_path, getattr(model.config, "_commit_hash", None))
        return tokenize(files, model.config, calibration)
    is_list = isinstance(calibration, list | tuple) and all(type(i) is int for i in calibration)
    ids = torch.tensor(calibration) if is_list else calibration
    if (
        not isinstance(ids, Tensor)
        or ids.dtype not in (torch.int32, torch.int64)
        or ids.numel() == 0
    ):
        raise bs.checks.bad(_OPERATION, "calibration", "be a text, or some token ids", calibration)
    size = model.config.get_text_config().vocab_size
    for extreme in map(int, ids.aminmax()):
        bs.checks.check_count(_OPERATION, "each id of calibration", extreme, 0, size - 1)
    return ids.flatten()
