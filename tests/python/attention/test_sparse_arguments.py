"""Sparse attention names each bad argument."""

import pytest
import torch

import blockscale as bs
from support.common import FP8, INF, NAN
from support.sparse import random_problem


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


def ints(*shape):
    return zeros(*shape, dtype=torch.int32)


def fp8(groups=2, step=1, **options):
    codes = zeros(2, groups * step, 4096, dtype=FP8)[:, ::step]
    return bs.QTensor("fp8", codes, torch.ones(2, groups, 32), **options)


TABLE = {"slots": None, "lengths": None, "page_table": ints(2, 3), "positions": ints(2)}
PAGE = zeros(1, 64, 1, 584, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": zeros(2, 16, 576)}, r"q must have shape \[T, H, 512\]"),
        ({"q": zeros(2, 1, 16, 512)}, r"q must have shape \[T, H, 512\]"),
        ({"q": zeros(2, 16, 512).half()}, "q must be a tensor of bfloat16"),
        *[({"q": zeros(2, heads, 512)}, "q must have from 8 to 128") for heads in (0, 12, 136)],
        ({"cache": None}, "cache must be a tensor"),
        ({"cache": zeros(9, 512).float()}, "cache must be a tensor of uint8 or bfloat16"),
        ({"cache": zeros(9, 1, 512)}, r"cache must have shape \[N, 512\]"),
        ({"cache": zeros(1, 64, 1, 656).byte()}, "cache must have shape"),
        ({"cache": PAGE[:, :48]}, "cache must have shape"),
        ({"cache": PAGE[:, ::2]}, "cache must have contiguous pages"),
        ({"cache": PAGE.expand(2, -1, -1, -1)}, "cache must have a page stride of at least"),
        ({"cache": PAGE.expand(2**24 + 1, -1, -1, -1)}, "cache must have from 0 to 16777216 pages"),
        ({"cache": zeros(1, 512).expand(2**30 + 1, -1)}, "cache must have dimensions from 0 to"),
        ({"extra_cache": PAGE.to("meta")}, "extra_cache must be on cpu"),
        ({"extra_cache": None}, "extra_cache must be a tensor"),
        ({"slots": None}, "give either slots or page_table"),
        ({"extra_page_table": ints(2, 3)}, "give either extra_slots or extra_page_table"),
        ({"slots": ints(3, 5)}, r"slots must have shape \[2, k\]"),
        ({"slots": ints(2, 1, 5)}, r"slots must have shape \[2, k\]"),
        ({"extra_slots": zeros(2, 5)}, "extra_slots must be a tensor of int32 or int64"),
        ({"lengths": ints(3)}, r"lengths must have shape \[2\]"),
        ({"extra_lengths": ints(2).long()}, "extra_lengths must be a tensor of int32"),
        ({"sink": zeros(64).float()}, r"sink must have shape \[16\]"),
        ({"sink": zeros(16)}, "sink must be a tensor of float32"),
        *[({"scale": scale}, "scale must be finite") for scale in (NAN, INF, 1e39, None)],
        ({"norm_eps": -1.0}, "norm_eps must be finite and not negative"),
        (TABLE | {"positions": None}, "positions must be given"),
        (TABLE | {"lengths": ints(2)}, "page_table must come without slots and lengths"),
        (TABLE | {"cache": zeros(9, 512)}, "cache must have pages for page_table"),
        (TABLE | {"page_table": ints(2, 3).long()}, "page_table must be a tensor of int32"),
        (TABLE | {"page_table": ints(3)}, r"page_table must have shape \[requests, pages\]"),
        (TABLE | {"ratio": 0}, "ratio must be an integer from 1 to"),
        (TABLE | {"window": 0}, "window must be an integer from 1 to"),
        (TABLE | {"requests": ints(3)}, r"requests must have shape \[2\]"),
        ({"window_slots": ints(2, 1)}, r"window_slots must have shape \[2\]"),
        ({"prepare_q": True, "positions": ints(2)}, "rope must have a row"),
        ({"unrotate": True, "rope": torch.ones(4, 64)}, "positions must be given"),
        ({"rope": torch.ones(4, 32)}, r"rope must have shape \[positions, 64\]"),
        ({"rope": zeros(4, 64)}, "rope must be a tensor of float32"),
        ({"unrotate": "yes"}, "unrotate must be one of False, True"),
        ({"return_lse": None}, "return_lse must be one of False, True"),
        ({"out": zeros(2, 8, 512)}, r"out must have shape \[2, 16, 512\]"),
        ({"out": zeros(2, 512, 16).mT}, "out must have contiguous rows"),
        ({"out": zeros(2, 16, 516)[..., :512]}, "out must have strides that are multiples of 8"),
        ({"out": zeros(2, 16, 520)[..., 1:513]}, "out must be aligned to 16 bytes"),
        ({"out": zeros(2, 1, 512).expand(-1, 16, -1)}, "out must not have overlapping"),
        ({"out": zeros(2, 16, 512).requires_grad_()}, "out must not require a gradient"),
        ({"out": zeros(2, 16, 512), "out_dtype": FP8}, "out_dtype, beside this out, must be"),
        ({"out_dtype": torch.float32}, "out_dtype must be one of"),
        ({"out_dtype": FP8, "return_fp8": True}, "return_fp8 must be False"),
        ({"out": fp8(groups=1)}, r"out must have shape \[2, 2, 4096\]"),
        ({"out": fp8(step=2)}, "out must have no gaps between its groups"),
        ({"out": fp8(global_scale=2.0)}, "out must be FP8 in blocks of"),
    ],
)
def test_a_bad_argument_is_named(changes, message):
    with pytest.raises(ValueError, match=f"^attention.sparse: {message}"):
        bs.attention.sparse(**random_problem(2, 16, (5, 5), "cpu") | changes)


def test_out_is_apart_from_the_inputs(device):
    problem = random_problem(2, 8, (5,), device, page_sizes=(None,))
    with pytest.raises(ValueError, match="out must not overlap q"):
        bs.attention.sparse(**problem, out=problem["q"])
    with pytest.raises(ValueError, match="out must not overlap cache"):
        bs.attention.sparse(**problem, out=problem["cache"][:16].view(2, 8, 512))
