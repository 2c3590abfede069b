"""Runs a model on some text, to learn what inputs each column of each weight gets."""

import contextlib
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from blockscale.checkpoint._calibrated import Inputs
from blockscale.hf._originals import (
    ExpertValues,
    activated,
    expert_sizes,
    has_plain_experts,
    is_experts,
    is_unrouted,
    read_expert,
)

_WINDOW = 512
_WINDOWS_A_PASS = 16
# Few tokens miss columns that others need. So this many more are counted, with all columns alike.
_PRIOR_TOKENS = 2

Track = Callable[[list[Any]], Iterable[Any]]
# A layer's number of experts, and what reads one of them.
ExpertReader = tuple[int, Callable[[int], ExpertValues]]
_Key = tuple[str, int, bool]  # a layer, an expert or 0, and whether it is that one's down


class Observations:
    """Each matrix's inputs and their squares, summed over the tokens."""

    def __init__(self, tokens: int = 0) -> None:
        self.tokens = tokens
        self._sums: dict[_Key, tuple[Tensor, int]] = {}
        self._spare = torch.empty(2, 0)

    def add(self, key: _Key, x: Tensor) -> None:
        x = x.reshape(-1, x.shape[-1])
        norms = torch.linalg.vector_norm(x, dim=0, dtype=torch.float32)
        sums, count = self._sums.get(key) or (self._zeros(x.shape[1]), 0)
        sums += torch.stack([x.sum(0, dtype=torch.float32), norms.square()]).cpu()
        if not sums.sum().isfinite():
            raise ValueError(f"{key[0]}: calibration gives it inputs that overflow, or NaN")
        self._sums[key] = sums, count + len(x)

    def _zeros(self, columns: int) -> Tensor:
        """Allocated one by one, they would lie between freed activations and bloat the heap."""
        if self._spare.shape[1] < columns:
            self._spare = torch.empty(2, max(columns, 1 << 22), dtype=torch.float32, device="cpu")
        sums, self._spare = self._spare.tensor_split([columns], 1)
        return sums.zero_()

    def of_linear(self, layer: str) -> Inputs | None:
        return self._of((layer, 0, False))

    def of_expert(self, layer: str, expert: int) -> tuple[Inputs | None, Inputs | None]:
        """For gate and up, and for down."""
        return self._of((layer, expert, False)), self._of((layer, expert, True))

    def unreached(self, model: nn.Module, layers: Iterable[str]) -> list[str]:
        """Of `layers` and their experts, if there was a calibration."""
        names = []
        for layer in layers if self.tokens > 0 else ():
            module = model.get_submodule(layer)
            for expert in range(expert_sizes(module)[0] if is_experts(module) else 1):
                if self._of((layer, expert, False)) is None:
                    names.append(f"{layer}.{expert}" if is_experts(module) else layer)
        return names

    def _of(self, key: _Key) -> Inputs | None:
        """None where nothing but zeros arrived."""
        if key not in self._sums:
            return None
        (sums, squares), count = self._sums[key]
        if (unit := squares.mean()) == 0:
            return None
        return Inputs(sums / unit.sqrt() / count**0.5, squares / unit + _PRIOR_TOKENS / count)


def calibration_windows(model: Any, ids: Tensor, tokens: int) -> Tensor:
    """About that many of `ids`, in rows that are spread evenly over them."""
    if model.main_input_name != "input_ids" or model.config.is_encoder_decoder:
        name = type(model).__name__
        raise ValueError(f"calibration needs a model that runs on one text alone, got {name}")
    longest = getattr(model.config.get_text_config(), "max_position_embeddings", None) or _WINDOW
    length = min(_WINDOW, longest, len(ids), tokens)
    count = min(-(len(ids) // -length), tokens // length)
    starts = [(len(ids) - length) * i // max(count - 1, 1) for i in range(count)]
    return torch.stack([ids[start : start + length] for start in starts]).long()


def calibrate_model(
    model: nn.Module, layers: Collection[str], windows: Tensor, track: Track
) -> Observations:
    """One that is in memory."""
    experts = {
        name: (expert_sizes(module)[0], partial(read_expert, module))
        for name, module in model.named_modules()
        if has_plain_experts(module) and not module.get_parameter("down_proj").is_meta
    }
    return calibrate(model, layers, experts, windows, track)


@torch.no_grad()
def calibrate(
    model: Any,
    layers: Collection[str],
    experts: Mapping[str, ExpertReader],
    windows: Tensor,
    track: Track,
) -> Observations:
    """It observes `layers`, runs `experts` itself, and leaves the model as it was."""
    seen = Observations(windows.numel())
    passes = windows.split(_WINDOWS_A_PASS)
    progress = iter(track([*layers] * len(passes)))
    parameters = inspect.signature(model.forward).parameters
    options = {k: v for k, v in (("use_cache", False), ("logits_to_keep", 1)) if k in parameters}

    def observe(name: str, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        next(progress, None)
        if not is_experts(module):
            seen.add((name, 0, False), inputs[0])

    with contextlib.ExitStack() as undo:
        undo.callback(getattr(progress, "close", lambda: None))
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        model.eval()
        for name in layers:
            hook = partial(observe, name)
            undo.enter_context(model.get_submodule(name).register_forward_pre_hook(hook))
        for name, reader in experts.items():
            module = model.get_submodule(name)
            run = _run_unrouted if is_unrouted(module) else _run_routed
            forward = partial(run, partial(_run_expert, seen, name, module), reader)
            undo.enter_context(_replacing_forward(module, forward))
        for batch in passes:
            model(batch.to(model.device), **options)
    return seen


@contextlib.contextmanager
def _replacing_forward(module: nn.Module, forward: Callable[..., Tensor]) -> Iterator[None]:
    # Where accelerate's hooks have wrapped forward, they call this one.
    method = "_old_forward" if hasattr(module, "_old_forward") else "forward"
    own = vars(module).get(method)
    setattr(module, method, forward)
    try:
        yield
    finally:
        delattr(module, method)
        if own is not None:
            setattr(module, method, own)


def _run_expert(
    seen: Observations,
    layer: str,
    module: nn.Module,
    expert: int,
    values: ExpertValues,
    x: Tensor,
    shares: Tensor,
) -> Tensor:
    """A token's error counts with the share that the router gave this expert."""
    *first, down = (
        partial(linear, weight=w.to(x).contiguous(), bias=None if bias is None else bias.to(x))
        for w, bias in zip(*values, strict=True)
    )
    h = activated(module, *(product(x) for product in first))
    seen.add((layer, expert, False), x * shares)
    seen.add((layer, expert, True), h * shares)
    return down(h) * shares


def _run_routed(
    run: Callable[..., Tensor],
    reader: ExpertReader,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    (count, read), y = reader, torch.zeros_like(hidden_states, dtype=torch.float32)
    for expert in (e for e in top_k_index.unique().tolist() if 0 <= e < count):
        tokens, slots = torch.where(top_k_index == expert)
        shares = top_k_weights[tokens, slots, None].float()
        y.index_add_(0, tokens, run(expert, read(expert), hidden_states[tokens], shares))
    return y.to(hidden_states.dtype)


def _run_unrouted(
    run: Callable[..., Tensor], reader: ExpertReader, hidden_states: Tensor
) -> Tensor:
    """Each expert is given all tokens, scaled by their shares already. Zeros stay zeros."""
    (count, read), y = reader, torch.zeros_like(hidden_states)
    for expert, (x, out) in enumerate(zip(hidden_states.chunk(count), y.chunk(count), strict=True)):
        if (is_routed := x.any(1)).any():
            out[is_routed] = run(expert, read(expert), x[is_routed], x.new_ones(()))
    return y
