"""Finds the other kernel libraries. They are optional, and compile their kernels on first use."""

import dataclasses
import importlib
import importlib.util
import traceback
from collections.abc import Iterable
from pathlib import Path

import torch

import blockscale as bs


@dataclasses.dataclass(frozen=True)
class Peer:
    module: str
    weights: str  # the format in which it competes


PEERS = {
    "DeepGEMM": Peer("deep_gemm", "FP8"),
    "Humming": Peer("humming", "FP4"),
    "triton_kernels": Peer("triton_kernels", "FP4"),
}


def installed() -> list[str]:
    """Imports none of them. `blockscale run` puts our stand-in under DeepGEMM's name."""
    ours = Path(bs.__file__).resolve().parent
    specs = {name: importlib.util.find_spec(peer.module) for name, peer in PEERS.items()}
    return [
        name
        for name, spec in specs.items()
        if spec and spec.origin and not Path(spec.origin).resolve().is_relative_to(ours)
    ]


def can_run_on(device: torch.device) -> bool:
    """The peers are called as is best on Hopper."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)


def load(names: Iterable[str]) -> tuple[dict[str, str], dict[str, str]]:
    """The versions of those that import, and the reasons why the others do not."""
    versions, failures = {}, {}
    for name in names:
        try:
            module = importlib.import_module(PEERS[name].module)
            versions[name] = str(getattr(module, "__version__", "unknown"))
        except Exception:
            failures[name] = traceback.format_exc()
    return versions, failures
