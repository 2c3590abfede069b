"""The plug-in and the stand-in, under vLLM's own classes on the CPU."""

import contextlib
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.multiprocessing

os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "BLOCKSCALE_EXPERTS": "bf16"}

from vllm import distributed
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload import direct
from vllm.plugins import load_general_plugins

import blockscale as bs
import checkpoints
from checkpoints import EXPERTS, HIDDEN, LIMIT, SCALE, TOP_K, WIDTH, assert_close, random_layer


def compressed(format, size, **weights):
    weights = {"num_bits": 4, "type": "float", "group_size": size, "symmetric": True, **weights}
    groups = {"all": {"targets": ["Linear"], "weights": weights}}
    return {"format": f"{format}-pack-quantized", "config_groups": groups}


FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
KINDS = {
    "v4": ("mxfp4", checkpoints.deepseek_v4, "deepseek_v4_fp8", FP8),
    "modelopt": (
        "nvfp4",
        checkpoints.modelopt,
        "modelopt_fp4",
        {"quant_algo": "NVFP4", "group_size": 16},
    ),
    "compressed mxfp4": (
        "mxfp4",
        checkpoints.compressed_tensors,
        "compressed-tensors",
        compressed("mxfp4", 32, strategy="group", scale_dtype="torch.uint8"),
    ),
    "compressed nvfp4": (
        "nvfp4",
        checkpoints.compressed_tensors,
        "compressed-tensors",
        compressed("nvfp4", 16, strategy="tensor_group"),
    ),
}
kinds = pytest.mark.parametrize("kind", KINDS)


@contextlib.contextmanager
def worker(folder, rank=0, ranks=1):
    load_general_plugins()
    # A whole CPU server needs a Triton for CPUs, which one layer does not.
    with mock.patch("vllm.triton_utils.HAS_TRITON", True):
        config = VllmConfig()
    config.parallel_config.tensor_parallel_size = ranks
    with set_current_vllm_config(config):
        distributed.init_distributed_environment(
            ranks, rank, f"file://{folder}/store", rank, "gloo"
        )
        distributed.initialize_model_parallel(ranks)
        yield config
        distributed.destroy_model_parallel()
        distributed.destroy_distributed_environment()


@pytest.fixture
def config(tmp_path):
    with worker(tmp_path) as config:
        yield config


def route(hidden_states, gating_output, topk, renormalize):
    """vLLM's routers apply the scale, so the experts must not."""
    return bs.route(gating_output, topk, "softmax", scale=SCALE)


def build(config, kind, **options):
    _, _, method, settings = KINDS[kind] if isinstance(kind, str) else kind
    return FusedMoEFactory(
        EXPERTS,
        TOP_K,
        HIDDEN,
        WIDTH,
        params_dtype=torch.bfloat16,
        quant_config=get_quantization_config(method).from_config(dict(settings)),
        prefix=f"layers.{len(config.compilation_config.static_forward_context)}.experts",
        custom_routing_function=route,
        routed_scaling_factor=SCALE,
        swiglu_limit=LIMIT,
        ckpt_names=("w1", "w2", "w3"),
        **options,
    )


def load(layer, kind, seed):
    format, scheme, *_ = KINDS[kind]
    expected = random_layer(format, seed)
    # As the model's load_weights does, E8M0 and int8 are passed as bytes.
    tensors = [
        (
            f"{expert}.{shard}.{name}",
            t.view(torch.uint8) if t.dtype in (torch.int8, torch.float8_e8m0fnu) else t,
        )
        for expert, shard, name, t in expected.tensors(scheme)
    ]
    assert list(layer.routed_experts.load_weights(tensors))
    return expected


def finish(layer):
    layer.routed_experts.quant_method.process_weights_after_loading(layer.routed_experts)


def check(config, layer, expected):
    x, logits, weights, ids = checkpoints.random_tokens()
    with set_forward_context(None, config):
        got = layer(x.clone(), logits)
    assert_close(got, expected.output(x, weights, ids, SCALE))


def addresses(layer):
    return [weights.data_ptr() for weights in layer.routed_experts.get_expert_weights()]


@kinds
def test_a_loaded_layer_matches_the_reference(config, kind):
    layer = build(config, kind)
    expected = load(layer, kind, 0)
    plain_bytes = sum(p.nbytes for p in layer.parameters())
    finish(layer)
    assert type(layer.routed_experts.quant_method).__module__ == "blockscale.compat._vllm"
    assert sum(p.nbytes for p in layer.parameters()) < 1.1 * plain_bytes
    check(config, layer, expected)


def test_biases(config):
    layer = build(config, "v4", has_bias=True)
    expected = load(layer, "v4", 0)
    biases = {
        shard: torch.randn(EXPERTS, w.shape[1]).bfloat16() for shard, w in expected.weights.items()
    }
    assert list(
        layer.routed_experts.load_weights(
            (f"{e}.{shard}.bias", bias[e]) for shard, bias in biases.items() for e in range(EXPERTS)
        )
    )
    expected.biases = {
        "gate_up_bias": torch.cat([biases["w1"], biases["w3"]], 1),
        "down_bias": biases["w2"],
    }
    finish(layer)
    check(config, layer, expected)


@kinds
@pytest.mark.parametrize("mode", ["layerwise", "direct"])
def test_reloads_keep_the_addresses_that_graphs_hold(config, kind, mode):
    layer = build(config, kind)
    reload.record_metadata_for_reloading(layer)
    load(layer, kind, 0)
    if mode == "direct":
        direct.record_checkpoint_layout(layer)
    finish(layer)
    assert direct.reloads_directly(layer) == (mode == "direct")
    before = addresses(layer)
    for seed in (1, 2):
        reload.start_reload(layer)
        expected = load(layer, kind, seed)
        if mode == "direct":
            finish(layer)
        else:
            reload.finish_reload(layer, None, torch.device("cpu"))
        assert addresses(layer) == before
        check(config, layer, expected)


@kinds
def test_load_balancing_moves_whole_experts(config, kind):
    layer = build(config, kind)
    expected = load(layer, kind, 0)
    finish(layer)
    order = torch.tensor([2, 0, 3, 1])
    for weights in layer.routed_experts.get_expert_weights():
        weights.data.copy_(weights[order])
    expected.weights = {shard: w[order] for shard, w in expected.weights.items()}
    check(config, layer, expected)


def run_rank(rank, folder):
    with worker(folder, rank, 2) as config:
        for config.parallel_config.enable_expert_parallel in (False, True):
            for kind in KINDS:
                layer = build(config, kind)
                expected = load(layer, kind, 0)
                finish(layer)
                is_split = config.parallel_config.enable_expert_parallel
                assert layer.routed_experts.local_num_experts == EXPERTS // (1 + is_split)
                check(config, layer, expected)


def test_tensor_and_expert_parallel_on_two_processes(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path,), 2)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("v4", {"apply_router_weight_on_input": True}, "scale the input"),
        ("v4", {"activation": "gelu"}, "other than DeepSeek's SwiGLU"),
        ((0, 0, "gpt_oss_mxfp4", {}), {}, "GptOssMxfp4MoEMethod"),
    ],
)
def test_what_it_cannot_run_is_refused(config, kind, options, message):
    with pytest.raises(NotImplementedError, match=f"blockscale: .*{message}"):
        build(config, kind, **options)


def test_it_is_inert_until_it_is_turned_on():
    program = (
        "import sys, vllm.plugins; vllm.plugins.load_general_plugins();"
        "assert 'blockscale.compat._plugins' in sys.modules;"
        "assert 'blockscale.compat._vllm' not in sys.modules"
    )
    subprocess.run(
        [sys.executable, "-c", program], env=os.environ | {"BLOCKSCALE_EXPERTS": ""}, check=True
    )


def test_its_wrappers_reach_the_stand_in():
    script = os.path.join(os.path.dirname(__file__), "vllm_wrappers.py")
    subprocess.run([sys.executable, "-m", "blockscale", "run", sys.executable, script], check=True)
