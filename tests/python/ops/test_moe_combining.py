"""With many tokens, Hopper combines in the shared expert's down product. The bits stay the same.

On one SM, a few hundred tokens are many. A float32 result always takes the combine's own launch.
"""

import pytest
import torch

import blockscale as bs
from support.common import FLOAT_TYPES, NAN, assert_equal, capture, randn
from support.experts import random_layer, random_routing
from support.shared_expert import packed, random_shared

V4 = ("mxfp4", "fp8")


def make(device, pairing=V4, hidden=480, shared_width=160):
    layer = random_layer(pairing, 5, hidden, 96, device)
    return layer, packed(random_shared("fp8", hidden, shared_width, device))


def assert_same_bits(got, apart):
    assert_equal(got.view(torch.int16), apart.bfloat16().view(torch.int16))


@pytest.mark.parametrize("pairing", [V4, ("nvfp4", "bf16"), ("fp8", "bf16")], ids="-".join)
@pytest.mark.parametrize("top_k", [1, 6, 8, 9])
@pytest.mark.parametrize("tokens", [250, 761])
def test_it_gives_the_rounded_float32_sum(auto_device, pairing, top_k, tokens):
    layer, shared = make(auto_device, pairing)
    x = randn(tokens, 480, device=auto_device)
    weights, ids = random_routing(tokens, 9, top_k, auto_device)
    weights[ids >= 5] = NAN  # of foreign experts
    with bs.options(num_sms=1):
        got = layer.moe(x, weights, ids, shared=shared, scale=1.5)
        apart = layer.moe(x, weights, ids, shared=shared, scale=1.5, out_dtype=torch.float32)
        layer.check(x, weights, ids, shared=shared, scale=1.5)
    assert_same_bits(got, apart)


def test_a_captured_chain_may_work_in_place(gpu):
    layer, shared = make(gpu)
    start, routing = randn(500, 480, device=gpu), random_routing(500, 6, 4, gpu)
    x, expected = start.clone(), start

    def chain():
        for _ in range(3):
            layer.moe(x, *routing, shared=shared, out=x)

    with bs.options(num_sms=2):
        for _ in range(3):
            expected = layer.moe(expected, *routing, shared=shared, out_dtype=torch.float32)
            expected = expected.bfloat16()
        graph, _ = capture(chain)
    x.copy_(start)
    graph.replay()
    assert_equal(x, expected)


def test_any_sizes_routings_and_strides(for_each_case):
    def check(case):
        hidden, tokens, top_k = 32 * case.size(16, 4), case.size(800, 230), case.size(8, 1)
        layer, shared = make(case.device, V4, hidden, 32 * case.size(12, 1))
        x = randn(tokens, hidden, device=case.device)
        ids = case.indices(tokens * top_k, 4).view(tokens, top_k)
        weights = randn(tokens, top_k, device=case.device, dtype=case.choice(FLOAT_TYPES))
        out = case.output(tokens, hidden, dtype=torch.bfloat16, alignment=8)
        with bs.options(num_sms=case.choice([1, 1, 2, 3]), batch_invariant=True):
            layer.moe(case.scatter(x), case.scatter(weights), ids, shared=shared, out=out)
            apart = layer.moe(x, weights, ids, shared=shared, out_dtype=torch.float32)
        assert_same_bits(out, apart)

    for_each_case(check)
