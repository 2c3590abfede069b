"""DeepSeek-V4-Flash with random weights, in the official files' form, cut to fit one GPU.

"whole" has every layer at full width, with 32 experts (27 GB), so a token reads as many bytes as in
the real model. "rank" is what one of eight tensor-parallel GPUs holds, with all 256 experts
(21 GB). "tiny" has four narrow layers, for a CPU.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

import blockscale as bs
from blockscale.bench._random_weights import Tensors, dense, gain


@dataclass(frozen=True)
class Sizes:
    layers: int = 43
    hash_layers: int = 3
    hidden: int = 4096
    rank: int = 1024
    heads: int = 64
    index_heads: int = 64
    top_k: int = 512
    experts: int = 32
    width: int = 2048
    vocabulary: int = 129280
    mtp_layers: int = 0


MODELS = {
    "whole": Sizes(),
    "rank": Sizes(heads=8, experts=256, width=256, vocabulary=16160),
    "tiny": Sizes(
        4,
        1,
        hidden=256,
        rank=128,
        heads=16,
        index_heads=32,
        top_k=64,
        experts=8,
        width=128,
        vocabulary=512,
    ),
}


def _ratio(layer: int) -> int:
    return 0 if layer < 2 else (4, 128)[layer % 2]


def config(s: Sizes) -> dict[str, object]:
    quantization: dict[str, object] = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0"}
    quantization |= {"activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    yarn = {"type": "yarn", "factor": 16, "beta_fast": 32, "beta_slow": 1}
    return {
        "architectures": ["DeepseekV4ForCausalLM"],
        "model_type": "deepseek_v4",
        "torch_dtype": "bfloat16",
        "num_hidden_layers": s.layers,
        "num_hash_layers": s.hash_layers,
        "num_nextn_predict_layers": s.mtp_layers,
        "compress_ratios": [_ratio(layer) for layer in range(s.layers)] + [0] * s.mtp_layers,
        "sliding_window": 128,
        "hidden_size": s.hidden,
        "vocab_size": s.vocabulary,
        "tie_word_embeddings": False,
        "rms_norm_eps": 1e-06,
        "num_attention_heads": s.heads,
        "num_key_value_heads": 1,
        "head_dim": 512,
        "qk_rope_head_dim": 64,
        "q_lora_rank": s.rank,
        "o_lora_rank": s.rank,
        "o_groups": s.heads // 8,
        "attention_bias": False,
        "index_n_heads": s.index_heads,
        "index_head_dim": 128,
        "index_topk": s.top_k,
        "hc_mult": 4,
        "hc_eps": 1e-06,
        "hc_sinkhorn_iters": 20,
        "hidden_act": "silu",
        "swiglu_limit": 10.0,
        "n_routed_experts": s.experts,
        "n_shared_experts": 1,
        "num_experts_per_tok": 6,
        "expert_dtype": "fp4",
        "moe_intermediate_size": s.width,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.5,
        "scoring_func": "sqrtsoftplus",
        "topk_method": "noaux_tc",
        "bos_token_id": 0,
        "eos_token_id": 1,
        "rope_theta": 10000,
        "compress_rope_theta": 160000,
        "max_position_embeddings": 1 << 20,
        "rope_scaling": yarn | {"original_max_position_embeddings": 65536},
        "quantization_config": quantization,
    }


def _powers_of_two(near: float, *shape: int) -> torch.Tensor:
    exponent = 127 + torch.tensor(near).log2().round() - torch.randint(2, shape)
    return exponent.to(torch.uint8).view(torch.float8_e8m0fnu)


def _fp8(name: str, n: int, k: int) -> Tensors:
    codes = (torch.randn(n, k) * 64).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {
        f"{name}.weight": codes,
        f"{name}.scale": _powers_of_two(k**-0.5 / 64, n // 128, k // 128),
    }


def mxfp4_stack(experts: int, n: int, k: int) -> "bs.QTensor":
    codes = torch.randint(-128, 128, (experts, n, k // 2), dtype=torch.int8)
    return bs.QTensor("mxfp4", codes, _powers_of_two(k**-0.5 / 3, experts, n, k // 32))


def _mxfp4_experts(name: str, experts: int, n: int, k: int) -> Tensors:
    stack = mxfp4_stack(experts, n, k).to("cpu")
    parts = {"weight": stack.data.view(torch.int8), "scale": stack.scales}
    return {
        f"ffn.experts.{e}.{name}.{part}": t[e] for part, t in parts.items() for e in range(experts)
    }


def _mixing(name: str, rows: int, scales: int, hidden: int) -> Tensors:
    return {
        f"{name}_fn": dense(rows, 4 * hidden, torch.float32),
        f"{name}_base": torch.randn(rows) / 2,
        f"{name}_scale": torch.full((scales,), 0.5),
    }


def _compressor(name: str, tokens: int, head: int, hidden: int) -> Tensors:
    width = head * (2 if tokens == 4 else 1)
    return {
        f"{name}.ape": torch.randn(tokens, width) / 2,
        f"{name}.wkv.weight": dense(width, hidden),
        f"{name}.wgate.weight": dense(width, hidden),
        f"{name}.norm.weight": gain(head),
    }


def layer_tensors(layer: int, s: Sizes, *, routed: bool = True) -> Tensors:
    outputs = s.heads // 8 * s.rank
    t = _mixing("hc_attn", 24, 3, s.hidden) | _mixing("hc_ffn", 24, 3, s.hidden)
    norms = {
        "attn_norm": s.hidden,
        "ffn_norm": s.hidden,
        "attn.q_norm": s.rank,
        "attn.kv_norm": 512,
    }
    t |= {f"{name}.weight": gain(n) for name, n in norms.items()}
    t |= {"attn.attn_sink": torch.randn(s.heads), "ffn.gate.weight": dense(s.experts, s.hidden)}
    t |= _fp8("attn.wq_a", s.rank, s.hidden) | _fp8("attn.wq_b", s.heads * 512, s.rank)
    t |= (
        _fp8("attn.wkv", 512, s.hidden)
        | _fp8("attn.wo_a", outputs, 4096)
        | _fp8("attn.wo_b", s.hidden, outputs)
    )
    if _ratio(layer):
        t |= _compressor("attn.compressor", _ratio(layer), 512, s.hidden)
    if _ratio(layer) == 4:
        t |= _compressor("attn.indexer.compressor", 4, 128, s.hidden)
        t |= _fp8("attn.indexer.wq_b", s.index_heads * 128, s.rank)
        t["attn.indexer.weights_proj.weight"] = dense(s.index_heads, s.hidden)
    if layer < s.hash_layers:
        t["ffn.gate.tid2eid"] = torch.rand(s.vocabulary, s.experts).topk(6).indices
    else:
        t["ffn.gate.bias"] = torch.randn(s.experts) / 100
    for name, shape in {
        "w1": (s.width, s.hidden),
        "w3": (s.width, s.hidden),
        "w2": (s.hidden, s.width),
    }.items():
        t |= _fp8(f"ffn.shared_experts.{name}", *shape)
        if routed:
            t |= _mxfp4_experts(name, s.experts, *shape)
    return {f"layers.{layer}.{name}": tensor for name, tensor in t.items()}


def outer_tensors(s: Sizes) -> Tensors:
    tables = {
        "embed.weight": torch.randn(s.vocabulary, s.hidden).bfloat16(),
        "head.weight": dense(s.vocabulary, s.hidden),
    }
    return tables | {"norm.weight": gain(s.hidden)} | _mixing("hc_head", 4, 1, s.hidden)


def _mtp_tensors(number: int, s: Sizes) -> Tensors:
    block = layer_tensors(0, replace(s, hash_layers=0))
    t = {name.removeprefix("layers.0."): tensor for name, tensor in block.items()}
    t |= _fp8("e_proj", s.hidden, s.hidden) | _fp8("h_proj", s.hidden, s.hidden)
    t |= {f"{name}.weight": gain(s.hidden) for name in ("enorm", "hnorm", "norm")}
    t |= _mixing("hc_head", 4, 1, s.hidden)
    return {f"mtp.{number}.{name}": tensor for name, tensor in t.items()}


def shards(s: Sizes) -> Iterator[Tensors]:
    yield from (layer_tensors(layer, s) for layer in range(s.layers))
    yield outer_tensors(s)
    yield from (_mtp_tensors(number, s) for number in range(s.mtp_layers))
