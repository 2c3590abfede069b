"""Measures a language model's quality, size and speed."""

import dataclasses
import inspect
import itertools
import math
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

_RUN = 8


@dataclasses.dataclass
class Scores:
    format: str
    perplexity: float
    kl_divergence: float | None  # from the baseline's prediction to this one, in nats a token
    weight_bytes: int
    tokens_per_second: float


def weight_bytes(model: nn.Module) -> int:
    return sum(t.nbytes for t in itertools.chain(model.parameters(), model.buffers()))


def windows(ids: Tensor, context: int) -> list[Tensor]:
    """Each starts on the last token of the one before, so that all but the first are predicted."""
    return [ids[start : start + context + 1] for start in range(0, len(ids) - 1, context)]


@torch.no_grad()
def _logits(model: Any, window: Tensor) -> tuple[Tensor, ...]:
    """In runs of a few tokens, since each run takes several copies in float32."""
    logits: Tensor = model(window[None, :-1].to(model.device), use_cache=False).logits[0]
    return tuple(logits.split(_RUN))


def _sums(model: Any, baseline: Any | None, window: Tensor) -> tuple[float, float]:
    """Of the loss and of the divergence, over one window."""
    loss, divergence = 0.0, 0.0
    others = None if baseline is None or baseline is model else _logits(baseline, window)
    for run, (logits, ids) in enumerate(
        zip(_logits(model, window), window[1:, None].split(_RUN), strict=True)
    ):
        predicted = logits.float().log_softmax(-1)
        loss -= float(predicted.gather(1, ids.to(predicted.device)).double().sum())
        if others is not None:
            expected = others[run].to(predicted.device).float().log_softmax(-1)
            if expected.shape != predicted.shape:
                raise ValueError("the baseline must have the model's vocabulary")
            divergence += float((expected.exp() * (expected - predicted)).sum(-1).double().sum())
    return loss, divergence


def quality(
    model: Any, baseline: Any | None, parts: Iterable[Tensor]
) -> tuple[float, float | None]:
    """Perplexity, and the KL divergence if there is a baseline."""
    sums = [(len(window) - 1, *_sums(model, baseline, window)) for window in parts]
    tokens, loss, divergence = map(sum, zip(*sums, strict=True))
    return math.exp(min(loss / tokens, 700)), None if baseline is None else divergence / tokens


def cache_name(model: Any) -> str:
    """Its name as an argument and in the output, which depends on the release of transformers."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


@torch.no_grad()
def decode_speed(model: Any, prompt: Tensor, steps: int = 32) -> float:
    """Tokens a second for one sequence, after its prompt and two more tokens."""
    tokens, cache, start = prompt[None].to(model.device), None, 0.0
    name = cache_name(model)
    for step in range(-3, steps):
        if step == 0:
            start = time.perf_counter()
        output = model(tokens, use_cache=True, **{name: cache})
        cache = getattr(output, name)
        tokens = tokens.new_tensor([[int(output.logits[0, -1].argmax())]])
    return steps / (time.perf_counter() - start)


def score(
    format: str,
    model: Any,
    baseline: Any | None,
    ids: Tensor,
    context: int,
    track: Callable[[list[Tensor]], Iterable[Tensor]],
) -> Scores:
    perplexity, divergence = quality(model, baseline, track(windows(ids, context)))
    return Scores(
        format, perplexity, divergence, weight_bytes(model), decode_speed(model, ids[:16])
    )
