"""The files beside a checkpoint's weights: its tokenizer, its licence and the like."""

import fnmatch
import json
import shutil
from pathlib import Path

from blockscale.checkpoint._files import CONFIG, Files, read_json

TEMPLATES = "additional_chat_templates"
VOCABULARIES = (
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer.model.v[0-9]*",
    "tekken.json",
    "vocab.json",
    "vocab.txt",
    "*.model",
    "*.spm",
    "*.tiktoken",
)
# transformers reads these, so one that is left from another model would change this one.
SETTINGS = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
    "video_preprocessor_config.json",
)
# These describe the weights, and so are written anew or not at all.
OF_THE_WEIGHTS = (CONFIG, "hf_quant_config.json", "*.index.json")
_COPIED = (
    "tokenizer*",
    *VOCABULARIES,
    "*.json",
    "*.txt",
    "*.jinja",
    "*.py",
    "LICEN[CS]E*",
    "NOTICE*",
    "*POLICY*",
)


def matches(name: str, patterns: tuple[str, ...]) -> bool:
    """No pattern matches a hidden file, such as macOS's ._NAME."""
    return not name.startswith(".") and any(fnmatch.fnmatchcase(name, p) for p in patterns)


def copy_side_files(files: Files, folder: Path) -> list[str]:
    """Returns the names of what else lies beside the weights, hidden files aside."""
    files.fetch(*_COPIED)
    shards = set((files.index() or {}).values()) or files.shards()
    others = []
    for path in sorted(files.folder.iterdir()):
        if matches(path.name, OF_THE_WEIGHTS) or path.name in shards or path.name[0] == ".":
            continue
        if path.name == TEMPLATES:
            _check_link(path)
            (folder / TEMPLATES).mkdir()
            for template in path.glob("[!.]*"):
                _copy(template, folder / TEMPLATES / template.name)
        elif matches(path.name, _COPIED) and not path.is_dir():
            _copy(path, folder / path.name)
        elif not (path.is_dir() and folder.resolve().is_relative_to(path.resolve())):
            others.append(path.name)
    return others


def _check_link(path: Path) -> None:
    if not path.exists():
        raise ValueError(f"{path}: is a link to {path.readlink()}, which is missing")


def _copy(path: Path, target: Path) -> None:
    _check_link(path)
    if path.suffix == ".json" and path.name in (*VOCABULARIES, *SETTINGS):
        read_json(path)
        content = path.read_bytes()
        # transformers reads only UTF-8 without a byte-order mark.
        target.write_bytes(content.decode(json.detect_encoding(content)).encode())
    else:
        shutil.copyfile(path, target)
