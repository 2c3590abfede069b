"""Process-wide options, and facts about this build."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from blockscale._checks import bad, check_choice
from blockscale._native import ops

_KEEP: Any = object()


class Options(dict[str, Any]):
    """A copy of the options, by key or by attribute. `set_options(**copy)` restores them."""

    __module__ = "blockscale"  # as pickles name it

    @property
    def backend(self) -> str:
        return str(self["backend"])

    @property
    def batch_invariant(self) -> bool:
        return bool(self["batch_invariant"])

    @property
    def num_sms(self) -> int | None:
        count: int | None = self["num_sms"]
        return count


def _read(*, defaults: bool) -> Options:
    portable, batch_invariant, num_sms = ops.get_options(defaults)
    return Options(
        backend="portable" if portable else "auto",
        batch_invariant=bool(batch_invariant),
        num_sms=num_sms or None,
    )


def get_options() -> Options:
    return _read(defaults=False)


def set_options(
    backend: str = _KEEP, batch_invariant: bool = _KEEP, num_sms: int | None = _KEEP
) -> None:
    """Changes the options that are named, for all threads. With none, restores the defaults.

    backend: "auto", or "portable" for kernels without Hopper or x86 vector instructions.
    batch_invariant: a row's bits then depend on no other row, nor on `num_sms`.
    num_sms: the most SMs that a matrix product occupies, or None for all.
    """
    given = {"backend": backend, "batch_invariant": batch_invariant, "num_sms": num_sms}
    changes = {name: value for name, value in given.items() if value is not _KEEP}
    new = changes if len(changes) == len(given) else _read(defaults=not changes) | changes
    _write(**new)


def _write(backend: Any, batch_invariant: Any, num_sms: Any) -> None:
    check_choice("set_options", "backend", backend, ("auto", "portable"))
    check_choice("set_options", "batch_invariant", batch_invariant, (False, True))
    if num_sms is not None and (type(num_sms) is not int or not 0 < num_sms < 1 << 31):
        raise bad("set_options", "num_sms", "be a positive integer or None", num_sms)
    ops.set_options(backend == "portable", bool(batch_invariant), num_sms or 0)


@contextlib.contextmanager
def options(
    backend: str = _KEEP, batch_invariant: bool = _KEEP, num_sms: int | None = _KEEP
) -> Iterator[None]:
    """Changes the options that are named, and restores all of them at the end of the block."""
    saved = get_options()
    set_options(saved.backend if backend is _KEEP else backend, batch_invariant, num_sms)
    try:
        yield
    finally:
        set_options(**saved)


@dataclasses.dataclass(frozen=True)
class BuildInfo:
    __module__ = "blockscale"  # as pickles name it

    has_cuda: bool
    cpu_instruction_set: str


def build_info() -> BuildInfo:
    """Whether CUDA kernels are built in, and which CPU kernels the current options select."""
    return BuildInfo(ops.built_with_cuda(), ops.cpu_instruction_set())


def uses_hopper_kernels(device: torch.device | str) -> bool:
    """Whether calls on that device run them, in this build and under the current options."""
    is_gpu = torch.device(device).type == "cuda"
    is_hopper = is_gpu and torch.cuda.get_device_capability(device) == (9, 0)
    return is_hopper and ops.built_for_hopper() and get_options().backend == "auto"
