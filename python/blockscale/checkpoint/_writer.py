"""Writes a checkpoint shard by shard."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from blockscale.checkpoint._files import INDEX

# A shard is held in memory until it is written.
_LEAST_SHARD_BYTES = 256 << 20
_MOST_SHARD_BYTES = 4 << 30


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


class ShardWriter:
    def __init__(self, folder: Path) -> None:
        self.bytes = 0
        self.shards = 0
        self._folder = folder
        self._pending: dict[str, Tensor] = {}
        self._pending_bytes = 0
        self._shard_of: dict[str, int] = {}

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        size = sum(tensor.nbytes for tensor in tensors.values())
        if self._pending_bytes + size > _MOST_SHARD_BYTES:
            self._end_shard()
        self._pending.update(tensors)
        self._pending_bytes += size

    def end_layer(self) -> None:
        if self._pending_bytes >= _LEAST_SHARD_BYTES:
            self._end_shard()

    def _end_shard(self) -> None:
        if not self._pending:
            return
        path = self._folder / str(self.shards)
        try:
            safetensors.torch.save_file(self._pending, path, {"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(f"{path}: cannot be written: {error}") from None
        path.chmod(self._folder.stat().st_mode & 0o666)  # safetensors ignores the umask
        self._shard_of.update(dict.fromkeys(self._pending, self.shards))
        self.bytes += self._pending_bytes
        self.shards += 1
        self._pending, self._pending_bytes = {}, 0

    def finish(self) -> None:
        """Names the shards, now that their number is known. Even one has an index."""
        self._end_shard()
        names = [f"model-{n + 1:05}-of-{self.shards:05}.safetensors" for n in range(self.shards)]
        for number, name in enumerate(names):
            (self._folder / str(number)).rename(self._folder / name)
        weight_map = {tensor: names[number] for tensor, number in self._shard_of.items()}
        index = {"metadata": {"total_size": self.bytes}, "weight_map": weight_map}
        write_json(self._folder / INDEX, index)
