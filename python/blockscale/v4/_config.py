"""What config.json says about a DeepSeek-V4, and the tensors that this calls for."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from blockscale.v4._weights import (
    ENTRY_SIZE,
    GROUP_HEADS,
    INDEXED_RATIO,
    KEY_SIZE,
    MIXES,
    RATIOS,
    STREAMS,
    pooled_width,
)

BLOCK = 128  # of FP8 weights, which are joined and cut only between blocks
_ROTARY_PAIRS = 32

# A config may leave these out, but not change them.
_FIXED = {
    "head_dim": ENTRY_SIZE,
    "qk_rope_head_dim": 2 * _ROTARY_PAIRS,
    "index_head_dim": KEY_SIZE,
    "num_key_value_heads": 1,
    "hc_mult": STREAMS,
    "n_shared_experts": 1,
    "scoring_func": "sqrtsoftplus",
    "norm_topk_prob": True,
    "attention_bias": False,
    "mlp_bias": False,
    "tie_word_embeddings": False,
    "vision_n_layers": 0,
}

Shapes = dict[str, tuple[int, ...]]


@dataclasses.dataclass(frozen=True)
class Yarn:
    factor: float
    positions: float  # before the scaling
    beta_fast: float
    beta_slow: float


@dataclasses.dataclass(frozen=True)
class Rope:
    theta: float
    yarn: Yarn | None = None

    def _frequencies(self) -> Tensor:
        pairs = torch.arange(_ROTARY_PAIRS, dtype=torch.float64, device="cpu")
        plain: Tensor = self.theta ** (-pairs / _ROTARY_PAIRS)
        if (yarn := self.yarn) is None:
            return plain
        # The pairs that turn so many times within the original length.
        fast, slow = (
            _ROTARY_PAIRS * math.log(yarn.positions / (2 * math.pi * turns), self.theta)
            for turns in (yarn.beta_fast, yarn.beta_slow)
        )
        first, last = max(math.floor(fast), 0), min(math.ceil(slow), 2 * _ROTARY_PAIRS - 1)
        slowed = ((pairs - first) / max(last - first, 1e-3)).clamp(0, 1)
        return plain * (1 - slowed * (1 - 1 / yarn.factor))

    def table(self, positions: int, device: torch.device) -> Tensor:
        """Angles are float32 products, as in DeepSeek's code and in the engines."""
        steps = torch.arange(positions, dtype=torch.float32, device=device)
        angles = torch.outer(steps, self._frequencies().float().to(device))
        return torch.cat([angles.cos(), angles.sin()], 1)


@dataclasses.dataclass(frozen=True)
class Config:
    ratios: tuple[int, ...]  # one for each layer
    hash_layers: int
    vocabulary: int
    positions: int
    hidden: int
    heads: int
    query_rank: int
    output_rank: int
    window: int
    index_heads: int
    index_top_k: int
    experts: int
    experts_per_token: int
    width: int
    route_scale: float
    sinkhorn_iterations: int
    hc_eps: float
    norm_eps: float
    plain_rope: Rope
    compressed_rope: Rope

    def outer_shapes(self) -> Shapes:
        table = (self.vocabulary, self.hidden)
        shapes: Shapes = {"embed": table, "head": table, "norm": (self.hidden,)}
        return shapes | self._mixing("hc_head", STREAMS, 1)

    def layer_shapes(self, layer: int) -> Shapes:
        """By the names of modules, without the routed experts."""
        hidden, rank, ratio = self.hidden, self.query_rank, self.ratios[layer]
        outputs = self.heads // GROUP_HEADS * self.output_rank
        shapes = self._mixing("hc_attn", MIXES, 3) | self._mixing("hc_ffn", MIXES, 3)
        shapes |= {
            "attn_norm": (hidden,),
            "attn.wq_a": (rank, hidden),
            "attn.wkv": (ENTRY_SIZE, hidden),
            "attn.q_norm": (rank,),
            "attn.kv_norm": (ENTRY_SIZE,),
            "attn.wq_b": (self.heads * ENTRY_SIZE, rank),
            "attn.attn_sink": (self.heads,),
            "attn.wo_a": (outputs, GROUP_HEADS * ENTRY_SIZE),
            "attn.wo_b": (hidden, outputs),
            "ffn_norm": (hidden,),
            "ffn.gate": (self.experts, hidden),
            **self.expert_shapes("ffn.shared_experts"),
        }
        if layer < self.hash_layers:
            shapes["ffn.gate.tid2eid"] = (self.vocabulary, self.experts_per_token)
        else:
            shapes["ffn.gate.bias"] = (self.experts,)
        if ratio:
            shapes |= self._compressor("attn.compressor", ratio, ENTRY_SIZE)
        if ratio == INDEXED_RATIO:
            shapes |= self._compressor("attn.indexer.compressor", ratio, KEY_SIZE)
            shapes["attn.indexer.wq_b"] = (self.index_heads * KEY_SIZE, rank)
            shapes["attn.indexer.weights_proj"] = (self.index_heads, hidden)
        return {f"layers.{layer}.{name}": shape for name, shape in shapes.items()}

    def expert_shapes(self, name: str) -> Shapes:
        up = (self.width, self.hidden)
        return {f"{name}.w1": up, f"{name}.w3": up, f"{name}.w2": up[::-1]}

    def _mixing(self, name: str, rows: int, scales: int) -> Shapes:
        fn = (rows, STREAMS * self.hidden)
        return {f"{name}_fn": fn, f"{name}_scale": (scales,), f"{name}_base": (rows,)}

    def _compressor(self, name: str, ratio: int, size: int) -> Shapes:
        width = pooled_width(ratio, size)
        shapes: Shapes = {"wkv": (width, self.hidden), "wgate": (width, self.hidden)}
        shapes |= {"ape": (ratio, width), "norm": (size,)}
        return {f"{name}.{part}": shape for part, shape in shapes.items()}


class _Settings:
    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self._values, self._prefix = values, prefix

    def get(self, key: str, rule: str, is_valid: Callable[[Any], bool], default: Any = None) -> Any:
        value = self._values.get(key, default)
        if not is_valid(value):
            got = f"got {value!r:.200}" if key in self._values else "but it is missing"
            raise ValueError(f"{self._prefix}{key} must be {rule}, {got}")
        return value

    def count(self, key: str, least: int = 1, most: int = 1 << 30, step: int = 1) -> int:
        rule = f"{'an integer' if step == 1 else f'a multiple of {step}'} from {least} to {most}"
        return int(
            self.get(key, rule, lambda n: type(n) is int and least <= n <= most and n % step == 0)
        )

    def number(self, key: str, above: float = 0, default: float | None = None) -> float:
        def is_valid(value: Any) -> bool:
            return type(value) in (int, float) and above < value < 1e30

        return float(self.get(key, f"a finite number above {above}", is_valid, default))


def _check_kind(values: Mapping[str, Any]) -> None:
    kind = values.get("model_type")
    if isinstance(kind, str) and kind.startswith("deepseek_v41"):
        raise ValueError("this is DeepSeek-V4.1, whose layers differ; bs.v4 runs only V4")
    settings = _Settings(values)
    settings.get("model_type", "'deepseek_v4'", lambda kind: kind == "deepseek_v4")
    for key, fixed in _FIXED.items():
        if values.get(key) not in (None, fixed):
            settings.get(key, repr(fixed), lambda _: False)


def _ratios(settings: _Settings) -> tuple[int, ...]:
    """The list goes on for the MTP layers."""
    layers = settings.count("num_hidden_layers", most=1024)

    def is_valid(ratios: Any) -> bool:
        is_whole = isinstance(ratios, list) and len(ratios) >= layers
        return is_whole and all(type(ratio) is int and ratio in RATIOS for ratio in ratios[:layers])

    rule = f"a list with 0, 4 or 128 for each of the {layers} layers"
    return tuple(settings.get("compress_ratios", rule, is_valid)[:layers])


def _yarn(values: Mapping[str, Any]) -> Yarn | None:
    # transformers saves it under the second name.
    key = "rope_scaling" if "rope_scaling" in values else "rope_parameters"
    if (scaling := values.get(key)) is None:
        return None

    def is_yarn(given: Any) -> bool:
        return isinstance(given, dict) and given.get("type", given.get("rope_type")) == "yarn"

    _Settings(values).get(key, "null, or of type 'yarn'", is_yarn)
    yarn = _Settings(scaling, f"{key}.")
    return Yarn(
        yarn.number("factor"),
        yarn.number("original_max_position_embeddings"),
        yarn.number("beta_fast", default=32),
        yarn.number("beta_slow", default=1),
    )


def read_config(values: Mapping[str, Any]) -> Config:
    """A ValueError gives only the cause."""
    _check_kind(values)
    settings = _Settings(values)
    heads = settings.count("num_attention_heads", GROUP_HEADS, 128, GROUP_HEADS)
    groups = heads // GROUP_HEADS
    settings.get("o_groups", f"{groups}, one for each 8 heads", lambda given: given == groups)
    experts = settings.count("n_routed_experts", most=4096)
    return Config(
        ratios=_ratios(settings),
        hash_layers=settings.count("num_hash_layers", 0),
        vocabulary=settings.count("vocab_size"),
        positions=settings.count("max_position_embeddings", most=1 << 24),
        hidden=settings.count("hidden_size", BLOCK, step=BLOCK),
        heads=heads,
        query_rank=settings.count("q_lora_rank", BLOCK, step=BLOCK),
        output_rank=settings.count("o_lora_rank", BLOCK, step=BLOCK),
        window=settings.count("sliding_window"),
        index_heads=settings.count("index_n_heads", 8, 128, 8),
        index_top_k=settings.count("index_topk", most=4096),
        experts=experts,
        experts_per_token=settings.count("num_experts_per_tok", most=min(experts, 1024)),
        width=settings.count("moe_intermediate_size", BLOCK, step=BLOCK),
        route_scale=settings.number("routed_scaling_factor"),
        sinkhorn_iterations=settings.count("hc_sinkhorn_iters", most=1000),
        hc_eps=settings.number("hc_eps"),
        norm_eps=settings.number("rms_norm_eps"),
        plain_rope=Rope(settings.number("rope_theta", 1)),
        compressed_rope=Rope(settings.number("compress_rope_theta", 1), _yarn(values)),
    )
