"""A few layers of Gemma 4, Nemotron-H and DeepSeek-V4.1, with their real widths and random weights.

They have few experts, and a small vocabulary.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import blockscale as bs
from blockscale.bench import _random_v4
from blockscale.bench._random_weights import Tensors, dense, gain, write
from blockscale.cli import app

VOCABULARY = 4096
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

_COMMON: dict[str, Any] = {"vocab_size": VOCABULARY, "max_position_embeddings": 32768}
# By transformers' names for them.
NVFP4_MODELS: dict[str, dict[str, Any]] = {
    "gemma4_text": _COMMON
    | {"hidden_size": 2816, "intermediate_size": 2112, "hidden_size_per_layer_input": 0}
    | {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    | {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 256}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "global_head_dim": 512}
    | {"enable_moe_block": True, "num_experts": 16, "top_k_experts": 8}
    | {"moe_intermediate_size": 704},
    "nemotron_h": _COMMON
    | {"hidden_size": 2688, "layers_block_type": ["mamba", "moe", "attention", "moe"]}
    | {"num_attention_heads": 32, "num_key_value_heads": 2, "head_dim": 128}
    | {"mamba_num_heads": 64, "mamba_head_dim": 64, "n_groups": 8}
    | {"n_routed_experts": 16, "num_experts_per_tok": 6, "routed_scaling_factor": 2.5}
    | {"moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712},
}

V41 = _random_v4.Sizes(5, 0, hidden=5120, index_heads=32, width=2304, vocabulary=VOCABULARY)
_QUERY_RANK = 1280
# One layer of each role. The last indexer searches only the blocks that the one before proposes.
_RATIOS, _COMPRESSING, _INDEXING = [0, 2, 2, 1, 1], [1, 3], [1, 3, 4]


def _stored(checkpoint: bs.Checkpoint, name: str, parameter: Tensor) -> Tensor:
    """The values that the checkpoint has for one of transformers' parameters."""

    def read(layer: str) -> Tensor:
        weight = checkpoint.weight(layer, DEVICE)
        return weight.dequantize(torch.float32) if isinstance(weight, bs.QTensor) else weight

    layer, _, last = name.rpartition(".")
    if layer.endswith(".experts"):
        parts = ("gate_proj", "up_proj") if last == "gate_up_proj" else (last,)
        experts = range(len(parameter))
        return torch.stack([torch.cat([read(f"{layer}.{e}.{p}") for p in parts]) for e in experts])
    return read(layer) if layer.endswith("proj") and last == "weight" else parameter


@torch.no_grad()
def write_nvfp4(kind: str, folder: Path) -> Any:
    """Returns transformers' own model in float32, with the values that were written."""
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **NVFP4_MODELS[kind])
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, experts_implementation="eager"
        )
    for name, parameter in model.named_parameters():
        if name.endswith("q_norm.weight"):  # Gemma has no other scale on its attention's logits
            parameter *= len(parameter) ** -0.5
    with tempfile.TemporaryDirectory() as floats:
        model.save_pretrained(floats)
        words = ["quantize", floats, str(folder), "--format", "nvfp4", "--all-experts"]
        if app(words, standalone_mode=False):
            raise SystemExit(f"{kind} could not be quantized")
    checkpoint = bs.Checkpoint(folder)
    for name, parameter in model.float().named_parameters():
        in_files = name.replace("model.", "backbone.", 1) if kind == "nemotron_h" else name
        parameter.copy_(_stored(checkpoint, in_files, parameter))
    return model.eval()


def _mxfp8(name: str, n: int, k: int) -> Tensors:
    """Neighbouring blocks differ in size, so that a wrong scale shows."""
    sizes = 0.5 ** torch.randint(3, (n // 32, 1, k // 32, 1))
    values = (dense(n, k).view(n // 32, 32, k // 32, 32) * sizes).view(n, k)
    w = bs.quantize_fp8(values, block=(32, 32), pow2_scales=True)
    scales = w.scales.contiguous().to(torch.float8_e8m0fnu)
    return {f"{name}.weight": w.data, f"{name}.scale": scales}


def _v41_layer(layer: int) -> Tensors:
    s = V41
    t = {n.removeprefix("layers.0."): each for n, each in _random_v4.layer_tensors(0, s).items()}
    shapes = {
        name.removesuffix(".weight"): tuple(each.shape)
        for name, each in t.items()
        if each.dtype == torch.float8_e4m3fn
    }
    shapes |= {"attn.wq_a": (_QUERY_RANK, s.hidden), "attn.wq_b": (s.heads * 512, _QUERY_RANK)}
    t["attn.q_norm.weight"] = gain(_QUERY_RANK)
    if layer in _COMPRESSING:
        for part in ("wkv", "wgate")[: _RATIOS[layer]]:
            t[f"attn.compressor.{part}.weight"] = dense(512, s.hidden)
        t |= {"attn.compressor.norm.weight": gain(512), "attn.indexer.k_norm.weight": gain(128)}
        t["attn.indexer.wk.weight"] = dense(128, 512)
    if layer in _INDEXING:
        shapes["attn.indexer.wq_b"] = (s.index_heads * 128, _QUERY_RANK)
        t["attn.indexer.weights_proj.weight"] = dense(s.index_heads, s.hidden)
    for name, shape in shapes.items():
        t |= _mxfp8(name, *shape)
    return {f"layers.{layer}.{name}": each for name, each in t.items()}


def _v41_shards() -> Iterator[Tensors]:
    yield from map(_v41_layer, range(V41.layers))
    yield {name: t for name, t in _random_v4.outer_tensors(V41).items() if "hc_head" not in name}


def write_v41(folder: Path) -> None:
    """It has no Engram tables, no vision tower and no drafter."""
    text: dict[str, Any] = _random_v4.config(V41)
    quantization = text.pop("quantization_config") | {"weight_block_size": [32, 32]}
    del text["architectures"]
    text |= {"q_lora_rank": _QUERY_RANK, "compress_ratios": _RATIOS, "engram_layer_ids": []}
    text |= {"kv_source_layer_ids": _COMPRESSING, "index_source_layer_ids": _INDEXING}
    text |= {"candidate_source_layer_id": _COMPRESSING[-1], "candidate_topk_blocks": 2048}
    text |= {"candidate_block_size": 8, "model_type": "deepseek_v41_text"}
    config: dict[str, object] = {"architectures": ["DeepseekV41ForCausalLM"], "dtype": "bfloat16"}
    config |= {"model_type": "deepseek_v41", "text_config": text}
    write(folder, config | {"quantization_config": quantization}, _v41_shards())
