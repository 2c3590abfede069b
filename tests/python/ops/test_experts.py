"""The Experts module."""

import copy
import io
import pickle

import pytest
import torch
from torch.utils import _pytree

import blockscale as bs
from support import DATA
from support.common import assert_equal, randn
from support.experts import MAIN_PAIRINGS, random_layer, random_routing
from support.shared_expert import packed, random_shared

main_pairings = pytest.mark.parametrize("pairing", MAIN_PAIRINGS, ids="-".join)


def make(pairing, device, layout="halves"):
    layer = random_layer(
        pairing, 3, 160, 96, device, layout, True, activation=bs.SwiGLU(7.0, 1.7, 1)
    )
    options = {"layout": layout, "input_format": pairing[1], "first_expert": 2, **layer.options}
    return layer, bs.Experts(layer.gate_up, layer.down, **options)


def inputs(device):
    return randn(9, 160, device=device), *random_routing(9, 6, 3, device)


@main_pairings
@pytest.mark.parametrize("layout", ["halves", "interleaved"])
def test_it_calls_moe_and_keeps_no_second_copy(auto_device, pairing, layout):
    (layer, experts), arguments = make(pairing, auto_device, layout), inputs(auto_device)
    expected = layer.moe(*arguments, first_expert=2, scale=1.5)
    assert_equal(experts(*arguments, scale=1.5), expected)
    wrapped = bs.Experts(*layer.packed, first_expert=2, **layer.options)
    assert_equal(wrapped(*arguments, scale=1.5), expected)
    stack, counts = arguments[0].view(3, 3, 160), torch.full((3,), 3, device=auto_device)
    assert_equal(experts.masked(stack, counts), layer.masked(stack, counts))
    held = [
        *_pytree.tree_leaves(layer.packed),
        layer.options["gate_up_bias"],
        layer.options["down_bias"],
    ]
    assert sum(t.nbytes for t in experts.buffers()) == sum(t.nbytes for t in held)


@main_pairings
def test_casts_copies_and_moves_change_nothing(auto_device, pairing):
    (_, experts), arguments = make(pairing, auto_device), inputs(auto_device)
    expected = experts(*arguments)
    assert b"blockscale._" not in pickle.dumps(experts)
    for other in (copy.deepcopy(experts), pickle.loads(pickle.dumps(experts)), experts):
        assert_equal(other.half().cpu().to(auto_device, torch.float64)(*arguments), expected)


@main_pairings
def test_the_state_dict_is_plain_and_loads_in_place(auto_device, pairing):
    (layer, source), (_, target) = make(pairing, auto_device), make(pairing, auto_device)
    buffer = io.BytesIO()
    torch.save(source.state_dict(), buffer)
    buffer.seek(0)
    state = torch.load(buffer)
    assert_equal(state["gate_up_proj.weight_data"], layer.gate_up.data.view(torch.uint8))
    assert_equal(state["down_proj.weight_global_scale"], layer.down.global_scale)
    addresses = [t.data_ptr() for t in target.buffers()]
    target.load_state_dict(state)
    assert [t.data_ptr() for t in target.buffers()] == addresses
    arguments = inputs(auto_device)
    assert_equal(target(*arguments), source(*arguments))
    for empty, assign in [
        (copy.deepcopy(source).to("meta"), True),
        (target.to("meta").to_empty(device=auto_device), False),
    ]:
        empty.load_state_dict(state, assign=assign)
        assert_equal(empty(*arguments), source(*arguments))


def with_shared(format, device):
    layer = random_layer(("mxfp4", "fp8"), 3, 160, 96, device)
    shared = random_shared(format, 160, 64, device)
    return layer, shared, bs.Experts(layer.gate_up, layer.down, input_format="fp8", shared=shared)


def test_it_packs_and_adds_a_shared_expert(auto_device, any_format):
    (layer, shared, experts), arguments = with_shared(any_format, auto_device), inputs(auto_device)
    shared = packed(shared, "bf16" if any_format == "nvfp4" else "fp8")
    assert_equal(experts(*arguments), layer.moe(*arguments, shared=shared))
    assert_equal(experts(*arguments, shared=None), layer.moe(*arguments))
    stack, counts = arguments[0].view(3, 3, 160), torch.full((3,), 3, device=auto_device)
    assert_equal(experts.masked(stack, counts), layer.masked(stack, counts))
    assert "shared_intermediate_size=64" in repr(experts)


def test_a_packed_shared_expert_keeps_its_bytes_and_formats():
    layer, shared, _ = with_shared("mxfp4", "cpu")
    shared = packed(shared, "bf16", "interleaved")
    experts = bs.Experts(layer.gate_up, layer.down, input_format="fp8", shared=shared)
    for held, given in zip(experts.shared, shared, strict=True):
        assert held.spec == given.spec
        assert held.tensors["bytes"] is given.tensors["bytes"]


def test_fastest_gives_bf16_to_shared_scales_that_fp8_cannot_hold():
    layer, shared, _ = with_shared("mxfp4", "cpu")
    shared[0].scales.view(torch.uint8)[0, 0] = 100
    experts = bs.Experts(layer.gate_up, layer.down, input_format="fastest", shared=shared)
    assert [w.input_format for w in (experts.gate_up, *experts.shared)] == ["fp8", "bf16", "fp8"]


def test_a_shared_expert_is_saved_copied_and_moved(auto_device, fp8_format):
    (_, shared, source), (*_, target) = (with_shared(fp8_format, auto_device) for _ in range(2))
    arguments, state = inputs(auto_device), source.state_dict()
    assert_equal(state["shared_gate_up_proj.weight_data"], shared[0].data.view(torch.uint8))
    assert_equal(state["shared_down_proj.weight_global_scale"], shared[1].global_scale)
    target.to("meta").to_empty(device=auto_device).load_state_dict(state)
    assert b"blockscale._" not in pickle.dumps(source)
    for other in (target, copy.deepcopy(source), pickle.loads(pickle.dumps(source))):
        assert_equal(other.half().cpu().to(auto_device)(*arguments), source(*arguments))
    with pytest.raises(RuntimeError, match=r"Missing key.*shared_down_proj"):
        target.load_state_dict({k: v for k, v in state.items() if "shared_down" not in k})


def test_it_compiles_whole_with_a_shared_expert():
    torch.compiler.reset()
    experts, arguments = with_shared("fp8", "cpu")[2], inputs("cpu")
    assert_equal(torch.compile(experts, fullgraph=True)(*arguments), experts(*arguments))


def test_a_state_of_another_shape_is_named():
    experts = make(("mxfp4", "bf16"), "cpu")[1]
    state = {key: value[:2] for key, value in experts.state_dict().items()}
    with pytest.raises(RuntimeError, match=r"down_proj.*must have shape \[3, 160\]"):
        experts.load_state_dict(state)


def test_a_stored_module_opens():
    stored = torch.load(DATA / "experts.pt", weights_only=False)
    experts = stored["module"]
    assert experts.shared is None
    assert_equal(experts.state_dict(), stored["state_dict"])
    torch.testing.assert_close(experts(*stored["inputs"]), stored["result"], rtol=0.02, atol=0.02)


def test_it_compiles_whole(auto_device):
    torch.compiler.reset()
    (_, experts), (x, *routing) = make(("fp8", "fp8"), auto_device), inputs(auto_device)
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
    for each in (x, bs.quantize_fp8(x)):
        assert_equal(compiled(each, *routing), experts(each, *routing))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"down": torch.ones(3, 160, 96)}, "down must be a QTensor"),
        ({"layout": "rows"}, "layout must be one of"),
        ({"activation": None}, "activation must be a SwiGLU"),
        ({"down_bias": torch.ones(160)}, r"down_bias must have shape \[3, 160\]"),
        ({"first_expert": 1.0}, "first_expert must be an integer"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    layer = make(("mxfp4", "bf16"), "cpu")[0]
    with pytest.raises(ValueError, match=f"^Experts: {message}"):
        bs.Experts(**{"gate_up": layer.gate_up, "down": layer.down, **changes})
