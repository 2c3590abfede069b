"""Decoding that stays on the device: each step feeds the next, so a graph needs only replays."""

import torch
from torch import Tensor

from blockscale.v4._network import Network
from blockscale.v4._pages import Pages


def sample(network: Network, own_logits: Tensor, temperature: float, out: Tensor) -> None:
    """The largest logit under Gumbel noise is a draw from the softmax.

    Each rank perturbs its own columns, so all agree whatever their seeds. It takes them from noise
    for the whole vocabulary, or equal seeds would give all shares the same.
    """
    if temperature > 0:
        vocabulary = network.config.vocabulary
        draws = own_logits.new_empty((len(own_logits), vocabulary)).exponential_()
        noise = draws[:, network.ranks.share(vocabulary)].clamp(min=1e-30).log()
        # Whichever side is scaled shrinks, so no temperature overflows.
        own_logits = own_logits / max(temperature, 1) - noise * min(temperature, 1)
    torch.argmax(network.joined(own_logits), 1, out=out)


class Decoder:
    """Each call appends `ids` [batch], and replaces them by their successors."""

    def __init__(self, network: Network, pages: Pages, ids: Tensor, temperature: float) -> None:
        self.ids = ids
        self._network, self._pages, self._temperature = network, pages, temperature
        self._positions = pages.next_positions(1)
        self._graph: torch.cuda.CUDAGraph | None = None

    def launch(self) -> None:
        """A step's work on the device. It is the same at every position."""
        network, pages = self._network, self._pages
        pending = network.step(self.ids[:, None], self._positions, pages, pages.max_len)
        sample(network, network.own_logits(pending), self._temperature, self.ids)
        self._positions.add_(1)

    def capture(self) -> None:
        """It runs nothing, so there is no step to undo."""
        with torch.cuda.device(self._network.device):
            graph = torch.cuda.CUDAGraph()
            # NCCL's watchdog asks about events from another thread meanwhile.
            with torch.cuda.graph(
                graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"
            ):
                self.launch()
        self._graph = graph

    def __call__(self) -> None:
        assert self._pages.length < self._pages.max_len
        if self._graph is None:
            self.launch()
        else:
            self._graph.replay()
        self._pages.advance(1)
