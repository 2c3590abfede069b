"""Checks the arguments of sparse attention, and gives them as its operator takes them."""

from typing import Any

import torch
from torch import Tensor

from blockscale._checks import (
    INDEX_TYPES,
    bad,
    check_choice,
    check_count,
    check_device,
    check_fits,
    check_tensor,
)
from blockscale._tensors.matrices import as_aligned_matrix, check_writable, with_contiguous_rows
from blockscale._tensors.qtensor import QTensor
from blockscale.attention._cache import ENTRY_SIZE, check_cache

OPERATION = "attention.sparse"
_FP8 = torch.float8_e4m3fn
_GROUP_HEADS = 8  # that meet one matrix of wo_a
_MOST_HEADS = 128
_ROTARY_SIZE = 64
_SCALE_COLUMNS = 128


def _is_aligned(heads: Tensor) -> bool:
    """Tracing sees no addresses."""
    has_address = torch.compiler.is_compiling() or heads.data_ptr() % 16 == 0
    token_stride, head_stride, column_stride = heads.stride()
    return has_address and column_stride == 1 and token_stride % 8 == 0 and head_stride % 8 == 0


class Queries:
    """Their sizes and device settle those of all other arguments."""

    def __init__(self, q: Tensor) -> None:
        check_tensor(OPERATION, "q", q, (torch.bfloat16,))
        if q.dim() != 3 or q.shape[2] != ENTRY_SIZE:
            raise bad(OPERATION, "q", f"have shape [T, H, {ENTRY_SIZE}]", q)
        self.tokens, self.heads, _ = q.shape
        if not 0 < self.heads <= _MOST_HEADS or self.heads % _GROUP_HEADS != 0:
            raise bad(OPERATION, "q", "have from 8 to 128 heads, a multiple of 8", q)
        self.device = q.device
        self.q = q if _is_aligned(q) else q.clone(memory_format=torch.contiguous_format)

    def vector(
        self, name: str, value: Tensor | None, size: int, dtype: torch.dtype = torch.int32
    ) -> Tensor | None:
        if value is None:
            return None
        check_fits(OPERATION, name, value, (size,), self.device, (dtype,))
        return value.contiguous()

    def column(self, name: str, value: Tensor | None) -> Tensor | None:
        if value is None:
            return None
        check_fits(OPERATION, name, value, (self.tokens,), self.device, INDEX_TYPES)
        return value.unsqueeze(1)

    def _matrix(
        self,
        name: str,
        value: Tensor,
        dtypes: tuple[torch.dtype, ...],
        *shape: int | str,
    ) -> Tensor:
        """A size that is given as a name may be any."""
        check_tensor(OPERATION, name, value, dtypes)
        check_device(OPERATION, name, value, self.device)
        pairs = zip(shape, value.shape, strict=False)
        if value.dim() != 2 or any(not isinstance(a, str) and a != b for a, b in pairs):
            raise bad(OPERATION, name, f"have shape [{shape[0]}, {shape[1]}]", value)
        return with_contiguous_rows(value)

    def _entries(self, name: str, cache: Tensor) -> Tensor:
        check_tensor(OPERATION, name, cache, (torch.uint8, torch.bfloat16))
        if cache.dtype == torch.bfloat16:
            return as_aligned_matrix(self._matrix(name, cache, (cache.dtype,), "N", ENTRY_SIZE))
        check_cache(OPERATION, name, cache)
        check_device(OPERATION, name, cache, self.device)
        return cache

    def source(
        self,
        prefix: str,
        cache: Tensor | None,
        slots: Tensor | None,
        lengths: Tensor | None,
        table: Tensor | None,
        ratio: int,
        window: int | None,
    ) -> tuple[Any, ...]:
        if prefix and cache is None and slots is None and lengths is None and table is None:
            return None, None, None, None, 1, 0
        if cache is None:
            raise bad(OPERATION, f"{prefix}cache", "be a tensor", cache)
        cache = self._entries(f"{prefix}cache", cache)
        if (slots is None) == (table is None):
            raise ValueError(f"{OPERATION}: give either {prefix}slots or {prefix}page_table")
        if slots is not None:
            slots = self._matrix(f"{prefix}slots", slots, INDEX_TYPES, self.tokens, "k")
        if table is not None:
            table = self._matrix(f"{prefix}page_table", table, (torch.int32,), "requests", "pages")
        check_count(OPERATION, f"{prefix}ratio", ratio, 1)
        if window is not None:
            check_count(OPERATION, f"{prefix}window", window, 1)
        lengths = self.vector(f"{prefix}lengths", lengths, self.tokens)
        return cache, slots, lengths, table, ratio, 0 if window is None else window

    def rope(self, rope: Tensor | None) -> Tensor | None:
        if rope is None:
            return None
        table = self._matrix("rope", rope, (torch.float32,), "positions", _ROTARY_SIZE)
        return as_aligned_matrix(table)


class Results:
    """Room for all that a call returns."""

    def __init__(
        self,
        given: Queries,
        out: Tensor | QTensor | None,
        out_dtype: torch.dtype | None,
        return_fp8: bool,
        return_lse: bool,
        return_max_logits: bool,
    ) -> None:
        self._given = given
        if out is None:
            check_choice(OPERATION, "out_dtype", out_dtype, (None, torch.bfloat16, _FP8))
            is_fp8 = out_dtype == _FP8
        else:
            is_fp8 = isinstance(out, QTensor)
            dtype = _FP8 if is_fp8 else torch.bfloat16
            check_choice(OPERATION, "out_dtype, beside this out,", out_dtype, (None, dtype))
        check_choice(OPERATION, "return_fp8", return_fp8, (False, True))
        if is_fp8 and return_fp8:
            raise bad(OPERATION, "return_fp8", "be False if the result is FP8", return_fp8)
        self._out, self._fp8 = None, None
        if isinstance(out, QTensor):
            self._fp8 = self._checked_fp8(out)
        else:
            self._out = None if is_fp8 else self._heads(out)
            self._fp8 = self._new_fp8() if is_fp8 or return_fp8 else None
        self._lse = self._statistic("return_lse", return_lse)
        self._max_logits = self._statistic("return_max_logits", return_max_logits)

    def _heads(self, out: Tensor | None) -> Tensor:
        q = self._given.q
        if out is None:
            return q.new_empty(q.shape)
        check_fits(OPERATION, "out", out, q.shape, q.device, (torch.bfloat16,))
        check_writable(OPERATION, "out", out)
        return out

    def _statistic(self, name: str, is_wanted: bool) -> Tensor | None:
        check_choice(OPERATION, name, is_wanted, (False, True))
        q = self._given.q
        return q.new_empty(q.shape[:2], dtype=torch.float32) if is_wanted else None

    def _fp8_shape(self) -> tuple[int, int, int]:
        return self._given.tokens, self._given.heads // _GROUP_HEADS, _GROUP_HEADS * ENTRY_SIZE

    def _new_fp8(self) -> QTensor:
        q, shape = self._given.q, self._fp8_shape()
        codes = q.new_empty(shape, dtype=torch.uint8).view(_FP8)
        scales = q.new_empty((*shape[:2], shape[2] // _SCALE_COLUMNS), dtype=torch.float32)
        return QTensor("fp8", codes, scales, None, (1, _SCALE_COLUMNS))

    def _checked_fp8(self, out: QTensor) -> QTensor:
        kind = out.format, out.block, out.scales.dtype, out.global_scale is None
        if kind != ("fp8", (1, _SCALE_COLUMNS), torch.float32, True):
            rule = "be FP8 in blocks of (1, 128), with float32 scales and no global scale"
            raise ValueError(f"{OPERATION}: out must {rule}, got {out}")
        check_fits(OPERATION, "out", out.data, self._fp8_shape(), self._given.device, (_FP8,))
        for part in (out.data, out.scales):
            check_writable(OPERATION, "out", part)
            is_even = part.shape[1] == 1 or part.stride(1) == part.shape[2] * part.stride(2)
            if len(part) > 0 and not is_even:
                raise bad(OPERATION, "out", "have no gaps between its groups", part.stride())
        return out

    def written(self) -> tuple[Tensor | None, ...]:
        codes, scales = None, None
        if self._fp8 is not None:
            codes, scales = self._fp8.data.view(torch.uint8).flatten(1), self._fp8.scales.flatten(1)
        return self._out, codes, scales, self._lse, self._max_logits

    def returned(self) -> Any:
        first, last = (self._fp8, None) if self._out is None else (self._out, self._fp8)
        others = tuple(each for each in (self._lse, self._max_logits, last) if each is not None)
        return (first, *others) if others else first
