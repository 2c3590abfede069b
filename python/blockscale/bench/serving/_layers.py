"""Times single layers, built and called by vLLM's own classes, on each of its backends and on ours.

usage: python -m blockscale.bench.serving._layers FIGURES.json
"""

import contextlib
import dataclasses
import functools
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.kernels.mhc.tilelang import mhc_fused_post_pre_tilelang
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.indexer_topk import SparseIndexerTopk
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.model_loader import utils as loader_utils
from vllm.model_executor.model_loader.weight_utils import initialize_single_dummy_weight
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.workspace import init_workspace_manager

import blockscale as bs
from blockscale.bench import _hyper, _random_llama, _timing
from blockscale.bench._case import Call
from blockscale.bench._random_weights import write
from blockscale.compat._switches import UNDER_RUN

OURS = "auto"  # the plug-in takes a layer unless a backend is named
_TOKENS = (1, 8, 16, 64, 512, 2048, 8192)
_ROUTINGS = 16
_HIDDEN = 4096
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_NVFP4 = {"quant_algo": "NVFP4", "group_size": 16}

_Calls = Iterator[tuple[int, Call]]  # by their tokens


@dataclasses.dataclass(frozen=True)
class Layer:
    title: str
    backends: tuple[str, ...]
    calls: Callable[[Any, str], _Calls]  # of vLLM's configuration, and a backend


def _load(module: torch.nn.Module, config: Any) -> None:
    for name, parameter in module.named_parameters():
        initialize_single_dummy_weight(parameter, name=name)
        if "scale" in name:  # its dummy ones may be negative
            parameter.data.copy_(parameter.data.float().abs())
    loader_utils.process_weights_after_loading(
        module, config.model_config, torch.get_default_device()
    )


def _dense(method: str, settings: dict[str, Any], n: int, k: int) -> Callable[[Any, str], _Calls]:
    def calls(config: Any, backend: str) -> _Calls:
        config.kernel_config.linear_backend = backend
        quantization = get_quantization_config(method).from_config(dict(settings))
        copies = torch.nn.ModuleList(
            ReplicatedLinear(k, n, bias=False, quant_config=quantization, prefix="dense")
            for _ in range(_timing.copy_count(n * k / 2))
        )
        _load(copies, config)
        for tokens in _TOKENS:
            turns = [(layer, x) for x in [torch.randn(tokens, k)] for layer in copies]
            yield tokens, Call(lambda layer, x: layer(x), turns[0], turns=turns)

    return calls


def _experts(method: str, *sizes: int) -> Callable[[Any, str], _Calls]:
    count, top_k, hidden, _ = sizes

    def calls(config: Any, backend: str) -> _Calls:
        config.kernel_config.moe_backend = backend
        layer = FusedMoEFactory(
            *sizes,
            quant_config=get_quantization_config(method).from_config(dict(_FP8)),
            prefix=f"layers.{len(config.compilation_config.static_all_moe_layers)}.experts",
        ).routed_experts
        config.compilation_config.static_forward_context.clear()  # which would keep its weights
        _load(layer, config)
        layer._ensure_moe_quant_config_init()
        for tokens in _TOKENS:
            x, turns = torch.randn(tokens, hidden), []
            for _ in range(_ROUTINGS if tokens <= 64 else 2):
                weights, ids = torch.rand(tokens, count, dtype=torch.float32).topk(top_k)
                turns.append((x, weights, ids.int()))
            yield tokens, Call(layer.forward_modular, turns[0], turns=turns)

    return calls


def _top_k(length: int, width: int, is_prefill: bool = False) -> Callable[[Any, str], _Calls]:
    """Both sides are called directly, because the plug-in would pick the faster."""

    def calls(config: Any, backend: str) -> _Calls:
        k = 512
        for rows in (512, 2048, 8192) if is_prefill else (1, 8, 64, 128, 512):
            ends = torch.full((rows,), length, dtype=torch.int32)
            logits, out = torch.randn(rows, width, dtype=torch.float32), ends.new_empty(rows, k)
            if backend == OURS:
                function = functools.partial(bs.indexer.top_k, logits, ends, k, out=out)
            elif is_prefill:
                select = SparseIndexerTopk("per_row").forward_prefill
                function = functools.partial(select, logits, None, ends, out, k)
            else:
                select = SparseIndexerTopk(SparseIndexerTopk(OURS).resolve_backend(logits, k, rows))
                function = functools.partial(select, logits, ends, 1, out, k, width)
            yield rows, Call(function, (), turns=[()] * _ROUTINGS)

    return calls


def _post_pre(config: Any, backend: str) -> _Calls:
    """The plug-in does not run this, nor plain products, so ours are called directly."""

    def ours(*inputs: torch.Tensor) -> Any:
        return bs.hyper.post_pre(*inputs[:-1], norm_weight=inputs[-1])

    def theirs(*inputs: torch.Tensor) -> Any:
        y, streams, post, *rest, gain = inputs
        settings = (1e-6, 1e-6, 1e-6, 2.0, 20)  # V4's, which are our defaults
        return mhc_fused_post_pre_tilelang(
            y, streams, post[..., None], *rest, *settings, norm_weight=gain
        )

    device = torch.get_default_device()
    for tokens in _TOKENS:
        with set_default_torch_dtype(torch.float32):
            update = _hyper.random_update(tokens, _HIDDEN, device)
            mixer = _hyper.random_mixer(_HIDDEN, device)
        yield tokens, Call(ours if backend == OURS else theirs, (*update, *mixer))


def _plain(rows: int, is_router: bool) -> Callable[[Any, str], _Calls]:
    """With float32 results. vLLM has a kernel for routers, and leaves the rest to cuBLAS."""

    def calls(config: Any, backend: str) -> _Calls:
        def multiply(layer: Any, x: torch.Tensor) -> Any:
            if backend == OURS:
                return bs.linear(x, layer.weight.data, out_dtype=torch.float32)
            return layer(x) if is_router else torch.mm(x, layer.weight.T, out_dtype=torch.float32)

        copies = torch.nn.ModuleList(
            GateLinear(_HIDDEN, rows, out_dtype=torch.float32)
            for _ in range(_timing.copy_count(rows * _HIDDEN * 2))
        )
        _load(copies, config)
        for tokens in _TOKENS:
            turns = [(layer, x) for x in [torch.randn(tokens, _HIDDEN)] for layer in copies]
            yield tokens, Call(multiply, turns[0], turns=turns)

    return calls


_FP4_BACKENDS, _FP8_BACKENDS = (OURS, "humming", "marlin"), (OURS, "triton", "deep_gemm")
# Experts, slots a token, hidden size and width.
_V4_SHARDS = {"V4-Flash, TP 8": (256, 6, 4096, 256), "V4-Flash, 32 experts": (32, 6, 4096, 2048)}
_FP8_SHARDS = _V4_SHARDS | {
    "V3.2, TP 8": (256, 8, 7168, 256),
    "V3.2, 32 experts": (32, 8, 7168, 2048),
    "Qwen3-30B-A3B": (128, 8, 2048, 768),
}
LAYERS = [
    Layer("NVFP4, 7168 x 7168", _FP4_BACKENDS, _dense("modelopt_fp4", _NVFP4, 7168, 7168)),
    Layer("FP8, 4096 x 8192", (OURS, "deep_gemm"), _dense("fp8", _FP8, 4096, 8192)),
    Layer("FP8, 1536 x 4096", (OURS, "deep_gemm"), _dense("fp8", _FP8, 1536, 4096)),
    Layer("bfloat16, 2048 x 4096", (OURS, "vllm"), _plain(2048, is_router=False)),
    Layer("bfloat16, 256 x 4096", (OURS, "vllm"), _plain(256, is_router=True)),
    Layer("Hyper-connection", (OURS, "vllm"), _post_pre),
    *(
        Layer(f"MXFP4 experts, {name}", _FP4_BACKENDS, _experts("deepseek_v4_fp8", *sizes))
        for name, sizes in _V4_SHARDS.items()
    ),
    *(
        Layer(f"FP8 experts, {name}", _FP8_BACKENDS, _experts("fp8", *sizes))
        for name, sizes in _FP8_SHARDS.items()
    ),
    *(
        Layer(f"top-k of {length} in {width}", (OURS, "vllm"), _top_k(length, width))
        for length, width in ((1024, 262144), (32768, 262144))
    ),
    *(
        Layer(f"top-k of {length} in prefill", (OURS, "vllm"), _top_k(length, length, True))
        for length in (2048, 16384)
    ),
]


@contextlib.contextmanager
def worker(device: torch.device) -> Iterator[Any]:
    """Gives vLLM's configuration. Its DeepGEMM is its own, not the stand-in."""
    os.environ[UNDER_RUN] = "1"
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model")
        write(model, _random_llama.config(_random_llama.Sizes()), [])
        arguments = EngineArgs(str(model), skip_tokenizer_init=True, max_model_len=_TOKENS[-1])
        config = arguments.create_engine_config()
        with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16), device:
            distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
            distributed.initialize_model_parallel()
            init_workspace_manager(device)
            with set_forward_context(None, config), torch.inference_mode():
                yield config


def microseconds(layer: Layer, backend: str, config: Any) -> dict[int, float]:
    device, times = torch.get_default_device(), {}
    with torch.cuda.stream(torch.cuda.Stream()):
        for tokens, call in layer.calls(config, backend):
            timer = _timing.make_timer(call, device, times_the_host=False)
            (times[tokens],) = _timing.microseconds([timer], device, times_the_host=False)
    return times


if __name__ == "__main__":
    with worker(torch.device("cuda:0")) as vllm_config:
        figures = {
            layer.title: {
                "blockscale" if backend == OURS else backend: microseconds(
                    layer, backend, vllm_config
                )
                for backend in layer.backends
            }
            for layer in LAYERS
        }
    Path(sys.argv[1]).write_text(json.dumps(figures))
