"""The tensors in a checkpoint's shards, read one at a time."""

import collections
import functools
from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor

from blockscale.checkpoint._config import Config
from blockscale.checkpoint._files import CONFIG, Files
from blockscale.checkpoint._shard import Header, Shard


class Tensors:
    """What is read owns its memory."""

    def __init__(self, files: Files) -> None:
        self.files = files
        self.config = Config(files.folder / CONFIG, files.json(CONFIG))
        self._opened: dict[str, Shard] = {}
        self._shards = files.index() or self._scan()

    def __contains__(self, name: str) -> bool:
        return name in self._shards

    def __iter__(self) -> Iterator[str]:
        return iter(self._shards)

    def __getstate__(self) -> dict[str, Any]:
        return {"files": self.files, "config": self.config.settings, "_shards": self._shards}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.files, self._shards, self._opened = state["files"], state["_shards"], {}
        self.config = Config(self.files.folder / CONFIG, state["config"])

    def children(self, parent: str) -> Collection[str]:
        """The words that follow `parent` and a dot in the tensors' names."""
        return self._tree.get(parent, {}).keys()

    @functools.cached_property
    def _tree(self) -> dict[str, dict[str, None]]:
        tree: dict[str, dict[str, None]] = collections.defaultdict(dict)
        for name in self._shards:
            while name:
                name, _, last = name.rpartition(".")
                if last in tree[name]:
                    break
                tree[name][last] = None
        return tree

    def error(self, name: str, cause: object, *, beside: str = "") -> ValueError:
        """For a missing tensor, it names the file of the one `beside` it."""
        shard = self._shards.get(name) or self._shards.get(beside)
        place = self.files.source if shard is None else self.files.folder / shard
        return ValueError(f"{place}: tensor {name!r}: {cause}")

    def header(self, name: str) -> Header:
        return self._shard_of(name).headers[name]

    def read(self, name: str, index: int | None = None) -> Tensor:
        """The whole tensor, or that entry of its first dimension."""
        shard = self._shard_of(name)
        try:
            return shard.read(name, index)
        except ValueError as error:
            raise self.error(name, f"cannot be read: {error}") from None

    def _shard_of(self, name: str) -> Shard:
        if name not in self._shards:
            raise self.error(name, "the checkpoint has no such tensor")
        shard = self._open(self._shards[name], f"tensor {name!r}: ")
        if name not in shard.headers:
            raise self.error(name, "the index lists it, but the shard lacks it")
        return shard

    def _open(self, shard: str, subject: str) -> Shard:
        if shard not in self._opened:
            path = self.files.shard(shard)
            try:
                self._opened[shard] = Shard(path)
            except ValueError as error:
                raise ValueError(f"{path}: {subject}{error}") from None
        return self._opened[shard]

    def _scan(self) -> dict[str, str]:
        shards: dict[str, str] = {}
        for shard in self.files.shards():
            for name in sorted(self._open(shard, "").headers):
                if shards.setdefault(name, shard) != shard:
                    raise ValueError(
                        f"{self.files.folder / shard}: tensor {name!r}: {shards[name]} has it too, "
                        "and there is no index"
                    )
        return shards

    def check_indexed(self) -> None:
        """An index hides the tensors that it leaves out. This looks at the shards read so far."""
        for name, shard in self._opened.items():
            if hidden := sorted(tensor for tensor in shard.headers if tensor not in self):
                raise ValueError(
                    f"{self.files.folder / name}: tensor {hidden[0]!r}: the shard has it, but the "
                    "index does not list it"
                )
