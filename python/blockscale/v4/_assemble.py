"""Builds a rank's network from weights under their official names, one weight at a time."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

import blockscale as bs
from blockscale.v4._config import Config
from blockscale.v4._layer import Layer
from blockscale.v4._network import Network
from blockscale.v4._ranks import Ranks
from blockscale.v4._weights import (
    GROUP_HEADS,
    INDEXED_RATIO,
    Compressor,
    Indexer,
    Matrix,
    Mixing,
    Weights,
)


@dataclasses.dataclass(frozen=True)
class Assembly:
    """The weights must have the shapes that the config gives them."""

    config: Config
    device: torch.device
    ranks: Ranks
    read: "Callable[[str], Tensor | bs.QTensor]"  # a module's whole weight
    routed: "Callable[[int], bs.Experts]"  # a layer's, as this rank's share on the device

    def network(self) -> Network:
        config = self.config
        hashed = range(min(config.hash_layers, len(config.ratios)))
        tables = [self._tensor(f"layers.{n}.ffn.gate.tid2eid", torch.int32) for n in hashed]
        embed = self.read("embed")
        assert isinstance(embed, Tensor)
        embed = self.ranks.rows(embed).to(self.device, torch.bfloat16)
        network = Network(
            config,
            self.ranks,
            embed,
            torch.stack(tables, 1) if tables else None,
            tuple(self._layer(number) for number in range(len(config.ratios))),
            self._mixing("hc_head", "norm"),
            self._matrix(self.ranks.rows(self.read("head"))),
        )
        # From here on nothing writes the weights, on any stream, as constant_weights promises.
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return network

    def _tensor(self, name: str, dtype: torch.dtype = torch.float32) -> Tensor:
        tensor = self.read(name)
        assert isinstance(tensor, Tensor)
        return tensor.to(self.device, dtype)

    def _norm(self, name: str) -> Tensor:
        return self._tensor(name, torch.bfloat16)

    def _matrix(self, w: "Tensor | bs.QTensor") -> Matrix:
        if isinstance(w, Tensor):
            return w.to(self.device, torch.bfloat16)
        return w.to(self.device) if w.format == "fp8" else bs.pack(w.to(self.device))

    def _joined(self, *names: str) -> Matrix:
        parts = [self.read(name) for name in names]
        quantized = [part for part in parts if isinstance(part, bs.QTensor)]
        floats = [part for part in parts if isinstance(part, Tensor)]
        assert not (quantized and floats)
        return self._matrix(bs.QTensor.cat(quantized) if quantized else torch.cat(floats))

    def _mixing(self, name: str, norm: str) -> Mixing:
        fn, scale, base = (self._tensor(f"{name}_{part}") for part in ("fn", "scale", "base"))
        return Mixing(fn, scale, base, self._norm(norm))

    def _compressor(self, name: str) -> Compressor:
        joined = self._joined(f"{name}.wkv", f"{name}.wgate")
        return Compressor(joined, self._tensor(f"{name}.ape"), self._norm(f"{name}.norm"))

    def _indexer(self, name: str) -> Indexer:
        wq_b, weights = (self._matrix(self.read(f"{name}.{n}")) for n in ("wq_b", "weights_proj"))
        return Indexer(wq_b, weights, self._compressor(f"{name}.compressor"))

    def _weights(self, number: int) -> Weights:
        config, ranks, ratio = self.config, self.ranks, self.config.ratios[number]
        layer = f"layers.{number}"
        attn, groups = f"{layer}.attn", config.heads // GROUP_HEADS // ranks.count
        is_hashed = number < config.hash_layers
        return Weights(
            hc_attn=self._mixing(f"{layer}.hc_attn", f"{layer}.attn_norm"),
            wq_a_wkv=self._joined(f"{attn}.wq_a", f"{attn}.wkv"),
            q_norm=self._norm(f"{attn}.q_norm"),
            kv_norm=self._norm(f"{attn}.kv_norm"),
            wq_b=self._matrix(ranks.rows(self.read(f"{attn}.wq_b"))),
            attn_sink=ranks.rows(self._tensor(f"{attn}.attn_sink")),
            wo_a=self._matrix(_in_groups(ranks.rows(self.read(f"{attn}.wo_a")), groups)),
            wo_b=self._matrix(ranks.columns(self.read(f"{attn}.wo_b"))),
            hc_ffn=self._mixing(f"{layer}.hc_ffn", f"{layer}.ffn_norm"),
            gate=self._matrix(self.read(f"{layer}.ffn.gate")),
            gate_bias=None if is_hashed else self._tensor(f"{layer}.ffn.gate.bias"),
            compressor=self._compressor(f"{attn}.compressor") if ratio else None,
            indexer=self._indexer(f"{attn}.indexer") if ratio == INDEXED_RATIO else None,
        )

    def _experts(self, number: int) -> "bs.Experts":
        routed = self.routed(number)
        gate_up, down = expert_share(self.read, f"layers.{number}.ffn.shared_experts", self.ranks)
        shared = gate_up.to(self.device), down.to(self.device)
        return bs.Experts(routed.gate_up, routed.down, activation=routed.activation, shared=shared)

    def _layer(self, number: int) -> Layer:
        config = self.config
        return Layer(
            self._weights(number),
            self._experts(number),
            index_top_k=config.index_top_k,
            route_scale=config.route_scale,
            experts_per_token=config.experts_per_token,
            window=config.window,
            sinkhorn_iterations=config.sinkhorn_iterations,
            hc_eps=config.hc_eps,
            norm_eps=config.norm_eps,
            reduce_attention=self.ranks.all_reduce,
            reduce_experts=self.ranks.all_reduce,
            constant_weights=True,
        )


def expert_share(
    read: "Callable[[str], Tensor | bs.QTensor]", name: str, ranks: Ranks
) -> "tuple[bs.QTensor, bs.QTensor]":
    """Gate and up, and down, for this rank's part of the expert's width."""
    gate, up, down = (read(f"{name}.{part}") for part in ("w1", "w3", "w2"))
    assert isinstance(gate, bs.QTensor)
    assert isinstance(up, bs.QTensor)
    assert isinstance(down, bs.QTensor)
    return bs.QTensor.cat([ranks.rows(gate), ranks.rows(up)]), ranks.columns(down)


def _in_groups(w: "Tensor | bs.QTensor", groups: int) -> "Tensor | bs.QTensor":
    def split(rows: Tensor) -> Tensor:
        return rows.view(groups, -1, *rows.shape[1:])

    if isinstance(w, Tensor):
        return split(w)
    scale = w.global_scale
    scale = scale if scale is None or scale.dim() == 0 else split(scale)
    return bs.QTensor(w.format, split(w.data), split(w.scales), scale, w.block)
