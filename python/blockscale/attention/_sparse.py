"""Sparse attention. docs/attention.md has its mathematics."""

from typing import Any

import torch
from torch import Tensor

from blockscale._checks import check_choice, check_finite, check_not_negative
from blockscale._native import operator
from blockscale._tensors.qtensor import QTensor
from blockscale.attention._sparse_arguments import OPERATION, Queries, Results

_sparse = operator("attention_sparse")


def sparse(
    q: Tensor,
    cache: Tensor,
    slots: Tensor | None = None,
    *,
    lengths: Tensor | None = None,
    extra_cache: Tensor | None = None,
    extra_slots: Tensor | None = None,
    extra_lengths: Tensor | None = None,
    sink: Tensor | None = None,
    scale: float = 512**-0.5,
    return_lse: bool = False,
    out: Tensor | QTensor | None = None,
    page_table: Tensor | None = None,
    ratio: int = 1,
    window: int | None = 128,
    extra_page_table: Tensor | None = None,
    extra_ratio: int = 128,
    extra_window: int | None = None,
    positions: Tensor | None = None,
    requests: Tensor | None = None,
    window_slots: Tensor | None = None,
    rope: Tensor | None = None,
    prepare_q: bool = False,
    norm_eps: float = 1e-6,
    unrotate: bool = False,
    out_dtype: torch.dtype | None = None,
    return_max_logits: bool = False,
    return_fp8: bool = False,
) -> Any:
    """Attention of q [T, H, 512] over each token's entries, which are both keys and values.

    A cache may also be plain bfloat16 entries [N, 512]. A token's entries are its row of `slots`,
    or else follow from its position and `page_table`. Both caches share one softmax.

    `prepare_q` applies the heads' norm and RoPE, and `unrotate` the inverse RoPE. An `out_dtype` of
    float8_e4m3fn gives a QTensor [T, H / 8, 4096], as wo_a takes it. The lse, the largest logits
    and such a QTensor follow the result in that order, if they are asked for.
    """
    given = Queries(q)
    check_finite(OPERATION, "scale", scale)
    check_not_negative(OPERATION, "norm_eps", norm_eps)
    check_choice(OPERATION, "prepare_q", prepare_q, (False, True))
    check_choice(OPERATION, "unrotate", unrotate, (False, True))
    results = Results(given, out, out_dtype, return_fp8, return_lse, return_max_logits)
    extra = extra_cache, extra_slots, extra_lengths, extra_page_table, extra_ratio, extra_window
    _sparse(
        *results.written(),
        given.q,
        *given.source("", cache, slots, lengths, page_table, ratio, window),
        *given.source("extra_", *extra),
        given.vector("sink", sink, given.heads, torch.float32),
        given.column("positions", positions),
        given.vector("requests", requests, given.tokens),
        given.column("window_slots", window_slots),
        given.rope(rope),
        scale,
        prepare_q,
        norm_eps,
        unrotate,
    )
    return results.returned()
