"""In a compiled graph, sibling layers such as gate and up share one launch.

Each stays a whole layer with its own buffers, and eager calls never meet this file. If all siblings
are FP4 of one shape, their bytes lie side by side in a stack, which `batched_linear` multiplies.
Others go to `multi_linear` as they are.

A traced member calls `joined_linear`, which PyTorch expands while it removes mutation from the
graph. There a value never changes, so a sibling that comes with the same value can take its result
from the first one's product. Nothing is shared at run time, whatever hooks or threads do.

Before each replay, the host checks all that Dynamo read while tracing. So a traced layer reads
little beside its tensors, and leaves the rest to an operator, which Dynamo does not look into.
"""

import dataclasses
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.functional_tensor import FunctionalTensor

import blockscale as bs

Spec = Any  # a PackedWeight's

_specs: dict[str, list[Spec]] = {}  # by their description


@dataclasses.dataclass(frozen=True)
class _Joint:
    """One member's place among those that are multiplied together."""

    tensors: tuple[Tensor, ...]  # the stack, or each member's in turn
    description: str
    index: int
    own: tuple[Tensor, ...]


class JoinableLinear(bs.Linear):
    """Copies and pickles of it are apart."""

    _siblings: Sequence["weakref.ref[JoinableLinear]"] = ()  # itself among them
    _joint: _Joint | None
    _description: str

    def _hold(self, w: bs.PackedWeight) -> None:
        is_new = bool(self._siblings) and not _same(_tensors_of(self), tuple(w.tensors.values()))
        super()._hold(w)
        self._description = _describe([w.spec])
        vars(self).setdefault("_joint", None)
        if is_new:
            _arrange([layer for each in self._siblings if (layer := each()) is not None])

    def __getstate__(self) -> dict[str, Any]:
        derived = ("_siblings", "_joint", "_description")
        return {k: v for k, v in super().__getstate__().items() if k not in derived}


def traced_product(layer: JoinableLinear, x: Tensor) -> Tensor:
    own, bias, joint = _tensors_of(layer), layer._buffers["bias"], layer._joint
    # Offloading and `functional_call` exchange buffers behind a module's back.
    if joint is None or bias is not None or not _same(own, joint.own):
        return _single_linear(x, own, layer._description, bias)
    return _joined_linear(x, joint.tensors, joint.description, joint.index)


def _tensors_of(layer: JoinableLinear) -> tuple[Tensor, ...]:
    buffers: dict[str, Any] = layer._buffers
    if "packed_scales" in buffers:
        return buffers["packed"], buffers["packed_scales"], buffers["packed_global_scale"]
    return (buffers["packed"],)


def _same(these: tuple[Tensor, ...], those: tuple[Tensor, ...]) -> bool:
    return len(these) == len(those) and all(a is b for a, b in zip(these, those, strict=True))


def _describe(specs: list[Spec]) -> str:
    """An operator takes no objects. Graphs that another release left on the disk must not fit."""
    description = f"{bs.__version__} {specs}"
    _specs[description] = specs
    return description


def join_siblings(model: nn.Module) -> None:
    for parent in list(model.modules()):
        for names in _sibling_names(parent):
            found = (parent._modules.get(name) for name in names)
            layers = [m for m in found if isinstance(m, JoinableLinear) and not m._siblings]
            if len(set(layers)) == len(layers) > 1:
                for layer in layers:
                    layer._siblings = [weakref.ref(each) for each in layers]
                _arrange(layers)


def _sibling_names(parent: nn.Module) -> Iterator[tuple[str, ...]]:
    """A member with an input of its own would pay for all, as the query of cross-attention."""
    yield ("gate_proj", "up_proj")
    is_self_attention = getattr(parent, "is_causal", False) is True
    yield ("q_proj", "k_proj", "v_proj") if is_self_attention else ("k_proj", "v_proj")


def _arrange(layers: list[JoinableLinear]) -> None:
    """Joins those that one launch can multiply, and leaves none on a stack that others left."""
    kinds: dict[object, list[JoinableLinear]] = {}
    for layer in layers:
        spec = layer._spec
        can_join = layer.bias is None and spec.input_format != "nvfp4" and not layer.packed.is_meta
        kind = (spec.format, spec.columns, spec.input_format, layer.packed.device)
        kinds.setdefault(kind if can_join else layer, []).append(layer)
    for first, *others in kinds.values():
        if others:
            _join([first, *others])
        else:
            _leave(first)


def _leave(layer: JoinableLinear) -> None:
    joint, layer._joint = layer._joint, None
    if joint and _is_stack(_specs[joint.description]) and layer.packed is joint.own[0]:
        layer.packed = layer.packed.clone()


def _is_stack(specs: list[Spec]) -> bool:
    return specs[0].format != "fp8" and len(set(specs)) == 1


def _join(layers: list[JoinableLinear]) -> None:
    specs = [layer._spec for layer in layers]
    if _is_stack(specs):
        tensors = [torch.stack([layer.packed for layer in layers])]
        for index, layer in enumerate(layers):
            layer.packed = tensors[0][index]
    else:
        for layer in layers:
            _leave(layer)
        tensors = [tensor for layer in layers for tensor in _tensors_of(layer)]
    for tensor in tensors:
        # A CUDA graph copies each input before each replay, unless it is a buffer or marked so.
        torch._dynamo.mark_static_address(tensor, guard=False)
    description = _describe(specs)
    for index, layer in enumerate(layers):
        layer._joint = _Joint(tuple(tensors), description, index, _tensors_of(layer))


def _weight(tensors: list[Tensor], spec: Spec) -> bs.PackedWeight:
    return bs.PackedWeight(spec, dict(zip(spec.tensor_types, tensors, strict=False)))


def _member(tensors: list[Tensor], specs: list[Spec], index: int) -> bs.PackedWeight:
    spec = specs[index]
    if _is_stack(specs):
        return _weight([tensors[0][index]], spec)
    return _weight(tensors[len(spec.tensor_types) * index :], spec)


def _products(x: Tensor, tensors: list[Tensor], specs: list[Spec]) -> list[Tensor]:
    if not _is_stack(specs):
        return bs.multi_linear(x, [_member(tensors, specs, i) for i in range(len(specs))])
    rows = x.reshape(-1, 1, x.shape[-1]).expand(-1, len(specs), -1)
    y = bs.batched_linear(rows, _weight(tensors, specs[0]))
    # Inductor folds these copies into whatever reads them.
    parts = (part.clone(memory_format=torch.contiguous_format) for part in y.unbind(1))
    return [part.view(*x.shape[:-1], specs[0].rows) for part in parts]


def _expand_single(
    x: Tensor, tensors: list[Tensor], description: str, bias: Tensor | None
) -> Tensor:
    return bs.linear(x, _weight(tensors, *_specs[description]), bias=bias)


def _expand_joined(x: Tensor, tensors: list[Tensor], description: str, index: int) -> Tensor:
    specs = _specs[description]
    if not isinstance(x, FunctionalTensor):  # shapes are inferred, or a backend keeps mutation
        return bs.linear(x, _member(tensors, specs, index))
    # This wrapper of the weights lasts for one trace. A result is given once, as it may be written.
    notes, value = vars(tensors[0]), x.from_functional()
    seen, results = notes.get("_unclaimed", (None, {}))
    if seen is not value or index not in results:
        results = dict(enumerate(_products(x.detach(), tensors, specs)))
        notes["_unclaimed"] = (value, results)
    y: Tensor = results.pop(index)
    return y


_library = torch.library.Library("blockscale_hf", "DEF")
_library.define("joined_linear(Tensor x, Tensor[] tensors, str description, int index) -> Tensor")
_library.define("linear(Tensor x, Tensor[] tensors, str description, Tensor? bias) -> Tensor")
_library.impl("joined_linear", _expand_joined, "CompositeImplicitAutograd")
_library.impl("linear", _expand_single, "CompositeImplicitAutograd")
_single_linear: Callable[..., Tensor] = torch.ops.blockscale_hf.linear.default
_joined_linear: Callable[..., Tensor] = torch.ops.blockscale_hf.joined_linear.default
