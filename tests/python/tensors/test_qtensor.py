import pickle

import pytest
import torch
from torch.utils import _pytree

import blockscale as bs
from support.common import assert_equal, assert_same_bytes, randn, random_fp4, scale_bytes


def random_fp8(*shape, block, device):
    data = randn(*shape, device=device).to(torch.float8_e4m3fn)
    scales = torch.rand(
        *shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1]), device=device
    )
    return bs.QTensor("fp8", data, scales, block=block)


def test_a_value_is_code_times_scale_times_global_scale(device):
    data = torch.tensor([[0x21, 0xF7] * 4 + [0x05] * 8], dtype=torch.uint8, device=device)
    q = bs.QTensor("nvfp4", data, data.new_tensor([[0x40, 0x30]]), 10.0)
    assert q.shape == (1, 32)
    assert q.dequantize().tolist() == [[10, 20, 120, -120] * 4 + [15, 0] * 8]
    assert q.dequantize(torch.bfloat16).dtype == torch.bfloat16


def test_fp8_blocks_may_be_ragged(device):
    data = torch.ones(130, 192, device=device).to(torch.float8_e4m3fn)
    q = bs.QTensor("fp8", data, torch.tensor([[1.0, 2], [3, 4]], device=device), block=(128, 128))
    assert q.dequantize()[[0, 127, 128, 129], [127, 128, 0, 191]].tolist() == [1, 2, 3, 4]


def test_other_types_mean_the_same(device, format):
    q, x = random_fp4(format, 5, 64, device=device), randn(2, 64, device=device)
    scales = [scale_bytes(q), q.scales.float() if format == "mxfp4" else q.scales]
    for data_type, scale in zip([torch.int8, torch.float4_e2m1fn_x2], scales, strict=True):
        other = bs.QTensor(format, q.data.view(data_type), scale, q.global_scale)
        assert_equal(other.dequantize(), q.dequantize())
        assert_equal(bs.linear(x, other), bs.linear(x, q))
        assert_same_bytes(bs.pack(other).unpack(), q)


INDICES = [
    1,
    slice(1, None),
    (0, 2),
    (slice(None), slice(0, 6, 2)),
    [2, 0],
    (..., 1, slice(None)),
    None,
    torch.tensor([True, False, True]),
    (torch.tensor([0, 2]), torch.tensor([5, 1])),
    (1, ...),
    (None, -1),
]


@pytest.mark.parametrize("index", INDICES, ids=str)
@pytest.mark.parametrize("dimensions", [None, 0, 1, 2])
def test_indexing_commutes_with_dequantizing(auto_device, format, index, dimensions):
    q = random_fp4(format, 3, 6, 64, device=auto_device)
    scale = None if dimensions is None else torch.rand((3, 6)[:dimensions], device=auto_device)
    q = bs.QTensor(format, q.data, q.scales, scale)
    assert_equal(q[index].dequantize(), q.dequantize()[index])


def test_tall_blocks_are_sliced_whole(auto_device):
    q = random_fp8(2, 300, 192, block=(128, 128), device=auto_device)
    for index in (1, (0, slice(128, None)), (slice(None), slice(128))):
        assert_equal(q[index].dequantize(), q.dequantize()[index])
    for index in ((0, 5), (0, slice(64, None)), (0, slice(100))):
        with pytest.raises(ValueError, match="whole blocks of 128"):
            q[index]


def test_cat_keeps_each_global_scale(auto_device, format):
    first, second, third = (
        random_fp4(format, 2, rows, 64, device=auto_device) for rows in (3, 1, 4)
    )
    parts = [
        first,
        bs.QTensor(format, second.data, second.scales, 0.3),
        bs.QTensor(format, third.data, third.scales),
    ]
    assert_equal(
        bs.QTensor.cat(parts).dequantize(), torch.cat([part.dequantize() for part in parts], 1)
    )


def test_cat_never_splits_a_block(auto_device):
    parts = [random_fp8(rows, 64, block=(32, 32), device=auto_device) for rows in (64, 40)]
    assert_equal(
        bs.QTensor.cat(parts).dequantize(), torch.cat([part.dequantize() for part in parts])
    )
    with pytest.raises(ValueError, match="whole block"):
        bs.QTensor.cat(parts[::-1])


def test_it_is_a_pytree_of_tensors_and_moves(auto_device, format):
    for q in (random_fp4(format, 3, 64, device="cpu"), bs.quantize_mxfp4(torch.randn(3, 64))):
        assert_same_bytes(_pytree.tree_map(torch.clone, q), q)
        assert q.to(auto_device).device.type == auto_device
        assert_same_bytes(q.to(auto_device), q)


def test_it_survives_plain_pickle(auto_device, format):
    for q in (
        random_fp4(format, 3, 64, device=auto_device),
        random_fp8(3, 64, block=(32, 32), device=auto_device),
    ):
        assert_same_bytes(pickle.loads(pickle.dumps(q)), q)
