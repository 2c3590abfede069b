"""The description of a router, for `routed_moe` and its reference."""

import dataclasses

from torch import Tensor

from blockscale._tensors.pack import PackedWeight
from blockscale._tensors.qtensor import QTensor


@dataclasses.dataclass(frozen=True, eq=False)
class Router:
    """A router's weight [E, H], as `linear` takes it, and `route`'s options for its logits."""

    __module__ = "blockscale"  # as pickles name it

    weight: PackedWeight | QTensor | Tensor
    top_k: int
    score: str
    _: dataclasses.KW_ONLY
    bias: Tensor | None = None
    normalize: bool = True
    scale: float = 1.0
