"""A dense model of Llama-3.1-8B's shape, with random weights in bfloat16."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from blockscale.bench._random_weights import Tensors, dense, gain

_HEAD = 128


@dataclass(frozen=True)
class Sizes:
    layers: int = 32
    hidden: int = 4096
    width: int = 14336
    key_heads: int = 8
    vocabulary: int = 128256


def config(s: Sizes) -> dict[str, object]:
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "num_hidden_layers": s.layers,
        "hidden_size": s.hidden,
        "intermediate_size": s.width,
        "num_attention_heads": s.hidden // _HEAD,
        "num_key_value_heads": s.key_heads,
        "vocab_size": s.vocabulary,
        "max_position_embeddings": 1 << 17,
        "rope_theta": 500000.0,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
    }


def shards(s: Sizes) -> Iterator[Tensors]:
    shapes = {
        "self_attn.q_proj": (s.hidden, s.hidden),
        "self_attn.k_proj": (s.key_heads * _HEAD, s.hidden),
        "self_attn.v_proj": (s.key_heads * _HEAD, s.hidden),
        "self_attn.o_proj": (s.hidden, s.hidden),
        "mlp.gate_proj": (s.width, s.hidden),
        "mlp.up_proj": (s.width, s.hidden),
        "mlp.down_proj": (s.hidden, s.width),
    }
    for layer in range(s.layers):
        tensors = {name: dense(*shape) for name, shape in shapes.items()}
        tensors |= {f"{name}_layernorm": gain(s.hidden) for name in ("input", "post_attention")}
        yield {f"model.layers.{layer}.{name}.weight": t for name, t in tensors.items()}
    yield {
        "model.embed_tokens.weight": torch.randn(s.vocabulary, s.hidden).bfloat16(),
        "model.norm.weight": gain(s.hidden),
        "lm_head.weight": dense(s.vocabulary, s.hidden),
    }
