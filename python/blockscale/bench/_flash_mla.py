"""FlashMLA as a peer: the Hopper build inside vLLM, called as vLLM calls it for V4.

Heads are padded to 64 or 128. Decode reuses its schedule, and includes its combine. Prefill
includes dequantizing the caches into a workspace. Padding and building lists are not timed.
"""

import functools
import importlib.util
import math
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

import blockscale as bs
from blockscale.bench._attention_problems import ENTRY_SIZE, Problem, turns, with_lists
from blockscale.bench._case import Call, Rival

_SCALE = ENTRY_SIZE**-0.5
_HEAD_STEP = 64
_LIST_STEP = 128
_TOLERANCE = 1e-2


def library() -> Path | None:
    """Found without importing vLLM, which it does not need."""
    if given := os.environ.get("BLOCKSCALE_FLASH_MLA"):
        return Path(given)
    spec = importlib.util.find_spec("vllm")
    folders = (spec.submodule_search_locations or []) if spec else []
    paths = (Path(folder) / "_flashmla_C.abi3.so" for folder in folders)
    return next((path for path in paths if path.exists()), None)


@functools.cache
def _kernels() -> Any:
    path = library()
    if path is None:
        raise FileNotFoundError("FlashMLA needs vLLM, or its library in BLOCKSCALE_FLASH_MLA")
    torch.ops.load_library(str(path))
    return torch.ops._flashmla_C


def _padded_heads(problem: Problem) -> Problem:
    missing = -len(problem["sink"]) % _HEAD_STEP
    q = pad(problem["q"], (0, 0, 0, missing)) if missing else problem["q"]
    return {"q": q, "sink": pad(problem["sink"], (0, missing), value=-math.inf)}


def _padded_list(slots: Tensor) -> Tensor:
    """As [T, 1, k]."""
    return pad(slots, (0, -slots.shape[1] % _LIST_STEP), value=-1).unsqueeze(1)


def decode_call(problem: Problem, tokens: int) -> Call:
    """One schedule serves all turns, so they must have the same lengths."""
    kernels, heads = _kernels(), len(problem["sink"])
    problem = with_lists(problem) | _padded_heads(problem)
    problem |= {name: _padded_list(problem[name]) for name in ("slots", "extra_slots")}
    problem["q"] = problem["q"].unsqueeze(1)
    schedule = [None, None]

    def call(given: Problem) -> Any:
        out, _, *made = kernels.sparse_decode_fwd(
            *(given[name] for name in ("q", "cache", "slots", "lengths", "sink")),
            *schedule,
            *(given[name] for name in ("extra_cache", "extra_slots", "extra_lengths")),
            ENTRY_SIZE,
            _SCALE,
            torch.empty_like(given["q"]),
        )
        schedule[:] = made
        return out

    inputs = turns(problem, tokens)
    return Call(call, inputs[0], inputs, lambda out: out[:, 0, :heads])


def prefill_call(problem: Problem, tokens: int) -> Call:
    """The workspace has all of the window's cache, and then all of the other."""
    kernels, heads = _kernels(), len(problem["sink"])
    problem = with_lists(problem) | _padded_heads(problem)
    caches = [problem["cache"], problem["extra_cache"]]
    every = [torch.arange(len(cache) * cache.shape[1], device=cache.device) for cache in caches]
    extra = problem["extra_slots"]
    rows = torch.cat([torch.where(extra < 0, -1, extra + len(every[0])), problem["slots"]], 1)
    rows = rows.gather(1, (rows < 0).byte().argsort(dim=1, stable=True))
    lists = _padded_list(rows), (rows >= 0).sum(1).int()

    def call(q: Tensor, sink: Tensor, indices: Tensor, lengths: Tensor, *sources: Tensor) -> Any:
        workspace = torch.cat(list(map(bs.attention.gather_cache, sources, every))).unsqueeze(1)
        arguments = q, workspace, indices, _SCALE, ENTRY_SIZE, sink, lengths, torch.empty_like(q)
        return kernels.sparse_prefill_fwd(*arguments)[0]

    inputs = problem["q"], problem["sink"], *lists, *caches
    return Call(call, inputs, finish=lambda out: out[:tokens, :heads])


DECODE = (Rival("FlashMLA", "", decode_call, None, _TOLERANCE),)
PREFILL = (Rival("FlashMLA", "", prefill_call, None, _TOLERANCE),)
