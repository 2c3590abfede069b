"""The folder that a checkpoint is written to. Nothing but a checkpoint's own files is replaced.

The new files are gathered in a hidden folder inside it, and move up once all are whole. So the
folder itself stays what it was, be it a mount point or the working directory.
"""

import contextlib
import filecmp
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from blockscale.checkpoint._files import CONFIG, INDEX, Files, read_json
from blockscale.checkpoint._side_files import SETTINGS, TEMPLATES, VOCABULARIES, matches

_SHARD = re.compile(r"model(-\d+-of-\d+)?\.safetensors")
# Without the patterns that could match a file of the user's.
_OWN = (
    *(CONFIG, INDEX, "hf_quant_config.json", "spiece.model", "sentencepiece.bpe.model"),
    *SETTINGS,
    *(name for name in VOCABULARIES if not name.startswith("*")),
)
_MOST_LINKS = 40  # that Linux follows


class Destination:
    def __init__(self, out: Path, source: Files, *, overwrite: bool) -> None:
        self.folder = Path(os.path.realpath(out.expanduser()))
        self.kept: list[str] = []  # files of the user's that differ from the new ones of that name
        self._source, self._overwrite = source, overwrite

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        """A folder whose files take the old checkpoint's place if the block ends without error."""
        self._check()
        created = [path for path in (self.folder, *self.folder.parents) if not path.exists()]
        hidden = f".blockscale-{secrets.token_hex(4)}"
        partial, previous = (self.folder / f"{hidden}.{kind}" for kind in ("partial", "previous"))
        try:
            partial.mkdir(parents=True)
            yield partial
            for path in _files_in(partial):
                with (partial / path).open("rb") as file:
                    os.fsync(file.fileno())
            self._check()
            self._swap(partial, previous)
            shutil.rmtree(previous)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
            for path in (previous / TEMPLATES, previous, *created):
                with contextlib.suppress(OSError):  # unless it is empty
                    path.rmdir()

    def _check(self) -> None:
        out = self.folder
        if not out.exists():
            return
        if not out.is_dir():
            raise ValueError(f"{out}: is a file, but a checkpoint is a folder")
        source = self._source.folder.resolve()
        if any(out.samefile(folder) for folder in (source, *source.parents)):
            raise ValueError(f"{out}: holds the model that is being read; write to another folder")
        if all(path.name.startswith(".") or path.name == "lost+found" for path in out.iterdir()):
            return
        if not os.path.lexists(out / CONFIG) or not any(out.glob("*.safetensors")):
            raise ValueError(f"{out}: is not empty, and is left alone since it is no checkpoint")
        own = {out / path for path in self._own_files()}
        for path in (source / name for name in _files_in(source)):
            if any(link in own or link == out / TEMPLATES for link in _links_from(path)):
                raise ValueError(
                    f"{out}: holds the model that is being read, since {path} is a link into it; "
                    "write to another folder"
                )
        if not self._overwrite:
            raise ValueError(f"{out}: already holds a checkpoint; pass --overwrite to replace it")

    def _own_files(self) -> list[Path]:
        """The config comes first."""
        listed: set[str] = set()
        with contextlib.suppress(ValueError, KeyError, AttributeError):  # no index, or a bad one
            shards = map(str, read_json(self.folder / INDEX)["weight_map"].values())
            listed = {shard for shard in shards if shard.endswith(".safetensors")}
        own = [
            path
            for path in _files_in(self.folder)
            if matches(str(path), (*_OWN, TEMPLATES, f"{TEMPLATES}/*.jinja"))
            or _SHARD.fullmatch(str(path))
            or str(path) in listed
        ]
        return sorted(own, key=lambda path: path != Path(CONFIG))

    def _swap(self, partial: Path, previous: Path) -> None:
        """The config leaves first and arrives last, so that no mix of both ever opens."""
        out, old = self.folder, self._own_files()
        moves = [(out / path, previous / path) for path in old]
        for path in sorted(_files_in(partial), key=lambda path: path == Path(CONFIG)):
            if path in old or path.parent in old or not os.path.lexists(out / path):
                moves.append((partial / path, out / path))
            elif (out / path).is_dir():
                raise ValueError(f"{out / path}: is a folder, where the checkpoint has a file")
            elif not (out / path).exists() or not filecmp.cmp(partial / path, out / path, False):
                self.kept.append(str(path))
        previous.mkdir()
        begun = []
        try:
            for source, target in moves:
                begun.append((source, target))
                target.parent.mkdir(exist_ok=True)
                source.rename(target)
        except BaseException:
            for source, target in reversed(begun):
                if source.name == TEMPLATES and source.is_dir() and not source.is_symlink():
                    source.rmdir()  # which was made in place of a link
                if not os.path.lexists(source):
                    target.rename(source)
            raise


def _files_in(folder: Path) -> list[Path]:
    """Files and links, as relative paths: those at the top, and the chat templates."""
    paths = list(folder.iterdir())
    if (folder / TEMPLATES).is_dir() and not (folder / TEMPLATES).is_symlink():
        paths += (folder / TEMPLATES).iterdir()
    return [path.relative_to(folder) for path in paths if path.is_symlink() or not path.is_dir()]


def _links_from(path: Path) -> Iterator[Path]:
    """Every entry on the way to a file. Replacing any would change what `path` reads."""
    for _ in range(_MOST_LINKS):
        path = path.parent.resolve() / path.name
        yield path
        if not path.is_symlink():
            return
        path = path.parent / path.readlink()
