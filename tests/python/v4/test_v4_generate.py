import pytest
import torch
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

import blockscale as bs
from blockscale.v4._decoder import Decoder
from support.common import assert_equal
from support.v4 import IDS


def step_by_step(model, ids, count):
    state, new = model.new_state(len(ids), ids.shape[1] + count), []
    for _ in range(count):
        new.append(ids := model(ids, state, last_only=True).argmax(2))
    return torch.cat(new, 1)


def test_greedy_ids_are_those_of_plain_calls(auto_device, smallest, loaded):
    """The prompt comes in chunks, and the new tokens complete entries of both ratios."""
    model, ids = loaded(smallest, auto_device), IDS[:, :122]
    with bs.options(batch_invariant=True):
        assert_equal(model.generate(ids, 10, chunk_tokens=100), step_by_step(model, ids, 10))


def test_a_graph_gives_the_ids_of_eager_steps(auto_device, tiny, loaded):
    model, ids = loaded(tiny, auto_device), IDS[:, :250] if auto_device == "cuda" else IDS[:, :5]
    new = model.generate(ids, 24 if auto_device == "cuda" else 4)
    assert len(new.unique()) > 4
    assert_equal(new, model.generate(ids, new.shape[1], capture=False))


def test_fewer_new_tokens_are_the_first_of_more(auto_device, smallest, loaded):
    model, ids = loaded(smallest, auto_device), IDS[:, :3]
    with bs.options(batch_invariant=True):
        new = model.generate(ids, 3)
        for count in (0, 1, 2):
            assert_equal(model.generate(ids, count), new[:, :count])


class Tape(TorchDispatchMode):
    """A CUDA graph for the CPU. It writes nothing at first, and then repeats its calls in place.

    It refuses what would move values between the host and a device.
    """

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.overloadpacket.__name__, kwargs or {}
        assert name not in ("_local_scalar_dense", "nonzero", "lift_fresh", "_to_copy"), name
        if function.is_view or "empty" in name or name == "_unsafe_view":
            return function(*args, **kwargs)
        if function._schema.is_mutable:
            self.calls.append((function, args, kwargs, None))
            return kwargs.get("out", args[0]) if function._schema.returns else None
        stand_ins = _pytree.tree_map_only(torch.Tensor, torch.ones_like, args)
        result = function(*stand_ins, **kwargs)
        self.calls.append((function, args, kwargs, result))
        return result

    def replay(self):
        for function, args, kwargs, result in self.calls:
            new = function(*args, **kwargs)
            if result is not None:
                result.copy_(new)


@pytest.mark.parametrize(("temperature", "count"), [(0.0, 16), (0.7, 4)])
def test_one_recorded_step_serves_every_position(smallest, loaded, monkeypatch, temperature, count):
    """It is recorded while the indexer keeps every entry, and replayed until it has to choose."""
    model, ids = loaded(smallest, "cpu"), IDS[:1, :60]
    torch.manual_seed(1)
    expected = model.generate(ids, count, temperature=temperature)
    start, tapes = Decoder.__init__, []

    def start_and_record(decoder, *arguments):
        start(decoder, *arguments)
        with Tape() as decoder._graph:
            decoder.launch()
        tapes.append(decoder._graph)

    monkeypatch.setattr(Decoder, "__init__", start_and_record)
    torch.manual_seed(1)
    assert_equal(model.generate(ids, count, temperature=temperature), expected)
    foreign = [call for call in tapes[0].calls if call[0].namespace != "blockscale"]
    assert len(foreign) <= (8 if temperature == 0 else 14)


def test_samples_follow_the_softmax(auto_device, smallest):
    model = bs.v4.load(smallest, auto_device, layers=1)
    prompt, draws, temperature = IDS[:1, :1], 600, 0.4
    chances = (model(prompt, model.new_state(1, 1))[0, 0] / temperature).softmax(0).topk(4)
    new = model.generate(prompt.expand(draws, -1), 1, temperature=temperature)
    counts = (new == chances.indices).sum(0)
    assert ((counts - draws * chances.values).abs() < 4 * (draws * chances.values).sqrt()).all()


def test_each_step_draws_anew(auto_device, smallest, loaded):
    model = loaded(smallest, auto_device)
    assert len(model.generate(IDS[:1, :2], 12, temperature=1e30).unique()) > 8
    assert_equal(model.generate(IDS[:, :2], 3, temperature=1e-30), model.generate(IDS[:, :2], 3))


@pytest.mark.parametrize(
    ("ids", "count", "options", "message"),
    [
        (IDS[:, :0], 1, {}, "ids must hold prompts of 1 to 1048576 tokens"),
        (IDS[:0], 1, {}, "ids must hold prompts"),
        (IDS + 512, 1, {}, "ids must be in the vocabulary"),
        (IDS, -1, {}, "max_new_tokens must be an integer from 0"),
        (IDS, 1 << 20, {}, "max_new_tokens must be an integer from 0 to 1048247"),
        (IDS, 1, {"temperature": -1.0}, "temperature must be finite and not negative"),
        (IDS, 1, {"temperature": float("nan")}, "temperature must be finite"),
        (IDS, 1, {"chunk_tokens": 0}, "chunk_tokens must be an integer"),
        (IDS, 1, {"capture": "no"}, "capture must be one of"),
    ],
)
def test_bad_arguments_are_refused(smallest, loaded, ids, count, options, message):
    with pytest.raises(ValueError, match=f"generate: {message}"):
        loaded(smallest, "cpu").generate(ids, count, **options)
