"""The selection of DeepSeek-V4's indexer on `indexer.top_k`, when batch-invariant.

SGLang's kernels list the same keys in no fixed order, and attention adds them in that order.
"""

import functools
from typing import Any

import torch
from sglang.srt.layers.attention.dsv4 import indexer as calls
from sglang.srt.runtime_context import get_exec, get_memory
from torch import Tensor

import blockscale as bs
from blockscale.checks import check_choice
from blockscale.compat._engine_probes import random_values

_MOST_SELECTED = 4096

_stock = calls.topk_transform_paged, calls.topk_transform_paged_v2


@functools.wraps(_stock[0])
def _select(
    scores: Tensor,
    lengths: Tensor,
    page_table: Tensor,
    slots: Tensor,
    page_size: int,
    positions: Tensor | None = None,
) -> None:
    """A row with at most k keys gets them all, so SGLang may leave its scores unwritten."""
    check_choice("SGLang's top-k", "page_size", page_size, (bs.indexer.PAGE_KEYS,))
    k = slots.shape[1]
    bs.indexer.top_k(scores, lengths, k, block_table=page_table, out=positions, slots_out=slots)


@functools.wraps(_stock[1])
def _select_without_plan(
    scores: Tensor,
    lengths: Tensor,
    page_table: Tensor,
    slots: Tensor,
    page_size: int,
    plan: Tensor | None,
    positions: Tensor | None = None,
) -> None:
    _select(scores, lengths, page_table, slots, page_size, positions)


def _why_not(indexer: Any) -> str | None:
    if not bs.get_options().batch_invariant:
        return "blockscale would be slower, as it sorts; it runs when batch-invariant"
    if get_exec().kernel.dsa_topk_backend != "sgl-kernel":
        return "--dsa-topk-backend was given"
    if get_memory().enable_hisparse:
        return "--enable-hisparse was given"
    return f"k is over {_MOST_SELECTED}" if indexer.index_topk > _MOST_SELECTED else None


def take(indexer: Any, model: Any) -> str | None:
    """All of a process's indexers call the same two functions, and get the same answer."""
    why = _why_not(indexer)
    chosen = _stock if why else (_select, _select_without_plan)
    calls.topk_transform_paged, calls.topk_transform_paged_v2 = chosen
    return why


def check(indexer: Any) -> None:
    device, k, page = indexer.wq_b.weight.device, indexer.index_topk, bs.indexer.PAGE_KEYS
    scores = random_values(2, 2 * _MOST_SELECTED, device=device)
    lengths = torch.tensor([scores.shape[1] - 5, 3], dtype=torch.int32, device=device)
    table = torch.arange(scores.numel() // page, dtype=torch.int32, device=device).flip(0)
    slots, positions = torch.empty(2, 2, k, dtype=torch.int32, device=device)
    calls.topk_transform_paged_v2(scores, lengths, table.view(2, -1), slots, page, None, positions)
    expected = bs.reference.indexer.top_k(scores, lengths, k).long()
    pages = table.view(2, -1).gather(1, expected.clamp(min=0) // page)
    expected_slots = torch.where(expected < 0, -1, pages * page + expected % page)
    if not (torch.equal(positions.long(), expected) and torch.equal(slots.long(), expected_slots)):
        raise ValueError("it selects other keys")
