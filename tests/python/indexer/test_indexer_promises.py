"""The indexer's promises: graphs, compilation, repeatable bits and errors."""

import pytest
import torch

import blockscale as bs
from blockscale import indexer
from support.common import FP8, assert_equal, capture, randn
from support.indexer import FORMATS, random_keys, random_paged


def every_call(fresh, q, cache, weights, lengths, table, max_len):
    """Writes a key for each sequence, and returns plain tensors."""
    indexer.write_cache(cache, fresh, table[:, 0] * 64 + 1)
    logits = indexer.paged_logits(q, cache, weights, lengths, table, max_len)
    slots = lengths.new_empty((lengths.numel(), 8))
    chosen = indexer.paged_select(q, cache, weights, lengths, table, max_len, 8, slots_out=slots)
    keys = indexer.gather_cache(cache, slots.flatten())
    unpaged = q[:, 0], keys, weights[:: q.shape[1]], lengths[:, 0] % 5, lengths[:, 0]
    return [
        logits,
        chosen,
        slots,
        indexer.top_k(logits, lengths, 8),
        indexer.logits(*unpaged, max_len=20, precision="fast"),
        indexer.select(*unpaged, 3),
    ]


def operands(batch, format, device):
    q, cache, *rest, max_len = random_paged(
        torch.randint(2, 300, (4, 2)), 32, device, (format, format)
    )
    weights, lengths, table = rest
    fresh = randn(batch, 128, device=device)
    return fresh, q[:batch], cache, weights[: 2 * batch], lengths[:batch], table[:batch], max_len


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("batch", [0, 4])
def test_a_graph_replays_on_new_data(gpu, format, batch):
    arguments = operands(batch, format, gpu)
    graph, results = capture(lambda: every_call(*arguments))
    arguments[0].normal_()
    arguments[4].floor_divide_(3)
    graph.replay()
    assert_equal(results, every_call(*arguments))


def test_zero_rows_give_empty_results(device):
    assert [len(result) for result in every_call(*operands(0, "fp8", device))] == [0] * 6


def test_no_call_synchronizes(gpu):
    arguments = operands(4, "fp8", gpu)
    expected = every_call(*arguments)
    torch.cuda.synchronize()
    torch.cuda._sleep(1_000_000_000)
    results = every_call(*arguments)
    assert not torch.cuda.current_stream().query()
    assert_equal(results, expected)


@pytest.mark.parametrize(("format", "backend"), [("fp8", "inductor"), ("mxfp4", "aot_eager")])
def test_every_call_compiles_whole(auto_device, format, backend):
    torch.compiler.reset()
    compiled = torch.compile(every_call, fullgraph=True, backend=backend)
    for batch in (3, 4):
        arguments = operands(batch, format, auto_device)
        assert_equal(compiled(*arguments), every_call(*arguments))


def test_each_call_sees_the_last_ones_keys(gpu):
    q, cache, *rest = random_paged([[3000]], 64, gpu)
    slots = rest[2][0, :47].repeat_interleave(64) * 64 + torch.arange(47 * 64, device=gpu) % 64
    sources = [randn(len(slots), 128, device=gpu) for _ in range(2)]

    def step(i):
        indexer.write_cache(cache, sources[i % 2], slots)
        return indexer.paged_select(q, cache, *rest, 64)

    expected = torch.stack([step(0), step(1)])
    graph, results = capture(lambda: [step(i) for i in range(200)])
    graph.replay()
    assert_equal(torch.stack(results), expected.repeat(100, 1, 1))


@pytest.mark.parametrize("heads", [32, 64])
@pytest.mark.parametrize("precision", ["exact", "fast"])
def test_a_rows_bits_depend_on_nothing_else(device, heads, precision):
    q, cache, weights, lengths, table, max_len = random_paged(
        torch.randint(900, (3, 4)), heads, device
    )
    expected = indexer.paged_logits(q, cache, weights, lengths, table, max_len, precision=precision)
    with bs.options(num_sms=3):
        alone = q[1:2, 3:], cache, weights[7:8], lengths[1:2, 3:], table[1:2], max_len
        assert_equal(indexer.paged_logits(*alone, precision=precision), expected[7:8])


NUMBERS = torch.zeros(2, dtype=torch.int32)
CACHE = indexer.new_cache(2)
SCORES = torch.zeros(2, 8)
PAGED = {
    "q": torch.zeros(2, 1, 8, 128).to(FP8),
    "cache": CACHE,
    "weights": SCORES,
    "lengths": NUMBERS,
    "block_table": NUMBERS[:, None],
    "max_len": 8,
}
UNPAGED = {
    "q": PAGED["q"][:, 0],
    "keys": random_keys("fp8", 8, "cpu"),
    "weights": SCORES,
    "starts": NUMBERS,
    "ends": NUMBERS,
}
GOOD = {
    "new_cache": {"pages": 1},
    "write_cache": {"cache": CACHE, "keys": torch.zeros(2, 128), "slots": NUMBERS},
    "gather_cache": {"cache": CACHE, "slots": NUMBERS},
    "paged_logits": PAGED,
    "logits": UNPAGED,
    "top_k": {"logits": SCORES, "ends": NUMBERS, "k": 1},
    "paged_select": {**PAGED, "k": 1},
    "select": {**UNPAGED, "k": 1},
}


@pytest.mark.parametrize(
    ("operation", "changes", "message"),
    [
        ("new_cache", {"format": "nvfp4"}, "format must be one of"),
        ("new_cache", {"pages": -1}, "pages must be an integer"),
        ("write_cache", {"keys": torch.zeros(2, 64)}, r"keys must have shape \[2, 128\]"),
        ("write_cache", {"slots": NUMBERS[:1]}, r"slots must have shape \[2\]"),
        (
            "write_cache",
            {"cache": CACHE[:1].expand(2, -1, -1, -1)},
            "cache must have a page stride",
        ),
        ("gather_cache", {"cache": CACHE[:, :16]}, "cache must have shape"),
        ("gather_cache", {"cache": CACHE[..., :68]}, "cache must have contiguous pages"),
        ("gather_cache", {"slots": SCORES}, "slots must be a tensor of int32"),
        ("paged_logits", {"q": torch.zeros(2, 1, 8, 128)}, "q must be a tensor of float8_e4m3fn"),
        ("paged_logits", {"q": UNPAGED["q"]}, r"q must have shape \[B, next_n, heads, 128\]"),
        (
            "paged_logits",
            {"q": PAGED["q"][:, :, :4], "weights": SCORES[:, :4]},
            "q must have a multiple of 8 heads",
        ),
        ("paged_logits", {"q": PAGED["q"].view(1, 2, 8, 128)}, r"lengths must have shape \[1, 2\]"),
        ("paged_logits", {"weights": SCORES[:1]}, r"weights must have shape \[2, 8\]"),
        ("paged_logits", {"block_table": NUMBERS[None]}, "block_table must have a row for each"),
        ("paged_logits", {"precision": "high"}, "precision must be one of"),
        ("paged_logits", {"max_len": -1}, "max_len must be an integer"),
        ("paged_logits", {"out": SCORES}, "out must not overlap weights"),
        ("logits", {"keys": SCORES}, r"keys must be a QTensor \[N, 128\]"),
        ("logits", {"keys": bs.quantize_nvfp4(torch.ones(8, 128))}, "keys must be FP8 in blocks"),
        (
            "logits",
            {"q": bs.quantize_fp8(torch.ones(2, 8, 128))},
            "q must be float8_e4m3fn, or MXFP4",
        ),
        ("logits", {"out": SCORES.half()}, "out must be a tensor of float32"),
        ("top_k", {"k": 4097}, "k must be an integer from 0 to 4096"),
        ("top_k", {"logits": SCORES.half()}, "logits must be a tensor of float32"),
        ("top_k", {"block_table": NUMBERS[:, None]}, "block_table and slots_out must be given"),
        ("top_k", {"out": NUMBERS[:, None]}, "out must not overlap ends"),
        (
            "top_k",
            {"block_table": torch.zeros(3, 1).int(), "slots_out": torch.zeros(2, 1).int()},
            "block_table must have a row",
        ),
        ("paged_select", {"workspace_bytes": 31}, "workspace_bytes must be at least 32"),
        ("select", {"starts": None}, "starts must be a tensor"),
    ],
)
def test_bad_arguments_are_named(operation, changes, message):
    with pytest.raises(ValueError, match=f"^{operation}: {message}"):
        getattr(indexer, operation)(**{**GOOD[operation], **changes})


def test_tensors_on_two_devices_are_refused(gpu):
    for operation, arguments in GOOD.items():
        names = [name for name, value in arguments.items() if not isinstance(value, int)]
        for name in names:
            with pytest.raises(ValueError, match="must be on"):
                getattr(indexer, operation)(**{**arguments, name: arguments[name].to(gpu)})
