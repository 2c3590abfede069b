"""Operands for products of floats by several weights, on which every backend rounds alike."""

import torch

import blockscale as bs
from support.common import (
    assert_sums,
    magnitudes,
    randn,
    random_fp4,
    random_fp8,
    small_integers,
)


def weight_of(kind, *shape, device):
    if kind == "bf16":
        return randn(*shape, device=device)
    if kind.startswith("fp8"):
        block = {"fp8-rows": (1, 128), "fp8-fine": (32, 32)}.get(kind, (128, 128))
        return random_fp8(*shape, device=device, block=block, e8m0=kind == "fp8-e8m0")
    return random_fp4(kind, *shape, device=device)


def norm_operands(tokens, columns, device, dtype=torch.bfloat16):
    """An x and a norm's weight. The RMS is a power of two, so their norm is small integers."""
    places = torch.rand(tokens, columns, device=device).argsort()
    x = (places < columns // 4) * (places % 2 * 4.0 - 2)
    sizes = 2.0 ** torch.randint(-2, 5, (tokens, 1), device=device)
    return (x * sizes).to(dtype), small_integers(columns, device=device).to(dtype)


def assert_products(results, x, ws, norm_weight=None):
    if norm_weight is not None:
        x = bs.reference.rmsnorm(x, norm_weight)[0].bfloat16()
    assert len(results) == len(ws)
    for got, w in zip(results, ws, strict=True):
        terms = bs.reference.linear(magnitudes(x), magnitudes(w))
        assert_sums(got, bs.reference.linear(x, w), terms)
