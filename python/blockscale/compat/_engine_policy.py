"""The reasons to leave a layer alone that hold in both engines."""

import importlib.util
from pathlib import Path

import torch

NOT_HOPPER = "blockscale is known to be faster only on Hopper GPUs"
NO_STAND_IN = "DeepGEMM is not the stand-in"
ONLY_UNDER_RUN = "only `blockscale run` turns these on"
SLOW_BLOCKS = "blockscale would be slower: its fastest FP8 kernel needs blocks of 128 x 128"


def is_among(release: str, tested: tuple[str, ...]) -> bool:
    """0.36 covers 0.36.1+cu130, but not 0.361."""
    return f"{release.partition('+')[0]}.".startswith(tuple(f"{each}." for each in tested))


def why_not_in(dtype: torch.dtype) -> str | None:
    if dtype != torch.bfloat16:
        return f"the model runs in {str(dtype).removeprefix('torch.')}, not bfloat16"
    return None


def has_stand_in() -> bool:
    found = importlib.util.find_spec("deep_gemm")
    return found is not None and Path(found.origin or "").is_relative_to(Path(__file__).parent)
