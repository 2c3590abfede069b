"""The choices that dense layers, experts and the indexer have in common."""

from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.platforms import current_platform

ONLY_UNDER_RUN = "only `blockscale run` turns these on"
SLOW_BLOCKS = "blockscale would be slower: its fast FP8 kernel needs blocks of 128 x 128"


def why_not_here() -> str | None:
    if current_platform.is_cuda() and current_platform.is_device_capability(90):
        return None
    return "blockscale is known to be faster only on Hopper GPUs"


def why_not_in_this_model(dtype: torch.dtype) -> str | None:
    offload = get_current_vllm_config().offload_config
    if offload.uva.cpu_offload_gb > 0 or offload.prefetch.offload_group_size > 0:
        return "weights are offloaded"
    if dtype != torch.bfloat16:
        return f"the model runs in {str(dtype).removeprefix('torch.')}, not bfloat16"
    return None


def input_format_for(activations: Any) -> str:
    """Beside FP4 weights, activations become FP8 only where vLLM's key for them asks for that."""
    is_fp8 = activations is not None and activations.dtype == torch.float8_e4m3fn
    return "fastest" if is_fp8 else "bf16"
