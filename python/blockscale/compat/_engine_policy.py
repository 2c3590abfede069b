"""The reasons to leave a layer alone that hold in both engines."""

import importlib.util
from pathlib import Path

import torch

NOT_HOPPER = "blockscale is known to be faster only on Hopper GPUs"
NO_STAND_IN = "DeepGEMM is not the stand-in"
ONLY_UNDER_RUN = "only `blockscale run` turns these on"
SLOW_BLOCKS = "blockscale would be slower: its fastest FP8 kernel needs blocks of 128 x 128"

_OTHER_GPU = "blockscale runs only on Ampere, Ada and Hopper GPUs"
_SLOW_FP8 = "before Hopper, blockscale's FP8 kernels are made for decode, and slower in prefill"

Capability = tuple[int, int] | None  # a GPU's compute capability; None unless it is NVIDIA's
_AMPERE, _HOPPER = (8, 0), (9, 0)


def why_not_on(gpu: Capability) -> str | None:
    """For FP4 weights and V4's whole layer. Ampere and Ada get the portable kernels."""
    return None if gpu is not None and _AMPERE <= gpu <= _HOPPER else _OTHER_GPU


def why_not_fp8_on(gpu: Capability) -> str | None:
    """For FP8 weights, where the engine has a kernel of its own."""
    return why_not_on(gpu) or (None if gpu == _HOPPER else _SLOW_FP8)


def fp4_input_format(gpu: Capability, expects_fp8: bool) -> str:
    """Of the portable kernels, only the one for bfloat16 activations is fast in prefill."""
    return "fastest" if expects_fp8 and gpu == _HOPPER else "bf16"


def tritons_rows(width: int) -> tuple[int, int]:
    """Between these numbers of rows for an FP8 expert of that width, the call goes to Triton.

    vLLM's Triton kernel is up to a tenth faster there, and SGLang's is a fork of it.
    """
    return (12, 48) if width <= 256 else (0, 0)


def in_place_of_triton(kernel: str, width: int) -> str:
    least, most = tritons_rows(width)
    exception = f", except between {least} and {most} rows an expert" if most else ""
    return f"in place of {kernel}{exception}"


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
