"""The attention's cache: its bytes, and what comes back out of it."""

import pytest
import torch

import blockscale as bs
from support.append import check_cache
from support.common import FLOAT_TYPES, INF, NAN, assert_equal, capture, randn

new_cache, write_cache = bs.attention.new_cache, bs.attention.write_cache
gather_cache, reference = bs.attention.gather_cache, bs.reference.attention


@pytest.mark.parametrize(("page_size", "stride"), [(2, 1728), (64, 37440), (256, 149760)])
def test_a_new_cache_has_the_engines_pages(auto_device, page_size, stride):
    for make in (new_cache, reference.new_cache):
        cache = make(3, page_size, device=auto_device)
        assert (cache.shape, cache.dtype) == ((3, page_size, 1, 584), torch.uint8)
        assert (cache.stride(0), cache.device.type) == (stride, auto_device)
        assert not cache.any()


def test_an_entry_lies_where_the_engines_put_it(device):
    cache = new_cache(2, 4, device=device).fill_(9)
    entry = torch.cat([(448 * 2.0 ** torch.arange(7)).repeat_interleave(64), torch.full((64,), -2)])
    write_cache(cache, entry[None].to(device), torch.tensor([6], device=device))
    expected = torch.full((2, 4 * 584), 9, dtype=torch.uint8)
    expected[1, 2 * 576 : 3 * 576] = torch.tensor([0x7E] * 448 + [0x00, 0xC0] * 64)
    expected[1, 4 * 576 + 16 : 4 * 576 + 24] = torch.tensor([*range(127, 134), 0])
    assert_equal(cache.flatten(1).cpu(), expected)
    assert_equal(gather_cache(cache, torch.tensor(6, device=device)).cpu(), entry.bfloat16())


@pytest.mark.parametrize("page_size", [2, 4, 8, 16, 32, 64, 128, 256])
def test_every_page_size_matches_the_reference(device, page_size):
    check_cache(device, page_size, offset=page_size % 7)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_extreme_blocks_match_the_reference(device, dtype):
    kind = torch.finfo(dtype)
    firsts = [0, -0.0, 2**-123, 1e-4, 448, 450, kind.max, kind.tiny, INF, NAN]
    entries = torch.zeros(len(firsts), 512)
    entries[:, 64], entries[:, 128:] = torch.tensor(firsts), 3
    entries, slots = entries.to(dtype), torch.arange(len(firsts))
    cache, expected = new_cache(1, device=device), new_cache(1)
    write_cache(cache, entries.to(device), slots.to(device))
    reference.write_cache(expected, entries, slots)
    assert_equal(cache.cpu(), expected)
    got = gather_cache(cache, slots.to(device)).cpu()
    assert_equal(got, reference.gather_cache(expected, slots))
    assert got[-2:, 64:128].isnan().all()
    assert (got[:, :64] == 0).all()
    assert (got[:, 128:] == 3).all()


def test_any_bytes_are_gathered_as_the_reference_does(device):
    cache = torch.randint(256, (4, 64, 584), dtype=torch.uint8)
    slots = torch.arange(256, dtype=torch.int32).view(2, 8, 16)
    got = gather_cache(cache.to(device), slots.to(device))
    assert_equal(got.cpu(), reference.gather_cache(cache, slots))


def test_slots_outside_the_cache_are_skipped_and_gather_zeros(device):
    cache = new_cache(2, 2, device=device).fill_(0xFF)
    slots = torch.tensor([-1, 4, 2**32, 2**32 + 1, -(2**63)], device=device)
    write_cache(cache, randn(5, 512, device=device), slots)
    assert (cache == 0xFF).all()
    assert (gather_cache(cache, slots) == 0).all()


def test_there_may_be_no_entries_or_no_pages(device):
    none, one = (torch.zeros(count, dtype=torch.int32, device=device) for count in (0, 1))
    for pages, slots in ((1, none), (0, one)):
        cache = new_cache(pages, device=device)
        write_cache(cache, randn(len(slots), 512, device=device), slots)
        assert_equal(gather_cache(cache, slots).cpu(), torch.zeros(len(slots), 512).bfloat16())


def test_a_page_may_lie_beyond_4_gib(auto_device):
    stride = (1 << 31) + 64
    memory = torch.empty(2 * stride + 2 * 584, dtype=torch.uint8, device=auto_device)
    cache = memory.as_strided((3, 2, 584), (stride, 584, 1)).zero_()
    entries = torch.arange(1, 7, device=auto_device).bfloat16()[:, None].expand(6, 512)
    slots = torch.arange(6, device=auto_device)
    write_cache(cache, entries, slots)
    assert_equal(gather_cache(cache, slots), entries)
    assert_equal(gather_cache(cache.contiguous(), slots), entries)


def round_trip(cache, entries, slots):
    write_cache(cache, entries, slots)
    return gather_cache(cache, slots.flip(0))


def test_both_calls_compile(auto_device):
    torch.compiler.reset()
    compiled = torch.compile(round_trip, fullgraph=True, backend="aot_eager")
    caches = [new_cache(2, 4, device=auto_device) for _ in range(2)]
    arguments = randn(3, 512, device=auto_device), torch.tensor([5, -1, 2], device=auto_device)
    assert_equal(compiled(caches[0], *arguments), round_trip(caches[1], *arguments))
    assert_equal(*caches)


def test_a_graph_replays_on_new_data(gpu):
    cache, entries = new_cache(2, device=gpu), randn(3, 512, device=gpu)
    slots = torch.tensor([5, -1, 2], device=gpu)
    graph, result = capture(lambda: round_trip(cache, entries, slots))
    entries.normal_()
    slots += 70
    graph.replay()
    assert_equal(result, round_trip(new_cache(2, device=gpu), entries, slots))


ENTRIES, SLOTS = torch.zeros(2, 512), torch.arange(2)
ERRORS = {
    "page_size must be one of 2, 4": lambda: new_cache(1, 48),
    "page_size must be an integer": lambda: new_cache(1, 64.0),
    "pages must be an integer from 0": lambda: new_cache(-1),
    "cache must be a tensor of uint8": lambda: gather_cache(new_cache(1).float(), SLOTS),
    r"cache must have shape \[pages": lambda: gather_cache(bs.indexer.new_cache(1), SLOTS),
    "a power of two from 2 to 256": lambda: gather_cache(new_cache(1)[:, :3], SLOTS),
    "cache must have contiguous pages": lambda: gather_cache(new_cache(1)[:, ::2], SLOTS),
    "page stride of at least 37376": lambda: gather_cache(
        new_cache(1).expand(2, -1, -1, -1), SLOTS
    ),
    "slots must be a tensor of int32 or int64": lambda: gather_cache(new_cache(1), SLOTS.float()),
    r"entries must have shape \[2, 512\]": lambda: write_cache(
        new_cache(1), ENTRIES[:, :64], SLOTS
    ),
    r"slots must have shape \[2\]": lambda: write_cache(new_cache(1), ENTRIES, SLOTS[:1]),
    "slots must be on cpu": lambda: write_cache(new_cache(1), ENTRIES, SLOTS.to("meta")),
    "cache must not overlap entries": lambda: write_cache(
        ENTRIES.view(torch.uint8)[0, : 2 * 584].view(1, 2, 584), ENTRIES, SLOTS
    ),
}


@pytest.mark.parametrize("message", ERRORS)
def test_an_error_names_its_cause(message):
    with pytest.raises(ValueError, match=rf"attention\.\w+_cache: .*{message}"):
        ERRORS[message]()
