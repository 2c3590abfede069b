"""What SGLang's settings for the experts' activations mean, as its Triton runner reads them."""

from typing import Any

import blockscale as bs
from blockscale.compat._engine_experts import Gating

# By the name, and whether there is a gate. None of these takes a number from the layer.
_FIXED = {
    ("gelu", True): Gating(bs.GeGLU("none"), "halves"),
    ("gelu_tanh", True): Gating(bs.GeGLU("tanh"), "halves"),
    ("relu2", False): Gating(bs.ReLU2(), None),
}


def gating_of(config: Any) -> Gating | None:
    """Of a layer's `moe_runner_config`. None if we have no such activation."""
    kind, limit = (config.activation, config.is_gated), config.swiglu_limit or None
    alpha, beta, clamp = config.gemm1_alpha, config.gemm1_beta, config.gemm1_clamp_limit
    if (alpha, beta, clamp) == (None,) * 3:
        if kind == ("silu", True):
            return Gating(bs.SwiGLU(limit), "halves")
        return None if limit else _FIXED.get(kind)
    is_gpt_oss = kind == ("silu", True) and config.gate_up_interleaved and alpha and clamp
    if is_gpt_oss and beta is None and limit is None:
        return Gating(bs.SwiGLU(clamp, alpha, 1.0), "interleaved")
    return None
