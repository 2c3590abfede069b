"""Which layers of a model are quantized, and which of them share a global scale."""

import re

from torch import nn
from transformers import PreTrainedModel

import blockscale as bs
from blockscale.hf._originals import activation_of, is_experts, is_linear

_ROUTERS = ("gate", "router", "shared_expert_gate")
# Engines join these siblings into one matrix, and keep only one of their global scales.
_JOINED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj", "w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa", "kv_proj", "wq_a", "wkv"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)


def joined_matrix(module: str) -> str:
    """One name for all the siblings that engines join."""
    parent, _, last = module.rpartition(".")
    return next((f"{parent}.{names[0]}" for names in _JOINED if last in names), module)


def choose_layers(model: PreTrainedModel, format: str, expert_format: str) -> dict[str, str]:
    """The format of each. The head, routers and whatever the model keeps in float32 have none."""
    tied = model.all_tied_weights_keys
    shared = {key.rpartition(".")[0] for key in (*tied.keys(), *tied.values())}
    precise = [*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())]
    is_text_only = model.config.get_text_config() is model.config
    text = {id(module) for module in (model if is_text_only else model.get_decoder()).modules()}
    head: nn.Module | None = model.get_output_embeddings()
    layers = {}
    for name, module in model.named_modules():
        if id(module) not in text or module is head or name in shared:
            continue
        if any(re.search(rf"(^|\.){pattern}($|\.)", name) for pattern in precise):
            continue
        if is_experts(module):
            if all(
                size % bs.FORMATS[expert_format].k_multiple == 0
                for size in module.down_proj.shape[1:]
            ):
                activation_of(name, module)
                layers[name] = expert_format
        elif (
            is_linear(module)
            and name.rpartition(".")[2] not in _ROUTERS
            and module.in_features % bs.FORMATS[format].k_multiple == 0
        ):
            layers[name] = format
    if not layers:
        raise ValueError(
            f"{type(model).__name__} has no expert or torch.nn.Linear layers to quantize, other "
            f"than its head; their input sizes must be multiples of {bs.FORMATS[format].k_multiple}"
        )
    return layers
