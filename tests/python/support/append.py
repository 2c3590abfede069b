"""A layer's caches as an engine keeps them, and checks of what is appended to them."""

import math
import random

import torch

import blockscale as bs
from blockscale.reference.attention._cache import page_parts, places
from support.common import assert_equal, randn

PARTS = {0: ("window",), 4: ("window", "compressor", "indexer"), 128: ("window", "compressor")}
WIDTHS = {"window": 512, "compressor": 512, "indexer": 128}
# It belongs to no request, and so holds NaN. Unused table entries and stale slots point to it.
DECOY = 0


def random_rope(positions):
    angles = torch.rand(positions, 32) * 2 * math.pi
    return torch.cat([angles.cos(), angles.sin()], 1)


def decode(cache, slots):
    if cache.shape[-1] == 584:
        return bs.reference.attention.gather_cache(cache, slots).double()
    return bs.reference.dequantize(bs.reference.indexer.gather_cache(cache, slots))


def assert_entries(got, expected):
    """Float32 may put a value on the other side of a rounding, but seldom, and no further."""
    assert_equal(got.isnan(), expected.isnan())
    got, expected = got.nan_to_num(), expected.nan_to_num()
    allowed = expected.abs() / 7 + expected.abs().amax(1, keepdim=True) * 2**-15
    pairs = torch.unflatten(expected[:, -64:], 1, (32, 2)).norm(dim=2).repeat_interleave(2, 1)
    allowed[:, -64:] = pairs / 40 + (allowed[:, -64:] if expected.shape[1] == 128 else 0)
    wrong = (got - expected).abs() > allowed
    assert not wrong.any(), f"at {wrong.nonzero()[:4].tolist()}: {got[wrong]}, {expected[wrong]}"
    assert (got != expected).sum() <= 16 + got.numel() / 500


class Layer:
    """Requests of those lengths, whose caches overlay one allocation that is otherwise 0xFF.

    Its tensors are on the CPU. A `memory`, on any device, is one life of the caches.
    """

    def __init__(
        self, ratio, lengths, parts=None, *, page_sizes=None, skew=0, dtype=torch.bfloat16
    ):
        self.ratio, self.parts, self._skew = ratio, parts or PARTS[ratio], skew
        self.rope = random_rope(max(lengths) + 1)
        self.weights = {
            part: 1 + randn(WIDTHS[part], device="cpu", dtype=dtype) / 4 for part in self.parts
        }
        self.inputs, self.apes = {}, {}
        sizes = {"window": 64, "compressor": 64 if ratio == 4 else 2, "state": min(ratio, 8)}
        sizes |= page_sizes or {}
        # By name: the type, the rows of a page, their columns, and the tokens of a row.
        self._kinds = {}
        for part in self.parts:
            if part == "window":
                self._kinds[part] = torch.uint8, sizes[part], 584, 1
                self.inputs[part] = randn(sum(lengths), 512, device="cpu", dtype=dtype) * 3
                continue
            columns = WIDTHS[part] * (4 if ratio == 4 else 2)
            rows, entry_bytes = (64, 132) if part == "indexer" else (sizes[part], 584)
            self._kinds[part] = torch.uint8, rows, entry_bytes, ratio
            self._kinds[f"{part} state"] = torch.float32, sizes["state"], columns, 1
            self.inputs[part] = torch.randn(sum(lengths), columns) * 2
            self.apes[part] = torch.randn(ratio, columns // 2)
        self.starts = [sum(lengths[:request]) for request in range(len(lengths))]
        self._allot(lengths)

    def _allot(self, lengths):
        needs = {
            name: [-(-length // (rows * step)) for length in lengths]
            for name, (_, rows, _, step) in self._kinds.items()
        }
        self._pages = 1 + sum(map(sum, needs.values()))
        largest = max(t.itemsize * rows * columns for t, rows, columns, _ in self._kinds.values())
        self._stride = largest + -largest % 64 + 64
        free = (torch.randperm(self._pages - 1) + 1).tolist()
        self.tables = {
            name: torch.tensor(
                [[free.pop() for _ in range(n)] + [DECOY] * (max(each) + 1 - n) for n in each],
                dtype=torch.int32,
            )
            for name, each in needs.items()
        }

    def new_memory(self, device):
        return torch.full(
            (128 + self._pages * self._stride,), 0xFF, dtype=torch.uint8, device=device
        )

    def view(self, memory, name):
        dtype, rows, columns, _ = self._kinds[name]
        offset = 64 + self._skew * (columns == 584)
        strides = self._stride // dtype.itemsize, columns, 1
        shape = self._pages, rows, columns
        return memory.view(dtype).as_strided(shape, strides, offset // dtype.itemsize)

    def slots(self, name, requests, positions):
        _, rows, _, step = self._kinds[name]
        index = positions // step
        slots = self.tables[name][requests.long(), index // rows].long() * rows + index % rows
        return slots.where((positions + 1) % step == 0, -1)

    def entries(self, memory, part, request, count):
        """The values of a request's first entries."""
        step = self._kinds[part][3]
        positions = torch.arange(1, count + 1) * step - 1
        slots = self.slots(part, torch.full_like(positions, request), positions)
        return decode(self.view(memory.cpu(), part), slots)

    def batch(self, chunks):
        """A chunk is a request, a first position and an end. A fourth item makes it padding."""
        tokens = [(each[0], p, len(each) > 3) for each in chunks for p in range(*each[1:3])]
        requests, positions, is_padding = torch.tensor(tokens, dtype=torch.int64).view(-1, 3).T
        is_padding = is_padding.bool()
        rows = torch.tensor(self.starts)[requests] + positions
        batch = {"positions": positions.clone(), "rope": self.rope, "requests": requests.int()}
        window_slots = torch.zeros_like(positions)
        for part in self.parts:
            values = self.inputs[part][rows].masked_fill(is_padding[:, None], math.nan)
            slots = self.slots(part, requests, positions)
            batch[f"{part} norm_weight"] = self.weights[part]
            if part == "window":
                batch["window kv"], window_slots = values, slots
                continue
            state = f"{part} state"
            batch |= {
                f"{part} product": values,
                f"{part} ape": self.apes[part],
                f"{part} state_table": self.tables[state].clone(),
                f"{part} state_slots": self.slots(state, requests, positions),
                f"{part} slots": slots.masked_fill(is_padding, DECOY),
            }
        return batch | {"window_slots": window_slots.masked_fill(is_padding, -1)}

    def arguments(self, memory, batch, place=None):
        """`place` may give each input another layout."""
        given = {name: each.to(memory.device) for name, each in batch.items()}
        if place is not None:
            given = {name: place(each) for name, each in given.items()}
        arguments = {name: each for name, each in given.items() if " " not in name}
        for part in self.parts:
            fields = {n.split()[1]: each for n, each in given.items() if n.startswith(f"{part} ")}
            fields["cache"] = self.view(memory, part)
            if part == "window":
                arguments[part] = bs.attention.Window(**fields)
            else:
                state = self.view(memory, f"{part} state")
                arguments[part] = bs.attention.Compressor(**fields, state=state)
        return arguments

    def run(self, device, steps):
        """The memory after those batches of chunks."""
        memory = self.new_memory(device)
        for chunks in steps:
            bs.attention.append(**self.arguments(memory, self.batch(chunks)))
        return memory

    def check(self, memory, batch, place=None, **options):
        """Appends. Entries are close to the reference's, and every other byte is the same."""
        expected = memory.cpu().clone()
        bs.reference.attention.append(**self.arguments(expected, batch), **options)
        bs.attention.append(**self.arguments(memory, batch, place), **options)
        got = memory.cpu().clone()
        for part in self.parts:
            caches = [self.view(each, part) for each in (got, expected)]
            slots = batch["window_slots" if part == "window" else f"{part} slots"]
            exists, place_of = places(caches[0], slots)
            assert_entries(*(decode(cache, slots[exists]) for cache in caches))
            ours, right = (page_parts(c, 128 if part == "indexer" else 576) for c in caches)
            ours[0][place_of] = right[0][place_of]
            scales = slice(4 if part == "indexer" else 7)
            ours[1][..., scales][place_of] = right[1][..., scales][place_of]
        assert torch.equal(got, expected), (
            f"bytes {(got != expected).nonzero()[:4].tolist()} differ"
        )


def random_steps(lengths, sizes, rng=random):
    """Cuts the requests into chunks of those sizes, and mixes them in batches."""
    done, steps = [0] * len(lengths), []
    while done != list(lengths):
        chunks = []
        for request in rng.sample(range(len(lengths)), rng.randint(1, len(lengths))):
            end = min(done[request] + rng.choice(sizes), lengths[request])
            chunks.append((request, done[request], end))
            done[request] = end
        steps.append(chunks)
    return steps


def check_append(device, ratio, length, parts=None):
    """A prompt, and then a batch that continues it beside a new one and padding."""
    layer = Layer(ratio, [length + 9, 7], parts)
    memory = layer.new_memory(device)
    layer.check(memory, layer.batch([(0, 0, length)]))
    layer.check(memory, layer.batch([(1, 0, 7), (0, length, length + 9), (0, 2, 4, "padding")]))


def check_cache(device, page_size, offset):
    size = page_size * 584
    memory = torch.full((offset + 3 * size,), 0xFF, dtype=torch.uint8)
    memories = memory.to(device, copy=True), memory
    got, expected = (each[offset:].view(3, page_size, 584) for each in memories)
    slots = torch.randperm(3 * page_size + 2) - 1
    entries = randn(len(slots), 512, device="cpu")
    bs.attention.write_cache(got, entries.to(device), slots.to(device))
    bs.reference.attention.write_cache(expected, entries, slots)
    assert_equal(memories[0].cpu(), memory)
    gathered = bs.attention.gather_cache(got, slots.to(device))
    assert_equal(gathered.cpu(), bs.reference.attention.gather_cache(expected, slots))


def add_append_calls(add):
    """For kernel_calls.py."""
    add("entries", check_cache, 8, 0)
    add("entries-unaligned", check_cache, 2, 3)
    add("append-window", check_append, 0, 5)
    add("append-4", check_append, 4, 14)
    add("append-4-keys", check_append, 4, 6, ["indexer"])
    add("append-4-prompt", check_append, 4, 514)
    add("append-128", check_append, 128, 250)
