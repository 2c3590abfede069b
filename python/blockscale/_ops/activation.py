"""The activation between an expert's two projections."""

import dataclasses

from blockscale._checks import check_finite, check_positive


@dataclasses.dataclass(frozen=True)
class SwiGLU:
    """g * sigmoid(alpha * g) * (u + up_offset), for g = min(gate, limit), u = clamp(up, +-limit).

    DeepSeek-V4 has SwiGLU(10.0), and gpt-oss SwiGLU(7.0, 1.702, 1.0).
    """

    __module__ = "blockscale"  # as pickles name it

    limit: float | None = None
    alpha: float = 1.0
    up_offset: float = 0.0

    def __post_init__(self) -> None:
        if self.limit is not None and self.limit != float("inf"):
            check_positive("SwiGLU", "limit", self.limit)
        check_finite("SwiGLU", "alpha", self.alpha)
        check_finite("SwiGLU", "up_offset", self.up_offset)


PLAIN_SWIGLU = SwiGLU()
