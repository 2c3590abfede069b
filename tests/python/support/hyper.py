"""Operands of the hyper-connections, and checks of their results."""

import torch

import blockscale as bs
from support.common import assert_equal, assert_same_bytes, assert_sums, randn

# What 16 bits of fn allow. TF32's 11 would need 30 times as much.
GATE_ERROR = 3e-5


def random_mixer(width, device, mixes=24):
    fn = torch.randn(mixes, 4 * width, device=device) / (4 * width) ** 0.5
    scale = torch.rand(3 if mixes == 24 else 1, device=device) + 0.5
    return fn, scale, torch.randn(mixes, device=device) / 2


def random_update(tokens, width, device):
    """y, streams, post and comb. Tokens and streams differ in size."""
    sizes = 2.0 ** torch.randint(-3, 4, (tokens, 4, 1), device=device)
    return (
        randn(tokens, width, device=device),
        (torch.randn(tokens, 4, width, device=device) * sizes).bfloat16(),
        torch.rand(tokens, 4, device=device) * 2,
        torch.rand(tokens, 4, 4, device=device) / 2,
    )


def on_cpu(*tensors):
    return [each.cpu() for each in tensors]


def assert_post(got, *update):
    update = on_cpu(*update)
    terms = bs.reference.hyper.post(*(each.abs() for each in update))
    assert_sums(got.cpu(), bs.reference.hyper.post(*update), terms)


def assert_collapse(x, expected, streams):
    assert_sums(x.cpu(), expected, streams.cpu().double().abs().sum(1) * GATE_ERROR / 1e-6 / 2)


def assert_normalized(x, plain, weight, eps=1e-6):
    expected, _ = bs.reference.rmsnorm(*on_cpu(plain, weight), eps)
    assert_sums(x.cpu(), expected, 2 * expected.abs())


def assert_gates(got, expected):
    for ours, right in zip(got, expected, strict=True):
        torch.testing.assert_close(ours.cpu().double(), right, rtol=2 * GATE_ERROR, atol=1e-7)


def check_post_pre(update, mixer, norm_weight, out=None, **options):
    """Each step is checked on what the one before it gave, so none hides behind a rounding."""
    y, streams, *gates = update
    old = streams.cpu().clone()
    new, x, post, comb, fp8 = bs.hyper.post_pre(
        *update, *mixer, norm_weight=norm_weight, out=out, return_fp8=True, **options
    )
    assert_post(new, y, old, *gates)
    plain, *plain_gates = bs.hyper.pre(new, *mixer, **options)
    assert_equal(on_cpu(*plain_gates), on_cpu(post, comb))
    settings = {name: options[name] for name in options.keys() & {"iterations", "eps", "norm_eps"}}
    expected_x, *expected_gates = bs.reference.hyper.pre(*on_cpu(new, *mixer), **settings)
    assert_collapse(plain, expected_x, new)
    assert_gates((post, comb), expected_gates)
    if norm_weight is None:
        assert_equal(x.cpu(), plain.cpu())
    else:
        assert_normalized(x, plain, norm_weight, options.get("norm_eps", 1e-6))
    assert_same_bytes(fp8, bs.reference.quantize_fp8(x.cpu(), pow2_scales=True))
