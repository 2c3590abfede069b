"""Finds and reads the experts of one layer."""

import re

import torch
from torch import Tensor

import blockscale as bs
from blockscale.checkpoint._activation import read_activation
from blockscale.checkpoint._formats import Stored, describe
from blockscale.checkpoint._stacking import (
    Expert,
    UnfitExpertError,
    join_gate_and_up,
    stack_experts,
)
from blockscale.checkpoint._tensors import Tensors
from blockscale.checkpoint._weights import read_weight

# Gate, up and down of one expert. Then gpt-oss's stacks of all, with gate and up interleaved.
SEPARATE = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
_STACKED = (("gate_up_proj", "down_proj"), ("mlp1_weight", "mlp2_weight"))

MOST_EXPERTS = 4096  # of a layer
_COUNT_SETTINGS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
_OF_THE_ROUTER = ("e_score_correction_bias", "expert_bias")
_ONE_EXPERT = re.compile(rf"(.*experts)\.[0-9]+\.(?:{'|'.join(sum(SEPARATE, ()))})")


def layer_of(stored: Stored) -> str | None:
    """The expert layer that a weight belongs to."""
    if match := _ONE_EXPERT.fullmatch(stored.module):
        return match[1]
    layer, _, last = stored.module.rpartition(".")
    is_stack = len(stored.shape) == 3 and stored.data.endswith("blocks")
    return layer if is_stack and last in sum(_STACKED, ()) else None


class StoredExperts:
    def __init__(self, tensors: Tensors, module: str) -> None:
        self._tensors = tensors
        self.is_stacked = False
        for self._layer in (module, f"{module}.experts"):
            if self._find_stacked() or self._find_separate():
                return
        raise tensors.error(module, "the checkpoint has no quantized experts under this name")

    def _find_stacked(self) -> bool:
        config = self._tensors.config
        for names in _STACKED:
            if any(f"{self._layer}.{n}{s}blocks" in self._tensors for n in names for s in "._"):
                if "model_type" in config.text and not config.is_family("gpt_oss"):
                    cause = "gpt-oss's layout, whose order of gate and up is known for no other"
                    raise config.error(f"{self._layer} has {cause} model_type")
                self.projections: tuple[str, ...] = names
                self.is_stacked = True
                self.count = self._checked_count(self._describe(0, 0).shape[0])
                return True
        return False

    def _find_separate(self) -> bool:
        tensors = self._tensors
        projections = {
            number: tensors.children(f"{self._layer}.{number}")
            for number in tensors.children(self._layer)
            if re.fullmatch(r"[0-9]+", number)
        }
        found = {name for names in projections.values() for name in names}
        for names in SEPARATE:
            if found.intersection(names):
                stated = [tensors.config.text.get(name) for name in _COUNT_SETTINGS]
                last = max(int(number[:20]) for number in projections)
                self.count = self._checked_count(
                    max(last + 1, *(n if type(n) is int else 0 for n in stated))
                )
                self.projections = self._projections(names, found)
                return True
        return False

    @staticmethod
    def _projections(names: tuple[str, ...], found: set[str]) -> tuple[str, ...]:
        """Experts without a gate, like Nemotron's, have two."""
        rest = ("up_proj", "down_proj") if "up_proj" in names else ("w1", "w2")
        return rest if found.intersection(names) == set(rest) else names

    def _checked_count(self, count: int) -> int:
        if count > MOST_EXPERTS:
            cause = f"a layer has at most {MOST_EXPERTS} experts, but this one has {count}"
            raise self._tensors.error(self._layer, cause)
        return count

    @property
    def has_gate(self) -> bool:
        return self.is_stacked or len(self.projections) == 3

    def check_supported(self) -> None:
        """Whether `bs.Experts` is the whole layer, given the right activation."""
        tensors = self._tensors
        tensors.config.check_no_transforms()
        if self.is_stacked:
            return
        for number in tensors.children(self._layer):
            parts = tensors.children(f"{self._layer}.{number}")
            others = [f"{number}.{part}" for part in parts if part not in self.projections]
            if others or not (parts or number in _OF_THE_ROUTER):
                name = f"{self._layer}.{others[0] if others else number}"
                raise tensors.error(name, "is part of the experts, but no gate, up or down")

    def load(
        self,
        experts: range,
        device: torch.device,
        input_format: str | None,
        activation: "bs.Activation",
    ) -> "bs.Experts":
        self._check_gate(activation)
        try:
            return stack_experts(self._read, experts, device, input_format, activation)
        except UnfitExpertError as error:
            stored = self._describe(error.expert, 0 if error.projection == "gate_up" else -1)
            raise self._tensors.error(stored.data, error) from None

    def parts(self, expert: int) -> list[Stored]:
        """One for each projection, quantized or not. A stack serves all experts."""
        parent = self._layer if self.is_stacked else f"{self._layer}.{expert}"
        return [describe(self._tensors, f"{parent}.{name}") for name in self.projections]

    def check_present(self) -> None:
        """Reads only headers."""
        first: list[Stored] = []
        for expert in range(1 if self.is_stacked else self.count):
            parts = self.parts(expert)
            first = first or parts
            for part, model in zip(parts, first, strict=True):
                if (part.shape, part.format, part.block) != (
                    model.shape,
                    model.format,
                    model.block,
                ):
                    cause = f"must have the shape and format of {model.data}"
                    raise self._tensors.error(part.data, cause)
                self._check_bias(part)
                if (bias_name(part) in self._tensors) != (bias_name(model) in self._tensors):
                    raise self._tensors.error(part.data, "all experts or none must have a bias")
        if any(part.format for part in first):
            self._check_shapes([self._describe(0, number) for number in range(len(first))])

    def activation(self) -> "bs.Activation":
        activation = read_activation(
            self._tensors.config,
            self._layer,
            has_gpt_oss_names=self.is_stacked,
            has_v4_names=self._has_v4_names(),
        )
        self._check_gate(activation)
        return activation

    def _check_gate(self, activation: "bs.Activation") -> None:
        if activation.is_gated == self.has_gate:
            return
        cause = f"these experts have a gate, but {activation} takes none"
        if not self.has_gate:
            names = " and ".join(self.projections)
            cause = f"these experts have no gate, only {names}, but {activation} needs one"
        raise self._tensors.error(self._layer, cause)

    def _has_v4_names(self) -> bool:
        return self._layer.removesuffix("ffn.experts") + "hc_ffn_fn" in self._tensors

    def _describe(self, expert: int, projection: int) -> Stored:
        parent = self._layer if self.is_stacked else f"{self._layer}.{expert}"
        stored = describe(self._tensors, f"{parent}.{self.projections[projection]}")
        if stored.format is None or len(stored.shape) != 2 + self.is_stacked:
            header = self._tensors.header(stored.data)
            raise self._tensors.error(stored.data, f"must be a quantized matrix, got {header}")
        return stored

    def _read(self, expert: int) -> Expert:
        tensors = self._tensors
        parts = [self._describe(expert, projection) for projection in range(len(self.projections))]
        self._check_shapes(parts)
        index = expert if self.is_stacked else None
        weights = [read_weight(tensors, part, index) for part in parts]
        biases = [self._read_bias(part, index) for part in parts]
        if len(parts) == 2:
            layout = "interleaved" if self.is_stacked else None
            return Expert(weights[0], weights[1], biases[0], biases[1], layout)
        if (biases[0] is None) != (biases[1] is None):
            raise tensors.error(parts[1].data, "gate and up must both have a bias, or neither")
        halves = [bias for bias in biases[:2] if bias is not None]
        gate_up = join_gate_and_up(weights[0], weights[1])
        return Expert(gate_up, weights[2], torch.cat(halves) if halves else None, biases[2])

    def _check_shapes(self, parts: list[Stored]) -> None:
        *leading, hidden, width = parts[-1].shape
        if hidden % 16 != 0 or width % 16 != 0 or 0 in (hidden, width):
            cause = f"its sizes must be multiples of 16, got {list(parts[-1].shape)}"
            raise self._tensors.error(parts[-1].data, cause)
        expected = (*leading, width * (1 + self.is_stacked), hidden)
        for part in parts[:-1]:
            if part.shape != expected:
                cause = f"must have shape {list(expected)} like {parts[-1].data}"
                raise self._tensors.error(part.data, f"{cause}, got {list(part.shape)}")
            if (part.format, part.block) != (parts[0].format, parts[0].block):
                raise self._tensors.error(part.data, f"must have the format of {parts[0].data}")

    def _check_bias(self, part: Stored) -> None:
        name = bias_name(part)
        if name not in self._tensors:
            if self.is_stacked:
                raise self._tensors.error(name, "is missing", beside=part.data)
        elif (header := self._tensors.header(name)).shape != part.shape[:-1]:
            raise self._tensors.error(
                name, f"must have shape {list(part.shape[:-1])}, got {header}"
            )

    def _read_bias(self, part: Stored, index: int | None) -> Tensor | None:
        self._check_bias(part)
        name = bias_name(part)
        return self._tensors.read(name, index) if name in self._tensors else None


def bias_name(stored: Stored) -> str:
    if len(stored.shape) == 3:
        return stored.module.removesuffix("_weight") + "_bias"
    return f"{stored.module}.bias"
