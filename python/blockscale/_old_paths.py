"""Pickles name the module that defined a class or function. This one answers for those that moved.

`Spec` and `WeightHolder` have no public name, so new pickles still use their old paths.
"""

import sys
from typing import Any

from blockscale._ops.holder import WeightHolder
from blockscale._tensors.pack import Spec

__all__ = ["Spec", "WeightHolder"]

for _name in ("grouped", "holder", "linear", "moe", "pack", "quantize", "route", "swizzle"):
    sys.modules[f"blockscale._{_name}"] = sys.modules[__name__]


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(sys.modules["blockscale"], name)
