"""A layer as an engine uses it: ragged batches, its own caches and weights, and stages apart."""

import dataclasses

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import blockscale as bs
from support import v4
from support.common import NAN, assert_equal

NUMBERS = {0: 1, 4: 2, 128: 3}  # of the small models' layers, by ratio
each_ratio = pytest.mark.parametrize("ratio", NUMBERS)


def random_streams(layer, *shape):
    gate = layer.weights.gate
    return torch.randn(*shape, 4, gate.shape[1], device=gate.device).bfloat16()


def run(layer, engine, streams, runs, padding=0):
    """`streams` has a row for each request and position. Padding is NaN."""
    rows = [streams[request, list(positions)] for request, positions in runs.items()]
    rows.append(streams.new_full((padding, *streams.shape[2:]), NAN))
    result = bs.hyper.post(*layer(torch.cat(rows), *engine.batch(runs, padding)))
    return result[: len(result) - padding]


@each_ratio
def test_a_mixed_batch_gives_each_request_its_own_bits(auto_device, smallest, loaded, ratio):
    """As vLLM's: drafts after rejected ones, a single token, a new prompt, and padding."""
    layer = loaded(smallest, auto_device).layers[NUMBERS[ratio]]
    streams, rejected = random_streams(layer, 3, 140), random_streams(layer, 3, 140)
    with bs.options(batch_invariant=True):
        alone = [
            run(layer, v4.Engine(ratio, 3, 140, auto_device), streams, {request: range(end)})
            for request, end in enumerate((137, 129, 100))
        ]
        engine = v4.Engine(ratio, 3, 140, auto_device)
        run(layer, engine, streams, {1: range(126), 2: range(99)})
        run(layer, engine, rejected, {1: range(126, 130)}, padding=4)
        runs = {1: range(126, 129), 2: range(99, 100), 0: range(137)}
        got = run(layer, engine, streams, runs, padding=19)
    assert got.isfinite().all()
    assert_equal(got, torch.cat([alone[1][126:], alone[2][99:], alone[0]]))


@each_ratio
def test_a_request_may_go_on_from_a_prefix_of_the_same_step(auto_device, smallest, loaded, ratio):
    """It has so many tokens that some select its first entry, which pools the prefix's last."""
    layer = loaded(smallest, auto_device).layers[NUMBERS[ratio]]
    streams = random_streams(layer, 1, 320)
    with bs.options(batch_invariant=True):
        alone = run(layer, v4.Engine(ratio, 1, 320, auto_device), streams, {0: range(320)})
        engine = v4.Engine(ratio, 2, 320, auto_device)
        engine.share_prefix(256)
        tokens, caches = engine.batch({1: range(256, 320), 0: range(256)})
        got = layer(streams[0].roll(64, 0), tokens._replace(shares_new_prefix=True), caches)
    assert_equal(bs.hyper.post(*got), alone.roll(64, 0))


@each_ratio
def test_padding_and_empty_batches_touch_no_cache(auto_device, smallest, loaded, ratio):
    layer = loaded(smallest, auto_device).layers[NUMBERS[ratio]]
    engine = v4.Engine(ratio, 1, 140, auto_device)
    for padding in (0, 3):
        pending = layer(random_streams(layer, padding), *engine.batch({}, padding))
        assert bs.hyper.post(*pending).shape == (padding, 4, 128)
        assert pending.y.isfinite().all()
    assert (engine.memory == 255).all()


@each_ratio
@pytest.mark.parametrize("form", ["own", "padded heads"])
def test_stages_apart_give_the_calls_bits(auto_device, tiny, loaded, ratio, form):
    """The batch has more rows than the metadata, and attention writes into the caller's buffer."""
    layer = loaded(tiny, auto_device).layers[NUMBERS[ratio]]
    streams = random_streams(layer, 24)
    tokens, caches = v4.Engine(ratio, 2, 140, auto_device).batch({1: range(17), 0: range(4)}, 3)
    before = layer.mix_for_attention(streams).pending(streams[:, 0].clone())
    with bs.options(batch_invariant=True):
        expected = layer(before._replace(streams=streams.clone()), tokens, caches)
        tokens = tokens._replace(positions=tokens.positions[:21], requests=tokens.requests[:21])
        mixed = layer.mix_for_attention(before)
        queries = layer.project(mixed.x, tokens, caches)
        out = layer.new_heads(24) if form == "own" else streams.new_zeros((24, 64, 512))[:, :16]
        assert layer.attend(queries, tokens, caches, out=out) is out
        mixed = layer.mix_for_experts(mixed.pending(layer.output(out)))
        got = mixed.pending(layer.experts(mixed.x, *layer.route(mixed.x)))
    assert got.streams is streams
    for ours, theirs in zip(got, expected, strict=True):
        assert_equal(ours[:21], theirs[:21])


def rebuilt(layer, weights=None, experts=None, **options):
    options = {"index_top_k": 16, "route_scale": 1.5, **options}
    return bs.v4.Layer(weights or layer.weights, experts or layer.experts, **options)


def test_weights_are_borrowed(smallest):
    """As in a reload, which copies into the old storage. vLLM also pads the sinks."""
    first, second = bs.v4.load(smallest, "cpu", layers=2).layers
    sinks = torch.cat([first.weights.attn_sink, torch.full((56,), NAN)])
    weights = dataclasses.replace(first.weights, attn_sink=sinks, gate_bias=torch.zeros(8))
    layer, streams = rebuilt(first, weights, second.experts), random_streams(first, 1, 5)

    def result(layer):
        return run(layer, v4.Engine(0, 1, 8, "cpu"), streams, {0: range(5)})

    def reload(old, new):
        if isinstance(old, torch.Tensor):
            old[: len(new)] = new
        elif old is not None and not isinstance(old, str | tuple):
            for name, part in vars(old).items():
                reload(part, getattr(new, name))

    assert not torch.equal(result(layer), result(second))
    reload(weights, second.weights)
    assert_equal(result(layer), result(second))


def test_the_experts_and_the_collectives_are_the_callers(smallest, loaded):
    own, seen = loaded(smallest, "cpu").layers[1], []

    def experts(x, weights, ids):
        seen.append((x, weights, ids))
        return torch.ones_like(x)

    layer = rebuilt(own, None, experts, reduce_attention=torch.zeros_like, reduce_experts=torch.neg)
    streams = random_streams(own, 3)
    first = own.mix_for_attention(streams.clone())
    expected = own.mix_for_experts(first.pending(torch.zeros_like(first.x)))
    pending = layer(streams, *v4.Engine(0, 1, 8, "cpu").batch({0: range(3)}))
    assert (pending.y == -1).all()
    assert_equal(pending.streams, expected.streams)
    for got, wanted in zip(seen[0], (expected.x, *own.route(expected.x)), strict=True):
        assert_equal(got, wanted)


class Launches(TorchDispatchMode):
    """All operators but views and allocations."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not function.is_view and function.overloadpacket.__name__ not in ("empty", "new_empty"):
            self.names.append(function.name())
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("tokens", [1, 16, 17])
@pytest.mark.parametrize("model", ["tiny", "smallest"])
def test_no_pytorch_kernel_runs_in_a_layer(auto_device, loaded, request, model, tokens):
    layers = loaded(request.getfixturevalue(model), auto_device).layers
    hidden = random_streams(layers[0], tokens)
    chosen = torch.arange(12, device=auto_device).repeat(tokens, 1)[:, :6]
    for number, layer in enumerate(layers):
        batch = v4.Engine(layer.ratio, 1, 300, auto_device).batch({0: range(tokens)})
        with Launches() as launches:
            hidden = layer(hidden, *batch, chosen if number == 0 else None)
        assert all(name.startswith("blockscale::") for name in launches.names), launches.names
        assert len(launches.names) == 10 + (layer.ratio == 4)


def test_weights_that_do_not_fit_are_refused(smallest, loaded):
    _, plain, indexed, pooled = (layer.weights for layer in loaded(smallest, "cpu").layers)
    experts = loaded(smallest, "cpu").layers[0].experts
    short_ape = dataclasses.replace(pooled.compressor, ape=pooled.compressor.ape[:64])
    for weights, changes, message in [
        (plain, {"wq_b": plain.wq_b[:128]}, r"wq_b must have shape \[4096, any\], got \(128, 128"),
        (plain, {"wq_a_wkv": plain.wq_a_wkv[:128]}, r"wq_a_wkv must have shape \[640, 128\]"),
        (plain, {"wo_a": plain.wo_a[0]}, r"wo_a must have shape \[any, any, 4096\]"),
        (plain, {"wo_b": plain.wo_b.to("meta")}, "wo_b must be on cpu like the rest"),
        (plain, {"gate": plain.gate.float()}, "gate must be a PackedWeight, a QTensor or a bfloat"),
        (plain, {"attn_sink": plain.attn_sink[:4]}, r"attn_sink must have shape \[8\]"),
        (plain, {"hc_ffn": None}, "hc_ffn must be a bs.v4.Mixing"),
        (indexed, {"indexer": None}, "indexer must be given at ratio 4"),
        (pooled, {"indexer": indexed.indexer}, "indexer must be None at ratio 128"),
        (pooled, {"compressor": short_ape}, "compressor.ape must have 4 or 128 rows"),
    ]:
        with pytest.raises(ValueError, match=f"v4.Layer: weights.{message}"):
            bs.v4.Layer(
                dataclasses.replace(weights, **changes), experts, index_top_k=1, route_scale=1
            )


@pytest.mark.parametrize(
    "option",
    [
        {"index_top_k": 0},
        {"route_scale": NAN},
        {"experts_per_token": 9},
        {"window": 0},
        {"sinkhorn_iterations": 0},
        {"norm_eps": -1.0},
        {"reduce_experts": 3},
        {"experts": "all"},
        {"constant_weights": None},
    ],
    ids=lambda option: next(iter(option)),
)
def test_a_bad_setting_is_refused(smallest, loaded, option):
    with pytest.raises(ValueError, match=f"v4.Layer: {next(iter(option))} must"):
        rebuilt(loaded(smallest, "cpu").layers[1], **option)


def test_a_batch_that_does_not_fit_is_refused_before_any_write(smallest, loaded):
    hashed, _, layer, _ = loaded(smallest, "cpu").layers
    engine, streams = v4.Engine(4, 1, 8, "cpu"), random_streams(layer, 4)
    tokens, caches = engine.batch({0: range(4)})
    pending = layer.mix_for_attention(streams.clone()).pending(streams[:, 0])
    windowed = bs.v4.Caches(caches.window)
    for call, arguments, message in [
        (layer, (pending, tokens, windowed), "caches.compressed must be a bs.v4.Paged at ratio 4"),
        (hashed, (pending, tokens, caches), "caches.compressed must be None at ratio 0"),
        (hashed, (pending, tokens, windowed), "expert_ids must be given"),
        (hashed, (pending, tokens, windowed, torch.ones(4, 5).int()), r"expert_ids .* \[4, 6\]"),
        (layer, (streams[:3], tokens, caches), r"tokens.positions must have shape \[3\]"),
        (layer, (streams[:, 0], tokens, caches), "the streams must have 3 dimensions"),
        (layer, (tuple(pending), tokens, caches), "the streams must be a tensor"),
        (layer, (pending, tuple(tokens), caches), "tokens must be a bs.v4.Tokens"),
        (layer, (pending, tokens._replace(max_len=None), caches), "tokens.max_len must be an"),
    ]:
        with pytest.raises(ValueError, match=f"v4.Layer: {message}"):
            call(*arguments)
    assert (engine.memory == 255).all()
    assert_equal(pending.streams, streams)
