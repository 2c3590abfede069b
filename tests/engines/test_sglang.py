"""The plug-in, under SGLang's own classes on the CPU."""

import contextlib
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.multiprocessing

# Where SGLang finds no NCCL, its groups use gloo alone.
os.environ |= {"BLOCKSCALE_EXPERTS": "bf16", "SGLANG_NCCL_SO_PATH": "no-nccl.so"}

from sglang.srt import distributed, runtime_context
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import filter_moe_weight_param_global_expert, initialize_moe_config
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.layers.quantization.modelopt_quant import ModelOptFp4Config
from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs

import checkpoints
from checkpoints import EXPERTS, HIDDEN, LIMIT, SCALE, TOP_K, WIDTH, assert_close, random_layer

CPU = torch.device("cpu")
formats = pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])


@contextlib.contextmanager
def worker(folder, rank=0, ranks=1, **options):
    load_plugins()
    options = {"moe_runner_backend": "marlin", **options}
    arguments = ServerArgs(model_path="dummy", device="cpu", tp_size=ranks, **options)
    runtime_context.publish(arguments, role="scheduler", ranks=runtime_context.SpawnRanks(rank))
    initialize_moe_config()
    distributed.init_distributed_environment(ranks, rank, f"file://{folder}/store", rank, "gloo")
    distributed.initialize_model_parallel("gloo")
    try:
        yield
    finally:
        distributed.destroy_model_parallel()
        distributed.destroy_distributed_environment()


@pytest.fixture
def _alone(tmp_path):
    with worker(tmp_path):
        yield


def config_of(format):
    if format == "nvfp4":
        return ModelOptFp4Config(
            is_checkpoint_nvfp4_serialized=True, group_size=16, exclude_modules=[]
        )
    return Fp8Config(
        is_checkpoint_fp8_serialized=True, weight_block_size=[128, 128], is_fp4_experts=True
    )


def build(config, **options):
    return FusedMoE(
        EXPERTS,
        HIDDEN,
        WIDTH,
        0,
        TOP_K,
        params_dtype=torch.bfloat16,
        reduce_results=True,
        quant_config=config,
        prefix="layers.0.experts",
        routed_scaling_factor=SCALE,
        swiglu_limit=LIMIT,
        **options,
    )


def load(layer, format, seed, shards=checkpoints.SHARDS):
    """As DeepSeek-V4's load_weights and the updater do."""
    expected = random_layer(format, seed)
    DefaultModelLoader.restore_weights_before_loading(layer, CPU)
    scheme = checkpoints.deepseek_v4 if format == "mxfp4" else checkpoints.modelopt
    for expert, shard, last, tensor in expected.tensors(scheme):
        last = "weight_scale_inv" if (format, last) == ("mxfp4", "weight_scale") else last
        name = f"{'w2' if shard == 'w2' else 'w13'}_{last}"
        parameter = layer.get_parameter(name)
        if shard in shards:
            parameter.weight_loader(parameter, tensor, name, shard_id=shard, expert_id=expert)
    DefaultModelLoader.postprocess_weights(layer, CPU)
    return expected


def check(layer, expected):
    x, logits, weights, ids = checkpoints.random_tokens()
    assert not layer.should_fuse_routed_scaling_factor_in_topk
    got = layer(x.clone(), StandardTopKOutput(weights, ids, logits))
    assert_close(got, expected.output(x, weights, ids, SCALE))


@formats
@pytest.mark.usefixtures("_alone")
def test_a_loaded_layer_matches_the_reference(format):
    layer = build(config_of(format))
    plain_bytes = sum(p.nbytes for p in layer.parameters())
    expected = load(layer, format, 0)
    assert type(layer.quant_method).__module__ == "blockscale.compat.sglang"
    assert sum(p.nbytes for p in layer.parameters()) < 1.1 * plain_bytes
    check(layer, expected)


@formats
@pytest.mark.usefixtures("_alone")
def test_whole_and_partial_reloads_keep_the_addresses_that_graphs_hold(format):
    layer = build(config_of(format))
    load(layer, format, 0)
    before = layer.w13_weight.data_ptr(), layer.w2_weight.data_ptr()
    expected = load(layer, format, 1)
    check(layer, expected)
    expected.weights["w3"] = load(layer, format, 2, ["w3"]).weights["w3"]
    check(layer, expected)
    assert (layer.w13_weight.data_ptr(), layer.w2_weight.data_ptr()) == before


@formats
@pytest.mark.usefixtures("_alone")
def test_load_balancing_moves_whole_experts(format):
    layer = build(config_of(format))
    expected = load(layer, format, 0)
    order = torch.tensor([2, 0, 3, 1])
    for name, parameter in layer.named_parameters():
        if filter_moe_weight_param_global_expert(name, parameter, EXPERTS):
            parameter.data.copy_(parameter[order])
    expected.weights = {shard: w[order] for shard, w in expected.weights.items()}
    check(layer, expected)
    load(layer, format, 1, [])
    check(layer, expected)


def run_rank(rank, folder, ep_size):
    # The dispatcher asks which accelerator should hold its map of experts.
    on_cpu = mock.patch(
        "sglang.srt.layers.moe.token_dispatcher.standard.get_device", return_value="cpu"
    )
    with on_cpu, worker(folder, rank, 2, ep_size=ep_size):
        for format in ("mxfp4", "nvfp4"):
            layer = build(config_of(format))
            assert (layer.num_local_experts, layer.moe_tp_size) == (
                EXPERTS // ep_size,
                2 // ep_size,
            )
            check(layer, load(layer, format, 0))


@pytest.mark.parametrize("ep_size", [1, 2])
def test_tensor_and_expert_parallel_on_two_processes(tmp_path, ep_size):
    torch.multiprocessing.spawn(run_rank, (tmp_path, ep_size), 2)


@pytest.mark.parametrize(
    ("server", "options", "message"),
    [
        ({}, {"no_combine": True}, "not summed"),
        ({}, {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0}, "other than DeepSeek's SwiGLU"),
        ({"moe_runner_backend": "deep_gemm"}, {}, "--moe-runner-backend deep_gemm"),
        ({"moe_a2a_backend": "deepep"}, {}, "--moe-a2a-backend deepep"),
    ],
)
def test_what_it_cannot_run_is_refused(tmp_path, server, options, message):
    with (
        worker(tmp_path, **server),
        pytest.raises(NotImplementedError, match=f"blockscale: .*{message}"),
    ):
        build(config_of("mxfp4"), **options)


@pytest.mark.usefixtures("_alone")
def test_other_fp4_experts_are_refused_and_the_rest_left_alone():
    with pytest.raises(NotImplementedError, match=r"blockscale: .*Mxfp4MoEMethod"):
        build(Mxfp4Config(is_checkpoint_mxfp4_serialized=True))
    assert (
        type(build(Fp8Config(is_checkpoint_fp8_serialized=True)).quant_method).__name__
        == "Fp8MoEMethod"
    )


def start_plugins(switch):
    program = (
        "import sys, sglang.srt.plugins as p; p.load_plugins();"
        "print([f'blockscale.compat._{name}' in sys.modules for name in ('plugins', 'sglang')])"
    )
    environment = os.environ | {"BLOCKSCALE_EXPERTS": switch}
    return subprocess.run(
        [sys.executable, "-c", program],
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )


def test_it_is_inert_until_it_is_turned_on():
    assert start_plugins("").stdout.endswith("[True, False]\n")


def test_sglang_cannot_go_on_without_it():
    result = start_plugins("fp4")
    assert result.returncode == 1
    assert "BLOCKSCALE_EXPERTS must be one of" in result.stderr
