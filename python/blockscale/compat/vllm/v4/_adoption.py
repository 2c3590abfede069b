"""Builds one of vLLM's V4 models, and takes over its decoder layers unless there is a reason."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.warmup.jit_warmup import JitWarmupRegistry
from vllm.models.deepseek_v4.nvidia.model import DeepseekV4DecoderLayer

from blockscale.compat._engine_report import Verdict
from blockscale.compat.vllm._dense import is_block_fp8
from blockscale.compat.vllm.v4._choice import why_not_whole
from blockscale.compat.vllm.v4._decoder import Decoder
from blockscale.compat.vllm.v4._weights import is_plain


def _why_not_these_weights(layers: list[Any]) -> str | None:
    for layer in layers:
        for name, module in layer.named_modules():
            if isinstance(module, LinearBase) and not (
                is_block_fp8(module) or (hasattr(module, "weight") and is_plain(module))
            ):
                return f"{name} is neither bfloat16 nor FP8 in blocks of 128 x 128"
    return None


def adopt(model: Any, config: Any, build: Callable[[], None]) -> list[Decoder]:
    """`build` initializes the model. The result is empty if vLLM keeps the layers."""
    if why_not_whole(config) is not None:
        build()
        return []
    with JitWarmupRegistry(config).activate():  # takes the kernels that vLLM would compile
        build()
    layers = [module for module in model.modules() if isinstance(module, DeepseekV4DecoderLayer)]
    if why := _why_not_these_weights(layers):
        for layer in layers:
            layer.blockscale_layer = Verdict("V4 layers", False, why)
        return []
    return [Decoder(layer, config) for layer in layers]


def borrow(decoders: list[Decoder]) -> None:
    """After each load or reload. From then on nothing writes the weights, as a layer assumes."""
    for decoder in decoders:
        decoder.borrow()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
