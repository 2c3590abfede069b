"""A layer's weights, grouped as vLLM's modules hold them, so that all can be borrowed."""

import dataclasses
from typing import TypeAlias

import torch
from torch import Tensor

import blockscale as bs
from blockscale.checks import bad, check_fits

Matrix: TypeAlias = "bs.PackedWeight | bs.QTensor | Tensor"

STREAMS = 4
MIXES = STREAMS * (2 + STREAMS)
ENTRY_SIZE = 512
KEY_SIZE = 128
GROUP_HEADS = 8  # that meet one matrix of wo_a
INDEXED_RATIO = 4
RATIOS = (0, INDEXED_RATIO, 128)

_OPERATION = "v4.Layer"


@dataclasses.dataclass(frozen=True)
class Mixing:
    """A hyper-connection, and the norm that follows it."""

    fn: Tensor
    scale: Tensor
    base: Tensor
    norm: Tensor


@dataclasses.dataclass(frozen=True)
class Compressor:
    wkv_wgate: Matrix
    ape: Tensor  # it has a row for each token of the ratio
    norm: Tensor


@dataclasses.dataclass(frozen=True)
class Indexer:
    wq_b: Matrix
    weights_proj: Matrix
    compressor: Compressor


@dataclasses.dataclass(frozen=True, kw_only=True)
class Weights:
    """All but the experts', under the checkpoint's names. Two names in one are joined by rows."""

    hc_attn: Mixing
    wq_a_wkv: Matrix
    q_norm: Tensor
    kv_norm: Tensor
    wq_b: Matrix
    attn_sink: Tensor  # may be padded
    wo_a: Matrix  # [heads / 8, rank, 4096]
    wo_b: Matrix
    hc_ffn: Mixing
    gate: Matrix
    gate_bias: Tensor | None = None  # a hash layer has none
    compressor: Compressor | None = None
    indexer: Indexer | None = None


def pooled_width(ratio: int, size: int) -> int:
    """The columns of a compressor's wkv. At ratio 4, each token serves two entries."""
    return size * (2 if ratio == INDEXED_RATIO else 1)


def takes_fp8(w: Matrix) -> bool:
    """Whether a product by it quantizes x just as `hyper` and `attention` can beforehand."""
    if isinstance(w, Tensor) or w.format != "fp8":
        return False
    return isinstance(w, bs.QTensor) or w.input_format == "fp8"


def first_of(stack: Matrix) -> Matrix:
    """A view."""
    if isinstance(stack, bs.PackedWeight):
        return bs.PackedWeight(stack.spec, {name: t[0] for name, t in stack.tensors.items()})
    return stack[0]


class _Checker:
    """A step that stopped halfway would leave caches written, so misfits are refused up front."""

    def __init__(self, weights: Weights) -> None:
        self._device: torch.device | None = None
        _, self.hidden = self.matrix("gate", weights.gate, None, None)

    def matrix(self, name: str, w: Matrix, *shape: int | None) -> torch.Size:
        """A size of None may be any."""
        name = f"weights.{name}"
        if not isinstance(w, bs.PackedWeight | bs.QTensor) and (
            not isinstance(w, Tensor) or w.dtype != torch.bfloat16
        ):
            raise bad(_OPERATION, name, "be a PackedWeight, a QTensor or a bfloat16 tensor", w)
        if len(w.shape) != len(shape) or any(
            size not in (None, got) for size, got in zip(shape, w.shape, strict=True)
        ):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise bad(_OPERATION, name, f"have shape [{wanted}]", tuple(w.shape))
        self._device = self._device or w.device
        if w.device != self._device:
            raise bad(_OPERATION, name, f"be on {self._device} like the rest", str(w.device))
        return w.shape

    def floats(self, name: str, value: Tensor, *shape: int) -> None:
        assert self._device is not None
        check_fits(_OPERATION, f"weights.{name}", value, shape, self._device)

    def float32(self, name: str, value: Tensor, *shape: int) -> None:
        assert self._device is not None
        check_fits(_OPERATION, f"weights.{name}", value, shape, self._device, (torch.float32,))

    def mixing(self, name: str, mixing: Mixing) -> None:
        check_type(f"weights.{name}", mixing, Mixing)
        self.float32(f"{name}.fn", mixing.fn, MIXES, STREAMS * self.hidden)
        self.float32(f"{name}.scale", mixing.scale, 3)
        self.float32(f"{name}.base", mixing.base, MIXES)
        self.floats(f"{name}.norm", mixing.norm, self.hidden)

    def compressor(self, name: str, compressor: Compressor, size: int, ratio: int) -> None:
        check_type(f"weights.{name}", compressor, Compressor)
        width = pooled_width(ratio, size)
        self.matrix(f"{name}.wkv_wgate", compressor.wkv_wgate, 2 * width, self.hidden)
        self.float32(f"{name}.ape", compressor.ape, ratio, width)
        self.floats(f"{name}.norm", compressor.norm, size)

    def indexer(self, indexer: Indexer, rank: int) -> None:
        check_type("weights.indexer", indexer, Indexer)
        heads, _ = self.matrix("indexer.weights_proj", indexer.weights_proj, None, self.hidden)
        self.matrix("indexer.wq_b", indexer.wq_b, heads * KEY_SIZE, rank)
        self.compressor("indexer.compressor", indexer.compressor, KEY_SIZE, INDEXED_RATIO)


def check_type(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise bad(_OPERATION, name, f"be a bs.v4.{kind.__name__}", value)


def checked_ratio(weights: Weights) -> int:
    """The ratio of the layer that these weights make, if they fit each other."""
    check_type("weights", weights, Weights)
    check = _Checker(weights)
    check.mixing("hc_attn", weights.hc_attn)
    check.mixing("hc_ffn", weights.hc_ffn)
    groups, rows, _ = check.matrix("wo_a", weights.wo_a, None, None, GROUP_HEADS * ENTRY_SIZE)
    heads = groups * GROUP_HEADS
    _, rank = check.matrix("wq_b", weights.wq_b, heads * ENTRY_SIZE, None)
    check.matrix("wq_a_wkv", weights.wq_a_wkv, rank + ENTRY_SIZE, check.hidden)
    check.matrix("wo_b", weights.wo_b, check.hidden, groups * rows)
    check.floats("q_norm", weights.q_norm, rank)
    check.floats("kv_norm", weights.kv_norm, ENTRY_SIZE)
    sinks = weights.attn_sink.numel() if isinstance(weights.attn_sink, Tensor) else 0
    check.float32("attn_sink", weights.attn_sink, max(sinks, heads))
    if weights.gate_bias is not None:
        check.floats("gate_bias", weights.gate_bias, weights.gate.shape[0])
    ratio = 0
    if weights.compressor is not None:
        check_type("weights.compressor", weights.compressor, Compressor)
        ape = weights.compressor.ape
        ratio = len(ape) if isinstance(ape, Tensor) and ape.dim() == 2 else 0
        if ratio not in RATIOS[1:]:
            raise bad(_OPERATION, "weights.compressor.ape", "have 4 or 128 rows", ape)
        check.compressor("compressor", weights.compressor, ENTRY_SIZE, ratio)
    if (weights.indexer is not None) != (ratio == INDEXED_RATIO):
        rule = f"be {'given' if weights.indexer is None else 'None'} at ratio {ratio}"
        raise bad(_OPERATION, "weights.indexer", rule, weights.indexer)
    if weights.indexer is not None:
        check.indexer(weights.indexer, rank)
    return ratio
