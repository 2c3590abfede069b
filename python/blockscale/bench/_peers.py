"""Finds the other kernel libraries. They are optional, and most compile kernels on first use."""

import dataclasses
import importlib
import importlib.util
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path

import torch

import blockscale as bs
from blockscale.bench import _flash_mla


@dataclasses.dataclass(frozen=True)
class Peer:
    module: str
    weights: str  # the format in which it competes
    library: Callable[[], Path | None] | None = None  # finds a binary to load in place of an import


PEERS = {
    "DeepGEMM": Peer("deep_gemm", "FP8"),
    "Humming": Peer("humming", "FP4"),
    "triton_kernels": Peer("triton_kernels", "FP4"),
    "FlashMLA": Peer("vllm", "attention", _flash_mla.library),
}


def _is_installed(peer: Peer) -> bool:
    if peer.library is not None:
        return peer.library() is not None
    ours = Path(bs.__file__).resolve().parent
    spec = importlib.util.find_spec(peer.module)
    return bool(spec and spec.origin and not Path(spec.origin).resolve().is_relative_to(ours))


def installed() -> list[str]:
    """Imports none of them. `blockscale run` puts our stand-in under DeepGEMM's name."""
    return [name for name, peer in PEERS.items() if _is_installed(peer)]


def can_run_on(device: torch.device) -> bool:
    """The peers are called as is best on Hopper."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)


def _load(peer: Peer) -> str:
    if peer.library is None:
        return str(getattr(importlib.import_module(peer.module), "__version__", "unknown"))
    torch.ops.load_library(str(peer.library()))
    return f"of {peer.module}"


def load(names: Iterable[str]) -> tuple[dict[str, str], dict[str, str]]:
    """The versions of those that import, and the reasons why the others do not."""
    versions, failures = {}, {}
    for name in names:
        try:
            versions[name] = _load(PEERS[name])
        except Exception:
            failures[name] = traceback.format_exc()
    return versions, failures
