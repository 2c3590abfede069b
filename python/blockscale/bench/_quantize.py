"""Cases for the quantizers."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

import blockscale as bs
from blockscale.bench._case import Call, Case, Workload, random_values
from blockscale.bench._models import Model
from blockscale.bench._timing import nbytes

# A function's name in blockscale and in its reference, and its options.
_VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "mxfp4": ("quantize_mxfp4", {}),
    "nvfp4 row": ("quantize_nvfp4", {"global_scale": "row"}),
    "nvfp4 tensor": ("quantize_nvfp4", {}),
}


def _share_of_wrong_bytes(expected: Any, got: Any) -> float:
    pairs = zip(_pytree.tree_leaves(expected), _pytree.tree_leaves(got), strict=True)
    wrong = sum(
        int((a.flatten().view(torch.uint8) != b.flatten().view(torch.uint8)).sum())
        for a, b in pairs
    )
    return wrong / nbytes(expected)


def _prepare(variant: str, shape: tuple[int, int], device: torch.device) -> Workload:
    name, options = _VARIANTS[variant]
    ours: Callable[[Tensor], bs.QTensor] = functools.partial(getattr(bs, name), **options)
    x = random_values(*shape, device)
    expected = getattr(bs.reference, name)(x, **options)
    return Workload(
        Call(ours, (x,)),
        {"torch.neg": Call(torch.neg, (x,))},
        functools.partial(_share_of_wrong_bytes, expected),
        tolerance=0,
        moved_bytes=x.nbytes + nbytes(expected),
    )


def quantize(model: Model, on_gpu: bool) -> list[Case]:
    shapes = [(rows, model.hidden) for rows in ((1, 8, 128, 8192) if on_gpu else (1, 512))]
    return [
        Case("quantize", variant, shape, functools.partial(_prepare, variant, shape))
        for variant in _VARIANTS
        for shape in shapes
    ]
