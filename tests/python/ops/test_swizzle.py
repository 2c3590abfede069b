import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import blockscale as bs
from support.common import assert_equal, capture


def random_bytes(*shape, device):
    return torch.randint(1, 256, shape, dtype=torch.uint8, device=device)


def int32(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def test_each_scale_lands_where_the_layout_says(auto_device):
    scales = random_bytes(200, 10, device=auto_device)
    r, c = torch.arange(200)[:, None], torch.arange(10)
    swizzled = bs.swizzle_scales(scales)
    assert swizzled.shape == (256, 12)
    assert_equal(
        swizzled.flatten()[(r // 128 * 3 + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4],
        scales,
    )


@pytest.mark.parametrize(
    "shape",
    [
        (1, 1),
        (128, 4),
        (129, 448),
        (1000, 67),
        (3, 130, 6),
        (2, 2, 5, 8),
        (0, 4),
        (4, 0),
        (0, 3, 3),
    ],
)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e4m3fn, torch.float8_e8m0fnu])
def test_it_matches_the_reference_and_comes_back(auto_device, shape, dtype):
    scales = random_bytes(*shape, device=auto_device)
    swizzled = bs.swizzle_scales(scales.view(dtype))
    assert_equal(swizzled.view(torch.uint8), bs.reference.swizzle_scales(scales))
    for module in (bs, bs.reference):
        plain = module.unswizzle_scales(swizzled, *shape[-2:])
        assert plain.dtype == dtype
        assert_equal(plain.view(torch.uint8), scales)


def test_views_are_read_like_copies(auto_device):
    base = random_bytes(3, 140, 90, device=auto_device)
    for view in (
        base[0].T,
        base[:, 1:, 1:],
        base[::2, ::3, ::2],
        base[0, :1].expand(5, 90),
        base.transpose(0, 1),
    ):
        assert_equal(bs.swizzle_scales(view), bs.swizzle_scales(view.contiguous()))
    flat = torch.cat([base[0, 0, :1], bs.swizzle_scales(base[0]).flatten()])[1:]
    assert_equal(bs.unswizzle_scales(flat, 140, 90), base[0])


@pytest.mark.parametrize("rows", [1, 33, 129])
def test_padding_is_zero_in_memory_that_was_not(auto_device, rows):
    scales = random_bytes(1, rows, 3, device=auto_device)
    for offsets in (None, int32([0, 0, rows], auto_device)):
        expected = bs.reference.swizzle_scales(scales[0], offsets)
        out = torch.full_like(expected, 0x7F)
        torch.ops.blockscale.swizzle_scales(out, scales, offsets)
        assert_equal(out, expected)
        assert out.count_nonzero() == rows * 3


@pytest.mark.parametrize(
    "counts", [[4, 3, 1], [0, 129, 0, 128, 1, 0], [0, 0], [], [1, 0, 130] * 200]
)
def test_experts_are_swizzled_each_by_itself(auto_device, counts):
    scales = random_bytes(sum(counts), 448 if len(counts) < 10 else 5, device=auto_device)
    swizzled = bs.swizzle_scales(scales, int32([0, *counts], auto_device).cumsum(0).int())
    assert len(swizzled) == (sum(counts) + 127 * len(counts)) // 128 * 128
    start = 0
    for expert in scales.split(counts) if counts else []:
        alone = bs.swizzle_scales(expert)
        assert_equal(swizzled[start : start + len(alone)], alone)
        start += len(alone)
    assert not swizzled[start:].any()


@settings(max_examples=60)
@given(
    offsets=st.lists(
        st.integers(-50, 450) | st.sampled_from([-(2**31), 2**31 - 1]), min_size=1, max_size=9
    ),
    repeat=st.sampled_from([1, 70]),
)
def test_bad_offsets_are_clamped(auto_device, offsets, repeat):
    scales, offsets = (
        random_bytes(400, 7, device=auto_device),
        int32(offsets, auto_device).repeat_interleave(repeat),
    )
    assert_equal(
        bs.swizzle_scales(scales, offsets).cpu(),
        bs.reference.swizzle_scales(scales.cpu(), offsets.cpu()),
    )


def test_a_graph_replays_with_new_offsets(gpu):
    scales, offsets = random_bytes(8, 448, device=gpu), int32([0, 4, 7, 8], gpu)
    graph, swizzled = capture(lambda: bs.swizzle_scales(scales, offsets))
    for new in ([0, 4, 7, 8], [0, 0, 0, 8], [0, 0, 0, 0]):
        offsets.copy_(int32(new, gpu))
        graph.replay()
        assert_equal(swizzled, bs.reference.swizzle_scales(scales, offsets))
