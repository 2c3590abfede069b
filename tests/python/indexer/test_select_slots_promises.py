"""select_slots keeps the promises of every call: graphs, compilation, memory and errors."""

import pytest
import torch

from blockscale import indexer
from support.common import assert_equal, capture, randn
from support.ragged_indexer import moved, of_tokens, random_ragged

CHUNKS = [(900, 1), (3, 2), (500, 10)]


def test_a_graph_replays_on_another_batch(gpu):
    arguments = moved(random_ragged(CHUNKS, 16, padding=2), gpu)
    graph, results = capture(lambda: indexer.select_slots(**arguments))
    for name, value in of_tokens(arguments, torch.randperm(15, device=gpu)).items():
        if isinstance(value, torch.Tensor):
            arguments[name].copy_(value)
    arguments["positions"].floor_divide_(2)
    graph.replay()
    assert_equal(results, indexer.select_slots(**arguments))


def test_each_call_sees_the_last_kernels_keys_and_positions(gpu):
    arguments = moved(random_ragged([(6000, 1)], 64), gpu)
    cache = arguments["cache"]
    slots = torch.arange(len(cache) * 64, device=gpu)
    sources = [randn(len(slots), 128, device=gpu) for _ in range(2)]

    def step(i):
        indexer.write_cache(cache, sources[i % 2], slots)
        # A list's length is the next call's position.
        length = indexer.select_slots(**arguments | {"k": 700 + 600 * (i % 2)})[1]
        return indexer.select_slots(**arguments | {"positions": length})[0]

    expected = torch.stack([step(0), step(1)])
    graph, results = capture(lambda: [step(i) for i in range(50)])
    graph.replay()
    assert_equal(torch.stack(results), expected.repeat(25, 1, 1))


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
@pytest.mark.parametrize(("max_len", "launches"), [(16, 1), (262144, 2)])
def test_a_decode_batch_takes_at_most_two_launches(gpu, max_len, launches):
    arguments = random_ragged([(300, 4)] * 128, 16, 8, page_size=64)
    table = arguments["block_table"]
    table = torch.nn.functional.pad(table, (0, 4096 - table.shape[1]))
    wide = {"block_table": table, "slot_table": table, "max_len": max_len}
    arguments = moved(arguments | wide, gpu)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        indexer.select_slots(**arguments)
        torch.cuda.synchronize()
    assert sum(event.device_type.name == "CUDA" for event in profile.events()) == launches


def test_a_prompt_stays_within_the_workspace(gpu):
    arguments = random_ragged([(0, 2048)], 16, 8, page_size=64)
    table = torch.nn.functional.pad(arguments["block_table"], (0, 4096))
    arguments = moved(arguments | {"block_table": table, "slot_table": None}, gpu)
    expected = indexer.select_slots(**arguments | {"max_len": 512})
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    got = indexer.select_slots(**arguments, workspace_bytes=100 << 20)
    assert torch.cuda.max_memory_allocated() - before < 104 << 20
    assert_equal(got, expected)


def test_zero_tokens_give_empty_results(device):
    arguments = moved(of_tokens(random_ragged(CHUNKS, 16), slice(0)), device)
    assert [each.shape for each in indexer.select_slots(**arguments)] == [(0, 16), (0,)]


def test_without_requests_in_the_tables_all_lists_are_empty(device):
    arguments = random_ragged(CHUNKS, 16)
    arguments |= {name: arguments[name][:0] for name in ("block_table", "slot_table")}
    slots, lengths = indexer.select_slots(**moved(arguments, device))
    assert (slots == -1).all()
    assert not lengths.any()


@pytest.mark.parametrize(
    ("auto_device", "backend"),
    [("cpu", "inductor"), ("cuda", "aot_eager")],
    indirect=["auto_device"],
)
def test_it_compiles_whole_and_its_sizes_may_change(auto_device, backend):
    torch.compiler.reset()
    compiled = torch.compile(indexer.select_slots, fullgraph=True, backend=backend)
    whole = moved(random_ragged(CHUNKS, 16, 8), auto_device)
    for n in range(3, 8):
        arguments = of_tokens(whole, torch.arange(n, device=auto_device))
        arguments |= {"max_len": 20 * n, "k": 2 * n, "workspace_bytes": 1000 * n}
        # The second value makes an argument dynamic.
        with torch.compiler.set_stance("default" if n <= 4 else "fail_on_recompile"):
            assert_equal(compiled(**arguments), indexer.select_slots(**arguments))


def test_both_buffers_get_new_versions():
    out, lengths = torch.zeros(13, 16, dtype=torch.int32), torch.zeros(13, dtype=torch.int32)
    indexer.select_slots(**random_ragged(CHUNKS, 16), out=out, lengths_out=lengths)
    assert (out._version, lengths._version) == (1, 1)


GOOD = random_ragged([(40, 2)], 4, 8)
Q, TABLE = GOOD["q"], GOOD["block_table"]
VALUES = torch.zeros(4096, dtype=torch.bfloat16)
LISTS = torch.zeros(2, 4, dtype=torch.int32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": Q.float()}, "q must be a tensor of bfloat16"),
        ({"q": Q[0]}, r"q must have shape \[T, heads, 128\]"),
        ({"q": Q[:, :4], "weights": Q[:, :4, 0]}, "q must have a multiple of 8 heads, up to 128"),
        ({"q": VALUES[1:2049].view(2, 8, 128)}, "q must be aligned to 16 bytes"),
        ({"q": VALUES[:2080].view(2, 8, 130)[..., :128]}, "q must have strides that are multiples"),
        ({"weights": GOOD["weights"][:1]}, r"weights must have shape \[2, 8\]"),
        ({"rope": GOOD["rope"].bfloat16()}, "rope must be a tensor of float32"),
        ({"rope": torch.zeros(8, 128)}, r"rope must have shape \[positions, 64\]"),
        ({"rope": torch.zeros(0, 64)}, "rope must have .* at least one position"),
        ({"rope": torch.zeros(8, 65)[:, :64]}, "rope must have rows aligned to 16 bytes"),
        ({"positions": torch.zeros(2)}, "positions must be a tensor of int32 or int64"),
        ({"requests": LISTS[0]}, r"requests must have shape \[2\]"),
        ({"requests": None}, "block_table must have a row for each of the 2 tokens"),
        ({"window_slots": LISTS}, r"window_slots must have shape \[2\]"),
        ({"cache": indexer.new_cache(2, format="mxfp4")}, "cache must hold FP8 keys"),
        ({"block_table": TABLE[0]}, "block_table must have shape"),
        ({"slot_table": LISTS}, "slot_table must have a row for each of the 1 requests"),
        ({"slot_table": None}, "page_size must be 64 unless slot_table is given"),
        ({"page_size": 48}, "page_size must be a power of two from 2 to 256, got 48"),
        ({"ratio": 0}, "ratio must be an integer from 1"),
        ({"k": 4097}, "k must be an integer from 0 to 4096"),
        ({"max_len": -1}, "max_len must be an integer"),
        ({"precision": "high"}, "precision must be one of"),
        ({"workspace_bytes": 127}, "workspace_bytes must be at least 128"),
        ({"out": LISTS[:, :3]}, r"out must have shape \[2, 4\]"),
        ({"lengths_out": LISTS[:, 0]}, "lengths_out must be contiguous"),
        ({"lengths_out": GOOD["requests"]}, "lengths_out must not overlap requests"),
        ({"out": LISTS, "lengths_out": LISTS[0, :2]}, "lengths_out must not overlap out"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(ValueError, match=f"^select_slots: {message}"):
        indexer.select_slots(**GOOD | changes)


def test_tensors_on_two_devices_are_refused(gpu):
    for name, value in GOOD.items():
        if isinstance(value, torch.Tensor):
            with pytest.raises(ValueError, match="must be on"):
                indexer.select_slots(**GOOD | {name: value.to(gpu)})
