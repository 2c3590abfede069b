"""Compares an engine's loaded layer with `bs.reference`.

A probe is made before the layer's weights are packed, and is run afterwards. It raises if the
results differ, which would mean that a release has changed what a parameter or a call means.
"""

import contextlib
import importlib.metadata
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import blockscale as bs
from blockscale.compat._engine_experts import EngineExperts

Probe = Callable[[], None]

_TOKENS = 8
_ROWS = 128  # of a dense weight, at each of its ends
# A bfloat16 result is off by 0.002. An FP8 h has noise of 0.03, and where its row's largest value
# differs in the last bit, that noise is not the reference's. A wrong factor shows through it.
_ERRORS, _FACTOR_ERROR = {"bf16": 0.01, "fp8": 0.08}, 0.02


def random_values(*shape: int, device: torch.device) -> Tensor:
    """It leaves the engine's seed alone."""
    generator = torch.Generator(device).manual_seed(0)
    return torch.randn(shape, generator=generator, device=device, dtype=torch.float32)


def _inputs(columns: int, device: torch.device) -> Tensor:
    """They are exact in FP8, so that no input format changes them."""
    return random_values(_TOKENS, columns, device=device).to(torch.float8_e4m3fn).bfloat16()


def compare(got: Tensor, expected: Tensor, most: float) -> None:
    error, size = got.double() - expected, expected.norm()
    underflow = torch.finfo(got.dtype).tiny * got.numel()
    if not error.norm() <= most * size + underflow:
        raise ValueError(f"its relative error is {error.norm() / size:.2g}, and {most} is allowed")
    if (bias := (error * expected).sum()).abs() > (_FACTOR_ERROR * size + underflow) * size:
        raise ValueError(f"it is {1 + bias / size**2:.3g} times too large")


@contextlib.contextmanager
def checking(engine: str, what: str, name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise RuntimeError(
            f"blockscale: the check of {what} against the reference failed for {name}, in {engine} "
            f"{importlib.metadata.version(engine.lower())}: {type(error).__name__}: {error}"
        ) from error


def linear_probe(w: bs.QTensor, multiply: Callable[[Tensor], Tensor]) -> Probe:
    x = _inputs(w.shape[1], w.device)
    ends = (slice(0, _ROWS), slice((len(w) - 1) // _ROWS * _ROWS, None))
    expected = [bs.reference.linear(x, w[end]) for end in ends]

    def probe() -> None:
        got = multiply(x)
        for end, values in zip(ends, expected, strict=True):
            compare(got[:, end], values, _ERRORS["bf16"])

    return probe


def check_row_order(
    codes: Tensor, shards: int, load_gate: Callable[[Tensor, Tensor], object]
) -> None:
    """For gate and up in halves.

    The reference reads the same parameters, so only the engine's loader tells one from the other.
    """
    scratch = torch.nn.Parameter(torch.zeros_like(codes.data[:1]), requires_grad=False)
    vars(scratch).update(vars(codes))
    gate = (shards * codes.shape[1] // 2, codes.shape[2])
    load_gate(scratch, torch.ones(gate, dtype=torch.uint8, device=codes.device).view(codes.dtype))
    first, second = scratch.data.view(torch.uint8)[0].chunk(2)
    if not first.all() or second.any():
        raise ValueError("the engine's loader does not put the gate's rows first")


class ExpertsSample:
    """Tokens for the first two of a rank's experts, and a copy of those as they were loaded."""

    def __init__(self, layer: Any, experts: EngineExperts) -> None:
        self._layer, self._experts = layer, experts
        self._gate_up, self._down = (
            bs.QTensor(w.format, w.data.clone(), w.scales.clone(), w.global_scale, w.block)
            for w in (whole[:2] for whole in experts.plain(layer))
        )
        device, count = self._down.device, len(self._down)
        self.x = _inputs(self._down.shape[1], device).to(layer.params_dtype)
        self.weights = random_values(_TOKENS, count, device=device).sigmoid()
        self.ids = torch.arange(count, dtype=torch.int32, device=device).repeat(_TOKENS, 1)

    def check(self, got: Tensor, activation: bs.Activation, scale: float = 1.0) -> None:
        """After packing, which settles the input format."""
        biases = {n: b[:2] for n, b in self._experts.biases(self._layer).items() if b is not None}
        input_format = self._experts.weights["w2"].input_format
        expected = bs.reference.moe(
            self.x,
            self._gate_up,
            self._down,
            self.weights,
            self.ids,
            activation=activation,
            scale=scale,
            layout=self._experts.gate_up or "halves",  # which means nothing without a gate
            input_format=input_format,
            **biases,
        )
        compare(got, expected, _ERRORS[input_format])
