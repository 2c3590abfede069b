"""Decides who runs an expert layer, as it is built: SGLang's own method would pad the weights."""

from typing import Any

from sglang.srt.arg_groups.model_override_base import model_config_of
from sglang.srt.layers.moe.utils import get_moe_a2a_backend, get_moe_runner_backend
from sglang.srt.runtime_context import get_exec, get_parallel

from blockscale.compat._engine_experts import Scheme
from blockscale.compat._engine_policy import why_not_in
from blockscale.compat._engine_report import Verdict
from blockscale.compat._switches import EXPERTS, switches
from blockscale.compat.sglang._methods import BLOCKS, ExpertsMethod
from blockscale.compat.sglang._policy import was_given, why_not_here, why_not_in_this_server

_V4_MXFP4 = Scheme("mxfp4", scales="weight_scale_inv")
_MODELOPT_NVFP4 = Scheme("nvfp4", global_scale="weight_scale_2")
_COMPRESSED_NVFP4 = Scheme(
    "nvfp4", "weight_packed", global_scale="weight_global_scale", divides=True
)
# Under the others, models route or lay out weights in ways of their own.
_RUNNERS = ("auto", "flashinfer_mxfp4", "marlin", "triton")


def runner_for_v4(arguments: Any, hf_config: Any) -> dict[str, str]:
    """For V4 with NVFP4 experts, SGLang would pick Blackwell's runner and then refuse Hopper."""
    is_wanted = switches().experts != "" and arguments.moe_runner_backend == "auto"
    if is_wanted and model_config_of(arguments).nvfp4_moe_meta and not why_not_here():
        return {"moe_runner_backend": "marlin"}
    return {}


def _scheme_of(stock: Any) -> tuple[Scheme | None, str | None]:
    """And the name of the checkpoint's activation scales, if it has any."""
    name = type(stock).__name__
    fp8 = getattr(stock, "_fp8", stock)  # V4's methods for each runner wrap the FP8 one
    if getattr(fp8, "is_fp4_expert", False):
        return _V4_MXFP4, None
    if name == "ModelOptNvFp4FusedMoEMethod":
        return _MODELOPT_NVFP4, "input_scale"
    if name in ("CompressedTensorsW4A16Nvfp4MoE", "CompressedTensorsW4A4Nvfp4MoE"):
        has_scales = getattr(stock, "has_input_global_scale", True)
        return _COMPRESSED_NVFP4, "input_global_scale" if has_scales else None
    return None, None


def _why_not_possible(layer: Any, stock: Any, format: str) -> str | None:
    config, moe = layer.moe_runner_config, get_exec().moe
    if (runner := get_moe_runner_backend().value) not in _RUNNERS:
        return f"blockscale has no kernel for --moe-runner-backend {runner}"
    if (exchange := get_moe_a2a_backend().value) not in ("none", "deepep"):
        return f"blockscale has no kernel for --moe-a2a-backend {exchange}"
    is_plain = (config.gemm1_alpha, config.gemm1_beta, config.gemm1_clamp_limit) == (None,) * 3
    if config.activation != "silu" or not config.is_gated or not is_plain:
        return "the activation is other than DeepSeek's SwiGLU"
    if config.apply_router_weight_on_input or config.no_combine:
        return "the routing weights scale the input, or the slots are not summed"
    if layer.with_bias:
        return "the experts have biases"
    if format == "nvfp4" and not getattr(
        getattr(stock, "quant_config", None), "is_checkpoint_nvfp4_serialized", True
    ):
        return "SGLang quantizes the weights as it loads them"
    if moe.kt_weight_path or moe.enable_paged_experts or get_parallel().dwdp_size > 1:
        return "SGLang moves the experts between memories"
    block = BLOCKS[format]
    if layer.intermediate_size_per_partition % block or layer.hidden_size % block:
        return f"a shard's sizes are no multiples of {block}"
    return None


def _why_not_wanted(layer: Any) -> str | None:
    if switches().experts is not None:
        return None if switches().experts else f"{EXPERTS} is empty"
    if was_given("moe_runner_backend"):
        return "--moe-runner-backend was given"
    if get_exec().moe.elastic_ep_backend is not None:
        return "expert parallelism is elastic"
    return why_not_here() or why_not_in(layer.params_dtype) or why_not_in_this_server()


def _leave(stock: Any, what: str, why: str, is_fp4: bool) -> tuple[Any, Verdict]:
    if is_fp4 and switches().experts:
        raise NotImplementedError(f"blockscale: {why}; unset {EXPERTS}")
    return stock, Verdict(what, False, why)


def choose_method(layer: Any, stock: Any) -> tuple[Any, Verdict]:
    """Ours, unless there is a reason not to. If the variable asks for ours, that is an error."""
    holder = layer.scheme or stock  # compressed-tensors' one method has a scheme for each format
    name = type(holder).__name__
    scheme, input_scale = _scheme_of(holder)
    if stock is None or "Unquantized" in name:
        return stock, Verdict("experts", False, "not quantized")
    if scheme is None:
        why = f"blockscale has no kernel for {name}"
        return _leave(stock, "experts", why, "fp4" in name.lower())
    what = f"experts {scheme.format.upper()}"
    if reason := _why_not_wanted(layer) or _why_not_possible(layer, holder, scheme.format):
        return _leave(stock, what, reason, True)
    layer.scheme = None  # or the loader would follow it
    # V4 was trained with FP8 activations beside its experts.
    input_format = switches().experts or ("fastest" if scheme is _V4_MXFP4 else "bf16")
    method = ExpertsMethod(scheme, input_format, input_scale)
    return method, Verdict(what, True, f"in place of {name}")
