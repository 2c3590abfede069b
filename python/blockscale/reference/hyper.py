"""The hyper-connections. Only what a later step of the same call reads is rounded to bfloat16."""

import torch
from torch import Tensor

from blockscale.reference._rmsnorm import rmsnorm

__all__ = ["head", "post", "post_pre", "pre"]


def _logits(streams: Tensor, fn: Tensor, scale: Tensor, base: Tensor, norm_eps: float) -> Tensor:
    normalized, _ = rmsnorm(streams.flatten(1), None, norm_eps)
    kinds = (torch.arange(len(fn), device=fn.device) // 4).clamp(max=2)
    return normalized @ fn.double().T * scale.double()[kinds] + base.double()


def _collapse(
    streams: Tensor, logits: Tensor, norm_weight: Tensor | None, eps: float, norm_eps: float
) -> Tensor:
    x = ((logits[:, :4, None].sigmoid() + eps) * streams.double()).sum(1)
    return x if norm_weight is None else rmsnorm(x.bfloat16(), norm_weight, norm_eps)[0]


def _sinkhorn(logits: Tensor, iterations: int, eps: float) -> Tensor:
    comb = logits.softmax(2) + eps
    for dim in [1, *[2, 1] * (iterations - 1)]:
        comb = comb / (comb.sum(dim, keepdim=True) + eps)
    return comb


def pre(
    streams: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    *,
    norm_weight: Tensor | None = None,
    iterations: int = 20,
    eps: float = 1e-6,
    norm_eps: float = 1e-6,
) -> tuple[Tensor, Tensor, Tensor]:
    logits = _logits(streams, fn, scale, base, norm_eps)
    return (
        _collapse(streams, logits, norm_weight, eps, norm_eps),
        2 * logits[:, 4:8].sigmoid(),
        _sinkhorn(logits[:, 8:].unflatten(1, (4, 4)), iterations, eps),
    )


def post(y: Tensor, streams: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    return post.double()[..., None] * y.double()[:, None] + comb.double().mT @ streams.double()


_post = post  # the name is also an argument's


def post_pre(
    y: Tensor,
    streams: Tensor,
    post: Tensor,
    comb: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    *,
    norm_weight: Tensor | None = None,
    iterations: int = 20,
    eps: float = 1e-6,
    norm_eps: float = 1e-6,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    new = _post(y, streams, post, comb)
    return new, *pre(
        new.bfloat16(),
        fn,
        scale,
        base,
        norm_weight=norm_weight,
        iterations=iterations,
        eps=eps,
        norm_eps=norm_eps,
    )


def head(
    streams: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    *,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    norm_eps: float = 1e-6,
) -> Tensor:
    logits = _logits(streams, fn, scale, base, norm_eps)
    return _collapse(streams, logits, norm_weight, eps, norm_eps)
