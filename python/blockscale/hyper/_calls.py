"""The four calls. docs/hyper.md has their mathematics."""

from typing import Any

import torch
from torch import Tensor

from blockscale._native import operator
from blockscale.hyper._arguments import MIXES, STREAMS, Collapsed, Streams

_pre = operator("hyper_pre")
_post = operator("hyper_post")
_post_pre = operator("hyper_post_pre")
_head = operator("hyper_head")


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
    return_fp8: bool = False,
    constant_weights: bool = False,
) -> tuple[Any, ...]:
    """A sublayer's x, and the float32 post [T, 4] and comb [T, 4, 4] that take its output.

    With `norm_weight`, x is normalized. `return_fp8` appends x as FP8 weights take it.
    """
    given = Streams("hyper.pre", streams)
    collapsed = Collapsed("hyper.pre", given, return_fp8)
    _pre(
        *collapsed.written(),
        given.matrix,
        *given.weights(MIXES, fn, scale, base, norm_weight),
        *given.settings(iterations, eps, norm_eps),
        given.promise(constant_weights),
    )
    return collapsed.results()


def post(
    y: Tensor, streams: Tensor, post: Tensor, comb: Tensor, *, out: Tensor | None = None
) -> Tensor:
    """New stream j is post[j] * y + each comb[i, j] * old stream i. `out` may be `streams`."""
    given = Streams("hyper.post", streams)
    out = given.output(out)
    _post(out.flatten(1), *given.update(y, post, comb))
    return out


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
    out: Tensor | None = None,
    return_fp8: bool = False,
    constant_weights: bool = False,
) -> tuple[Any, ...]:
    """The streams that `post` gives, and then what `pre` gives for them, with the same bits."""
    given = Streams("hyper.post_pre", streams)
    collapsed = Collapsed("hyper.post_pre", given, return_fp8)
    out = given.output(out)
    _post_pre(
        *collapsed.written(),
        out.flatten(1),
        *given.update(y, post, comb),
        *given.weights(MIXES, fn, scale, base, norm_weight),
        *given.settings(iterations, eps, norm_eps),
        given.promise(constant_weights),
    )
    return (out, *collapsed.results())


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
    """The x after the last layer, from fn [4, 4 D], scale [1] and base [4]."""
    given = Streams("hyper.head", streams)
    x = given.new(torch.bfloat16, given.width)
    _head(
        x,
        given.matrix,
        *given.weights(STREAMS, fn, scale, base, norm_weight),
        *given.settings(1, eps, norm_eps),
        False,
    )
    return x
