"""Decides who runs an expert layer, as it is built: SGLang's own method would pad the weights."""

from typing import Any

from sglang.srt.arg_groups.model_override_base import model_config_of
from sglang.srt.layers.moe.utils import get_moe_a2a_backend, get_moe_runner_backend
from sglang.srt.runtime_context import get_exec, get_parallel

from blockscale.compat._engine_experts import Gating, Scheme
from blockscale.compat._engine_policy import (
    ONLY_UNDER_RUN,
    SLOW_BLOCKS,
    fp4_input_format,
    in_place_of_triton,
    why_not_fp8_on,
    why_not_in,
    why_not_on,
)
from blockscale.compat._engine_report import Verdict
from blockscale.compat._engine_weight import FP8_BLOCK
from blockscale.compat._switches import EXPERTS, switches
from blockscale.compat.sglang._activations import gating_of
from blockscale.compat.sglang._methods import (
    BLOCKS,
    ExpertsMethod,
    Fp8ExpertsMethod,
    GptOssExpertsMethod,
)
from blockscale.compat.sglang._policy import gpu, was_given, why_not_in_this_server

_V4_MXFP4 = Scheme("mxfp4", scales="weight_scale_inv")
_GPT_OSS = Scheme("mxfp4", bias="weight_bias")
_MODELOPT_NVFP4 = Scheme("nvfp4", global_scale="weight_scale_2")
_COMPRESSED_NVFP4 = Scheme(
    "nvfp4", "weight_packed", global_scale="weight_global_scale", divides=True
)
_FP8_SCHEMES = {
    "Fp8MoEMethod": Scheme("fp8", scales="weight_scale_inv"),
    "CompressedTensorsW8A8Fp8MoE": Scheme("fp8"),
}
# Under the others, models route or lay out weights in ways of their own.
_RUNNERS = ("auto", "flashinfer_mxfp4", "marlin", "triton", "triton_kernel")


def runner_for_v4(arguments: Any) -> dict[str, str]:
    """For V4 with NVFP4 experts, SGLang would pick Blackwell's runner and then refuse our GPUs."""
    is_wanted = switches().experts != "" and arguments.moe_runner_backend == "auto"
    if is_wanted and model_config_of(arguments).nvfp4_moe_meta and not why_not_on(gpu()):
        return {"moe_runner_backend": "marlin"}
    return {}


def _scheme_of(stock: Any) -> tuple[Scheme | None, str | None]:
    """And the name of the checkpoint's activation scales, if it has any."""
    name = type(stock).__name__
    fp8 = getattr(stock, "_fp8", stock)  # V4's methods for each runner wrap the FP8 one
    if getattr(fp8, "is_fp4_expert", False):
        return _V4_MXFP4, None
    if name == "Mxfp4MoEMethod":
        return _GPT_OSS, None
    if name == "ModelOptNvFp4FusedMoEMethod":
        return _MODELOPT_NVFP4, "input_scale"
    if name in ("CompressedTensorsW4A16Nvfp4MoE", "CompressedTensorsW4A4Nvfp4MoE"):
        has_scales = getattr(stock, "has_input_global_scale", True)
        return _COMPRESSED_NVFP4, "input_global_scale" if has_scales else None
    return _FP8_SCHEMES.get(name), None


def _why_not_possible(layer: Any, stock: Any, scheme: Scheme, gating: Gating) -> str | None:
    config, moe, format = layer.moe_runner_config, get_exec().moe, scheme.format
    if (runner := get_moe_runner_backend().value) not in _RUNNERS:
        return f"blockscale has no kernel for --moe-runner-backend {runner}"
    if (exchange := get_moe_a2a_backend().value) not in ("none", "deepep"):
        return f"blockscale has no kernel for --moe-a2a-backend {exchange}"
    is_gpt_oss = scheme is _GPT_OSS
    if is_gpt_oss != (gating.gate_up == "interleaved"):
        return "the order of the gate's rows is known only for gpt-oss's own checkpoints"
    if config.apply_router_weight_on_input or config.no_combine:
        return "the routing weights scale the input, or the slots are not summed"
    if layer.with_bias and not is_gpt_oss:
        return "the experts have biases"
    if is_gpt_oss and runner == "flashinfer_mxfp4":
        return "SGLang pads the layer's input for --moe-runner-backend flashinfer_mxfp4"
    if format == "nvfp4" and not getattr(
        getattr(stock, "quant_config", None), "is_checkpoint_nvfp4_serialized", True
    ):
        return "SGLang quantizes the weights as it loads them"
    if moe.kt_weight_path or moe.enable_paged_experts or get_parallel().dwdp_size > 1:
        return "SGLang moves the experts between memories"
    block = BLOCKS[format]
    is_whole = is_gpt_oss or layer.intermediate_size_per_partition % block == 0
    if not is_whole or layer.hidden_size % block:
        return f"a shard's sizes are no multiples of {block}"
    return None


def _why_not_fp8(layer: Any, stock: Any) -> str | None:
    if not switches().is_under_run:
        return ONLY_UNDER_RUN
    if tuple(stock.weight_block_size or ()) != FP8_BLOCK or getattr(stock, "use_mxfp8", False):
        return SLOW_BLOCKS
    if not getattr(getattr(stock, "quant_config", None), "is_checkpoint_fp8_serialized", True):
        return "SGLang quantizes the weights as it loads them"
    is_triton = get_moe_runner_backend().value in ("auto", "triton")
    if not is_triton or not get_moe_a2a_backend().is_none() or layer.moe_ep_size > 1:
        return "blockscale is known to be faster only than Triton, without expert parallelism"
    return why_not_fp8_on(gpu())


def _why_not_wanted(layer: Any, format: str) -> str | None:
    if switches().experts == "":
        return f"{EXPERTS} is empty"
    if switches().experts and format != "fp8":
        return None
    if was_given("moe_runner_backend"):
        return "--moe-runner-backend was given"
    if get_exec().moe.elastic_ep_backend is not None:
        return "expert parallelism is elastic"
    return why_not_on(gpu()) or why_not_in(layer.params_dtype) or why_not_in_this_server()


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
    what, is_fp4 = f"experts {scheme.format.upper()}", scheme.format != "fp8"
    config = layer.moe_runner_config
    if (gating := gating_of(config)) is None:
        why = f"blockscale has no kernel for this form of {config.activation}"
        return _leave(stock, what, why, is_fp4)
    if reason := (
        _why_not_wanted(layer, scheme.format)
        or (None if is_fp4 else _why_not_fp8(layer, holder))
        or _why_not_possible(layer, holder, scheme, gating)
    ):
        return _leave(stock, what, reason, is_fp4)
    if not is_fp4:
        why = in_place_of_triton("Triton", layer.intermediate_size_per_partition)
        return Fp8ExpertsMethod(scheme, gating, stock), Verdict(what, True, why)
    layer.scheme = None  # or the loader would follow it
    # V4 was trained with FP8 activations beside its experts.
    input_format = switches().experts or fp4_input_format(gpu(), scheme is _V4_MXFP4)
    ours = GptOssExpertsMethod if scheme is _GPT_OSS else ExpertsMethod
    method = ours(scheme, gating, input_format, input_scale)
    return method, Verdict(what, True, f"in place of {name}")
