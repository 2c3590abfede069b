"""Loads the native library.

Its operators take matrices and write into tensors that the caller allocates, so tracing them needs
no shape rules. Codes and one-byte scales travel as uint8: the stable ABI lacks their types.
"""

import functools
from collections.abc import Callable
from pathlib import Path

import torch

_LIBRARY = Path(__file__).with_name("libblockscale_torch.so")
if not _LIBRARY.exists():
    raise ImportError(f"{_LIBRARY} is missing: run ./dev build, or install the package with pip")
torch.ops.load_library(str(_LIBRARY))

ops = torch.ops.blockscale


@functools.cache
def operator(name: str) -> Callable[..., None]:
    """One that writes into its arguments, ready to be traced. Call this at import."""
    torch.library.register_fake(f"blockscale::{name}", lambda *_: None)
    overload: Callable[..., None] = getattr(ops, name).default
    return overload
