"""What a quantized model is saved as."""

import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, revert_weight_conversion

import blockscale as bs
from blockscale.checkpoint._output import Matrix, Output
from blockscale.checkpoint._recipes import Recipe
from blockscale.checkpoint._stacking import cut_rows
from blockscale.hf._layers import quantized_layers
from blockscale.hf._originals import is_experts, is_unrouted, projection_names

_MTP_COUNTS = (
    "num_nextn_predict_layers",
    "num_mtp_layers",
    "num_mtp_modules",
    "mtp_num_hidden_layers",
    "mtp_num_layers",
)


def new_output(model: PreTrainedModel, recipes: Mapping[str, Recipe]) -> Output:
    return Output(is_gpt_oss=_has_gpt_oss_layout(model, recipes))


def _has_gpt_oss_layout(model: PreTrainedModel, recipes: Mapping[str, Recipe]) -> bool:
    """It is the only one in which others load that model: all experts in MXFP4, and no more."""
    experts = (name for name, module in model.named_modules() if is_experts(module))
    is_gpt_oss = model.config.model_type == "gpt_oss"
    return is_gpt_oss and recipes == dict.fromkeys(experts, Recipe("mxfp4"))


def portability_notes(model: PreTrainedModel, recipes: Mapping[str, Recipe]) -> list[str]:
    """For the checkpoints that others open without an error, and then compute nonsense from."""
    experts = {name: r for name, r in recipes.items() if is_experts(model.get_submodule(name))}
    if not experts or _has_gpt_oss_layout(model, recipes):
        return []
    if model.config.model_type == "gpt_oss":
        return ["Only bs.hf.load opens this. Others need gpt-oss's experts in mxfp4, and no more."]
    if any(is_unrouted(model.get_submodule(name)) for name in experts):
        return []
    patterns = [p for rule in get_model_conversion_mapping(model) for p in rule.source_patterns]
    if not any("experts.*." in pattern.replace("\\", "") for pattern in patterns):
        return ["Use bs.hf.load, not from_pretrained, which would leave these experts random."]
    if any(recipe.format == "nvfp4" for recipe in experts.values()):
        return ["Use bs.hf.load, not from_pretrained, which drops NVFP4 experts' global scales."]
    return []


def state_and_config(model: PreTrainedModel) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """One matrix at a time goes to the CPU, so that saving needs no room on a GPU."""
    layers: dict[str, Any] = dict(quantized_layers(model))
    recipes = {
        name: Recipe((layer.down if isinstance(layer, bs.Experts) else layer.weight).format)
        for name, layer in layers.items()
    }
    output, projections = new_output(model, recipes), projection_names(model)
    _keep_projection_names(model, projections)
    left = list(unquantized_matrices(model, layers))
    stored = _stored_names(model, [*layers, *left])
    state: dict[str, Tensor] = {}
    for name, layer in layers.items():
        if isinstance(layer, bs.Experts):
            for tensors in output.experts([name, stored[name]], _experts(layer), projections):
                state |= tensors
        else:
            w = layer.weight.unpack()
            if len(w.shape) == 3:
                w = bs.QTensor.cat(w[part] for part in range(len(w)))
            state |= output.linear([name, stored[name]], w, layer.bias)
    inside = {id(module) for layer in layers.values() for module in layer.modules()}
    for name, part in model.named_modules(remove_duplicate=False):
        if id(part) not in inside:
            part._save_to_state_dict(state, f"{name}." if name else "", keep_vars=False)
    _drop_mtp_count(model)
    for note in portability_notes(model, recipes):
        warnings.warn(note, stacklevel=1)
    return state, output.config([*left, *(stored[name] for name in left)])


def unquantized_matrices(model: PreTrainedModel, quantized: Collection[str]) -> Iterator[str]:
    """Whatever an engine may take for a linear layer, such as a router."""
    projections = projection_names(model)
    for name, module in model.named_modules():
        weight = module._parameters.get("weight")
        if name in quantized or isinstance(module, nn.Embedding):
            continue
        if weight is not None and weight.dim() == 2:
            yield name
        elif is_experts(module) or hasattr(module, "has_gate"):
            yield from (f"{name}.*.{projection}" for projection in projections)


def _keep_projection_names(model: Any, projections: Sequence[str]) -> None:
    """A rule that gives another layer one of these names would, reversed, rename the experts'."""
    rules = getattr(model, "_weight_conversions", None) or get_model_conversion_mapping(
        model, add_legacy=False
    )
    harmless = [
        rule
        for rule in rules
        if not isinstance(rule, WeightRenaming)
        or not any(target.strip("\\.") in projections for target in rule.target_patterns)
    ]
    if len(harmless) < len(rules) and any(map(is_experts, model.modules())):
        model._weight_conversions = harmless


def _stored_names(model: PreTrainedModel, names: Sequence[str]) -> dict[str, str]:
    """What `save_pretrained` renames these modules to."""
    marks = {name: torch.empty(0) for name in names}
    renamed = revert_weight_conversion(
        model, {f"{name}.mark": mark for name, mark in marks.items()}
    )
    found = {id(mark): name.removesuffix(".mark") for name, mark in renamed.items()}
    return {name: found.get(id(mark), name) for name, mark in marks.items()}


def _experts(layer: bs.Experts) -> Iterator[list[Matrix]]:
    width = layer.intermediate_size
    parts = [slice(0, width), slice(width, None)] if layer.activation.is_gated else [slice(None)]
    if layer.gate_up.spec.gate_up == "interleaved":
        parts = [slice(0, None, 2), slice(1, None, 2)]
    holders = [layer.gate_up_proj] * len(parts) + [layer.down_proj]
    for e in range(layer.num_experts):
        gate_up, down = (
            bs.PackedWeight(w.spec, {key: t[e] for key, t in w.tensors.items()}).unpack()
            for w in (layer.gate_up, layer.down)
        )
        weights = [*(cut_rows(gate_up, rows) for rows in parts), down]
        yield [
            (w, None if holder.bias is None else holder.bias[e, rows])
            for w, holder, rows in zip(weights, holders, (*parts, slice(None)), strict=True)
        ]


def _drop_mtp_count(model: PreTrainedModel) -> None:
    """transformers builds no layers for multi-token prediction, and engines would seek them."""
    stated = [
        (config, key)
        for config in (model.config, model.config.get_text_config())
        for key in _MTP_COUNTS
        if vars(config).get(key)
    ]
    if stated and not any("mtp" in name for name, _ in model.named_modules()):
        for config, key in stated:
            setattr(config, key, 0)
        warnings.warn(
            f"the model holds no MTP layers, so it is saved with {stated[0][1]} = 0; "
            "`blockscale quantize` keeps those of a checkpoint",
            stacklevel=1,
        )
