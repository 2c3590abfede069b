"""vLLM's dense layers on `linear`.

The method that vLLM chose creates, loads and prepares a layer. Ours is only the kernel inside it,
which is swapped in between loading and preparing, when all is known about the layer.
"""

from typing import Any

from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.kernels.linear.base import LinearKernel

import blockscale as bs
from blockscale.compat._engine_policy import SLOW_BLOCKS
from blockscale.compat._engine_report import Verdict
from blockscale.compat._engine_traced import (
    fp4_linear,
    fp8_linear,
    fp8_weight,
    name_layout,
    name_weight_only_layout,
    weight_only_linear,
)
from blockscale.compat._engine_weight import FP8_BLOCK, DenseScheme, EngineWeight, naming
from blockscale.compat.vllm._policy import input_format_for, why_not_here, why_not_in_this_model

# By the class that holds the kernel, and the class of the kernel's configuration.
_FP4_SCHEMES = {
    ("CompressedTensorsW4A4Fp4", "NvFp4LinearLayerConfig"): DenseScheme(
        "nvfp4", "weight_packed", "weight_global_scale", divides=True
    ),
    ("CompressedTensorsW4A4Mxfp4", "MxFp4LinearLayerConfig"): DenseScheme("mxfp4", "weight_packed"),
    ("CompressedTensorsW4A8Mxfp4", "MxFp4LinearLayerConfig"): DenseScheme("mxfp4", "weight_packed"),
    ("ModelOptLinearMethod", "NvFp4LinearLayerConfig"): DenseScheme(
        "nvfp4", "weight", "weight_scale_2"
    ),
}
_METHODS = (
    "CompressedTensorsLinearMethod",
    "Fp8LinearMethod",
    "ModelOptLinearMethod",
    "BF16Mxfp8LinearMethod",  # V4.1's
)
_FORMATS = {
    "Fp8LinearLayerConfig": "FP8",
    "FP8ScaledMMLinearLayerConfig": "FP8",  # its name in 0.35
    "Mxfp8LinearLayerConfig": "MXFP8",
    "MxFp4LinearLayerConfig": "MXFP4",
    "NvFp4LinearLayerConfig": "NVFP4",
}


class DenseKernel(LinearKernel):
    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, None]:
        return True, None

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, None]:
        return True, None

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    def loaded(self, layer: Any) -> bs.QTensor:
        """The weight, between loading and preparing."""
        raise NotImplementedError


class BlockscaleFp8Kernel(DenseKernel):
    @staticmethod
    def _scales(layer: Any) -> Any:
        scales = getattr(layer, "weight_scale_inv", None)
        return layer.weight_scale if scales is None else scales

    def loaded(self, layer: Any) -> bs.QTensor:
        scales = self._scales(layer).data
        return fp8_weight(layer.weight, scales[:, 0, :, 0] if scales.dim() == 4 else scales)

    def process_weights_after_loading(self, layer: Any) -> None:
        """The checkpoint's layout is ours too. Unlike DeepGEMM's, its scales are not rounded."""

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return fp8_linear(x, layer.weight, self._scales(layer), bias)


class BlockscaleMxfp8Kernel(DenseKernel):
    """Activations stay bfloat16, as they do in vLLM's kernels for Hopper."""

    def loaded(self, layer: Any) -> bs.QTensor:
        return bs.QTensor("fp8", layer.weight.data, layer.weight_scale.data, block=(1, 32))

    def process_weights_after_loading(self, layer: Any) -> None:
        with naming(layer.prefix):
            self._layout = name_weight_only_layout(self.loaded(layer))

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return weight_only_linear(x, layer.weight, layer.weight_scale, self._layout, bias)


class BlockscaleFp4Kernel(DenseKernel):
    def __init__(self, config: Any, scheme: DenseScheme, holder: Any) -> None:
        super().__init__(config)
        self._scheme = scheme
        input_format = input_format_for(getattr(config, "activation_quant_key", None))
        self._weight = EngineWeight(scheme.format, "weight", "weight_scale", input_format)
        self._row_scales: Tensor | None = None
        self._prepare = holder.process_weights_after_loading
        holder.process_weights_after_loading = self._prepare_with_own_scales

    def _prepare_with_own_scales(self, layer: Any) -> None:
        """vLLM would keep only the largest of the joined layers' global scales, and warn of it."""
        self._row_scales = self._scheme.row_scales(layer)
        if self._scheme.global_scale is not None:
            getattr(layer, self._scheme.global_scale).data.fill_(1)
        self._prepare(layer)

    def loaded(self, layer: Any) -> bs.QTensor:
        codes, scales = getattr(layer, self._scheme.codes).data, layer.weight_scale.data
        return bs.QTensor(self._scheme.format, codes, scales, self._scheme.row_scales(layer))

    def process_weights_after_loading(self, layer: Any) -> None:
        with naming(layer.prefix):
            self._weight.pack(layer, self._row_scales)
        self._row_scales = None
        self._layout = name_layout(self._weight.packed(layer))

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return fp4_linear(x, layer.weight, self._layout, bias)


_FP8_KERNELS = {"FP8": BlockscaleFp8Kernel, "MXFP8": BlockscaleMxfp8Kernel}


def _place(layer: Any) -> tuple[Any, str]:
    """The object that holds a layer's kernel, and the attribute that does."""
    holder = getattr(layer, "scheme", None) or layer.quant_method
    names = (name for name, value in vars(holder).items() if isinstance(value, LinearKernel))
    return holder, next(names, "kernel")


def kernel_of(layer: Any) -> Any:
    return getattr(*_place(layer), None)


def _why_not_fp8(layer: Any, config: Any) -> str | None:
    w, x = getattr(config, "weight_quant_key", None), getattr(config, "activation_quant_key", None)
    if w is None or tuple(w.scale.group_shape) != FP8_BLOCK:
        return SLOW_BLOCKS
    if x is None or x.scale.static or tuple(x.scale.group_shape) != (1, 128):
        return "blockscale would be slower: its fastest FP8 kernel needs FP8 activations"
    return None if layer.weight.shape[-1] % 16 == 0 else "K is no multiple of 16"


def is_block_fp8(layer: Any) -> bool:
    """Whether the layer's format is that of `BlockscaleFp8Kernel`."""
    config = getattr(kernel_of(layer), "config", None)
    is_known = type(layer.quant_method).__name__ in _METHODS
    is_fp8 = is_known and _FORMATS.get(type(config).__name__) == "FP8"
    return is_fp8 and _why_not_fp8(layer, config) is None


def _why_not(layer: Any) -> str | None:
    kernels = get_current_vllm_config().kernel_config
    if kernels.linear_backend != "auto" or kernels.linear_backend_per_quant:
        return "--linear-backend was given"
    if getattr(layer, "is_bmm", False):
        return "the model multiplies by the weight itself"
    if getattr(layer, "_input_quant_key", None) is not None:
        return "the prior layer quantizes the input for vLLM's kernel"
    if getattr(layer, "_retain_weight_for_gather", False):
        return "the model also reads rows of the weight"
    return why_not_in_this_model(layer.params_dtype)


def take_for_v4(layer: Any) -> Verdict:
    """Our V4 layer reads FP8 in the checkpoint's layout, even where vLLM's kernel is faster."""
    (holder, attribute), stock = _place(layer), kernel_of(layer)
    setattr(holder, attribute, BlockscaleFp8Kernel(stock.config))
    but = "" if why_not_here("fp8") is None else "; slower in prefill, but V4's layer needs it"
    return Verdict("dense FP8", True, f"in place of {type(stock).__name__}{but}")


def take_dense_layer(layer: Any, has_stand_in: bool) -> Verdict:
    """Puts our kernel into a loaded layer, unless there is a reason not to."""
    (holder, attribute), stock = _place(layer), kernel_of(layer)
    config = getattr(stock, "config", None)
    format = _FORMATS.get(type(config).__name__)
    unknown = f"blockscale has no kernel for {type(holder).__name__}"
    if format is None:
        is_plain = "Unquantized" in type(holder).__name__
        return Verdict("dense", False, "not quantized" if is_plain else unknown)
    what = f"dense {format}"
    scheme = _FP4_SCHEMES.get((type(holder).__name__, type(config).__name__))
    why = why_not_here(format.lower()) or (_why_not_fp8(layer, config) if format == "FP8" else None)
    if why is None and format == "FP8" and getattr(layer, "is_bmm", False) and has_stand_in:
        return Verdict(f"batched {format}", True, "in place of DeepGEMM")
    if type(layer.quant_method).__name__ not in _METHODS or not (scheme or format in _FP8_KERNELS):
        why = why or unknown
    if why := why or _why_not(layer):
        return Verdict(what, False, why)
    ours = BlockscaleFp4Kernel(config, scheme, holder) if scheme else _FP8_KERNELS[format](config)
    setattr(holder, attribute, ours)
    return Verdict(what, True, f"in place of {type(stock).__name__}")
