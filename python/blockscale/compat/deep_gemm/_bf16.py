"""The bfloat16 GEMMs. They call PyTorch, unless a row's bits must not depend on the batch."""

import torch
from torch import Tensor

import blockscale as bs
from blockscale.checks import bad, check_fits, check_tensor
from blockscale.compat.deep_gemm._runtime import INDEX_TYPES, RESULT_TYPES, unless_only_compiling
from blockscale.compat.deep_gemm.utils.layout import get_mk_alignment_for_contiguous_layout


def _check(operation: str, a: Tensor, b: Tensor, dimensions: tuple[int, int]) -> None:
    for name, operand, count in zip("ab", (a, b), dimensions, strict=True):
        check_tensor(operation, name, operand, (torch.bfloat16,))
        check_fits(operation, name, operand, operand.shape, a.device)
        if operand.dim() != count:
            raise bad(operation, name, f"have {count} dimensions", operand)


def _check_product(
    operation: str, a: Tensor, columns: Tensor, d: Tensor, types: tuple[torch.dtype, ...]
) -> None:
    """`columns` is b as [..., K, N]."""
    if columns.shape[-2] != a.shape[-1] or (a.dim() == 3 and len(a) != len(columns)):
        raise bad(operation, "a", "have the K and the groups of b", a)
    check_fits(operation, "d", d, (*a.shape[:-1], columns.shape[-1]), a.device, types)


def _invariant_operands(a: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """As our products take them: K is contiguous, and zeros make it a multiple of 16."""
    w = columns.mT
    if padding := -a.shape[-1] % 16:
        a, w = (torch.nn.functional.pad(each, (0, padding)) for each in (a, w))
    return a.contiguous(), w.contiguous()


def _dense(
    operation: str, a: Tensor, columns: Tensor, d: Tensor, c: Tensor | None, alpha: float | None
) -> None:
    _check_product(operation, a, columns, d, RESULT_TYPES)
    if c is not None:
        check_fits(operation, "c", c, d.shape, d.device, (d.dtype,))
    is_plain = c is None and alpha is None
    if bs.get_options().batch_invariant:
        operands = _invariant_operands(a, columns)
        if is_plain and d.is_contiguous():
            bs.linear(*operands, out=d)
            return
        product = bs.linear(*operands, out_dtype=torch.float32)
    elif is_plain and d.dtype == torch.bfloat16:
        torch.mm(a, columns, out=d)
        return
    elif a.is_cuda:
        product = torch.mm(a, columns, out_dtype=torch.float32)
    else:
        product = a.float() @ columns.float()
    if alpha is not None:
        product *= alpha
    d.copy_(product if c is None else product + c)


@unless_only_compiling
def bf16_gemm_nt(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    c: Tensor | None = None,
    compiled_dims: str = "nk",
    alpha: float | None = None,
) -> None:
    _check("bf16_gemm_nt", a, b, (2, 2))
    _dense("bf16_gemm_nt", a, b.mT, d, c, alpha)


@unless_only_compiling
def bf16_gemm_nn(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    c: Tensor | None = None,
    compiled_dims: str = "nk",
    alpha: float | None = None,
) -> None:
    _check("bf16_gemm_nn", a, b, (2, 2))
    _dense("bf16_gemm_nn", a, b, d, c, alpha)


@unless_only_compiling
def bf16_gemm_tn(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    c: Tensor | None = None,
    compiled_dims: str = "mn",
    alpha: float | None = None,
) -> None:
    _check("bf16_gemm_tn", a, b, (2, 2))
    _dense("bf16_gemm_tn", a.mT, b, d, c, alpha)


@unless_only_compiling
def bf16_gemm_tt(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    c: Tensor | None = None,
    compiled_dims: str = "mn",
    alpha: float | None = None,
) -> None:
    _check("bf16_gemm_tt", a, b, (2, 2))
    _dense("bf16_gemm_tt", a.mT, b.mT, d, c, alpha)


def _run_experts(layout: Tensor, is_psum: bool, starts: Tensor, experts: int) -> Tensor:
    """Of the run of rows at each start, or `experts` if it has none."""
    if is_psum:
        return torch.searchsorted(layout.cummax(0).values, starts, right=True)
    return layout[starts].where(layout[starts] >= 0, experts).clamp(max=experts)


def _contiguous(
    operation: str, a: Tensor, columns: Tensor, d: Tensor, layout: Tensor, is_psum: bool
) -> None:
    """Sorts the runs of rows by expert, as PyTorch wants them. Padding comes last, and is 0."""
    _check_product(operation, a, columns, d, (torch.bfloat16,))
    count = len(columns)
    check_fits(
        operation, "grouped_layout", layout, (count if is_psum else len(a),), a.device, INDEX_TYPES
    )
    if d.numel() == 0 or count == 0:
        d.zero_()
        return
    if bs.get_options().batch_invariant:
        multiply = bs.padded_linear if is_psum else bs.indexed_linear
        d.copy_(multiply(*_invariant_operands(a, columns), layout, zeros="all"))
        return
    rows = torch.arange(len(a), device=a.device)
    starts = rows - rows % get_mk_alignment_for_contiguous_layout()
    owners = _run_experts(layout, is_psum, starts, count)
    is_padding = rows >= layout[owners.clamp(max=count - 1)] if is_psum else layout < 0
    experts, order = owners.sort(stable=True)
    numbers = torch.arange(count, device=a.device, dtype=experts.dtype)
    ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)
    d.index_copy_(0, order, torch.nn.functional.grouped_mm(a[order], columns, offs=ends))
    d.masked_fill_((is_padding | (owners == count))[:, None], 0)


@unless_only_compiling
def m_grouped_bf16_gemm_nt_contiguous(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    grouped_layout: Tensor,
    compiled_dims: str = "nk",
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
) -> None:
    name = "m_grouped_bf16_gemm_nt_contiguous"
    _check(name, a, b, (2, 3))
    _contiguous(name, a, b.mT, d, grouped_layout, use_psum_layout)


@unless_only_compiling
def m_grouped_bf16_gemm_nn_contiguous(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    grouped_layout: Tensor,
    compiled_dims: str = "nk",
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
) -> None:
    name = "m_grouped_bf16_gemm_nn_contiguous"
    _check(name, a, b, (2, 3))
    _contiguous(name, a, b, d, grouped_layout, use_psum_layout)


@unless_only_compiling
def m_grouped_bf16_gemm_nt_masked(
    a: Tensor, b: Tensor, d: Tensor, masked_m: Tensor, expected_m: int, compiled_dims: str = "nk"
) -> None:
    """The rows beyond `masked_m` are unspecified."""
    name = "m_grouped_bf16_gemm_nt_masked"
    _check(name, a, b, (3, 3))
    _check_product(name, a, b.mT, d, (torch.bfloat16,))
    check_fits(name, "masked_m", masked_m, a.shape[:1], a.device, INDEX_TYPES)
    if bs.get_options().batch_invariant:
        d.copy_(bs.masked_linear(*_invariant_operands(a, b.mT), masked_m))
    else:
        torch.bmm(a, b.mT, out=d)
