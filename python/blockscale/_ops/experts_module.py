"""The expert layer as a module."""

from typing import Any

import torch
from torch import Tensor

from blockscale._checks import bad, check_choice, check_count, check_fits
from blockscale._ops.activation import PLAIN_SWIGLU, SwiGLU
from blockscale._ops.holder import WeightHolder
from blockscale._ops.moe import check_expert_shapes, masked_moe, moe
from blockscale._tensors.pack import PackedWeight
from blockscale._tensors.qtensor import QTensor

_PROJECTIONS = ("gate_up_proj", "down_proj")


class Experts(torch.nn.Module):
    """`moe` with packed weights: gate_up [E, 2 I, H] and down [E, H, I].

    `layout` is the order of gate_up's rows and of its bias: "halves" or "interleaved". It casts,
    moves, saves and loads as `Linear` does.
    """

    __module__ = "blockscale"  # as pickles name it

    def __init__(
        self,
        gate_up: QTensor | PackedWeight,
        down: QTensor | PackedWeight,
        *,
        layout: str = "halves",
        input_format: str | None = None,
        activation: SwiGLU = PLAIN_SWIGLU,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        first_expert: int = 0,
    ) -> None:
        super().__init__()
        parts = (("gate_up", gate_up, gate_up_bias), ("down", down, down_bias))
        for name, w, _ in parts:
            if not isinstance(w, QTensor | PackedWeight):
                raise bad("Experts", name, "be a QTensor or a PackedWeight", w)
        check_expert_shapes("Experts", gate_up, down)
        for name, w, bias in parts:
            if bias is not None:
                check_fits("Experts", f"{name}_bias", bias, w.shape[:2], w.device)
        check_choice("Experts", "layout", layout, ("halves", "interleaved"))
        if isinstance(gate_up, PackedWeight):
            layout = gate_up.spec.gate_up or layout
        if not isinstance(activation, SwiGLU):
            raise bad("Experts", "activation", "be a SwiGLU", activation)
        check_count("Experts", "first_expert", first_expert, 0)
        self.num_experts, self.hidden_size, self.intermediate_size = down.shape
        self.activation = activation
        self.first_expert = first_expert
        self.gate_up_proj = WeightHolder(gate_up, gate_up_bias, input_format, layout)
        self.down_proj = WeightHolder(down, down_bias, input_format, None)

    @property
    def gate_up(self) -> PackedWeight:
        return self.gate_up_proj.weight

    @property
    def down(self) -> PackedWeight:
        return self.down_proj.weight

    def _options(self) -> dict[str, Any]:
        return {
            "activation": self.activation,
            "gate_up_bias": self.gate_up_proj.bias,
            "down_bias": self.down_proj.bias,
        }

    def forward(self, x: Tensor | QTensor, weights: Tensor, ids: Tensor, **options: Any) -> Tensor:
        """`options` are `moe`'s: expert_map, scale, workspace, out and out_dtype."""
        options = {"first_expert": self.first_expert, **self._options(), **options}
        return moe(x, self.gate_up, self.down, weights, ids, **options)

    def masked(self, x: Tensor | QTensor, counts: Tensor, **options: Any) -> Tensor:
        """`options` are `masked_moe`'s: expected_rows, workspace, out and out_dtype."""
        return masked_moe(x, self.gate_up, self.down, counts, **self._options(), **options)

    def extra_repr(self) -> str:
        return (
            f"num_experts={self.num_experts}, first_expert={self.first_expert}, "
            f"hidden_size={self.hidden_size}, intermediate_size={self.intermediate_size}, "
            f"activation={self.activation}"
        )

    def __getstate__(self) -> dict[str, Any]:
        """Pickles name only public classes, so that later releases can open them."""
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        holders = {name: getattr(self, name) for name in _PROJECTIONS}
        state["_modules"] = {
            **state["_modules"],
            **{n: (h.weight, h.bias) for n, h in holders.items()},
        }
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        modules = state["_modules"]
        for name in _PROJECTIONS:
            w, bias = modules[name]
            modules[name] = WeightHolder(w, bias, None, w.spec.gate_up)
        super().__setstate__(state)  # type: ignore[no-untyped-call]
