"""A bad argument raises a ValueError that names it."""

import re

import pytest
import torch

import blockscale as bs
from support.common import NAN, unit_fp4, unit_fp8

W = unit_fp4("nvfp4", 8, 64, "cpu")
X = torch.ones(2, 64)
EXPERTS = W[None]
TWO = unit_fp8(2, 8, 64, device="cpu")
PAIR = torch.arange(2).int()
SHARED = torch.zeros(2, 8)

CASES = {
    "linear: x must have K = 64 like w, got shape [8, 32]": lambda: bs.linear(torch.ones(8, 32), W),
    "linear: x must be a tensor of bfloat16 or float16 or float32": lambda: bs.linear(
        X.double(), W
    ),
    "linear: x must have a dimension": lambda: bs.linear(X[0, 0], W),
    "linear: x must be a dense tensor": lambda: bs.linear(X.to_sparse(), W),
    "linear: w must be a PackedWeight, a QTensor or a bfloat16 tensor, got torch.float32": lambda: (
        bs.linear(X, X)
    ),
    "linear: w must have shape [N, K], got shape [1, 8, 64]": lambda: bs.linear(
        X, bs.pack(EXPERTS)
    ),
    "linear: w must keep its row order": lambda: bs.linear(X, bs.pack(W, gate_up="halves")),
    "linear: w must hold the contiguous bytes": lambda: bs.linear(
        X, bs.PackedWeight(bs.pack(W).spec, bs.pack(W[:4]).tensors)
    ),
    "linear: bias must have shape [8]": lambda: bs.linear(X, W, bias=torch.ones(7)),
    "linear: alpha must be a float": lambda: bs.linear(X, W, alpha=torch.ones(2)),
    "linear: out_dtype must be one of": lambda: bs.linear(X, W, out_dtype=torch.int32),
    "linear: out must have shape [2, 8]": lambda: bs.linear(X, W, out=torch.ones(8, 2)),
    "linear: out must be a tensor of float16": lambda: bs.linear(
        X, W, out=torch.ones(2, 8), out_dtype=torch.half
    ),
    "linear: out must have contiguous, evenly spaced rows, got strides [1, 2]": lambda: bs.linear(
        X, W, out=torch.ones(8, 2).T
    ),
    "evenly spaced rows, got strides [24, 8, 1]": lambda: bs.linear(
        X.expand(2, 2, 64), W, out=torch.ones(2, 3, 8)[:, :2]
    ),
    "linear: out must not have overlapping rows": lambda: bs.linear(
        X, W, out=torch.ones(8).expand(2, 8)
    ),
    "linear: out must not overlap w": lambda: bs.linear(X, W, out=W.data.view(torch.float32)[:2]),
    "linear: out must not require a gradient": lambda: bs.linear(
        X, W, out=torch.ones(2, 8, requires_grad=True)
    ),
    "linear: w must have K a multiple of 16, got shape [8, 24]": lambda: bs.linear(
        X[:, :24], unit_fp8(8, 24, device="cpu")
    ),
    "w must hold the contiguous bytes that pack made for its spec, got shape [256]": lambda: (
        bs.linear(X, bs.PackedWeight(bs.pack(TWO[0]).spec, bs.pack(TWO[0, :4]).tensors))
    ),
    "batched_linear: w must have shape [G, N, K], got shape [8, 64]": lambda: bs.batched_linear(
        X, W
    ),
    "batched_linear: x must have shape [T, 2, K], got shape [2, 1, 64]": lambda: bs.batched_linear(
        X[:, None], TWO
    ),
    "batched_linear: out must not have overlapping groups": lambda: bs.batched_linear(
        X[None], TWO, out=torch.ones(8).expand(1, 2, 8)
    ),
    "batched_linear: out must have contiguous rows": lambda: bs.batched_linear(
        X[None], TWO, out=torch.ones(1, 8, 2).mT
    ),
    "batched_linear: out must not overlap w": lambda: bs.batched_linear(
        X[None], TWO, out=TWO.data[1, :2, :32].view(torch.float32)[None]
    ),
    "masked_linear: x must have shape [2, C, K]": lambda: bs.masked_linear(X[None], TWO, PAIR),
    "masked_linear: counts must be a tensor of int32 or int64": lambda: bs.masked_linear(
        X[:, None], TWO, [1, 1]
    ),
    "masked_linear: expected_rows must be an integer": lambda: bs.masked_linear(
        X[:, None], TWO, PAIR, expected_rows=-1
    ),
    "grouped_linear: offsets must have shape [3]": lambda: bs.grouped_linear(X, TWO, PAIR),
    "grouped_linear: x must have shape [M, K]": lambda: bs.grouped_linear(X[None], EXPERTS, PAIR),
    "grouped_linear: out must not overlap offsets": lambda: bs.grouped_linear(
        X, EXPERTS, SHARED[1, :2].view(torch.int32), out=SHARED
    ),
    "indexed_linear: row_experts must have shape [2]": lambda: bs.indexed_linear(X, TWO, PAIR[:1]),
    "indexed_linear: x must have K = 64 like w": lambda: bs.indexed_linear(X[:, :32], TWO, PAIR),
    "pack: w must be fp8 or mxfp4 for input_format 'fp8'": lambda: bs.pack(W, input_format="fp8"),
    "pack: w must have K a multiple of 16": lambda: bs.pack(unit_fp8(8, 24, device="cpu")),
    "PackedWeight: tensors must be a dict with the keys": lambda: bs.PackedWeight(
        bs.pack(TWO).spec, bs.pack(W).tensors
    ),
    "quantize_mxfp4: x must have K a multiple of 32": lambda: bs.quantize_mxfp4(X[:, :48]),
    "quantize_mxfp4: scale_rounding must be one of": lambda: bs.quantize_mxfp4(
        X, scale_rounding="up"
    ),
    "quantize_nvfp4: x must be a tensor": lambda: bs.quantize_nvfp4([1.0] * 16),
    "quantize_nvfp4: global_scale must be one of": lambda: bs.quantize_nvfp4(
        X, global_scale="block"
    ),
    "quantize_nvfp4: global_scale must be positive": lambda: bs.quantize_nvfp4(X, global_scale=0.0),
    "quantize_nvfp4: global_scale must have a prefix of [2]": lambda: bs.quantize_nvfp4(
        X, global_scale=X[0]
    ),
    "quantize_nvfp4: divisor must be positive": lambda: bs.quantize_nvfp4(X, divisor=NAN),
    "quantize_fp8: fp8 block must be one of": lambda: bs.quantize_fp8(X, block=(1, 64)),
    "quantize_fp8: x must have shape [..., R, K]": lambda: bs.quantize_fp8(X[0], block=(32, 32)),
    "quantize_fp8: amax_floor must be finite": lambda: bs.quantize_fp8(X, amax_floor=-1.0),
    "quantize_fp8: pow2_scales must be one of": lambda: bs.quantize_fp8(X, pow2_scales="yes"),
    "rmsnorm_quantize_nvfp4: x must have K a multiple of 16": lambda: bs.rmsnorm_quantize_nvfp4(
        X[:, :8], None
    ),
    "rmsnorm_quantize_nvfp4: weight must have shape [64]": lambda: bs.rmsnorm_quantize_nvfp4(X, X),
    "rmsnorm_quantize_fp8: eps must be finite": lambda: bs.rmsnorm_quantize_fp8(X, None, NAN),
    "rmsnorm_quantize_fp8: residual must have shape [2, 64]": lambda: bs.rmsnorm_quantize_fp8(
        X, None, residual=X[0]
    ),
    "residual must have contiguous, evenly spaced rows": lambda: bs.rmsnorm_quantize_fp8(
        X, None, residual=X.T.contiguous().T
    ),
    "residual must be x itself, or not overlap it": lambda: bs.rmsnorm_quantize_fp8(
        X[:, :32], None, residual=X[:, 16:48]
    ),
    "residual must not overlap weight": lambda: bs.rmsnorm_quantize_fp8(
        X.clone(), X[0], residual=X
    ),
    "dequantize: dtype must be one of": lambda: W.dequantize(torch.int32),
    "swizzle_scales: scales must be a tensor of uint8": lambda: bs.swizzle_scales(X),
    "swizzle_scales: scales must have shape [..., R, C]": lambda: bs.swizzle_scales(W.scales[0]),
    "swizzle_scales: offsets must be a tensor of int32": lambda: bs.swizzle_scales(
        W.scales, torch.arange(2)
    ),
    "swizzle_scales: offsets must have shape [E + 1]": lambda: bs.swizzle_scales(
        W.scales, torch.arange(0).int()
    ),
    "scales must have shape [R, C] if there are offsets": lambda: bs.swizzle_scales(
        EXPERTS.scales, torch.arange(2).int()
    ),
    "unswizzle_scales: swizzled must have shape [..., 128, 4]": lambda: bs.unswizzle_scales(
        W.scales, 8, 4
    ),
    "unswizzle_scales: rows must be an integer": lambda: bs.unswizzle_scales(W.scales, -1, 4),
    "QTensor: format must be one of": lambda: bs.QTensor("int4", W.data, W.scales),
    "QTensor: nvfp4 data must be a tensor of uint8": lambda: bs.QTensor("nvfp4", X, W.scales),
    "QTensor: mxfp4 scales must be a tensor of": lambda: bs.QTensor("mxfp4", W.data, W.scales),
    "QTensor: scales must have shape [8, 4]": lambda: bs.QTensor("nvfp4", W.data, W.scales.T),
    "QTensor: nvfp4 must have K a multiple of 16": lambda: bs.QTensor(
        "nvfp4", W.data[:, :30], W.scales
    ),
    "QTensor: nvfp4 block must be one of": lambda: bs.QTensor(
        "nvfp4", W.data, W.scales, block=(1, 32)
    ),
    "QTensor: global_scale must have a prefix of [8]": lambda: bs.QTensor(
        "nvfp4", W.data, W.scales, X
    ),
    "QTensor: global_scale must be a finite float32": lambda: bs.QTensor(
        "nvfp4", W.data, W.scales, 1e300
    ),
    "PackedWeight.to: device must be a device": lambda: bs.pack(W).to(torch.float16),
    "QTensor: only the dimensions before K": lambda: W[:, :32],
    "QTensor.to: device must be a device": lambda: W.to(torch.float16),
    "QTensor.cat: parts must differ only in their rows": lambda: bs.QTensor.cat([W, EXPERTS]),
    "pack: w must be a QTensor": lambda: bs.pack(X),
    "pack: w must have shape [N, K]": lambda: bs.pack(W[0]),
    "pack: input_format must be one of": lambda: bs.pack(W, input_format="int8"),
    "pack: a gate_up weight must have an even N": lambda: bs.pack(W[:7], gate_up="halves"),
    "pack: out must have shape [8, 64]": lambda: bs.pack(W, out=bs.pack(W[:4])),
    "Linear: w must have shape [N, K]": lambda: bs.Linear(EXPERTS),
    "Linear: bias must have shape [8]": lambda: bs.Linear(W, X),
}


@pytest.mark.parametrize("message", CASES)
def test_it_is_named_and_the_next_call_works(message):
    with pytest.raises(ValueError, match=re.escape(message)):
        CASES[message]()
    assert (bs.linear(X, W) == 64).all()


@pytest.mark.filterwarnings("ignore:.*(beta state|prototype stage)")
@pytest.mark.parametrize("w", [W, TWO[0]], ids=["fp4", "fp8"])
def test_a_packed_weight_is_guarded_like_a_plain_one(w):
    ones = torch.ones(8)
    bad_inputs = [X[:, :48].contiguous(), X.int(), X[0, 0], X.to("meta"), X.to_sparse_csr(), [1.0]]
    bad_biases = [ones[:7], ones[None], ones.int(), ones.to("meta"), ones.to_sparse(), 1.0]
    calls = [
        *((x, w, None) for x in [*bad_inputs, torch.nested.nested_tensor([X])]),
        *((X, w, bias) for bias in bad_biases),
        (X, w.to("meta"), None),
    ]
    for x, plain, bias in calls:
        with pytest.raises(ValueError, match=r"^linear: ") as expected:
            bs.linear(x, plain, bias=bias)
        with pytest.raises(ValueError, match=re.escape(str(expected.value))):
            bs.linear(x, bs.pack(plain), bias=bias)
