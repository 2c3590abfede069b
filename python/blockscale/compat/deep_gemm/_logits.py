"""The indexer's logits.

Queries are E4M3, or a pair of MXFP4 codes and an int32 of four scale bytes for each head. Unpaged
keys are such a pair too, or E4M3 codes and a float32 for each key.
"""

import os
from collections.abc import Sequence

import torch
from torch import Tensor

from blockscale import QTensor, indexer
from blockscale.checks import bad, check_choice, check_count, check_tensor
from blockscale.compat.deep_gemm._runtime import INDEX_TYPES, not_offered
from blockscale.compat.deep_gemm.utils.math import align
from blockscale.indexer import KEY_SIZE, PAGE_SIZES

Pair = Sequence[Tensor | None]

_ROW_ALIGNMENT = 256  # engines' top-k kernels count on it
_PRECISION = "BLOCKSCALE_INDEXER_PRECISION"


def _precision(operation: str) -> str:
    precision = os.environ.get(_PRECISION) or "exact"
    check_choice(operation, _PRECISION, precision, ("exact", "fast"))
    return precision


def _values(operation: str, name: str, pair: Pair) -> Tensor | QTensor:
    if not isinstance(pair, tuple | list) or len(pair) != 2 or not isinstance(pair[0], Tensor):
        raise bad(operation, name, "be a pair of codes and scales", pair)
    codes, scales = pair[0], pair[1]
    is_fp8 = codes.dtype == torch.float8_e4m3fn
    if codes.shape[-1:] != (KEY_SIZE if is_fp8 else KEY_SIZE // 2,):
        raise not_offered(
            operation, f"heads of other than 128 values, got {name} {list(codes.shape)}"
        )
    if is_fp8 and name == "q":
        if scales is not None:
            raise not_offered(operation, "scales for FP8 queries; fold them into the weights")
        return codes
    check_tensor(operation, f"{name}'s scales", scales, (torch.float32 if is_fp8 else torch.int32,))
    assert scales is not None
    if scales.numel() != codes.shape[:-1].numel():
        raise bad(operation, f"{name}'s scales", f"have shape {list(codes.shape[:-1])}", scales)
    scales = scales.reshape(codes.shape[:-1]).unsqueeze(-1)
    return (
        QTensor("fp8", codes, scales)
        if is_fp8
        else QTensor("mxfp4", codes, scales.view(torch.uint8))
    )


def _check_page_size(operation: str, keys: int) -> None:
    if keys not in PAGE_SIZES:
        raise not_offered(operation, f"pages of {keys} keys, only of 32 and 64")


def _result(operation: str, q: Tensor | QTensor, columns: int, dtype: torch.dtype) -> Tensor:
    check_choice(operation, "logits_dtype", dtype, (torch.float32, torch.bfloat16))
    check_count(operation, "the logits' length", columns, 0)
    shape = (q.shape[:-2].numel(), align(columns, _ROW_ALIGNMENT))
    return torch.empty(shape, dtype=dtype, device=q.device)[:, :columns]


def fp8_fp4_mqa_logits(
    q: Pair,
    kv: Pair,
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool | int = True,
    max_seqlen_k: int = 0,
    logits_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """DeepGEMM 2.8 has `max_seqlen_k` where `clean_logits` is, so an integer there means that."""
    name = "fp8_fp4_mqa_logits"
    max_len = max_seqlen_k or None
    if not isinstance(clean_logits, bool):
        if max_len is not None:
            raise bad(name, "clean_logits", "be True or False", clean_logits)
        clean_logits, max_len = False, clean_logits
    queries, keys = _values(name, "q", q), _values(name, "kv", kv)
    assert isinstance(keys, QTensor)
    out = _result(name, queries, len(keys) if max_len is None else max_len, logits_dtype)
    logits = indexer.logits(
        queries,
        keys,
        weights,
        cu_seq_len_k_start,
        cu_seq_len_k_end,
        max_len=max_len,
        precision=_precision(name),
        fill=clean_logits,
        out=out if logits_dtype == torch.float32 else None,
    )
    return out if logits is out else out.copy_(logits)


def fp8_mqa_logits(
    q: Tensor,
    kv: Pair,
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
) -> Tensor:
    bounds = cu_seq_len_k_start, cu_seq_len_k_end
    return fp8_fp4_mqa_logits((q, None), kv, weights, *bounds, clean_logits, max_seqlen_k)


def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """Zeros of the shape that engines expect. The kernel needs no schedule, and reads none."""
    name = "get_paged_mqa_logits_metadata"
    check_tensor(name, "context_lens", context_lens, INDEX_TYPES)
    check_count(name, "num_sms", num_sms, 0)
    _check_page_size(name, block_kv)
    return context_lens.new_zeros((num_sms + 1, 2), dtype=torch.int32)


def fp8_fp4_paged_mqa_logits(
    q: Pair,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    clean_logits: bool = False,
    logits_dtype: torch.dtype = torch.float32,
    indices: Tensor | None = None,
) -> Tensor:
    """`schedule_meta` and `indices` only guide DeepGEMM's schedule, and are not read."""
    name = "fp8_fp4_paged_mqa_logits"
    queries = _values(name, "q", q)
    check_tensor(name, "kv_cache", kv_cache, (torch.uint8,))
    if kv_cache.dim() > 2:
        _check_page_size(name, kv_cache.shape[1])
    out = _result(name, queries, max_context_len, logits_dtype)
    logits = indexer.paged_logits(
        queries,
        kv_cache,
        weights,
        context_lens,
        block_table,
        max_context_len,
        precision=_precision(name),
        fill=clean_logits,
        out=out if logits_dtype == torch.float32 else None,
    )
    return out if logits is out else out.copy_(logits)


def fp8_paged_mqa_logits(
    q: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    clean_logits: bool = False,
    indices: Tensor | None = None,
) -> Tensor:
    rest = weights, context_lens, block_table, schedule_meta, max_context_len, clean_logits
    return fp8_fp4_paged_mqa_logits((q, None), kv_cache, *rest)
