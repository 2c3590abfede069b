"""Cases for the indexer. A shape of the logits, or of the slots, is (rows, next_n, keys)."""

import dataclasses
import functools
import math
from typing import Any

import torch
from torch import Tensor

import blockscale as bs
from blockscale.bench import _deep_gemm
from blockscale.bench._case import Call, Case, Workload, random_values
from blockscale.bench._models import Model

_HEADS = 64
_KEY_SIZE = 128
_PAGE_KEYS = 64
_SELECTED = 1024
_CHECKED_ROWS = 4
_RATIO = 4
_SLOTS = 512
_MOST_KEYS = 262144  # of the model's 2^20 positions
# Of |error| / (5 + |logit|).
_TOLERANCES = {"exact": 1e-5, "fast": 2e-2}


def _error(got: Tensor, expected: Tensor) -> float:
    is_seen = expected > -math.inf
    return float(((got - expected).abs() / (5 + expected.abs()))[is_seen].max())


def _queries(format: str, *leading: int, device: torch.device) -> Any:
    values = random_values(*leading, _HEADS, _KEY_SIZE, device=device)
    return bs.quantize_mxfp4(values) if format == "mxfp4" else values.to(torch.float8_e4m3fn)


def _torch_logits(q: Tensor, keys: Tensor, weights: Tensor) -> Tensor:
    """In bfloat16, on keys that are gathered already."""
    dots = torch.bmm(q.flatten(1, 2), keys.mT).unflatten(1, q.shape[1:3]).relu_()
    return torch.matmul(weights[..., None, :], dots)


def _peer(batch: int, next_n: int, length: int, device: torch.device) -> dict[str, Call]:
    shapes = [
        (batch, next_n, _HEADS, _KEY_SIZE),
        (batch, length, _KEY_SIZE),
        (batch, next_n, _HEADS),
    ]
    return {
        "torch bf16": Call(_torch_logits, tuple(random_values(*s, device=device) for s in shapes))
    }


def _prepare_paged(
    format: str,
    precision: str,
    next_n: int,
    contexts: list[int],
    device: torch.device,
    page_size: int = _PAGE_KEYS,
) -> Workload:
    batch, longest = len(contexts), max(contexts)
    counts = [-(-context // page_size) for context in contexts]
    cache = bs.indexer.new_cache(sum(counts), format=format, page_size=page_size, device=device)
    slots = torch.arange(len(cache) * page_size, device=device)
    bs.indexer.write_cache(cache, random_values(len(slots), _KEY_SIZE, device=device), slots)
    pages = torch.randperm(len(cache), device=device).int().split(counts)
    table = torch.nn.utils.rnn.pad_sequence(list(pages), batch_first=True, padding_value=-1)
    lengths = (torch.tensor(contexts)[:, None] + torch.arange(1 - next_n, 1)).int().to(device)
    q = _queries(format, batch, next_n, device=device)
    weights = torch.randn(batch, next_n, _HEADS, device=device)

    def error(got: Tensor) -> float:
        expected = bs.reference.indexer.paged_logits(
            q[:1], cache, weights[:1], lengths[:1], table[:1], longest
        )
        return _error(got[:next_n], expected)

    ours = functools.partial(
        bs.indexer.paged_logits, max_len=longest, precision=precision, fill=False
    )
    return Workload(
        Call(ours, (q, cache, weights, lengths, table)),
        _peer(batch, next_n, sum(contexts) // batch, device),
        error,
        _TOLERANCES[precision],
        moved_bytes=cache.nbytes + q.nbytes + 4 * next_n * sum(contexts),
        flops=2 * next_n * sum(contexts) * _HEADS * _KEY_SIZE,
        operands=(q, cache, weights, lengths, table, longest),
    )


def _prepare_prefill(precision: str, rows: int, count: int, device: torch.device) -> Workload:
    keys = bs.quantize_fp8(random_values(count, _KEY_SIZE, device=device), pow2_scales=True)
    q, weights = _queries("fp8", rows, device=device), torch.randn(rows, _HEADS, device=device)
    ends = torch.arange(count - rows + 1, count + 1, dtype=torch.int32, device=device)
    starts = torch.zeros_like(ends)
    seen = int(ends.sum())

    def error(got: Tensor) -> float:
        last = slice(-_CHECKED_ROWS, None)
        return _error(
            got[last],
            bs.reference.indexer.logits(q[last], keys, weights[last], starts[last], ends[last]),
        )

    return Workload(
        Call(
            functools.partial(bs.indexer.logits, precision=precision, fill=False),
            (q, keys, weights, starts, ends),
        ),
        _peer(1, rows, seen // rows, device),
        error,
        _TOLERANCES[precision],
        moved_bytes=keys.nbytes + q.nbytes + 4 * seen,
        flops=2 * seen * _HEADS * _KEY_SIZE,
        operands=(q, keys, weights, starts, ends),
    )


def _paged_case(
    variant: str,
    format: str,
    precision: str,
    next_n: int,
    contexts: list[int],
    page_size: int = _PAGE_KEYS,
) -> Case:
    prepare = functools.partial(
        _prepare_paged, format, precision, next_n, contexts, page_size=page_size
    )
    queries = (len(contexts), next_n, _HEADS, _KEY_SIZE)
    rivals = _deep_gemm.paged_logits(queries, page_size) if format == "fp8" else ()
    return Case("logits", variant, (len(contexts), next_n, max(contexts)), prepare, rivals)


def paged_logits_case(batch: int, context: int) -> Case:
    return _paged_case("fp8, exact", "fp8", "exact", 1, [context] * batch)


def logits(model: Model, on_gpu: bool) -> list[Case]:
    shrink = 1 if on_gpu else 16
    cases = []
    paged = [(8, 1, 16384), (8, 3, 16384), (8, 6, 16384), (64, 1, 32768), (64, 4, 32768)]
    for format, precision in [("fp8", "exact"), ("fp8", "fast"), ("mxfp4", "exact")]:
        for batch, next_n, context in paged if on_gpu else paged[:2]:
            contexts = [context * model.context // 32768 // shrink] * batch
            cases.append(_paged_case(f"{format}, {precision}", format, precision, next_n, contexts))
    for batch, next_n, context in [paged[0], *paged[3:]] if on_gpu else paged[:1]:
        contexts = [context * model.context // 32768 // shrink] * batch
        cases.append(_paged_case("pages of 32", "fp8", "exact", next_n, contexts, 32))
    contexts = [32 * model.context // shrink, *[model.context // 32 // shrink] * 63]
    cases.append(_paged_case("one long context", "fp8", "exact", 1, contexts))
    rows, count = model.context // 8 // shrink, model.context // 2 // shrink
    rivals = _deep_gemm.unpaged_logits((rows, _HEADS, _KEY_SIZE))
    for precision in ("exact", "fast"):
        prepare = functools.partial(_prepare_prefill, precision, rows, count)
        cases.append(Case("logits", f"prefill, {precision}", (rows, 1, count), prepare, rivals))
    return cases


def _prepare_select(batch: int, context: int, device: torch.device) -> Workload:
    work = _prepare_paged("fp8", "exact", 1, [context] * batch, device)
    q, cache, weights, lengths, table = work.ours.inputs
    k = min(_SELECTED, context // 2)

    def error(got: Tensor) -> float:
        """Near a tie, float32 may choose another key. So it compares the chosen keys' logits."""
        exact = bs.reference.indexer.paged_logits(
            q[:1], cache, weights[:1], lengths[:1], table[:1], context
        )[0]
        return _error(exact[got[0]].sort(descending=True).values, exact.topk(k).values)

    ours = functools.partial(bs.indexer.paged_select, max_len=context, k=k)
    return dataclasses.replace(work, ours=Call(ours, work.ours.inputs), peers={}, error=error)


def paged_select_case(batch: int, context: int) -> Case:
    prepare = functools.partial(_prepare_select, batch, context)
    return Case("select", "paged", (batch, 1, context), prepare)


def _prepare_slots(
    requests: int, chunk: int, keys: int, max_len: int, device: torch.device
) -> Workload:
    """Each request brings the last `chunk` tokens of a context that has so many keys."""
    tokens, pages, k = requests * chunk, keys // _PAGE_KEYS, min(_SLOTS, keys // 2)
    cache = bs.indexer.new_cache(requests * pages, device=device)
    slots = torch.arange(len(cache) * _PAGE_KEYS, device=device)
    bs.indexer.write_cache(cache, random_values(len(slots), _KEY_SIZE, device=device), slots)
    table = torch.zeros(requests, max_len // _PAGE_KEYS, dtype=torch.int32, device=device)
    table[:, :pages] = torch.randperm(len(cache), device=device).view(requests, pages)
    positions = torch.arange(keys * _RATIO - chunk, keys * _RATIO, device=device).repeat(requests)
    owners = torch.arange(requests, device=device).int().repeat_interleave(chunk)
    angles = torch.rand(keys * _RATIO, 32, device=device) * math.tau
    rope = torch.cat([angles.cos(), angles.sin()], 1)
    q = random_values(tokens, _HEADS, _KEY_SIZE, device=device)
    weights = random_values(tokens, _HEADS, device=device)
    lengths = ((positions + 1) // _RATIO).int()

    def ours(*inputs: Tensor) -> Tensor:
        q, cache, weights, positions, table, owners, window = inputs
        return bs.indexer.select_slots(
            q,
            cache,
            weights,
            positions,
            table,
            max_len,
            k,
            rope=rope,
            requests=owners,
            window_slots=window,
        )[0]

    def error(got: Tensor) -> float:
        """Of the last token's chosen logits, in units of their deviation."""
        codes, folded = bs.reference.indexer.prepare_queries(
            q[-1:], weights[-1:], positions[-1:], rope
        )
        exact = bs.reference.indexer.paged_logits(
            codes[None], cache, folded, lengths[-1:], table[-1:], keys
        )[0]
        seen = slots.view(-1, _PAGE_KEYS)[table[-1, :pages]].flatten()
        chosen = exact[torch.isin(seen, got[-1])].sort(descending=True).values
        if len(chosen) != k:
            return math.inf
        return float((chosen - exact.topk(k).values).abs().max() / exact.std())

    # The same selection from queries that another launch has prepared.
    codes, folded = bs.reference.indexer.prepare_queries(q, weights, positions, rope)
    prepared = (
        codes.unflatten(0, (requests, chunk)),
        cache,
        folded,
        lengths.view(requests, chunk),
        table,
    )
    paged = functools.partial(bs.indexer.paged_select, max_len=max_len, k=k)
    scored = int(lengths[lengths > k].sum())
    return Workload(
        Call(ours, (q, cache, weights, positions, table, owners, torch.zeros_like(positions))),
        {"paged_select": Call(paged, prepared)},
        error,
        1e-4,
        moved_bytes=cache.nbytes + q.nbytes + 8 * scored + 4 * tokens * k,
        flops=2 * scored * _HEADS * _KEY_SIZE,
    )


def slots(model: Model, on_gpu: bool) -> list[Case]:
    shrink = 1 if on_gpu else 16
    short, prompt, long = (max(model.context // part // shrink, _PAGE_KEYS) for part in (32, 16, 1))
    shapes = [(batch, 1, keys) for batch in (1, 64 // shrink) for keys in sorted({short, long})]
    shapes += [(8, 3, long), (1, _RATIO * prompt, prompt)]
    return [
        Case("slots", variant, shape, functools.partial(_prepare_slots, *shape, max_len))
        for shape in shapes
        for variant, max_len in (("tight max_len", shape[2]), ("max_len 2^18", _MOST_KEYS))
    ]


def _prepare_top_k(rows: int, length: int, device: torch.device) -> Workload:
    scores = torch.randn(rows, length, device=device)
    ends = scores.new_full((rows,), length, dtype=torch.int32)
    k = min(_SELECTED, length)

    def error(got: Tensor) -> float:
        expected = bs.reference.indexer.top_k(scores[:_CHECKED_ROWS], ends[:_CHECKED_ROWS], k)
        return float((got[:_CHECKED_ROWS] != expected).float().mean())

    return Workload(
        Call(functools.partial(bs.indexer.top_k, k=k), (scores, ends)),
        {"torch": Call(lambda each: each.topk(k, sorted=False), (scores,))},
        error,
        0,
        moved_bytes=scores.nbytes + 4 * rows * k,
    )


def top_k_case(rows: int, length: int) -> Case:
    return Case("top-k", "normal", (rows, length), functools.partial(_prepare_top_k, rows, length))


def top_k(model: Model, on_gpu: bool) -> list[Case]:
    context = model.context
    shapes = [
        (8, context // 2),
        (64, context),
        (64, 8 * context),
        (1, 32 * context),
        (context // 8, context // 2),
    ]
    return [top_k_case(*shape) for shape in (shapes if on_gpu else shapes[:2])]
