"""The choices that dense layers, experts and the indexer have in common."""

from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.platforms import current_platform

from blockscale.compat._engine_policy import (
    NOT_HOPPER,
    Capability,
    fp4_input_format,
    why_not_fp8_on,
    why_not_in,
    why_not_on,
)


def _gpu() -> Capability:
    capability = current_platform.get_device_capability() if current_platform.is_cuda() else None
    return None if capability is None else (capability.major, capability.minor)


def why_not_here(format: str | None = None) -> str | None:
    """For weights in that format, or for V4's whole layer."""
    return why_not_fp8_on(_gpu()) if format in ("fp8", "mxfp8") else why_not_on(_gpu())


def why_not_the_indexer_here() -> str | None:
    """For its separate kernels. Before Hopper, vLLM has sparse attention only with its own."""
    return None if _gpu() == (9, 0) else NOT_HOPPER


def why_not_in_this_model(dtype: torch.dtype) -> str | None:
    offload = get_current_vllm_config().offload_config
    if offload.uva.cpu_offload_gb > 0 or offload.prefetch.offload_group_size > 0:
        return "weights are offloaded"
    return why_not_in(dtype)


def input_format_for(activations: Any) -> str:
    """Beside FP4 weights, activations become FP8 only where vLLM's key for them asks for that."""
    is_fp8 = activations is not None and activations.dtype == torch.float8_e4m3fn
    return fp4_input_format(_gpu(), is_fp8)
