"""The choices that the plug-in's parts have in common."""

import logging

from sglang.srt import runtime_context
from sglang.srt.runtime_context import get_exec, get_lora, get_model

from blockscale.compat._engine_policy import Capability

logger = logging.getLogger("sglang.blockscale")

# These fill a checkpoint's shapes and then let each method prepare its layer. Others copy the
# parameters of a prepared model, or prepare them in ways of their own.
_LOAD_FORMATS = (
    "auto",
    "dummy",
    "fastsafetensors",
    "mistral",
    "npcache",
    "pt",
    "runai_streamer",
    "safetensors",
)


def was_given(backend: str) -> bool:
    """By the user. The record of the arguments lacks what SGLang has chosen for itself."""
    return bool(getattr(runtime_context.get_server_args(), backend) != "auto")


def gpu() -> Capability:
    platform = runtime_context.get_platform()
    return divmod(int(platform.device_sm), 10) if platform.is_cuda else None


def why_not_hopper() -> str | None:
    return None if gpu() == (9, 0) else "the plug-in replaces this only on Hopper GPUs"


def why_not_in_this_server() -> str | None:
    offload, model = get_exec().offload, get_model()
    if offload.cpu_offload_gb > 0 or offload.offload_group_size > 0:
        return "weights are offloaded"
    if model.load_format not in _LOAD_FORMATS:
        return f"--load-format {model.load_format} was given"
    if model.weight_cache_mode != "off" or model.is_startup_weight_load_overlap:
        return "weights come from a cache, or arrive after the start"
    return "LoRA is on" if get_lora().enable_lora else None
