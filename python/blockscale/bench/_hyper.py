"""Cases for the hyper-connections."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

import blockscale as bs
from blockscale.bench._case import Call, Case, Workload, random_values
from blockscale.bench._models import Model
from blockscale.bench._operands import TOLERANCE, worst_row_error
from blockscale.bench._timing import nbytes

_VARIANTS: dict[str, dict[str, Any]] = {
    "post_pre": {},
    "post_pre, fp8": {"return_fp8": True},
    "post_pre, constant weights": {"constant_weights": True},
}


def random_mixer(width: int, device: torch.device) -> tuple[Tensor, ...]:
    """fn, scale, base and the norm's weight."""
    fn = torch.randn(24, 4 * width, device=device) / (4 * width) ** 0.5
    gain = 1 + random_values(width, device=device) / 10
    return fn, fn.new_full((3,), 0.5), torch.randn(24, device=device) / 2, gain


def random_update(tokens: int, width: int, device: torch.device) -> tuple[Tensor, ...]:
    """y, streams, post and comb."""
    return (
        random_values(tokens, width, device=device),
        random_values(tokens, 4, width, device=device),
        torch.rand(tokens, 4, device=device) * 2,
        torch.rand(tokens, 4, 4, device=device) / 2,
    )


def _prepare(variant: str, tokens: int, width: int, device: torch.device) -> Workload:
    update, mixer = random_update(tokens, width, device), random_mixer(width, device)

    def call(*inputs: Tensor) -> tuple[Any, ...]:
        return bs.hyper.post_pre(*inputs[:-1], norm_weight=inputs[-1], **_VARIANTS[variant])

    def error(results: tuple[Any, ...]) -> float:
        fn, scale, base, gain = mixer
        expected = (
            bs.reference.hyper.post(*update),
            *bs.reference.hyper.pre(results[0], fn, scale, base, norm_weight=gain),
        )
        pairs = zip(results, expected, strict=False)
        return max(worst_row_error(got.flatten(1), right.flatten(1)) for got, right in pairs)

    inputs = (*update, *mixer)
    return Workload(Call(call, inputs), {}, error, TOLERANCE, nbytes(inputs) + nbytes(update))


def cases(model: Model, variants: Iterable[str], token_counts: Iterable[int]) -> list[Case]:
    return [
        Case(
            "hyper",
            variant,
            (tokens, model.hidden),
            functools.partial(_prepare, variant, tokens, model.hidden),
        )
        for variant, tokens in itertools.product(variants, token_counts)
    ]


def post_pre(model: Model, on_gpu: bool) -> list[Case]:
    return cases(model, _VARIANTS, [1, 16, 64, 512, 8192] if on_gpu else [16])
