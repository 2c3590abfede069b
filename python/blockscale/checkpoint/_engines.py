"""What vLLM and SGLang demand of a checkpoint's layers, by their source."""

import collections
from collections.abc import Iterable, Sequence

# Engines join these siblings into one matrix, in this order. It has one format, and in NVFP4 one
# global scale. A name that comes twice belongs to the first set whose first name is there.
_JOINED = (
    ("q_a_proj", "kv_a_proj_with_mqa", "kv_proj", "g_proj"),
    ("q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj", "g_a_proj", "g_proj", "output_gate_proj"),
    ("k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("key_proj", "value_proj"),
    ("wq_a", "wkv"),
    ("gate_proj", "up_proj", "dense_h_to_4h"),
    ("w1", "w3"),
    ("fc1", "fc3"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("input_mix_weight_down", "block_inject_weight"),
)
_BLOCK = 128


def joined_sets(modules: Iterable[str]) -> list[tuple[str, ...]]:
    """Each module is in one, if only by itself."""
    siblings: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for module in modules:
        parent, _, last = module.rpartition(".")
        siblings[parent][last] = module
    sets = []
    for rest in siblings.values():
        for names in (names for names in _JOINED if names[0] in rest):
            sets.append(tuple(rest.pop(name) for name in names if name in rest))
        sets += [(module,) for module in rest.values()]
    return sets


def as_joined(names: Sequence[str]) -> list[str]:
    """One of joined_sets(). Where Gemma 4 has no v_proj, engines load k_proj a second time."""
    return [*names, names[-1]] if names[-1].endswith(".k_proj") and len(names) > 1 else [*names]


def absent_siblings(modules: Iterable[str]) -> dict[str, str]:
    """Each such v_proj, by its k_proj. Engines look it up in the config all the same."""
    lasts = (names[-1] for names in joined_sets(modules) if len(as_joined(names)) > len(names))
    return {name: name.removesuffix("k_proj") + "v_proj" for name in lasts}


def fits_blocks(shapes: Sequence[Sequence[int]]) -> bool:
    """Whether engines take these [N, K], joined, as FP8 in blocks of 128 x 128 with FP8 inputs."""
    sizes = [*(shape[1] for shape in shapes), *(shape[0] for shape in shapes[:-1])]
    return all(size % _BLOCK == 0 for size in sizes)


def is_batched(module: str) -> bool:
    """DeepSeek-V4's wo_a, whose class in vLLM the target "Linear" does not match."""
    return module.rpartition(".")[2] in ("wo_a", "o_a_proj")


def must_be_floats(module: str, format: str, block: tuple[int, int] | None) -> bool:
    """Engines use these weights outside their linear layers, and only in some formats."""
    words = module.split(".")
    if is_batched(module):
        return (format, block) != ("fp8", (_BLOCK, _BLOCK))
    if words[-1] == "kv_b_proj":
        return format != "fp8"
    return "indexer" in words and words[-1] in ("wk", "weights_proj")
