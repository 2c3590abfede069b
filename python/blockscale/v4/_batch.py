"""What a layer is handed at each step, and what its stages hand each other."""

from typing import NamedTuple

from torch import Tensor

import blockscale as bs


class Tokens(NamedTuple):
    """A request's tokens are neighbours, in the order of their positions."""

    positions: Tensor  # int32 or int64 [T]
    requests: Tensor | None  # int32 [T]: each token's row in the tables; None if token t has row t
    rope: Tensor  # float32 [positions, 64], for this kind of layer
    max_len: int  # above every position
    shares_new_prefix: bool = False  # if a request may go on from another's tokens of this step


class Paged(NamedTuple):
    """One cache, and where this step's tokens are in it."""

    cache: Tensor
    table: Tensor  # int32 [requests, pages]
    slots: Tensor  # int32 or int64 [T]: where each token writes


class Caches(NamedTuple):
    """A layer of ratio 0 has the first, one of ratio 128 three, and one of ratio 4 all."""

    window: Paged  # a negative slot marks padding
    compressed: Paged | None = None
    state: Paged | None = None  # the compressor's
    keys: Paged | None = None
    key_state: Paged | None = None  # the indexer's compressor's


class Pending(NamedTuple):
    """A sublayer's output that is not mixed in yet. `bs.hyper.post(*pending)` gives the streams."""

    y: Tensor
    streams: Tensor
    post: Tensor
    comb: Tensor


class Mixed(NamedTuple):
    """A sublayer's input, and what takes its output."""

    streams: Tensor
    x: Tensor
    post: Tensor
    comb: Tensor
    fp8: "bs.QTensor | None" = None  # x again, where that saves a launch

    def pending(self, y: Tensor) -> Pending:
        return Pending(y, self.streams, self.post, self.comb)


class Queries(NamedTuple):
    """Before their norm and RoPE. Only a layer of ratio 4 has the indexer's."""

    q: Tensor  # [T, heads, 512]
    index_q: Tensor | None = None  # [T, index heads, 128]
    index_weights: Tensor | None = None  # [T, index heads]
