"""Layers with a shared expert."""

import torch

import blockscale as bs
from support.common import randn
from support.experts import random_layer, random_routing


def random_shared(format, hidden, width, device, **options):
    layer = random_layer((format, "bf16"), 1, hidden, width, device, **options)
    return layer.gate_up[0], layer.down[0]


def packed(shared, input_format=None, layout=None):
    gate_up, down = shared
    return (
        bs.pack(gate_up, input_format=input_format, gate_up=layout),
        bs.pack(down, input_format=input_format),
    )


def kernel_call(device, pairing, shared_pairing, x_type, tokens, top_k=2, biases=False):
    """Some of its ids are foreign."""
    layer = random_layer(pairing, 5, 288, 96, device, biases=biases)
    shared = packed(random_shared(shared_pairing[0], 288, 160, device), shared_pairing[1])
    x = randn(tokens, 288, device=device)
    x = bs.quantize_fp8(x) if x_type == "fp8" else x.to(x_type)
    layer.check(x, *random_routing(tokens, max(2 * top_k, 6), top_k, device), shared=shared)


def without_slots(tokens, device):
    ids = torch.zeros(tokens, 0, dtype=torch.int32, device=device)
    return ids.float(), ids
