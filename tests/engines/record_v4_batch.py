"""Records what vLLM hands DeepSeek-V4's layers in a padded, mixed batch with drafts.

usage, on a Hopper GPU: blockscale run python record_v4_batch.py OUT.json
The model has V4-Flash's layers and caches, with 8 heads, 8 experts and an MTP layer.
"""

import dataclasses
import json
import os
import sys
import tempfile
from pathlib import Path

import torch

from blockscale.bench import _random_v4
from blockscale.bench.serving._plan import prompts

LAYERS = (0, 2, 3)  # of ratios 0, 4 and 128
DRAFTS, DECODING, ARRIVING, PADDED = 2, (270, 126), 137, 160
MOST_VALUES, MOST_COLUMNS = 512, 96
ARGUMENTS = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "max_model_len": 16384,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 512,
    "kv_cache_memory_bytes": 2 << 30,
    "gpu_memory_utilization": 0.1,
    "compilation_config": {"cudagraph_capture_sizes": [6, 12, PADDED]},
    "kernel_config": {"enable_jit_warmup": False, "enable_cutedsl_warmup": False},
    "speculative_config": {
        "method": "mtp",
        "num_speculative_tokens": DRAFTS,
        "rejection_sample_method": "synthetic",
        "synthetic_acceptance_length": 2.0,
    },
}


def write_config(folder):
    config = _random_v4.config(dataclasses.replace(_random_v4.MODELS["rank"], experts=8))
    config |= {"num_nextn_predict_layers": 1, "compress_ratios": [*config["compress_ratios"], 0]}
    Path(folder, "config.json").write_text(json.dumps(config))


def layout(tensor):
    dtype = str(tensor.dtype).removeprefix("torch.")
    return {"dtype": dtype, "shape": list(tensor.shape), "strides": list(tensor.stride())}


def describe(value):
    """Integers keep their values, and tables their first columns."""
    if dataclasses.is_dataclass(value):
        fields = {f.name: describe(getattr(value, f.name)) for f in dataclasses.fields(value)}
        return {name: field for name, field in fields.items() if field is not None}
    if not isinstance(value, torch.Tensor):
        return value if isinstance(value, int) else None
    kept = value[:, :MOST_COLUMNS] if value.dim() == 2 else value
    if value.is_floating_point() or kept.numel() > MOST_VALUES:
        return layout(value)
    return layout(value) | {"values": kept.tolist()}


def describe_layer(layer, arguments, attention, context):
    prefix = f"{layer.attn.prefix}."
    caches = {}
    for name, metadata in context.attn_metadata.items():
        if f"{name}.".startswith(prefix):
            cache = context.no_compile_layers[name].kv_cache
            place = {
                "allocation": cache.untyped_storage().data_ptr(),
                "offset": cache.data_ptr() - cache.untyped_storage().data_ptr(),
            }
            caches[name.removeprefix(prefix[:-5])] = {
                "cache": layout(cache) | place,
                "metadata": describe(metadata),
            }
    table = layer.attn.rotary_emb.cos_sin_cache
    return {
        "arguments": {name: describe(value) for name, value in arguments.items()},
        "attention": {name: describe(value) for name, value in attention.items()},
        "is_padding": describe(context.is_padding),
        "caches": caches,
        "rope": layout(table) | {"rows": {p: table[p].tolist() for p in (1, len(table) - 1)}},
        "parameters": {
            name: layout(p) for name, p in layer.named_parameters() if "routed_experts" not in name
        },
    }


def watch(record):
    """Only attention runs eagerly in a small mixed batch. A layer's arguments are the capture's."""
    from vllm.forward_context import get_forward_context
    from vllm.models.deepseek_v4.nvidia.model import DeepseekV4DecoderLayer

    forward, build = DeepseekV4DecoderLayer.forward, DeepseekV4DecoderLayer.__init__
    captured = {}

    def watched_forward(layer, *arguments, **options):
        record.setdefault("profile_run_has_metadata", bool(get_forward_context().attn_metadata))
        record.setdefault("profile_run_has_caches", layer.attn.swa_cache_layer.kv_cache.numel() > 0)
        if arguments and len(arguments[0]) == PADDED:
            names = ("x", "positions", "input_ids", "post", "comb", "streams")
            captured[layer] = dict(zip(names, arguments, strict=False))
            record["eager_calls"] = record.get("eager_calls", 0) + 1
        return forward(layer, *arguments, **options)

    def watched_build(layer, *arguments, **options):
        build(layer, *arguments, **options)
        number, attend = layer.attn.prefix.split(".")[-2], layer.attn.forward_mqa

        def watched_attend(*tensors):
            if record.get("is_recording"):
                attention = dict(zip(("q", "kv", "positions", "out"), tensors, strict=True))
                context = get_forward_context()
                if int(number) in LAYERS and len(attention["q"]) == PADDED:
                    described = describe_layer(layer, captured[layer], attention, context)
                    record.setdefault("layers", {}).setdefault(number, described)
            attend(*tensors)

        layer.attn.forward_mqa = watched_attend

    DeepseekV4DecoderLayer.forward, DeepseekV4DecoderLayer.__init__ = watched_forward, watched_build


def main():
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "BLOCKSCALE_V4": "kernels"}
    import vllm

    record = {"vllm": vllm.__version__}
    watch(record)
    with tempfile.TemporaryDirectory() as folder:
        write_config(folder)
        llm = vllm.LLM(folder, **ARGUMENTS)
    engine = llm.llm_engine

    def add(length, tokens):
        sampling = vllm.SamplingParams(max_tokens=tokens, ignore_eos=True, detokenize=False)
        engine.add_request(
            str(length), {"prompt_token_ids": prompts(1, length, length)[0]}, sampling
        )

    for length in (350, 351, 352, 353):  # these leave their pages in the tables
        add(length, 2)
    while engine.has_unfinished_requests():
        engine.step()
    for length in DECODING:
        add(length, 64)
    for _ in range(4):
        engine.step()
    add(ARRIVING, 8)
    record |= {"is_recording": True, "eager_calls": 0}
    while "layers" not in record and engine.has_unfinished_requests():
        engine.step()
    del record["is_recording"]
    Path(sys.argv[1]).write_text(json.dumps(record, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
