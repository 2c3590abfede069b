"""Whole checkpoints with random weights, and the table that a plug-in makes of them."""

import dataclasses

from blockscale.bench import _random_gpt_oss, _random_llama, _random_v4
from blockscale.bench._random_weights import write

TINY_V4 = _random_v4.MODELS["tiny"]
TINY_LLAMA = _random_llama.Sizes(2, hidden=256, width=384, key_heads=1, vocabulary=512)

# Two ranks get three and two blocks of an expert's width.
TINY_GPT_OSS = _random_gpt_oss.Sizes(2, 192, 160, experts=8, heads=4, key_heads=2, vocabulary=512)


def write_v4(folder, seed=0, **changes):
    sizes = dataclasses.replace(TINY_V4, **changes)
    config = _random_v4.config(sizes) | {"max_position_embeddings": 1024}  # for a small RoPE table
    config["rope_scaling"]["original_max_position_embeddings"] = 64
    write(folder, config, _random_v4.shards(sizes), seed)
    return folder


def write_llama(folder):
    write(folder, _random_llama.config(TINY_LLAMA), _random_llama.shards(TINY_LLAMA))
    return folder


def write_gpt_oss(folder, seed=0, **changes):
    sizes = dataclasses.replace(TINY_GPT_OSS, **changes)
    write(folder, _random_gpt_oss.config(sizes), _random_gpt_oss.shards(sizes), seed)
    return folder


def rows(model):
    """The start-up table, as rows of what, who runs it, and why."""
    cells = [line.split("|") for line in model.blockscale_table.splitlines()[2:]]
    return [(row[0].strip(), row[2].strip(), row[3].strip()) for row in cells if len(row) > 3]
