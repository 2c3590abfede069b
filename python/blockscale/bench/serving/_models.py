"""The models that the comparison writes for itself, with random weights."""

import shutil
import subprocess
import sys
from pathlib import Path

from blockscale.bench import _random_gpt_oss, _random_llama, _random_v4
from blockscale.bench._random_weights import write

NAMES = ("whole", "rank", "gpt-oss-20b", "llama-8b-nvfp4")


def write_model(name: str, folder: Path) -> None:
    if name in _random_v4.MODELS:
        sizes = _random_v4.MODELS[name]
        write(folder, _random_v4.config(sizes), _random_v4.shards(sizes))
        return
    if name == "gpt-oss-20b":
        shape = _random_gpt_oss.Sizes()
        write(folder, _random_gpt_oss.config(shape), _random_gpt_oss.shards(shape))
        return
    floats, llama = folder.with_name(f"{folder.name}-bfloat16"), _random_llama.Sizes()
    write(floats, _random_llama.config(llama), _random_llama.shards(llama))
    quantize = [sys.executable, "-m", "blockscale", "quantize", "--format", "nvfp4"]
    subprocess.run([*quantize, floats, folder], stdout=sys.stderr, check=True)
    shutil.rmtree(floats)
