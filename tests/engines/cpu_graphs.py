"""CUDA graphs on the CPU: a capture records operators, and a replay runs them on the same memory.

So, as on a GPU, a replay sees no Python, no new tensor and no new number.
"""

import contextlib

import torch
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from triton.runtime.interpreter import GridExecutor

_SYNCHRONIZING = (torch.ops.aten.item, torch.ops.aten._local_scalar_dense, torch.ops.aten.nonzero)
_launch = GridExecutor.__call__


def _pinned(values):
    """Aliases, which stay where they are if a tensor is given other memory."""
    with _disable_current_modes():
        return _pytree.tree_map_only(torch.Tensor, lambda t: t.detach(), values)


def _storages(values):
    tensors = (each for each in _pytree.tree_leaves(values) if isinstance(each, torch.Tensor))
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}


class Graph(TorchDispatchMode):
    capturing = None
    replays = 0

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        assert operator.overloadpacket not in _SYNCHRONIZING, "it would synchronize"
        options = options or {}
        results = operator(*arguments, **options)
        if operator._schema.is_mutable or not _storages(results) & _storages(arguments):
            self.calls.append((operator, *_pinned((arguments, options, results))))
        return results

    def capture_begin(self, pool=None):
        Graph.capturing = self.__enter__()

    def capture_end(self):
        Graph.capturing = None
        self.__exit__(None, None, None)

    @torch.inference_mode()
    def replay(self):
        Graph.replays += 1
        for call, arguments, options, captured in self.calls:
            results = call(*arguments, **options)
            for old, new in zip(*map(_pytree.tree_leaves, (captured, results)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@contextlib.contextmanager
def _capture(graph, *_, **__):
    graph.capture_begin()
    try:
        yield
    finally:
        graph.capture_end()


def _launch_or_record(kernel, *arguments, **options):
    if Graph.capturing is not None:
        Graph.capturing.calls.append((_launch, (kernel, *_pinned(arguments)), options, None))
    with _disable_current_modes():
        _launch(kernel, *arguments, **options)


def install():
    torch.cuda.CUDAGraph, torch.cuda.graph = Graph, _capture
    torch.cuda.is_current_stream_capturing = lambda: Graph.capturing is not None
    GridExecutor.__call__ = _launch_or_record
