"""Matrix products."""

import torch
from torch import Tensor

from blockscale._checks import bad, check_choice
from blockscale._qtensor import QTensor
from blockscale.reference._quantize import dequantize, quantize_nvfp4


def linear(
    x: Tensor | QTensor,
    w: QTensor,
    *,
    bias: Tensor | None = None,
    alpha: float | Tensor = 1.0,
    input_format: str = "bf16",
    out_dtype: torch.dtype = torch.float64,
) -> Tensor:
    """alpha * x @ w.T + bias, with a float x first rounded as `input_format` says."""
    if not isinstance(w, QTensor):
        raise bad("reference.linear", "w", "be a QTensor (a PackedWeight has .unpack())", w)
    check_choice("reference.linear", "input_format", input_format, ("bf16", "nvfp4"))
    if isinstance(x, Tensor) and input_format == "nvfp4":
        x = quantize_nvfp4(x, global_scale="row")
    values = x.bfloat16().double() if isinstance(x, Tensor) else dequantize(x)
    result = (
        values @ dequantize(w).T * (alpha.double().view(()) if isinstance(alpha, Tensor) else alpha)
    )
    return (result if bias is None else result + bias.double()).to(out_dtype)
