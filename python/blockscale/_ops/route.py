"""Chooses each token's experts."""

from collections.abc import Sequence
from typing import Any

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
    arguments = route_arguments(
        "route", logits, top_k, score, bias, normalize, scale, groups, group_score, ids
    )
    _route(*arguments)
    return arguments[0], arguments[1]


def route_arguments(
    operation: str,
    logits: Tensor,
    top_k: int,
    score: str,
    bias: Tensor | None,
    normalize: bool,
    scale: float,
    groups: Sequence[int] | None,
    group_score: str,
    ids: Tensor | None,
) -> tuple[Any, ...]:
    """For an operator. The first two are room for the weights and ids."""
    check_floats(operation, "logits", logits)
    check_count(operation, "top_k", top_k, 1, _MOST_SLOTS)
    check_choice(operation, "score", score, _SCORE_NUMBERS)
    check_choice(operation, "group_score", group_score, _GROUP_SCORE_NUMBERS)
    check_choice(operation, "normalize", normalize, (True, False))
    check_finite(operation, "scale", scale)
    if groups is None:
        groups = (1, 1)
    if not isinstance(groups, tuple | list) or len(groups) != 2:
        raise bad(operation, "groups", "be a pair (count, kept)", groups)
    for number in groups:
        check_count(operation, "each of groups", number, 1)
    shape = (*logits.shape[:-1], top_k)
    if bias is not None:
        check_fits(operation, "bias", bias, logits.shape[-1:], logits.device)
        bias = bias.contiguous()
    if ids is not None:
        check_fits(operation, "ids", ids, shape, logits.device, INDEX_TYPES)
        ids = as_matrix(ids)
    weights = logits.new_empty(shape, dtype=torch.float32)
    chosen = logits.new_empty(shape, dtype=torch.int32)
    number = _SCORE_NUMBERS[score]
    grouping = (*groups, _GROUP_SCORE_NUMBERS[group_score])
    return (
        weights,
        chosen,
        as_matrix(logits),
        top_k,
        number,
        bias,
        normalize,
        scale,
        *grouping,
        ids,
    )
