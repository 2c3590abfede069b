"""Siblings share a launch in a compiled graph, and each stays a whole layer."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch.multiprocessing.reductions import StorageWeakRef

import blockscale as bs
from support.models import small_model

PRODUCTS = ("blockscale.linear.", "blockscale.grouped_linear.", "blockscale.multi_linear.")


@pytest.fixture(autouse=True)
def same_bits_in_every_launch(auto_device):
    with bs.options(batch_invariant=True):
        yield


def first_layer(device, format="nvfp4", **settings):
    settings = {
        "num_hidden_layers": 1,
        "attention_bias": False,
        "intermediate_size": 128,
    } | settings
    return bs.hf.quantize(small_model("llama", **settings).to(device), format).model.layers[0]


def launches(call, device):
    """The number of products that `call` compiles to. It must give its eager results."""
    counts = []

    def count(graph, inputs):
        counts.append(sum(graph.code.count(name) for name in PRODUCTS))
        return graph

    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=count)
    x = torch.randn(2, 3, 128, device=device)
    got = torch.compile(call, backend=backend, fullgraph=True)(x.clone())
    torch.testing.assert_close(got, call(x), rtol=0, atol=0)
    return sum(counts)


def compile_anew(call):
    """Without options, which threads would leave switched on for the process."""
    torch.compiler.reset()
    return torch.compile(call, backend="aot_eager")


def both(mlp):
    return lambda x: (mlp.gate_proj(x), mlp.up_proj(x))


def held_bytes(module):
    storages = (buffer.untyped_storage() for buffer in module.buffers())
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.mark.parametrize(
    ("format", "settings", "expected"),
    [
        ("nvfp4", {}, 1),
        ("mxfp4", {"num_key_value_heads": 2}, 1),
        ("fp8", {"num_key_value_heads": 2, "head_dim": 64}, 1),
        ("nvfp4", {"attention_bias": True}, 3),
    ],
)
def test_q_k_and_v_share_launches_and_no_memory_is_added(auto_device, format, settings, expected):
    a = first_layer(auto_device, format, **settings).self_attn
    assert launches(lambda x: (a.q_proj(x), a.k_proj(x), a.v_proj(x)), auto_device) == expected
    assert held_bytes(a) == sum(buffer.nbytes for buffer in a.buffers())


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_only_the_same_value_shares_a_launch(auto_device, mode):
    mlp = first_layer(auto_device).mlp
    gate, up = mlp.gate_proj, mlp.up_proj

    def call(x):
        results = [gate(x), up(x).mul_(2), up(x)]
        row = x[0]
        results += [gate(row)]
        x.add_(1)
        return [*results, up(row), gate(row), gate(x), up(x + 1)]

    with mode():
        assert launches(call, auto_device) == 6


def test_hooks_see_and_change_each_member_s_own_values(auto_device):
    mlp = first_layer(auto_device).mlp
    mlp.up_proj.register_forward_hook(lambda module, inputs, y: y * 3)
    assert launches(both(mlp), auto_device) == 1
    mlp.up_proj.register_forward_pre_hook(lambda module, inputs: inputs[0].mul_(2))
    assert launches(both(mlp), auto_device) == 2


@pytest.mark.parametrize("assign", [False, True])
def test_loaded_weights_keep_their_own_scales_and_stay_joined(auto_device, assign):
    mlp, source = (first_layer(auto_device).mlp for _ in range(2))
    state = source.state_dict()
    state["up_proj.weight_global_scale"] *= 4
    mlp.load_state_dict(state, assign=assign)
    torch.testing.assert_close(mlp.state_dict(), state, rtol=0, atol=0)
    assert launches(both(mlp), auto_device) == 1


def test_a_buffer_that_was_exchanged_is_the_one_multiplied(auto_device):
    mlp = first_layer(auto_device).mlp
    mlp.up_proj.packed = mlp.down_proj.packed
    assert launches(both(mlp), auto_device) == 2


def test_a_compiled_call_notices_a_later_exchange(auto_device):
    mlp, x = first_layer(auto_device).mlp, torch.randn(3, 128, device=auto_device)
    compiled = compile_anew(mlp)
    before = compiled(x)
    mlp.up_proj.packed, mlp.down_proj.packed = mlp.down_proj.packed, mlp.up_proj.packed
    assert torch.equal(compiled(x), mlp(x))
    assert not torch.equal(compiled(x), before)


@pytest.mark.parametrize("has_bias", [False, True])
def test_one_graph_serves_any_tokens_and_threads(auto_device, any_format, has_bias):
    a = first_layer(
        auto_device, any_format, attention_bias=has_bias, num_key_value_heads=2
    ).self_attn

    def call(x):
        return a.o_proj(a.q_proj(x)), a.k_proj(x), a.v_proj(x)

    compiled = compile_anew(call)
    xs = [torch.randn(n, 128, device=auto_device, requires_grad=True) for n in range(2, 10)]
    torch._dynamo.mark_dynamic(xs[0], 0)
    assert not any(y.requires_grad for y in compiled(xs[0]))
    with torch.compiler.set_stance("fail_on_recompile"), ThreadPoolExecutor(4) as pool:
        got = list(pool.map(compiled, xs))
    torch.testing.assert_close(got, [call(x) for x in xs], rtol=0, atol=0)


def test_moves_keep_the_join_and_free_what_they_leave(auto_device):
    mlp = first_layer("cpu").mlp.to(auto_device)
    address = mlp.up_proj.packed.data_ptr()
    assert mlp.half().to(auto_device).up_proj.packed.data_ptr() == address
    assert launches(both(mlp), auto_device) == 1
    stack = StorageWeakRef(mlp.up_proj.packed.untyped_storage())
    state, expected = mlp.state_dict(), mlp.gate_proj.packed.clone()
    torch.compiler.reset()
    mlp.up_proj.to("meta")
    gc.collect()
    assert stack.expired()
    assert torch.equal(mlp.gate_proj.packed, expected)
    mlp.up_proj.to_empty(device=auto_device)
    mlp.load_state_dict(state)
    assert launches(both(mlp), auto_device) == 1


def test_siblings_leave_their_stack_when_one_of_another_shape_returns(auto_device):
    a = first_layer("cpu", num_key_value_heads=2).self_attn.to(auto_device)
    state = a.state_dict()
    a.q_proj.to("meta")
    assert launches(lambda x: (a.k_proj(x), a.v_proj(x)), auto_device) == 1
    stack = StorageWeakRef(a.k_proj.packed.untyped_storage())
    torch.compiler.reset()
    a.load_state_dict(state, assign=True)
    gc.collect()
    assert stack.expired()
    assert launches(lambda x: (a.q_proj(x), a.k_proj(x), a.v_proj(x)), auto_device) == 1
    assert held_bytes(a) == sum(buffer.nbytes for buffer in a.buffers())


def test_a_copy_or_pickle_of_a_member_holds_only_that_member(auto_device):
    mlp, x = first_layer(auto_device).mlp, torch.randn(3, 128, device=auto_device)
    pickled = pickle.dumps(mlp.up_proj)
    assert b"_joining" not in pickled
    for layer in (pickle.loads(pickled), copy.deepcopy(mlp.up_proj)):
        assert torch.equal(layer(x), mlp.up_proj(x))
        assert held_bytes(layer) == mlp.up_proj.packed.nbytes
    gate = weakref.ref(mlp.gate_proj)
    del mlp.gate_proj
    assert gate() is None


def test_a_loaded_model_is_joined(auto_device, tmp_path):
    model = small_model("llama", num_hidden_layers=1)
    bs.hf.quantize(model, "nvfp4").save_pretrained(tmp_path)
    mlp = bs.hf.load(tmp_path, device_map=auto_device).model.layers[0].mlp
    assert launches(both(mlp), auto_device) == 1
