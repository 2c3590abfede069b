"""A random V4 that is built in memory, its caches, and the bytes that its step must read."""

import dataclasses
import functools

import torch
from torch import Tensor
from torch.utils import _pytree

import blockscale as bs
from blockscale.bench import _random_v4
from blockscale.bench._random_weights import Tensors
from blockscale.v4._assemble import Assembly
from blockscale.v4._config import read_config
from blockscale.v4._network import Network
from blockscale.v4._pages import Pages
from blockscale.v4._ranks import Ranks


class _Drawn:
    """Weights by name, drawn on the device a layer at a time."""

    def __init__(self, sizes: _random_v4.Sizes, device: torch.device) -> None:
        self._sizes, self._device = sizes, device
        self._number = -1
        self._layer: Tensors = {}
        with device:
            self._outer = _random_v4.outer_tensors(sizes)
            gate_up = _random_v4.mxfp4_stack(sizes.experts, 2 * sizes.width, sizes.hidden)
            down = _random_v4.mxfp4_stack(sizes.experts, sizes.hidden, sizes.width)
        self._gate_up = bs.pack(gate_up, input_format="fp8", gate_up="halves")
        self._down = bs.pack(down, input_format="fp8")

    def _tensors_with(self, name: str) -> Tensors:
        if not name.startswith("layers."):
            return self._outer
        if self._number != (number := int(name.split(".")[1])):
            with self._device:
                self._layer = _random_v4.layer_tensors(number, self._sizes, routed=False)
            self._number = number
        return self._layer

    def read(self, name: str) -> "Tensor | bs.QTensor":
        tensors = self._tensors_with(name)
        data = tensors[name if name in tensors else f"{name}.weight"]
        scales = tensors.get(f"{name}.scale")
        return data if scales is None else bs.QTensor("fp8", data, scales, None, (128, 128))

    def routed(self, _: int) -> "bs.Experts":
        """Each layer has a copy of the same ones, since packing waits for the device."""
        gate_up, down = _pytree.tree_map(torch.clone, (self._gate_up, self._down))
        return bs.Experts(gate_up, down, activation=bs.SwiGLU(10.0))


def build(sizes: _random_v4.Sizes, device: torch.device) -> Network:
    drawn = _Drawn(sizes, device)
    config = read_config(_random_v4.config(sizes))
    return Assembly(config, device, Ranks(), drawn.read, drawn.routed).network()


def filled_pages(network: Network, batch: int, context: int, steps: int) -> Pages:
    """As after `context` tokens. Entries and keys have a mean square of 1, as their norms give."""
    device = network.device
    pages = Pages(network.config, device, batch, context + steps, 1)

    @functools.cache
    def values(rows: int, size: int) -> tuple[Tensor, Tensor]:
        entries = torch.randn(rows, size, dtype=torch.bfloat16, device=device)
        return entries, torch.arange(rows, device=device)

    for layer in pages.layers:
        for cache in (layer.window, layer.compressed):
            if cache is not None:
                bs.attention.write_cache(cache, *values(cache.shape[0] * cache.shape[1], 512))
        if (keys := layer.keys) is not None:
            bs.indexer.write_cache(keys, *values(keys.shape[0] * keys.shape[1], 128))
        for state in (layer.state, layer.key_state):
            if state is not None:
                state.normal_()
    pages.advance(context)
    return pages


def _nbytes(weights: object) -> int:
    if dataclasses.is_dataclass(weights):
        return sum(_nbytes(each) for each in vars(weights).values())
    return sum(leaf.nbytes for leaf in _pytree.tree_leaves(weights) if leaf is not None)


def _cache_bytes(network: Network, ratio: int, context: int) -> int:
    config, entries = network.config, context // ratio if ratio else 0
    keys = entries if ratio == 4 and entries > config.index_top_k else 0
    seen = min(config.window, context) + (config.index_top_k if keys else entries)
    return 584 * seen + 132 * keys


def probe(network: Network, pages: Pages, ids: Tensor) -> tuple[Tensor, int]:
    """One eager step's logits, and its least bytes: each chosen expert counts once."""
    own = [layer.experts for layer in network.layers]
    chosen: list[Tensor] = []

    def watched(number: int, x: Tensor, weights: Tensor, expert_ids: Tensor) -> Tensor:
        chosen.append(expert_ids)
        return own[number](x, weights, expert_ids)

    try:
        for number, layer in enumerate(network.layers):
            layer.experts = functools.partial(watched, number)
        logits = network.prefill(ids[:, None], pages)
    finally:
        for layer, experts in zip(network.layers, own, strict=True):
            layer.experts = experts
    total = _nbytes(network.head) + _nbytes(network.hc_head)
    for layer, experts, expert_ids in zip(network.layers, own, chosen, strict=True):
        assert isinstance(experts, bs.Experts)
        each = _nbytes((experts.gate_up, experts.down)) // experts.num_experts
        total += _nbytes(layer.weights) + _nbytes(experts.shared) + each * len(expert_ids.unique())
        total += pages.batch * _cache_bytes(network, layer.ratio, pages.length)
    return logits, total
