"""Recognizes the layers of transformers that ours can stand for, and reads their conventions."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

import blockscale as bs

EXPERT_PARAMETERS = ("gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias")


def is_linear(module: nn.Module) -> bool:
    is_plain = type(module).forward is nn.Linear.forward
    return isinstance(module, nn.Linear) and (is_plain or is_batched(module))


def is_batched(module: nn.Module) -> bool:
    return type(module).__name__.endswith("GroupedLinear") and hasattr(module, "n_groups")


def is_experts(module: nn.Module) -> bool:
    """Whether it has gated experts that run through transformers' experts hook."""
    return getattr(module, "has_gate", False) and hasattr(module, "is_concatenated")


def activation_of(name: str, module: Any) -> bs.SwiGLU:
    """Models state it in many ways, so each candidate is tried against the module's own."""
    gate, up = torch.cartesian_prod(*[torch.tensor([-40, -3, -0.5, 1, 6, 40], device="cpu")] * 2).T
    both = torch.cat([gate, up]) if module.is_concatenated else torch.stack([gate, up], 1).flatten()
    expected = module._apply_gate(both[None])[0]

    def stated(key: str) -> list[float]:
        values = (getattr(module, key, None), getattr(module, f"swiglu_{key}", None))
        return [value for value in values if isinstance(value, int | float) and value > 0]

    limits = [*stated("limit"), torch.inf]
    for limit, alpha, offset in itertools.product(limits, [*stated("alpha"), 1.0], (0.0, 1.0)):
        g, u = gate.clamp(max=limit), up.clamp(-limit, limit)
        if torch.allclose(g * (alpha * g).sigmoid() * (u + offset), expected, 1e-5, 1e-6):
            return bs.SwiGLU(None if limit == torch.inf else limit, alpha, offset)
    raise ValueError(f"{name}: the experts' activation is no SwiGLU, and only that is supported")


def split_gate_and_up(module: Any, rows: Tensor) -> tuple[Tensor, Tensor]:
    """One expert's gate_up rows, or their bias, in the order that `module` has them."""
    gate, up = rows.chunk(2) if module.is_concatenated else (rows[0::2], rows[1::2])
    return gate, up
