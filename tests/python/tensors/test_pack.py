import copy
import pickle

import pytest
import torch
from torch.utils import _pytree

import blockscale as bs
from support.common import (
    FP8_BLOCKS,
    INF,
    NAN,
    assert_equal,
    assert_same_bytes,
    randn,
    random_fp4,
    random_fp8,
    random_weight,
    scale_bytes,
    unit_fp4,
)


@pytest.mark.parametrize(
    "shape", [(1, 32), (232, 480), (3, 70, 96), (2, 2, 4, 64), (0, 64), (0, 8, 64), (4, 0)]
)
def test_unpack_returns_the_same_values(auto_device, format, shape):
    w = random_fp4(format, *shape, device=auto_device)
    scale_bytes(w).random_(0, 0x7F if format == "nvfp4" else 253)
    packed = bs.pack(w)
    assert packed.shape == shape
    assert_equal(bs.reference.dequantize(packed.unpack()), bs.reference.dequantize(w))


@pytest.mark.parametrize("gate_up", [None, "halves", "interleaved"])
@pytest.mark.parametrize("dimensions", [0, 1, 2])
def test_unpack_returns_ordinary_weights_byte_for_byte(auto_device, format, gate_up, dimensions):
    w = random_fp4(format, 3, 10, 64, device=auto_device)
    w = bs.QTensor(format, w.data, w.scales, torch.rand((3, 10)[:dimensions], device=auto_device))
    assert_same_bytes(bs.pack(w, gate_up=gate_up).unpack(), w)


@pytest.mark.parametrize(("n", "k"), [(256, 256), (320, 288), (1024, 4096)])
def test_packing_adds_under_three_percent(auto_device, any_format, n, k):
    w = random_weight(any_format, n, k, device=auto_device)
    assert bs.pack(w, input_format="fastest").nbytes == bs.pack(w, input_format="bf16").nbytes
    assert bs.pack(w).nbytes < 1.03 * (w.data.nbytes + w.scales.nbytes)


@pytest.mark.parametrize("input_format", ["nvfp4", "fastest"])
def test_spec_and_tensors_are_all_there_is(auto_device, any_format, input_format):
    packed = bs.pack(
        random_weight(any_format, 70, 64, device=auto_device), input_format=input_format
    )
    x = randn(3, 64, device=auto_device)
    assert all(t.is_contiguous() and not t.is_floating_point() for t in packed.tensors.values())
    rebuilt = bs.PackedWeight(packed.spec, {name: t.clone() for name, t in packed.tensors.items()})
    assert hash(rebuilt.spec) == hash(packed.spec)
    for other in (
        copy.copy(packed),
        copy.deepcopy(packed),
        rebuilt,
        _pytree.tree_map(torch.clone, packed),
        packed.to("cpu").to(auto_device),
    ):
        assert_equal(bs.linear(x, other), bs.linear(x, packed))


def test_an_experts_slices_are_complete(auto_device, format):
    first, second = (random_fp4(format, 3, 70, 96, device=auto_device) for _ in range(2))
    scale_bytes(second)[2, 0, 0] = 1
    packed, donor = bs.pack(first), bs.pack(second)
    for name, tensor in packed.tensors.items():
        tensor[0] = donor.tensors[name][2]
    assert_equal(
        packed.unpack().dequantize(), torch.cat([second[2:].dequantize(), first[1:].dequantize()])
    )
    one = bs.PackedWeight(packed.spec, {name: t[1] for name, t in packed.tensors.items()})
    x = randn(2, 96, device=auto_device)
    assert_equal(bs.linear(x, one), bs.linear(x, bs.pack(first[1])))


def test_out_is_refilled_in_place_whatever_it_held(auto_device, format):
    packed = bs.pack(random_fp4(format, 7, 96, device=auto_device), input_format="nvfp4")
    (tensor,) = packed.tensors.values()
    tensor.fill_(0xFF)
    w = random_fp4(format, 7, 96, device=auto_device)
    assert bs.pack(w, out=packed) is packed
    assert_equal([tensor], list(bs.pack(w).tensors.values()))
    assert packed.input_format == "nvfp4"


@pytest.mark.parametrize(
    ("format", "byte"), [("nvfp4", 0x7F), ("nvfp4", 0xFF), ("mxfp4", 253), ("mxfp4", 255)]
)
def test_a_bad_scale_is_named_and_out_is_kept(auto_device, format, byte):
    good, w = (random_fp4(format, 3, 70, 96, device=auto_device) for _ in range(2))
    packed = bs.pack(good)
    scale_bytes(w)[2, 65:, 1:] = byte
    with pytest.raises(ValueError, match=r"in row 65, block 1 of w\[2\]"):
        bs.pack(w, out=packed)
    assert_same_bytes(packed.unpack(), good)


@pytest.mark.parametrize("value", [NAN, INF])
def test_a_bad_global_scale_is_refused(auto_device, format, value):
    w = random_fp4(format, 8, 64, device=auto_device)
    w.global_scale[5] = value
    with pytest.raises(ValueError, match=r"global scales must be finite.* row 5"):
        bs.pack(w)


@pytest.mark.parametrize("value", [1.5, -2.0, INF])
def test_float32_mxfp4_scales_must_be_powers_of_two(auto_device, value):
    w = random_fp4("mxfp4", 2, 32, device=auto_device)
    w = bs.QTensor("mxfp4", w.data, torch.tensor([[1.0], [value]], device=auto_device))
    with pytest.raises(ValueError, match=f"powers of two, got {value}"):
        bs.pack(w)
    assert bs.linear(randn(32, device=auto_device), w).isnan().tolist() == [False, True]


def test_pickles_hold_no_packed_bytes_and_no_private_names(auto_device, format):
    w = random_fp4(format, 2, 8, 64, device=auto_device)
    packed = bs.pack(w, input_format="nvfp4", gate_up="halves")
    stored = pickle.dumps(packed)
    assert bytes(packed.tensors["bytes"][0].tolist()) not in stored
    assert b"blockscale._" not in stored
    assert pickle.loads(stored).spec == packed.spec
    assert_same_bytes(pickle.loads(stored).unpack(), w)


@pytest.mark.parametrize("gate_up", [None, "halves"])
@pytest.mark.parametrize("shape", [(70, 32), (3, 130, 480), (0, 8, 64), (4, 0)])
def test_mxfp4_for_fp8_unpacks_byte_for_byte(auto_device, gate_up, shape):
    w = random_fp4("mxfp4", *shape, device=auto_device)
    scale_bytes(w).random_(100, 115)
    packed = bs.pack(w, input_format="fp8", gate_up=gate_up)
    for each in (packed, pickle.loads(pickle.dumps(packed))):
        assert each.input_format == "fp8"
        assert_same_bytes(each.unpack(), w)


@pytest.mark.parametrize("block", FP8_BLOCKS)
@pytest.mark.parametrize("e8m0", [False, True])
@pytest.mark.parametrize("gate_up", [None, "halves"])
def test_fp8_unpacks_byte_for_byte_and_shares_no_memory(auto_device, block, e8m0, gate_up):
    w = random_fp8(3, 130, 144, device=auto_device, block=block, e8m0=e8m0)
    source = copy.deepcopy(w)
    packed = bs.pack(source, gate_up=gate_up)
    for q in (source, packed.unpack()):
        scale_bytes(q).zero_()
    assert (packed.shape, packed.input_format) == (w.shape, "fp8")
    assert all(len(tensor) == 3 for tensor in packed.tensors.values())
    assert_same_bytes(pickle.loads(pickle.dumps(packed)).unpack(), w)


@pytest.mark.parametrize("field", ["scales", "global_scale"])
def test_bad_fp8_scales_are_named_and_out_is_kept(auto_device, field):
    good, w = (random_fp8(3, 8, 64, device=auto_device) for _ in range(2))
    packed = bs.pack(good)
    getattr(w, field)[2, 5] = INF
    with pytest.raises(ValueError, match=r"scales must be finite.* at \[2, 5"):
        bs.pack(w, out=packed)
    assert_same_bytes(packed.unpack(), good)


def test_a_span_is_measured_row_by_row(auto_device):
    w = unit_fp4("mxfp4", 4, 64, auto_device)
    scale_bytes(w).copy_(torch.tensor([[0, 14], [252, 238], [127, 127], [100, 114]]))
    packed = bs.pack(w, input_format="fastest")
    assert packed.input_format == "fp8"
    assert_same_bytes(packed.unpack(), w)
    scale_bytes(w)[3, 0] = 99
    assert bs.pack(w, input_format="fastest").input_format == "bf16"
    with pytest.raises(ValueError, match=r"span more than 2\^14.* in row 3"):
        bs.pack(w, out=packed)


@pytest.mark.parametrize(("byte", "global_scale"), [(250, 1e30), (10, 1.1e-7)])
def test_a_row_factor_must_fit_float32(auto_device, byte, global_scale):
    w = unit_fp4("mxfp4", 1, 32, auto_device)
    w = bs.QTensor("mxfp4", w.data, scale_bytes(w).fill_(byte), global_scale)
    assert bs.pack(w, input_format="fastest").input_format == "bf16"


def test_fastest_keeps_the_input_format_of_out(auto_device):
    w = random_fp4("mxfp4", 8, 64, device=auto_device)
    assert bs.pack(w, input_format="fastest", out=bs.pack(w)).input_format == "bf16"
