"""Layers with so many slots that Hopper's first product picks its own rows of x."""

import pytest
import torch

import blockscale as bs
from support.common import NAN, assert_equal, capture, randn
from support.experts import random_layer, random_routing
from support.shared_expert import packed, random_shared

V4 = ("mxfp4", "fp8")
FLOAT32 = {"out_dtype": torch.float32}


@pytest.mark.parametrize("shared", [None, ("fp8", "fp8"), ("nvfp4", "bf16")], ids=str)
@pytest.mark.parametrize("hidden", [96, 1184])
def test_the_bits_are_those_of_gathered_rows(auto_device, shared, hidden):
    """A float32 x is always gathered. The experts get from no row to several tiles of them."""
    layer = random_layer(V4, 24, hidden, 96, auto_device, biases=True)
    if shared is not None:
        shared = packed(random_shared(shared[0], hidden, 64, auto_device), shared[1])
    x = randn(1400, hidden + 8, device=auto_device)[:, 8:]
    x *= torch.rand(1400, 1, device=auto_device)
    x[7, 3] = NAN
    weights = torch.rand(1400, 6, device=auto_device)
    ids = (torch.rand(1400, 6, device=auto_device) ** 0.3 * 28).int()
    size = bs.moe_workspace_bytes(*layer.packed, ids.numel(), shared=shared)
    workspace = torch.full((size,), 0xFF, dtype=torch.uint8, device=auto_device)
    with bs.options(num_sms=5):
        got = layer.moe(x, weights, ids, shared=shared, workspace=workspace, **FLOAT32)
        assert_equal(got, layer.moe(x.float(), weights, ids, shared=shared, **FLOAT32))
    assert got.isnan().any(-1).nonzero().tolist() == [[7]]


@pytest.mark.parametrize("gpu", ["cuda"], indirect=True)
@pytest.mark.parametrize("tokens", [1 << 16, 70_000])
def test_a_chunk_may_have_the_most_tokens(gpu, tokens):
    layer = random_layer(V4, 3, 128, 64, gpu)
    x, routing = randn(tokens, 128, device=gpu), random_routing(tokens, 3, 2, gpu)
    assert_equal(layer.moe(x, *routing, **FLOAT32), layer.moe(x.float(), *routing, **FLOAT32))


@pytest.mark.parametrize("gpu", ["cuda"], indirect=True)
@pytest.mark.parametrize(("experts", "width"), [(64, 256), (16, 2048)])
@pytest.mark.parametrize("has_shared", [False, True])
def test_a_captured_chain_of_layers_waits_for_each_link(gpu, experts, width, has_shared):
    layer = random_layer(V4, experts, 4096, width, gpu, activation=bs.SwiGLU(1.0, 1.0, 1.0))
    shared = packed(random_shared("fp8", 4096, 256, gpu)) if has_shared else None
    x = randn(2048, 4096, device=gpu)
    expected = x.clone()
    workspace = x.new_empty(bs.moe_workspace_bytes(*layer.packed, 6 * len(x), shared=shared))

    def route(x):
        return bs.route(x[:, :experts], 6, "softmax", scale=16.0)

    def chain():
        for _ in range(10):
            layer.moe(x, *route(x), shared=shared, workspace=workspace, out=x)

    graph, _ = capture(chain)
    x.copy_(expected)
    graph.replay()
    for _ in range(10):
        routing = route(expected)
        expected = layer.moe(expected.float(), *routing, shared=shared, out_dtype=torch.bfloat16)
    assert (expected.abs().mean(-1) > 0.05).all()
    assert_equal(x, expected)
