"""What vLLM's names for the experts' activations mean."""

from typing import Any

import blockscale as bs
from blockscale.compat._engine_experts import Gating

# None of these takes a number from the layer.
_FIXED = {
    "swigluoai": Gating(bs.SwiGLU(7.0, 1.702, 1.0), "interleaved"),
    "gelu": Gating(bs.GeGLU("none"), "halves"),
    "gelu_tanh": Gating(bs.GeGLU("tanh"), "halves"),
    "relu2_no_mul": Gating(bs.ReLU2(), None),
}


def gating_of(layer: Any) -> Gating | None:
    """None if we have no such activation."""
    if layer.swiglu_alpha not in (None, 1) or layer.swiglu_beta not in (None, 0):
        return None
    if layer.activation.value == "silu":
        return Gating(bs.SwiGLU(layer.swiglu_limit or None), "halves")
    return None if layer.swiglu_limit else _FIXED.get(layer.activation.value)
