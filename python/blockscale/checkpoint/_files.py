"""The files of a checkpoint: a folder, one file, or a repository on the Hub."""

import json
import os
import re
from pathlib import Path
from typing import Any

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
ONLY_SHARD = "model.safetensors"

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_NUMBERED = re.compile(r"([^.].*-)(\d{1,5})(-of-(\d{1,5})\.safetensors)")
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")


def read_json(path: Path) -> dict[str, Any]:
    """Given bytes, json finds the encoding and skips a byte-order mark."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"{path}: cannot be read as JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path}: must hold a JSON object, got {type(content).__name__}")
    return content


class Files:
    """Files on the Hub are fetched when they are first needed, all from one commit."""

    folder: Path

    def __init__(
        self,
        source: str | os.PathLike[str],
        revision: str | None = None,
        subfolder: str = "",
        **hub_options: Any,
    ) -> None:
        if not isinstance(source, str | os.PathLike) or source == "":
            raise ValueError(f"a checkpoint must be a path or a Hub id, got {source!r}")
        self.source = os.fspath(source)
        self._subfolder = Path(subfolder)
        self._hub: dict[str, Any] | None = None
        self._only_file: Path | None = None
        path = Path(self.source).expanduser().absolute()
        if path.exists():
            if revision is not None:
                raise ValueError(f"{path}: a revision needs a Hub id, but this is a local path")
            self._only_file = None if path.is_dir() else path
            self.folder = path / subfolder if path.is_dir() else path.parent
        elif _is_hub_id(source):
            self._hub = {**hub_options, "revision": revision}
            snapshot = self.fetch(CONFIG, INDEX)
            self._hub["revision"] = snapshot.name
            self.folder = snapshot / subfolder
        else:
            raise ValueError(f"{path}: there is no such file or folder")
        if self._only_file is not None and path.suffix != ".safetensors":
            raise ValueError(f"{path}: only .safetensors files are read, never pickles")

    def fetch(self, *patterns: str) -> Path:
        """Makes sure that whichever files match are on disk. Returns the top folder."""
        if self._hub is None:
            return self.folder
        import huggingface_hub

        from blockscale.checkpoint._progress import LateBar

        allowed = [(self._subfolder / pattern).as_posix() for pattern in patterns]
        try:
            folder = huggingface_hub.snapshot_download(
                self.source, allow_patterns=allowed, tqdm_class=LateBar, **self._hub
            )
        except Exception as error:  # which may be any HTTP library's
            raise ValueError(
                f"{self.source}: there is no such file or folder, and fetching "
                f"{', '.join(allowed)} from the Hub failed: {error}"
            ) from error
        return Path(str(folder))

    def json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        path = self.folder / name
        if not path.exists() and name not in (CONFIG, INDEX):
            self.fetch(name)
        return read_json(path) if os.path.lexists(path) else {}

    def index(self) -> dict[str, str] | None:
        """The shard of each tensor. As in transformers, a model.safetensors outranks an index."""
        path = self.folder / INDEX
        if self._only_file or not os.path.lexists(path) or (self.folder / ONLY_SHARD).exists():
            return None
        shards = read_json(path).get("weight_map")
        if not isinstance(shards, dict) or not shards:
            raise ValueError(f"{path}: must have a weight_map from tensors to shards")
        checked = set()
        for tensor, shard in shards.items():
            if not isinstance(shard, str) or shard not in checked:
                if cause := self._fault_of_shard_name(shard):
                    raise ValueError(f"{path}: tensor {tensor!r}: its shard {shard!r} {cause}")
                checked.add(shard)
        return shards

    def shards(self) -> list[str]:
        """Of a checkpoint without an index."""
        if self._only_file is not None:
            return [self._only_file.name]
        for pattern in (ONLY_SHARD, "*.safetensors"):
            self.fetch(pattern)
            # macOS leaves a hidden ._NAME beside each file.
            if found := sorted(p.name for p in self.folder.glob(pattern) if p.name[0] != "."):
                return found
        raise ValueError(f"{self.folder}: holds no .safetensors file, and pickles are never read")

    def check_whole_series(self) -> None:
        """A name such as model-00001-of-00002.safetensors tells of the others."""
        names = set((self.index() or {}).values()) or set(self.shards())
        series = {
            (m[1], len(m[2]), m[3], int(m[4])) for n in names if (m := _NUMBERED.fullmatch(n))
        }
        for start, digits, end, count in sorted(series):
            every = [f"{start}{number:0{digits}}{end}" for number in range(count + 1)]
            # Some count from 0.
            numbers = every if every[0] in names else every[1:]
            if sum(name in names for name in numbers) < count:
                missing = next(name for name in numbers if name not in names)
                is_there = (self.folder / missing).exists()
                cause = "is not among those read" if is_there else "is missing"
                raise ValueError(f"{self.folder / missing}: this shard of {count} {cause}")

    def shard(self, name: str) -> Path:
        path = self.folder / name
        if not path.exists():
            self.fetch(name)
        return path

    def _fault_of_shard_name(self, name: object) -> str | None:
        if not isinstance(name, str) or not name.endswith(".safetensors") or "\0" in name:
            return "is not a .safetensors file"
        homes = [self.folder]
        for parent in self.folder.resolve().parents:
            if parent.name == "snapshots" and parent.parent.name.startswith("models--"):
                homes += [parent.parent / "blobs", parent.parent.parent / "blobs"]
        target = Path(os.path.realpath(self.folder / name))
        is_plain = not Path(name).is_absolute() and ".." not in Path(name).parts
        is_inside = is_plain and any(target.is_relative_to(home.resolve()) for home in homes)
        return None if is_inside else "points outside the checkpoint's folder"


def _is_hub_id(source: str | os.PathLike[str]) -> bool:
    return (
        isinstance(source, str)
        and _HUB_ID.fullmatch(source) is not None
        and not source.endswith((".safetensors", *_PICKLES))
    )
