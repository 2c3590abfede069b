"""What one side of a comparison measures, and on which prompts."""

import dataclasses
from typing import Any

import torch

SCORED_TOKENS = 3000
_IDS = (10, 16000)  # no special token, and within any vocabulary that is worth timing

Figures = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Plan:
    model: str
    sequences: list[int]  # ascending
    context: int
    prefill: int
    arguments: dict[str, Any]  # vLLM's, by their names in Python


def prompts(count: int, length: int, seed: int) -> list[list[int]]:
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(*_IDS, (count, length), generator=generator).tolist()
