"""Expert layers under SGLang's own classes, with the runners that it picks for an H100."""

from sglang_support import CPU, quantize_tokens, worker

# isort: split
import copy
from unittest import mock

import pytest
import torch
import torch.multiprocessing
from sglang.srt.layers.moe.ep_moe.layer import get_moe_impl_class
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.token_dispatcher import deepep
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import filter_moe_weight_param_global_expert
from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.layers.quantization.modelopt_quant import ModelOptFp4Config
from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.runtime_context import get_parallel

import blockscale as bs
import checkpoints
import fake_deep_ep
from blockscale.compat.sglang._loading import take_layers
from blockscale.compat.sglang._methods import ExpertsMethod
from checkpoints import EXPERTS, HIDDEN, LIMIT, SCALE, TOP_K, WIDTH, assert_close, random_layer
from schemes import KINDS

NAMES = ["v4", "modelopt nvfp4", "compressed nvfp4", "compressed w4a4"]
kinds = pytest.mark.parametrize("kind", NAMES)


@pytest.fixture
def _alone(llama, monkeypatch):
    monkeypatch.setenv("BLOCKSCALE_EXPERTS", "bf16")
    with worker(llama):
        yield


def config_of(kind):
    if kind == "v4":
        return Fp8Config(
            is_checkpoint_fp8_serialized=True, weight_block_size=[128, 128], is_fp4_experts=True
        )
    if kind == "v3":
        return Fp8Config(is_checkpoint_fp8_serialized=True, weight_block_size=[128, 128])
    if kind == "modelopt nvfp4":
        return ModelOptFp4Config(
            is_checkpoint_nvfp4_serialized=True, group_size=16, exclude_modules=[]
        )
    return CompressedTensorsConfig.from_config(copy.deepcopy(KINDS[kind].settings))


def build(config, width=WIDTH, **options):
    defaults = {"params_dtype": torch.bfloat16, "reduce_results": True, "swiglu_limit": LIMIT}
    layer = get_moe_impl_class(config)(
        num_experts=EXPERTS,
        hidden_size=HIDDEN,
        intermediate_size=width,
        layer_id=0,
        top_k=TOP_K,
        quant_config=config,
        prefix="layers.0.experts",
        routed_scaling_factor=SCALE,
        **defaults | options,
    )
    take_layers(layer)
    return layer


def load(layer, kind, seed, shards=checkpoints.SHARDS):
    """As a model's load_weights and the updater do."""
    expected = random_layer(
        KINDS[kind].format, seed, layer.intermediate_size_per_partition * layer.moe_tp_size
    )
    DefaultModelLoader.restore_weights_before_loading(layer, CPU)
    for expert, shard, last, tensor in expected.tensors(KINDS[kind].tensors):
        last = "weight_scale_inv" if (kind, last) == ("v4", "weight_scale") else last
        name = f"{'w2' if shard == 'w2' else 'w13'}_{last}"
        if shard in shards and (kind, last) != ("compressed nvfp4", "input_global_scale"):
            parameter = layer.get_parameter(name)
            parameter.weight_loader(parameter, tensor, name, shard_id=shard, expert_id=expert)
    DefaultModelLoader.postprocess_weights(layer, CPU)
    return expected


def check(layer, expected):
    x, logits, weights, ids = checkpoints.random_tokens()
    assert not layer.should_fuse_routed_scaling_factor_in_topk
    got = layer(x.clone(), StandardTopKOutput(weights, ids, logits))
    assert_close(got, expected.output(x, weights, ids, SCALE))


@kinds
@pytest.mark.usefixtures("_alone")
def test_a_loaded_layer_matches_the_reference(kind):
    layer = build(config_of(kind))
    plain_bytes = sum(p.nbytes for p in layer.parameters())
    expected = load(layer, kind, 0)
    assert layer.blockscale_check == "passed"
    assert sum(p.nbytes for p in layer.parameters()) < 1.1 * plain_bytes
    check(layer, expected)


@kinds
@pytest.mark.usefixtures("_alone")
def test_whole_and_partial_reloads_keep_the_addresses_that_graphs_hold(kind):
    layer = build(config_of(kind))
    load(layer, kind, 0)
    before = [p.data_ptr() for p in layer.parameters()]
    expected = load(layer, kind, 1)
    check(layer, expected)
    expected.weights["w3"] = load(layer, kind, 2, ["w3"]).weights["w3"]
    check(layer, expected)
    assert [p.data_ptr() for p in layer.parameters()] == before


@kinds
@pytest.mark.usefixtures("_alone")
def test_load_balancing_moves_whole_experts(kind):
    layer = build(config_of(kind))
    expected = load(layer, kind, 0)
    order = torch.tensor([2, 0, 3, 1])
    for name, parameter in layer.named_parameters():
        if filter_moe_weight_param_global_expert(name, parameter, EXPERTS):
            parameter.data.copy_(parameter[order])
    expected.weights = {shard: w[order] for shard, w in expected.weights.items()}
    check(layer, expected)
    load(layer, kind, 1, [])
    check(layer, expected)


@pytest.mark.parametrize("kind", ["v3", "compressed fp8"])
@pytest.mark.usefixtures("_alone")
def test_fp8_is_ours_but_for_the_calls_where_triton_is_faster(kind):
    layer = build(config_of(kind), width=256)
    load(layer, kind, 0)
    assert layer.blockscale_check == "passed"
    expected = load(layer, kind, 1)
    gate_up = bs.QTensor.cat([expected.weights["w1"], expected.weights["w3"]])
    options = {"activation": expected.activation, "scale": SCALE, "input_format": "fp8"}
    stock = layer.quant_method._stock
    runner = (layer.scheme or stock).runner
    assert runner.runner_backend.is_triton()
    for tokens, is_invariant, is_ours in (
        (24, False, True),
        (25, False, False),
        (25, True, True),
        (95, False, False),
        (96, False, True),
    ):
        x, logits = torch.randn(tokens, HIDDEN).bfloat16(), torch.randn(tokens, EXPERTS)
        weights, ids = bs.route(logits, TOP_K, "softmax")
        with (
            mock.patch.object(runner, "run", return_value=StandardCombineInput(x)) as triton,
            bs.options(batch_invariant=is_invariant),
        ):
            got = layer(x, StandardTopKOutput(weights, ids, logits))
        assert triton.called != is_ours
        if is_ours:
            right = bs.reference.moe(x, gate_up, expected.weights["w2"], weights, ids, **options)
            assert (got - right).norm() < 0.02 * right.norm()
        else:
            assert triton.call_args.args[1].w13_weight.data_ptr() == layer.w13_weight.data_ptr()


@pytest.mark.parametrize(
    ("server", "options", "why"),
    [({}, {"no_combine": True}, "not summed"), ({"moe_runner_backend": "triton"}, {}, "was given")],
)
def test_fp8_stays_with_sglang_for_a_reason(llama, server, options, why):
    with worker(llama, **server):
        layer = build(config_of("v3"), 256, **options)
    assert type(layer.quant_method).__name__ == "Fp8MoEMethod"
    assert why in layer.blockscale_verdict.why


def check_deep_ep(rank):
    """Each rank has tokens of its own, and the model would apply the scaling factor."""
    buffer = fake_deep_ep.Buffer(get_parallel().tp_group.cpu_group)
    x, logits, weights, ids = (each[rank::2].contiguous() for each in checkpoints.random_tokens())
    with (
        mock.patch.object(deepep.DeepEPBuffer, "get_deepep_buffer", return_value=buffer),
        mock.patch.object(deepep.DeepEPBuffer, "clean_buffer"),
        mock.patch.object(deepep, "sglang_per_token_group_quant_fp8", quantize_tokens),
    ):
        for kind in NAMES:
            layer = build(config_of(kind), reduce_results=False)
            expected = load(layer, kind, 0).output(x, weights, ids)
            got = layer(x, StandardTopKOutput(weights, ids, logits))
            errors = (got - expected).norm(dim=1) / expected.norm(dim=1)
            assert errors.max() < (0.1 if kind == "v4" else 0.01), (kind, errors)


def run_rank(rank, model, folder):
    for ep_size in (1, 2):
        with (
            mock.patch.dict("os.environ", BLOCKSCALE_EXPERTS="bf16"),
            worker(model, rank, 2, folder / f"ep{ep_size}", ep_size=ep_size),
        ):
            for kind in NAMES:
                layer = build(config_of(kind))
                assert layer.num_local_experts == EXPERTS // ep_size
                assert layer.moe_tp_size == 2 // ep_size
                check(layer, load(layer, kind, 0))
            assert build(config_of("v3"), 256).blockscale_verdict.is_ours == (ep_size == 1)
    for mode in ("normal", "low_latency"):
        with worker(model, rank, 2, folder / mode, moe_a2a_backend="deepep", deepep_mode=mode):
            check_deep_ep(rank)


def test_tensor_and_expert_parallel_and_deep_ep_on_two_processes(llama, tmp_path):
    torch.multiprocessing.spawn(run_rank, (llama, tmp_path), 2)


IMPOSSIBLE = [
    ({}, {"no_combine": True}, "not summed"),
    (
        {},
        {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0, "swiglu_limit": None},
        "only for gpt-oss's own checkpoints",
    ),
    ({}, {"activation": "gelu"}, "this form of gelu"),
    ({}, {"activation": "relu2", "swiglu_limit": None}, "this form of relu2"),
    ({}, {"width": 208}, "no multiples of 32"),
    ({"moe_runner_backend": "deep_gemm"}, {}, "--moe-runner-backend deep_gemm"),
]


@pytest.mark.parametrize(("server", "options", "message"), IMPOSSIBLE)
def test_the_variable_makes_an_error_of_what_cannot_run(
    llama, monkeypatch, server, options, message
):
    monkeypatch.setenv("BLOCKSCALE_EXPERTS", "bf16")
    with (
        worker(llama, **server),
        pytest.raises(NotImplementedError, match=f"blockscale: .*{message}"),
    ):
        build(config_of("v4"), **options)


@pytest.mark.parametrize(
    ("server", "options", "variable", "why"),
    [
        ({}, {"no_combine": True}, None, "not summed"),
        ({}, {"params_dtype": torch.float16}, None, "runs in float16"),
        ({"moe_runner_backend": "marlin"}, {}, None, "--moe-runner-backend was given"),
        ({"cpu_offload_gb": 1}, {}, None, "offloaded"),
        ({"load_format": "sharded_state"}, {}, None, "--load-format sharded_state"),
        ({}, {}, "", "BLOCKSCALE_EXPERTS is empty"),
    ],
)
def test_otherwise_it_stays_with_sglang_for_a_reason(
    llama, monkeypatch, server, options, variable, why
):
    if variable is not None:
        monkeypatch.setenv("BLOCKSCALE_EXPERTS", variable)
    with worker(llama, **server):
        layer = build(config_of("modelopt nvfp4"), **options)
    assert type(layer.quant_method).__name__ == "ModelOptNvFp4FusedMoEMethod"
    assert why in layer.blockscale_verdict.why


def test_the_variable_alone_turns_the_experts_on_over_the_flag(llama, monkeypatch):
    monkeypatch.delenv("BLOCKSCALE_UNDER_RUN")
    monkeypatch.setenv("BLOCKSCALE_EXPERTS", "bf16")
    with worker(llama, moe_runner_backend="marlin"):
        layer = build(config_of("v4"))
        check(layer, load(layer, "v4", 0))


@pytest.mark.usefixtures("_alone")
def test_other_fp4_experts_are_refused_and_the_rest_left_alone():
    with pytest.raises(NotImplementedError, match=r"blockscale: .*only for gpt-oss"):
        build(Mxfp4Config(is_checkpoint_mxfp4_serialized=True))
    layer = build(Fp8Config(is_checkpoint_fp8_serialized=True))
    assert type(layer.quant_method).__name__ == "Fp8MoEMethod"


@pytest.mark.usefixtures("_alone")
def test_a_loader_that_puts_up_before_gate_is_caught(monkeypatch):
    monkeypatch.setattr(ExpertsMethod, "load_up_proj_weight_first", True, raising=False)
    with pytest.raises(RuntimeError, match=r"check of experts MXFP4 .* gate's rows first"):
        load(build(config_of("v4")), "v4", 0)


@pytest.mark.usefixtures("_alone")
def test_a_layer_that_scales_the_result_again_is_caught(monkeypatch):
    run = FusedMoE.run_moe_core

    def scaled(layer, dispatch_output):
        result = run(layer, dispatch_output)
        return result._replace(hidden_states=result.hidden_states * SCALE)

    monkeypatch.setattr(FusedMoE, "run_moe_core", scaled)
    with pytest.raises(RuntimeError, match=r"check of experts MXFP4 .* in SGLang .* error is 1.5"):
        load(build(config_of("v4")), "v4", 0)
