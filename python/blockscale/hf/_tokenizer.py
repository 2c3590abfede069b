"""A checkpoint's tokenizer."""

import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from blockscale.checkpoint._files import CONFIG, Files
from blockscale.checkpoint._side_files import VOCABULARIES, copy_side_files, matches


def tokenize(files: Files, config: Any, text: str) -> Tensor:
    # The copies are checked, and are in the one encoding that transformers reads.
    with tempfile.TemporaryDirectory() as folder:
        copy_side_files(files, Path(folder))
        names = sorted(path.name for path in Path(folder).iterdir())
        found = [name for name in names if matches(name, VOCABULARIES)]
        if not found:
            raise ValueError(
                f"{files.folder}: holds no tokenizer: tokenizer.json is missing, and so is any "
                "other vocabulary"
            )
        path = files.folder / ("tokenizer.json" if "tokenizer.json" in found else found[0])
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                folder, config=config, trust_remote_code=False
            )
            ids = tokenizer(text, verbose=False).input_ids
        except Exception as error:  # tokenizers raises a bare one
            others = [n for n in ("merges.txt", "tokenizer_config.json") if n in names]
            cause = f"{type(error).__name__}: {error}".replace(folder, str(files.folder))
            raise ValueError(
                f"{' or '.join([str(path), *others])}: gives no working tokenizer: {cause}"
            ) from error
    if tokenizer.vocab_size <= len(tokenizer.all_special_ids):
        cause = (
            "merges.txt is missing"
            if path.name == "vocab.json" and "merges.txt" not in names
            else "it has no words"
        )
        raise ValueError(f"{path}: gives no working tokenizer: {cause}")
    size = config.get_text_config().vocab_size
    if max(ids, default=0) >= size:
        raise ValueError(
            f"{path}: gives the token {max(ids)}, but {CONFIG} has a vocab_size of {size}"
        )
    if len(ids) < 2:
        raise ValueError(f"the text must have at least two tokens, got {len(ids)}")
    return torch.tensor(ids)
