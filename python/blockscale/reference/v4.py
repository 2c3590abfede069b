"""DeepSeek-V4 for one sequence from its start, without caches. Sums are float64.

Values are rounded where the model rounds them, and to FP8 as vLLM does on Hopper. `weight` gives a
module's weight by its official name, as `Checkpoint.weight` does. `config` is config.json, read.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from blockscale._ops.activation import SwiGLU
from blockscale._tensors.qtensor import QTensor
from blockscale.reference import hyper
from blockscale.reference._linear import linear
from blockscale.reference._moe import best_places, moe, route
from blockscale.reference._quantize import dequantize, quantize_fp8
from blockscale.reference._rmsnorm import rmsnorm
from blockscale.reference.attention._cache import gather_cache, new_cache, write_cache
from blockscale.reference.attention._sparse import sparse
from blockscale.reference.indexer import prepare_queries

__all__ = ["layer", "logits"]

_Read = Callable[[str], Tensor | QTensor]


class _Module:
    """The weights under one prefix."""

    def __init__(self, read: _Read, config: Mapping[str, Any], prefix: str = "") -> None:
        self._read, self.config, self._prefix = read, config, prefix
        self.eps = config["rms_norm_eps"]

    def child(self, name: str) -> "_Module":
        return _Module(self._read, self.config, f"{self._prefix}{name}.")

    def weight(self, name: str) -> Tensor | QTensor:
        return self._read(self._prefix + name)

    def tensor(self, name: str) -> Tensor:
        w = self.weight(name)
        return w if isinstance(w, Tensor) else dequantize(w)

    def quantized(self, name: str) -> QTensor:
        w = self.weight(name)
        if not isinstance(w, QTensor):
            raise ValueError(f"reference.v4: {self._prefix + name} must be quantized")
        return w

    def product(self, name: str, x: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return linear(x, self.weight(name), out_dtype=dtype)

    def normed(self, name: str, x: Tensor) -> Tensor:
        return rmsnorm(x, self.tensor(name), self.eps)[0].bfloat16()

    def mixing(self, name: str, norm: str) -> dict[str, Any]:
        tensors = {part: self.tensor(f"{name}_{part}") for part in ("fn", "scale", "base")}
        numbers = {"eps": self.config["hc_eps"], "norm_eps": self.eps}
        return {**tensors, "norm_weight": self.tensor(norm), **numbers}


def _rope(config: Mapping[str, Any], ratio: int, positions: Tensor) -> Tensor:
    theta = config["compress_rope_theta" if ratio else "rope_theta"]
    frequencies = [theta ** (-pair / 32) for pair in range(32)]
    if ratio and (yarn := config.get("rope_scaling")):
        turns = yarn["original_max_position_embeddings"] / (2 * math.pi)
        first = max(math.floor(32 * math.log(turns / yarn["beta_fast"], theta)), 0)
        last = min(math.ceil(32 * math.log(turns / yarn["beta_slow"], theta)), 63)
        for pair in range(32):
            share = min(max((pair - first) / max(last - first, 1e-3), 0), 1)
            frequencies[pair] *= 1 - share + share / yarn["factor"]
    angles = positions.float()[:, None] * torch.tensor(frequencies, device=positions.device)
    return torch.cat([angles.double().cos(), angles.double().sin()], 1).float()


def _turned(entries: Tensor, rope: Tensor) -> Tensor:
    pairs = torch.view_as_complex(entries[:, -64:].double().unflatten(1, (32, 2)).contiguous())
    turned = torch.view_as_real(pairs * torch.complex(*rope.double().chunk(2, 1))).flatten(1)
    return torch.cat([entries[:, :-64], turned.bfloat16()], 1)


def _as_cached(entries: Tensor) -> Tensor:
    cache = new_cache(len(entries) // 64 + 1, device=entries.device)
    slots = torch.arange(len(entries), device=entries.device)
    write_cache(cache, entries, slots)
    return gather_cache(cache, slots)


def _compressed(module: _Module, x: Tensor, ratio: int, rope: Tensor) -> Tensor:
    count = len(x) // ratio
    u, z = (
        module.product(name, x[: count * ratio], torch.float32).unflatten(0, (count, ratio))
        for name in ("wkv", "wgate")
    )
    z = z + module.tensor("ape")
    if ratio == 4:

        def overlapped(rows: Tensor, before_the_start: float) -> Tensor:
            first, second = rows.chunk(2, 2)
            earlier = torch.cat([torch.full_like(first[:1], before_the_start), first[:-1]])
            return torch.cat([earlier, second], 1)

        u, z = overlapped(u, 0), overlapped(z, -math.inf)
    pool = (z.double().softmax(1) * u).sum(1).bfloat16()
    return _turned(module.normed("norm", pool), rope[: count * ratio : ratio])


def _selected(module: _Module, x: Tensor, low_rank: Tensor, rope: Tensor, seen: Tensor) -> Tensor:
    """The indexer's choice among each token's first `seen` entries. Others may follow them."""
    keys = _compressed(module.child("compressor"), x, 4, rope)
    values = dequantize(quantize_fp8(keys, pow2_scales=True, amax_floor=1e-4))
    q = module.product("wq_b", low_rank).unflatten(1, (-1, 128))
    positions = torch.arange(len(x), device=x.device)
    codes, weights = prepare_queries(q, module.product("weights_proj", x), positions, rope)
    scores = values.new_zeros((len(x), len(keys)))
    for head in range(q.shape[1]):
        scores += weights[:, head, None] * (codes[:, head].double() @ values.T).relu()
    is_later = positions[: len(keys)] >= seen[:, None]
    return best_places(scores.masked_fill(is_later, -math.inf), module.config["index_topk"])


def _attention(module: _Module, x: Tensor, ratio: int) -> Tensor:
    positions = torch.arange(len(x), device=x.device)
    rope = _rope(module.config, ratio, positions)
    low_rank = module.normed("q_norm", module.product("wq_a", x))
    window = _as_cached(_turned(module.normed("kv_norm", module.product("wkv", x)), rope))
    extra: dict[str, Any] = {}
    if ratio:
        entries = _as_cached(_compressed(module.child("compressor"), x, ratio, rope))
        seen = (positions + 1) // ratio
        slots = positions[: len(entries)].expand(len(x), -1)
        if ratio == 4:
            slots = _selected(module.child("indexer"), x, low_rank, rope, seen)
        extra = {"extra_cache": entries, "extra_slots": slots, "extra_lengths": seen}
    heads = sparse(
        module.product("wq_b", low_rank).unflatten(1, (-1, 512)),
        window,
        positions[:, None] - positions[: module.config["sliding_window"]],
        **extra,
        sink=module.tensor("attn_sink"),
        positions=positions,
        rope=rope,
        prepare_q=True,
        norm_eps=module.eps,
        unrotate=True,
    )
    groups = heads.bfloat16().reshape(len(x), -1, 4096).unbind(1)
    wo_a = module.weight("wo_a")
    rank = len(wo_a) // len(groups)
    low = [linear(group, wo_a[g * rank : (g + 1) * rank]) for g, group in enumerate(groups)]
    return module.product("wo_b", torch.cat(low, 1).bfloat16())


def _experts(
    module: _Module, x: Tensor, hash_ids: Tensor | None, input_format: str | None
) -> Tensor:
    config = module.config
    weights, ids = route(
        module.product("gate", x, torch.float32),
        config["num_experts_per_tok"],
        "sqrtsoftplus",
        bias=module.tensor("gate.bias") if hash_ids is None else None,
        scale=config["routed_scaling_factor"],
        ids=None if hash_ids is None else module.tensor("gate.tid2eid")[hash_ids],
    )

    def matrices(name: str) -> tuple[QTensor, QTensor]:
        gate, up, down = (module.quantized(f"{name}.{part}") for part in ("w1", "w3", "w2"))
        return QTensor.cat([gate, up]), down

    y = torch.zeros_like(x, dtype=torch.float64)
    for place, expert in enumerate(ids.unique().tolist()):
        gate_up, down = matrices(f"experts.{expert}")
        y += moe(
            x,
            gate_up[None],
            down[None],
            weights,
            ids,
            input_format=input_format or ("bf16" if down.format == "nvfp4" else "fp8"),
            activation=SwiGLU(config.get("swiglu_limit", 10.0) or None),
            first_expert=expert,
            shared=matrices("shared_experts") if place == 0 else None,
        )
    return y.bfloat16()


def layer(
    streams: Tensor,
    ids: Tensor,
    weight: _Read,
    config: Mapping[str, Any],
    number: int,
    *,
    input_format: str | None = None,
) -> Tensor:
    """The float64 streams [T, 4, D] after layer `number`, from bfloat16 ones and the ids [T].

    `input_format` is the routed experts': by default "fp8", or "bf16" for NVFP4.
    """
    module = _Module(weight, config, f"layers.{number}.")
    iterations = config["hc_sinkhorn_iters"]
    x, *gates = hyper.pre(streams, **module.mixing("hc_attn", "attn_norm"), iterations=iterations)
    y = _attention(module.child("attn"), x.bfloat16(), config["compress_ratios"][number])
    streams = hyper.post(y, streams, *gates).bfloat16()
    x, *gates = hyper.pre(streams, **module.mixing("hc_ffn", "ffn_norm"), iterations=iterations)
    hash_ids = ids if number < config["num_hash_layers"] else None
    y = _experts(module.child("ffn"), x.bfloat16(), hash_ids, input_format)
    return hyper.post(y, streams, *gates)


def logits(
    ids: Tensor, weight: _Read, config: Mapping[str, Any], *, input_format: str | None = None
) -> Tensor:
    """float64 [T, vocabulary], for ids [T]."""
    module = _Module(weight, config)
    streams = module.tensor("embed")[ids].bfloat16()[:, None].repeat(1, 4, 1)
    for number in range(config["num_hidden_layers"]):
        streams = layer(streams, ids, weight, config, number, input_format=input_format).bfloat16()
    x = hyper.head(streams, **module.mixing("hc_head", "norm"))
    return module.product("head", x.bfloat16(), torch.float64)
