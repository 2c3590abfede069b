"""Turns quantized layers into a checkpoint's tensors, and into the config that declares them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import blockscale as bs
from blockscale.checkpoint._compressed import Scheme, quantization_config, scheme_of, weight_tensors
from blockscale.checkpoint._engines import absent_siblings
from blockscale.checkpoint._experts import SEPARATE

Matrix = tuple["bs.QTensor", Tensor | None]  # a weight and its bias


class Output:
    """It writes compressed-tensors, or else the layout of OpenAI's own gpt-oss checkpoints.

    transformers matches a config against the model's names and engines against the checkpoint's,
    so a layer is declared by all its `names`. Tensors are called by the first.
    """

    def __init__(self, *, is_gpt_oss: bool) -> None:
        self.matrices = 0
        self.is_gpt_oss = is_gpt_oss
        self._schemes: dict[str, Scheme] = {}

    def linear(
        self, names: Sequence[str], w: "bs.QTensor", bias: Tensor | None = None
    ) -> dict[str, Tensor]:
        self._schemes |= dict.fromkeys(names, scheme_of(w))
        return self._tensors(names[0], w, bias)

    def one_expert(self, module: str, w: "bs.QTensor") -> dict[str, Tensor]:
        """One matrix, by its whole name."""
        parent, _, projection = module.rsplit(".", 2)
        self._declare([parent], projection, w)
        return self._tensors(module, w, None)

    def experts(
        self, names: Sequence[str], experts: Iterable[Sequence[Matrix]], projections: Sequence[str]
    ) -> Iterator[dict[str, Tensor]]:
        """Each expert is its gate if it has one, up and down."""
        if self.is_gpt_oss:
            yield self._stacks(names[0], experts)
            return
        for number, matrices in enumerate(experts):
            if len(matrices) == 2:  # SGLang looks up the gate's scheme all the same
                self._declare(names, SEPARATE[0][0], matrices[0][0])
            for projection, (w, bias) in zip(projections[-len(matrices) :], matrices, strict=True):
                self._declare(names, projection, w)
                yield self._tensors(f"{names[0]}.{number}.{projection}", w, bias)

    def config(self, ignored: Iterable[str]) -> dict[str, Any]:
        """In a name, * stands for every expert's number."""
        names = [alias for name in ignored for alias in _with_alias(name)]
        if self.is_gpt_oss:
            return {"quant_method": "mxfp4", "modules_to_not_convert": list(dict.fromkeys(names))}
        schemes = dict(self._schemes)
        for k_proj, v_proj in absent_siblings([*schemes, *names]).items():
            if k_proj in schemes:
                schemes[v_proj] = schemes[k_proj]
            else:
                names.append(v_proj)
        return quantization_config(schemes, names)

    def _declare(self, parents: Sequence[str], projection: str, w: "bs.QTensor") -> None:
        names = [alias for parent in parents for alias in _with_alias(f"{parent}.*.{projection}")]
        self._schemes |= dict.fromkeys(names, scheme_of(w))

    def _tensors(self, module: str, w: "bs.QTensor", bias: Tensor | None) -> dict[str, Tensor]:
        self.matrices += 1
        tensors = weight_tensors(module, w)
        if bias is not None:
            tensors[f"{module}.bias"] = bias.contiguous().to("cpu", copy=True)
        return tensors

    def _stacks(self, layer: str, experts: Iterable[Sequence[Matrix]]) -> dict[str, Tensor]:
        parts: dict[str, list[Tensor]] = {}
        for matrices in experts:
            gate, up, down = (self._tensors("", w, bias) for w, bias in matrices)
            for key, suffix in (
                (".weight_packed", "blocks"),
                (".weight_scale", "scales"),
                (".bias", "bias"),
            ):
                interleaved = torch.stack([gate[key], up[key]], 1).flatten(0, 1)
                for name, rows in (("gate_up_proj", interleaved), ("down_proj", down[key])):
                    rows = rows.view(len(rows), -1, 16) if suffix == "blocks" else rows
                    parts.setdefault(f"{layer}.{name}_{suffix}", []).append(rows)
        return {name: torch.stack(parts.pop(name)) for name in list(parts)}


def _with_alias(name: str) -> list[str]:
    """SGLang looks for gate_proj, up_proj and down_proj, whatever the checkpoint calls them."""
    parent, star, projection = name.rpartition(".*.")
    alias = dict(zip(SEPARATE[1], SEPARATE[0], strict=True)).get(projection)
    return [name, f"{parent}.*.{alias}"] if star and alias else [name]
