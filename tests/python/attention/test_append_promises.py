"""`append` among other code: layouts, engines' batches, graphs, compilation and errors."""

import json

import pytest
import torch

import blockscale as bs
from support import DATA
from support.append import Layer, assert_entries, decode, random_steps
from support.common import FLOAT_TYPES, assert_equal, capture, randn
from support.properties import WILD_INDICES


def test_random_batches(for_each_case):
    for_each_case(check_random_batches)


def check_random_batches(case):
    ratio = case.choice([0, 4, 4, 128])
    parts = [part for part in ("window", "compressor", "indexer") if case.random() < 0.8]
    parts = [part for part in parts if part != "indexer" or ratio == 4] if ratio else ["window"]
    lengths = [case.randint(1, 20) + 120 * (ratio == 128) for _ in range(case.randint(1, 3))]
    layer = Layer(
        ratio,
        lengths,
        parts or ["compressor"],
        page_sizes={name: 2 ** case.randint(1, 4) for name in ("window", "compressor", "state")},
        skew=case.choice([0, 0, 1, 2, 4]),
        dtype=case.choice(FLOAT_TYPES),
    )
    layer.rope = layer.rope[: case.choice([999, 999, 5])]
    memory = layer.new_memory(case.device)

    def place(tensor):
        narrow = tensor.dtype == torch.int64 and case.random() < 0.3
        tensor = tensor.int() if narrow else tensor
        if tensor.dim() == 1 and case.random() < 0.3:
            return case.scatter(tensor[:, None])[:, 0]
        return case.scatter(tensor, case.choice([1, 8]))

    for chunks in random_steps(lengths, [3, 9, 20] if ratio < 128 else [60, 125], case):
        if case.random() < 0.5:
            chunks.insert(case.randint(0, len(chunks)), (0, 0, min(lengths[0], 5), "padding"))
        batch = layer.batch(chunks)
        for name, numbers in batch.items():
            if name.endswith(("slots", "table", "positions")) and case.random() < 0.3:
                # Neither a position that exists nor padding's slot may make a token occur twice.
                wild = WILD_INDICES[:4] if name == "positions" else WILD_INDICES
                numbers[(torch.rand(numbers.shape) < 0.1) & (numbers >= 0)] = case.choice(wild)
        if case.random() < 0.1:
            batch["requests"][batch["requests"] == 0] = case.choice([len(lengths), *WILD_INDICES])
        layer.check(memory, batch, place, norm_eps=case.choice([1e-6, 1e-20, 0.5]))


def test_random_caches(for_each_case):
    def check(case):
        pages, page_size = case.randint(1, 4), 2 ** case.randint(1, 8)
        offset, stride = case.randint(0, 64), page_size * 584 + case.choice([0, 1, 4, 64])
        memories = [torch.full((128 + pages * stride,), 0xFF, dtype=torch.uint8)]
        memories.append(memories[0].to(case.device, copy=True))
        expected, cache = (
            each.as_strided((pages, page_size, 584), (stride, 584, 1), offset) for each in memories
        )
        slots = case.indices(case.size(70), pages * page_size - 1)
        distinct = slots.unique()
        entries = randn(len(distinct), 512, device=case.device, dtype=case.choice(FLOAT_TYPES))
        entries *= 2.0 ** case.randint(-20, 12)
        bs.attention.write_cache(cache, case.scatter(entries), case.scatter(distinct))
        bs.reference.attention.write_cache(expected, entries.cpu(), distinct.cpu())
        assert torch.equal(memories[1].cpu(), memories[0])
        got = bs.attention.gather_cache(cache, slots).cpu()
        assert_equal(got, bs.reference.attention.gather_cache(expected, slots.cpu()))

    for_each_case(check)


def test_inputs_may_be_columns_of_one_product(device):
    layer = Layer(4, [9], dtype=torch.float32)
    memory = layer.new_memory(device)
    arguments = layer.arguments(memory, layer.batch([(0, 0, 9)]))
    joined = torch.cat([arguments[part][0] for part in layer.parts], 1)
    for part, columns in zip(layer.parts, joined.split([512, 2048, 512], 1), strict=True):
        arguments[part] = type(arguments[part])(columns, *arguments[part][1:])
    bs.attention.append(**arguments)
    assert torch.equal(memory, layer.run(device, [[(0, 0, 9)]]))


@pytest.mark.parametrize(("number", "ratio"), [(1, 4), (2, 128)])
def test_a_batch_of_vllm_is_taken_as_it_is(auto_device, number, ratio):
    """Its positions, requests, slots and tables, of which some end before its padding does."""
    record = [*json.loads((DATA / "vllm_v4_batch.json").read_text())["layers"].values()][number]

    def numbers(each):
        return torch.tensor(each["values"], dtype=getattr(torch, each["dtype"]))

    def of(name, field):
        return numbers(record["caches"][name]["metadata"][field])

    layer = Layer(ratio, [279, 135, 160])
    requests = of("attn.swa_cache", "token_to_req_indices")
    batch = layer.batch([(2, 0, 160)]) | {
        "positions": numbers(record["attention"]["positions"])[: len(requests)],
        "requests": requests,
        "window_slots": of("attn.swa_cache", "slot_mapping"),
    }
    names = {
        "compressor": ("attn", "attn.compressor.state_cache"),
        "indexer": ("attn.indexer.k_cache", "attn.indexer.compressor.state_cache"),
    }
    for part in layer.parts[1:]:
        cache, state = names[part]
        batch[f"{part} slots"] = of(cache, "slot_mapping")
        batch[f"{part} state_slots"] = of(state, "slot_mapping")
        batch[f"{part} state_table"] = of(state, "block_table")
    ours, right = (layer.arguments(layer.new_memory(each), batch) for each in (auto_device, "cpu"))
    for part in layer.parts:
        # The record's page numbers go beyond the layer's own.
        fields = {"cache": torch.zeros(551, *right[part].cache.shape[1:], dtype=torch.uint8)}
        if part != "window":
            fields["state"] = torch.randn(551, *right[part].state.shape[1:])
        right[part] = right[part]._replace(**fields)
        ours[part] = ours[part]._replace(
            **{name: each.to(auto_device, copy=True) for name, each in fields.items()}
        )
    bs.attention.append(**ours)
    bs.reference.attention.append(**right)
    for part in layer.parts:
        slots = batch["window_slots" if part == "window" else f"{part} slots"]
        got, expected = (
            decode(each[part].cache.cpu(), slots[slots >= 0]) for each in (ours, right)
        )
        assert expected.any(1).all()
        assert_entries(got, expected)
        assert part == "window" or torch.equal(ours[part].state.cpu(), right[part].state)


@pytest.mark.parametrize("ratio", [4, 128])
def test_pages_may_lie_beyond_4_gib(auto_device, ratio):
    """All caches have three pages, of which only the last is used."""
    layer = Layer(ratio, [ratio], page_sizes={"window": ratio, "state": ratio})
    stride = (1 << 31) + 64
    memory = torch.empty(2 * stride + (1 << 20), dtype=torch.uint8, device=auto_device)
    for table in layer.tables.values():
        table.fill_(2)
    offset, far, near = 0, {}, {}
    for name in layer.tables:
        page = layer.view(layer.new_memory("cpu"), name)[0]
        strides = stride // page.itemsize, *page.stride()
        far[name] = memory.view(page.dtype).as_strided(
            (3, *page.shape), strides, offset // page.itemsize
        )
        near[name] = far[name].zero_().contiguous()
        offset += page.nbytes
    for views in (far, near):
        layer.view = lambda _, name, views=views: views[name]
        for chunk in ((0, 0, 2), (0, 2, ratio)):
            bs.attention.append(**layer.arguments(memory, layer.batch([chunk])))
    for name, expected in near.items():
        assert expected[2].any()
        assert torch.equal(far[name], expected)


@pytest.mark.parametrize("ratio", [0, 4, 128])
def test_there_may_be_no_tokens(device, ratio):
    assert (Layer(ratio, [1]).run(device, [[]]) == 0xFF).all()


def apart(layer, device, chunks):
    """Arguments whose caches are each an allocation of their own, as the library makes them."""
    arguments = layer.arguments(layer.new_memory(device), layer.batch(chunks))
    for part in layer.parts:
        pages, size = arguments[part].cache.shape[:2]
        fields = {"cache": bs.attention.new_cache(pages, size, device=device)}
        if part == "indexer":
            fields["cache"] = bs.indexer.new_cache(pages, device=device)
        if part != "window":
            width = len(layer.weights[part])
            fields["state"] = bs.attention.new_state(pages, layer.ratio, width=width, device=device)
        arguments[part] = arguments[part]._replace(**fields)
    return arguments


def written(arguments):
    parts = [each for each in arguments.values() if isinstance(each, tuple)]
    return [getattr(p, name) for p in parts for name in ("cache", "state") if hasattr(p, name)]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_it_compiles_once_for_any_number_of_tokens(auto_device, backend):
    torch.compiler.reset()
    compiled = torch.compile(bs.attention.append, fullgraph=True, dynamic=True, backend=backend)
    layer = Layer(4, [14])
    for stance, length in (("default", 13), ("fail_on_recompile", 9)):
        got, expected = (apart(layer, auto_device, [(0, 0, length)]) for _ in range(2))
        with torch.compiler.set_stance(stance):
            compiled(**got)
        bs.attention.append(**expected)
        assert_equal(written(got), written(expected))


def test_what_is_written_gets_a_new_version():
    arguments = apart(Layer(4, [4]), "cpu", [(0, 0, 4)])
    before = [each._version for each in written(arguments)]
    bs.attention.append(**arguments)
    assert [each._version - 1 for each in written(arguments)] == before


@pytest.mark.parametrize("ratio", [4, 128])
def test_a_graph_replays_on_other_tokens(gpu, ratio):
    """It is captured on padding. Each launch in it reads the state that the one before it wrote."""
    layer = Layer(ratio, [ratio + 2])
    memory = layer.run(gpu, [[(0, 0, ratio - 4)]])
    batches = [
        {name: each.to(gpu) for name, each in layer.batch([(0, 0, 2, "padding")]).items()}
        for _ in range(3)
    ]
    graph, _ = capture(lambda: [bs.attention.append(**layer.arguments(memory, b)) for b in batches])
    for first, batch in zip(range(ratio - 4, ratio + 2, 2), batches, strict=True):
        for name, each in layer.batch([(0, first, first + 2)]).items():
            batch[name].copy_(each)
    graph.replay()
    assert torch.equal(memory, layer.run(gpu, [[(0, 0, ratio + 2)]]))


def test_the_state_has_the_shapes_of_vllm():
    new_state = bs.attention.new_state
    states = new_state(3, 4), new_state(3, 128), new_state(3, 4, width=128, page_size=16)
    assert [each.shape for each in states] == [(3, 4, 2048), (3, 8, 1024), (3, 16, 512)]
    with pytest.raises(ValueError, match="ratio must be one of 4, got 128"):
        new_state(3, 128, width=128)
    with pytest.raises(ValueError, match="width must be one of 512, 128, got 64"):
        new_state(3, 4, width=64)


def misaligned(tensor):
    return tensor.new_zeros(tensor.numel() + 1)[1:].view(tensor.shape)


def long_compressor(_):
    return apart(Layer(128, [4]), "cpu", [(0, 0, 4)])["compressor"]


ERRORS = [
    ("positions", lambda t: t.float(), "positions must be a tensor of int32 or int64"),
    ("positions", lambda t: t[None], r"positions must have shape \[T\]"),
    ("rope", lambda t: t.bfloat16(), "rope must be a tensor of float32"),
    ("rope", lambda t: t[:0], r"rope must have shape \[positions, 64\]"),
    ("requests", lambda t: t.long(), "requests must be a tensor of int32"),
    ("requests", lambda t: t[:3], r"requests must have shape \[4\], or more rows"),
    ("requests", lambda _: None, "state_table must have a row for each of the 4 tokens"),
    ("window_slots", lambda _: None, "window_slots must be given with a window"),
    ("norm_eps", lambda _: -1.0, "norm_eps must be finite and not negative"),
    ("window", tuple, "window must be a bs.attention.Window"),
    ("window.kv", lambda t: t[:, :64], r"window.kv must have shape \[4, 512\]"),
    ("window.norm_weight", lambda t: t.to("meta"), "window.norm_weight must be on cpu"),
    ("window.cache", lambda t: t[:, :3], "window.cache must have shape"),
    ("compressor", long_compressor, "indexer must not come with a compressor of ratio 128"),
    ("compressor.product", lambda t: t.bfloat16(), "product must be a tensor of float32"),
    ("compressor.ape", lambda t: t[:2], r"ape must have shape \[4, 1024\] or \[128, 512\]"),
    (
        "compressor.state",
        lambda t: t[..., :1024],
        r"state must have shape \[pages, page_size, 2048",
    ),
    ("compressor.state", lambda t: t[:, ::2], "state must have contiguous pages"),
    ("compressor.state", lambda t: t[:1].expand(2, -1, -1), "state must have a page stride"),
    ("compressor.state", misaligned, "compressor.state must be aligned to 16 bytes"),
    ("compressor.state", lambda t: t.requires_grad_(), "state must not require a gradient"),
    ("compressor.state_table", lambda t: t[0], r"state_table must have shape \[requests, pages\]"),
    ("compressor.slots", lambda t: t[:3], r"compressor.slots must have shape \[4\]"),
    ("indexer", list, "indexer must be a bs.attention.Compressor"),
    ("indexer.ape", lambda t: t.repeat(32, 1), r"indexer.ape must have shape \[4, 256\], got"),
    ("indexer.cache", lambda t: t[..., :68], "indexer.cache must be FP8"),
    ("indexer.cache", misaligned, "cache must be aligned to 4 bytes"),
]


@pytest.mark.parametrize(("path", "change", "message"), ERRORS, ids=[each[2] for each in ERRORS])
def test_an_error_names_its_cause_and_nothing_is_written(path, change, message):
    arguments = apart(Layer(4, [4]), "cpu", [(0, 0, 4)])
    caches = written(arguments)
    name, _, field = path.partition(".")
    old = arguments.get(name)
    arguments[name] = old._replace(**{field: change(getattr(old, field))}) if field else change(old)
    with pytest.raises(ValueError, match=rf"attention\.append: .*{message}"):
        bs.attention.append(**arguments)
    assert not any(each.any() for each in caches)


def test_a_call_needs_a_part():
    with pytest.raises(ValueError, match="at least one of window, compressor and indexer"):
        bs.attention.append(torch.arange(2), torch.zeros(2, 64))
