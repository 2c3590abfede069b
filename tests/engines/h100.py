"""Makes vLLM believe in an H100 where there is no GPU, so that it chooses what it would there.

Import it before vLLM. Tensors stay on the CPU, where only our kernels and the two of vLLM's that
are written out below can run. With a real GPU, only the collectives are replaced.
PRETENDED_GPU names another card. A real GPU then passes for it, and runs our portable kernels.
"""

import ctypes
import os
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

import blockscale as bs

IS_PRETENDED = not torch.cuda.is_available()
DEVICE = torch.device("cpu" if IS_PRETENDED else "cuda:0")

_CARDS = {"H100": ((9, 0), 132), "A100": ((8, 0), 108), "RTX 4090": ((8, 9), 128)}


def _load_a_driver():
    """vLLM's extensions, which define its operators, are linked to these three functions."""
    names = ("cuGetProcAddress_v2", "cuPointerGetAttribute", "cuTensorMapEncodeTiled")
    source = "".join(f'extern "C" int {name}() {{ return 34; }}' for name in names)
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "libcuda.so.1")
        command = ["c++", "-xc++", "-", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o"]
        subprocess.run([*command, library], input=source, text=True, check=True)
        ctypes.CDLL(library)


def _route(weights, ids, _, logits, normalize, scale, bias, tokens, table, *rest):
    assert len(tokens) == len(logits), "token ids and hidden states are of different batches"
    given = None if table is None else table[tokens]
    chosen = bs.route(logits, ids.shape[1], "sqrtsoftplus", bias=bias, scale=scale, ids=given)
    weights.copy_(chosen[0])
    ids.copy_(chosen[1])


def _swiglu(out, x, limit, *rest):
    gate, up = x.float().chunk(2, -1)
    out.copy_(torch.nn.functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit))


def _pretend():
    os.environ["VLLM_DISABLE_SHARED_EXPERTS_STREAM"] = "1"
    os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}  # or vLLM turns Triton off
    _load_a_driver()
    import humming.utils.device
    from vllm.third_party import pynvml

    card = os.environ.get("PRETENDED_GPU", "H100")
    (major, minor), sms = _CARDS[card]
    answers = {
        "nvmlInit": None,
        "nvmlShutdown": None,
        "nvmlDeviceGetCount": 2,
        "nvmlDeviceGetHandleByIndex": None,
        "nvmlDeviceGetCudaComputeCapability": (major, minor),
        "nvmlDeviceGetName": f"NVIDIA {card}",
        "nvmlDeviceGetMemoryInfo": SimpleNamespace(total=80 << 30),
    }
    for name, answer in answers.items():
        setattr(pynvml, name, mock.Mock(return_value=answer))

    from vllm.platforms import current_platform
    from vllm.utils import torch_utils

    assert current_platform.is_cuda()
    platform = type(current_platform)
    platform.device_type, platform.dispatch_key, platform.dist_backend = "cpu", "CPU", "gloo"
    platform.is_pin_memory_available = lambda *_: False
    platform.num_compute_units = lambda *_: sms
    torch.cuda.Event = torch.cuda.Stream = mock.Mock
    torch.cuda.current_device = lambda: 0
    facts = SimpleNamespace(
        sm_major=major, sm_minor=minor, sm_version=10 * major + minor, sm_count=sms, is_ppu=False
    )
    humming.utils.device._extension = SimpleNamespace(_DeviceInfo=lambda _: facts)
    torch_utils.PIN_MEMORY = False
    current_platform.import_kernels()
    torch.library.impl("_moe_C::topk_softplus_sqrt", "cpu", _route)
    torch.library.impl("_C::silu_and_mul_with_clamp", "cpu", _swiglu)


def _disguise(card):
    from vllm.platforms import current_platform
    from vllm.platforms.interface import DeviceCapability

    capability = DeviceCapability(*_CARDS[card][0])
    type(current_platform).get_device_capability = lambda *_, **__: capability
    if capability.major < 9:
        bs.set_options(backend="portable")


def _share_one_device():
    from vllm.platforms import current_platform

    platform = type(current_platform)
    platform.device_count = lambda *_: 2
    platform.get_device_communicator_cls = lambda *_: "gloo_communicator.GlooCommunicator"
    platform.use_custom_op_collectives = lambda *_: False


if IS_PRETENDED:
    _pretend()
elif "PRETENDED_GPU" in os.environ:
    _disguise(os.environ["PRETENDED_GPU"])
_share_one_device()
