"""Pages of 32 keys give what pages of 64 do."""

import itertools

import pytest
import torch

import blockscale as bs
from blockscale import indexer
from blockscale.reference import indexer as reference
from support.common import INF, assert_equal, assert_same_bytes, randn
from support.indexer import FORMATS, assert_logits, poisoned_cache, random_paged, slots_of
from support.ragged_indexer import check_ragged, moved, random_ragged


@pytest.mark.parametrize("format", FORMATS)
def test_a_page_has_32_keys_and_then_their_scales(device, format):
    cache = indexer.new_cache(3, format=format, page_size=32, device=device)
    keys, slots = randn(4, 128, device=device), torch.tensor([37, 95, 96, -1], device=device)
    indexer.write_cache(cache, keys, slots, amax_floor=0)
    q = bs.quantize_fp8(keys, pow2_scales=True) if format == "fp8" else bs.quantize_mxfp4(keys)
    size, expected = q.data.shape[1], torch.zeros_like(cache).flatten(1)
    for row, (page, key) in enumerate([(1, 5), (2, 31)]):
        expected[page, key * size :][:size] = q.data[row].view(torch.uint8)
        expected[page, 32 * size + 4 * key :][:4] = q.scales[row].view(torch.uint8)
    assert_equal(cache.flatten(1), expected)
    assert_same_bytes(indexer.gather_cache(cache, slots[:2]), q[:2])
    assert_same_bytes(indexer.gather_cache(cache, slots), reference.gather_cache(cache, slots))


def in_pages_of_64(cache, table):
    """The same bytes of each sequence, in order."""
    pages = cache.flatten(1)[table.clamp(max=len(cache)) % len(cache)]
    pages = torch.nn.functional.pad(pages, (0, 0, 0, table.shape[1] % 2)).flatten(0, 1)
    parts = [part.reshape(len(pages) // 2, -1) for part in pages.tensor_split([-128], 1)]
    joined = torch.cat(parts, 1).view(-1, 64, *cache.shape[2:])
    return joined, torch.arange(len(joined), device=cache.device).view(len(table), -1)


@pytest.mark.parametrize(
    ("formats", "precision"),
    [*((pair, "exact") for pair in itertools.product(FORMATS, FORMATS)), (("fp8", "fp8"), "fast")],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
@pytest.mark.parametrize(("heads", "next_n"), [(32, 1), (32, 3), (64, 1), (64, 2), (136, 1)])
def test_logits_have_the_bits_of_long_pages(device, formats, precision, heads, next_n):
    """With one SM, a loader looks up several rounds of pages."""
    lengths = torch.tensor([9001, 0, 1, 32, 33, 64, 65, 97])[:, None] - torch.arange(next_n)
    q, cache, weights, lengths, table, max_len = random_paged(lengths, heads, device, formats, 32)
    weights *= min(64 / heads, 1)
    long_cache, long_table = in_pages_of_64(cache, table)
    expected = indexer.paged_logits(
        q, long_cache, weights, lengths, long_table, max_len, precision=precision
    )
    arguments = q, cache, weights, lengths, table, max_len
    assert_logits(indexer.paged_logits(*arguments), reference.paged_logits(*arguments))
    for num_sms in (None, 1):
        with bs.options(num_sms=num_sms):
            assert_equal(indexer.paged_logits(*arguments, precision=precision), expected)


@pytest.mark.parametrize("heads", [32, 64])
def test_either_half_may_be_missing_and_the_table_may_end_in_one(device, heads):
    cache = poisoned_cache(2, "fp8", device, page_size=32)
    indexer.write_cache(
        cache, torch.ones(32, 128, device=device), torch.arange(32, 64, device=device)
    )
    table = torch.tensor([[1, -1, 2, 1, 1]], dtype=torch.int32, device=device)
    q = torch.ones(1, 1, heads, 128, device=device)
    arguments = q.to(torch.float8_e4m3fn), cache, q[0, ..., 0], table[:, 0] + 999, table, 200
    unit = 128 * heads
    got = indexer.paged_logits(*arguments)
    assert got[0].tolist() == [unit] * 32 + [-INF] * 64 + [unit] * 64 + [-INF] * 40


def test_selections_give_their_slots(device):
    arguments = random_paged([[700], [300]], 32, device, page_size=32)
    lengths, table = arguments[3:5]
    slots, others = (table.new_empty(2, 50) for _ in "ab")
    chosen = indexer.paged_select(*arguments, 50, slots_out=slots)
    logits = indexer.paged_logits(*arguments)
    assert_equal(chosen, reference.top_k(logits, lengths, 50))
    every = slots_of(table, torch.arange(700, device=device), 32)
    assert_equal(slots.long(), every.gather(1, chosen.long()))
    indexer.top_k(logits, lengths, 50, block_table=table, page_size=32, slots_out=others)
    assert_equal(others, slots)


@pytest.mark.parametrize("precision", ["exact", "fast"])
@pytest.mark.parametrize("heads", [32, 64])
def test_ragged_tokens(device, heads, precision):
    chunks = [(9000, 1), (2, 1), (161, 1), (1279, 3), (140, 45)]
    check_ragged(device, chunks, 40, heads, precision, key_page_size=32, padding=3)


def test_slots_are_those_of_the_cache_by_default(device):
    arguments = moved(random_ragged([(900, 2)], 40, 8, key_page_size=32), device)
    given = arguments | {"slot_table": arguments["block_table"], "page_size": 32}
    default = arguments | {"slot_table": None, "page_size": None}
    assert_equal(indexer.select_slots(**default), indexer.select_slots(**given))


def test_other_sizes_are_refused():
    with pytest.raises(ValueError, match="page_size must be one of 32, 64, got 16"):
        indexer.new_cache(1, page_size=16)
    with pytest.raises(ValueError, match="page_size must be one of 32, 64, got 128"):
        indexer.top_k(torch.ones(1, 4), torch.tensor([4]), 2, page_size=128)
    with pytest.raises(ValueError, match=r"cache must have shape \[pages, 32 or 64, 1, 132\]"):
        indexer.gather_cache(indexer.new_cache(1)[:, :16], torch.tensor([0]))
