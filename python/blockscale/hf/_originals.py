"""Recognizes the layers of transformers that ours can stand for, and reads their conventions."""

import itertools
import re
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping

import blockscale as bs
from blockscale.checkpoint._experts import SEPARATE

_WITH_GATE = ("gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias")
_WITHOUT_GATE = ("up_proj", "down_proj", "up_proj_bias", "down_proj_bias")
EXPERT_PARAMETERS = tuple(dict.fromkeys(_WITH_GATE + _WITHOUT_GATE))
# One expert's gate [I, H] if it has one, up [I, H] and down [H, I], and their biases.
ExpertValues = tuple[list[Tensor], list[Tensor | None]]


def is_linear(module: nn.Module) -> bool:
    is_plain = type(module).forward is nn.Linear.forward
    return isinstance(module, nn.Linear) and (is_plain or is_batched(module))


def is_batched(module: nn.Module) -> bool:
    return type(module).__name__.endswith("GroupedLinear") and hasattr(module, "n_groups")


def is_experts(module: nn.Module) -> bool:
    """Whether it has stacks of experts. Without a gate, only plain ones with ReLU squared count."""
    if not hasattr(module, "is_concatenated") or not hasattr(module, "has_gate"):
        return is_unrouted(module)
    is_relu2 = type(getattr(module, "act_fn", None)).__name__ == "ReLUSquaredActivation"
    return has_gate(module) or (is_relu2 and not _has_norm(module))


def has_plain_experts(module: nn.Module) -> bool:
    """Whether an expert is no more than its matrices, with activated() between them."""
    return is_experts(module) and not _has_norm(module)


def _has_norm(module: nn.Module) -> bool:
    return getattr(module, "has_post_expert_norm", False)


def has_gate(module: Any) -> bool:
    return is_unrouted(module) or module.has_gate


def expert_parameters(module: Any) -> tuple[str, str, str, str]:
    """The names of its two stacks of weights, and then of their biases."""
    return _WITH_GATE if has_gate(module) else _WITHOUT_GATE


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
    names = expert_parameters(module)
    stacks = [getattr(module, name)[expert] for name in names[: 4 if has_bias(module) else 2]]
    gate_up, down = (w.T if is_transposed(module) else w for w in stacks[:2])
    weights = [*split_rows(module, gate_up), down]
    if not has_bias(module):
        return weights, [None] * len(weights)
    return weights, [*split_rows(module, stacks[2]), stacks[3]]


def activated(module: Any, *sums: Tensor) -> Tensor:
    """The module's own activation, of its gate if it has one and its up. Each is [T, I]."""
    if not has_gate(module):
        return cast(Tensor, module.act_fn(*sums))
    if is_unrouted(module):
        return cast(Tensor, module.act_fn(sums[0]) * sums[1])
    return cast(Tensor, module._apply_gate(join_rows(module, *(part.T for part in sums)).T))


def activation_of(name: str, module: Any) -> bs.Activation:
    """Models state it in many ways, so each candidate is tried against the module's own."""
    if not has_plain_experts(module):
        raise ValueError(f"{name}: each expert's result passes a norm, which is not supported")
    if not has_gate(module):
        return bs.ReLU2()
    values = torch.tensor([-1e4, -40, -3, -0.5, 1, 6, 40, 1e4], dtype=torch.float32, device="cpu")
    gate, up = torch.cartesian_prod(values, values).T
    expected = activated(module, gate[None], up[None])[0]

    def stated(key: str) -> list[float]:
        values = (getattr(module, key, None), getattr(module, f"swiglu_{key}", None))
        return [value for value in values if isinstance(value, int | float) and value > 0]

    limits = [*stated("limit"), torch.inf]
    for limit, alpha, offset in itertools.product(limits, [*stated("alpha"), 1.0], (0.0, 1.0)):
        g, u = gate.clamp(max=limit), up.clamp(-limit, limit)
        if torch.allclose(g * (alpha * g).sigmoid() * (u + offset), expected, 1e-5, 1e-6):
            return bs.SwiGLU(None if limit == torch.inf else limit, alpha, offset)
    for form in ("tanh", "none"):
        # At -3, the two differ by a tenth, and ways to write each by more than SwiGLU's do.
        if torch.allclose(nn.functional.gelu(gate, approximate=form) * up, expected, 1e-3, 1e-6):
            return bs.GeGLU(form)
    raise ValueError(f"{name}: the experts' activation is no SwiGLU or GeGLU, which a gate needs")


def split_rows(module: Any, rows: Tensor) -> tuple[Tensor, ...]:
    """Any gate, and up, from one expert's rows or their bias, in the order that `module` has."""
    if not has_gate(module):
        return (rows,)
    return (rows[0::2], rows[1::2]) if is_interleaved(module) else rows.chunk(2)


def join_rows(module: Any, *parts: Tensor) -> Tensor:
    return torch.stack(parts, int(is_interleaved(module))).flatten(0, 1)
