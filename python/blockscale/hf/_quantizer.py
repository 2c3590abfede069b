"""What transformers knows a blockscale model by, and how such a model is saved."""

import copy
import warnings
from collections.abc import Iterator
from typing import Any, Protocol, Self

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

import blockscale as bs
from blockscale.checkpoint._compressed import (
    Scheme,
    quantization_config,
    scheme_of,
    weight_tensors,
)
from blockscale.hf._layers import NAME, quantized_layers
from blockscale.hf._matching import projection_names
from blockscale.hf._originals import is_experts

_MTP_COUNTS = (
    "num_nextn_predict_layers",
    "num_mtp_layers",
    "num_mtp_modules",
    "mtp_num_hidden_layers",
    "mtp_num_layers",
)


class Source(Protocol):
    """Where a model's quantized layers come from."""

    def make_room(self, model: PreTrainedModel) -> None: ...
    def placeholder_bytes(self, name: str) -> int | None: ...
    def place(self, device_map: dict[str, Any]) -> None: ...
    def fill(self, model: PreTrainedModel) -> None: ...


@register_quantization_config(NAME)
class Config(QuantizationConfigMixin):
    """It is saved as the compressed-tensors config of the saved weights."""

    def __init__(self, source: Source | None = None) -> None:
        self.quant_method = NAME  # type: ignore[assignment]
        self.source = source
        self.saved: dict[str, Any] = {"quant_method": NAME}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return copy.copy(self)

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self.saved)

    def to_diff_dict(self) -> dict[str, Any]:
        return self.to_dict()


@register_quantizer(NAME)
class Quantizer(HfQuantizer):
    quantization_config: Config

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        """It is called again once an automatic map is known."""
        if isinstance(device_map, dict) and (source := self.quantization_config.source):
            source.place(device_map)

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        if source := self.quantization_config.source:
            source.make_room(model)

    def param_element_size(self, model: PreTrainedModel, param_name: str, param: Tensor) -> float:
        source = self.quantization_config.source
        return (source and source.placeholder_bytes(param_name)) or param.element_size()

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        if source := self.quantization_config.source:
            source.fill(model)
        self.quantization_config.source = None
        if any(isinstance(layer, bs.Experts) for _, layer in quantized_layers(model)):
            model.set_experts_implementation(NAME)

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return False

    def get_state_dict_and_metadata(
        self, model: PreTrainedModel
    ) -> tuple[dict[str, Tensor], dict[str, str]]:
        """One matrix at a time goes to the CPU, so that saving needs no room on a GPU."""
        layers, projections = dict(quantized_layers(model)), projection_names(model)
        state: dict[str, Tensor] = {}
        schemes: dict[str, Scheme] = {}
        for name, layer in layers.items():
            for pattern, number, w, bias in _matrices(name, layer, projections):
                module = pattern.replace("*", str(number))
                state |= weight_tensors(module, w)
                if bias is not None:
                    state[f"{module}.bias"] = bias.to("cpu", copy=True)
                schemes[pattern] = scheme_of(w)
        inside = {id(module) for layer in layers.values() for module in layer.modules()}
        for name, part in model.named_modules(remove_duplicate=False):
            if id(part) not in inside:
                part._save_to_state_dict(state, f"{name}." if name else "", keep_vars=False)
        self.quantization_config.saved = quantization_config(
            schemes, unquantized_matrices(model, set(layers))
        )
        _drop_mtp_count(model)
        model.config.quantization_config = self.quantization_config
        return state, {}


def _drop_mtp_count(model: PreTrainedModel) -> None:
    """transformers builds no layers for multi-token prediction, and engines would seek them."""
    stated = [
        (config, key)
        for config in (model.config, model.config.get_text_config())
        for key in _MTP_COUNTS
        if vars(config).get(key)
    ]
    if stated and not any("mtp" in name for name, _ in model.named_modules()):
        for config, key in stated:
            setattr(config, key, 0)
        warnings.warn(
            f"the model holds no MTP layers, so it is saved with {stated[0][1]} = 0; "
            "`blockscale quantize` keeps those of a checkpoint",
            stacklevel=1,
        )


def unquantized_matrices(model: PreTrainedModel, quantized: set[str]) -> Iterator[str]:
    """Whatever an engine may take for a linear layer, such as a router."""
    for name, module in model.named_modules():
        weight = module._parameters.get("weight")
        if name in quantized or isinstance(module, nn.Embedding):
            continue
        if weight is not None and weight.dim() == 2:
            yield name
        elif is_experts(module):
            yield from (f"{name}.*.{projection}" for projection in projection_names(model))


def _matrices(
    name: str, layer: Any, projections: tuple[str, str, str]
) -> Iterator[tuple[str, int, bs.QTensor, Tensor | None]]:
    """Each has a name, in which * stands for its number."""
    if not isinstance(layer, bs.Experts):
        w = layer.weight.unpack()
        if len(w.shape) == 3:
            w = bs.QTensor.cat(w[part] for part in range(len(w)))
        yield name, 0, w, layer.bias
        return
    width = layer.intermediate_size
    halves = (slice(0, width), slice(width, None))
    if layer.gate_up.spec.gate_up == "interleaved":
        halves = (slice(0, None, 2), slice(1, None, 2))
    holders = (layer.gate_up_proj, layer.gate_up_proj, layer.down_proj)
    for e in range(layer.num_experts):
        gate_up, down = (
            bs.PackedWeight(w.spec, {key: t[e] for key, t in w.tensors.items()}).unpack()
            for w in (layer.gate_up, layer.down)
        )
        weights = (gate_up[halves[0]], gate_up[halves[1]], down)
        for projection, w, holder, rows in zip(
            projections, weights, holders, (*halves, slice(None)), strict=True
        ):
            bias = None if holder.bias is None else holder.bias[e, rows]
            yield f"{name}.*.{projection}", e, w, bias
