"""Chooses each token's experts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from blockscale._checks import (
    INDEX_TYPES,
    bad,
    check_choice,
    check_count,
    check_finite,
    check_fits,
    check_floats,
)
from blockscale._native import operator
from blockscale._tensors.matrices import as_matrix

_SCORE_NUMBERS = {"sqrtsoftplus": 0, "sigmoid": 1, "softmax": 2}
_GROUP_SCORE_NUMBERS = {"top2": 0, "max": 1}
_MOST_SLOTS = 1024

_route = operator("route")


def route(
    logits: Tensor,
    top_k: int,
    score: str,
    *,
    bias: Tensor | None = None,
    normalize: bool = True,
    scale: float = 1.0,
    groups: Sequence[int] | None = None,
    group_score: str = "top2",
    ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """From logits [T, E] to float32 weights and int32 ids, both [T, top_k], the best expert first.

    `score` is "sqrtsoftplus", "sigmoid" or "softmax". `bias` affects the choice only.
    `groups=(count, kept)` chooses within the best groups, which rank as the sum of their two best
    experts, or with `group_score="max"` as their best. Given `ids`, only the weights are computed.
    Ties go to the lower expert, and NaN ranks last.
    """
    check_floats("route", "logits", logits)
    check_count("route", "top_k", top_k, 1, _MOST_SLOTS)
    check_choice("route", "score", score, _SCORE_NUMBERS)
    check_choice("route", "group_score", group_score, _GROUP_SCORE_NUMBERS)
    check_choice("route", "normalize", normalize, (True, False))
    check_finite("route", "scale", scale)
    if groups is None:
        groups = (1, 1)
    if not isinstance(groups, tuple | list) or len(groups) != 2:
        raise bad("route", "groups", "be a pair (count, kept)", groups)
    for number in groups:
        check_count("route", "each of groups", number, 1)
    shape = (*logits.shape[:-1], top_k)
    if bias is not None:
        check_fits("route", "bias", bias, logits.shape[-1:], logits.device)
        bias = bias.contiguous()
    if ids is not None:
        check_fits("route", "ids", ids, shape, logits.device, INDEX_TYPES)
        ids = as_matrix(ids)
    weights = logits.new_empty(shape, dtype=torch.float32)
    chosen = logits.new_empty(shape, dtype=torch.int32)
    number = _SCORE_NUMBERS[score]
    grouping = (*groups, _GROUP_SCORE_NUMBERS[group_score])
    _route(
        weights, chosen, as_matrix(logits), top_k, number, bias, normalize, scale, *grouping, ids
    )
    return weights, chosen
