"""Cases that compare blockscale with itself: under `batch_invariant`, and at ten times the size."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch

import blockscale as bs
from blockscale.bench import _attention, _floats, _indexer, _linear, _moe, _quantize
from blockscale.bench._case import Call, Case, Workload
from blockscale.bench._models import Model

_Prepare = Callable[[torch.device], Workload]
_GROWTH = 10


def _under(batch_invariant: bool, call: Call) -> Call:
    def function(*inputs: Any) -> Any:
        with bs.options(batch_invariant=batch_invariant):
            return call.function(*inputs)

    return dataclasses.replace(call, function=function)


def _prepare_invariant(prepare: _Prepare, device: torch.device) -> Workload:
    work = prepare(device)
    default = {"default": _under(False, work.ours)}
    return dataclasses.replace(work, ours=_under(True, work.ours), peers=default)


def _prepare_scaling(prepare: _Prepare, device: torch.device) -> Workload:
    return dataclasses.replace(prepare(device), peers={}, measures_memory=True)


def _recast(operation: str, change: Callable[..., Workload], cases: list[Case]) -> list[Case]:
    return [
        Case(
            operation,
            f"{case.operation}, {case.variant}",
            case.shape,
            functools.partial(change, case.prepare),
        )
        for case in cases
    ]


def invariant(model: Model, on_gpu: bool) -> list[Case]:
    layers = [model.layers["wkv"], *[(model.hidden, model.hidden)] * on_gpu]
    cases = [
        *_linear.cases("linear", layers, [1, 16, 512] if on_gpu else [1, 16], ["nvfp4", "fp8"]),
        *_moe.cases(model, on_gpu, ["mxfp4 x to fp8", "nvfp4"], [1, 8, 512] if on_gpu else [1, 8]),
        *(_floats.thin(model, on_gpu) if on_gpu else []),
        *_attention.cases(model, ["decode"] * on_gpu, [8, 64], [1, 64]),
        *_attention.cases(model, ["prefill"] * on_gpu, [8, 64], [model.context // 4]),
    ]
    return _recast("invariant", _prepare_invariant, cases)


def scaling(model: Model, on_gpu: bool) -> list[Case]:
    """Each variant has two cases: the usual size, and then ten times its tokens or keys."""
    tokens, context = (512, model.context) if on_gpu else (8, model.context // 16)
    counts, contexts = ([size, _GROWTH * size] for size in (tokens, context))
    layer = (model.hidden, model.hidden) if on_gpu else model.layers["wkv"]
    indexer = [_indexer.paged_logits_case, _indexer.paged_select_case, _indexer.top_k_case]
    cases = [
        *_linear.cases("linear", [layer], counts, ["nvfp4", "fp8"]),
        *(_quantize.quantize_case("fp8", (rows, model.hidden)) for rows in counts),
        *_moe.cases(model, on_gpu, ["mxfp4 x to fp8"], counts),
        *(make(8, keys) for make, keys in itertools.product(indexer, contexts)),
    ]
    return _recast("scaling", _prepare_scaling, cases)
