"""The expert layer's promises: graphs, compilation, repeatable bits, scratch memory and errors."""

import pytest
import torch

import blockscale as bs
from support.common import NAN, assert_equal, capture, randn, random_weight
from support.experts import MAIN_PAIRINGS, constant_layer, random_layer, random_routing

main_pairings = pytest.mark.parametrize("pairing", MAIN_PAIRINGS, ids="-".join)
FP8_INPUTS = ("mxfp4", "fp8")


def both_forms(layer, x, logits, counts, **options):
    """The router and both layers, on x [E, C, H]."""
    routing = bs.route(logits, 2, "softmax")
    masked = layer.masked(x, counts, out=torch.zeros_like(x), **options)
    return layer.moe(x, *routing, **options), masked


def inputs(experts, tokens, hidden, device):
    x = randn(experts, tokens, hidden, device=device)
    counts = torch.randint(tokens + 1, (experts,), dtype=torch.int32, device=device)
    return x, randn(experts, tokens, experts, device=device), counts


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@main_pairings
@pytest.mark.parametrize("tokens", [0, 8, 400])
def test_one_graph_serves_any_routing(gpu, pairing, tokens):
    layer = random_layer(pairing, 3, 256, 128, gpu, biases=True)
    x, logits, counts = inputs(3, tokens, 256, gpu)
    graph, results = capture(lambda: both_forms(layer, x, logits, counts))
    both_forms(layer, *inputs(3, 4096, 256, gpu))
    x.normal_()
    logits[..., 0] = -9
    counts.copy_(torch.tensor([0, 0, tokens]))
    graph.replay()
    assert_equal(results, both_forms(layer, x, logits, counts))


@main_pairings
def test_a_chain_of_layers_waits_for_each_link(gpu, pairing):
    """Each call routes on the last one's result, and reuses its buffers."""
    layer = random_layer(pairing, 16, 1024, 256, gpu, activation=bs.SwiGLU(1.0))
    workspace = torch.empty(
        bs.moe_workspace_bytes(*layer.packed, 2400), dtype=torch.uint8, device=gpu
    )

    def chain(x, after_each):
        for _ in range(60):
            layer.moe(x, *bs.route(x[:, :16], 4, "softmax", scale=8.0), out=x, workspace=workspace)
            after_each()
        return x

    for tokens in (1, 20, 600):
        x = randn(tokens, 1024, device=gpu)
        expected = chain(x.clone(), torch.cuda.synchronize)
        graph, _ = capture(lambda x=x: chain(x, lambda: None))
        graph.replay()
        assert expected.abs().mean() > 0.1
        assert_equal(x, expected)


@main_pairings
def test_a_graph_sees_fresh_weights(gpu, pairing):
    layer, *others = (constant_layer(pairing, 32.0, up, gpu) for up in (1.0, 2.0, 4.0))
    ones = torch.ones(1, 128, device=gpu)
    routing = ones[:, :1], ones[:, :1].int() - 1

    def refill_and_run(source):
        for name, tensor in source.packed[0].tensors.items():
            torch.add(tensor, 0, out=layer.packed[0].tensors[name])
        return layer.moe(ones, *routing)

    graph, results = capture(lambda: [refill_and_run(others[i % 2]) for i in range(200)])
    graph.replay()
    assert [torch.stack(results[i::2]).unique().tolist() for i in (0, 1)] == [[64], [128]]
    graph, result = capture(lambda: layer.moe(ones, *routing))
    bs.pack(layer.gate_up, out=layer.packed[0])
    graph.replay()
    assert (result == 32).all()


def test_no_call_synchronizes(gpu):
    layer, arguments = random_layer(FP8_INPUTS, 3, 128, 64, gpu), inputs(3, 5, 128, gpu)
    expected = both_forms(layer, *arguments)
    torch.cuda.synchronize()
    torch.cuda._sleep(1_000_000_000)
    results = both_forms(layer, *arguments)
    assert not torch.cuda.current_stream().query()
    assert_equal(results, expected)


@main_pairings
@pytest.mark.parametrize("tokens", [16, 300])
def test_runs_repeat_while_another_stream_is_busy(device, pairing, tokens):
    hidden, runs = (2048, 100) if device == "cuda" else (128, 3)
    layer = random_layer(pairing, 12, hidden, 256, device)
    x, routing = randn(tokens, hidden, device=device), random_routing(tokens, 12, 8, device)
    expected = layer.moe(x, *routing, out_dtype=torch.float32)
    if device == "cuda":
        with torch.cuda.stream(torch.cuda.Stream()):
            noise = randn(2048, 2048, device=device)
            for _ in range(300):
                noise @ noise
    results = [layer.moe(x, *routing, out_dtype=torch.float32) for _ in range(runs)]
    assert (torch.stack(results) == expected).all()


@main_pairings
@pytest.mark.parametrize("is_x_fp8", [False, True])
def test_batch_invariant_rows_depend_on_nothing_else(device, pairing, is_x_fp8):
    tokens, hidden, width = (1500, 2080, 1056) if device == "cuda" else (70, 288, 96)
    layer = random_layer(pairing, 6, hidden, width, device, biases=True)
    x, (weights, ids) = randn(tokens, hidden, device=device), random_routing(tokens, 6, 3, device)
    x = bs.quantize_fp8(x) if is_x_fp8 else x
    with bs.options(batch_invariant=True):
        expected = layer.moe(x, weights, ids)
        for count, num_sms in [(1, None), (2, 1), (30, 5), (200, None)]:
            part = slice(3, 3 + count)
            with bs.options(num_sms=num_sms):
                assert_equal(layer.moe(x[part], weights[part], ids[part]), expected[part])


def test_both_forms_compile_whole(auto_device):
    torch.compiler.reset()
    layer = random_layer(FP8_INPUTS, 3, 64, 32, auto_device, biases=True, activation=bs.SwiGLU(7.0))
    workspace = torch.empty(1 << 20, dtype=torch.uint8, device=auto_device)
    compiled = torch.compile(both_forms, fullgraph=True)
    for tokens in (5, 9):
        arguments = inputs(3, tokens, 64, auto_device)
        assert_equal(
            compiled(layer, *arguments, workspace=workspace), both_forms(layer, *arguments)
        )


@main_pairings
@pytest.mark.parametrize(("experts", "tokens", "top_k"), [(0, 3, 2), (2, 0, 2), (2, 3, 0)])
def test_nothing_to_do_gives_zeros(device, pairing, experts, tokens, top_k):
    layer = random_layer(pairing, experts, 64, 32, device, biases=True)
    x = randn(tokens, 64, device=device)
    ids = torch.zeros(tokens, top_k, dtype=torch.int32, device=device)
    assert_equal(layer.moe(x, ids + 1.0, ids, out=torch.full_like(x, NAN)), torch.zeros_like(x))
    stack = randn(experts, tokens, 64, device=device)
    assert_equal(layer.masked(stack, ids.new_zeros(experts), out=stack.clone()), stack)


@main_pairings
@pytest.mark.parametrize("tokens", [1, 7, 400])
def test_a_workspace_may_hold_anything_and_is_not_overrun(device, pairing, tokens):
    layer = random_layer(pairing, 3, 160, 96, device)
    arguments = inputs(3, tokens, 160, device)
    size = bs.moe_workspace_bytes(*layer.packed, 3 * tokens * 2)
    buffer = torch.full((size + 4096,), 0xFF, dtype=torch.uint8, device=device)
    got = both_forms(layer, *arguments, workspace=buffer[2049 : 2049 + size])
    assert_equal(got, both_forms(layer, *arguments))
    assert (buffer[:2049] == 0xFF).all()
    assert (buffer[2049 + size :] == 0xFF).all()


def test_the_workspace_grows_with_the_rows_alone_and_is_bounded():
    def size(experts, rows):
        weights = [
            bs.QTensor(
                "mxfp4",
                *(
                    torch.empty(experts, n, k // d, dtype=torch.uint8, device="meta")
                    for d in (2, 32)
                ),
            )
            for n, k in [(6144, 7168), (7168, 3072)]
        ]
        return bs.moe_workspace_bytes(
            bs.pack(weights[0], gate_up="halves"), bs.pack(weights[1]), rows
        )

    assert size(1, 600) == size(48, 600) < 32 << 20
    assert size(1, 600) < size(1, 6000) < 10 * size(1, 600)
    assert size(1, 10**6) == size(1, 10**12) < 2.01 * 2**30


@pytest.mark.parametrize("pairing", [("nvfp4", "bf16"), FP8_INPUTS], ids="-".join)
def test_long_inputs_go_in_chunks(auto_device, pairing):
    """A chunk has at most 2^17 rows."""
    layer = random_layer(pairing, 3, 32, 32, auto_device, biases=True)
    x, (weights, ids) = randn(701, 32, device=auto_device), random_routing(701, 3, 2, auto_device)
    with bs.options(batch_invariant=True):
        expected = layer.moe(x, weights, ids)
        long = x.repeat(100, 1)
        layer.moe(long, weights.repeat(100, 1), ids.long().repeat(100, 1), out=long)
        assert_equal(long, expected.repeat(100, 1))
        each = layer.masked(bs.quantize_fp8(x.expand(3, -1, -1)), ids.new_full((3,), 701))
        for copies in (70, 200):
            counts = torch.tensor([701 * copies, 5, 701 * copies - 9000], device=auto_device)
            stack = x.repeat(3, copies, 1)
            is_used = torch.arange(701 * copies, device=auto_device) < counts[:, None]
            got = layer.masked(bs.quantize_fp8(stack), counts, out=stack.clone())
            assert_equal(got, each.repeat(1, copies, 1).where(is_used[..., None], stack))


def test_experts_beyond_4_gib(gpu):
    layer = random_layer(FP8_INPUTS, 2, 4096, 4096, gpu)
    x, (weights, ids) = randn(3, 4096, device=gpu), random_routing(3, 2, 2, gpu)
    large = []
    for w in layer.packed:
        blob = w.tensors["bytes"].new_empty((250, w.tensors["bytes"].shape[1]))
        blob[248:] = w.tensors["bytes"]
        large.append(bs.PackedWeight(w.spec, {"bytes": blob}))
    assert large[0].nbytes > 1 << 32
    with bs.options(batch_invariant=True):
        assert_equal(bs.moe(x, *large, weights, ids + 248), layer.moe(x, weights, ids))


LAYER = random_layer(("mxfp4", "bf16"), 2, 64, 32, "cpu")
X, BUFFER = torch.ones(3, 64), torch.ones(4, 64)
BAD_CHANGES = [
    ({"gate_up": LAYER.gate_up}, "gate_up must be a PackedWeight"),
    ({"gate_up": bs.pack(LAYER.gate_up)}, "gate_up must be packed with gate_up="),
    ({"down": bs.pack(LAYER.down, gate_up="halves")}, "down must be packed without"),
    ({"down": bs.pack(LAYER.down[:1])}, r"down must have shape \[2, 64, 32\]"),
    (
        {"gate_up": bs.pack(LAYER.gate_up[0], gate_up="halves")},
        r"gate_up must have shape \[E, 2 I, H\]",
    ),
    ({"x": torch.ones(3, 32)}, "x must have H = 64"),
    ({"x": random_weight("mxfp4", 3, 64, device="cpu")}, "x must be a float tensor or an FP8"),
    ({"ids": torch.zeros(3, 2)}, "ids must be a tensor of int32 or int64"),
    ({"ids": torch.zeros(4, 2).int()}, r"ids must have shape \[T, k\]"),
    ({"weights": torch.ones(3, 3)}, r"weights must have shape \[3, 2\]"),
    (
        {"weights": torch.ones(3, 1025), "ids": torch.ones(3, 1025).int()},
        "ids must have at most 1024",
    ),
    ({"activation": "silu"}, "activation must be a SwiGLU"),
    ({"gate_up_bias": torch.ones(64)}, r"gate_up_bias must have shape \[2, 64\]"),
    ({"down_bias": torch.ones(2, 32)}, r"down_bias must have shape \[2, 64\]"),
    ({"first_expert": -1}, "first_expert must be an integer from 0"),
    ({"expert_map": torch.zeros(0).int()}, "expert_map must be a vector"),
    ({"scale": NAN}, "scale must be finite"),
    ({"workspace": torch.empty(25)}, r"workspace must have at least \d+ bytes, got 100"),
    ({"workspace": BUFFER.T}, "workspace must be a contiguous tensor"),
    ({"out": torch.ones(3, 32)}, r"out must have shape \[3, 64\]"),
    ({"x": BUFFER[1:], "out": BUFFER[:3]}, "out must not overlap x"),
    ({"weights": X[:, :2], "out": X}, "out must not overlap weights"),
]


@pytest.mark.parametrize(("changes", "message"), BAD_CHANGES)
def test_bad_arguments_are_named(changes, message):
    gate_up, down = LAYER.packed
    routing = {"weights": torch.ones(3, 2), "ids": torch.zeros(3, 2).int()}
    with pytest.raises(ValueError, match=f"^moe: {message}"):
        bs.moe(**{"x": X, "gate_up": gate_up, "down": down, **routing, **changes})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": torch.ones(3, 4, 64)}, r"x must have shape \[2, C, H\]"),
        ({"counts": torch.ones(3).int()}, r"counts must have shape \[2\]"),
        ({"expected_rows": -1}, "expected_rows must be an integer"),
        ({"out": torch.ones(4, 64).expand(2, 4, 64)}, "out must not have overlapping groups"),
    ],
)
def test_bad_masked_arguments_are_named(changes, message):
    arguments = {"x": torch.ones(2, 4, 64), "counts": torch.ones(2).int(), **changes}
    with pytest.raises(ValueError, match=f"^masked_moe: {message}"):
        LAYER.masked(**arguments)


@pytest.mark.parametrize(
    "options", [{"limit": 0}, {"limit": NAN}, {"alpha": NAN}, {"up_offset": "1"}]
)
def test_a_bad_activation_is_named(options):
    with pytest.raises(ValueError, match=f"^SwiGLU: {next(iter(options))} must"):
        bs.SwiGLU(**options)


def test_tensors_on_two_devices_are_refused(gpu):
    layer = random_layer(("mxfp4", "bf16"), 2, 64, 32, gpu)
    x, (weights, ids) = randn(3, 64, device=gpu), random_routing(3, 2, 2, gpu)
    for call in [
        lambda: layer.moe(x.cpu(), weights, ids),
        lambda: layer.moe(x, weights.cpu(), ids),
        lambda: layer.moe(x, weights, ids.cpu()),
        lambda: layer.moe(x, weights, ids, expert_map=ids[0].cpu()),
        lambda: layer.moe(x, weights, ids, workspace=torch.empty(1 << 20)),
        lambda: bs.moe(x, layer.packed[0], layer.packed[1].to("cpu"), weights, ids),
        lambda: bs.route(x, 2, "softmax", bias=x[0].cpu()),
    ]:
        with pytest.raises(ValueError, match="must be on"):
            call()
