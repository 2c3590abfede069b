"""Cases for appending tokens to a layer's caches."""

import functools
import itertools
import math
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

import blockscale as bs
from blockscale.bench._case import Call, Case, Workload, random_values
from blockscale.bench._models import Model
from blockscale.bench._operands import worst_row_error
from blockscale.bench._timing import nbytes

# The ratio, and how far the first decoded token is from completing an entry.
_VARIANTS = {
    "ratio 4": (4, 0),
    "ratio 128": (128, 0),
    "ratio 128, within": (128, 1),
    "window": (0, 0),
}
_MOST_DECODED = 512  # each is a request of its own; more tokens are one prompt
_CONTEXT = 1024
_TOLERANCE = 0.05  # float32 may put a row's largest value one step of E4M3 off
# A call touches so little that the usual number of copies would stay in L2.
_ROTATED_BYTES, _MOST_TURNS = 400 << 20, 2048


def _compressor(
    ratio: int, width: int, positions: Tensor, requests: Tensor
) -> tuple[bs.attention.Compressor, int]:
    """Also the bytes that it has to move."""
    tokens, device = len(positions), positions.device
    _, size, columns = bs.attention.new_state(0, ratio, width=width).shape
    terms = ratio * columns // (2 * width)
    is_prompt = tokens > _MOST_DECODED
    completes = (positions + 1) % ratio == 0
    # A request's table goes round as few pages as the call touches.
    rings = torch.where(completes, terms // size, 1)[:, None]
    if is_prompt:
        rings = rings.new_full((1, 1), math.ceil(tokens / size))
    pages = torch.arange(math.ceil(max(tokens, _CONTEXT) / size), device=device)
    table = rings.cumsum(0) - rings + pages % rings
    state = bs.attention.new_state(int(rings.sum()), ratio, width=width, device=device)
    new_cache: Any = bs.indexer.new_cache if width == 128 else bs.attention.new_cache
    compressor = bs.attention.Compressor(
        product=torch.randn(tokens, columns, device=device),
        ape=torch.randn(ratio, columns // 2, device=device),
        norm_weight=1 + random_values(width, device=device) / 10,
        state=state.normal_(),
        state_table=table.int(),
        state_slots=table[requests, positions // size] * size + positions % size,
        cache=new_cache(math.ceil(tokens / 64), device=device),
        slots=torch.where(completes, completes.cumsum(0) - 1, -1),
    )
    older = 0 if is_prompt else (terms - 1) * 2 * width * 4
    per_entry = older + compressor.cache.shape[-1]
    return compressor, 2 * compressor.product.nbytes + int(completes.sum()) * per_entry


def _written(arguments: dict[str, Any]) -> list[Tensor]:
    """The entries and rows of state that the call writes."""
    rows = [bs.attention.gather_cache(arguments["window"].cache, arguments["window_slots"])]
    if entries := arguments.get("compressor"):
        rows.append(bs.attention.gather_cache(entries.cache, entries.slots[entries.slots >= 0]))
    if keys := arguments.get("indexer"):
        rows.append(bs.indexer.gather_cache(keys.cache, keys.slots[keys.slots >= 0]).dequantize())
    rows += [each.state.flatten(0, 1)[each.state_slots] for each in (entries, keys) if each]
    return [each.float() for each in rows if len(each) > 0]


def _prepare(variant: str, tokens: int, device: torch.device) -> Workload:
    ratio, lead = _VARIANTS[variant]
    numbers = torch.arange(tokens, device=device)
    positions, requests = _CONTEXT - 1 - lead - numbers % (128 - lead), numbers
    if tokens > _MOST_DECODED:
        positions, requests = numbers, torch.zeros_like(numbers)
    angles = torch.rand(max(tokens, _CONTEXT), 32, device=device) * math.tau
    rope = torch.cat([angles.cos(), angles.sin()], 1)
    window = bs.attention.Window(
        random_values(tokens, 512, device=device),
        1 + random_values(512, device=device) / 10,
        bs.attention.new_cache(math.ceil(tokens / 64), device=device),
    )
    arguments: dict[str, Any] = {
        "positions": positions,
        "requests": requests.int(),
        "window_slots": numbers,
        "window": window,
    }
    moved = nbytes(window.kv) + tokens * window.cache.shape[-1]
    for part, width in (("compressor", 512), ("indexer", 128))[: {0: 0, 4: 2, 128: 1}[ratio]]:
        arguments[part], more = _compressor(ratio, width, positions, requests)
        moved += more

    def copy() -> dict[str, Any]:
        return dict(_pytree.tree_map(Tensor.clone, arguments))

    def call(inputs: dict[str, Any]) -> dict[str, Any]:
        bs.attention.append(rope=rope, **inputs)
        return inputs

    expected = copy()

    def error(got: dict[str, Any]) -> float:
        bs.reference.attention.append(rope=rope, **expected)
        pairs = zip(_written(got), _written(expected), strict=True)
        return float(torch.tensor([worst_row_error(*pair) for pair in pairs]).max())

    count = min(math.ceil(_ROTATED_BYTES / moved), _MOST_TURNS)
    turns = [(copy(),) for _ in range(count)] if device.type == "cuda" else None
    return Workload(Call(call, (arguments,), turns), {}, error, _TOLERANCE, moved)


def append(model: Model, on_gpu: bool) -> list[Case]:
    """The sizes are those of every V4 model. In a decode step at ratio 4, a quarter completes."""
    return [
        Case("append", variant, (tokens, 512), functools.partial(_prepare, variant, tokens))
        for variant, tokens in itertools.product(_VARIANTS, [1, 64, 8192] if on_gpu else [16])
        if tokens <= _MOST_DECODED or _VARIANTS[variant][1] == 0
    ]
