"""Experts spread over the ranks of a process group."""

import functools
import itertools
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from blockscale._checks import bad, check_count
from blockscale._ops.experts_module import Experts
from blockscale._ops.moe import check_routed_input
from blockscale._ops.products import with_a_scale_for_each_row
from blockscale._tensors.matrices import expand_prefix
from blockscale._tensors.qtensor import QTensor

__all__ = ["ExpertParallel"]

_ALIGNMENT = 16  # of each field in a message


class ExpertParallel(torch.nn.Module):
    """Sends each token to its experts' ranks, and sums what comes back in float32, in rank order.

    Each rank holds the contiguous run of experts that starts at its `experts.first_expert`, and
    passes its own tokens, possibly none. Building and calling are collective, and all ranks must
    pass the same type of x and the same k. If there is a shared expert, every rank holds it, and
    adds it last to its own tokens.

    With `max_tokens`, every rank gets that many rows from each other one, and a call can be
    captured. Without, a token goes only where it is needed, which reads counts on the host.
    """

    __module__ = "blockscale.distributed"  # as pickles name it

    bounds: Tensor  # [ranks, 2]: each one's first expert, and the one after its last

    def __init__(
        self,
        experts: Experts,
        group: "dist.ProcessGroup | None" = None,
        max_tokens: int | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(experts, Experts):
            raise bad("ExpertParallel", "experts", "be an Experts module", experts)
        if max_tokens is not None:
            check_count("ExpertParallel", "max_tokens", max_tokens, 1)
        if not (dist.is_available() and dist.is_initialized()):
            raise ValueError("ExpertParallel: call torch.distributed.init_process_group first")
        if dist.get_rank(group) < 0:
            raise ValueError("ExpertParallel: group must include this rank")
        self.experts = experts
        self.group = group
        self.max_tokens = max_tokens
        first = experts.first_expert
        facts = [first, first + experts.num_experts, experts.hidden_size, max_tokens or 0]
        facts.append(experts.shared_intermediate_size)
        mine = torch.tensor(facts, device=experts.down.device)
        parts = [torch.empty_like(mine) for _ in range(dist.get_world_size(group))]
        dist.all_gather(parts, mine, group)
        everyone = torch.stack(parts)
        _check_ranks(everyone.tolist())
        self.register_buffer("bounds", everyone[:, :2].contiguous(), persistent=False)

    @torch.no_grad()
    def forward(self, x: Tensor | QTensor, weights: Tensor, ids: Tensor) -> Tensor:
        check_routed_input("ExpertParallel", x, self.experts.down, weights, ids)
        tokens = x.shape[:-1].numel()
        if self.max_tokens is not None and tokens > self.max_tokens:
            raise ValueError(
                f"ExpertParallel: x must have at most max_tokens = {self.max_tokens} tokens, "
                f"got {tokens}"
            )
        if isinstance(x, QTensor) and x.block[0] > 1:
            x = with_a_scale_for_each_row(x)
        # Ids travel one higher, so that the zeros of an unused row name no expert.
        fields = [ids.long() + 1, weights.float(), *_fields_of(x)]
        fields = [field.reshape(tokens, field.shape[-1]) for field in fields]
        exchange = self._exchange_needed if self.max_tokens is None else self._exchange_all
        sums = exchange(fields, x.block if isinstance(x, QTensor) else None)
        sums = sums.view(x.shape)
        if self.experts.shared_intermediate_size > 0:
            # Without slots, a token takes only the shared expert.
            sums = sums + self.experts(x, weights[..., :0], ids[..., :0], out_dtype=torch.float32)
        return sums.to(x.dtype if isinstance(x, Tensor) else torch.bfloat16)

    def _serve(self, messages: Tensor, like: list[Tensor], block: Sequence[int] | None) -> Tensor:
        ids, weights, data, *scales = _unpack(messages, like)
        x = data if block is None else QTensor("fp8", data, scales[0], scales[1][:, 0], block)
        results: Tensor = self.experts(x, weights, ids - 1, shared=None, out_dtype=torch.float32)
        return results

    def _all_to_all(
        self, sent: Tensor, sizes: list[int] | None = None, received_sizes: list[int] | None = None
    ) -> Tensor:
        rows = len(sent) if received_sizes is None else sum(received_sizes)
        received = sent.new_empty((rows, *sent.shape[1:]))
        dist.all_to_all_single(received, sent, received_sizes, sizes, group=self.group)
        return received

    def _exchange_all(self, fields: list[Tensor], block: Sequence[int] | None) -> Tensor:
        ranks, tokens, rows = len(self.bounds), len(fields[0]), self.max_tokens or 0
        messages = torch.nn.functional.pad(_pack(fields), (0, 0, 0, rows - tokens))
        results = self._serve(self._all_to_all(messages.repeat(ranks, 1)), fields, block)
        parts = self._all_to_all(results).view(ranks, rows, -1)[:, :tokens]
        return functools.reduce(torch.add, parts.unbind())

    def _exchange_needed(self, fields: list[Tensor], block: Sequence[int] | None) -> Tensor:
        first, end = self.bounds.T[..., None, None]
        ids = fields[0] - 1
        is_needed = ((ids >= first) & (ids < end)).any(-1)  # [ranks, tokens]
        counts = is_needed.sum(-1)
        sizes, received_sizes = torch.stack([counts, self._all_to_all(counts)]).tolist()
        order = is_needed.nonzero()[:, 1]
        messages = self._all_to_all(_pack(fields)[order], sizes, received_sizes)
        results = self._all_to_all(self._serve(messages, fields, block), received_sizes, sizes)
        sums = results.new_zeros((len(ids), results.shape[1]))
        for tokens, part in zip(order.split(sizes), results.split(sizes), strict=True):
            sums.index_add_(0, tokens, part)  # no token comes twice, so the order is fixed
        return sums


def _check_ranks(facts: list[list[int]]) -> None:
    for column, name in ((2, "hidden size"), (3, "max_tokens"), (4, "shared expert width")):
        values = [row[column] or None for row in facts]
        if len(set(values)) > 1:
            raise ValueError(f"ExpertParallel: all ranks must have one {name}, got {values}")
    runs = sorted((row[0], row[1], rank) for rank, row in enumerate(facts) if row[1] > row[0])
    for (_, end, rank), (first, _, other) in itertools.pairwise(runs):
        if first < end:
            raise ValueError(
                f"ExpertParallel: ranks {rank} and {other} both hold expert {first}; "
                "give each its own first_expert"
            )


def _fields_of(x: Tensor | QTensor) -> list[Tensor]:
    if isinstance(x, Tensor):
        return [x]
    scale = x.scales.new_ones((), dtype=torch.float32) if x.global_scale is None else x.global_scale
    return [x.data, x.scales, expand_prefix(scale, x.shape[:-1])[..., None]]


def _field_bytes(field: Tensor) -> int:
    return field.shape[1] * field.element_size()


def _pack(fields: list[Tensor]) -> Tensor:
    """One row of bytes for each token, so that one exchange carries all."""
    parts = []
    for field in fields:
        flat = field.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
        size = _field_bytes(field)
        parts.append(torch.nn.functional.pad(flat.view(len(field), size), (0, -size % _ALIGNMENT)))
    return torch.cat(parts, 1)


def _unpack(messages: Tensor, like: list[Tensor]) -> list[Tensor]:
    fields, start = [], 0
    for field in like:
        size = _field_bytes(field)
        fields.append(messages[:, start : start + size].view(field.dtype))
        start += size + -size % _ALIGNMENT
    return fields
