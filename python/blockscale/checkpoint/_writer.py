"""Writes a checkpoint shard by shard, into a folder that appears whole or not at all."""

import contextlib
import json
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from blockscale.checkpoint._files import CONFIG, INDEX, ONLY_SHARD, Files

_MOST_SHARD_BYTES = 4 << 30
_SIDE_FILES = ("*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py", "LICENSE*", "NOTICE*")


@contextlib.contextmanager
def new_folder(out: Path, source: Path, *, overwrite: bool) -> Iterator[Path]:
    """A hidden folder beside `out`, which takes its place if the block ends without an error."""
    out = out.resolve()
    _check_replaceable(out, source.resolve(), overwrite)
    hidden = f".{out.name}.{secrets.token_hex(4)}"
    partial, previous = out.with_name(f"{hidden}.partial"), out.with_name(f"{hidden}.previous")
    partial.mkdir(parents=True)
    try:
        yield partial
        for path in partial.iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())
        _check_replaceable(out, source.resolve(), overwrite)
        if overwrite and out.exists():
            out.rename(previous)
        partial.rename(out)
    finally:
        if previous.exists() and not out.exists():
            previous.rename(out)
        shutil.rmtree(previous if not partial.exists() else partial, ignore_errors=True)


def _check_replaceable(out: Path, source: Path, overwrite: bool) -> None:
    if source.is_relative_to(out):
        raise ValueError(f"{out}: holds the model that is being read; write to another folder")
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    if not out.is_dir():
        raise ValueError(f"{out}: is a file, but a checkpoint is a folder")
    if not (out / CONFIG).exists() or not any(out.glob("*.safetensors")):
        raise ValueError(f"{out}: is not empty, and is never replaced since it is no checkpoint")
    if not overwrite:
        raise ValueError(f"{out}: already holds a checkpoint; pass --overwrite to replace it")


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def copy_side_files(files: Files, folder: Path) -> None:
    """The tokenizer, the licence and the like. transformers cannot read a byte-order mark."""
    files.fetch(*_SIDE_FILES)
    for path in (path for pattern in _SIDE_FILES for path in files.folder.glob(pattern)):
        is_outdated = path.name in (CONFIG, "hf_quant_config.json") or ".index." in path.name
        if path.is_file() and not is_outdated:
            mark = b"\xef\xbb\xbf" if path.suffix == ".json" else b""
            (folder / path.name).write_bytes(path.read_bytes().removeprefix(mark))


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
            self.end_shard()
        self._pending.update(tensors)
        self._pending_bytes += size

    def end_shard(self) -> None:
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
        """Names the shards, now that their number is known."""
        self.end_shard()
        names = [f"model-{n + 1:05}-of-{self.shards:05}.safetensors" for n in range(self.shards)]
        for number, name in enumerate(names if self.shards > 1 else [ONLY_SHARD]):
            (self._folder / str(number)).rename(self._folder / name)
        if self.shards > 1:
            weight_map = {tensor: names[number] for tensor, number in self._shard_of.items()}
            index = {"metadata": {"total_size": self.bytes}, "weight_map": weight_map}
            write_json(self._folder / INDEX, index)
