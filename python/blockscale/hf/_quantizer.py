"""What transformers knows a blockscale model by."""

import copy
from functools import partial
from typing import Any, Protocol, Self

from torch import Tensor
from transformers import PreTrainedModel
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from blockscale.hf._joining import join_siblings
from blockscale.hf._layers import NAME, needs_experts_hook, quantized_values
from blockscale.hf._saving import state_and_config


class Source(Protocol):
    """Where a model's quantized layers come from."""

    def make_room(self, model: PreTrainedModel) -> None: ...
    def placeholder_bytes(self, name: str) -> int | None: ...
    def place(self, device_map: dict[str, Any]) -> None: ...
    def fill(self, model: PreTrainedModel) -> None: ...


@register_quantization_config(NAME)
class Config(QuantizationConfigMixin):
    """It is saved as the config of the saved weights."""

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
        join_siblings(model)
        if needs_experts_hook(model):
            model.set_experts_implementation(NAME)
        for part in model.modules():
            if isinstance(part, PreTrainedModel):
                # A shallow copy sees the same layers, and leaves no cycle to keep them in memory.
                vars(part)["num_parameters"] = partial(_num_parameters, copy.copy(part))

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return False

    @property
    def is_compileable(self) -> bool:
        return True

    def get_state_dict_and_metadata(
        self, model: PreTrainedModel
    ) -> tuple[dict[str, Tensor], dict[str, str]]:
        state, self.quantization_config.saved = state_and_config(model)
        model.config.quantization_config = self.quantization_config
        return state, {}


def _num_parameters(
    model: PreTrainedModel, only_trainable: bool = False, exclude_embeddings: bool = False
) -> int:
    """transformers counts no buffers, which is what quantized layers hold."""
    floats = type(model).num_parameters(model, only_trainable, exclude_embeddings)
    return floats + (0 if only_trainable else quantized_values(model))
