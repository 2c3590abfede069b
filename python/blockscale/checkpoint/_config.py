"""What a checkpoint's config.json says, as far as that needs no model library."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# Building a model takes time and memory for each, before any tensor could contradict the config.
_LIMITS = (
    (re.compile(r"(num|n)_(\w+_)?(layers?|blocks)|\w*(coder|mtp|num)_layers|depths?"), 1024),
    (re.compile(r"(\w+_)?(num|n)_(\w+_)?experts"), 16384),
)


class Config:
    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        self.path, self.settings = path, settings
        text = settings.get("text_config")
        # A multimodal model keeps those of its language model apart.
        self.text: dict[str, Any] = settings | (text if isinstance(text, dict) else {})
        for key, value in _entries(settings):
            counts = [n for n in (value if isinstance(value, list) else [value]) if _is_number(n)]
            for pattern, most in _LIMITS:
                if counts and max(counts) > most and pattern.fullmatch(key):
                    raise self.error(f"{key} must be at most {most}, got {max(counts)}")

    def error(self, cause: object) -> ValueError:
        return ValueError(f"{self.path}: {cause}")

    def is_family(self, *prefixes: str) -> bool:
        kinds = (self.settings.get("model_type"), self.text.get("model_type"))
        return any(isinstance(kind, str) and kind.startswith(prefixes) for kind in kinds)

    def _of_quantization(self) -> Iterator[tuple[str, Any]]:
        for part in (self.settings, self.text):
            for key in ("quantization_config", "compression_config"):
                yield from _entries(part.get(key))

    @functools.cached_property
    def declared_blocks(self) -> list[tuple[int, ...]]:
        blocks = (
            tuple(value)
            for key, value in self._of_quantization()
            if key in ("weight_block_size", "block_structure") and isinstance(value, list)
            if len(value) == 2 and all(isinstance(size, int) and size > 0 for size in value)
        )
        return list(dict.fromkeys(blocks))

    @functools.cached_property
    def _transforms_activations(self) -> bool:
        places = (str(value) for key, value in self._of_quantization() if key == "location")
        return any(not place.startswith("weight_") for place in places)

    def check_no_transforms(self) -> None:
        """Those of weights are folded in already."""
        if self._transforms_activations:
            raise self.error("transform_config: transforms of activations are not supported")


def _is_number(value: object) -> bool:
    return isinstance(value, int | float)


def _entries(content: Any) -> Iterator[tuple[str, Any]]:
    """Every key and its value, at any depth."""
    pending = [content]
    while pending:
        part = pending.pop()
        if isinstance(part, dict):
            yield from part.items()
            pending += part.values()
        elif isinstance(part, list):
            pending += part
