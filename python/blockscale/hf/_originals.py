"""Recognizes the layers of transformers that ours can stand for, and reads their conventions."""

import itertools
import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping

import blockscale as bs
from blockscale.checkpoint._experts import SEPARATE

EXPERT_PARAMETERS = ("gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias")
# One expert's gate [I, H], up [I, H] and down [H, I], and their biases.
ExpertValues = tuple[list[Tensor], list[Tensor | None]]


def is_linear(module: nn.Module) -> bool:
    is_plain = type(module).forward is nn.Linear.forward
    return isinstance(module, nn.Linear) and (is_plain or is_batched(module))


def is_batched(module: nn.Module) -> bool:
    return type(module).__name__.endswith("GroupedLinear") and hasattr(module, "n_groups")


def is_experts(module: nn.Module) -> bool:
    """Whether it has gated experts in the stacks of EXPERT_PARAMETERS."""
    is_hooked = getattr(module, "has_gate", False) and hasattr(module, "is_concatenated")
    return is_hooked or is_unrouted(module)


def has_plain_experts(module: nn.Module) -> bool:
    """Whether an expert is no more than its three matrices, with gated() between them."""
    return is_experts(module) and not getattr(module, "has_post_expert_norm", False)


def is_unrouted(module: nn.Module) -> bool:
    """Llama 4's experts are given no routing, but as many rows each, and pass through no hook."""
    return type(module).__name__ == "Llama4TextExperts"


def is_transposed(module: Any) -> bool:
    return is_unrouted(module) or module.is_transposed


def is_interleaved(module: Any) -> bool:
    return not (is_unrouted(module) or module.is_concatenated)


def has_bias(module: Any) -> bool:
    return not is_unrouted(module) and module.has_bias


def expert_sizes(module: Any) -> tuple[int, int, int]:
    """E, H and I."""
    count, hidden, width = (
        module.down_proj.mT if is_transposed(module) else module.down_proj
    ).shape
    return count, hidden, width


def projection_names(model: PreTrainedModel) -> tuple[str, str, str]:
    """What this kind of model's checkpoints call an expert's gate, up and down."""
    patterns = (p for rule in get_model_conversion_mapping(model) for p in rule.source_patterns)
    return SEPARATE[any(re.search(r"experts.*\.w1", pattern) for pattern in patterns)]


def read_expert(module: Any, expert: int) -> ExpertValues:
    gate_up, down = (
        w[expert].T if is_transposed(module) else w[expert]
        for w in (module.gate_up_proj, module.down_proj)
    )
    biases: list[Tensor | None] = [None] * 3
    if has_bias(module):
        halves = split_rows(module, module.gate_up_proj_bias[expert])
        biases = [*halves, module.down_proj_bias[expert]]
    return [*split_rows(module, gate_up), down], biases


def gated(module: Any, gate: Tensor, up: Tensor) -> Tensor:
    """The module's own activation, of two [T, I]."""
    result: Tensor = (
        module.act_fn(gate) * up
        if is_unrouted(module)
        else module._apply_gate(join_rows(module, gate.T, up.T).T)
    )
    return result


def activation_of(name: str, module: Any) -> bs.SwiGLU:
    """Models state it in many ways, so each candidate is tried against the module's own."""
    if not has_plain_experts(module):
        raise ValueError(f"{name}: each expert's result passes a norm, which is not supported")
    values = torch.tensor([-1e4, -40, -3, -0.5, 1, 6, 40, 1e4], dtype=torch.float32, device="cpu")
    gate, up = torch.cartesian_prod(values, values).T
    expected = gated(module, gate[None], up[None])[0]

    def stated(key: str) -> list[float]:
        values = (getattr(module, key, None), getattr(module, f"swiglu_{key}", None))
        return [value for value in values if isinstance(value, int | float) and value > 0]

    limits = [*stated("limit"), torch.inf]
    for limit, alpha, offset in itertools.product(limits, [*stated("alpha"), 1.0], (0.0, 1.0)):
        g, u = gate.clamp(max=limit), up.clamp(-limit, limit)
        if torch.allclose(g * (alpha * g).sigmoid() * (u + offset), expected, 1e-5, 1e-6):
            return bs.SwiGLU(None if limit == torch.inf else limit, alpha, offset)
    raise ValueError(f"{name}: the experts' activation is no SwiGLU, and only that is supported")


def split_rows(module: Any, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Gate and up, from one expert's rows, or their bias, in the order that `module` has them."""
    gate, up = (rows[0::2], rows[1::2]) if is_interleaved(module) else rows.chunk(2)
    return gate, up


def join_rows(module: Any, gate: Tensor, up: Tensor) -> Tensor:
    return torch.stack([gate, up], int(is_interleaved(module))).flatten(0, 1)
