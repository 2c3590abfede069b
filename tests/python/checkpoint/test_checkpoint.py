import pytest
import torch

import blockscale as bs
from support.checkpoints import (
    DENSE_STYLES,
    FP4_STYLES,
    save,
    stored,
    stored_experts,
    stored_stack,
)

LAYER = "layers.3.ffn.experts"


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("style", DENSE_STYLES + FP4_STYLES)
def test_each_layout_gives_its_values_without_a_config(auto_device, tmp_path, style, shards):
    tensors, expected = stored(style, "layers.3.attn.wq_b", torch.randn(200, 160))
    tensors["norm.weight"] = torch.randn(5).bfloat16()
    checkpoint = bs.Checkpoint(save(tmp_path, tensors, shards=shards))
    w = checkpoint.weight("layers.3.attn.wq_b", auto_device)
    assert w.device.type == auto_device
    assert torch.equal(bs.pack(w).unpack().dequantize().cpu(), expected)
    assert torch.equal(checkpoint.weight("norm", auto_device).cpu(), tensors["norm.weight"])


def test_other_types_for_fp4_and_its_scales(tmp_path):
    q = bs.quantize_mxfp4(torch.randn(8, 64))
    tensors = {"a.weight": q.data.view(torch.float4_e2m1fn_x2), "a.scale": q.scales}
    tensors |= {"b.weight": q.data.view(torch.int8), "b.weight_scale_inv": q.scales.float()}
    checkpoint = bs.Checkpoint(save(tmp_path, tensors))
    assert all(torch.equal(checkpoint.weight(name).dequantize(), q.dequantize()) for name in "ab")


def test_modelopts_block_fp8(tmp_path):
    tensors, expected = stored("v3", "a", torch.randn(256, 384))
    tensors["a.weight_scale"] = tensors.pop("a.weight_scale_inv").view(2, 1, 3, 1)
    w = bs.Checkpoint(save(tmp_path, tensors)).weight("a")
    assert (w.block, torch.equal(w.dequantize(), expected)) == ((128, 128), True)


def test_a_tensor_that_is_no_weight_goes_by_its_whole_name(tmp_path):
    checkpoint = bs.Checkpoint(save(tmp_path, {"gate.tid2eid": torch.arange(6).view(3, 2)}))
    assert checkpoint.weight("gate.tid2eid").tolist() == [[0, 1], [2, 3], [4, 5]]


@pytest.mark.parametrize("width", [128, 96])
@pytest.mark.parametrize("style", ["v4", "v3", "ct-channel", *FP4_STYLES])
def test_experts_keep_each_projections_own_scales(auto_device, tmp_path, style, width):
    names = ("w1", "w3", "w2") if "v4" in style else ("gate_proj", "up_proj", "down_proj")
    tensors, gate_up, down = stored_experts(style, LAYER, 12, 160, width, names)
    checkpoint = bs.Checkpoint(save(tmp_path, tensors, {"swiglu_limit": 3}, shards=2))
    for held in (None, range(9, 12), range(5, 5)):
        experts = checkpoint.experts(LAYER, auto_device, held)
        held = range(12) if held is None else held
        assert (experts.first_expert, experts.num_experts) == (held.start, len(held))
        assert experts.activation == bs.SwiGLU(3)
        assert torch.equal(experts.gate_up.unpack().dequantize().cpu(), gate_up[list(held)])
        assert torch.equal(experts.down.unpack().dequantize().cpu(), down[list(held)])


@pytest.mark.parametrize(
    ("layer", "names", "separator"),
    [
        ("model.layers.0.mlp.experts", ("gate_up_proj", "down_proj"), "_"),
        ("block.0.mlp", ("mlp1_weight", "mlp2_weight"), "."),
    ],
)
def test_gpt_oss_experts_are_interleaved_and_biased(auto_device, tmp_path, layer, names, separator):
    tensors, weights, biases = {}, [], []
    for name, shape in zip(names, [(4, 128, 96), (4, 96, 64)], strict=True):
        parts, values = stored_stack(f"{layer}.{name}", torch.randn(shape), separator)
        weights.append(values)
        biases.append(torch.randn(shape[:2]).bfloat16())
        tensors |= parts | {f"{layer}.{name.removesuffix('_weight')}_bias": biases[-1]}
    checkpoint = bs.Checkpoint(save(tmp_path, tensors))
    assert torch.equal(checkpoint.weight(f"{layer}.{names[1]}").dequantize(), weights[1])

    x = torch.randn(5, 96).bfloat16()
    t = x.float() @ weights[0][3].T + biases[0][3]
    gate, up = t[:, 0::2].clamp(max=7), t[:, 1::2].clamp(-7, 7)
    expected = (gate * (1.702 * gate).sigmoid() * (up + 1)) @ weights[1][3].T + biases[1][3]
    routing = (torch.ones(5, 2), torch.tensor([[0, 3]] * 5))
    experts = checkpoint.experts(layer, auto_device, range(2, 4))
    y = experts(*(t.to(auto_device) for t in (x, *routing))).cpu()
    assert (y - expected).norm() < 5e-3 * expected.norm()


def test_fastest_takes_fp8_only_if_every_expert_fits(tmp_path):
    tensors = stored_experts("v4-experts", LAYER, 3, 64, 64)[0]
    tensors[f"{LAYER}.2.w2.scale"].view(torch.uint8)[0, 0] = 90
    checkpoint = bs.Checkpoint(save(tmp_path, tensors))
    assert checkpoint.experts(LAYER, "cpu", range(2), "fastest").down.input_format == "fp8"
    assert checkpoint.experts(LAYER, input_format="fastest").down.input_format == "bf16"
    with pytest.raises(ValueError, match=r"model.safetensors: tensor '.*\.2\.w2\.weight'"):
        checkpoint.experts(LAYER, input_format="fp8")


def with_byte(tensor, value):
    tensor.view(torch.uint8)[1, 1] = value
    return tensor


@pytest.mark.parametrize(
    ("style", "suffix", "spoil", "cause"),
    [
        ("v4", "scale", lambda t: with_byte(t, 255), r"finite.* nan at \[1, 1\]"),
        ("v4-experts", "scale", lambda t: with_byte(t, 255), "finite"),
        ("ct-mxfp4", "weight_scale", lambda t: with_byte(t, 253), r"at most 2\^125"),
        ("modelopt", "weight_scale", lambda t: with_byte(t, 0x7F), "finite"),
        ("v3", "weight_scale_inv", lambda t: t / 0, "finite"),
        ("v4-experts", "scale", lambda t: t.float() * 3, "powers of two"),
        ("modelopt", "weight_scale_2", lambda t: t * 0, "positive and finite, got 0"),
        ("modelopt", "weight_scale_2", lambda t: t / 0, "positive and finite, got inf"),
        ("ct-nvfp4", "weight_global_scale", lambda t: t * 0, "positive and finite, got 0"),
        ("ct-nvfp4", "weight_global_scale", lambda t: t / 0, "positive and finite, got inf"),
        ("ct-nvfp4", "weight_global_scale", lambda t: t.repeat(2), "one float"),
        ("v3", "weight_scale_inv", lambda t: t.repeat(2, 1), "fits no supported format"),
        ("ct-mxfp4", "weight_scale", lambda t: t.bfloat16(), "fits no supported format"),
        ("v3", "weight", lambda t: t.to(torch.float8_e5m2), "F8_E5M2 .* not supported"),
        ("v3", "weight", lambda t: t.bfloat16(), "has scales, but"),
        ("v4", "weight", lambda t: t.bfloat16(), "has scales, but .* 'a.b.scale'"),
        ("v4-experts", "weight", lambda t: t.half(), "has scales, but"),
        ("v4", "weight_scale_inv", lambda _: torch.ones(2, 2), "'a.b.scale' has the same role"),
        ("v3", "weight_scale_2", lambda _: torch.ones(()), "only FP4 weights have a global scale"),
        ("ct-nvfp4", "weight_packed", lambda t: t.int(), "I32 .* not supported"),
        ("modelopt", "pre_quant_scale", lambda _: torch.ones(160), "not supported"),
        ("ct-fp8", "weight_zero_point", lambda _: torch.ones(2, 2), "not supported"),
    ],
)
def test_a_bad_tensor_is_named_with_its_file(tmp_path, style, suffix, spoil, cause):
    tensors = stored(style, "a.b", torch.randn(200, 160))[0]
    tensors[f"a.b.{suffix}"] = spoil(tensors.get(f"a.b.{suffix}"))
    with pytest.raises(ValueError, match=rf"model.safetensors: tensor 'a.b.{suffix}': .*{cause}"):
        bs.Checkpoint(save(tmp_path, tensors)).weight("a.b")


@pytest.mark.parametrize(
    ("style", "suffix", "cause"),
    [
        ("v4", "scale", "scales are missing"),
        ("v4-experts", "scale", "scales are missing"),
        ("modelopt", "weight_scale_2", "weight_scale_2 or weight_global_scale is missing"),
        ("v3", "weight", "no such tensor"),
    ],
)
def test_a_missing_tensor_is_named_with_its_file(tmp_path, style, suffix, cause):
    tensors = stored(style, "a", torch.randn(32, 64))[0]
    del tensors[f"a.{suffix}"]
    with pytest.raises(ValueError, match=rf"model.safetensors: tensor 'a.weight': .*{cause}"):
        bs.Checkpoint(save(tmp_path, tensors)).weight("a")


def test_blocks_that_only_look_like_ours_are_refused(tmp_path):
    tensors = stored("v3", "a", torch.randn(192, 192))[0]
    config = {"quantization_config": {"weight_block_size": [96, 96]}}
    with pytest.raises(ValueError, match=r"blocks of \[96, 96\] are not supported"):
        bs.Checkpoint(save(tmp_path, tensors, config)).weight("a")


def test_experts_that_differ_or_lack_are_named(tmp_path):
    tensors = stored_experts("v4-experts", LAYER, 4, 64, 32)[0]
    tensors |= stored("v4", f"{LAYER}.1.w2", torch.randn(64, 32))[0]
    tensors |= stored("v4-experts", f"{LAYER}.2.w3", torch.randn(64, 64))[0]
    checkpoint = bs.Checkpoint(save(tmp_path, tensors, {"n_routed_experts": 5}))
    for held, message in [
        (range(2), r"1\.w2\.weight.*like the first"),
        (range(2, 3), r"2\.w3\.weight.*must have shape \[32, 64\]"),
        (range(3, 5), r"4\.w1\.weight.*no such tensor"),
        (range(6), "within the 5"),
        (range(0, 4, 2), "step 1"),
        ([0], "must be a range"),
    ]:
        with pytest.raises(ValueError, match=message):
            checkpoint.experts(LAYER, experts=held)
    with pytest.raises(ValueError, match="no quantized experts"):
        checkpoint.experts("layers.4.ffn.experts")
    with pytest.raises(ValueError, match="input_format must be one of"):
        checkpoint.experts(LAYER, input_format="int8")


def test_a_rank_needs_only_its_own_experts_shards(tmp_path):
    tensors, gate_up, _ = stored_experts("v4-experts", LAYER, 4, 32, 32)
    save(tmp_path, tensors, shards=len(tensors))
    for number, name in enumerate(tensors):
        if not name.startswith(f"{LAYER}.2."):
            (tmp_path / f"model-{number}.safetensors").unlink()
    experts = bs.Checkpoint(tmp_path).experts(LAYER, experts=range(2, 3))
    assert torch.equal(experts.gate_up.unpack().dequantize(), gate_up[2:3])


@pytest.mark.parametrize("number", ["4096", "999999999", "9" * 5000], ids=len)
def test_an_expert_beyond_the_limit_is_refused(tmp_path, number):
    tensors = stored_experts("v4-experts", LAYER, 1, 32, 32)[0]
    tensors |= stored("v4-experts", f"{LAYER}.{number}.w1", torch.ones(32, 32))[0]
    with pytest.raises(ValueError, match="a layer has at most 4096 experts"):
        bs.Checkpoint(save(tmp_path, tensors)).experts(LAYER, experts=range(1))
