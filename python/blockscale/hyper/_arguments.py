"""Checks the hyper-connections' arguments, and gives them as the native operators take them."""

from typing import Any

import torch
from torch import Tensor

from blockscale._checks import (
    bad,
    check_choice,
    check_count,
    check_fits,
    check_not_negative,
    check_tensor,
)
from blockscale._tensors.matrices import as_aligned_matrix, check_writable
from blockscale._tensors.qtensor import QTensor

STREAMS = 4
MIXES = STREAMS * (2 + STREAMS)
_COLUMN_STEP = 64
_SCALE_COLUMNS = 128
_MOST_ITERATIONS = 1000


class Streams:
    """Their sizes and device settle those of all other arguments."""

    def __init__(self, operation: str, streams: Tensor) -> None:
        check_tensor(operation, "streams", streams, (torch.bfloat16,))
        if streams.dim() != 3 or streams.shape[1] != STREAMS:
            raise bad(operation, "streams", f"have shape [T, {STREAMS}, D]", streams)
        self.tokens, _, self.width = streams.shape
        if self.width == 0 or self.width % _COLUMN_STEP != 0:
            raise bad(
                operation, "streams", f"have D a positive multiple of {_COLUMN_STEP}", streams
            )
        self._operation = operation
        self.matrix = as_aligned_matrix(streams.flatten(1))

    def _checked(self, name: str, value: Tensor, dtype: torch.dtype, *shape: int) -> Tensor:
        check_fits(self._operation, name, value, shape, self.matrix.device, (dtype,))
        return value

    def _floats(self, name: str, value: Tensor, *shape: int) -> Tensor:
        return self._checked(name, value, torch.float32, *shape).contiguous()

    def new(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return self.matrix.new_empty((self.tokens, *shape), dtype=dtype)

    def output(self, out: Tensor | None) -> Tensor:
        if out is None:
            return self.new(torch.bfloat16, STREAMS, self.width)
        self._checked("out", out, torch.bfloat16, self.tokens, STREAMS, self.width)
        check_writable(self._operation, "out", out)
        if self.tokens > 0 and out.stride()[1:] != (self.width, 1):
            raise bad(self._operation, "out", "hold each token contiguously", out.stride())
        return out

    def update(self, y: Tensor, post: Tensor, comb: Tensor) -> tuple[Tensor, ...]:
        return (
            as_aligned_matrix(self._checked("y", y, torch.bfloat16, self.tokens, self.width)),
            self.matrix,
            self._floats("post", post, self.tokens, STREAMS),
            self._floats("comb", comb, self.tokens, STREAMS, STREAMS),
        )

    def weights(
        self, mixes: int, fn: Tensor, scale: Tensor, base: Tensor, norm_weight: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        if norm_weight is not None:
            shape, device = (self.width,), self.matrix.device
            check_fits(self._operation, "norm_weight", norm_weight, shape, device)
        return (
            as_aligned_matrix(self._checked("fn", fn, torch.float32, mixes, STREAMS * self.width)),
            self._floats("scale", scale, 3 if mixes == MIXES else 1),
            self._floats("base", base, mixes),
            None if norm_weight is None else as_aligned_matrix(norm_weight[None])[0],
        )

    def settings(self, iterations: int, eps: float, norm_eps: float) -> tuple[int, float, float]:
        check_count(self._operation, "iterations", iterations, 1, _MOST_ITERATIONS)
        check_not_negative(self._operation, "eps", eps)
        check_not_negative(self._operation, "norm_eps", norm_eps)
        return iterations, eps, norm_eps

    def promise(self, constant_weights: bool) -> bool:
        check_choice(self._operation, "constant_weights", constant_weights, (False, True))
        return constant_weights


class Collapsed:
    """Room for a sublayer's x and its gates."""

    def __init__(self, operation: str, streams: Streams, return_fp8: bool) -> None:
        check_choice(operation, "return_fp8", return_fp8, (False, True))
        self._x = streams.new(torch.bfloat16, streams.width)
        self._gates = (
            streams.new(torch.float32, STREAMS),
            streams.new(torch.float32, STREAMS, STREAMS),
        )
        self._fp8 = None
        if return_fp8:
            blocks = -(-streams.width // _SCALE_COLUMNS)
            self._fp8 = streams.new(torch.uint8, streams.width), streams.new(torch.float32, blocks)

    def written(self) -> tuple[Tensor | None, ...]:
        return (*self._gates, self._x, *(self._fp8 or (None, None)))

    def results(self) -> tuple[Any, ...]:
        if self._fp8 is None:
            return (self._x, *self._gates)
        codes, scales = self._fp8
        fp8 = QTensor("fp8", codes.view(torch.float8_e4m3fn), scales, None, (1, _SCALE_COLUMNS))
        return (self._x, *self._gates, fp8)
