"""DeepSeek-V4 on `bs.v4.Layer`, as a model in vLLM's registry.

vLLM's modules still hold, load and reload the weights, and declare the caches. Only what they
compute is replaced.
"""

from vllm import ModelRegistry

from blockscale.compat.vllm.v4._choice import why_not_in_this_process

_MODELS = {
    "DeepseekV4ForCausalLM": "_model:DeepseekV4ForCausalLM",
    "DeepSeekV4MTPModel": "_mtp:DeepSeekV4MTP",
}


def register_models() -> None:
    if why_not_in_this_process() is None:
        for architecture, name in _MODELS.items():
            ModelRegistry.register_model(architecture, f"{__name__}.{name}")
