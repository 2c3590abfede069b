"""Lets a whole vLLM engine run where h100.py pretends: its scheduler, and its GPU model runner.

Triton's interpreter runs the runner's kernels, and cpu_graphs.py stands in for CUDA graphs.
"""

# ruff: noqa: I001
from h100 import DEVICE, IS_PRETENDED

import contextlib
import importlib
import os
from unittest import mock

import torch
from triton.runtime import interpreter
from vllm.model_executor.layers import vocab_parallel_embedding
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.warmup import kernel_warmup
from vllm.platforms import current_platform
from vllm.utils import torch_utils
from vllm.v1.worker import gpu_worker

import cpu_graphs

os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_USE_FLASHINFER_SAMPLER": "0"}
ARGUMENTS = {"worker_cls": f"{__name__}.Worker"} if IS_PRETENDED else {}


def _mend_the_interpreter():
    """It keeps scalars in arrays of one element, of which NumPy 2.4 makes no index."""
    patch = interpreter._patch_lang_tensor

    def patch_more(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_more


def _linear_in_float64(x, weight, bias=None):
    return (x.double() @ weight.double().T).to(x.dtype)


def _embed_own_rows(out, ids, weight, first, end, *_):
    is_own = (ids >= first) & (ids < end)
    out.copy_(weight[(ids - first) * is_own] * is_own[:, None])


def _pretend():
    importlib.import_module("vllm.v1.worker.cpu.shm")  # replaces streams, events and pinning
    graphs = importlib.import_module("vllm.v1.worker.gpu.cudagraph_utils")
    invariance = importlib.import_module("vllm.model_executor.determinism.batch_invariant")
    invariance.init_batch_invariance = lambda: None  # which asks the driver
    vocab_parallel_embedding.linear_batch_invariant = _linear_in_float64
    kernel_warmup._warmup_ll_bf16_router_gemm = lambda _: None  # for vLLM's router, as is the next
    GateLinear.forward = lambda gate, x: (x.float() @ gate.weight.float().T, None)
    _mend_the_interpreter()
    cpu_graphs.install()
    platform = type(current_platform)
    platform.get_current_memory_usage = lambda *_: 0
    platform.set_device = lambda *_: None
    platform.graph_pool_handle = lambda *_: (0, 1)
    graphs.graph_capture = lambda *_, **__: contextlib.nullcontext(mock.Mock())
    torch_utils._current_stream_tls.value = torch.cuda.Stream()
    torch.library.impl("_C::vocab_parallel_embedding", "cpu", _embed_own_rows)
    torch.library.impl("_C::weak_ref_tensor", "cpu", torch.Tensor.detach)


class Worker(gpu_worker.Worker):
    def init_device(self):
        self.device = DEVICE
        self.parallel_config.disable_custom_all_reduce = True
        gpu_worker.init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        self._init_workspace_and_model_runner()
        self.model_runner._dummy_sampler_run = mock.Mock()  # its top-k refuses a CPU

    def determine_available_memory(self):
        self.model_runner.profile_run()
        return self.cache_config.kv_cache_memory_bytes

    def shutdown(self):
        """The rest of it needs the driver."""


if not hasattr(torch.accelerator, "empty_host_cache"):  # before PyTorch 2.12
    torch.accelerator.empty_host_cache = lambda: None
if IS_PRETENDED:
    _pretend()
