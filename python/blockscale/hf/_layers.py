"""The quantized layers of a model, and the layers of transformers that they stand for.

Each runs where its weights are, and returns its result to where its input was. So what a device map
leaves on the CPU runs on the CPU's kernels.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

import blockscale as bs
from blockscale._holder import WeightHolder
from blockscale.checkpoint._stacking import with_scales_for_each_row

NAME = "blockscale"
EXPERT_PARAMETERS = ("gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias")


class QuantizedLinear(bs.Linear):
    def forward(self, x: Tensor | bs.QTensor) -> Tensor:
        return super().forward(x.to(self.packed.device)).to(x.device)


class QuantizedGroupedLinear(WeightHolder):
    """DeepSeek-V4's output projection: [..., G, K] by a weight [G * N, K] gives [..., G, N]."""

    def __init__(self, w: bs.QTensor, groups: int, input_format: str | None) -> None:
        if (w.shape[0] // groups) % w.block[0] != 0:
            w = with_scales_for_each_row(w)
        data, scales, scale = (
            t if t is None or t.dim() == 0 else t.unflatten(0, (groups, -1))
            for t in (w.data, w.scales, w.global_scale)
        )
        assert data is not None
        assert scales is not None
        super().__init__(
            bs.QTensor(w.format, data, scales, scale, w.block), None, input_format, None
        )

    def forward(self, x: Tensor) -> Tensor:
        y = bs.batched_linear(x.reshape(-1, *x.shape[-2:]).to(self.packed.device), self.weight)
        return y.view(*x.shape[:-1], y.shape[-1]).to(x.device)


def is_linear(module: nn.Module) -> bool:
    is_plain = type(module).forward is nn.Linear.forward
    return isinstance(module, nn.Linear) and (is_plain or _is_grouped(module))


def _is_grouped(module: nn.Module) -> bool:
    return type(module).__name__.endswith("GroupedLinear") and hasattr(module, "n_groups")


def replace_linear(
    model: nn.Module, name: str, w: bs.QTensor, bias: Tensor | None, input_format: str | None
) -> None:
    old: Any = model.get_submodule(name)
    new: nn.Module
    if _is_grouped(old):
        new = QuantizedGroupedLinear(w, old.n_groups, input_format)
    else:
        new = QuantizedLinear(w, bias, input_format=input_format)
    model.set_submodule(name, new.train(old.training))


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


def install_experts(module: nn.Module, experts: bs.Experts) -> None:
    for name in EXPERT_PARAMETERS:
        if hasattr(module, name):
            delattr(module, name)
    module.quantized = experts


def mend_norms(model: nn.Module) -> None:
    """transformers loads V4's norms in float32, and its bfloat16 layers refuse their results."""
    for module in model.modules():
        is_norm = type(module).__name__ == "DeepseekV4RMSNorm"
        is_mended = _in_type_of_input in module._forward_hooks.values()
        if is_norm and not is_mended and module.get_parameter("weight").dtype != model.dtype:
            module.register_forward_hook(_in_type_of_input)


def _in_type_of_input(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return output.to(inputs[0].dtype)


def quantized_layers(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, module in model.named_modules():
        if isinstance(module, QuantizedLinear | QuantizedGroupedLinear):
            yield name, module
        elif is_experts(module) and isinstance(getattr(module, "quantized", None), bs.Experts):
            yield name, module.get_submodule("quantized")


def _run_experts(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    if hasattr(module, "quantized"):
        device = module.quantized.down_proj.packed.device
        y = module.quantized(*(t.to(device) for t in (hidden_states, top_k_weights, top_k_index)))
    else:  # a layer that the checkpoint leaves unquantized
        y = type(module).forward.__wrapped__(module, hidden_states, top_k_index, top_k_weights)
    result: Tensor = y.to(hidden_states.device)
    return result


ALL_EXPERTS_FUNCTIONS.register(NAME, _run_experts)
