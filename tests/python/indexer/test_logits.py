"""The indexer's logits, and its cache."""

import functools
import itertools

import pytest
import torch

import blockscale as bs
from blockscale import indexer
from blockscale.reference import indexer as reference
from support.common import (
    FLOAT_TYPES,
    FP8,
    INF,
    NAN,
    assert_equal,
    assert_same_bytes,
    inside,
    randn,
)
from support.indexer import (
    FORMATS,
    assert_fills,
    assert_logits,
    poisoned_cache,
    random_keys,
    random_paged,
    random_queries,
    unit_paged,
)

# The formats of the queries and of the keys, and the precision.
kinds = pytest.mark.parametrize(
    ("formats", "precision"),
    [*((pair, "exact") for pair in itertools.product(FORMATS, FORMATS)), (("fp8", "fp8"), "fast")],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)


def check_paged(arguments, precision="exact"):
    function = functools.partial(indexer.paged_logits, *arguments, precision=precision)
    assert_fills(function, reference.paged_logits(*arguments), precision)


@pytest.mark.parametrize("heads", [32, 64])
@pytest.mark.parametrize("context", [128, 1024, 4096, 16384])
def test_the_whole_grid_is_within_the_tolerance_of_float32(gpu, heads, context):
    for batch, next_n in itertools.product([1, 2, 4, 8], range(1, 7)):
        contexts = torch.randint(int(0.7 * context), int(1.3 * context), (batch, 1))
        arguments = random_paged(contexts + torch.arange(1 - next_n, 1), heads, gpu)
        q, cache, weights, lengths, table, max_len = arguments
        positions = torch.arange(max_len, device=gpu)
        keys = reference.gather_cache(cache, table.long()[:, positions // 64] * 64 + positions % 64)
        dots = torch.einsum("bnhd,bpd->bnhp", q.float(), keys.data.float()).relu()
        sums = (dots * weights.view(batch, next_n, heads, 1)).sum(2) * keys.scales.mT
        expected = sums.where(positions < lengths[..., None], -INF).flatten(0, 1)
        torch.testing.assert_close(indexer.paged_logits(*arguments), expected, atol=5e-5, rtol=1e-5)


@kinds
@pytest.mark.parametrize(
    ("heads", "next_n"), [(64, 1), (64, 8), (32, 3), (8, 19), (40, 9), (72, 5)]
)
def test_paged_logits_match_the_reference(device, formats, precision, heads, next_n):
    lengths = torch.randint(700, (5, next_n))
    lengths[1], lengths[3, 0], lengths[4] = 0, -3, 64
    check_paged(random_paged(lengths, heads, device, formats), precision)


@kinds
@pytest.mark.parametrize("heads", [128, 136, 320, 512])
def test_many_heads(device, formats, precision, heads):
    q, cache, weights, *rest = random_paged(torch.randint(300, (2, 5)), heads, device, formats)
    check_paged((q, cache, weights * (64 / heads), *rest), precision)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("stride", "offset"), [(8640, 0), (8452, 0), (8448, 4)])
def test_any_page_stride(device, format, stride, offset):
    check_paged(
        random_paged([[200], [70]], 64, device, (format, format), stride=stride, offset=offset)
    )


@pytest.mark.parametrize("num_sms", [None, 1, 7])
def test_one_long_context_among_short_ones(gpu, num_sms):
    lengths = torch.randint(200, (64, 2))
    lengths[20] = torch.tensor([1_000_001, 999_999])
    with bs.options(num_sms=num_sms):
        check_paged(random_paged(lengths, 32, gpu))


def test_tens_of_thousands_of_rows(auto_device):
    lengths = torch.randint(-40, 150, (101, 1))
    q, cache, weights, lengths, table, max_len = arguments = random_paged(lengths, 32, auto_device)
    copies = 300 if auto_device == "cuda" else 6
    q, weights, lengths, table = (
        torch.cat([t] * copies) for t in (q.float(), weights, lengths, table)
    )
    got = indexer.paged_logits(q.to(FP8), cache, weights, lengths[:, 0], table, max_len)
    assert_logits(got, reference.paged_logits(*arguments).repeat(copies, 1))


def test_a_cache_beyond_4_gib(gpu):
    q, cache, weights, lengths, table, max_len = arguments = random_paged([[300]], 64, gpu)
    first = (1 << 32) // 8448
    large = cache.new_empty((first + len(cache), *cache.shape[1:]))
    large[first:] = cache
    got = indexer.paged_logits(q, large, weights, lengths, table.long() + first, max_len)
    assert_equal(got, indexer.paged_logits(*arguments))
    slots = torch.arange(len(cache) * 64, device=gpu)
    assert_same_bytes(
        indexer.gather_cache(large, slots + first * 64), indexer.gather_cache(cache, slots)
    )


def test_empty_contexts_read_nothing(device):
    assert (indexer.paged_logits(*unit_paged([0] * 32, [[-1]] * 32, device)) == -INF).all()
    arguments = unit_paged([0, 1, 0, 65], [[-1, -1], [0, -1], [9, 9], [2, 1]], device)
    assert (indexer.paged_logits(*arguments) == 8192).sum(1).tolist() == [0, 1, 0, 65]
    chosen = indexer.paged_select(*arguments, 2)
    assert chosen.tolist() == [[-1, -1], [0, -1], [-1, -1], [0, 1]]


@pytest.mark.parametrize("precision", ["exact", "fast"])
def test_unused_pages_change_nothing(device, precision):
    got = indexer.paged_logits(*unit_paged([65], [[2, 1, -1, -1]], device), precision=precision)
    assert got[0].tolist() == [8192] * 65 + [-INF] * 191


def test_bad_lengths_and_pages_are_contained(device):
    q, cache, weights, lengths, table, _ = unit_paged([192], [[0, 1, 2]], device)
    table[0, :2] = torch.tensor([-5, 3])
    lengths[0] = 2**31 - 1
    for max_len in (150, 300):
        out = torch.zeros(1, max_len, device=device)
        indexer.paged_logits(q, cache, weights, lengths, table, max_len, fill=False, out=out)
        assert out[0].tolist() == ([-INF] * 128 + [8192] * 64 + [0] * 108)[:max_len]


@pytest.mark.parametrize("heads", [24, 64, 136])
@pytest.mark.parametrize("num_sms", [1, 2, 7])
def test_pages_that_are_scored_together_keep_their_own_bits_and_gaps(device, heads, num_sms):
    lengths = [[1900, 1901, 1902], [70, 0, 700]]
    q, cache, weights, lengths, table, max_len = random_paged(lengths, heads, device)
    table[0, [0, 4, 8, 11, 20]] = -1
    arguments = q, cache, weights * min(64 / heads, 1), lengths, table, max_len
    expected = indexer.paged_logits(*arguments, precision="fast")
    assert_logits(expected, reference.paged_logits(*arguments), "fast")
    with bs.options(num_sms=num_sms):
        assert_equal(indexer.paged_logits(*arguments, precision="fast"), expected)


@pytest.mark.parametrize("format", FORMATS)
def test_a_bad_key_or_query_spoils_only_its_own_logits(device, format):
    q, cache, weights, *rest = arguments = random_paged([[90, 91, 92]], 32, device, ("fp8", format))
    clean = indexer.paged_logits(*arguments)
    q.view(torch.uint8)[0, 1, 7, 100] = 0x7F
    indexer.write_cache(cache, torch.full((1, 128), INF, device=device), rest[1][:1, 0] * 64 + 9)
    clean[1, :91], clean[:, 9] = NAN, NAN
    assert_equal(indexer.paged_logits(q, cache, weights, *rest), clean)


@kinds
@pytest.mark.parametrize(("heads", "rows"), [(64, 21), (32, 37), (16, 1)])
@pytest.mark.parametrize("max_len", [None, 130])
def test_unpaged_logits_match_the_reference(device, formats, precision, heads, rows, max_len):
    keys = random_keys(formats[1], 777, device)
    starts, ends = (
        torch.randint(-50, 500, (rows,), device=device),
        torch.randint(200, 900, (rows,), device=device),
    )
    q = random_queries(formats[0], rows, heads, device=device)
    arguments = q, keys, torch.randn(rows, heads, device=device), starts, ends.int()
    function = functools.partial(indexer.logits, *arguments, max_len=max_len, precision=precision)
    assert_fills(function, reference.logits(*arguments, max_len=max_len), precision)


@kinds
def test_no_page_is_overwritten_in_a_prefill_that_saturates_the_stores(gpu, formats, precision):
    keys, q = random_keys(formats[1], 16384, gpu), random_queries(formats[0], 8, 64, device=gpu)
    ends = torch.full((4096,), 16384, dtype=torch.int32, device=gpu)
    weights = torch.randn(8, 64, device=gpu)
    expected = indexer.logits(q, keys, weights, ends[:8] * 0, ends[:8], precision=precision)
    error = expected - reference.logits(q, keys, weights, ends[:8] * 0, ends[:8])
    assert (error.abs() / (5 + expected.abs())).max() < (1e-5 if precision == "exact" else 1e-2)
    again = torch.arange(4096, device=gpu) % 8
    for _ in range(5):
        got = indexer.logits(q[again], keys, weights[again], ends * 0, ends, precision=precision)
        assert (got.view(-1, *expected.shape) == expected).all()


def test_mxfp4_scales_from_the_whole_range_are_exact(device):
    q, keys = random_queries("mxfp4", 2, 8, device=device), random_keys("mxfp4", 70, device)
    ends = torch.full((2,), 70, device=device)
    arguments = q, keys, torch.randn(2, 8, device=device), ends * 0, ends
    expected = indexer.logits(*arguments)
    for quantized, shifts in [(keys, [-110, 0, 100, 17]), (q, [110, 0, -100, -17])]:
        scales = quantized.scales.view(torch.uint8)
        scales.copy_(scales + torch.tensor(shifts, device=device))
    assert_equal(indexer.logits(*arguments), expected)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize(("stride", "offset"), [(160, 16), (131, 1)])
def test_views_and_types_change_nothing(device, dtype, stride, offset):
    keys = bs.quantize_fp8(randn(100, 128, device=device))
    q = random_queries("fp8", 64, 5, device=device).transpose(0, 1)
    weights = inside(randn(5, 64, device=device, dtype=dtype), 67, 1)[0]
    codes = inside(keys.data.view(torch.uint8), stride, offset, 0xFF)[0].view(FP8)
    moved = bs.QTensor("fp8", codes, inside(keys.scales * 4, 3, 1)[0], 0.25)
    ranges = torch.tensor([[3, 99]] * 5, dtype=torch.int32, device=device).T
    assert_logits(
        indexer.logits(q, moved, weights, *ranges), reference.logits(q, keys, weights, *ranges)
    )
    for count in (0, 1):
        expected = reference.logits(q, keys[:count], weights, ranges[0] * 0, ranges[1])
        few = bs.QTensor("fp8", codes[:count], inside(keys.scales[:count], 3, 1)[0])
        assert_logits(indexer.logits(q, few, weights, ranges[0] * 0, ranges[1]), expected)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("offset", [0, 4])
def test_the_cache_holds_what_the_quantizers_give(device, format, dtype, offset):
    cache = poisoned_cache(3, format, device, 8640, offset)
    keys = inside(randn(100, 128, device=device, dtype=dtype), 131, 1)[0]
    keys[0], keys[1, 5], keys[2] = 0, NAN, 2.0**-20
    slots = torch.randperm(192, device=device)[:100]
    slots[-3:] = torch.tensor([-1, 192, 2**32])
    indexer.write_cache(cache, keys, slots)
    quantize = functools.partial(bs.quantize_fp8, pow2_scales=True, amax_floor=1e-4)
    expected = quantize(keys) if format == "fp8" else bs.quantize_mxfp4(keys)
    got = indexer.gather_cache(cache, slots.view(4, 25))
    assert_same_bytes(got, reference.gather_cache(cache, slots.view(4, 25)))
    assert_same_bytes(indexer.gather_cache(cache, slots[:-3].int()), expected[:-3])
    assert (got[3, -3:].dequantize() == 0).all()
    every = reference.gather_cache(cache, torch.arange(192, device=device))
    assert (every.data.view(torch.uint8) == 0xFF).all(1).sum() == 192 - 97


def test_the_cache_has_the_engines_layout(device):
    cache = indexer.new_cache(2, device=device)
    slots = torch.tensor([67], device=device)
    indexer.write_cache(
        cache, torch.full((1, 128), 896.0 * 1.5, device=device), slots, pow2_scales=False
    )
    page = cache[1].flatten()
    assert cache.shape == (2, 64, 1, 132)
    assert (page[3 * 128 : 4 * 128] == 0x7E).all()
    assert page[8192:].view(torch.float32).tolist() == [0, 0, 0, 3] + [0] * 60
    assert indexer.new_cache(0, format="mxfp4").shape == (0, 64, 1, 68)
