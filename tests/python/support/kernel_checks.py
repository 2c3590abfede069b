"""The operations of kernel_calls.py, each checked against the reference.

Inputs and references stay on the CPU, so that a sanitizer has few of PyTorch's kernels to watch,
and each tensor on the device is an allocation of its own.
"""

import dataclasses

import torch

import blockscale as bs
from blockscale.compat import deep_gemm
from support.common import (
    assert_equal,
    assert_same_bytes,
    assert_sums,
    exact_floats,
    magnitudes,
    randn,
    random_fp4,
    random_fp8,
    small_integers,
)
from support.experts import random_layer, random_routing, reshuffled
from support.hyper import check_post_pre, random_mixer, random_update
from support.indexer import assert_logits, poisoned_cache, random_keys, random_paged, random_queries
from support.products import assert_products, norm_operands, weight_of

CPU = "cpu"


def moved(device, *values):
    return [v.to(device) if isinstance(v, torch.Tensor | bs.QTensor) else v for v in values]


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def sm_count(device):
    """The CPU gets an H100's shapes."""
    return 132 if device == CPU else torch.cuda.get_device_properties(device).multi_processor_count


def random_x(x_type, input_format, *shape):
    if x_type in ("fp8", "fp8-fine"):
        return random_fp8(*shape, device=CPU, block=(1, 128 if x_type == "fp8" else 32))
    if x_type == "nvfp4":
        return random_fp4(x_type, *shape, device=CPU)
    return (exact_floats if input_format == "fp8" else randn)(*shape, device=CPU, dtype=x_type)


def product(device, pairing, x_type, shape, *, name="linear", index=None, packs=True, **options):
    """`shape` is that of the weight's matrices, then the tokens, rows and columns."""
    format, input_format = pairing
    *groups, tokens, rows, columns = shape
    leading = {"batched_linear": (tokens, *groups), "masked_linear": (*groups, tokens)}
    x = random_x(x_type, input_format, *leading.get(name, (tokens,)), columns)
    w = weight_of(format, *groups, rows, columns, device=CPU)
    indices = [] if index is None else [ints(index)]
    bias = {"bias": randn(rows, device=CPU)} if name == "linear" else {}
    weight = (
        bs.pack(w.to(device), input_format=input_format)
        if packs and format != "bf16"
        else w.to(device)
    )
    options |= {key: value.to(device) for key, value in bias.items()}
    got = getattr(bs, name)(x.to(device), weight, *moved(device, *indices), **options).cpu()
    reference = getattr(bs.reference, name)
    expected = reference(x, w, *indices, input_format=input_format, **bias)
    terms = reference(magnitudes(x), magnitudes(w), *indices, input_format=input_format)
    if name == "masked_linear":
        got[torch.arange(tokens) >= indices[0][:, None]] = 0
    elif name == "indexed_linear" and "zeros" not in options:
        got[indices[0] < 0] = 0
    assert_sums(got, expected, terms)


def products(device, tokens, columns, kinds, dtype=torch.bfloat16, **hints):
    x, norm_weight = norm_operands(tokens, columns, CPU, dtype)
    ws = [weight_of(kind, rows, columns, device=CPU) for kind, rows in kinds]
    for weight in (None, norm_weight):
        on_device, gain, *weights = moved(device, x, weight, *ws)
        got = bs.multi_linear(on_device, weights, norm_weight=gain, **hints)
        assert_products(moved(CPU, *got), x, ws, weight)


def hyper(device, tokens, width, **hints):
    update = moved(device, *random_update(tokens, width, CPU))
    *mixer, weight = moved(device, *random_mixer(width, CPU), randn(width, device=CPU))
    check_post_pre(update, mixer, weight, **hints)


def pack(device, pairing, scale_offset=0):
    format, input_format = pairing
    w = random_fp4(format, 70, 160, device=CPU)
    w.scales.view(torch.uint8)[::3] += scale_offset
    packed = bs.pack(w.to(device), input_format=input_format)
    expected = bs.reference.dequantize(w)
    assert_equal(bs.reference.dequantize(packed.unpack().to(CPU)), expected)
    x = exact_floats(5, 160, device=CPU)
    got = bs.linear(x.to(device), packed).cpu()
    assert_sums(got, x.double() @ expected.T, x.double().abs() @ expected.abs().T)


def prenorm(device):
    x, w = randn(37, 1096, device=CPU), torch.randn(24, 1096)
    products, squares = torch.empty(3, 37, 24, device=device), torch.empty(3, 37, device=device)
    deep_gemm.tf32_hc_prenorm_gemm(*moved(device, x, w), products, squares, 3)
    x, w = x.double(), w.double()
    assert_sums(products.cpu().sum(0), x @ w.T, 4 * x.abs() @ w.abs().T)
    torch.testing.assert_close(squares.cpu().sum(0).double(), x.square().sum(1), rtol=2e-5, atol=0)


def quantize(device, name, dtype, shape, **options):
    x = randn(*shape, device=CPU, dtype=dtype)
    got = getattr(bs, name)(x.to(device), **options)
    assert_same_bytes(got.to(CPU), getattr(bs.reference, name)(x, **options))


def search(device, name, shape):
    x, importance = randn(*shape, device=CPU), torch.rand(shape[-1]) ** 4
    got = getattr(bs, name)(x.to(device), importance=importance.to(device))
    assert_same_bytes(got.to(CPU), getattr(bs.reference, name)(x, importance=importance))


def rmsnorm(device, format, dtype, shape, has_residual=False):
    """inv_rms is right to float32's accuracy, and given it, every byte is."""
    x, weight = randn(*shape, device=CPU, dtype=dtype), randn(shape[-1], device=CPU, dtype=dtype)
    residual = randn(*shape, device=CPU, dtype=dtype) if has_residual else None
    values = x.float() + residual.float() if has_residual else x.float()
    x, device_weight, residual = moved(device, x, weight, residual)
    q, inv_rms = getattr(bs, f"rmsnorm_quantize_{format}")(x, device_weight, residual=residual)
    inv_rms = inv_rms.cpu()
    expected = bs.reference.rmsnorm(values, None)[1].float()
    torch.testing.assert_close(inv_rms, expected, rtol=1e-6, atol=0)
    if has_residual:
        assert_equal(residual.cpu(), values.to(dtype))
    plain = getattr(bs.reference, f"quantize_{format}")
    options = {"global_scale": "row"} if format == "nvfp4" else {}
    assert_same_bytes(q.to(CPU), plain(values * inv_rms[:, None] * weight.float(), **options))


def persistent_rmsnorm(device):
    """An SM holds two blocks for rows of this length, and they persist from the third round on."""
    rmsnorm(device, "nvfp4", torch.bfloat16, (4 * sm_count(device) + 1, 9232))


def dequantize(device, format):
    q = weight_of(format, 131, 160, device=CPU)
    assert_equal(q.to(device).dequantize(torch.float64).cpu(), bs.reference.dequantize(q))


def swizzle(device, offsets=None):
    scales = torch.randint(256, (150, 7), dtype=torch.uint8)
    offsets = offsets and ints(offsets)
    got = bs.swizzle_scales(*moved(device, scales, offsets))
    assert_equal(got.cpu(), bs.reference.swizzle_scales(scales, offsets))
    if offsets is None:
        assert_equal(bs.unswizzle_scales(got, 150, 7).cpu(), scales)


def route(device, score, tokens=9, **options):
    logits = torch.rand(tokens, 72).argsort() / 9 - 4
    weights, ids = bs.route(logits.to(device), 6, score, **options)
    expected_weights, expected_ids = bs.reference.route(logits, 6, score, **options)
    assert_equal(ids.cpu(), expected_ids)
    torch.testing.assert_close(weights.cpu().double(), expected_weights, rtol=2e-6, atol=0)


def layers(device, pairing, experts, hidden, biases, **rule):
    """On the CPU, and on the device."""
    layer = random_layer(pairing, experts, hidden, 160, CPU, biases=biases, **rule)
    options = {
        name: bias.to(device) for name, bias in layer.options.items() if "bias" in name
    } | rule
    gate_up, down = moved(device, layer.gate_up, layer.down)
    return layer, dataclasses.replace(layer, gate_up=gate_up, down=down, options=options)


def expert_input(x_type, *shape):
    """Exact sums keep h from rounding another way than the reference's."""
    if x_type == "fp8":
        return random_fp8(*shape, device=CPU)
    return small_integers(*shape, device=CPU).to(x_type)


def moe(device, pairing, x_type, tokens, *, top_k=2, all_experts=4, hidden=288, biases=False):
    """Four of the experts are local."""
    layer, on_device = layers(device, pairing, 4, hidden, biases)
    x = expert_input(x_type, tokens, hidden)
    routing = random_routing(tokens, all_experts, top_k, CPU)

    def call(x):
        got = on_device.moe(*moved(device, x, *routing), out_dtype=torch.float32)
        return got.cpu(), layer.expected(x, *routing)

    layer.assert_rows(map(call, reshuffled(x)))


def masked_moe(device, pairing, x_type, counts, *, biases=False, **rule):
    layer, on_device = layers(device, pairing, len(counts), 288, biases, **rule)
    x, counts = expert_input(x_type, len(counts), max(counts), 288), ints(counts)
    is_used = torch.arange(x.shape[1]) < counts[:, None]

    def call(x):
        got = on_device.masked(*moved(device, x, counts), expected_rows=int(counts.median()))
        return got.cpu()[is_used], layer.expected(x, counts)[is_used]

    layer.assert_rows(map(call, reshuffled(x)))


def key_cache(device, format, page_padding):
    stride = poisoned_cache(1, format, CPU).numel() + page_padding
    cache = poisoned_cache(3, format, device, stride)
    keys, slots = randn(70, 128, device=CPU), torch.arange(191, 51, -2)
    bs.indexer.write_cache(cache, *moved(device, keys, slots))
    options = {"pow2_scales": True, "amax_floor": 1e-4} if format == "fp8" else {}
    expected = getattr(bs.reference, f"quantize_{format}")(keys, **options)
    assert_same_bytes(bs.reference.indexer.gather_cache(cache.cpu(), slots), expected)
    assert_same_bytes(bs.indexer.gather_cache(cache, slots.to(device)).to(CPU), expected)


def paged_logits(device, formats, precision, heads, lengths, page_size=64):
    arguments = random_paged(lengths, heads, CPU, formats, page_size)
    got = bs.indexer.paged_logits(*moved(device, *arguments), precision=precision)
    assert_logits(got.cpu(), bs.reference.indexer.paged_logits(*arguments), precision)


def logits(device, format):
    q, keys = random_queries(format, 5, 40, device=CPU), random_keys(format, 203, CPU)
    arguments = q, keys, torch.randn(5, 40), ints([0, 3, 70, 9, 130]), ints([203, 64, 70, 150, 203])
    got = bs.indexer.logits(*moved(device, *arguments))
    assert_logits(got.cpu(), bs.reference.indexer.logits(*arguments))


def top_k(device, ends, k):
    scores, ends = torch.randn(len(ends), max(ends)), ints(ends)
    got = bs.indexer.top_k(*moved(device, scores, ends), k)
    assert_equal(got.cpu(), bs.reference.indexer.top_k(scores, ends, k))


def top_k_of_many_rows(device):
    """Most are too short to need a selection."""
    top_k(device, [3001, 100] + [9] * sm_count(device), 17)
