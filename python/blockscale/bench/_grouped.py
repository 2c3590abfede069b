"""Cases for the products with a weight for each group. A shape is (tokens a group, G, N, K)."""

import functools
import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor

import blockscale as bs
from blockscale.bench import _deep_gemm
from blockscale.bench._case import Call, Case, Workload, random_values
from blockscale.bench._models import Model
from blockscale.bench._operands import TOLERANCE, VARIANTS, make_weight, worst_row_error

_Shape = tuple[int, int, int, int]
_CAPACITY_STEP = 128


def _batched(floats: Tensor) -> tuple[Tensor, None, Callable[[Tensor], Tensor]]:
    """From [G, T, K]: x as the product takes it, its index, and the way back for its result."""
    return floats.transpose(0, 1).contiguous(), None, lambda y: y.transpose(0, 1)


def _padded(floats: Tensor) -> Tensor:
    return torch.nn.functional.pad(floats, (0, 0, 0, -floats.shape[1] % _CAPACITY_STEP))


def _masked(floats: Tensor) -> tuple[Tensor, Tensor, Callable[[Tensor], Tensor]]:
    groups, tokens, _ = floats.shape
    counts = floats.new_full((groups,), tokens, dtype=torch.int32)
    return _padded(floats), counts, lambda y: y[:, :tokens]


def _grouped(floats: Tensor) -> tuple[Tensor, Tensor, Callable[[Tensor], Tensor]]:
    groups, tokens, _ = floats.shape
    offsets = torch.arange(groups + 1, dtype=torch.int32, device=floats.device) * tokens
    return floats.flatten(0, 1), offsets, lambda y: y.view(groups, tokens, -1)


def _indexed(floats: Tensor) -> tuple[Tensor, Tensor, Callable[[Tensor], Tensor]]:
    groups, tokens, _ = floats.shape
    x = _padded(floats)
    ids = torch.arange(groups, dtype=torch.int32, device=x.device)[:, None].repeat(1, x.shape[1])
    ids[:, tokens:] = -1
    return x.flatten(0, 1), ids.flatten(), lambda y: y.view(*ids.shape, -1)[:, :tokens]


_LAYOUTS = {"batched": _batched, "masked": _masked, "grouped": _grouped, "indexed": _indexed}


def _prepare(layout: str, variant: str, shape: _Shape, device: torch.device) -> Workload:
    tokens, groups, n, k = shape
    chosen = VARIANTS[variant]
    w, prepared = make_weight(variant, (groups, n, k), device)
    floats = random_values(groups, tokens, k, device=device)
    arranged, index, restore = _LAYOUTS[layout](floats)
    x, given = chosen.make_x(floats), chosen.make_x(arranged)
    function = getattr(bs, f"{layout}_linear")
    if layout == "masked":
        function = functools.partial(function, expected_rows=tokens)

    def error(y: Tensor) -> float:
        return max(
            worst_row_error(part, bs.reference.linear(x[g], w[g], input_format=chosen.input_format))
            for g, part in enumerate(restore(y))
        )

    peer = Call(lambda a, b: a @ b.mT, (floats, w.dequantize(torch.bfloat16)))
    return Workload(
        Call(function, (given, prepared, *([] if index is None else [index]))),
        {"cuBLAS bf16" if device.type == "cuda" else "torch bf16": peer},
        error,
        TOLERANCE,
        moved_bytes=prepared.nbytes + x.nbytes + 2 * groups * tokens * n,
        flops=2 * math.prod(shape),
        operands=(given, w),
    )


def _case(operation: str, layout: str, variant: str, shape: _Shape) -> Case:
    prepare = functools.partial(_prepare, layout, variant, shape)
    rivals = _deep_gemm.projection(*shape) if layout == "batched" else ()
    return Case(operation, variant, shape, prepare, rivals)


def projection(model: Model, on_gpu: bool) -> list[Case]:
    groups, n, k = model.projection
    counts = [1, 16, 128, 1024, 4096] if on_gpu else [1, 16]
    groups = groups if on_gpu else min(groups, 4)
    return [_case("projection", "batched", "fp8", (t, groups, n, k)) for t in counts]


def _experts(layout: str, model: Model, on_gpu: bool) -> list[Case]:
    n, k = model.layers["gate + up" if on_gpu else "wkv"]
    loads = [(1, 6), (8, 32), (128, 32), (512, 32)] if on_gpu else [(8, 4)]
    return [
        _case(layout, layout, variant, (tokens, groups, n, k))
        for variant, (tokens, groups) in itertools.product(["fp8", "mxfp4 x fp8", "nvfp4"], loads)
    ]


masked = functools.partial(_experts, "masked")
grouped = functools.partial(_experts, "grouped")
indexed = functools.partial(_experts, "indexed")
