"""DeepEP's two modes over gloo, as far as the engines' classes for them call it.

As in DeepEP, a rank gets only the tokens that chose one of its experts, and whatever else is in a
buffer is garbage.
"""

import importlib.machinery
import sys
from types import ModuleType, SimpleNamespace

import torch
import torch.distributed as dist

import blockscale as bs

_DONE = SimpleNamespace(event=None, current_stream_wait=lambda: None)


class Buffer:
    num_sms = 20

    def __init__(self, group):
        self._group, self._rank, self._ranks = group, group.rank(), group.size()
        self.group_size = self._ranks

    def _gather(self, *tensors):
        everyone = [None] * self._ranks
        dist.all_gather_object(everyone, tensors, self._group)
        self._sizes = [len(each[0]) for each in everyone]
        return [torch.cat(parts) for parts in zip(*everyone, strict=True)]

    def _return_sums(self, rows, values):
        sums = values.new_zeros(sum(self._sizes), values.shape[1], dtype=torch.float32)
        dist.all_reduce(sums.index_add_(0, rows, values.float()), group=self._group)
        return sums.split(self._sizes)[self._rank].bfloat16()

    capture = get_dispatch_config = get_combine_config = staticmethod(lambda *_: None)

    def get_dispatch_layout(self, topk_idx, num_experts, **_):
        self._local_experts = num_experts // self._ranks
        return None, None, None, None, _DONE

    def dispatch(self, x, topk_idx, topk_weights, **_):
        parts = (x[0].view(torch.uint8), x[1]) if isinstance(x, tuple) else (x,)
        ids, weights, *parts = self._gather(topk_idx, topk_weights, *parts)
        ids = ids - self._rank * self._local_experts
        ids = ids.where((ids >= 0) & (ids < self._local_experts), -1)
        rows = (ids >= 0).any(1).nonzero()[:, 0]
        parts = [part[rows] for part in parts]
        x = (parts[0].view(torch.float8_e4m3fn), parts[1]) if isinstance(x, tuple) else parts[0]
        counts = [int((ids == e).sum()) for e in range(self._local_experts)]
        return x, ids[rows], weights[rows], counts, rows, _DONE

    def combine(self, x, handle, **_):
        return self._return_sums(handle, x), None, _DONE

    def low_latency_dispatch(self, x, ids, most_tokens, experts, use_fp8, **_):
        x, ids = self._gather(x, ids)
        local = experts // self._ranks
        places = [(ids == self._rank * local + e).nonzero() for e in range(local)]
        buffer = x.new_full((local, most_tokens * self._ranks, x.shape[1]), torch.nan)
        for rows, place in zip(buffer, places, strict=True):
            rows[: len(place)] = x[place[:, 0]]
        if use_fp8:
            q = bs.quantize_fp8(buffer)
            buffer = q.data, q.scales.mT.contiguous().mT
        counts = torch.tensor([len(place) for place in places], dtype=torch.int32)
        return buffer, counts, places, _DONE, lambda: None

    def low_latency_combine(self, x, topk_idx, topk_weights, handle, out=None, **_):
        (weights,) = self._gather(topk_weights)
        rows, slots = torch.cat(handle).T
        results = torch.cat([each[: len(place)] for each, place in zip(x, handle, strict=True)])
        sums = self._return_sums(rows, results * weights[rows, slots, None])
        return sums if out is None else out.copy_(sums), _DONE, lambda: None


def install():
    """Before an engine is imported."""
    module = sys.modules["deep_ep"] = ModuleType("deep_ep")
    module.__spec__ = importlib.machinery.ModuleSpec("deep_ep", None)
    module.Buffer, module.Config, module.EventOverlap = Buffer, object, object
