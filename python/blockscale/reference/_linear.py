"""Matrix products. A float x is first rounded as `input_format` says.

Its default is that of `pack`. Rows that the native products leave unspecified are zero here.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from blockscale._checks import bad, check_choice
from blockscale._tensors.qtensor import QTensor
from blockscale.reference._quantize import dequantize, quantize_nvfp4, through_fp8
from blockscale.reference._rmsnorm import rmsnorm


def _weight_values(w: QTensor | Tensor) -> Tensor:
    return dequantize(w) if isinstance(w, QTensor) else w.double()


def _input_values(x: Tensor | QTensor, w: QTensor | Tensor, input_format: str | None) -> Tensor:
    if not isinstance(w, QTensor | Tensor):
        raise bad("reference", "w", "be a QTensor or a tensor (a PackedWeight has .unpack())", w)
    check_choice("reference", "input_format", input_format, (None, "bf16", "fp8", "nvfp4"))
    if isinstance(x, QTensor):
        return dequantize(x)
    if input_format == "nvfp4":
        return dequantize(quantize_nvfp4(x, global_scale="row"))
    is_fp8 = isinstance(w, QTensor) and w.format == "fp8"
    if input_format == "fp8" or (input_format is None and is_fp8):
        return through_fp8(x, 128 if is_fp8 else 512)
    return x.bfloat16().double()


def linear(
    x: Tensor | QTensor,
    w: QTensor | Tensor,
    *,
    bias: Tensor | None = None,
    alpha: float | Tensor = 1.0,
    input_format: str | None = None,
    out_dtype: torch.dtype = torch.float64,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
) -> Tensor:
    """alpha * x @ w.T + bias."""
    if norm_weight is not None:
        if isinstance(x, QTensor):
            raise bad("reference", "x", "be a float tensor to be normalized", x)
        x = rmsnorm(x, norm_weight, norm_eps)[0].bfloat16()
    factor = alpha.double().view(()) if isinstance(alpha, Tensor) else alpha
    result = _input_values(x, w, input_format) @ _weight_values(w).T * factor
    return (result if bias is None else result + bias.double()).to(out_dtype)


def multi_linear(
    x: Tensor | QTensor,
    ws: Sequence[QTensor | Tensor],
    *,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
) -> list[Tensor]:
    return [linear(x, w, norm_weight=norm_weight, norm_eps=norm_eps) for w in ws]


def batched_linear(
    x: Tensor | QTensor,
    w: QTensor | Tensor,
    *,
    input_format: str | None = None,
    out_dtype: torch.dtype = torch.float64,
) -> Tensor:
    values = _input_values(x, w, input_format)
    return torch.einsum("tgk,gnk->tgn", values, _weight_values(w)).to(out_dtype)


def masked_linear(
    x: Tensor | QTensor,
    w: QTensor | Tensor,
    counts: Tensor,
    *,
    input_format: str | None = None,
    out_dtype: torch.dtype = torch.float64,
) -> Tensor:
    values = _input_values(x, w, input_format)
    result = values.new_zeros((*values.shape[:-1], w.shape[1]))
    for e, count in enumerate(counts.clamp(min=0).tolist()):
        result[e, :count] = values[e, :count] @ _weight_values(w[e]).T
    return result.to(out_dtype)


def grouped_linear(
    x: Tensor | QTensor,
    w: QTensor | Tensor,
    offsets: Tensor,
    *,
    input_format: str | None = None,
    out_dtype: torch.dtype = torch.float64,
) -> Tensor:
    row_experts = offsets.new_full((len(x),), -1)
    bounds = offsets.clamp(min=0).cummax(0).values.tolist()
    for e, (start, end) in enumerate(itertools.pairwise(bounds)):
        row_experts[start:end] = e
    return indexed_linear(x, w, row_experts, input_format=input_format, out_dtype=out_dtype)


def indexed_linear(
    x: Tensor | QTensor,
    w: QTensor | Tensor,
    row_experts: Tensor,
    *,
    input_format: str | None = None,
    out_dtype: torch.dtype = torch.float64,
) -> Tensor:
    values = _input_values(x, w, input_format)
    result = values.new_zeros((len(values), w.shape[1]))
    for e in row_experts.unique().tolist():
        if 0 <= e < len(w):
            result[row_experts == e] = values[row_experts == e] @ _weight_values(w[e]).T
    return result.to(out_dtype)


def padded_linear(
    x: Tensor | QTensor,
    w: QTensor | Tensor,
    ends: Tensor,
    *,
    input_format: str | None = None,
    out_dtype: torch.dtype = torch.float64,
) -> Tensor:
    row_experts, start = ends.new_full(x.shape[:1], -1), 0
    for e, end in enumerate(ends.clamp(min=0).tolist()):
        row_experts[start:end] = e
        start = max(start, end + -end % 128)
    return indexed_linear(x, w, row_experts, input_format=input_format, out_dtype=out_dtype)


def prenorm_linear(x: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    """x @ w.T, and the sums of x's squares. x is not rounded."""
    return x.double() @ w.double().T, x.double().square().sum(-1)
