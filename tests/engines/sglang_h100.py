"""Makes SGLang believe in an H100 where there is no GPU, so that it chooses what it would there.

Import it before SGLang. Tensors stay on the CPU, where only our kernels and Triton's can run.
With PRETENDED_GPU=A100, it believes in that.
"""

import importlib.abc
import importlib.machinery
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

import blockscale.compat

# Where SGLang finds no NCCL, its groups use gloo alone.
os.environ["SGLANG_NCCL_SO_PATH"] = "no-nccl.so"
os.environ["TRITON_INTERPRET"] = "1"
sys.path.insert(0, str(Path(blockscale.compat.__file__).with_name("_shadow")))


class _MissingKernels(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """SGLang's compiled kernels, which need a GPU. Each can be imported, and raises if called."""

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in ("sgl_kernel", "flash_mla"):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module):
        def kernel(name):
            if name.startswith("__"):
                raise AttributeError(name)
            return mock.Mock(side_effect=RuntimeError(f"{module.__name__}.{name} needs a GPU"))

        module.__getattr__ = kernel
        module.get_mla_metadata = lambda: (None, None)  # FlashMLA's, which is empty until a call


def _asked_by_sglang(answer, otherwise):
    """PyTorch and the other libraries must still hear the truth, or they would use the GPU."""

    def ask(*arguments, **options):
        caller = sys._getframe(1).f_globals.get("__name__", "")
        return answer if caller.startswith("sglang.") else otherwise(*arguments, **options)

    return ask


def _on_cpu(value):
    is_gpu = isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda"
    return torch.device("cpu") if is_gpu else value


class OnCpu(torch.overrides.TorchFunctionMode):
    """What SGLang puts on its GPU stays on the CPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.cuda:
            return args[0]
        options = {name: _on_cpu(value) for name, value in (kwargs or {}).items()}
        return function(*map(_on_cpu, args), **options)


def _pretend():
    sys.meta_path.insert(0, _MissingKernels())
    is_ampere = os.getenv("PRETENDED_GPU") == "A100"
    name, major = ("NVIDIA A100-SXM4-80GB", 8) if is_ampere else ("NVIDIA H100 80GB HBM3", 9)
    facts = SimpleNamespace(
        name=name,
        major=major,
        minor=0,
        multi_processor_count=132,
        total_memory=80 << 30,
        is_integrated=False,
    )
    answers = {
        "is_available": True,
        "device_count": 2,
        "current_device": 0,
        "get_device_capability": (major, 0),
        "get_device_name": name,
        "get_device_properties": facts,
        "mem_get_info": (80 << 30, 80 << 30),
        "is_current_stream_capturing": False,
        "current_stream": mock.Mock(),
        "synchronize": None,
        "set_device": None,
    }
    for function, answer in answers.items():
        setattr(torch.cuda, function, _asked_by_sglang(answer, getattr(torch.cuda, function)))
    torch.cuda.Event = torch.cuda.Stream = mock.MagicMock


_pretend()
