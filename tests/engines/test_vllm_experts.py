"""Expert layers, built and loaded by vLLM's own classes."""

# ruff: noqa: I001
from vllm_support import finish, quant_config, reload_weights
from tiny_models import rows

import contextlib
from dataclasses import replace
from unittest import mock

import pytest
import torch
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.config import FusedMoEParallelConfig
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.fused_moe.prepare_finalize import no_dp_ep
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader import reload
from vllm.platforms import current_platform
from vllm.v1.worker import workspace

import blockscale as bs
import checkpoints
from blockscale.compat.vllm._methods import ExpertsMethod
from checkpoints import EXPERTS, HIDDEN, LIMIT, SCALE, TOP_K, assert_close, random_layer
from schemes import KINDS, Kind, fp8

WIDTH = 256
kinds = pytest.mark.parametrize(
    "kind", ["v4", "v3", "modelopt nvfp4", *(kind for kind in KINDS if "compressed" in kind)]
)


def route(hidden_states, gating_output, topk, renormalize):
    """vLLM's routers apply the scale, so the experts must not."""
    return bs.route(gating_output, topk, "softmax", scale=SCALE)


def build(config, kind, width=WIDTH, **options):
    kind = KINDS[kind] if isinstance(kind, str) else kind
    return FusedMoEFactory(
        EXPERTS,
        TOP_K,
        HIDDEN,
        width,
        params_dtype=torch.bfloat16,
        quant_config=quant_config(kind.method, kind.settings),
        prefix=f"layers.{len(config.compilation_config.static_forward_context)}.experts",
        custom_routing_function=route,
        routed_scaling_factor=SCALE,
        **{"swiglu_limit": LIMIT, "ckpt_names": ("w1", "w2", "w3")} | options,
    )


def load(layer, kind, seed, shards=checkpoints.SHARDS):
    expected = random_layer(KINDS[kind].format, seed, WIDTH)
    # As the model's load_weights does, E8M0 and int8 are passed as bytes.
    tensors = [
        (
            f"{expert}.{shard}.{name}",
            t.view(torch.uint8) if t.dtype in (torch.int8, torch.float8_e8m0fnu) else t,
        )
        for expert, shard, name, t in expected.tensors(KINDS[kind].tensors)
        if shard in shards
    ]
    assert list(layer.routed_experts.load_weights(tensors))
    return expected


def input_format(layer):
    (format,) = {w.input_format for w in layer.routed_experts.quant_method.experts.weights.values()}
    return format


def check(config, layer, expected):
    x, logits, weights, ids = checkpoints.random_tokens()
    with set_forward_context(None, config):
        got = layer(x.clone(), logits)
    format = input_format(layer)
    gate_up = bs.QTensor.cat([expected.weights["w1"], expected.weights["w3"]])
    options = {"input_format": format, "activation": expected.activation, **expected.biases}
    alone = bs.Experts(gate_up, expected.weights["w2"], **options)
    assert torch.equal(got, alone(x, *bs.route(logits, TOP_K, "softmax", scale=SCALE)))
    if format == "bf16":
        assert_close(got, expected.output(x, weights, ids, SCALE))


def addresses(layer):
    return [weights.data_ptr() for weights in layer.routed_experts.get_expert_weights()]


@kinds
def test_a_loaded_layer_matches_the_reference(vllm_config, kind):
    layer = build(vllm_config, kind)
    expected = load(layer, kind, 0)
    plain_bytes = sum(p.nbytes for p in layer.parameters())
    finish(vllm_config, layer)
    assert rows(layer)[0][:2] == (f"experts {KINDS[kind].format.upper()}", "blockscale")
    assert sum(p.nbytes for p in layer.parameters()) < 1.1 * plain_bytes
    check(vllm_config, layer, expected)


@pytest.mark.parametrize(
    ("kind", "variable", "expected"),
    [
        ("v4", None, "fp8"),
        ("v4", "bf16", "bf16"),
        ("compressed mxfp4", None, "bf16"),
        ("compressed w4a8", None, "fp8"),
        ("compressed mxfp4", "fastest", "fp8"),
        ("compressed nvfp4", "fastest", "bf16"),
    ],
)
def test_activations_are_fp8_only_if_the_model_or_the_user_says_so(
    vllm_config, monkeypatch, kind, variable, expected
):
    if variable:
        monkeypatch.setenv("BLOCKSCALE_EXPERTS", variable)
    layer = build(vllm_config, kind)
    load(layer, kind, 0)
    finish(vllm_config, layer)
    assert input_format(layer) == expected


def test_biases(vllm_config):
    layer = build(vllm_config, "v4", has_bias=True)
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
    finish(vllm_config, layer)
    check(vllm_config, layer, expected)


@kinds
def test_reloads_keep_the_addresses_that_graphs_hold(vllm_config, kind, reload_mode):
    layer = build(vllm_config, kind)
    reload.record_metadata_for_reloading(layer)
    load(layer, kind, 0)
    finish(vllm_config, layer)
    before = addresses(layer)
    for seed in (1, 2):
        expected = reload_weights(vllm_config, layer, lambda seed=seed: load(layer, kind, seed))
        assert addresses(layer) == before
        check(vllm_config, layer, expected)


@kinds
def test_load_balancing_moves_whole_experts(vllm_config, kind):
    layer = build(vllm_config, kind)
    expected = load(layer, kind, 0)
    finish(vllm_config, layer)
    order = torch.tensor([2, 0, 3, 1])
    for weights in layer.routed_experts.get_expert_weights():
        weights.data.view(torch.uint8).copy_(weights.view(torch.uint8)[order])
    expected.weights = {shard: w[order] for shard, w in expected.weights.items()}
    check(vllm_config, layer, expected)


def test_wide_fp8_experts_are_ours_at_every_size(vllm_config, monkeypatch):
    monkeypatch.setitem(globals(), "WIDTH", 384)
    layer = build(vllm_config, "v3", WIDTH)
    expected = load(layer, "v3", 0)
    finish(vllm_config, layer)
    x, logits = torch.randn(40, HIDDEN), torch.randn(40, EXPERTS)
    with set_forward_context(None, vllm_config):
        got = layer(x.clone(), logits)
    exact = expected.output(x, *bs.route(logits, TOP_K, "softmax"), SCALE)
    assert (got - exact).norm() < 0.08 * exact.norm()
    assert not layer.routed_experts.quant_method._tritons_tokens()


@pytest.mark.parametrize(
    ("tokens", "is_invariant", "is_tritons"),
    [
        (24, False, False),
        (25, False, True),
        (95, False, True),
        (96, False, False),
        (25, True, False),
    ],
)
def test_fp8_goes_to_the_faster_kernel_within_a_locked_workspace(
    vllm_config, tokens, is_invariant, is_tritons
):
    layer = build(vllm_config, "v3")
    expected = load(layer, "v3", 0)
    finish(vllm_config, layer)
    x, logits = torch.randn(500, HIDDEN), torch.randn(500, EXPERTS)
    triton = layer.routed_experts.quant_method._stock.moe_kernel.fused_experts
    with (
        set_forward_context(None, vllm_config),
        bs.options(batch_invariant=is_invariant),
        mock.patch.object(triton, "apply", wraps=triton.apply if x.is_cuda else None) as spy,
        mock.patch.object(no_dp_ep, "_quantize_input", lambda x, *_: (x, None))
        if not x.is_cuda
        else contextlib.nullcontext(),
    ):
        layer(x.clone(), logits)
        workspace.lock_workspace()
        x, logits = x[:tokens], logits[:tokens]
        got = layer(x.clone(), logits)
    assert spy.called == is_tritons
    if x.is_cuda or not is_tritons:
        exact = expected.output(x, *bs.route(logits, TOP_K, "softmax"), SCALE)
        assert (got - exact).norm() < 0.08 * exact.norm()  # FP8 activations give 0.06 here


def assert_left_to_vllm(layer, why):
    """Its method must have chosen a kernel, as if we had never looked."""
    experts = layer.routed_experts
    assert not isinstance(experts.quant_method, ExpertsMethod)
    assert experts.quant_method.experts_cls.__module__.startswith("vllm.")
    assert not experts.blockscale_verdict.is_ours
    assert why in experts.blockscale_verdict.why


@pytest.mark.parametrize(
    ("kind", "options", "why"),
    [
        ("v4", {"apply_router_weight_on_input": True}, "scale the input"),
        ("v4", {"activation": "swiglustep", "swiglu_limit": None}, "this form of swiglustep"),
        ("v4", {"activation": "gelu"}, "this form of gelu"),  # with a limit
        ("v4", {"activation": "swigluoai", "swiglu_limit": None}, "only for gpt-oss's own"),
        ("v4", {"width": 48}, "no multiples of 32"),
        (Kind(0, 0, "fp8", fp8(32)), {}, "would be slower"),
    ],
)
def test_what_we_cannot_run_stays_with_vllm(vllm_config, kind, options, why):
    assert_left_to_vllm(build(vllm_config, kind, **options), why)


@pytest.mark.parametrize("vllm_arguments", [{"moe_backend": "marlin"}])
def test_a_chosen_backend_yields_only_to_our_variable(vllm_config, monkeypatch):
    assert_left_to_vllm(build(vllm_config, "v4"), "--moe-backend")
    monkeypatch.setenv("BLOCKSCALE_EXPERTS", "bf16")
    assert isinstance(build(vllm_config, "v4").routed_experts.quant_method, ExpertsMethod)


def test_fp8_experts_across_ranks_stay_with_vllm(vllm_config, monkeypatch):
    make = FusedMoEParallelConfig.make
    monkeypatch.setattr(
        FusedMoEParallelConfig, "make", lambda **given: replace(make(**given), use_ep=True)
    )
    assert_left_to_vllm(build(vllm_config, "v3"), "not known to be faster")


def test_an_empty_variable_leaves_the_experts(vllm_config, monkeypatch):
    monkeypatch.setenv("BLOCKSCALE_EXPERTS", "")
    assert_left_to_vllm(build(vllm_config, "v4"), "BLOCKSCALE_EXPERTS is empty")


def test_the_variable_alone_turns_on_only_fp4_experts(vllm_config, monkeypatch):
    monkeypatch.delenv("BLOCKSCALE_UNDER_RUN")
    monkeypatch.setenv("BLOCKSCALE_EXPERTS", "fastest")
    assert isinstance(build(vllm_config, "v4").routed_experts.quant_method, ExpertsMethod)
    assert_left_to_vllm(build(vllm_config, "v3"), "only `blockscale run`")


def test_blackwell_keeps_vllms_experts(vllm_config, monkeypatch):
    card = type(current_platform.get_device_capability())(12, 0)
    monkeypatch.setattr(type(current_platform), "get_device_capability", lambda *_, **__: card)
    assert_left_to_vllm(build(vllm_config, "compressed mxfp4"), "only on Ampere, Ada and Hopper")


def test_a_hook_before_the_sum_is_refused(vllm_config):
    layer = build(vllm_config, "v4")
    load(layer, "v4", 0)
    finish(vllm_config, layer)
    with pytest.raises(NotImplementedError, match="set BLOCKSCALE_EXPERTS to nothing"):
        layer.routed_experts.quant_method.moe_kernel.fused_experts.post_gemm2_hook = print


def test_a_bad_scale_is_named_with_its_layer(vllm_config):
    layer = build(vllm_config, "v4")
    load(layer, "v4", 0)
    layer.routed_experts.w2_weight_scale.data[3, 5, 1] = 255
    with pytest.raises(ValueError, match=r"blockscale: layers.0.experts: .*w\[3\]"):
        finish(vllm_config, layer)


def test_a_release_that_loads_up_before_gate_fails_the_check(vllm_config, monkeypatch):
    layer = build(vllm_config, "v4")
    load(layer, "v4", 0)
    stock = RoutedExperts.weight_loader
    monkeypatch.setattr(
        RoutedExperts, "weight_loader", lambda *given: stock(*given[:4], "w3", *given[5:])
    )
    with pytest.raises(RuntimeError, match=r"check of experts MXFP4 .* gate's rows first"):
        finish(vllm_config, layer)


def test_a_release_that_scales_the_result_fails_the_check(vllm_config, monkeypatch):
    layer = build(vllm_config, "v4")
    load(layer, "v4", 0)
    stock = RoutedExperts.forward_modular
    monkeypatch.setattr(RoutedExperts, "forward_modular", lambda *given: stock(*given) * 1.05)
    with pytest.raises(RuntimeError, match=r"check of experts MXFP4 .* is 1.05 times too large"):
        finish(vllm_config, layer)
