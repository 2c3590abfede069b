"""Loads the native library.

Its operators take matrices and write into tensors that the caller allocates, so tracing them needs
no shape rules. Codes and one-byte scales travel as uint8: the stable ABI lacks their types. An
integer that may differ between the calls of one compiled graph is a SymInt in their schemas.
"""

import functools
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

_LIBRARY = Path(__file__).with_name("libblockscale_torch.so")
if not _LIBRARY.exists():
    raise ImportError(f"{_LIBRARY} is missing: run ./dev build, or install the package with pip")
torch.ops.load_library(str(_LIBRARY))

ops = torch.ops.blockscale


@functools.cache
def operator(name: str) -> Callable[..., None]:
    """One that writes into its arguments, ready to be traced. Call this at import.

    It adds what the stable ABI cannot do: it tells autograd what was written, and gives a lack of
    memory PyTorch's type.
    """
    torch.library.register_fake(f"blockscale::{name}", lambda *_: None)
    overload = getattr(ops, name).default
    written = tuple(i for i, each in enumerate(overload._schema.arguments) if each.is_write)

    def call(*arguments: object) -> None:
        if torch.compiler.is_compiling():  # which learns from the schema what is written
            overload(*arguments)
            return
        try:
            overload(*arguments)
        except MemoryError as error:
            message = f"{name}: out of memory for temporary values ({error})"
            raise torch.OutOfMemoryError(message) from None
        for each in (arguments[i] for i in written):
            if isinstance(each, Tensor | list):
                increment_version(each)

    return call
