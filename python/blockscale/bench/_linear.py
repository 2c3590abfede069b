"""Cases for `linear`."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

import blockscale as bs
from blockscale.bench._case import Call, Case, Workload, random_values
from blockscale.bench._models import Model

_QUANTIZERS: dict[str, Callable[[Tensor], bs.QTensor]] = {
    "nvfp4": bs.quantize_nvfp4,
    "mxfp4": bs.quantize_mxfp4,
}


@functools.lru_cache(maxsize=1)
def _weight(format: str, n: int, k: int, device: torch.device) -> tuple[bs.PackedWeight, Tensor]:
    """The packed weight, and the reference's values of it."""
    w = _QUANTIZERS[format](random_values(n, k, device) * 0.05)
    return bs.pack(w), bs.reference.dequantize(w)


def _worst_row_error(x: Tensor, values: Tensor, y: Tensor) -> float:
    errors = []
    for x_part, y_part in zip(x.split(1024), y.split(1024), strict=True):
        expected = x_part.double() @ values.T
        errors.append((y_part - expected).norm(dim=1) / expected.norm(dim=1))
    return float(torch.cat(errors).max())


def _prepare(format: str, shape: tuple[int, int, int], device: torch.device) -> Workload:
    m, n, k = shape
    packed, values = _weight(format, n, k, device)
    x = random_values(m, k, device)
    dense = torch.nn.functional.linear
    if device.type == "cuda":
        peers = {"cuBLAS bf16": Call(dense, (x, values.bfloat16()))}
    else:
        peers = {
            "torch bf16": Call(dense, (x, values.bfloat16())),
            "torch f32": Call(dense, (x.float(), values.float())),
        }
    return Workload(
        Call(bs.linear, (x, packed)),
        peers,
        functools.partial(_worst_row_error, x, values),
        tolerance=2.5e-3,  # rounding to bfloat16 alone gives 1.7e-3
        moved_bytes=packed.nbytes + 2 * m * (k + n),
        flops=2 * math.prod(shape),
    )


def _cases(
    operation: str, layers: Iterable[tuple[int, int]], token_counts: Iterable[int]
) -> list[Case]:
    return [
        Case(operation, format, (m, n, k), functools.partial(_prepare, format, (m, n, k)))
        for (n, k), format, m in itertools.product(layers, _QUANTIZERS, token_counts)
    ]


def square(model: Model, on_gpu: bool) -> list[Case]:
    if on_gpu:
        return _cases("linear", [(model.hidden, model.hidden)], [1, 16, 32, 64, 128, 512, 4096])
    return _cases("linear", [(4096, 4096)], [1, 16, 512])


def _layers(model: Model, on_gpu: bool) -> list[tuple[int, int]]:
    return [(n, k) for n, k in model.layers.values() if on_gpu or n * k <= 1 << 23]


def layers(model: Model, on_gpu: bool) -> list[Case]:
    return _cases("linear-layers", _layers(model, on_gpu), [16, 2048] if on_gpu else [1])


def sweep(model: Model, on_gpu: bool) -> list[Case]:
    """Looks for cliffs: at each power of two, one past it, and half way to the next."""
    largest = 8192 if on_gpu else 128
    counts = {
        count for e in range(14) for count in (2**e, 2**e + 1, 3 * 2**e // 2) if count <= largest
    }
    return _cases("linear-sweep", _layers(model, on_gpu), sorted(counts))
