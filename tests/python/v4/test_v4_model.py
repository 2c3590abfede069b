"""A whole model's results: against transformers, the reference, and itself in other batches."""

import pytest
import torch

import blockscale as bs
from blockscale.reference.v4 import _attention, _Module
from support import v4
from support.common import assert_equal
from support.v4 import FP8_NOISE, IDS, TINY, TWO_NOISES, errors

PROMPT = IDS[0]


@pytest.fixture(scope="module")
def loud(tmp_path_factory):
    """The tiny model, but sinks and the two entries of ratio 128 weigh enough to be missed."""
    tensors = v4.tensors_of(TINY)
    gain = "layers.3.attn.compressor.norm.weight"
    tensors[gain] = tensors[gain] * 2.5
    tensors |= {name: t + 3 for name, t in tensors.items() if name.endswith("attn_sink")}
    return v4.write(tmp_path_factory.mktemp("loud"), tensors=tensors)


def stored_values(read, name, shape):
    """transformers stacks the experts, and joins gate and up."""
    if len(shape) == 3:
        layer, _, last = name.rpartition(".")
        parts = ("w1", "w3") if last == "gate_up_proj" else ("w2",)
        rows = [read(f"{layer}.{e}.{part}").dequantize() for e in range(shape[0]) for part in parts]
        return torch.cat(rows).view(shape)
    w = read(name.removesuffix(".weight"))
    return w.dequantize() if isinstance(w, bs.QTensor) else w


@pytest.fixture(scope="module")
def unrounded(tiny, loud):
    """transformers' logits in float32, by checkpoint."""
    import transformers  # which takes seconds, and which the GPU's tests do not need

    from support.models import official_name

    config = transformers.AutoConfig.from_pretrained(tiny)
    del config.quantization_config
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.float32, experts_implementation="eager"
    ).eval()
    logits = {}
    for folder in (tiny, loud):
        read = v4.reader(folder)
        for key, tensor in model.state_dict().items():
            tensor.copy_(stored_values(read, official_name(key), tensor.shape))
        with torch.no_grad():
            logits[folder] = model(PROMPT[None]).logits[0]
    return logits


@pytest.fixture(scope="module")
def reference(loud):
    """The streams before and after each layer, and the logits."""
    steps, layer = [], bs.reference.v4.layer

    def watched(streams, *arguments, **options):
        steps.append((streams, layer(streams, *arguments, **options)))
        return steps[-1][1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bs.reference.v4, "layer", watched)
        return steps, bs.reference.v4.logits(PROMPT, v4.reader(loud), v4.config_of(loud))


def logits_of(model, ids=PROMPT):
    return model(ids[None], model.new_state(1, len(ids)))[0]


def test_logits_match_transformers(tiny, unrounded, loaded):
    error = errors(logits_of(loaded(tiny, "cpu")), unrounded[tiny])
    assert error.mean() < FP8_NOISE
    assert error[300:].mean() < FP8_NOISE
    assert error.max() < 3 * FP8_NOISE


def excess(logits, unrounded, reference):
    """Our error over the one that the model's own rounding leaves."""
    return errors(logits, unrounded).mean() / errors(reference, unrounded).mean()


def test_logits_are_as_close_to_transformers_as_rounding_allows(loud, unrounded, reference, loaded):
    assert errors(reference[1], unrounded[loud]).mean() < FP8_NOISE
    assert excess(logits_of(loaded(loud, "cpu")), unrounded[loud], reference[1]) < 1.1


NO_ENTRIES = dict.fromkeys(["extra_cache", "extra_slots", "extra_lengths", "extra_page_table"])
# The argument of attention that marks the calls to spoil, and how.
FAULTS = {
    "sinks": ("sink", {"sink": None}),
    "inverse RoPE": ("unrotate", {"unrotate": False}),
    "compressor of ratio 4": ("extra_slots", NO_ENTRIES),
    "compressor of ratio 128": ("extra_page_table", NO_ENTRIES),
}


@pytest.mark.parametrize("part", FAULTS)
def test_that_comparison_fails_without_a_part(
    loud, unrounded, reference, loaded, monkeypatch, part
):
    (marker, changes), right = FAULTS[part], bs.attention.sparse

    def spoiled(*arguments, **options):
        return right(*arguments, **options | (changes if marker in options else {}))

    monkeypatch.setattr(bs.attention, "sparse", spoiled)
    assert excess(logits_of(loaded(loud, "cpu")), unrounded[loud], reference[1]) > 1.5


@pytest.mark.parametrize("number", range(TINY.layers))
def test_each_layer_matches_the_reference(auto_device, loud, reference, loaded, number):
    """A prompt's chunk, drafts and single tokens.

    The CPU rounds just where the reference does. A GPU also rounds the attention's probabilities.
    """
    layer = loaded(loud, auto_device).layers[number]
    streams, expected = reference[0][number]
    table = v4.tensors_of(TINY).get(f"layers.{number}.ffn.gate.tid2eid")
    engine, results = v4.Engine(layer.ratio, 1, len(PROMPT), auto_device), []
    for run in torch.arange(len(PROMPT)).split([250, 5, 1, 1, 16, 57]):
        chosen = None if table is None else table[PROMPT[run]].to(auto_device)
        pending = layer(streams[run].to(auto_device), *engine.batch({0: run.tolist()}), chosen)
        results.append(bs.hyper.post(*pending))
    error = errors(torch.cat(results), expected)
    limit = FP8_NOISE / 3 if auto_device == "cpu" else FP8_NOISE
    assert error.mean() < limit
    assert error[250:273].mean() < limit
    assert error.max() < 3 * FP8_NOISE  # a near tie may choose another expert, or entry


@pytest.mark.parametrize("number", [1, 2, 3])
def test_attention_alone_matches_the_reference(auto_device, smallest, loaded, number):
    """In a layer's result, the streams would hide a wrong choice of entries. Here it costs 35%.

    One code of an entry that a tie rounds the other way gives every later token its own noise.
    Most inputs have no such tie, and the CPU rounds nowhere else.
    """
    layer, means = loaded(smallest, auto_device).layers[number], []
    module = _Module(v4.reader(smallest), v4.config_of(smallest), f"layers.{number}.attn.")
    for x in torch.randn(5 if auto_device == "cpu" else 1, 140, 128).bfloat16():
        batch = v4.Engine(layer.ratio, 1, len(x), auto_device).batch({0: range(len(x))})
        got = layer.output(layer.attend(layer.project(x.to(auto_device), *batch), *batch))
        error = errors(got, _attention(module, x, layer.ratio))
        assert error.mean() < TWO_NOISES
        assert error[128:].median() < TWO_NOISES
        means.append(error.mean())
    assert auto_device != "cpu" or torch.stack(means).median() < FP8_NOISE / 10


def in_parts(model, ids, sizes, **options):
    state = model.new_state(len(ids), ids.shape[1], **options)
    logits = torch.cat([model(part, state) for part in ids.split(sizes, 1)], 1)
    assert state.length == ids.shape[1]
    return logits


def test_a_split_matches_the_reference_within_rounding(auto_device, loud, reference, loaded):
    sizes = [3, 1, 122, 1, 1, 1, 16, 140, 45]
    logits = in_parts(loaded(loud, auto_device), PROMPT[None], sizes, chunk_tokens=100)
    error = errors(logits[0], reference[1])
    assert error.mean() < TWO_NOISES
    assert error[300:].mean() < TWO_NOISES


def test_batch_invariant_bits_depend_on_no_split_and_no_neighbour(auto_device, smallest, loaded):
    """The sequences go around every ring, in steps both shorter and longer than what it keeps."""
    model, ids = loaded(smallest, auto_device), torch.cat([IDS, IDS.flip(0)], 1)[:, :430]
    with bs.options(batch_invariant=True):
        expected = logits_of(model, ids[1])
        assert expected.isfinite().all()
        sizes = [1, 2, 9, 13, 1, 141, 8, 3, 1, 1, 130, 17, 103]
        assert_equal(in_parts(model, ids, sizes, chunk_tokens=300)[1], expected)
        assert_equal(in_parts(model, ids[1:], [430], chunk_tokens=23)[0], expected)
        state = model.new_state(2, 50, chunk_tokens=32)
        assert_equal(model(ids[:, :50], state, last_only=True)[1], expected[49:50])


def test_a_state_grows_only_by_its_compressed_entries(smallest, loaded):
    model = loaded(smallest, "cpu")
    short, long = (model.new_state(2, n, chunk_tokens=256).nbytes for n in (1024, 5120))
    entries = (584 + 132) / 4 + 584 / 128
    tables_and_rope = 2 + 2 * 256 / 2
    assert entries < (long - short) / (2 * 4096) < entries + tables_and_rope + 4


def test_bad_input_leaves_the_state_unharmed(smallest, tiny, loaded):
    model = loaded(smallest, "cpu")
    state, untouched = (model.new_state(2, 12, chunk_tokens=4) for _ in range(2))
    for each in (state, untouched):
        model(IDS[:, :6], each)
    ids = IDS[:, 6:12]
    late = torch.tensor([[0] * 6, [0] * 5 + [1]], dtype=torch.bool)
    for given, message in [
        (IDS[:, 6:13], "too full for 7 more tokens: it holds 6, and its max_len is 12"),
        (ids.masked_fill(late, 512), r"vocabulary, from 0 to 511, got 512 at \[1, 5\]"),
        (ids.masked_fill(late, -1), r"got -1 at \[1, 5\]"),
        (ids[:1], r"ids must have shape \[2, T\] like the state"),
        (ids[0], r"ids must have shape \[B, T\]"),
        (ids.float(), "ids must be a tensor of int32 or int64"),
        (ids.tolist(), "ids must be a tensor"),
    ]:
        with pytest.raises(ValueError, match=message):
            model(given, state)
    with pytest.raises(ValueError, match="state must come from this model's new_state"):
        loaded(tiny, "cpu")(ids, state)
    assert model(ids[:, :0], state).shape == (2, 0, 512)
    assert state.length == 6
    assert_equal(model(ids.int(), state), model(ids, untouched))
    with pytest.raises(ValueError, match="too full for 1 more"):
        model(ids[:, :1], state)


def test_a_step_that_fails_halfway_can_be_repeated(smallest, loaded, monkeypatch):
    model, ids = loaded(smallest, "cpu"), IDS[:1, :60]
    expected, state = in_parts(model, ids, [19, 41]), model.new_state(1, 60)
    model(ids[:, :19], state)

    def fail(*_):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        patch.setattr(model.layers[-1], "experts", fail)
        with pytest.raises(torch.OutOfMemoryError):
            model(IDS[1:, :41], state)
    assert_equal(model(ids[:, 19:], state), expected[:, 19:])


@pytest.mark.parametrize(
    ("arguments", "options", "name"),
    [
        ((0, 8), {}, "batch"),
        ((1, 0), {}, "max_len"),
        ((1, (1 << 20) + 1), {}, "max_len"),
        ((1, 8), {"chunk_tokens": 0}, "chunk_tokens"),
    ],
)
def test_a_bad_state_is_refused(smallest, loaded, arguments, options, name):
    with pytest.raises(ValueError, match=f"new_state: {name} must be an integer from 1 to"):
        loaded(smallest, "cpu").new_state(*arguments, **options)


@pytest.mark.parametrize("auto_device", ["cuda"], indirect=True)
def test_a_prefills_memory_does_not_grow_with_the_prompt(auto_device, tiny, loaded):
    model, peaks = loaded(tiny, auto_device), []
    for tokens in (1024, 4096):
        state = model.new_state(1, tokens, chunk_tokens=512)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        model(torch.randint(512, (1, tokens)), state, last_only=True)
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert peaks[1] < 1.2 * peaks[0]
