"""Steps at V4-Flash's widths finish, with the same bits, while other work shares the GPU."""

import dataclasses
import functools
import gc

import pytest
import torch

import blockscale as bs
from blockscale.bench import _random_v4, _step_model
from blockscale.v4._pages import Pages
from support.holder import half_of_the_sms, happens, holding, sm_groups
from support.library import runs_hopper_code

# Four layers have every kind of attention, and both kinds of routing.
_CUT = {"layers": 4, "hash_layers": 1, "vocabulary": 1024}
SIZES = {
    "whole": dataclasses.replace(_random_v4.MODELS["whole"], experts=8, **_CUT),
    "rank": dataclasses.replace(_random_v4.MODELS["rank"], experts=64, **_CUT),
}
# Sequences, and the tokens of each.
SHAPES = {"decode-1": (1, 1), "decode-8": (8, 1), "decode-64": (64, 1), "prefill": (1, 768)}
CONTEXT = 4095  # so that a decode step completes an entry of each ratio
TURNS = 3

pytestmark = pytest.mark.parametrize(
    ("model", "gpu"),
    [("whole", "cuda"), ("rank", "cuda"), ("rank", "cuda-portable")],
    indirect=["gpu"],
)


@pytest.fixture(scope="module")
def networks():
    gc.collect()  # since freeing an earlier test's graph may wait for the holder
    return functools.cache(lambda model: _step_model.build(SIZES[model], torch.device("cuda", 0)))


@functools.cache
def streams():
    """Neighbours in PyTorch's pool have different queues in the GPU."""
    return [torch.cuda.Stream() for _ in range(3)]


class Steps:
    """Steps at one position, each with other ids, so that none gains by what the last one left.

    Making it runs them alone, which also loads their kernels and fills the stream's allocator.
    """

    def __init__(self, network, shape, stream):
        batch, tokens = SHAPES[shape]
        self.stream, self._network = stream, network
        self._turns = torch.randint(1024, (TURNS, batch, tokens), device=network.device)
        self._ids = self._turns[0].clone()
        if tokens == 1:
            self._pages = _step_model.filled_pages(network, batch, CONTEXT, 1)
        else:
            self._pages = Pages(network.config, network.device, batch, (TURNS + 1) * tokens, tokens)
            for ids in self._turns:
                network.append(ids, self._pages)
        self._positions = self._pages.next_positions(tokens)
        self.logits = torch.empty(TURNS, batch * tokens, 1024, device=network.device)
        torch.cuda.synchronize()
        self.launch("eager")
        torch.cuda.synchronize()
        self._alone = self.logits.clone()
        assert self._alone.isfinite().all()
        assert not torch.equal(*self._alone[:2])

    def _step(self):
        pending = self._network.step(self._ids, self._positions, self._pages, self._pages.max_len)
        return self._network.own_logits(pending)

    def prepare(self, mode):
        if mode == "graph":
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, stream=self.stream):
                self._result = self._step()
        self.launch(mode)
        self.check()

    def launch(self, mode):
        with torch.cuda.stream(self.stream):
            for ids, logits in zip(self._turns, self.logits, strict=True):
                self._ids.copy_(ids)
                if mode == "graph":
                    self._graph.replay()
                logits.copy_(self._result if mode == "graph" else self._step())

    def check(self):
        torch.cuda.synchronize()
        assert torch.equal(self.logits, self._alone)
        self.logits.fill_(torch.nan)
        torch.cuda.synchronize()


def mark(stream):
    return stream.record_event(torch.cuda.Event(enable_timing=True))


@pytest.mark.parametrize(
    "shapes",
    [("decode-1", "decode-1"), ("decode-8", "decode-64"), ("prefill", "decode-1")],
    ids="-".join,
)
def test_two_streams_at_once(model, gpu, networks, shapes):
    """Both wait for a gate until all is queued, or the host would feed one after the other."""
    gate, *own = streams()
    both = [Steps(networks(model), *each) for each in zip(shapes, own, strict=True)]
    for mode in ("eager", "graph"):
        for steps in both:
            steps.prepare(mode)
        spans = []
        with holding(sm_groups()[0][:1], gate):
            opened = gate.record_event()
            for steps in both:
                steps.stream.wait_event(opened)
                start = mark(steps.stream)
                steps.launch(mode)
                spans.append((start, mark(steps.stream)))
        for steps in both:
            steps.check()
        for (start, _), (_, end) in zip(spans, reversed(spans), strict=True):
            assert start.elapsed_time(end) > 0, "one stream ended before the other began"


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("is_scattered", [False, True], ids=["packed", "scattered"])
def test_beside_a_kernel_that_holds_half_the_sms(model, gpu, networks, shape, is_scattered):
    """A cluster needs room within one group of SMs, so ours may wait for a scattered holder."""
    other, own, _ = streams()
    steps, waited = Steps(networks(model), shape, own), []
    may_wait = is_scattered and runs_hopper_code() and bs.get_options().backend == "auto"
    for mode in ("eager", "graph"):
        steps.prepare(mode)
        with holding(half_of_the_sms(is_scattered), other):
            steps.launch(mode)
            if not happens(own.query, 0.2 if may_wait else 5):
                waited.append(mode)
        steps.check()
    message = (
        f"{waited} ended only after the holder; the groups have {[*map(len, sm_groups())]} SMs"
    )
    if waited and may_wait:
        pytest.xfail(f"right, but {message}")
    assert not waited, message
