"""A module that holds one packed weight and its bias."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils import _pytree

from blockscale._checks import check_fits
from blockscale._tensors.formats import FORMATS
from blockscale._tensors.matrices import byte_view
from blockscale._tensors.pack import PackedWeight, allocate, pack, unchecked
from blockscale._tensors.qtensor import QTensor

_WEIGHT_KEYS = ("weight_data", "weight_scales", "weight_global_scale")
_BUFFERS = {"bytes": "packed", "scales": "packed_scales", "global_scale": "packed_global_scale"}


class WeightHolder(torch.nn.Module):
    """Casts change nothing, moves pack anew, and what is saved has the plain layout."""

    __module__ = "blockscale._holder"  # as pickles name it

    packed: Tensor
    bias: Tensor | None

    def __init__(
        self,
        w: QTensor | PackedWeight,
        bias: Tensor | None,
        input_format: str | None,
        gate_up: str | None,
    ) -> None:
        super().__init__()
        if isinstance(w, PackedWeight) and (
            w.spec.gate_up != gate_up or input_format not in (None, w.input_format)
        ):
            input_format = input_format or w.input_format
            w = w.unpack()
        self.register_buffer("bias", None if bias is None else bias.detach().clone())
        self._hold(
            pack(w, input_format=input_format, gate_up=gate_up) if isinstance(w, QTensor) else w
        )

    def __setattr__(self, name: str, value: Any) -> None:
        """The bias stays a buffer, even if it is given a Parameter."""
        is_bias = name == "bias" and isinstance(value, torch.nn.Parameter)
        super().__setattr__(name, value.detach() if is_bias else value)

    def _hold(self, w: PackedWeight) -> None:
        self._spec = w.spec
        for name, tensor in w.tensors.items():
            self.register_buffer(_BUFFERS[name], tensor, persistent=False)

    @property
    def weight(self) -> PackedWeight:
        # This runs in every forward pass, and a module's attribute lookup is slow.
        buffers: dict[str, Any] = self._buffers
        spec = self._spec
        tensors = {"bytes": buffers["packed"]}
        if spec.format == "fp8":
            tensors["scales"] = buffers["packed_scales"]
            tensors["global_scale"] = buffers["packed_global_scale"]
        return unchecked(spec, tensors)

    def extra_repr(self) -> str:
        return (
            f"bias={self.bias is not None}, format={self._spec.format}, "
            f"input_format={self._spec.input_format}"
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        device = fn(self.packed.new_empty(1)).device
        if device.type == self._spec.device_type:
            self._hold(_pytree.tree_map(lambda tensor: _without_cast(fn, tensor), self.weight))
        elif self.packed.is_meta:
            self._hold(allocate(self._spec, self.packed.shape[:-1], device))
        else:
            self._hold(self.weight.to(device))
        if self.bias is not None:
            self.bias = _without_cast(fn, self.bias)
        return self

    def _plain_weight(self) -> dict[str, Tensor]:
        w = self.weight.unpack()
        tensors = (
            byte_view(w.data),
            byte_view(w.scales),
            w._global_scale_to(w.data.dim() - 1).contiguous(),
        )
        return dict(zip(_WEIGHT_KEYS, tensors, strict=True))

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        destination.update({prefix + key: value for key, value in self._plain_weight().items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        keys = [prefix + key for key in _WEIGHT_KEYS]
        absent = [key for key in keys if key not in state_dict]
        missing_keys += absent
        try:
            if self.bias is not None and prefix + "bias" in state_dict:
                bias = state_dict[prefix + "bias"]
                check_fits("load_state_dict", "bias", bias, self.bias.shape, bias.device)
            if not absent:
                w = _from_plain(self._spec.format, self._spec.block, [state_dict[k] for k in keys])
                self._load_weight(w, assign=local_metadata.get("assign_to_params_buffers", False))
            elif absent != keys:
                raise ValueError(f"a weight is loaded whole, but {absent} are missing")
        except ValueError as error:
            error_msgs.append(f"While loading {prefix or 'the module'}: {error}")
            return
        rest = {key: value for key, value in state_dict.items() if key not in keys}
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _load_weight(self, w: QTensor, *, assign: bool) -> None:
        if w.shape != self.weight.shape:
            raise ValueError(
                f"the weight must have shape {list(self.weight.shape)}, got {list(w.shape)}"
            )
        if assign:
            self._hold(pack(w, input_format=self._spec.input_format, gate_up=self._spec.gate_up))
        elif self.packed.is_meta:
            raise ValueError("the module is on the meta device; call to_empty, or pass assign=True")
        else:
            pack(w.to(self.packed.device), out=self.weight)

    def __getstate__(self) -> dict[str, Any]:
        """Pickles hold the plain layout too, so that later releases can open them."""
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        state["_buffers"] = {
            name: None if name in _BUFFERS.values() else tensor
            for name, tensor in state["_buffers"].items()
        }
        spec = self._spec
        state["_spec"] = (
            spec.format,
            spec.input_format,
            self._plain_weight(),
            spec.block,
            spec.gate_up,
        )
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        format, input_format, tensors, *rest = state["_spec"]
        block, gate_up = [*rest, None, None][:2]  # which a pickle may lack
        w = _from_plain(format, block, [tensors[key] for key in _WEIGHT_KEYS])
        self._hold(pack(w, input_format=input_format, gate_up=gate_up))


def _from_plain(format: str, block: tuple[int, int] | None, tensors: list[Tensor]) -> QTensor:
    data, scales, global_scale = tensors
    if isinstance(data, Tensor) and data.dtype == torch.uint8:
        data = data.view(FORMATS[format].data_dtypes[0])
    return QTensor(format, data, scales, global_scale, block)


def _without_cast(fn: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    probe = fn(tensor.new_empty(1))
    return fn(tensor) if probe.dtype == tensor.dtype else tensor.to(probe.device)
