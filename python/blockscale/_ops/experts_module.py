"""The expert layer as a module."""

from typing import Any

import torch
from torch import Tensor

from blockscale._checks import bad, check_choice, check_count, check_fits
from blockscale._ops.activation import PLAIN_SWIGLU, Activation, check_activation
from blockscale._ops.holder import WeightHolder
from blockscale._ops.moe import check_expert_shapes, masked_moe, moe, routed_moe
from blockscale._ops.router import Router
from blockscale._ops.shared_expert import Shared, SharedWeight, check_shared, shared_input_format
from blockscale._tensors.pack import PackedWeight
from blockscale._tensors.qtensor import QTensor

_PROJECTIONS = ("gate_up_proj", "down_proj", "shared_gate_up_proj", "shared_down_proj")


class Experts(torch.nn.Module):
    """`moe` with packed weights: gate_up [E, 2 I, H] and down [E, H, I].

    `layout` is the order of gate_up's rows and of its bias: "halves" or "interleaved". `shared` is
    `moe`'s, and is packed too. It casts, moves, saves and loads as `Linear` does.

    If the activation has no gate, gate_up is [E, I, H], and `layout` does not apply.
    """

    __module__ = "blockscale"  # as pickles name it

    shared_intermediate_size = 0  # without a shared expert, as in pickles that lack it

    def __init__(
        self,
        gate_up: QTensor | PackedWeight,
        down: QTensor | PackedWeight,
        *,
        layout: str = "halves",
        input_format: str | None = None,
        activation: Activation = PLAIN_SWIGLU,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        first_expert: int = 0,
        shared: Shared | None = None,
    ) -> None:
        super().__init__()
        parts = (("gate_up", gate_up, gate_up_bias), ("down", down, down_bias))
        for name, w, _ in parts:
            if not isinstance(w, QTensor | PackedWeight):
                raise bad("Experts", name, "be a QTensor or a PackedWeight", w)
        check_activation("Experts", activation)
        check_expert_shapes("Experts", gate_up, down, activation.is_gated)
        for name, w, bias in parts:
            if bias is not None:
                check_fits("Experts", f"{name}_bias", bias, w.shape[:2], w.device)
        check_choice("Experts", "layout", layout, ("halves", "interleaved"))
        if isinstance(gate_up, PackedWeight):
            layout = gate_up.spec.gate_up or layout
        check_count("Experts", "first_expert", first_expert, 0)
        self.num_experts, self.hidden_size, self.intermediate_size = down.shape
        if shared is not None:
            self.shared_intermediate_size = check_shared(
                "Experts", shared, self.hidden_size, down.device, activation.is_gated
            )
        self.activation = activation
        self.first_expert = first_expert
        order, shared_order = (layout, "halves") if activation.is_gated else (None, None)
        self.gate_up_proj = WeightHolder(gate_up, gate_up_bias, input_format, order)
        self.down_proj = WeightHolder(down, down_bias, input_format, None)
        if shared is not None:
            self.shared_gate_up_proj = _hold_shared(
                shared[0], self.gate_up, input_format, shared_order
            )
            self.shared_down_proj = _hold_shared(shared[1], self.down, input_format, None)

    @property
    def gate_up(self) -> PackedWeight:
        return self.gate_up_proj.weight

    @property
    def down(self) -> PackedWeight:
        return self.down_proj.weight

    @property
    def shared(self) -> tuple[PackedWeight, PackedWeight] | None:
        if self.shared_intermediate_size == 0:
            return None
        return self.shared_gate_up_proj.weight, self.shared_down_proj.weight

    def _options(self) -> dict[str, Any]:
        return {
            "activation": self.activation,
            "gate_up_bias": self.gate_up_proj.bias,
            "down_bias": self.down_proj.bias,
        }

    def _token_options(self, given: dict[str, Any]) -> dict[str, Any]:
        own = {"first_expert": self.first_expert, "shared": self.shared}
        return {**own, **self._options(), **given}

    def forward(self, x: Tensor | QTensor, weights: Tensor, ids: Tensor, **options: Any) -> Tensor:
        """`options` are `moe`'s: expert_map, scale, workspace, out and out_dtype.

        `shared=None` leaves the shared expert out.
        """
        return moe(x, self.gate_up, self.down, weights, ids, **self._token_options(options))

    def routed(self, x: Tensor | QTensor, router: Router, **options: Any) -> Tensor:
        """`options` are `routed_moe`'s: ids, out, out_dtype and constant_weights.

        `shared=None` leaves the shared expert out.
        """
        return routed_moe(x, self.gate_up, self.down, router, **self._token_options(options))

    def masked(self, x: Tensor | QTensor, counts: Tensor, **options: Any) -> Tensor:
        """`options` are `masked_moe`'s: expected_rows, workspace, out and out_dtype.

        Its rows are not tokens, so the shared expert takes no part.
        """
        return masked_moe(x, self.gate_up, self.down, counts, **self._options(), **options)

    def extra_repr(self) -> str:
        width = self.shared_intermediate_size
        shared = f"shared_intermediate_size={width}, " if width > 0 else ""
        return (
            f"num_experts={self.num_experts}, first_expert={self.first_expert}, "
            f"hidden_size={self.hidden_size}, intermediate_size={self.intermediate_size}, "
            f"{shared}activation={self.activation}"
        )

    def __getstate__(self) -> dict[str, Any]:
        """Pickles name only public classes, so that later releases can open them."""
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        holders = {name: getattr(self, name) for name in _PROJECTIONS if name in self._modules}
        state["_modules"] = {
            **state["_modules"],
            **{n: (h.weight, h.bias) for n, h in holders.items()},
        }
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        modules = state["_modules"]
        for name in modules.keys() & _PROJECTIONS:
            w, bias = modules[name]
            modules[name] = WeightHolder(w, bias, None, w.spec.gate_up)
        super().__setstate__(state)  # type: ignore[no-untyped-call]


def _hold_shared(
    w: SharedWeight, routed: PackedWeight, asked: str | None, layout: str | None
) -> WeightHolder:
    if isinstance(w, PackedWeight):
        return WeightHolder(w, None, None, w.spec.gate_up)
    # Its scales may not fit FP8 where the routed experts' do.
    is_free = asked == "fastest" and routed.input_format == "fp8"
    input_format = asked if is_free else shared_input_format(w, routed.input_format)
    # Only interleaved MXFP4 rides in the launches of a thin layer.
    return WeightHolder(w, None, input_format, layout if w.format == "mxfp4" else None)
