"""Cases for products of a float x: by bfloat16 weights, in one launch, and in a chain of calls."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

import blockscale as bs
from blockscale.bench import _hyper
from blockscale.bench._case import Call, Case, Workload, random_values
from blockscale.bench._models import Model
from blockscale.bench._operands import TOLERANCE, worst_row_error
from blockscale.bench._timing import nbytes

_Weight = bs.QTensor | Tensor
_Kinds = Sequence[tuple[str, int]]  # each weight's type and rows

# Of a layer with an indexer: its compressor, the indexer's, and the index weights.
_PLAIN_ROWS = (2048, 512, 64)
_THIN_TOKENS = 16


def _weight(kind: str, rows: int, columns: int, device: torch.device) -> _Weight:
    values = random_values(rows, columns, device=device) / columns**0.5
    return values if kind == "bf16" else bs.quantize_fp8(values, block=(128, 128))


def _result_type(w: _Weight) -> torch.dtype:
    """As DeepSeek-V4 has them."""
    return torch.float32 if isinstance(w, Tensor) else torch.bfloat16


def _together(
    x: Tensor, ws: list[_Weight], gain: Tensor | None = None, *, constant_weights: bool = False
) -> Any:
    types = [_result_type(w) for w in ws]
    return bs.multi_linear(
        x, ws, out_dtype=types, norm_weight=gain, constant_weights=constant_weights
    )


def _apart(x: Tensor, ws: list[_Weight], gain: Tensor | None = None) -> Any:
    """After one launch that quantizes."""
    q = bs.quantize_fp8(x) if gain is None else bs.rmsnorm_quantize_fp8(x, gain)[0]
    return [bs.linear(x if isinstance(w, Tensor) else q, w, out_dtype=_result_type(w)) for w in ws]


def _cublas(x: Tensor, ws: list[Tensor]) -> Tensor:
    return torch.mm(x, ws[0].T, out_dtype=torch.float32)


def _prepare(kinds: _Kinds, has_norm: bool, m: int, k: int, device: torch.device) -> Workload:
    x, ws = random_values(m, k, device=device), [_weight(*kind, k, device) for kind in kinds]
    gain = 1 + random_values(k, device=device) / 10 if has_norm else None
    inputs = (x, ws) if gain is None else (x, ws, gain)
    peers = {"apart": Call(_apart, inputs)}
    if isinstance(ws[0], Tensor):
        peers = {"cuBLAS bf16": Call(_cublas, inputs)} if x.is_cuda else {}
    if m <= _THIN_TOKENS:
        promising = functools.partial(_together, constant_weights=True)
        peers["constant weights"] = Call(promising, inputs)

    def error(results: list[Tensor]) -> float:
        return max(
            map(worst_row_error, results, bs.reference.multi_linear(x, ws, norm_weight=gain))
        )

    flops = 2 * m * k * sum(rows for _, rows in kinds)
    return Workload(Call(_together, inputs), peers, error, TOLERANCE, nbytes(inputs), flops)


def _cases(
    operation: str, variant: str, kinds: _Kinds, k: int, token_counts: Iterable[int]
) -> list[Case]:
    rows = sum(rows for _, rows in kinds)
    prepare = functools.partial(_prepare, kinds, "norm" in variant)
    return [
        Case(operation, variant, (m, rows, k), functools.partial(prepare, m, k))
        for m in token_counts
    ]


def _of_x(model: Model) -> _Kinds:
    return [("fp8", model.layers["wq_a + wkv"][0]), *(("bf16", rows) for rows in _PLAIN_ROWS)]


def thin(model: Model, on_gpu: bool) -> list[Case]:
    (queries, rank), (rows, wide) = model.layers["wq_b"], model.layers["wo_b"]
    layers = [
        ("bf16", [("bf16", model.expert_layer.experts)], model.hidden),
        ("fp8", _of_x(model)[:1], model.hidden),
        ("bf16", _of_x(model)[1:2], model.hidden),
        ("fp8", [("fp8", rows)], wide),
        ("fp8, norm", [("fp8", queries)], rank),
        ("all products of x", _of_x(model), model.hidden),
    ]
    counts = [1, _THIN_TOKENS] if on_gpu else [1]
    return [
        case for layer in layers[: 6 if on_gpu else 2] for case in _cases("thin", *layer, counts)
    ]


def _prepare_square(m: int, k: int, device: torch.device) -> Workload:
    x, w = random_values(m, k, device=device), _weight("bf16", k, k, device)
    return Workload(
        Call(bs.linear, (x, w)),
        {"cuBLAS bf16" if x.is_cuda else "torch bf16": Call(torch.nn.functional.linear, (x, w))},
        lambda y: worst_row_error(y, bs.reference.linear(x, w)),
        TOLERANCE,
        moved_bytes=2 * x.nbytes + w.nbytes,
        flops=2 * m * k * k,
    )


def plain(model: Model, on_gpu: bool) -> list[Case]:
    counts, k = ([64, 512, 2048, 8192], model.hidden) if on_gpu else ([1, 16], 2048)
    all_rows = (model.expert_layer.experts, _PLAIN_ROWS[0])
    return [
        *(c for n in all_rows for c in _cases("bf16", "float32 out", [("bf16", n)], k, counts)),
        *(
            Case("bf16", "bf16", (m, k, k), functools.partial(_prepare_square, m, k))
            for m in counts
        ),
    ]


def _chain(
    is_constant: bool,
    update: tuple[Tensor, ...],
    mixer: tuple[Tensor, ...],
    weights: dict[str, Any],
) -> Tensor:
    """Four dependent calls, which stand for an attention half without its attention."""
    of_x, wq_b, wo_b = weights["of_x"], weights["wq_b"], weights["wo_b"]
    fn, scale, base, gain = mixer
    y, streams, post, comb = update
    _, x, *_ = bs.hyper.post_pre(
        y, streams, post, comb, fn, scale, base, norm_weight=gain, constant_weights=is_constant
    )
    low = _together(x, of_x, constant_weights=is_constant)[0][:, : wq_b.shape[1]]
    q = bs.linear(low, wq_b, norm_weight=weights["gain"], constant_weights=is_constant)
    return bs.linear(q[:, : wo_b.shape[1]], wo_b, constant_weights=is_constant)


def _prepare_chain(model: Model, ranks: int, m: int, device: torch.device) -> Workload:
    (queries, rank), (rows, wide) = model.layers["wq_b"], model.layers["wo_b"]
    weights = {
        "of_x": [_weight(*kind, model.hidden, device) for kind in _of_x(model)],
        "wq_b": _weight("fp8", queries // ranks, rank, device),
        "wo_b": _weight("fp8", rows, wide // ranks, device),
        "gain": 1 + random_values(rank, device=device) / 10,
    }
    mixer = _hyper.random_mixer(model.hidden, device)
    inputs = _hyper.random_update(m, model.hidden, device), mixer, weights
    plain = _chain(False, *inputs).double()
    call = Call(functools.partial(_chain, True), inputs)
    peers = {"no promise": Call(functools.partial(_chain, False), inputs)}
    return Workload(call, peers, lambda y: worst_row_error(y, plain), 0, nbytes(inputs))


def chain(model: Model, on_gpu: bool) -> list[Case]:
    """What `constant_weights` gains. The check is that it changes no bit."""
    return [
        Case(
            "chain",
            f"1 GPU of {ranks}",
            (m, model.hidden),
            functools.partial(_prepare_chain, model, ranks, m),
        )
        for ranks, m in (itertools.product([1, 8], [1, 16]) if on_gpu else [(8, 1)])
    ]
