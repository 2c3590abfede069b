"""Ragged batches for select_slots, and its check."""

import itertools

import torch

import blockscale as bs
from support.common import INF, NAN, assert_equal, randn
from support.indexer import poisoned_cache, slots_of

# Of the largest logit. Keys that are this near the k-th may change places.
TOLERANCES = {"exact": 1e-5, "fast": 3e-3}


def random_rope(positions):
    angles = torch.rand(positions, 32) * 7
    return torch.cat([angles.cos(), angles.sin()], 1)


def random_ragged(
    chunks, k, heads=64, *, ratio=4, page_size=16, key_page_size=64, padding=0, **layout
):
    """The arguments on the CPU, for requests that each have (first position, tokens).

    Pages are shuffled. Unused table entries name page 0, which is NaN like all keys that no token
    sees, and like the queries of the padding, which keeps a stale position and request.
    """
    counts = torch.tensor([(first + size) // ratio for first, size in chunks])
    longest = int(counts.max())

    def table(size):
        is_used = torch.arange(longest // size + 2) * size < counts[:, None]
        pages = torch.randperm(int(is_used.sum())).int() + 1
        return torch.zeros(is_used.shape, dtype=torch.int32).masked_scatter(is_used, pages)

    block_table, keys = table(key_page_size), torch.arange(longest)
    cache = poisoned_cache(
        int(block_table.max()) + 1, "fp8", "cpu", page_size=key_page_size, **layout
    )
    slots = slots_of(block_table, keys, key_page_size)[keys < counts[:, None]]
    bs.indexer.write_cache(cache, randn(len(slots), 128, device="cpu"), slots)

    tokens = [(r, first + i) for r, (first, size) in enumerate(chunks) for i in range(size)]
    real = len(tokens)
    requests, positions = torch.tensor(tokens + [(0, 5 * longest)] * padding).T.contiguous()
    # Heads differ in scale, which their weights undo, so that each one counts.
    scales = 2.0 ** torch.randint(-6, 7, (real + padding, heads))
    q = (torch.randn(*scales.shape, 128) * scales[..., None]).bfloat16()
    weights = (torch.randn(scales.shape) / scales).bfloat16()
    q[real:], weights[real:] = NAN, NAN
    return {
        "q": q,
        "cache": cache,
        "weights": weights,
        "positions": positions,
        "block_table": block_table,
        "max_len": 262144,
        "k": k,
        "rope": random_rope(min(ratio * (longest + 1), 20000)),
        "requests": requests.int(),
        "window_slots": torch.tensor([0] * real + [-1] * padding),
        "ratio": ratio,
        "slot_table": table(page_size),
        "page_size": page_size,
    }


def moved(arguments, device):
    """Keeps strides and offsets."""

    def move(value):
        if not isinstance(value, torch.Tensor):
            return value
        storage = value.new_empty(0).set_(value.untyped_storage()).to(device)
        return storage.as_strided(value.shape, value.stride(), value.storage_offset())

    return {name: move(value) for name, value in arguments.items()}


def of_tokens(arguments, tokens):
    names = "q", "weights", "positions", "requests", "window_slots"
    return arguments | {name: arguments[name][tokens] for name in names}


def assert_selection(got, arguments, precision="exact"):
    """Lists are the reference's, but for keys that nearly tie. `arguments` are on the CPU."""
    slots, lengths = (each.cpu() for each in got)
    expected = bs.reference.indexer.select_slots(**arguments)
    assert_equal(lengths, expected[1])
    assert_equal(slots < 0, expected[0] < 0)
    for token in (slots != expected[0]).any(1).nonzero()[:, 0].tolist():
        _assert_near_tie(slots[token], of_tokens(arguments, [token]), precision)


def _assert_near_tie(slots, one, precision):
    request, size = int(one["requests"]), one["page_size"]
    count = min((int(one["positions"]) + 1) // one["ratio"], one["max_len"])
    q, weights = bs.reference.indexer.prepare_queries(
        *(one[name] for name in ("q", "weights", "positions", "rope"))
    )
    scores = bs.reference.indexer.paged_logits(
        q[None], one["cache"], weights, torch.tensor([count]), one["block_table"][[request]], count
    )[0]
    keys = torch.arange(count)
    all_slots = one["slot_table"][request, keys // size] * size + keys % size
    is_chosen = torch.isin(all_slots, slots)
    assert_equal(slots, all_slots[is_chosen].int())
    allowed = TOLERANCES[precision] * scores[scores.abs() < INF].abs().max()
    assert scores[is_chosen].min() >= scores[~is_chosen].max() - allowed


def check_ragged(device, chunks, k, heads=64, precision="exact", **options):
    arguments = random_ragged(chunks, k, heads, **options)
    got = bs.indexer.select_slots(**moved(arguments, device), precision=precision)
    assert_selection(got, arguments, precision)


def add_ragged_calls(add):
    """For kernel_calls.py. A block's rings hold 9 pages."""
    mixed = [(5000, 1), (2, 1), (1300, 3), (150, 21)]
    for precision, heads in itertools.product(TOLERANCES, (24, 40)):
        arguments = check_ragged, mixed, 40, heads, precision
        add(f"slots-{precision}-{heads}", *arguments, padding=2, under={"num_sms": 2})
    for backend in ("auto", "portable"):
        under = {"backend": backend, "num_sms": 2}
        add(
            f"slots-short-pages-{backend}",
            check_ragged,
            mixed,
            40,
            24,
            key_page_size=32,
            under=under,
        )
    add("slots-cluster", check_ragged, [(33000, 1), (90, 1)], 40, 8, ratio=1)
    add("slots-many-tokens", check_ragged, [(0, 150)], 30, 8)
    add("portable-slots", check_ragged, mixed, 40, 24, padding=2, under={"backend": "portable"})
