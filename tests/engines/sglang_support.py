"""A process of SGLang's as `blockscale run` starts it. Import it before SGLang."""

# The order of imports matters.
# ruff: noqa: E402

import contextlib
import os
import tempfile

import fake_deep_ep
import sglang_h100

fake_deep_ep.install()

import torch
from sglang.srt import distributed, runtime_context
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.moe.utils import initialize_moe_config
from sglang.srt.layers.quantization.fp4_utils import initialize_fp4_gemm_config
from sglang.srt.layers.quantization.fp8_utils import initialize_fp8_gemm_config
from sglang.srt.model_executor import model_runner
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs
from sglang.srt.utils.torch_memory_saver_adapter import TorchMemorySaverAdapter

import blockscale as bs

CPU = torch.device("cpu")


def quantize_tokens(x, *_, **__):
    """In place of SGLang's kernel."""
    q = bs.quantize_fp8(x)
    return q.data, q.scales


@torch.library.impl("sglang::deep_gemm_fp8_fp8_bf16_nt", "cpu")
def _multiply(a, a_scales, b, b_scales, out, *_):
    """SGLang registers the operator for the GPU alone."""
    with sglang_h100.OnCpu():
        deep_gemm_wrapper.gemm_nt_f8f8bf16((a, a_scales), (b, b_scales), out)


os.environ["BLOCKSCALE_UNDER_RUN"] = "1"
load_plugins()


@contextlib.contextmanager
def worker(model, rank=0, ranks=1, store=None, **options):
    """SGLang resolves the arguments for the model as a server would."""
    arguments = ServerArgs(
        model_path=str(model), device="cuda", tp_size=ranks, skip_tokenizer_init=True, **options
    )
    with tempfile.TemporaryDirectory() as folder, sglang_h100.OnCpu():
        runtime_context.publish(arguments, role="scheduler", ranks=runtime_context.SpawnRanks(rank))
        initialize_moe_config()
        initialize_fp8_gemm_config()
        initialize_fp4_gemm_config()
        address = f"file://{store or folder + '/store'}"
        distributed.init_distributed_environment(ranks, rank, address, rank, "gloo")
        distributed.initialize_model_parallel("gloo")
        try:
            yield arguments
        finally:
            distributed.destroy_model_parallel()
            distributed.destroy_distributed_environment()


def load_model(arguments, is_draft=False):
    """Through the function that the model runner calls."""
    config = ModelConfig.from_server_args(arguments, is_draft_model=is_draft)
    return model_runner.load_model_with_memory_saver(
        model_config=config,
        load_config=LoadConfig(load_format=arguments.load_format),
        device="cpu",
        gpu_id=0,
        memory_saver_adapter=TorchMemorySaverAdapter.create(enable=False),
        is_draft_worker=is_draft,
    ).model
