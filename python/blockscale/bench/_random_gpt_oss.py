"""A model of gpt-oss-20b's shape, with random weights, in the official files' form (14 GB)."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from blockscale.bench._random_v4 import mxfp4_stack
from blockscale.bench._random_weights import Tensors, dense, gain

_HEAD = 64


@dataclass(frozen=True)
class Sizes:
    layers: int = 24
    hidden: int = 2880
    width: int = 2880
    experts: int = 32
    heads: int = 64
    key_heads: int = 8
    vocabulary: int = 201088


def config(s: Sizes) -> dict[str, object]:
    yarn = {"rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0}
    return {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "dtype": "bfloat16",
        "num_hidden_layers": s.layers,
        "layer_types": [("sliding_attention", "full_attention")[n % 2] for n in range(s.layers)],
        "sliding_window": 128,
        "hidden_size": s.hidden,
        "intermediate_size": s.width,
        "num_local_experts": s.experts,
        "num_experts_per_tok": 4,
        "swiglu_limit": 7.0,
        "num_attention_heads": s.heads,
        "num_key_value_heads": s.key_heads,
        "head_dim": _HEAD,
        "attention_bias": True,
        "vocab_size": s.vocabulary,
        "max_position_embeddings": 1 << 17,
        "rope_theta": 150000,
        "rope_scaling": yarn | {"original_max_position_embeddings": 4096, "truncate": False},
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "quantization_config": {"quant_method": "mxfp4"},
    }


def _biased(name: str, n: int, k: int) -> Tensors:
    return {f"{name}.weight": dense(n, k), f"{name}.bias": (torch.randn(n) / 32).bfloat16()}


def _experts(name: str, experts: int, n: int, k: int, halvings: int = 0) -> Tensors:
    w = mxfp4_stack(experts, n, k)
    return {
        f"mlp.experts.{name}_blocks": w.data.view(experts, n, k // 32, 16),
        f"mlp.experts.{name}_scales": w.scales.view(torch.uint8) - halvings,
        f"mlp.experts.{name}_bias": (torch.randn(experts, n) / 2 ** (1 + halvings)).bfloat16(),
    }


def _layer(s: Sizes) -> Tensors:
    """The experts' results are small, or one near tie in a router would upset all later ones."""
    return {
        "input_layernorm.weight": gain(s.hidden),
        "post_attention_layernorm.weight": gain(s.hidden),
        "self_attn.sinks": torch.randn(s.heads).bfloat16(),
        **_biased("self_attn.q_proj", s.heads * _HEAD, s.hidden),
        **_biased("self_attn.k_proj", s.key_heads * _HEAD, s.hidden),
        **_biased("self_attn.v_proj", s.key_heads * _HEAD, s.hidden),
        **_biased("self_attn.o_proj", s.hidden, s.heads * _HEAD),
        **_biased("mlp.router", s.experts, s.hidden),
        **_experts("gate_up_proj", s.experts, 2 * s.width, s.hidden),
        **_experts("down_proj", s.experts, s.hidden, s.width, halvings=2),
    }


def shards(s: Sizes) -> Iterator[Tensors]:
    for layer in range(s.layers):
        yield {f"model.layers.{layer}.{name}": t for name, t in _layer(s).items()}
    yield {"model.embed_tokens.weight": torch.randn(s.vocabulary, s.hidden, dtype=torch.bfloat16)}
    yield {"model.norm.weight": gain(s.hidden), "lm_head.weight": dense(s.vocabulary, s.hidden)}
