"""The indexer's selection."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from blockscale import indexer
from blockscale.reference import indexer as reference
from support.common import INF, NAN, assert_equal, inside
from support.indexer import FORMATS, random_keys, random_paged, random_queries


def check(scores, k, ends=None, starts=None):
    rows, length = scores.shape
    ends = torch.full((rows,), length, device=scores.device) if ends is None else ends
    got = indexer.top_k(scores, ends, k, starts=starts)
    assert_equal(
        got.cpu(),
        reference.top_k(
            scores.cpu(), ends.cpu(), k, starts=None if starts is None else starts.cpu()
        ),
    )
    return got


def draw_scores(kind, pool, shape):
    if kind == "pool":
        return torch.tensor(pool)[torch.randint(len(pool), shape)]
    if kind == "bits":
        return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32).view(torch.float32)
    if kind == "crowded":
        return (torch.tensor(pool[0]).view(torch.int32) ^ torch.randint(3000, shape).int()).view(
            torch.float32
        )
    return torch.randn(shape).where(torch.rand(shape) < 0.7, pool[0])


@settings(max_examples=60)
@given(
    kind=st.sampled_from(["pool", "bits", "crowded", "normal"]),
    pool=st.lists(
        st.floats(width=32) | st.sampled_from([0.0, -0.0, INF, -INF, NAN]), min_size=1, max_size=4
    ),
    length=st.integers(0, 70) | st.integers(4000, 9000) | st.integers(30_000, 150_000),
    k=st.integers(1, 40) | st.sampled_from([512, 2048, 4096]),
    bounds=st.lists(st.tuples(st.floats(-0.1, 0.5), st.floats(-0.1, 1.2)), max_size=3),
    seed=st.integers(0, 1000),
)
def test_top_k_equals_a_stable_sort(device, kind, pool, length, k, bounds, seed):
    torch.manual_seed(seed)
    starts, ends = (torch.tensor([(0, 1), *bounds]) * length).int().to(device).T
    scores = draw_scores(kind, pool, (len(starts), length)).to(device)
    check(inside(scores, length + 3, 1, INF)[0], k, ends, starts)


def test_the_reference_orders_ties_zeros_and_nan():
    scores = torch.tensor([[NAN, -INF, -0.0, 0.0, INF, -NAN]])
    got = [reference.top_k(scores, torch.tensor([6]), k)[0].tolist() for k in (2, 4, 5, 7)]
    assert got == [[2, 4], [1, 2, 3, 4], [0, 1, 2, 3, 4], [0, 1, 2, 3, 4, 5, -1]]


def test_crowded_scores(device):
    scores = 1 + torch.arange(32768, device=device)[None] * 2.0**-23
    assert check(scores, 2048)[0].tolist() == list(range(30720, 32768))


def test_mass_ties(device):
    scores = torch.zeros(1, 8320, device=device)
    scores[0, 5000:8000:30] = 1
    assert check(scores, 2048)[0].tolist() == [*range(1948), *range(5000, 8000, 30)]


@pytest.mark.parametrize(
    ("rows", "length"), [(1, 1_100_000), (20, 140_000), (40, 70_000), (300, 20_000)]
)
@pytest.mark.parametrize("kind", ["normal", "pool"])
def test_long_and_many_rows(device, rows, length, kind):
    ends = torch.randint(length, (rows,), device=device)
    ends[0] = length
    check(draw_scores(kind, [0.5, -1.0], (rows, length)).to(device), 1024, ends)


@pytest.mark.parametrize("table_rows", [2, 6])
def test_slots_follow_the_block_table(device, table_rows):
    scores = torch.randn(6, 700, device=device)
    ends = torch.tensor([[700, 0, 30], [650, 51, 50]], device=device)
    table = torch.randint(1000, (table_rows, 10), device=device)
    table[:, 2], table[:, 4] = -1, 2**25
    slots, buffer = inside(torch.zeros(6, 50, dtype=torch.int32, device=device), 53, 1, -7)
    got = indexer.top_k(scores, ends, 50, block_table=table, slots_out=slots).long()
    padded = torch.nn.functional.pad(table.repeat_interleave(6 // table_rows, 0), (0, 1), value=-1)
    pages = padded.gather(1, got.where(got >= 0, 699) // 64)
    assert_equal(slots.long(), (pages * 64 + got % 64).where((pages >= 0) & (pages < 2**25), -1))
    assert (buffer == -7).sum() == buffer.numel() - slots.numel()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("workspace_rows", [1, 2, 7, 1000])
def test_paged_select_is_top_k_of_the_logits(device, format, workspace_rows):
    arguments = random_paged(torch.randint(900, (5, 3)), 32, device, (format, format))
    _, cache, _, lengths, table, max_len = arguments
    table[:, 1] = len(cache)
    slots, expected_slots = torch.zeros(2, 15, 600, dtype=torch.int32, device=device)
    logits = indexer.paged_logits(*arguments)
    expected = indexer.top_k(logits, lengths, 600, block_table=table, slots_out=expected_slots)
    size = 4 * max_len * workspace_rows
    assert_equal(
        indexer.paged_select(*arguments, 600, workspace_bytes=size, slots_out=slots), expected
    )
    assert_equal(slots, expected_slots.where(expected_slots < len(cache) * 64, -1))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("precision", ["exact", "fast"])
def test_select_is_top_k_of_the_logits(device, format, precision):
    starts, ends = (
        torch.randint(500, (30,), device=device),
        torch.randint(1000, (30,), device=device),
    )
    q, keys = random_queries(format, 30, 64, device=device), random_keys(format, 1000, device)
    arguments = q, keys, torch.randn(30, 64, device=device), starts, ends
    expected = indexer.top_k(
        indexer.logits(*arguments, precision=precision), ends, 99, starts=starts
    )
    for size in (4000, 45000, 1 << 40):
        assert_equal(
            indexer.select(*arguments, 99, precision=precision, workspace_bytes=size), expected
        )


@pytest.mark.parametrize("auto_device", ["cuda"], indirect=True)
def test_a_long_prefill_stays_inside_the_workspace(auto_device):
    rows, count = 4096, 262144
    ends = torch.arange(count - rows + 1, count + 1, dtype=torch.int32, device=auto_device)
    q, keys = (
        random_queries("fp8", rows, 64, device=auto_device),
        random_keys("fp8", count, auto_device),
    )
    arguments = q, keys, torch.randn(rows, 64, device=auto_device), ends * 0, ends
    out = ends.new_empty((rows, 1024))
    torch.cuda.reset_peak_memory_stats()
    indexer.select(*arguments, 1024, out=out)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= 256 << 20
    assert_equal(out, indexer.top_k(indexer.logits(*arguments, fill=False), ends, 1024))
