"""Problems for sparse attention, each a dict of its arguments."""

from typing import Any

import torch
from torch import Tensor

import blockscale as bs
from blockscale.bench._case import random_values

Problem = dict[str, Any]

ENTRY_SIZE, ENTRY_BYTES = 512, 584
WINDOW, SELECTED = 128, 512
_PAGE = 64
_PAGE_TOKENS = 256  # that a compressed page covers
_DISTINCT_ENTRIES = {"cuda": 1 << 16, "cpu": 1 << 10}
_FOR_EACH_TOKEN = ("q", "slots", "lengths", "positions", "requests")


def _random_cache(pages: int, page_size: int, device: torch.device) -> Tensor:
    cache = bs.attention.new_cache(pages, page_size, device=device)
    slots = torch.arange(pages * page_size, device=device)
    distinct = _DISTINCT_ENTRIES[device.type]
    entries = random_values(min(len(slots), distinct), ENTRY_SIZE, device=device)
    for part in slots.split(distinct):
        bs.attention.write_cache(cache, entries[: len(part)], part)
    return cache


def _scattered(rows: int, width: int, among: int, device: torch.device) -> Tensor:
    return torch.randperm(among, device=device)[: rows * width].int().view(rows, width)


def _paged(requests: int, pages: int, page_size: int, device: torch.device) -> tuple[Tensor, ...]:
    """A cache, and a table that gives each request pages of its own."""
    count = requests * pages
    return _random_cache(count, page_size, device), _scattered(requests, pages, count, device)


def _queries(positions: Tensor, requests: Tensor, heads: int) -> Problem:
    return {
        "q": random_values(len(positions), heads, ENTRY_SIZE, device=positions.device),
        "sink": torch.randn(heads, device=positions.device),
        "positions": positions,
        "requests": requests.int(),
    }


def decode(tokens: int, heads: int, ratio: int, context: int, device: torch.device) -> Problem:
    """Each token is a request just past `context`, a multiple of 256. No two share an entry."""
    positions = context + torch.randint(_PAGE, (tokens,), device=device)
    problem = _queries(positions, torch.arange(tokens, device=device), heads)
    pages = WINDOW // _PAGE + 1
    problem["cache"], last = _paged(tokens, pages, _PAGE, device)
    problem["page_table"] = torch.nn.functional.pad(last, (context // _PAGE + 1 - pages, 0))
    if ratio == 128:
        extra = _paged(tokens, context // _PAGE_TOKENS, _PAGE_TOKENS // ratio, device)
        return problem | {"extra_cache": extra[0], "extra_page_table": extra[1]}
    # Neighbouring entries have their scales in one sector of a GPU's cache, so most go unused.
    count = tokens * SELECTED * (4 if device.type == "cuda" else 1)
    return problem | {
        "extra_cache": _random_cache(count // _PAGE, _PAGE, device),
        "extra_slots": _scattered(tokens, SELECTED, count, device),
        "extra_lengths": torch.full_like(problem["requests"], SELECTED),
    }


def prefill(tokens: int, heads: int, ratio: int, device: torch.device) -> Problem:
    """The first tokens of one request."""
    positions = torch.arange(tokens, device=device)
    problem = _queries(positions, torch.zeros_like(positions), heads)
    problem["cache"], problem["page_table"] = _paged(1, -(-tokens // _PAGE), _PAGE, device)
    size = _PAGE_TOKENS // ratio
    problem["extra_cache"], table = _paged(1, -(-tokens // _PAGE_TOKENS), size, device)
    if ratio == 128:
        return problem | {"extra_page_table": table}
    visible = bs.reference.attention.derive_slots(
        table, size, positions, problem["requests"], ratio=ratio, window=None
    )
    scores = torch.rand(visible.shape, device=device).masked_fill(visible < 0, -1)
    slots = visible.gather(1, scores.topk(min(SELECTED, scores.shape[1])).indices).int()
    return problem | {"extra_slots": slots, "extra_lengths": (slots >= 0).sum(1).int()}


def with_lists(problem: Problem) -> Problem:
    """With int32 slots and lengths in place of page tables, as engines make them."""
    problem = dict(problem)
    for prefix, ratio, window in (("", 1, WINDOW), ("extra_", 128, None)):
        if (table := problem.pop(f"{prefix}page_table", None)) is not None:
            place = problem[f"{prefix}cache"].shape[1], problem["positions"], problem["requests"]
            slots = bs.reference.attention.derive_slots(table, *place, ratio=ratio, window=window)
            problem[f"{prefix}slots"] = slots.int()
            problem[f"{prefix}lengths"] = (slots >= 0).sum(1).int()
    return problem


def of_tokens(problem: Problem, tokens: slice) -> Problem:
    return {
        name: value[tokens] if name.removeprefix("extra_") in _FOR_EACH_TOKEN else value
        for name, value in problem.items()
    }


def turns(problem: Problem, tokens: int) -> list[tuple[Any, ...]]:
    """Calls of that many tokens each, over the same caches."""
    starts = range(0, len(problem["q"]), tokens)
    return [(of_tokens(problem, slice(start, start + tokens)),) for start in starts]
