"""Cases for `linear`."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable

import torch
from torch import Tensor

import blockscale as bs
from blockscale.bench import _deep_gemm, _humming
from blockscale.bench._case import Call, Case, Rival, Workload, random_values
from blockscale.bench._models import Model
from blockscale.bench._operands import TOLERANCE, VARIANTS, make_weight, worst_row_error

_BF16_VARIANTS = ("nvfp4", "mxfp4")
_FP8_VARIANTS = ("fp8", "mxfp4 x fp8", "mxfp4 x to fp8")
_BLOCK_VARIANTS = (
    "fp8",
    "fp8 32 x 32",
    "fp8 1 x 32",
    "fp8 1 x 128",
    "fp8 by row",
    "fp8 x bf16",
    "fp8 32 x 32 x bf16",
)


def _one_scale_fp8(x: Tensor, w: Tensor, one: Tensor) -> Tensor:
    return torch._scaled_mm(x, w.T, one, one, out_dtype=torch.bfloat16)


def _peers(x: Tensor, w: bs.QTensor, with_fp8: bool) -> dict[str, Call]:
    dense, values = torch.nn.functional.linear, w.dequantize(torch.bfloat16)
    if not x.is_cuda:
        return {
            "torch bf16": Call(dense, (x, values)),
            "torch f32": Call(dense, (x.float(), values.float())),
        }
    peers = {"cuBLAS bf16": Call(dense, (x, values))}
    if with_fp8 and torch.cuda.get_device_capability(x.device) >= (8, 9):
        codes = [bs.quantize_fp8(each).data for each in (x, values)]
        peers["cuBLAS FP8"] = Call(_one_scale_fp8, (*codes, torch.ones((), device=x.device)))
    return peers


def _prepare(variant: str, shape: tuple[int, int, int], device: torch.device) -> Workload:
    m, n, k = shape
    w, prepared = make_weight(variant, (n, k), device)
    floats = random_values(m, k, device=device)
    x = VARIANTS[variant].make_x(floats)
    reference = functools.partial(bs.reference.linear, input_format=VARIANTS[variant].input_format)
    return Workload(
        Call(bs.linear, (x, prepared)),
        _peers(floats, w, variant in _FP8_VARIANTS),
        lambda y: worst_row_error(y, reference(x, w)),
        TOLERANCE,
        moved_bytes=prepared.nbytes + x.nbytes + 2 * m * n,
        flops=2 * math.prod(shape),
        operands=(x, w),
    )


def _rivals(operation: str, variant: str, shape: tuple[int, int, int]) -> tuple[Rival, ...]:
    if operation not in ("linear", "linear-layers", "fp8", "fp8-layers"):
        return ()
    return _deep_gemm.dense(*shape) if variant == "fp8" else _humming.dense(variant, *shape)


def cases(
    operation: str,
    layers: Iterable[tuple[int, int]],
    token_counts: Iterable[int],
    variants: Iterable[str] = _BF16_VARIANTS,
) -> list[Case]:
    return [
        Case(
            operation,
            variant,
            (m, n, k),
            functools.partial(_prepare, variant, (m, n, k)),
            _rivals(operation, variant, (m, n, k)),
        )
        for (n, k), variant, m in itertools.product(layers, variants, token_counts)
    ]


def _square(operation: str, variants: Iterable[str], model: Model, on_gpu: bool) -> list[Case]:
    side = model.hidden if on_gpu else min(model.hidden, 4096)
    counts = [1, 16, 32, 64, 128, 512, 4096] if on_gpu else [1, 16, 512]
    return cases(operation, [(side, side)], counts, variants)


square = functools.partial(_square, "linear", _BF16_VARIANTS)
fp8_square = functools.partial(_square, "fp8", _FP8_VARIANTS)
fp8_blocks = functools.partial(_square, "fp8-blocks", _BLOCK_VARIANTS)
general = functools.partial(_square, "general", ["nvfp4 unpacked"])


def _layers(model: Model, on_gpu: bool) -> list[tuple[int, int]]:
    return [(n, k) for n, k in model.layers.values() if on_gpu or n * k <= 1 << 23]


def layers(model: Model, on_gpu: bool) -> list[Case]:
    return cases("linear-layers", _layers(model, on_gpu), [16, 2048] if on_gpu else [1])


def fp8_layers(model: Model, on_gpu: bool) -> list[Case]:
    return cases("fp8-layers", _layers(model, on_gpu), [16, 2048] if on_gpu else [1], ["fp8"])


def _sweep(operation: str, variants: Iterable[str], model: Model, on_gpu: bool) -> list[Case]:
    """Looks for cliffs: at each power of two, one past it, and half way to the next."""
    largest = 8192 if on_gpu else 128
    counts = {
        count for e in range(14) for count in (2**e, 2**e + 1, 3 * 2**e // 2) if count <= largest
    }
    return cases(operation, _layers(model, on_gpu), sorted(counts), variants)


sweep = functools.partial(_sweep, "linear-sweep", _BF16_VARIANTS)
fp8_sweep = functools.partial(_sweep, "fp8-sweep", ["fp8"])


def _prepare_eager(
    variant: str, as_module: bool, shape: tuple[int, int, int], device: torch.device
) -> Workload:
    work = _prepare(variant, shape, device)
    x, w = work.ours.inputs
    floats = random_values(shape[0], shape[2], device=device)
    dense = torch.nn.Linear(shape[2], shape[1], bias=False, device=device, dtype=floats.dtype)
    dense.requires_grad_(False)
    ours, peer = work.ours, Call(torch.nn.functional.linear, (floats, dense.weight))
    if as_module:
        ours, peer = Call(bs.Linear(w), (x,)), Call(dense, (floats,))
    return dataclasses.replace(work, ours=ours, peers={"torch bf16": peer}, times_the_host=True)


def eager(model: Model, on_gpu: bool) -> list[Case]:
    """A CPU's time includes the arithmetic, so it gets next to none."""
    shape = (16, model.hidden, model.hidden) if on_gpu else (1, 16, 32)
    return [
        Case(
            "eager",
            variant + ", module" * as_module,
            shape,
            functools.partial(_prepare_eager, variant, as_module, shape),
        )
        for as_module in (False, True)
        for variant in ("nvfp4", "fp8 x to fp8", "fp8")
    ]
