"""DeepGEMM as a peer: with its preferred layout of scales, N and K compiled in, and launches that
overlap, as engines set it up. Laying out scales and scheduling the logits are not timed.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import blockscale as bs
from blockscale.bench._case import Call, Rival
from blockscale.compat.deep_gemm import get_mn_major_tma_aligned_tensor

_Pair = tuple[Tensor, Tensor]
_Shape = tuple[int, ...]
_BLOCK = 128
_TOLERANCE = 5e-3
_LOGITS_TOLERANCE = 5e-2  # it sums in the FP8 tensor cores' short accumulators


def _library() -> Any:
    library = importlib.import_module("deep_gemm")
    # Some builds leave this switch out of the package's own names.
    (library if hasattr(library, "set_pdl") else library._C).set_pdl(True)
    return library


def _warm(adapt: Callable[..., Call], blank: Callable[..., Any], device: torch.device) -> None:
    call = adapt(*blank(device))
    call.function(*call.inputs)


def _rival(
    adapt: Callable[..., Call],
    blank: Callable[[torch.device], tuple[Any, ...]],
    tolerance: float = _TOLERANCE,
    warm_bytes: int = 0,
) -> tuple[Rival, ...]:
    """`blank` makes operands that select the same kernel, with any values."""
    warm = functools.partial(_warm, adapt, blank)
    return (Rival("DeepGEMM", "", adapt, warm, tolerance, warm_bytes),)


def _blank(shape: _Shape, block_rows: int, device: torch.device) -> bs.QTensor:
    codes = torch.empty(shape, dtype=torch.float8_e4m3fn, device=device)
    blocks = (*shape[:-2], -(-shape[-2] // block_rows), -(-shape[-1] // _BLOCK))
    return bs.QTensor("fp8", codes, torch.ones(blocks, device=device), block=(block_rows, _BLOCK))


def _blank_factors(x: _Shape, w: _Shape, device: torch.device) -> tuple[bs.QTensor, bs.QTensor]:
    return _blank(x, 1, device), _blank(w, _BLOCK, device)


def _rows(x: bs.QTensor) -> _Pair:
    return x.data, get_mn_major_tma_aligned_tensor(x.scales)


def _dense(x: bs.QTensor, w: bs.QTensor) -> Call:
    library = _library()

    def product(a: _Pair, b: _Pair) -> Tensor:
        d = a[0].new_empty((len(a[0]), len(b[0])), dtype=torch.bfloat16)
        library.fp8_gemm_nt(a, b, d, compiled_dims="nk")
        return d

    return Call(product, (_rows(x), (w.data, w.scales)))


def dense(m: int, n: int, k: int) -> tuple[Rival, ...]:
    return _rival(_dense, functools.partial(_blank_factors, (m, k), (n, k)))


def _projection(x: bs.QTensor, w: bs.QTensor) -> Call:
    library = _library()

    def product(a: _Pair, b: _Pair) -> Tensor:
        d = a[0].new_empty((*a[0].shape[:2], b[0].shape[1]), dtype=torch.bfloat16)
        library.fp8_einsum("bhr,hdr->bhd", a, b, d)
        return d

    scales = get_mn_major_tma_aligned_tensor(x.scales.transpose(0, 1)).transpose(0, 1)
    return Call(product, ((x.data, scales), (w.data, w.scales)))


def projection(tokens: int, groups: int, n: int, k: int) -> tuple[Rival, ...]:
    blank = functools.partial(_blank_factors, (tokens, groups, k), (groups, n, k))
    return _rival(_projection, blank, warm_bytes=tokens * groups * (k + 2 * n))


def _experts(
    rows: int,
    options: dict[str, bool],
    inputs: tuple[Any, ...],
    turns: list[tuple[Any, ...]] | None,
) -> Call:
    """The stand-in's own arguments, but for a result that holds nothing of ours."""
    library = _library()
    result = torch.full_like(inputs[2], torch.nan)

    def product(a: _Pair, b: _Pair, d: Tensor, index: Tensor) -> Tensor:
        if d.dim() == 3:
            library.fp8_m_grouped_gemm_nt_masked(a, b, d, index, rows)
        else:
            library.m_grouped_fp8_gemm_nt_contiguous(a, b, d, index, **options)
        return d

    own = [(a, b, result, index) for a, b, _, index in turns or [inputs]]
    return Call(product, own[0], own if turns else None)


def _blank_experts(
    leading: _Shape, weight: _Shape, entries: int, device: torch.device
) -> tuple[Any, ...]:
    x, w = _blank_factors((*leading, weight[2]), weight, device)
    d = torch.empty((*leading, weight[1]), dtype=torch.bfloat16, device=device)
    index = torch.zeros(entries, dtype=torch.int32, device=device)
    return (_rows(x), (w.data, w.scales), d, index), None


def experts(form: str, rows: int, count: int, n: int, k: int) -> tuple[Rival, ...]:
    capacity = rows + -rows % _BLOCK
    leading = (count, capacity) if form == "masked" else (count * capacity,)
    options = {"use_psum_layout": True} if form == "psum" else {}
    return _rival(
        functools.partial(_experts, rows, options),
        functools.partial(_blank_experts, leading, (count, n, k), count if options else leading[0]),
        warm_bytes=count * (n * k + capacity * (k + 4 * n)),
    )


def _paged(
    q: Tensor, cache: Tensor, weights: Tensor, lengths: Tensor, table: Tensor, max_len: int
) -> Call:
    """It takes one or two draft tokens a row, so longer drafts become several rows."""
    library = _library()
    next_n = q.shape[1]
    drafts = 1 if next_n % 2 else 2
    lengths = lengths.view(-1, drafts)
    inputs = (
        q.view(-1, drafts, *q.shape[2:]),
        cache,
        weights.flatten(0, 1),
        lengths,
        table.clamp(min=0).repeat_interleave(next_n // drafts, dim=0),
        library.get_paged_mqa_logits_metadata(lengths, cache.shape[1], library.get_num_sms()),
    )
    return Call(lambda *each: library.fp8_paged_mqa_logits(*each, max_len, False), inputs)


def _blank_paged(queries: _Shape, page_size: int, device: torch.device) -> tuple[Any, ...]:
    cache = bs.indexer.new_cache(4, page_size=page_size, device=device)
    keys = len(cache) * cache.shape[1]
    return (
        _blank(queries, 1, device).data,
        cache,
        torch.ones(queries[:3], device=device),
        torch.full(queries[:2], keys, dtype=torch.int32, device=device),
        torch.zeros((queries[0], 4), dtype=torch.int32, device=device),
        keys,
    )


def paged_logits(queries: _Shape, page_size: int) -> tuple[Rival, ...]:
    return _rival(_paged, functools.partial(_blank_paged, queries, page_size), _LOGITS_TOLERANCE)


def _unpaged(q: Tensor, keys: bs.QTensor, weights: Tensor, starts: Tensor, ends: Tensor) -> Call:
    function = functools.partial(_library().fp8_mqa_logits, clean_logits=False)
    return Call(function, (q, (keys.data, keys.scales.float().flatten()), weights, starts, ends))


def _blank_unpaged(queries: _Shape, device: torch.device) -> tuple[Any, ...]:
    starts = torch.zeros(queries[0], dtype=torch.int32, device=device)
    q, keys = _blank(queries, 1, device).data, _blank((256, queries[2]), 1, device)
    return q, keys, torch.ones(queries[:2], device=device), starts, starts + len(keys)


def unpaged_logits(queries: _Shape) -> tuple[Rival, ...]:
    return _rival(_unpaged, functools.partial(_blank_unpaged, queries), _LOGITS_TOLERANCE)
