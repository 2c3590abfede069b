"""Cases for the memory-bound operations. Their peer is a plain pass over the same rows."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

import blockscale as bs
from blockscale.bench._case import Call, Case, Workload, random_values
from blockscale.bench._models import Model
from blockscale.bench._timing import nbytes

Shape = tuple[int, int]

# A function's name in blockscale and in its reference, and its options.
_QUANTIZERS: dict[str, tuple[str, dict[str, Any]]] = {
    "fp8": ("quantize_fp8", {}),
    "fp8 128x128": ("quantize_fp8", {"block": (128, 128)}),
    "mxfp4": ("quantize_mxfp4", {}),
    "nvfp4 row": ("quantize_nvfp4", {"global_scale": "row"}),
    "nvfp4 tensor": ("quantize_nvfp4", {}),
    "mxfp4 search": ("quantize_mxfp4", {"search": True}),
    "nvfp4 search": ("quantize_nvfp4", {"search": True}),
}
_EXPERTS = 256


def _share_of_wrong_bytes(expected: Any, got: Any) -> float:
    pairs = zip(_pytree.tree_leaves(expected), _pytree.tree_leaves(got), strict=True)
    wrong = sum(
        int((a.flatten().view(torch.uint8) != b.flatten().view(torch.uint8)).sum())
        for a, b in pairs
    )
    return wrong / nbytes(expected)


def _exact(ours: Call, expected: Any, copied: Tensor) -> Workload:
    error = functools.partial(_share_of_wrong_bytes, expected)
    return Workload(ours, _plain_pass(copied), error, 0, nbytes(ours.inputs) + nbytes(expected))


def _plain_pass(x: Tensor) -> dict[str, Call]:
    return {"torch.neg": Call(torch.neg, (x,))}


def _quantize(variant: str, shape: Shape, device: torch.device) -> Workload:
    name, options = _QUANTIZERS[variant]
    x = random_values(*shape, device=device)
    ours = Call(functools.partial(getattr(bs, name), **options), (x,))
    return _exact(ours, getattr(bs.reference, name)(x, **options), x)


def _dequantize(variant: str, shape: Shape, device: torch.device) -> Workload:
    x = random_values(*shape, device=device)
    q = getattr(bs, f"quantize_{variant}")(x)
    ours = Call(functools.partial(bs.QTensor.dequantize, dtype=torch.bfloat16), (q,))
    return _exact(ours, bs.reference.dequantize(q).float().bfloat16(), x)


def _swizzle(variant: str, shape: Shape, device: torch.device) -> Workload:
    scales = torch.randint(128, shape, dtype=torch.uint8, device=device)
    offsets = torch.linspace(0, shape[0], _EXPERTS + 1, device=device).int()
    inputs = (scales, offsets) if variant == "experts" else (scales,)
    return _exact(Call(bs.swizzle_scales, inputs), bs.reference.swizzle_scales(*inputs), scales)


def _rmsnorm(variant: str, shape: Shape, device: torch.device) -> Workload:
    name = f"rmsnorm_quantize_{variant.split()[0]}"
    x, weight = (
        random_values(*shape, device=device),
        1 + 0.1 * random_values(1, shape[1], device=device)[0],
    )
    residuals = (random_values(*shape, device=device),) if "residual" in variant else ()

    def ours(x: Tensor, weight: Tensor, residual: Tensor | None = None) -> Any:
        return getattr(bs, name)(x, weight, residual=residual)

    summed = sum((residual.float() for residual in residuals), x.float())
    expected = getattr(bs.reference, name)(summed, weight)
    plain_name, options = _QUANTIZERS["nvfp4 row" if "nvfp4" in variant else "fp8"]

    def error(got: tuple[bs.QTensor, Tensor]) -> float:
        """The order of the sum may move inv_rms by a few roundings. Given that, all is exact."""
        q, inv_rms = got
        if not torch.allclose(inv_rms, expected[1], rtol=1e-6, atol=0):
            return 1
        values = summed * inv_rms[:, None] * weight
        return _share_of_wrong_bytes(getattr(bs.reference, plain_name)(values, **options), q)

    inputs = (x, weight, *residuals)
    moved_bytes = nbytes(inputs) + nbytes(expected) + nbytes(residuals)
    return Workload(Call(ours, inputs), _plain_pass(x), error, 0, moved_bytes)


def _cases(
    operation: str,
    prepare: Callable[[str, Shape, torch.device], Workload],
    variants: Iterable[str],
    columns: int,
    on_gpu: bool,
) -> list[Case]:
    shapes = [(rows, columns) for rows in ((1, 8, 128, 8192) if on_gpu else (512,))]
    return [
        Case(operation, variant, shape, functools.partial(prepare, variant, shape))
        for variant in variants
        for shape in shapes
    ]


def quantize(model: Model, on_gpu: bool) -> list[Case]:
    cases = _cases("quantize", _quantize, _QUANTIZERS, model.hidden, on_gpu)
    if on_gpu:
        return cases
    # On a CPU, the reference's search takes 25 ms a row.
    return [
        quantize_case(case.variant, (16, model.hidden)) if "search" in case.variant else case
        for case in cases
    ]


def quantize_case(variant: str, shape: Shape) -> Case:
    return Case("quantize", variant, shape, functools.partial(_quantize, variant, shape))


def rmsnorm(model: Model, on_gpu: bool) -> list[Case]:
    return _cases(
        "rmsnorm",
        _rmsnorm,
        ["nvfp4", "nvfp4 residual", "fp8", "fp8 residual"],
        model.hidden,
        on_gpu,
    )


def dequantize(model: Model, on_gpu: bool) -> list[Case]:
    return _cases("dequantize", _dequantize, ["fp8", "mxfp4", "nvfp4"], model.hidden, on_gpu)


def swizzle(model: Model, on_gpu: bool) -> list[Case]:
    return _cases("swizzle", _swizzle, ["plain", "experts"], model.hidden // 16, on_gpu)
