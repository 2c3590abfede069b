"""Dense layers under SGLang's own classes."""

from sglang_support import CPU, quantize_tokens, worker

# isort: split
import copy
import functools

import pytest
import torch
from sglang.srt.layers.linear import MergedColumnParallelLinear
from sglang.srt.layers.quantization import fp8_utils, get_quantization_config
from sglang.srt.model_loader.loader import DefaultModelLoader

import blockscale as bs
from blockscale.compat.sglang import _dense
from blockscale.compat.sglang._loading import take_layers
from checkpoints import assert_close, quantize
from schemes import KINDS, fp8

COLUMNS, ROWS = 256, (128, 256)
fp4_kinds = pytest.mark.parametrize(
    "kind", ["modelopt nvfp4", "compressed nvfp4", "compressed w4a4"]
)


@pytest.fixture
def _alone(llama):
    with worker(llama):
        yield


def build(method, settings):
    settings = copy.deepcopy(settings) | {"ignore": [], "packed_modules_mapping": {}}
    layer = MergedColumnParallelLinear(
        COLUMNS,
        list(ROWS),
        bias=False,
        params_dtype=torch.bfloat16,
        quant_config=get_quantization_config(method).from_config(settings),
        prefix="mlp.gate_up_proj",
    )
    take_layers(layer)
    return layer


def build_kind(kind):
    return build(KINDS[kind].method, KINDS[kind].settings)


def load(layer, kind, seed):
    """The joined weights differ in size, and so in their global scales."""
    torch.manual_seed(seed)
    weights = [quantize(KINDS[kind].format, torch.randn(n, COLUMNS) * n / 999) for n in ROWS]
    DefaultModelLoader.restore_weights_before_loading(layer, CPU)
    for shard, w in enumerate(weights):
        for name, tensor in KINDS[kind].tensors(w).items():
            if (parameter := getattr(layer, name, None)) is not None:
                parameter.weight_loader(parameter, tensor, shard)
    DefaultModelLoader.postprocess_weights(layer, CPU)
    return weights


def check(call, weights):
    x = (torch.randn(5, COLUMNS) * 64).to(torch.float8_e4m3fn).bfloat16()
    x[:, ::128] = 448  # so that FP8 holds every value
    expected = torch.cat([bs.reference.linear(x, w) for w in weights], 1)
    assert_close(call(x)[0], expected)


@fp4_kinds
@pytest.mark.usefixtures("_alone")
def test_fp4_matches_the_reference_and_reloads_in_place(kind):
    layer = build_kind(kind)
    check(layer, load(layer, kind, 0))
    assert layer.blockscale_check == "passed"
    before = [p.data_ptr() for p in layer.parameters()]
    check(layer, load(layer, kind, 1))
    assert [p.data_ptr() for p in layer.parameters()] == before


def test_fp4_compiles_into_one_graph(llama):
    with worker(llama):
        layer = build_kind("modelopt nvfp4")
        weights = load(layer, "modelopt nvfp4", 0)
    multiply = torch.compile(layer.quant_method.apply, backend="aot_eager", fullgraph=True)
    check(lambda x: [multiply(layer, x)], weights)


@pytest.mark.parametrize("kind", ["v3", "compressed fp8"])
@pytest.mark.usefixtures("_alone")
def test_fp8_reaches_the_stand_in(kind, monkeypatch):
    monkeypatch.setattr(fp8_utils, "sglang_per_token_group_quant_fp8", quantize_tokens)
    layer = build_kind(kind)
    assert layer.blockscale_verdict.is_ours
    check(layer, load(layer, kind, 0))


@pytest.mark.usefixtures("_alone")
def test_small_fp8_blocks_go_to_triton_rather_than_our_general_kernel():
    layer = build("fp8", fp8(32))
    multiply = layer.quant_method.w8a8_block_fp8_linear
    assert isinstance(multiply, functools.partial)
    assert multiply.func is fp8_utils.triton_w8a8_block_fp8_linear
    assert "needs blocks of 128 x 128" in layer.blockscale_verdict.why


V41 = fp8(32) | {"scale_fmt": "ue8m0"}


def load_v41(layer, seed, pow2_scales=True):
    torch.manual_seed(seed)
    weights = [
        bs.quantize_fp8(torch.randn(n, COLUMNS) * n, block=(32, 32), pow2_scales=pow2_scales)
        for n in ROWS
    ]
    DefaultModelLoader.restore_weights_before_loading(layer, CPU)
    for shard, w in enumerate(weights):
        layer.weight.weight_loader(layer.weight, w.data, shard)
        layer.weight_scale_inv.weight_loader(layer.weight_scale_inv, w.scales, shard)
    DefaultModelLoader.postprocess_weights(layer, CPU)
    return weights


def check_unquantized(call, weights):
    x = torch.randn(5, COLUMNS).bfloat16()
    assert_close(call(x), torch.cat([x.double() @ w.dequantize().double().T for w in weights], 1))


def test_v41s_fp8_takes_bfloat16_without_a_copy_and_reloads_in_place(llama):
    with worker(llama):
        layer = build("fp8", V41)
        load_v41(layer, 0)
        assert layer.blockscale_check == "passed"
        (scales,) = layer.buffers()
        assert scales.nbytes == layer.weight.nbytes // 1024
        weights = load_v41(layer, 1)
        assert layer.blockscale_scales is scales
        check_unquantized(lambda x: layer(x)[0], weights)
    multiply = torch.compile(layer.quant_method.apply, backend="aot_eager", fullgraph=True)
    check_unquantized(functools.partial(multiply, layer), weights)


@pytest.mark.usefixtures("_alone")
def test_v41s_scales_are_never_rounded_to_powers_of_two():
    layer = build("fp8", V41)
    for seed in (0, 1):
        check_unquantized(lambda x: layer(x)[0], load_v41(layer, seed, pow2_scales=bool(seed)))
    layer = build("fp8", V41)
    load_v41(layer, 0)
    with pytest.raises(ValueError, match="were powers of two at the start"):
        load_v41(layer, 1, pow2_scales=False)


@pytest.mark.parametrize(
    ("kind", "server", "why"),
    [
        ("v3", {"fp8_gemm_runner_backend": "triton"}, "another backend"),
        ("modelopt nvfp4", {"fp4_gemm_runner_backend": "marlin"}, "--fp4-gemm-backend was given"),
        ("modelopt nvfp4", {"cpu_offload_gb": 1}, "offloaded"),
    ],
)
def test_a_layer_stays_with_sglang_for_a_reason(llama, kind, server, why):
    with worker(llama, **server):
        layer = build_kind(kind)
    assert type(layer.quant_method).__module__.startswith("sglang.")
    assert not layer.blockscale_verdict.is_ours
    assert why in layer.blockscale_verdict.why


@pytest.mark.usefixtures("_alone")
def test_a_wrong_product_stops_the_load(monkeypatch):
    multiply = _dense.fp4_linear
    monkeypatch.setattr(_dense, "fp4_linear", lambda *arguments: multiply(*arguments).flip(1))
    with pytest.raises(RuntimeError, match="check of dense NVFP4 against the reference failed"):
        load(build_kind("modelopt nvfp4"), "modelopt nvfp4", 0)
