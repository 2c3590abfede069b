"""The choices that dense layers, experts and the indexer have in common."""

from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.platforms import current_platform

from blockscale.compat._engine_policy import NOT_HOPPER, why_not_in


def why_not_here() -> str | None:
    if current_platform.is_cuda() and current_platform.is_device_capability(90):
        return None
    return NOT_HOPPER


def why_not_in_this_model(dtype: torch.dtype) -> str | None:
    offload = get_current_vllm_config().offload_config
    if offload.uva.cpu_offload_gb > 0 or offload.prefetch.offload_group_size > 0:
        return "weights are offloaded"
    return why_not_in(dtype)


def input_format_for(activations: Any) -> str:
    """Beside FP4 weights, activations become FP8 only where vLLM's key for them asks for that."""
    is_fp8 = activations is not None and activations.dtype == torch.float8_e4m3fn
    return "fastest" if is_fp8 else "bf16"
