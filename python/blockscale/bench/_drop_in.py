"""Cases for the stand-in for DeepGEMM. A shape of the experts is (rows each, experts, N, K)."""

import functools
import itertools
import math
from typing import Any

import torch
from torch import Tensor

import blockscale as bs
from blockscale.bench import _deep_gemm
from blockscale.bench._case import Call, Case, Workload, random_values
from blockscale.bench._models import Model
from blockscale.bench._operands import TOLERANCE, make_weight, worst_row_error
from blockscale.bench._timing import copy_count
from blockscale.compat import deep_gemm

_Pair = tuple[Tensor, Tensor]
_RUN = deep_gemm.get_mk_alignment_for_contiguous_layout()
_STREAMS, _MIXES = 4, 24
# The forms in which most runs of rows are padding, and the options of their calls.
_MOSTLY_PADDING = {
    "padded": {},
    "padded, no zeros": {"ensure_zero_padding": False},
    "psum": {"use_psum_layout": True},
    "psum, no zeros": {"use_psum_layout": True, "ensure_zero_padding": False},
}


def _as_engines_do(floats: Tensor) -> _Pair:
    codes, scales = deep_gemm.per_token_cast_to_fp8(floats, use_ue8m0=False)
    return codes, deep_gemm.get_mn_major_tma_aligned_tensor(scales)


def _masked(expected: int, a: _Pair, b: _Pair, d: Tensor, counts: Tensor) -> Tensor:
    deep_gemm.m_grouped_fp8_gemm_nt_masked(a, b, d, counts, expected)
    return d


def _contiguous(a: _Pair, b: _Pair, d: Tensor, layout: Tensor, **options: Any) -> Tensor:
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, b, d, layout, **options)
    return d


def _layout(first_expert: int, experts: int, rows: int, runs: int, device: torch.device) -> Tensor:
    layout = torch.full((runs, deep_gemm.align(rows, _RUN)), -1, dtype=torch.int32, device=device)
    layout[:experts, :rows] = torch.arange(experts, device=device)[:, None] + first_expert
    return layout.flatten()


def _ends(first_expert: int, experts: int, rows: int, count: int, device: torch.device) -> Tensor:
    counts = torch.zeros(count, dtype=torch.int32, device=device)
    counts[first_expert:][:experts] = rows
    padding = -counts % _RUN
    return ((counts + padding).cumsum(0) - padding).int()


def _among_all_experts(
    inputs: tuple[Any, ...], shape: tuple[int, ...], all_experts: int, options: dict[str, Any]
) -> Call:
    """As vLLM decodes: a run for every expert, of which few are used. Each turn uses others."""
    a, used, d, _ = inputs
    rows, experts = shape[:2]
    b = tuple(part.new_empty((all_experts, *part.shape[1:])) for part in used)
    layout = _ends if options.get("use_psum_layout") else _layout
    turns = []
    for turn in range(min(copy_count(used[0].nbytes), all_experts // experts)):
        for whole, part in zip(b, used, strict=True):
            whole[turn * experts :][:experts] = part
        turns.append((a, b, d, layout(turn * experts, experts, rows, all_experts, d.device)))
    return Call(functools.partial(_contiguous, **options), turns[0], turns)


def _prepare_experts(
    form: str, shape: tuple[int, ...], all_experts: int, device: torch.device
) -> Workload:
    rows, experts, n, k = shape
    w, _ = make_weight("fp8", (experts, n, k), device)
    capacity = deep_gemm.align(rows, _RUN)
    floats = random_values(
        all_experts if form in _MOSTLY_PADDING else experts, capacity, k, device=device
    )
    x = floats if form == "masked" else floats.flatten(0, 1)
    operands = _as_engines_do(x), (w.data, w.scales), x.new_empty((*x.shape[:-1], n))
    ours = Call(_contiguous, (*operands, _layout(0, experts, rows, experts, device)))
    if form == "masked":
        counts = floats.new_full((experts,), rows, dtype=torch.int32)
        ours = Call(functools.partial(_masked, rows), (*operands, counts))
    elif form in _MOSTLY_PADDING:
        ours = _among_all_experts(ours.inputs, shape, all_experts, _MOSTLY_PADDING[form])
    used = floats[:experts, :rows].clone()

    def error(d: Tensor) -> float:
        got, a = d.view(-1, capacity, n)[:, :rows], bs.quantize_fp8(used, amax_floor=1e-4)
        return max(worst_row_error(got[e], bs.reference.linear(a[e], w[e])) for e in range(experts))

    peer = Call(lambda a, b: a @ b.mT, (used, w.dequantize(torch.bfloat16)))
    return Workload(
        ours,
        {"cuBLAS bf16" if device.type == "cuda" else "torch bf16": peer},
        error,
        TOLERANCE,
        moved_bytes=w.nbytes + experts * rows * (k + 2 * n),
        flops=2 * math.prod(shape),
        operands=(ours.inputs, ours.turns),
    )


def experts(model: Model, on_gpu: bool) -> list[Case]:
    layers = [model.layers[name] for name in (("gate + up", "down") if on_gpu else ("wkv",))]
    loads = [(1, 6), (8, 32), (128, 32), (512, 32)] if on_gpu else [(1, 2)]
    all_experts = model.expert_layer.experts if on_gpu else 8
    cases = []
    forms = ("masked", "contiguous", *_MOSTLY_PADDING)
    for layer, load, form in itertools.product(layers, loads, forms):
        if form not in _MOSTLY_PADDING or load == loads[0]:
            shape = (*load, *layer)
            prepare = functools.partial(_prepare_experts, form, shape, all_experts)
            count = all_experts if form in _MOSTLY_PADDING else load[1]
            rivals = _deep_gemm.experts(form.partition(",")[0], load[0], count, *layer)
            cases.append(Case("drop-in", form, shape, prepare, rivals))
    return cases


def _prenorm(splits: int, a: Tensor, b: Tensor) -> _Pair:
    d, squares = b.new_empty((splits, len(a), len(b))), b.new_empty((splits, len(a)))
    deep_gemm.tf32_hc_prenorm_gemm(a, b, d, squares, splits)
    return d, squares


def _prepare_prenorm(tokens: int, k: int, device: torch.device) -> Workload:
    a, b = random_values(tokens, k, device=device), torch.randn(_MIXES, k, device=device)
    # As the engines choose it.
    splits = max(min(deep_gemm.get_num_sms() // deep_gemm.ceil_div(tokens, 64), k // 256), 1)

    def error(parts: _Pair) -> float:
        x = a.double()
        expected = x @ b.double().T, x.square().sum(1, keepdim=True)
        return max(
            worst_row_error(got.sum(0).view_as(right), right)
            for got, right in zip(parts, expected, strict=True)
        )

    return Workload(
        Call(functools.partial(_prenorm, splits), (a, b)),
        {"torch": Call(lambda x, w: (x.float() @ w.T, x.float().square().sum(1)), (a, b))},
        error,
        1e-4,
        moved_bytes=a.nbytes + b.nbytes,
        flops=2 * tokens * _MIXES * k,
    )


def prenorm(model: Model, on_gpu: bool) -> list[Case]:
    k = _STREAMS * model.hidden
    return [
        Case("prenorm", "bf16", (tokens, _MIXES, k), functools.partial(_prepare_prenorm, tokens, k))
        for tokens in ([1, 64, 1024, 8192] if on_gpu else [16])
    ]
