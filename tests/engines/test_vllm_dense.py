"""Dense layers, built and loaded by vLLM's own classes."""

# ruff: noqa: I001
from vllm_support import finish, quant_config, reload_weights
from tiny_models import rows

from unittest import mock

import pytest
import torch
from vllm.model_executor.layers.linear import MergedColumnParallelLinear
from vllm.model_executor.model_loader import reload

import blockscale as bs
from blockscale.compat.vllm._dense import DenseKernel, kernel_of, take_dense_layer
from checkpoints import assert_close, quantize
from schemes import FP8_BLOCKS, KINDS, MXFP8_KINDS, Kind, compressed, fp8

COLUMNS, PARTS = 384, (256, 128)
kinds = pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "v4"])


def build(kind):
    kind = KINDS[kind] if isinstance(kind, str) else kind
    return MergedColumnParallelLinear(
        COLUMNS,
        list(PARTS),
        quant_config=quant_config(kind.method, kind.settings),
        prefix="layers.0.proj",
        return_bias=False,
    )


def load(layer, kind, seed):
    """The joined layers differ tenfold in size, and so in their global scales."""
    torch.manual_seed(seed)
    parts = [
        quantize(KINDS[kind].format, torch.randn(n, COLUMNS) * 10**shard)
        for shard, n in enumerate(PARTS)
    ]
    biases = [torch.randn(n) * 10 for n in PARTS]
    for shard, (w, bias) in enumerate(zip(parts, biases, strict=True)):
        for name, tensor in (KINDS[kind].tensors(w) | {"bias": bias}).items():
            if (parameter := getattr(layer, name, None)) is not None:
                parameter.weight_loader(parameter, tensor, shard)
    return bs.QTensor.cat(parts), torch.cat(biases)


def check(layer, w, bias):
    for tokens in (1, 31, 200):
        x = torch.randn(tokens, COLUMNS).to(torch.float8_e4m3fn).bfloat16()  # in any input format
        pairs = zip(
            layer(x).split(PARTS, 1),
            bs.reference.linear(x, w, bias=bias).split(PARTS, 1),
            strict=True,
        )
        for got, expected in pairs:
            assert_close(got, expected)


@kinds
def test_a_loaded_layer_matches_the_reference(vllm_config, kind):
    layer = build(kind)
    expected = load(layer, kind, 0)
    plain_bytes = sum(p.nbytes for p in layer.parameters())
    finish(vllm_config, layer)
    ((what, runner, why),) = rows(layer)
    assert (what, runner) == (f"dense {KINDS[kind].format.upper()}", "blockscale")
    assert ("deepgemm" if KINDS[kind].format == "fp8" else "humming") in why.lower()
    assert sum(p.nbytes for p in layer.parameters()) < 1.1 * plain_bytes
    check(layer, *expected)


@kinds
def test_reloads_keep_the_addresses_that_graphs_hold(vllm_config, kind, reload_mode):
    layer = build(kind)
    reload.record_metadata_for_reloading(layer)
    load(layer, kind, 0)
    finish(vllm_config, layer)
    before = [p.data_ptr() for p in layer.parameters()]
    for seed in (1, 2):
        expected = reload_weights(vllm_config, layer, lambda seed=seed: load(layer, kind, seed))
        assert [p.data_ptr() for p in layer.parameters()] == before
        check(layer, *expected)


@pytest.mark.parametrize("kind", ["v3", "compressed nvfp4"])
def test_one_traced_graph_serves_any_number_of_tokens(vllm_config, kind):
    layer = build(kind)
    expected = load(layer, kind, 0)
    finish(vllm_config, layer)
    graphs = []
    traced = torch.compile(layer, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    x = torch.randn(8, COLUMNS)
    torch._dynamo.mark_dynamic(x, 0)
    traced(x)
    for tokens in (2, 300):
        x = torch.randn(tokens, COLUMNS)
        assert_close(traced(x), bs.reference.linear(x, expected[0], bias=expected[1]))
    assert len(graphs) == 1


def load_mxfp8(layer, seed, block):
    torch.manual_seed(seed)
    values = [torch.randn(n, COLUMNS) * 10**shard for shard, n in enumerate(PARTS)]
    parts = [bs.quantize_fp8(each, block=block, pow2_scales=True) for each in values]
    for shard, w in enumerate(parts):
        scales = w.scales.to(torch.float8_e8m0fnu)
        scales = scales.view(torch.uint8) if block[0] == 1 else scales
        tensors = {"weight": w.data, "weight_scale": scales, "bias": torch.ones(len(w))}
        for name, tensor in tensors.items():
            getattr(layer, name).weight_loader(getattr(layer, name), tensor, shard)
    return bs.QTensor.cat(parts), torch.ones(sum(PARTS))


def check_mxfp8(config, layer, block):
    """FP8 activations would be off by 0.03."""
    reload.record_metadata_for_reloading(layer)
    w, bias = load_mxfp8(layer, 0, block)
    finish(config, layer)
    assert rows(layer)[0][:2] == ("dense MXFP8", "blockscale")
    assert sum(p.nbytes for p in layer.parameters()) < 1.05 * sum(PARTS) * COLUMNS
    x = torch.randn(40, COLUMNS)
    traced = torch.compile(layer, fullgraph=True, backend="eager")
    assert_close(traced(x), x.double() @ w.dequantize(torch.float64).T + bias)
    before = [p.data_ptr() for p in layer.parameters()]
    w, bias = reload_weights(config, layer, lambda: load_mxfp8(layer, 1, block))
    assert [p.data_ptr() for p in layer.parameters()] == before
    assert_close(layer(x), x.double() @ w.dequantize(torch.float64).T + bias)


@pytest.mark.parametrize("keeps_copies", [False, True])
def test_v4_1_keeps_no_bfloat16_copy(vllm_config, reload_mode, keeps_copies):
    """vLLM would on several GPUs."""
    quantization = pytest.importorskip("vllm.models.deepseek_v41.nvidia.quantization")
    with mock.patch.object(quantization, "mxfp8_linear_as_bf16", return_value=keeps_copies):
        layer = build(Kind(0, 0, "deepseek_v4_fp8", fp8(32)))
    check_mxfp8(vllm_config, layer, (32, 32))


@pytest.mark.parametrize("kind", MXFP8_KINDS)
def test_mxfp8_takes_activations_as_they_are(vllm_config, reload_mode, kind):
    check_mxfp8(vllm_config, build(MXFP8_KINDS[kind]), (1, 32))


def assert_left_to_vllm(layer, why):
    stock = kernel_of(layer)
    verdict = take_dense_layer(layer, has_stand_in=True)
    assert not verdict.is_ours
    assert why in verdict.why
    assert kernel_of(layer) is stock
    assert not isinstance(stock, DenseKernel)


@pytest.mark.parametrize(
    ("method", "settings", "why"),
    [
        ("fp8", fp8() | {"weight_block_size": None}, "needs blocks of 128 x 128"),
        ("compressed-tensors", compressed("float-quantized", FP8_BLOCKS), "needs FP8 activations"),
        ("fp8", fp8() | {"ignored_layers": ["layers.0.proj"]}, "not quantized"),
    ],
)
def test_what_we_would_run_slower_stays_with_vllm(vllm_config, method, settings, why):
    assert_left_to_vllm(build(Kind(0, 0, method, settings)), why)


@pytest.mark.parametrize(
    ("vllm_arguments", "why"),
    [
        ({"linear_backend": "marlin"}, "--linear-backend"),
        ({"dtype": "float16"}, "runs in float16"),
        ({"cpu_offload_gb": 1}, "offloaded"),
    ],
)
def test_the_users_choices_are_kept(vllm_config, why):
    assert_left_to_vllm(build("compressed nvfp4"), why)


def test_a_bad_scale_is_named_with_its_layer(vllm_config):
    layer = build("compressed nvfp4")
    load(layer, "compressed nvfp4", 0)
    layer.weight_scale.data.view(torch.uint8)[7, 2] = 0x7F
    with pytest.raises(ValueError, match=r"blockscale: layers.0.proj: pack: "):
        finish(vllm_config, layer)


def test_a_release_that_changes_the_weights_fails_the_check(vllm_config, monkeypatch):
    layer = build("v3")
    load(layer, "v3", 0)
    monkeypatch.setattr(
        type(layer.quant_method),
        "process_weights_after_loading",
        lambda _, layer: layer.weight_scale_inv.data.mul_(2),
    )
    with pytest.raises(RuntimeError, match=r"check of dense FP8 .* relative error is 1,"):
        finish(vllm_config, layer)
