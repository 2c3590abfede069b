"""The FP8 GEMMs. `a` and `b` are pairs of codes and scales, and the result goes into `d`.

`compiled_dims`, `disable_ue8m0_cast` and `expected_m_for_psum_layout` change nothing.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from blockscale import (
    FORMATS,
    QTensor,
    batched_linear,
    indexed_linear,
    linear,
    masked_linear,
    padded_linear,
)
from blockscale.checks import bad, check_fits
from blockscale.compat.deep_gemm._runtime import RESULT_TYPES, not_offered, unless_only_compiling

Pair = Sequence[Tensor]
Recipe = Sequence[int] | None


def _blocks(operation: str, both: Recipe, of_a: Recipe, of_b: Recipe) -> list[tuple[int, ...]]:
    if both is None and of_a is not None and of_b is not None:
        return [tuple(of_a), tuple(of_b)]
    if of_a is not None or of_b is not None:
        raise ValueError(f"{operation}: give either recipe, or both recipe_a and recipe_b")
    both = (1, 128, 128) if both is None else tuple(both)
    if len(both) != 3:
        raise bad(operation, "recipe", "be (a's rows, b's rows, columns) for one scale", both)
    return [(both[0], both[2]), (both[1], both[2])]


def _operand(operation: str, name: str, pair: Pair, block: tuple[int, ...]) -> QTensor:
    if not isinstance(pair, tuple | list) or [isinstance(t, Tensor) for t in pair] != [True, True]:
        raise bad(operation, name, "be a pair of codes and scales", pair)
    codes, scales = pair
    if codes.dtype in (torch.int8, torch.uint8, torch.float4_e2m1fn_x2):
        raise not_offered(
            operation, f"FP4 for {name}; BLOCKSCALE_EXPERTS turns on the FP4 plug-ins"
        )
    if scales.dtype == torch.int32:
        raise not_offered(operation, f"Blackwell's packed scales for {name}")
    if block not in FORMATS["fp8"].blocks:
        raise not_offered(operation, f"blocks of {block} for {name}")
    try:
        operand = QTensor("fp8", codes, scales, block=block)
    except ValueError as error:
        raise ValueError(f"{operation}: {name} is no FP8 in blocks of {block}. {error}") from None
    if codes.stride(-1) != 1 and codes.numel() > 0:
        raise bad(operation, name, "have K contiguous", codes.stride())
    return operand


def _operands(operation: str, a: Pair, b: Pair, *recipes: Recipe) -> tuple[QTensor, QTensor]:
    of_a, of_b = _blocks(operation, *recipes)
    return _operand(operation, "a", a, of_a), _operand(operation, "b", b, of_b)


@unless_only_compiling
def fp8_gemm_nt(
    a: Pair,
    b: Pair,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    alpha: float | None = None,
) -> None:
    name, alpha = "fp8_gemm_nt", 1.0 if alpha is None else alpha
    x, w = _operands(name, a, b, recipe, recipe_a, recipe_b)
    if c is None:
        linear(x, w, alpha=alpha, out=d)
        return
    check_fits(name, "d", d, (*x.shape[:-1], len(w)), x.device, RESULT_TYPES)
    check_fits(name, "c", c, d.shape, d.device, (d.dtype,))
    torch.add(linear(x, w, alpha=alpha, out_dtype=torch.float32), c, out=d)


@unless_only_compiling
def m_grouped_fp8_gemm_nt_contiguous(
    a: Pair,
    b: Pair,
    d: Tensor,
    grouped_layout: Tensor,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
) -> None:
    """DeepGEMM's tests count on zeros in the tails of an indexed layout, whatever the option."""
    operands = _operands("m_grouped_fp8_gemm_nt_contiguous", a, b, recipe, recipe_a, recipe_b)
    if use_psum_layout:
        padded_linear(
            *operands, grouped_layout, zeros="tails" if ensure_zero_padding else None, out=d
        )
    else:
        indexed_linear(
            *operands, grouped_layout, zeros="all" if ensure_zero_padding else "tails", out=d
        )


@unless_only_compiling
def m_grouped_fp8_gemm_nt_masked(
    a: Pair,
    b: Pair,
    d: Tensor,
    masked_m: Tensor,
    expected_m: int,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    *,
    enable_overlap: bool = False,
    max_block_n: int = 256,
    signal: Tensor | None = None,
) -> None:
    name = "m_grouped_fp8_gemm_nt_masked"
    if enable_overlap or signal is not None:
        raise not_offered(name, "signals for overlapping with communication (enable_overlap)")
    operands = _operands(name, a, b, recipe, recipe_a, recipe_b)
    masked_linear(*operands, masked_m, expected_rows=expected_m, out=d)


@unless_only_compiling
def fp8_einsum(
    expr: str,
    a: Pair,
    b: Pair,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Recipe = (1, 128, 128),
    use_128x4_sfd_layout: bool = False,
) -> None:
    if expr != "bhr,hdr->bhd":
        raise not_offered("fp8_einsum", f"{expr!r}, only 'bhr,hdr->bhd'")
    if use_128x4_sfd_layout or isinstance(d, tuple):
        raise not_offered("fp8_einsum", "a quantized result")
    if c is not None:
        raise not_offered("fp8_einsum", "adding c")
    batched_linear(*_operands("fp8_einsum", a, b, recipe, None, None), out=d)
