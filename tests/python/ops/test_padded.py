"""The padding around indexed products: which rows are zero, and which are left alone."""

import pytest
import torch

import blockscale as bs
from support.common import FLOAT_TYPES, NAN, assert_equal, capture, inside, unit_weight

PAIRINGS = {"fp8": "fp8", "nvfp4": "bf16", "mxfp4": "fp8"}


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def units(format, experts, n, device):
    return bs.pack(
        unit_weight(format, experts, n, 128, device=device), input_format=PAIRINGS[format]
    )


def poisoned_ones(is_real):
    return torch.where(is_real, 1.0, NAN)[:, None].repeat(1, 128).bfloat16()


def assert_rows(out, values):
    assert_equal(out, values[:, None].to(out.dtype).expand_as(out))


@pytest.mark.parametrize(("n", "dtype"), list(zip((2048, 77, 1032), FLOAT_TYPES, strict=True)))
@pytest.mark.parametrize("zeros", ["tails", "all"])
def test_padding_is_zero_whatever_x_holds(device, any_format, n, dtype, zeros):
    """The runs have a short tail, no expert, holes, one expert twice, a foreign one, and an end."""
    runs = [[1] * 3, [], [0] * 9 + [-1] * 50 + [0], [2] * 5, [2] * 70, [7] * 128, [0] * 2]
    index = ints([e for run in runs for e in run + [-1] * (128 - len(run))], device)[:-100]
    is_real = (index >= 0) & (index < 3)
    out, buffer = inside(torch.full((len(index), n), 5, dtype=dtype, device=device), n + 8, 8)
    w = units(any_format, 3, n, device)
    bs.indexed_linear(poisoned_ones(is_real), w, index, zeros=zeros, out=out)
    expected = is_real * 128
    if zeros == "tails":
        expected[128:256] = expected[640:768] = 5
    assert_rows(out, expected)
    assert buffer.isnan().sum() == buffer.numel() - out.numel()


@pytest.mark.parametrize("rows", [50, 131, 300])
def test_tiles_of_any_width_leave_no_product_in_the_padding(device, any_format, rows):
    for n in (64, 7168):
        w = units(any_format, 1, n, device)
        is_real = torch.arange(rows, device=device) < rows // 128 * 128 + 1
        got = bs.padded_linear(poisoned_ones(is_real), w, is_real.sum()[None], zeros="tails")
        assert_rows(got, is_real * 128)


@pytest.mark.parametrize(
    ("ends", "ranges"),
    [
        ([3, 128, 130, 256], [(0, 3, 0), (128, 130, 2)]),  # empty experts end where they start
        ([3, 3, 300, 2**31 - 1], [(0, 3, 0), (128, 300, 2), (384, 400, 3)]),
        ([-5, 200, 7, 257], [(0, 200, 1), (256, 257, 3)]),
        ([0] * 69 + [129], [(0, 129, 69)]),
    ],
)
def test_ends_name_the_rows_of_each_expert(device, ends, ranges):
    w = torch.arange(1, len(ends) + 1, device=device)[:, None, None].repeat(1, 24, 128).bfloat16()
    expected = torch.zeros(400, device=device)
    for start, end, expert in ranges:
        expected[start:end] = 128 * (expert + 1)
    x, ends = poisoned_ones(expected > 0), ints(ends, device)
    assert_rows(bs.padded_linear(x, w, ends, zeros="all"), expected)
    assert_rows(bs.padded_linear(x, w, ends)[expected > 0], expected[expected > 0])
    assert_rows(bs.reference.padded_linear(x, w, ends), expected)


def test_without_an_expert_all_rows_are_padding(device):
    x, w = (torch.ones(shape, device=device).bfloat16() for shape in ((130, 16), (0, 8, 16)))
    for function, index in ((bs.padded_linear, []), (bs.indexed_linear, [0] * 130)):
        out = x.new_ones(130, 8)
        assert (function(x, w, ints(index, device), zeros="tails", out=out) == 1).all()
        assert (function(x, w, ints(index, device), zeros="all", out=out) == 0).all()
    assert bs.padded_linear(x[:0], x[None], ints([9], device), zeros="all").shape == (0, 130)


def test_the_next_launch_finds_the_product_and_its_zeros_done(gpu):
    """The zeros end long before the product. A graph replays with other ends."""
    w = unit_weight("fp8", 2, 2048, 8192, device=gpu)
    x = bs.quantize_fp8(torch.ones(512, 8192, device=gpu), pow2_scales=True)
    ends, out = ints([1, 129], gpu), torch.empty(512, 2048, dtype=torch.bfloat16, device=gpu)

    def step():
        bs.padded_linear(x, w, ends, zeros="all", out=out.fill_(NAN))
        return bs.quantize_fp8(out, pow2_scales=True)

    step()
    graph, result = capture(step)
    rows = torch.arange(512, device=gpu)
    for first, second in [(1, 1), (128, 256), (5, 77)] * 5:
        ends.copy_(ints([first, 128 + second], gpu))
        graph.replay()
        is_real = (rows < first) | ((rows >= 128) & (rows < 128 + second))
        assert_rows(result.dequantize(), is_real * 8192)


def test_bad_arguments_are_named():
    x, w, ends = torch.ones(4, 16), torch.ones(2, 8, 16).bfloat16(), ints([1, 1], "cpu")
    with pytest.raises(ValueError, match=r"padded_linear: ends must have shape \[2\]"):
        bs.padded_linear(x, w, ends[:1])
    with pytest.raises(ValueError, match="zeros must be one of None, 'tails', 'all'"):
        bs.padded_linear(x, w, ends, zeros=True)
