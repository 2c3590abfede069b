"""A whole model, and the state of its sequences. Every argument is checked before a step."""

import torch
from torch import Tensor

from blockscale.checks import bad, check_choice, check_count, check_tensor
from blockscale.v4._decoder import Decoder, sample
from blockscale.v4._layer import Layer, check_number
from blockscale.v4._network import Network
from blockscale.v4._pages import Pages

_CHUNK_TOKENS = 8192


class State:
    """The caches of sequences that grow together. `Model.new_state` makes one."""

    __module__ = "blockscale.v4"

    def __init__(self, network: Network, pages: Pages) -> None:
        self._network, self._pages = network, pages

    @property
    def batch(self) -> int:
        return self._pages.batch

    @property
    def length(self) -> int:
        """The tokens of each sequence so far."""
        return self._pages.length

    @property
    def max_len(self) -> int:
        return self._pages.max_len

    @property
    def nbytes(self) -> int:
        return self._pages.nbytes

    def __repr__(self) -> str:
        return f"State(batch={self.batch}, length={self.length}, max_len={self.max_len})"


class Model:
    """What `load` returns. With a group, all ranks must make the same calls with the same ids."""

    __module__ = "blockscale.v4"

    def __init__(self, network: Network) -> None:
        self._network = network

    @property
    def layers(self) -> tuple[Layer, ...]:
        return self._network.layers

    @property
    def device(self) -> torch.device:
        return self._network.device

    def new_state(self, batch: int, max_len: int, *, chunk_tokens: int = _CHUNK_TOKENS) -> State:
        """Room for `batch` sequences of up to `max_len` tokens.

        A longer input than `chunk_tokens`, over all sequences, is appended in several steps.
        """
        operation, network = "v4.Model.new_state", self._network
        check_count(operation, "batch", batch, 1)
        check_count(operation, "max_len", max_len, 1, network.config.positions)
        check_count(operation, "chunk_tokens", chunk_tokens, 1)
        span = min(max(chunk_tokens // batch, 1), max_len)
        return State(network, Pages(network.config, self.device, batch, max_len, span))

    @torch.no_grad()
    def __call__(self, ids: Tensor, state: State, last_only: bool = False) -> Tensor:
        """Appends ids [B, T] to the sequences, and gives float32 logits [B, T, vocabulary].

        With `last_only` they are the last token's, [B, 1, vocabulary].
        """
        operation, network = "v4.Model", self._network
        if not isinstance(state, State) or state._network is not network:
            raise bad(operation, "state", "come from this model's new_state", state)
        check_choice(operation, "last_only", last_only, (False, True))
        ids = self._checked_ids(operation, ids)
        batch, tokens = ids.shape
        if batch != state.batch:
            raise bad(operation, "ids", f"have shape [{state.batch}, T] like the state", ids)
        if state.length + tokens > state.max_len:
            raise ValueError(
                f"{operation}: the state is too full for {tokens} more tokens: it holds "
                f"{state.length}, and its max_len is {state.max_len}"
            )
        pages = state._pages
        if last_only and tokens > 0:
            return network.joined(network.prefill(ids, pages))[:, None]
        # It comes first, so that a lack of memory for it finds the state unchanged.
        logits = ids.new_empty((batch, tokens, network.config.vocabulary), dtype=torch.float32)
        for start in range(0, tokens, pages.span):
            chunk = slice(start, start + pages.span)
            part = network.joined(network.own_logits(network.append(ids[:, chunk], pages)))
            logits[:, chunk] = part.unflatten(0, (batch, -1))
        return logits

    @torch.no_grad()
    def generate(
        self,
        ids: Tensor,
        max_new_tokens: int,
        *,
        temperature: float = 0.0,
        chunk_tokens: int = _CHUNK_TOKENS,
        capture: bool = True,
    ) -> Tensor:
        """The int64 ids [B, max_new_tokens] that follow the prompts [B, T]. No id ends a sequence.

        On a GPU, each token is one replay of a CUDA graph, unless `capture` is False.
        """
        operation, network = "v4.Model.generate", self._network
        ids = self._checked_ids(operation, ids)
        batch, tokens = ids.shape
        if ids.numel() == 0 or tokens > network.config.positions:
            rule = f"hold prompts of 1 to {network.config.positions} tokens"
            raise bad(operation, "ids", rule, ids)
        room = network.config.positions - tokens + 1  # the last id is not appended
        check_count(operation, "max_new_tokens", max_new_tokens, 0, room)
        check_number(operation, "temperature", temperature)
        check_count(operation, "chunk_tokens", chunk_tokens, 1)
        check_choice(operation, "capture", capture, (False, True))
        new_ids = ids.new_empty((batch, max_new_tokens))
        if max_new_tokens == 0:
            return new_ids
        chunk_tokens = min(chunk_tokens, batch * tokens)
        pages = self.new_state(batch, tokens + max_new_tokens - 1, chunk_tokens=chunk_tokens)._pages
        latest = ids.new_empty(batch)
        sample(network, network.prefill(ids, pages), temperature, latest)
        new_ids[:, 0] = latest
        decoder = Decoder(network, pages, latest, temperature)
        if capture and self.device.type == "cuda" and max_new_tokens > 1:
            decoder.capture()
        for place in range(1, max_new_tokens):
            decoder()
            new_ids[:, place] = latest
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()  # the graph must outlive its work
        return new_ids

    def _checked_ids(self, operation: str, ids: Tensor) -> Tensor:
        """As int64 on the model's device. Ids that are on a GPU already cost a synchronization."""
        check_tensor(operation, "ids", ids, (torch.int32, torch.int64))
        if ids.dim() != 2:
            raise bad(operation, "ids", "have shape [B, T]", ids)
        vocabulary = self._network.config.vocabulary
        is_outside = (ids < 0) | (ids >= vocabulary)
        if is_outside.any():
            row, column = is_outside.nonzero()[0].tolist()
            raise ValueError(
                f"{operation}: ids must be in the vocabulary, from 0 to {vocabulary - 1}, "
                f"got {int(ids[row, column])} at [{row}, {column}]"
            )
        return ids.to(self.device, torch.int64)

    def __repr__(self) -> str:
        return f"Model(layers={len(self.layers)}, device={self.device})"
