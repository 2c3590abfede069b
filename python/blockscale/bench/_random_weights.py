"""Random weights under which activations keep their size, and checkpoints of them."""

import json
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors.torch import save_file

Tensors = dict[str, torch.Tensor]


def dense(n: int, k: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(n, k).div(k**0.5).to(dtype)


def gain(n: int) -> torch.Tensor:
    return (1 + torch.randn(n) / 10).bfloat16()


def write(
    folder: Path, config: dict[str, object], shards: Iterable[Tensors], seed: int = 0
) -> None:
    """It draws the shards one at a time, from the seed, on a GPU if there is one."""
    folder.mkdir(parents=True)
    files: dict[str, str] = {}
    torch.manual_seed(seed)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        for number, tensors in enumerate(shards, 1):
            file = f"model-{number:05}.safetensors"
            save_file({name: t.to("cpu", copy=True) for name, t in tensors.items()}, folder / file)
            files |= dict.fromkeys(tensors, file)
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(config, indent=1))
