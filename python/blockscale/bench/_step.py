"""Times whole steps of the cut-down V4 models. docs/v4.md gives the method."""

import contextlib
import dataclasses
import gc
import statistics
import time
from collections.abc import Callable, Collection, Iterator

import torch

from blockscale.bench import _random_v4, _step_model
from blockscale.bench._runner import floor_us
from blockscale.bench._step_profile import Profile, profile
from blockscale.v4._decoder import Decoder
from blockscale.v4._model import Model
from blockscale.v4._network import Network

_ROUNDS = 3
_PROFILED_STEPS = 4  # of which one completes an entry of ratio 4
_ROUND_STEPS = {"cuda": 16, "cpu": 4}

# Sequences and their context; a context of 0 is a prefill of that many tokens.
_LARGE = ((1, 4096), (8, 4096), (64, 4096), (1, 131072), (8192, 0))
_SHAPES = {"whole": _LARGE, "rank": _LARGE, "tiny": ((1, 512), (8, 512), (1, 4096), (64, 0))}
_NEEDED_BYTES = {"whole": 38 << 30, "rank": 32 << 30}


@dataclasses.dataclass(frozen=True)
class StepCase:
    model: str
    tokens: int
    context: int

    @property
    def title(self) -> str:
        if self.context == 0:
            return f"{self.model}, prefill of {self.tokens}"
        return f"{self.model}, {self.tokens} sequence{'s' * (self.tokens > 1)} at {self.context}"


@dataclasses.dataclass(frozen=True)
class StepResult:
    case: StepCase
    is_finite: bool
    ms: float
    tokens_per_s: float
    floor_bytes: int | None  # arithmetic bounds a prefill, so it has none
    floor_share: float | None  # only on a GPU whose floor is known
    profile: Profile | None = None


def select(device: torch.device, tokens: Collection[int] = (), variant: str = "") -> list[StepCase]:
    """Only Hopper's kernels are fast enough for the large models."""
    is_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9
    models = ["whole", "rank"] if is_hopper and variant != "tiny" else ["tiny"]
    return [
        StepCase(model, *shape)
        for model in models
        for shape in _SHAPES[model]
        if variant in model and (not tokens or shape[0] in tokens)
    ]


def misfit(model: str, device: torch.device) -> str | None:
    """Why the model cannot run there."""
    if model not in _NEEDED_BYTES:
        return None
    gc.collect()
    torch.cuda.empty_cache()
    free, needed = torch.cuda.mem_get_info(device)[0], _NEEDED_BYTES[model]
    return None if free >= needed else f"they need {needed >> 30} GiB, and {free >> 30} are free"


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _seconds(run: Callable[[], object], device: torch.device) -> float:
    _wait(device)
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


class _Decode:
    def __init__(self, network: Network, case: StepCase) -> None:
        self._device = device = network.device
        self._steps = _ROUND_STEPS[device.type]
        room = 2 + _ROUNDS * self._steps + _PROFILED_STEPS
        pages = _step_model.filled_pages(network, case.tokens, case.context, room)
        ids = torch.randint(network.config.vocabulary, (case.tokens,), device=device)
        self.logits, floor_bytes = _step_model.probe(network, pages, ids)
        self.floor_bytes: int | None = floor_bytes
        self._decoder = Decoder(network, pages, self.logits.argmax(1), temperature=0)
        if device.type == "cuda":
            self._decoder.capture()
        self._run(1)  # the first replay uploads the graph

    def _run(self, steps: int) -> None:
        for _ in range(steps):
            self._decoder()
        _wait(self._device)

    def seconds(self) -> float:
        return _seconds(lambda: self._run(self._steps), self._device) / self._steps

    def profile(self) -> Profile:
        return profile(lambda: self._run(_PROFILED_STEPS), _PROFILED_STEPS, self._device)


class _Prefill:
    def __init__(self, network: Network, case: StepCase) -> None:
        self._model, self._device = Model(network), network.device
        self._ids = torch.randint(network.config.vocabulary, (1, case.tokens))
        self.floor_bytes: int | None = None
        self.logits = self._prepared()()

    def _prepared(self) -> Callable[[], torch.Tensor]:
        state = self._model.new_state(*self._ids.shape)
        _wait(self._device)

        def run() -> torch.Tensor:
            logits = self._model(self._ids, state, last_only=True)
            _wait(self._device)
            return logits

        return run

    def seconds(self) -> float:
        return _seconds(self._prepared(), self._device)

    def profile(self) -> Profile:
        return profile(self._prepared(), 1, self._device)


def _timed(case: StepCase, work: _Decode | _Prefill, device: torch.device) -> StepResult:
    seconds = statistics.median(work.seconds() for _ in range(_ROUNDS))
    floor = None if work.floor_bytes is None else floor_us(work.floor_bytes, device)
    share = None if floor is None else floor / 1e6 / seconds
    is_finite = bool(work.logits.isfinite().all())
    rate = case.tokens / seconds
    return StepResult(case, is_finite, seconds * 1e3, rate, work.floor_bytes, share)


def run(cases: list[StepCase], device: torch.device) -> Iterator[StepResult]:
    """Of one model. Each result comes twice: with its time, and later with its profile too.

    Launches may be slower once the profiler has run, so all times are taken first.
    """
    torch.manual_seed(0)
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        network = _step_model.build(_random_v4.MODELS[cases[0].model], device)
        timed = []
        for case in cases:
            work = _Decode(network, case) if case.context else _Prefill(network, case)
            timed.append((work, _timed(case, work, device)))
            yield timed[-1][1]
        for work, result in timed:
            yield dataclasses.replace(result, profile=work.profile())
