"""The tensors in a checkpoint's shards, read one at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
from torch import Tensor

from blockscale.checkpoint._files import CONFIG, Files

_MOST_OPEN_SHARDS = 8


class Header(NamedTuple):
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"


class Tensors:
    """What is read owns its memory. No file stays mapped, since its pages would pile up."""

    def __init__(self, files: Files) -> None:
        self.files = files
        self.config = files.json(CONFIG)
        self._open_shards: dict[str, Any] = {}
        self._shards = files.index() or self._scan()

    def __contains__(self, name: str) -> bool:
        return name in self._shards

    def __iter__(self) -> Iterator[str]:
        return iter(self._shards)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_open_shards": {}}

    def setting(self, name: str, default: Any = None) -> Any:
        """From the config, where a multimodal model keeps it under text_config."""
        for config in (self.config.get("text_config"), self.config):
            if isinstance(config, dict) and name in config:
                return config[name]
        return default

    def error(self, name: str, cause: object, *, beside: str = "") -> ValueError:
        """For a missing tensor, it names the file of the one `beside` it."""
        shard = self._shards.get(name) or self._shards.get(beside)
        place = self.files.source if shard is None else self.files.folder / shard
        return ValueError(f"{place}: tensor {name!r}: {cause}")

    def header(self, name: str) -> Header:
        shard = self._shard_of(name)
        try:
            part = shard.get_slice(name)
        except safetensors.SafetensorError:
            raise self.error(name, "the index lists it, but the shard lacks it") from None
        return Header(part.get_dtype(), tuple(part.get_shape()))

    def read(self, name: str, index: int | None = None) -> Tensor:
        """The whole tensor, or that entry of its first dimension."""
        dtype = self.header(name).dtype
        try:
            if index is None and dtype != "F4":
                tensor: Tensor = self._shard_of(name).get_tensor(name)
                return tensor
            # Without a mapping, safetensors reads all of a tensor for a slice, and fails on F4.
            with safetensors.safe_open(self.files.shard(self._shards[name]), "pt") as shard:
                tensor = shard.get_tensor(name)
                return (tensor if index is None else tensor[index]).clone()
        except (OSError, RuntimeError, safetensors.SafetensorError) as error:
            raise self.error(name, f"cannot be read: {error}") from None

    def _shard_of(self, name: str) -> Any:
        if name not in self._shards:
            raise self.error(name, "the checkpoint has no such tensor")
        shard = self._shards[name]
        handle = self._open_shards.get(shard)
        if handle is None:
            handle = _open(self.files.shard(shard), f"tensor {name!r}: ")
            self._open_shards = dict(
                [*self._open_shards.items(), (shard, handle)][-_MOST_OPEN_SHARDS:]
            )
        return handle

    def _scan(self) -> dict[str, str]:
        shards: dict[str, str] = {}
        for shard in self.files.shards():
            path = self.files.shard(shard)
            for name in _open(path, "").keys():  # noqa: SIM118
                if shards.setdefault(name, shard) != shard:
                    raise ValueError(
                        f"{path}: tensor {name!r}: {shards[name]} has it too, and there is no index"
                    )
        return shards


def _open(path: Path, subject: str) -> Any:
    if not path.is_file():
        raise ValueError(f"{path}: {subject}the file is missing")
    try:
        return safetensors.safe_open(path, "pt", backend="pread")
    except (OSError, safetensors.SafetensorError) as error:
        raise ValueError(f"{path}: {subject}the file is truncated or damaged: {error}") from None
