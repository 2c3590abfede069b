"""The plug-in for SGLang. It stands where the Triton runner would, on the standard dispatcher."""

import functools
import inspect
import logging
from typing import Any
from unittest import mock

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.layers.moe.topk import TopKOutputChecker
from sglang.srt.layers.moe.utils import get_moe_a2a_backend, get_moe_runner_backend
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.utils import set_weight_attrs

from blockscale import SwiGLU
from blockscale.compat._engine_experts import EngineExperts, Scheme

_V4_MXFP4 = Scheme("mxfp4", scales="weight_scale_inv")
_MODELOPT_NVFP4 = Scheme("nvfp4", global_scale="weight_scale_2")
# Under the others, SGLang routes or lays out weights in ways of their own.
_RUNNERS = ("auto", "marlin", "triton")

_build_layer = FusedMoE.__init__


def _not_run(what: str) -> NotImplementedError:
    return NotImplementedError(
        f"blockscale: the plug-in does not run {what}; unset BLOCKSCALE_EXPERTS"
    )


class _Method(FusedMoEMethodBase):
    def __init__(self, scheme: Scheme, input_format: str) -> None:
        self._scheme = scheme
        self._experts = EngineExperts(scheme, input_format)

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        scheme, width = self._scheme, intermediate_size_per_partition
        block, scale_type = (
            (32, torch.float8_e8m0fnu) if scheme.format == "mxfp4" else (16, torch.float8_e4m3fn)
        )
        if attributes.get("with_bias"):
            raise _not_run("SGLang's experts with biases")
        if width % block != 0:
            raise _not_run(f"shards of {width} channels, which split a block of {block}")

        def add(name: str, values: torch.Tensor, **own: Any) -> None:
            layer.register_parameter(name, torch.nn.Parameter(values, requires_grad=False))
            set_weight_attrs(getattr(layer, name), attributes | own)

        for name, rows, columns, parts in (
            ("w13", 2 * width, hidden_size, (2,)),
            ("w2", hidden_size, width, ()),
        ):
            add(
                f"{name}_weight",
                torch.zeros(
                    num_experts,
                    rows,
                    columns // 2,
                    dtype=torch.int8 if scheme.format == "mxfp4" else torch.uint8,
                ),
            )
            scales = torch.zeros(num_experts, rows, columns // block, dtype=torch.uint8)
            add(f"{name}_{scheme.scales}", scales.view(scale_type), quant_method="block")
            if scheme.global_scale is not None:
                add(
                    f"{name}_{scheme.global_scale}",
                    torch.ones(num_experts, *parts, dtype=torch.float32),
                    quant_method="tensor",
                )
                # Only loaded: activations are not quantized to NVFP4.
                add(f"{name}_input_scale", torch.ones(num_experts, dtype=torch.float32))

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        config = moe_runner_config
        is_plain = (config.gemm1_alpha, config.gemm1_beta, config.gemm1_clamp_limit) == (None,) * 3
        if config.activation != "silu" or not config.is_gated or not is_plain:
            raise _not_run("activations other than DeepSeek's SwiGLU")
        if config.apply_router_weight_on_input or config.no_combine:
            raise _not_run("routing weights that scale the input, or slots that are not summed")
        self._activation = SwiGLU(config.swiglu_limit or None)

    def process_weights_after_loading(self, layer: Any) -> None:
        self._experts.pack(layer)

    def restore_weights_before_loading(self, layer: Any) -> None:
        self._experts.unpack(layer)

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        routing = dispatch_output.topk_output
        if not TopKOutputChecker.format_is_standard(routing):
            raise _not_run(f"routing in the format {routing.format}")
        is_scaled = layer.should_fuse_routed_scaling_factor_in_topk
        scale = None if is_scaled else layer.moe_runner_config.routed_scaling_factor
        y = self._experts.run(
            layer,
            dispatch_output.hidden_states,
            routing.topk_weights,
            routing.topk_ids,
            self._activation,
            scale=1.0 if scale is None else scale,
        )
        return StandardCombineInput(hidden_states=y)


def _scheme_of(stock: Any) -> Scheme | None:
    """V4's methods for each runner wrap the FP8 one."""
    if getattr(getattr(stock, "_fp8", stock), "is_fp4_expert", False):
        return _V4_MXFP4
    return _MODELOPT_NVFP4 if type(stock).__name__ == "ModelOptNvFp4FusedMoEMethod" else None


def _replace_method(layer: Any, stock: Any, input_format: str) -> Any:
    name = type(getattr(layer, "scheme", None) or stock).__name__  # compressed-tensors has schemes
    scheme = _scheme_of(stock)
    if scheme is None and "fp4" not in name.lower():
        return stock
    if get_moe_runner_backend().value not in _RUNNERS:
        raise _not_run(f"--moe-runner-backend {get_moe_runner_backend().value}, only marlin")
    if not get_moe_a2a_backend().is_none():
        raise _not_run(f"--moe-a2a-backend {get_moe_a2a_backend().value}")
    if scheme is None:
        raise _not_run(f"the experts of SGLang's {name}")
    logging.getLogger("sglang.blockscale").info(
        "blockscale runs the experts of layer %s", layer.layer_id
    )
    return _Method(scheme, input_format)


def install(input_format: str) -> None:
    @functools.wraps(_build_layer)
    def build_layer(*arguments: Any, **options: Any) -> None:
        config = (
            inspect.signature(_build_layer)
            .bind(*arguments, **options)
            .arguments.get("quant_config")
        )
        if config is None:
            _build_layer(*arguments, **options)
            return
        choose = config.get_quant_method

        def replace(layer: Any, prefix: str) -> Any:
            return _replace_method(layer, choose(layer, prefix), input_format)

        with mock.patch.object(config, "get_quant_method", replace):
            _build_layer(*arguments, **options)

    FusedMoE.__init__ = build_layer
