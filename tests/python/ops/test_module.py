import copy
import io

import pytest
import safetensors.torch
import torch

import blockscale as bs
from support import DATA
from support.common import assert_equal, assert_product, randn, random_weight, scale_bytes


def make_layer(format, device, **options):
    w, bias = (
        random_weight(format, 72, 96, device=device),
        randn(72, device=device, dtype=torch.float32),
    )
    return bs.Linear(w, bias, **options), w


@pytest.mark.parametrize("input_format", ["bf16", "nvfp4"])
def test_it_computes_linear(device, any_format, input_format):
    layer, w = make_layer(any_format, device, input_format=input_format)
    x = randn(5, 96, device=device).requires_grad_()
    assert_product(layer(x), x, w, bias=layer.bias, input_format=input_format)
    assert_equal(bs.Linear(bs.pack(w), layer.bias, input_format=input_format)(x), layer(x))


def test_casts_do_no_harm(auto_device, any_format):
    layer, x = make_layer(any_format, auto_device)[0], randn(5, 96, device=auto_device)
    expected = layer(x)
    model = torch.nn.Sequential(layer).half().to(torch.bfloat16).double().type(torch.float16)
    assert_equal(model(x), expected)


def test_it_takes_another_layer_s_bias(auto_device):
    layer, w = make_layer("nvfp4", auto_device)
    bias, x = torch.nn.Linear(96, 72, device=auto_device).bias, randn(5, 96, device=auto_device)
    layer.bias = bias
    assert_product(layer(x), x, w, bias=bias.detach())
    assert_product(layer.half()(x), x, w, bias=bias.detach())


def test_it_moves_between_devices(auto_device, any_format):
    layer, w = make_layer(any_format, "cpu")
    for device in (auto_device, "cpu"):
        x = randn(5, 96, device=device)
        assert_product(layer.to(device, torch.float16)(x), x, w.to(device), bias=layer.bias)


def test_the_state_dict_holds_the_plain_layout(auto_device, any_format):
    layer, w = make_layer(any_format, auto_device)
    state = layer.state_dict()
    scales = w.scales if any_format == "fp8" else scale_bytes(w)
    assert list(state) == ["weight_data", "weight_scales", "weight_global_scale", "bias"]
    assert_equal(
        list(state.values()), [w.data.view(torch.uint8), scales, w.global_scale, layer.bias]
    )


def test_loading_repacks_in_place(auto_device, any_format):
    source, target = (torch.nn.Sequential(make_layer(any_format, auto_device)[0]) for _ in range(2))
    held = target[0].weight
    target.load_state_dict(safetensors.torch.load(safetensors.torch.save(source.state_dict())))
    x = randn(5, 96, device=auto_device)
    assert_equal(bs.linear(x, held, bias=target[0].bias), source(x))


@pytest.mark.parametrize("assign", [False, True])
def test_a_skeleton_on_the_meta_device_can_be_filled(auto_device, any_format, assign):
    source, w = make_layer(any_format, auto_device)
    layer = bs.Linear(w.to("meta"), source.bias.to("meta"))
    assert layer(torch.empty(5, 96, device="meta")).shape == (5, 72)
    if not assign:
        layer.to_empty(device=auto_device)
    layer.load_state_dict(source.state_dict(), assign=assign)
    x = randn(5, 96, device=auto_device)
    assert_equal(layer(x), source(x))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("weight_scales"), "weight_scales"),
        (lambda state: state["weight_scales"].view(torch.uint8).fill_(0xFF), "NaN"),
        (
            lambda state: state.update({k: v[:8] for k, v in state.items() if k != "bias"}),
            r"shape \[72, 96\]",
        ),
        (lambda state: state.update(bias=state["bias"][:8]), "bias"),
    ],
)
def test_a_bad_state_dict_changes_nothing(auto_device, any_format, change, message):
    layer, x = make_layer(any_format, auto_device)[0], randn(5, 96, device=auto_device)
    expected = layer(x)
    state = make_layer(any_format, auto_device)[0].state_dict()
    change(state)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state, strict=False)
    assert_equal(layer(x), expected)


def test_pickles_hold_no_packed_bytes(auto_device, any_format):
    layer, x = (
        make_layer(any_format, auto_device, input_format="nvfp4")[0],
        randn(5, 96, device=auto_device),
    )
    assert_equal(copy.deepcopy(layer)(x), layer(x))
    file = io.BytesIO()
    torch.save(layer, file)
    assert any_format == "fp8" or bytes(layer.packed.tolist()) not in file.getvalue()
    assert b"blockscale._" not in file.getvalue()
    file.seek(0)
    assert_equal(torch.load(file, "cpu", weights_only=False).to(auto_device)(x), layer(x))


def test_a_pickle_of_the_first_release_opens():
    layer = torch.load(DATA / "linear.pt", weights_only=False)
    assert layer(torch.ones(64)).tolist() == [64, 65, 66]


def test_a_batched_layer_calls_batched_linear_and_saves(auto_device, any_format):
    w, other = (random_weight(any_format, 3, 48, 96, device=auto_device) for _ in range(2))
    layer, x = bs.BatchedLinear(w, input_format="bf16"), randn(5, 3, 96, device=auto_device)
    assert_equal(layer.half()(x), bs.batched_linear(x, bs.pack(w, input_format="bf16")))
    target = bs.BatchedLinear(other, input_format="bf16")
    target.load_state_dict(layer.state_dict())
    assert_equal(target(x), layer(x))
    with pytest.raises(ValueError, match=r"BatchedLinear: w must have shape \[G, N, K\]"):
        bs.BatchedLinear(w[0])
