"""SGLang's dense layers. FP4 and V4.1's FP8 run on `linear`; other FP8 reaches DeepGEMM's stand-in.

SGLang's method creates a layer's parameters. Ours takes its place before the load.
"""

import functools
from typing import Any

import torch
from sglang.srt.layers.quantization import fp8_utils
from sglang.srt.layers.quantization.base_config import LinearMethodBase
from torch import Tensor

import blockscale as bs
from blockscale.compat._engine_policy import (
    NO_STAND_IN,
    SLOW_BLOCKS,
    has_stand_in,
    why_not_fp8_on,
    why_not_in,
    why_not_on,
)
from blockscale.compat._engine_probes import Probe, linear_probe
from blockscale.compat._engine_report import Verdict
from blockscale.compat._engine_traced import (
    fp4_linear,
    name_layout,
    name_weight_only_layout,
    weight_only_linear,
)
from blockscale.compat._engine_weight import FP8_BLOCK, DenseScheme, EngineWeight
from blockscale.compat.sglang._policy import gpu, was_given, why_not_in_this_server
from blockscale.compat.sglang._probes import packing

_V41_BLOCK = (32, 32)
_MODELOPT = DenseScheme("nvfp4", "weight", "weight_scale_2")
_COMPRESSED = DenseScheme("nvfp4", "weight_packed", "weight_global_scale", divides=True)
_FP4_SCHEMES = {
    "ModelOptFp4LinearMethod": _MODELOPT,
    "ModelOptNvFp4A16LinearMethod": _MODELOPT,
    "CompressedTensorsW4A4Fp4": _COMPRESSED,
    "CompressedTensorsW4A16Fp4": _COMPRESSED,
    "CompressedTensorsW4A16Mxfp4": DenseScheme("mxfp4", "weight_packed"),
}


class Fp4LinearMethod(LinearMethodBase):
    def __init__(self, stock: Any, scheme: DenseScheme) -> None:
        self.quant_config = stock.quant_config  # which models read
        self._scheme = scheme
        self._weight = EngineWeight(scheme.format, scheme.codes, "weight_scale", "bf16")

    def _probe(self, layer: Any) -> Probe:
        w = self._weight.plain(layer, self._scheme.row_scales(layer))
        return linear_probe(w, lambda x: layer.quant_method.apply(layer, x, None))

    def process_weights_after_loading(self, layer: Any) -> None:
        if self._weight.is_packed(layer):
            return
        with packing(layer, lambda: self._probe(layer)):
            self._weight.pack(layer, self._scheme.row_scales(layer))
            self._layout = name_layout(self._weight.packed(layer))

    def restore_weights_before_loading(self, layer: Any) -> None:
        self._weight.unpack(layer)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return fp4_linear(x, getattr(layer, self._scheme.codes), self._layout, bias)


class WeightOnlyLinearMethod(LinearMethodBase):
    """For V4.1's FP8, of which SGLang's method would keep a bfloat16 copy beside the stand-in."""

    def __init__(self, stock: Any) -> None:
        self.quant_config = stock.quant_config  # which models read

    def process_weights_after_loading(self, layer: Any) -> None:
        w = bs.QTensor("fp8", layer.weight.data, layer.weight_scale_inv.data, block=_V41_BLOCK)
        with packing(layer, lambda: linear_probe(w, lambda x: layer.quant_method.apply(layer, x))):
            scales = _keep_scales(layer)
            self._layout = name_weight_only_layout(bs.QTensor("fp8", w.data, scales, None, w.block))

    def apply(self, layer: Any, x: Any, bias: Tensor | None = None) -> Any:
        if isinstance(x, tuple):  # which a model has quantized itself, in a layout of SGLang's
            multiply = fp8_utils.triton_w8a8_block_fp8_linear
            return multiply(x[0], layer.weight, [*_V41_BLOCK], layer.weight_scale_inv, x[1], bias)
        return weight_only_linear(x, layer.weight, layer.blockscale_scales, self._layout, bias)


def _keep_scales(layer: Any) -> Tensor:
    """SGLang widens them to float32, and our kernel is faster with E8M0.

    Dummy weights' are no powers of two. A reload keeps the type and address, which graphs hold.
    """
    wide = layer.weight_scale_inv.data
    narrow = wide.to(torch.float8_e8m0fnu)
    scales: Tensor = narrow.view(torch.uint8) if torch.equal(narrow.float(), wide) else wide
    if not hasattr(layer, "blockscale_scales"):
        layer.register_buffer("blockscale_scales", scales.clone(), persistent=False)
    elif layer.blockscale_scales.dtype == torch.float32:
        scales = wide
    elif scales is wide:
        raise ValueError("the scales were powers of two at the start, and the new ones are not")
    kept: Tensor = layer.blockscale_scales.copy_(scales)
    return kept


def _is_like_v41(layer: Any, holder: Any) -> bool:
    config = getattr(holder, "quant_config", None)
    return (
        tuple(getattr(holder, "weight_block_size", None) or ()) == _V41_BLOCK
        and getattr(config, "scale_fmt", None) == "ue8m0"
        and hasattr(layer, "weight_scale_inv")
    )


def _why_not_weight_only(layer: Any) -> str | None:
    if was_given("fp8_gemm_runner_backend"):
        return "--fp8-gemm-backend was given"
    if getattr(layer, "keep_plain_weight_layout", False):
        return "the model multiplies by the weight itself"
    if layer.weight.shape[1] % _V41_BLOCK[1]:
        return f"a shard's columns are no multiple of {_V41_BLOCK[1]}"
    return why_not_fp8_on(gpu()) or why_not_in(layer.params_dtype) or why_not_in_this_server()


def _why_not_fp4(layer: Any) -> str | None:
    if was_given("fp4_gemm_runner_backend"):
        return "--fp4-gemm-backend was given"
    if hasattr(layer, "pre_quant_scale"):
        return "the checkpoint scales the input's channels"
    if getattr(layer, "_interleave_for_swiglu_fusion", False):
        return "the model multiplies by the weight itself"
    return why_not_on(gpu()) or why_not_in(layer.params_dtype) or why_not_in_this_server()


def _why_not_fp8(layer: Any, holder: Any) -> str | None:
    multiply = getattr(holder, "w8a8_block_fp8_linear", None)
    function = getattr(multiply, "func", multiply)
    is_deep_gemm = function is fp8_utils.deepgemm_w8a8_block_fp8_linear_with_fallback
    if not has_stand_in():
        return NO_STAND_IN
    if why := why_not_fp8_on(gpu()):
        return why
    if tuple(getattr(holder, "weight_block_size", None) or ()) != FP8_BLOCK:
        if is_deep_gemm:  # which would now mean a slower kernel of ours
            holder.w8a8_block_fp8_linear = functools.partial(
                fp8_utils.triton_w8a8_block_fp8_linear, **getattr(multiply, "keywords", {})
            )
        return SLOW_BLOCKS
    if not is_deep_gemm or getattr(holder, "use_marlin", False):
        return "SGLang has chosen another backend than DeepGEMM"
    rows, columns = layer.weight.shape
    if rows % 64 or columns % 128:
        return "SGLang gives DeepGEMM only multiples of 64 x 128"
    return why_not_in(layer.params_dtype)


def take_dense_layer(layer: Any) -> Verdict:
    """Puts our method into a layer that is yet to be loaded, unless there is a reason not to."""
    holder = getattr(layer, "scheme", None) or layer.quant_method
    name = type(holder).__name__
    if name in ("Fp8LinearMethod", "CompressedTensorsW8A8Fp8"):
        why = _why_not_fp8(layer, holder)
        if _is_like_v41(layer, holder) and not (why := _why_not_weight_only(layer)):
            layer.quant_method = WeightOnlyLinearMethod(holder)
            return Verdict("dense FP8", True, f"in place of {name}, with bfloat16 activations")
        return Verdict("dense FP8", why is None, why or "in place of DeepGEMM")
    if (scheme := _FP4_SCHEMES.get(name)) is None:
        is_plain = holder is None or "Unquantized" in name
        why = "not quantized" if is_plain else f"blockscale has no kernel for {name}"
        return Verdict("dense", False, why)
    what = f"dense {scheme.format.upper()}"
    if why := _why_not_fp4(layer):
        return Verdict(what, False, why)
    layer.quant_method = Fp4LinearMethod(layer.quant_method, scheme)
    return Verdict(what, True, f"in place of {name}")
