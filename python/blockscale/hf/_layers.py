"""The quantized layers of a model, and how they take the place of transformers' own.

Each runs where its weights are, and returns its result to where its input was. So what a device map
leaves on the CPU runs on the CPU's kernels.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

import blockscale as bs
from blockscale.checkpoint._stacking import with_scales_for_each_row
from blockscale.hf._joining import JoinableLinear, traced_product
from blockscale.hf._originals import expert_parameters, is_batched, is_experts, is_unrouted
from blockscale.hf._state_dicts import accept_float_experts

NAME = "blockscale"

_is_compiling = torch.compiler.is_compiling


class QuantizedLinear(JoinableLinear):
    def forward(self, x: Tensor | bs.QTensor) -> Tensor:
        # The host bounds uncompiled decoding, so this avoids `to` and a module's slow lookups.
        buffers: dict[str, Any] = self._buffers
        device, bias = buffers["packed"].device, buffers["bias"]
        if x.device != device:
            return bs.linear(x.to(device), self.weight, bias=bias).to(x.device)
        if _is_compiling() and isinstance(x, Tensor):
            return traced_product(self, x)
        return bs.linear(x, self.weight, bias=bias)


class QuantizedGroupedLinear(bs.BatchedLinear):
    """DeepSeek-V4's output projection: [..., G, K] by a weight [G * N, K] gives [..., G, N]."""

    def __init__(self, w: bs.QTensor, batch: int, input_format: str | None) -> None:
        if (w.shape[0] // batch) % w.block[0] != 0:
            w = with_scales_for_each_row(w)
        data, scales, scale = (
            t if t is None or t.dim() == 0 else t.unflatten(0, (batch, -1))
            for t in (w.data, w.scales, w.global_scale)
        )
        assert data is not None
        assert scales is not None
        super().__init__(
            bs.QTensor(w.format, data, scales, scale, w.block), input_format=input_format
        )

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        y = super().forward(x.reshape(-1, *x.shape[-2:]).to(self.packed.device))
        return y.view(*x.shape[:-1], y.shape[-1]).to(x.device)


def replace_linear(
    model: nn.Module, name: str, w: bs.QTensor, bias: Tensor | None, input_format: str | None
) -> None:
    old: Any = model.get_submodule(name)
    new: nn.Module
    if is_batched(old):
        new = QuantizedGroupedLinear(w, old.n_groups, input_format)
    else:
        new = QuantizedLinear(w, bias, input_format=input_format)
    model.set_submodule(name, new.train(old.training))


def install_experts(model: Any, name: str, experts: bs.Experts) -> None:
    module = model.get_submodule(name)
    accept_float_experts(module, model.dtype, experts.down.device)
    for key in expert_parameters(module):
        if hasattr(module, key):
            delattr(module, key)
    module.quantized = experts
    if is_unrouted(module):
        # Where accelerate's hooks have wrapped forward, they call this one.
        method = "_old_forward" if hasattr(module, "_old_forward") else "forward"
        setattr(module, method, functools.partial(_run_unrouted, experts))


def needs_experts_hook(model: nn.Module) -> bool:
    return any(
        hasattr(m, "quantized") and not is_unrouted(m) for m in model.modules() if is_experts(m)
    )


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


def quantized_values(model: nn.Module) -> int:
    """The number of weights and biases that the quantized layers stand for."""
    holders: list[Any] = []
    for _, layer in quantized_layers(model):
        holders += layer.children() if isinstance(layer, bs.Experts) else [layer]
    return sum(h.weight.shape.numel() + (0 if h.bias is None else h.bias.numel()) for h in holders)


def _run_experts(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    inputs, home = (hidden_states, top_k_weights, top_k_index), hidden_states.device
    experts = module._modules.get("quantized")
    if experts is None:  # a layer that the checkpoint leaves unquantized
        y = type(module).forward.__wrapped__(module, hidden_states, top_k_index, top_k_weights)
    else:
        device = experts._modules["down_proj"]._buffers["packed"].device
        is_in_place = device == home == top_k_weights.device == top_k_index.device
        y = experts(*(inputs if is_in_place else [t.to(device) for t in inputs]))
    result: Tensor = y if y.device == home else y.to(home)
    return result


def _run_unrouted(experts: bs.Experts, hidden_states: Tensor) -> Tensor:
    x = hidden_states.view(experts.num_experts, -1, experts.hidden_size).to(experts.down.device)
    counts = torch.full(x.shape[:1], x.shape[1], dtype=torch.int32, device=x.device)
    return (
        experts.masked(x, counts, expected_rows=x.shape[1]).flatten(0, 1).to(hidden_states.device)
    )


ALL_EXPERTS_FUNCTIONS.register(NAME, _run_experts)
