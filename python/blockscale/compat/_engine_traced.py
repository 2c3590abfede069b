"""`linear` as one opaque operator, for the models that an engine compiles.

Dynamo cannot look into the engines' subclasses of Parameter, and vLLM stores the graphs that it
compiles. So the operator takes only the parameters and plain values, which mean the same in every
process.
"""

from typing import Any

import torch
from torch import Tensor

import blockscale as bs
from blockscale.compat._engine_weight import FP8_BLOCK

_specs: dict[str, Any] = {}


def name_layout(w: bs.PackedWeight) -> str:
    name = f"{w.format} {w.input_format} {list(w.shape)}"
    _specs[name] = w.spec
    return name


def fp8_weight(codes: Tensor, scales: Tensor) -> bs.QTensor:
    return bs.QTensor("fp8", codes.data, scales.data, block=FP8_BLOCK)


def _fp8(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    return bs.linear(x, fp8_weight(codes, scales), bias=bias)


def _fp4(x: Tensor, packed: Tensor, layout: str, bias: Tensor | None) -> Tensor:
    return bs.linear(x, bs.PackedWeight(_specs[layout], {"bytes": packed.data}), bias=bias)


_fp8_operator = torch.library.custom_op("blockscale_engine::fp8_linear", _fp8, mutates_args=())
_fp4_operator = torch.library.custom_op("blockscale_engine::fp4_linear", _fp4, mutates_args=())
_fp8_operator.register_fake(lambda x, codes, *_: x.new_empty(*x.shape[:-1], len(codes)))
_fp4_operator.register_fake(lambda x, _, name, __: x.new_empty(*x.shape[:-1], _specs[name].rows))


def fp8_linear(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    call = torch.ops.blockscale_engine.fp8_linear if torch.compiler.is_compiling() else _fp8
    return call(x, codes, scales, bias)


def fp4_linear(x: Tensor, packed: Tensor, layout: str, bias: Tensor | None) -> Tensor:
    call = torch.ops.blockscale_engine.fp4_linear if torch.compiler.is_compiling() else _fp4
    return call(x, packed, layout, bias)
