"""Cases for sparse attention. A shape is (tokens, heads)."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

import blockscale as bs
from blockscale.bench import _attention_problems as problems
from blockscale.bench import _flash_mla
from blockscale.bench._case import Call, Case, Workload
from blockscale.bench._models import Model
from blockscale.bench._operands import worst_row_error
from blockscale.bench._timing import copy_count

_CHECKED_TOKENS = 8
_TOLERANCE = 5e-3  # the probabilities are rounded too
_FP8_TOLERANCE = 4e-2
_FUSED: dict[str, Any] = {"prepare_q": True, "unrotate": True, "out_dtype": torch.float8_e4m3fn}


@dataclasses.dataclass(frozen=True)
class _Variant:
    is_prefill: bool = False
    ratio: int = 4
    has_lists: bool = False  # else all but the selected entries follow from page tables
    is_fused: bool = False


_VARIANTS = {
    "decode": _Variant(has_lists=True),
    "decode, fused": _Variant(is_fused=True),
    "decode, ratio 128": _Variant(ratio=128),
    "prefill": _Variant(is_prefill=True),
    "prefill, fused": _Variant(is_prefill=True, is_fused=True),
    "prefill, ratio 128": _Variant(is_prefill=True, ratio=128),
}


def _random_rope(rows: int, device: torch.device) -> Tensor:
    angles = torch.rand(rows, 32, device=device) * 2 * math.pi
    return torch.cat([angles.cos(), angles.sin()], 1)


def _error(problem: problems.Problem, is_fused: bool, result: Any) -> float:
    tokens = len(problem["q"])
    step = -(-tokens // _CHECKED_TOKENS)
    sample = slice((tokens - 1) % step, None, step)
    expected = bs.reference.attention.sparse(
        **problems.of_tokens(problem, sample), prepare_q=is_fused, unrotate=is_fused
    )
    got = result[sample].dequantize().view(expected.shape) if is_fused else result[sample]
    return worst_row_error(got, expected)


def _prepare(
    variant: _Variant, tokens: int, heads: int, context: int, device: torch.device
) -> Workload:
    q_bytes = tokens * heads * problems.ENTRY_SIZE * 2
    if variant.is_prefill:
        problem = problems.prefill(tokens, heads, variant.ratio, device)
        entry_bytes = problem["cache"].nbytes + problem["extra_cache"].nbytes
    else:
        compressed = problems.SELECTED if variant.ratio == 4 else context // variant.ratio
        entry_bytes = tokens * (problems.WINDOW + compressed) * problems.ENTRY_BYTES
        count = copy_count(entry_bytes + q_bytes)
        problem = problems.decode(count * tokens, heads, variant.ratio, context, device)
    listed = problems.with_lists(problem)
    seen = int((listed["lengths"] + listed["extra_lengths"])[:tokens].sum())
    if variant.has_lists:
        problem = listed
    if variant.is_fused:
        problem["rope"] = _random_rope(int(problem["positions"].max()) + 1, device)

    def call(given: problems.Problem) -> Any:
        return bs.attention.sparse(**given | (_FUSED if variant.is_fused else {}))

    turns = problems.turns(problem, tokens)
    return Workload(
        Call(call, turns[0], None if variant.is_prefill else turns),
        {},
        functools.partial(_error, turns[0][0], variant.is_fused),
        _FP8_TOLERANCE if variant.is_fused else _TOLERANCE,
        moved_bytes=entry_bytes + q_bytes + q_bytes // (2 if variant.is_fused else 1),
        flops=4 * seen * heads * problems.ENTRY_SIZE,
        operands=(problem, tokens),
    )


def cases(
    model: Model, variants: Iterable[str], head_counts: Iterable[int], token_counts: Iterable[int]
) -> list[Case]:
    found = []
    for name, heads, tokens in itertools.product(variants, head_counts, token_counts):
        variant = _VARIANTS[name]
        prepare = functools.partial(_prepare, variant, tokens, heads, model.context)
        rivals = _flash_mla.PREFILL if variant.is_prefill else _flash_mla.DECODE
        # FlashMLA fuses nothing on Hopper.
        found.append(
            Case("attention", name, (tokens, heads), prepare, () if variant.is_fused else rivals)
        )
    return found


def sparse(model: Model, on_gpu: bool) -> list[Case]:
    heads = [8, 64] if on_gpu else [8]
    decode, prefill = (
        [name for name in _VARIANTS if kind in name] for kind in ("decode", "prefill")
    )
    return [
        *cases(model, decode, heads, [1, 64] if on_gpu else [1]),
        *cases(model, prefill, heads, [model.context // 4 if on_gpu else 130]),
    ]


def sweep(model: Model, on_gpu: bool) -> list[Case]:
    heads, tokens = [8, 16, 32, 64, 128], [1, 4, 16, 64, 128, 256, 512]
    return cases(
        model, ["decode"], heads if on_gpu else heads[::3], tokens[: None if on_gpu else 2]
    )
