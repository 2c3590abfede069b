"""Decides who runs an expert layer, as it is built: vLLM's own method would pad the weights."""

from collections.abc import Callable
from typing import Any

from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.quantization.online.requantization import (
    skip_checkpoint_backend_selection,
)

from blockscale.compat._engine_experts import Scheme
from blockscale.compat._engine_policy import ONLY_UNDER_RUN, SLOW_BLOCKS, in_place_of_triton
from blockscale.compat._engine_report import Verdict
from blockscale.compat._engine_weight import FP8_BLOCK
from blockscale.compat._switches import switches
from blockscale.compat.vllm._activations import gating_of
from blockscale.compat.vllm._methods import (
    ExpertsMethod,
    Fp8ExpertsMethod,
    GptOssExpertsMethod,
)
from blockscale.compat.vllm._policy import input_format_for, why_not_here, why_not_in_this_model

_GPT_OSS = "GptOssMxfp4MoEMethod"
_SCHEMES = {
    "Mxfp4MoEMethod": Scheme("mxfp4"),
    "MarlinMxfp4MoEMethod": Scheme("mxfp4"),  # DeepSeek-V4's, on Hopper and Ampere
    _GPT_OSS: Scheme("mxfp4"),
    "ModelOptNvFp4FusedMoE": Scheme("nvfp4", global_scale="weight_scale_2"),
    "PackedMxfp4MoEMethod": Scheme("mxfp4", "weight_packed"),
    "CompressedTensorsW4A8Mxfp4MoEMethod": Scheme("mxfp4", "weight_packed"),
    "CompressedTensorsW4A4Mxfp4MoEMethod": Scheme("mxfp4", "weight_packed"),
    "CompressedTensorsW4A4Nvfp4MoEMethod": Scheme(
        "nvfp4", "weight_packed", global_scale="weight_global_scale", divides=True
    ),
    "Fp8MoEMethod": Scheme("fp8", scales="weight_scale_inv"),
    "CompressedTensorsW8A8Fp8MoEMethod": Scheme("fp8"),
}
_WIDTH_MULTIPLES = {"nvfp4": 16, "mxfp4": 32, "fp8": 128}
_EXCHANGES = ("allgather_reducescatter", "deepep_high_throughput", "deepep_low_latency")


def _why_not_possible(layer: Any, stock: Any, format: str) -> str | None:
    moe = layer.moe_config
    parallel = moe.moe_parallel_config
    if parallel.use_all2all_kernels and parallel.all2all_backend not in _EXCHANGES:
        return f"blockscale has no kernel for --all2all-backend {parallel.all2all_backend}"
    if (gating := gating_of(layer)) is None:
        return f"blockscale has no kernel for this form of {layer.activation.value}"
    is_gpt_oss = type(stock).__name__ == _GPT_OSS
    if is_gpt_oss != (gating.gate_up == "interleaved"):
        return "the order of the gate's rows is known only for gpt-oss's own checkpoints"
    if layer.apply_router_weight_on_input:
        return "the routing weights scale the input"
    if moe.is_lora_enabled:
        return "LoRA is on"
    if get_current_vllm_config().parallel_config.enable_elastic_ep:
        return "expert parallelism is elastic"
    if type(layer).__name__ not in ("RoutedExperts", "GptOssRoutedExperts"):
        return f"the model has a layer of its own, {type(layer).__name__}"
    if format == "fp8" and tuple(stock.weight_block_size or ()) != FP8_BLOCK:
        return SLOW_BLOCKS
    multiple = _WIDTH_MULTIPLES[format]
    is_whole = is_gpt_oss or moe.intermediate_size_per_partition % multiple == 0
    if not is_whole or moe.hidden_dim % multiple:
        return f"a shard's sizes are no multiples of {multiple}"
    return None


def _why_not_wanted(layer: Any, format: str) -> str | None:
    if switches().experts == "":
        return "BLOCKSCALE_EXPERTS is empty"
    if switches().experts and format != "fp8":
        return None
    if not switches().is_under_run:
        return ONLY_UNDER_RUN
    if layer.moe_config.moe_backend != "auto":
        return "--moe-backend was given"
    return why_not_here(format) or why_not_in_this_model(layer.params_dtype)


def _named_like(stock: Any, ours: type[ExpertsMethod]) -> Any:
    """vLLM's loader goes by the name of the method's class."""
    return type(type(stock).__name__, (ours,), {"__module__": __name__})


def _choose_for_fp8(layer: Any, stock: Any, scheme: Scheme) -> tuple[Any, Verdict]:
    """`stock` has chosen its kernel. With an exchange of tokens, all ranks would have to agree."""
    kernel, parallel = stock.experts_cls.__name__, layer.moe_config.moe_parallel_config
    if kernel != "TritonExperts" or parallel.dp_size > 1 or parallel.use_ep:
        why = f"blockscale is not known to be faster than {kernel} in this layout"
        return stock, Verdict("experts FP8", False, why)
    why = in_place_of_triton(kernel, layer.moe_config.intermediate_size_per_partition)
    method = _named_like(stock, Fp8ExpertsMethod)(layer, stock, scheme, "fp8")
    return method, Verdict("experts FP8", True, why)


def choose_method(layer: Any, choose_stock: Callable[[], Any]) -> tuple[Any, Verdict]:
    """Ours, unless there is a reason not to."""
    with skip_checkpoint_backend_selection():
        stock = choose_stock()
    name = type(stock).__name__
    if (scheme := _SCHEMES.get(name)) is None:
        why = "not quantized" if "Unquantized" in name else f"blockscale has no kernel for {name}"
        return choose_stock(), Verdict("experts", False, why)
    format = scheme.format
    what = f"experts {format.upper()}"
    if reason := _why_not_wanted(layer, format) or _why_not_possible(layer, stock, format):
        return choose_stock(), Verdict(what, False, reason)
    if format == "fp8":
        return _choose_for_fp8(layer, choose_stock(), scheme)
    input_format = switches().experts or input_format_for(getattr(stock, "activation_key", None))
    ours = GptOssExpertsMethod if name == _GPT_OSS else ExpertsMethod
    method = _named_like(stock, ours)(layer, stock, scheme, input_format)
    return method, Verdict(what, True, "in place of vLLM's own")
