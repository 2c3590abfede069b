"""Finds and reads the experts of one layer."""

import re

import torch
from torch import Tensor

import blockscale as bs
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

_COUNT_SETTINGS = ("n_routed_experts", "num_local_experts", "num_experts")
_ONE_EXPERT = re.compile(rf"(.*experts)\.\d+\.(?:{'|'.join(sum(SEPARATE, ()))})")


def layer_of(stored: Stored) -> str | None:
    """The expert layer that a weight belongs to."""
    if match := _ONE_EXPERT.fullmatch(stored.module):
        return match[1]
    layer, _, last = stored.module.rpartition(".")
    return layer if len(stored.shape) == 3 and last in sum(_STACKED, ()) else None


class StoredExperts:
    def __init__(self, tensors: Tensors, module: str) -> None:
        self._tensors = tensors
        self.is_stacked = False
        for self._layer in (module, f"{module}.experts"):
            for names in _STACKED:
                if any(f"{self._layer}.{n}{s}blocks" in tensors for n in names for s in "._"):
                    self._names: tuple[str, ...] = names
                    self.is_stacked = True
                    self.count = self._describe(0, 0).shape[0]
                    return
            if self._find_separate():
                return
        raise tensors.error(module, "the checkpoint has no quantized experts under this name")

    def _find_separate(self) -> bool:
        pattern = re.compile(rf"{re.escape(self._layer)}\.(\d+)\.(\w+)\.")
        found = [match for name in self._tensors if (match := pattern.match(name))]
        for names in SEPARATE:
            if numbers := [int(match[1]) for match in found if match[2] in names]:
                stated = [self._tensors.setting(name) for name in _COUNT_SETTINGS]
                self._names = names
                self.count = max(max(numbers) + 1, *(n if type(n) is int else 0 for n in stated))
                return True
        return False

    def load(
        self,
        experts: range,
        device: torch.device,
        input_format: str | None,
        activation: "bs.SwiGLU",
    ) -> "bs.Experts":
        try:
            return stack_experts(self._read, experts, device, input_format, activation)
        except UnfitExpertError as error:
            stored = self._describe(error.expert, 0 if error.projection == "gate_up" else -1)
            raise self._tensors.error(stored.data, error) from None

    def check_present(self) -> None:
        """Reads only headers."""
        parents = [f"{self._layer}.{expert}" for expert in range(self.count)]
        for parent in [self._layer] if self.is_stacked else parents:
            for name in self._names:
                describe(self._tensors, f"{parent}.{name}")

    def activation(self) -> "bs.SwiGLU":
        """The config's. Where that is silent, the one that the model is known to have."""
        setting, config = self._tensors.setting, self._tensors.files.folder / "config.json"
        default_limit, alpha, up_offset = None, 1.0, 0.0
        if self.is_stacked or setting("model_type") == "gpt_oss":
            default_limit, alpha, up_offset = 7.0, 1.702, 1.0
        elif setting("hidden_act", "silu") not in ("silu", "swish"):
            raise ValueError(f"{config}: hidden_act must be silu, got {setting('hidden_act')!r}")
        elif setting("model_type") == "deepseek_v4" or self._has_v4_names():
            default_limit = 10.0
        try:
            # DeepSeek's code takes a limit of 0 for none.
            limit = setting("swiglu_limit", default_limit) or None
            return bs.SwiGLU(limit, setting("swiglu_alpha", alpha), up_offset)
        except ValueError as error:
            raise ValueError(f"{config}: {error}") from None

    def _has_v4_names(self) -> bool:
        return self._layer.replace(".ffn.experts", ".hc_ffn_fn") in self._tensors

    def _describe(self, expert: int, projection: int) -> Stored:
        parent = self._layer if self.is_stacked else f"{self._layer}.{expert}"
        stored = describe(self._tensors, f"{parent}.{self._names[projection]}")
        if stored.format is None or len(stored.shape) != 2 + self.is_stacked:
            header = self._tensors.header(stored.data)
            raise self._tensors.error(stored.data, f"must be a quantized matrix, got {header}")
        return stored

    def _read(self, expert: int) -> Expert:
        tensors = self._tensors
        parts = [self._describe(expert, projection) for projection in range(len(self._names))]
        self._check_shapes(parts)
        index = expert if self.is_stacked else None
        weights = [read_weight(tensors, part, index) for part in parts]
        biases = [self._read_bias(part, index) for part in parts]
        if self.is_stacked:
            return Expert(weights[0], weights[1], biases[0], biases[1], "interleaved")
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

    def _read_bias(self, part: Stored, index: int | None) -> Tensor | None:
        name = bias_name(part)
        if name not in self._tensors:
            if self.is_stacked:
                raise self._tensors.error(name, "is missing", beside=part.data)
            return None
        header = self._tensors.header(name)
        if header.shape != part.shape[:-1]:
            raise self._tensors.error(
                name, f"must have shape {list(part.shape[:-1])}, got {header}"
            )
        return self._tensors.read(name, index)


def bias_name(stored: Stored) -> str:
    if len(stored.shape) == 3:
        return stored.module.removesuffix("_weight") + "_bias"
    return f"{stored.module}.bias"
