"""The narrow float formats, as tables of their values."""

import math

import torch
from torch import Tensor

E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
E4M3 = [(b % 8 + 8 * (b >= 8)) * 2.0 ** (max(b // 8, 1) - 10) for b in range(127)] + [math.nan]
E8M0 = [2.0 ** (b - 127) for b in range(255)] + [math.nan]


def _table(values: list[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Made on a GPU directly, it would wait for all the work there."""
    return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)


def decode(codes: Tensor, magnitudes: list[float]) -> Tensor:
    """Codes to float64. The bit above the table's index is the sign."""
    values = magnitudes + [-magnitude for magnitude in magnitudes]
    return _table(values, torch.float64, codes.device)[codes.int()]


def encode(values: Tensor, magnitudes: list[float]) -> Tensor:
    """Floats to the nearest code, ties to the even one, saturating."""
    finite = [magnitude for magnitude in magnitudes if not math.isnan(magnitude)]
    table = _table(finite, torch.float32, values.device)
    midpoints = (table[:-1] + table[1:]) / 2
    size = values.abs().contiguous()
    down = torch.bucketize(size, midpoints, out_int32=True)
    up = torch.bucketize(size, midpoints, out_int32=True, right=True)
    codes = torch.where(down % 2 == 0, down, up)
    return (codes + values.signbit().int() * len(magnitudes)).to(torch.uint8)


def ceil_log2(values: Tensor) -> Tensor:
    mantissa, exponent = torch.frexp(values.double())
    return exponent - (mantissa == 0.5).int()


def floor_log2(values: Tensor) -> Tensor:
    return torch.frexp(values.double()).exponent - 1


def divide(numerator: Tensor, denominator: float) -> Tensor:
    """Given a plain number, PyTorch's CUDA kernel would multiply by its reciprocal."""
    return numerator / torch.full_like(numerator, denominator)
