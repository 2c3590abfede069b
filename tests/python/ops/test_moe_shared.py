"""The shared expert: its values, and the layer's promises with it."""

import pytest
import torch

import blockscale as bs
from support.common import NAN, assert_equal, capture, randn, random_fp8
from support.experts import (
    MAIN_PAIRINGS,
    PAIRINGS,
    constant_layer,
    error,
    random_layer,
    random_routing,
    reshuffled,
)
from support.shared_expert import packed, random_shared, without_slots

V4, FP8 = ("mxfp4", "fp8"), ("fp8", "fp8")
# Routed and shared: with one form of x and with two, fused and not.
MIXES = [(V4, FP8), (("nvfp4", "bf16"), FP8), (FP8, V4), (("mxfp4", "bf16"), ("nvfp4", "bf16"))]
mixes = pytest.mark.parametrize("mix", MIXES, ids=lambda mix: "-".join(mix[0] + mix[1]))
FLOAT32 = {"out_dtype": torch.float32}


def make(mix, device, experts=3, hidden=160, widths=(96, 224), **options):
    routed, (format, input_format) = mix
    layer = random_layer(routed, experts, hidden, widths[0], device, **options)
    return layer, packed(random_shared(format, hidden, widths[1], device), input_format)


def inputs(tokens, device, hidden=160):
    """One expert in four is foreign."""
    return randn(tokens, hidden, device=device), *random_routing(tokens, 4, 2, device)


@pytest.mark.parametrize("pairing", MAIN_PAIRINGS, ids="-".join)
def test_plain_weights_of_any_format_match_the_reference(device, pairing, any_format):
    layer = random_layer(pairing, 3, 288, 64, device, biases=True, activation=bs.SwiGLU(1, 1.7, 1))
    shared = random_shared(any_format, 288, 160, device)
    layer.check(*inputs(21, device, 288), shared=shared, scale=1.5)


@pytest.mark.parametrize("e8m0", [False, True])
@pytest.mark.parametrize("block", [(128, 128), (32, 32)])
def test_fp8_weights_take_either_type_of_scale(device, block, e8m0):
    shared = [
        bs.quantize_fp8(randn(n, k, device=device) * k**-0.5, block=block)
        for n, k in [(416, 160), (160, 208)]
    ]
    if e8m0:
        exponents = [w.scales.float().log2().ceil().add(127).to(torch.uint8) for w in shared]
        shared = [
            bs.QTensor("fp8", w.data, scales, None, block)
            for w, scales in zip(shared, exponents, strict=True)
        ]
    layer, arguments = random_layer(V4, 3, 160, 64, device), inputs(12, device)
    layer.check(*arguments, shared=shared)
    assert_equal(layer.moe(*arguments, shared=packed(shared)), layer.moe(*arguments, shared=shared))


@pytest.mark.parametrize("pairing", PAIRINGS, ids="-".join)
def test_it_rounds_as_a_routed_expert_does(device, pairing):
    """Other scales for x or h would change most values, by 2% or more."""
    layer = random_layer(pairing, 1, 288, 288, device, activation=bs.SwiGLU(2.0))
    shared = packed((layer.gate_up[0], layer.down[0]), pairing[1])
    x, ones = randn(33, 288, device=device), torch.ones(33, 1, device=device)
    got = layer.moe(x, *without_slots(33, device), shared=shared).double()
    routed = layer.moe(x, ones, ones.int() - 1)
    assert ((got - routed).norm(dim=-1) / got.norm(dim=-1)).median() < 1e-2


def test_every_order_of_packed_rows_gives_one_result(device, any_format):
    layer, arguments = random_layer(V4, 3, 160, 64, device), inputs(9, device)
    gate_up, down = shared = random_shared(any_format, 160, 128, device)
    expected = layer.moe(*arguments, shared=packed(shared))
    assert error(layer.moe(*arguments, shared=packed(shared, None, "halves")), expected) < 1e-3
    layer.check(*arguments, shared=packed(shared, None, "interleaved"))
    if any_format != "fp8":  # whose blocks span rows
        order = torch.arange(256, device=device).view(2, 128).T.flatten()
        interleaved = packed((gate_up[order, :], down), None, "interleaved")
        assert error(layer.moe(*arguments, shared=interleaved), expected) < 1e-3


@pytest.mark.parametrize("pairing", MAIN_PAIRINGS, ids="-".join)
@pytest.mark.parametrize(("gate", "up", "value"), [(20.0, 20.0, 99.995), (1.0, -20.0, -7.31)])
def test_it_has_the_limit_and_weight_1_without_the_scale(device, pairing, gate, up, value):
    layer = constant_layer(pairing, gate, up, device, activation=bs.SwiGLU(10.0))
    ids = torch.tensor([[0], [-1], [1]], device=device)
    weights = torch.tensor([[0.5], [NAN], [NAN]], device=device)
    shared = layer.gate_up[0], layer.down[0]
    got = layer.moe(torch.ones(3, 128, device=device), weights, ids, scale=4.0, shared=shared)
    expected = torch.tensor([[3.0], [1.0], [1.0]], device=device).expand(3, 128) * value
    torch.testing.assert_close(got, expected, rtol=4e-3, atol=0)


@mixes
@pytest.mark.parametrize("tokens", [5, 1100])
@pytest.mark.parametrize("is_x_fp8", [False, True])
def test_its_bfloat16_result_is_added_last_in_float32(device, mix, tokens, is_x_fp8):
    (layer, shared), (x, *routing) = make(mix, device, biases=is_x_fp8), inputs(tokens, device)
    x = bs.quantize_fp8(x) if is_x_fp8 else x
    alone = layer.moe(x, *without_slots(tokens, device), shared=shared, **FLOAT32)
    assert_equal(alone, alone.bfloat16().float())
    expected = layer.moe(x, *routing, **FLOAT32) + alone
    assert_equal(layer.moe(x, *routing, shared=shared, **FLOAT32), expected)


@mixes
@pytest.mark.parametrize(("experts", "tokens", "top_k"), [(0, 9, 2), (2, 0, 2), (2, 9, 0)])
def test_it_needs_no_routed_expert_token_or_slot(device, mix, experts, tokens, top_k):
    layer, shared = make(mix, device, experts)
    ids = torch.zeros(tokens, top_k, dtype=torch.int32, device=device)
    size = bs.moe_workspace_bytes(*layer.packed, tokens * max(top_k, 1), shared=shared)
    x, workspace = randn(tokens, 160, device=device), ids.new_full((size,), 255, dtype=torch.uint8)
    layer.check(x, ids + 1.0, ids, shared=shared)
    expected = layer.moe(x, ids + 1.0, ids, shared=shared)
    assert_equal(layer.moe(x, ids + 1.0, ids, shared=shared, workspace=workspace), expected)


@mixes
def test_a_bad_row_stays_alone(device, mix):
    (layer, shared), (x, *routing) = make(mix, device), inputs(4, device)
    expected = layer.moe(x, *routing, shared=shared)
    x[3] = NAN
    expected[3] = NAN
    assert_equal(layer.moe(x, *routing, shared=shared), expected)


@mixes
@pytest.mark.parametrize("tokens", [1, 400])
def test_a_workspace_may_hold_anything_and_out_may_be_x(device, mix, tokens):
    (layer, shared), (x, weights, ids) = make(mix, device), inputs(tokens, device)
    routing = weights[:, :1], ids[:, :1]  # one slot leaves the least room to spare
    size = bs.moe_workspace_bytes(*layer.packed, tokens, shared=shared)
    buffer = torch.full((size + 4096,), 0xFF, dtype=torch.uint8, device=device)
    expected = layer.moe(x, *routing, shared=shared)
    layer.moe(x, *routing, shared=shared, workspace=buffer[2049 : 2049 + size], out=x)
    assert_equal(x, expected)
    assert (buffer[:2049] == 0xFF).all()
    assert (buffer[2049 + size :] == 0xFF).all()


def test_its_part_of_the_workspace_is_bounded():
    layer, shared = make((V4, FP8), "cpu", widths=(32, 2048))

    def extra(rows):
        with_it = bs.moe_workspace_bytes(*layer.packed, rows, shared=shared)
        return with_it - bs.moe_workspace_bytes(*layer.packed, rows)

    assert extra(0) == 0
    assert extra(600) == 600 * extra(1) < 600 * (2 * 160 + 10 * 2048) * 1.02
    assert extra(10**6) == extra(10**12) <= 512 << 20


@pytest.mark.parametrize("top_k", [0, 2])
def test_long_inputs_go_in_chunks(auto_device, top_k):
    """A chunk has at most 2^17 rows, and as many tokens."""
    layer, shared = make((V4, FP8), auto_device, hidden=32, widths=(32, 16))
    x, *routing = inputs(701, auto_device, 32)
    routing = [each[:, :top_k] for each in routing]
    with bs.options(batch_invariant=True):
        expected = layer.moe(x, *routing, shared=shared)
        long = x.repeat(190, 1)
        layer.moe(long, *(each.repeat(190, 1) for each in routing), shared=shared, out=long)
    assert_equal(long, expected.repeat(190, 1))


@mixes
def test_batch_invariant_rows_depend_on_nothing_else(device, mix):
    tokens, hidden, widths = (1500, 2080, (288, 1056)) if device == "cuda" else (70, 288, (32, 96))
    layer, shared = make(mix, device, hidden=hidden, widths=widths)
    arguments = inputs(tokens, device, hidden)
    with bs.options(batch_invariant=True):
        expected = layer.moe(*arguments, shared=shared)
        for count, num_sms in [(1, None), (2, 1), (30, 5), (200, None)]:
            part = slice(3, 3 + count)
            with bs.options(num_sms=num_sms):
                got = layer.moe(*(each[part] for each in arguments), shared=shared)
            assert_equal(got, expected[part])


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@mixes
def test_a_captured_chain_of_layers_waits_for_each_link(gpu, mix):
    """Each call routes on the last one's result, and reuses its buffers."""
    layer, shared = make(mix, gpu, 16, 1024, (256, 384), activation=bs.SwiGLU(1.0, 1.0, 1.0))
    size = bs.moe_workspace_bytes(*layer.packed, 2400, shared=shared)
    options = {"shared": shared, "workspace": torch.empty(size, dtype=torch.uint8, device=gpu)}

    def chain(x, after_each):
        for _ in range(20):
            layer.moe(x, *bs.route(x[:, :16], 4, "softmax", scale=8.0), out=x, **options)
            after_each()
        return x

    for tokens in (0, 1, 20, 600):
        x = randn(tokens, 1024, device=gpu)
        graph, _ = capture(lambda x=x: chain(x, lambda: None))
        expected = chain(x.normal_().clone(), torch.cuda.synchronize)
        graph.replay()
        assert (expected.abs().mean(-1) > 0.1).all()
        assert_equal(x, expected)


def test_it_compiles_whole(auto_device):
    torch.compiler.reset()
    layer = random_layer(V4, 3, 160, 64, auto_device)
    gate_up, down = random_shared("fp8", 160, 96, auto_device)
    shared = gate_up, bs.pack(down)
    compiled = torch.compile(layer.moe, fullgraph=True, backend="aot_eager", dynamic=True)
    for tokens in (5, 9):
        arguments = inputs(tokens, auto_device)
        assert_equal(compiled(*arguments, shared=shared), layer.moe(*arguments, shared=shared))


@pytest.mark.slow_cases
def test_any_shapes_formats_and_strides(for_each_case):
    def check(case):
        device, experts, hidden = case.device, case.size(4), 32 * case.size(9, 2)
        layer = random_layer(case.choice(MAIN_PAIRINGS), experts, hidden, 64, device)
        format, input_format = case.choice(MAIN_PAIRINGS)
        width = (32 if format == "mxfp4" else 16) * case.size(12, 4)
        shared = random_shared(format, hidden, width, device)
        if case.random() < 0.5:
            shared = packed(shared, input_format, case.choice([None, "halves", "interleaved"]))
        else:
            shared = [case.scatter(w) for w in shared]
        tokens, slots = case.size(70), case.size(3)
        ids = case.indices(tokens * slots, experts + 1).view(tokens, slots)
        weights = torch.rand(tokens, slots, device=device)
        x = randn(tokens, hidden, device=device, dtype=case.choice([torch.bfloat16, torch.float32]))
        if case.random() < 0.3:
            x = bs.quantize_fp8(x, block=(1, case.choice([32, 128])))

        def call(x):
            out = case.output(tokens, hidden)
            layer.moe(*map(case.scatter, (x, weights, ids)), shared=shared, out=out)
            return out, layer.expected(x, weights, ids, shared=shared)

        layer.assert_rows(map(call, reshuffled(x)), shared)

    for_each_case(check)


LAYER = random_layer(V4, 2, 64, 32, "cpu")
GATE_UP, DOWN = random_shared("fp8", 64, 48, "cpu")
BAD_SHARED = [
    (GATE_UP, r"shared must be a pair \(gate_up, down\), got blockscale"),
    ((GATE_UP, DOWN, DOWN), "shared must be a pair .*a length of 3"),
    ((torch.ones(96, 64), DOWN), "shared gate_up must be a QTensor or a PackedWeight"),
    ((GATE_UP, None), "shared down must be a QTensor or a PackedWeight"),
    ((DOWN, GATE_UP), r"shared gate_up must have shape \[2 I', 64\]"),
    ((LAYER.gate_up, LAYER.down), r"shared gate_up must have shape .*got shape \[2, 64, 64\]"),
    ((random_fp8(48, 64, device="cpu"), DOWN), "shared gate_up .* a positive multiple of 16"),
    ((GATE_UP, LAYER.down[0]), r"shared down must have shape \[64, 48\]"),
    ((GATE_UP, bs.pack(DOWN, gate_up="halves")), "shared down must be packed without gate_up="),
    ((GATE_UP, DOWN.to("meta")), "shared down must be on cpu"),
]


@pytest.mark.parametrize(("shared", "message"), BAD_SHARED)
def test_bad_weights_are_named(shared, message):
    calls = {
        "moe": lambda: LAYER.moe(*inputs(3, "cpu", 64), shared=shared),
        "moe_workspace_bytes": lambda: bs.moe_workspace_bytes(*LAYER.packed, 6, shared=shared),
        "Experts": lambda: bs.Experts(*LAYER.packed, shared=shared),
    }
    for name, call in calls.items():
        with pytest.raises(ValueError, match=f"^{name}: {message}"):
            call()


def test_the_reference_names_packed_weights():
    arguments = torch.ones(3, 64), LAYER.gate_up, LAYER.down, *without_slots(3, "cpu")
    with pytest.raises(ValueError, match="shared must be a pair of QTensors"):
        bs.reference.moe(*arguments, shared=packed((GATE_UP, DOWN)))


def test_a_short_workspace_and_an_overlapping_out_are_named():
    arguments, shared = inputs(3, "cpu", 64), (GATE_UP, DOWN)
    size = bs.moe_workspace_bytes(*LAYER.packed, 6, shared=shared)
    with pytest.raises(ValueError, match=f"at least {size} bytes with the shared expert"):
        LAYER.moe(*arguments, shared=shared, workspace=torch.empty(size - 1, dtype=torch.uint8))
    with pytest.raises(ValueError, match="out must not overlap the shared expert"):
        LAYER.moe(*arguments, shared=shared, out=GATE_UP.data.view(-1, 128).view(torch.half)[:3])
