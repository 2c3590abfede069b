"""The activation between an expert's two projections."""

import dataclasses
from typing import ClassVar

from blockscale._checks import bad, check_choice, check_finite, check_positive


@dataclasses.dataclass(frozen=True)
class SwiGLU:
    """g * sigmoid(alpha * g) * (u + up_offset), for g = min(gate, limit), u = clamp(up, +-limit).

    DeepSeek-V4 has SwiGLU(10.0), and gpt-oss SwiGLU(7.0, 1.702, 1.0).
    """

    __module__ = "blockscale"  # as pickles name it

    is_gated: ClassVar[bool] = True

    limit: float | None = None
    alpha: float = 1.0
    up_offset: float = 0.0

    def __post_init__(self) -> None:
        if self.limit is not None and self.limit != float("inf"):
            check_positive("SwiGLU", "limit", self.limit)
        check_finite("SwiGLU", "alpha", self.alpha)
        check_finite("SwiGLU", "up_offset", self.up_offset)


@dataclasses.dataclass(frozen=True)
class GeGLU:
    """gelu(gate) * up, as in Gemma. `approximate` is that of torch's gelu: "tanh" or "none"."""

    __module__ = "blockscale"  # as pickles name it

    is_gated: ClassVar[bool] = True

    approximate: str = "tanh"

    def __post_init__(self) -> None:
        check_choice("GeGLU", "approximate", self.approximate, ("tanh", "none"))


@dataclasses.dataclass(frozen=True)
class ReLU2:
    """relu(up) ** 2, as in Nemotron. There is no gate, so `gate_up` has only the I up rows."""

    __module__ = "blockscale"  # as pickles name it

    is_gated: ClassVar[bool] = False


Activation = SwiGLU | GeGLU | ReLU2

PLAIN_SWIGLU = SwiGLU()


def check_activation(operation: str, activation: Activation) -> None:
    if not isinstance(activation, (SwiGLU, GeGLU, ReLU2)):
        raise bad(operation, "activation", "be a SwiGLU, a GeGLU or a ReLU2", activation)
