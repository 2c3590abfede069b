"""Models of which release 0.1.0 quantized other layers. data/0.1.0 has what it stored."""

import copy
import json
import pickle

import pytest
import torch
import transformers

import blockscale as bs
from support import ROOT
from support.models import (
    BF16_ERROR,
    FP8_ERROR,
    logits,
    on_a_grid,
    quantize,
    small_model,
    total_error,
    worst_error,
)

FOLDER = ROOT / "tests" / "python" / "data" / "0.1.0"
STORED = torch.load(FOLDER / "other_layers.pt")
FLOAT_EXPERTS = [("nemotron_h", "nvfp4"), ("llama4_text", "mxfp4")]
WHOLE_BLOCKS = {"hidden_size": 256, "moe_intermediate_size": 256}


def quantized(kind, format):
    config = transformers.AutoConfig.for_model(kind, **STORED["settings"][kind])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    return bs.hf.quantize(model, format, input_format="bf16")


@torch.no_grad()
def assert_result(model, expected):
    got = model(STORED["ids"].to(model.device)).logits
    assert worst_error(got.float().cpu(), expected.float()) < BF16_ERROR


def expert_weights(model):
    return [m.down.unpack() for m in model.modules() if isinstance(m, bs.Experts)]


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("case", FLOAT_EXPERTS)
def test_float_experts_in_a_state_dict_are_kept(case, assign):
    model, state = quantized(*case), STORED[case]["state"]
    assert len(expert_weights(model)) == 1
    model.load_state_dict(copy.deepcopy(state), assign=assign)  # which notes `assign` in it
    own = model.state_dict()  # whose router has the type that this release of transformers gives it
    expected = {name: value.to(own[name].dtype) for name, value in state.items()}
    torch.testing.assert_close(own, expected, rtol=0, atol=0)
    assert_result(model, STORED[case]["y"])


@pytest.mark.parametrize("case", FLOAT_EXPERTS)
def test_so_they_are_after_a_copy_a_cast_and_a_move_and_are_saved(case, device, tmp_path):
    original = quantized(*case)
    model = pickle.loads(pickle.dumps(copy.deepcopy(original))).to(device, torch.float32)
    model.load_state_dict(STORED[case]["state"])
    assert {(p.dtype, p.device) for p in model.parameters()} == {(torch.float32, model.device)}
    assert len(expert_weights(original)) == 1
    original.load_state_dict(STORED[case]["state"])
    with torch.no_grad():
        expected = original.to(torch.float32)(STORED["ids"]).logits
    assert_result(model, expected)
    model.save_pretrained(tmp_path)
    assert_result(bs.hf.load(tmp_path, input_format="bf16"), expected)


@pytest.mark.parametrize("case", FLOAT_EXPERTS)
def test_quantized_experts_in_a_state_dict_stay_so(case):
    model, other = quantized(*case), quantized(*case)
    model.load_state_dict(other.state_dict())
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


def test_float_experts_of_another_shape_are_refused():
    model, state = quantized(*FLOAT_EXPERTS[0]), STORED[FLOAT_EXPERTS[0]]["state"]
    key = "model.layers.1.mixer.experts.down_proj"
    with pytest.raises(RuntimeError, match=r"down_proj must be floats of shape \[2, 32, 64\]"):
        model.load_state_dict(state | {key: state[key][:1]})
    assert len(expert_weights(model)) == 1


def test_a_layer_in_floats_takes_the_values_of_a_quantized_one(any_format):
    model, stored = quantized("rwkv", any_format), STORED["rwkv", any_format]
    name = "rwkv.blocks.1.feed_forward.value"
    layer = model.get_submodule(name)
    assert type(layer) is torch.nn.Linear
    model.load_state_dict(stored["state"])
    assert_result(model, stored["y"])
    key = f"{name}.weight_scales"
    with pytest.raises(RuntimeError, match=f"While loading {name}.*scales"):
        model.load_state_dict(stored["state"] | {key: stored["state"][key].repeat(1, 3)})


def test_a_written_checkpoint_with_float_experts():
    assert_result(bs.hf.load(FOLDER / "nemotron", input_format="bf16"), STORED["nemotron"])


@pytest.mark.parametrize("way", ["command", "function"])
@pytest.mark.parametrize("expert_format", bs.FORMATS)
def test_from_pretrained_still_loads_nemotron_in_fp8(tmp_path, way, expert_format):
    pytest.importorskip("compressed_tensors")
    pytest.importorskip("transformers", "5.27")  # 5.17 makes dense FP8 layers float32
    model = on_a_grid(small_model("nemotron_h", **WHOLE_BLOCKS)).bfloat16()
    expected, out = logits(model), tmp_path / "out"
    if way == "command":
        model.save_pretrained(tmp_path / "in")
        quantize(tmp_path / "in", out, "--expert-format", expert_format, format="fp8")
    else:
        bs.hf.quantize(model, "fp8", expert_format=expert_format).save_pretrained(out)
    theirs = type(model).from_pretrained(out, dtype=torch.bfloat16)
    assert total_error(logits(theirs), expected) < FP8_ERROR
    formats = [w.format for w in expert_weights(bs.hf.load(out))]
    assert formats == ([] if expert_format == "nvfp4" else [expert_format])


@pytest.mark.parametrize("expert_format", ["nvfp4", "fp8"])
def test_all_experts_lifts_those_limits(tmp_path, expert_format):
    model = small_model("nemotron_h", **WHOLE_BLOCKS)
    model.save_pretrained(tmp_path / "in")
    options = ["--expert-format", expert_format, "--all-experts", "--json"]
    result = quantize(tmp_path / "in", tmp_path / "out", *options, format="fp8")
    assert not any(".experts." in name for name in json.loads(result.stdout)["reasons"])
    bs.hf.quantize(model, "fp8", expert_format=expert_format, all_experts=True)
    for each in (model, bs.hf.load(tmp_path / "out")):
        (w,) = expert_weights(each)
        assert (w.format, w.global_scale is None) == (expert_format, expert_format == "fp8")


def test_the_command_says_why_it_left_them(tmp_path):
    small_model("nemotron_h").save_pretrained(tmp_path / "in")
    result = quantize(tmp_path / "in", tmp_path / "out", "--expert-format", "nvfp4", format="fp8")
    assert "--all-experts" in result.stdout
