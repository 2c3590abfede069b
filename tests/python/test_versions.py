"""Autograd learns of every tensor that a call writes."""

import pytest
import torch

import blockscale as bs
from blockscale import indexer
from support.calls import EXPERTS, SIZE, TOKENS, Operands
from support.common import FP8

ROWS, STACK = (TOKENS, SIZE), (EXPERTS, TOKENS, SIZE)
BF16, FLOAT, INT = torch.bfloat16, torch.float32, torch.int32


def top_k_slots(o, t):
    indexer.top_k(o.logits, o.ends, 8, block_table=o.table, slots_out=t)


# The shape and type of a tensor, and a call that writes it.
WRITES = {
    "linear": (ROWS, BF16, lambda o, t: bs.linear(o.x, o.w, out=t)),
    "linear-3d": (STACK, BF16, lambda o, t: bs.linear(o.stack, o.w, out=t)),
    "batched_linear": (
        STACK,
        BF16,
        lambda o, t: bs.batched_linear(o.stack.transpose(0, 1), o.down, out=t.transpose(0, 1)),
    ),
    "masked_linear": (STACK, BF16, lambda o, t: bs.masked_linear(o.stack, o.down, o.counts, out=t)),
    "grouped_linear": (
        ROWS,
        BF16,
        lambda o, t: bs.grouped_linear(o.x, o.down, o.numbers(EXPERTS + 1, 0), out=t),
    ),
    "indexed_linear": (
        ROWS,
        BF16,
        lambda o, t: bs.indexed_linear(o.x, o.down, o.numbers(TOKENS, 0), out=t),
    ),
    "padded_linear": (
        ROWS,
        BF16,
        lambda o, t: bs.padded_linear(o.x, o.down, o.numbers(EXPERTS, 0), zeros="all", out=t),
    ),
    "moe": (ROWS, BF16, lambda o, t: bs.moe(o.x, *o.experts, *o.routing, out=t)),
    "moe-workspace": (
        (1 << 16,),
        FLOAT,
        lambda o, t: bs.moe(o.x, *o.experts, *o.routing, workspace=t),
    ),
    "masked_moe": (STACK, BF16, lambda o, t: bs.masked_moe(o.stack, *o.experts, o.counts, out=t)),
    "prenorm_linear": ((TOKENS, 8), FLOAT, lambda o, t: bs.prenorm_linear(o.x, o.mixer, out=t)),
    "prenorm_linear-squares": (
        (TOKENS,),
        FLOAT,
        lambda o, t: bs.prenorm_linear(o.x, o.mixer, squares_out=t),
    ),
    "hyper.post": ((TOKENS, 4, SIZE), BF16, lambda o, t: bs.hyper.post(*o.update, out=t)),
    "hyper.post_pre": (
        (TOKENS, 4, SIZE),
        BF16,
        lambda o, t: bs.hyper.post_pre(*o.update, *o.hyper_mixer, out=t),
    ),
    "attention.sparse": (
        (TOKENS, 8, 512),
        BF16,
        lambda o, t: bs.attention.sparse(**o.attention, out=t),
    ),
    "attention.sparse-fp8": (
        (TOKENS, 1, 32),
        FLOAT,
        lambda o, t: bs.attention.sparse(
            **o.attention, out=bs.QTensor("fp8", o.zeros(TOKENS, 1, 4096, dtype=FP8), t)
        ),
    ),
    "rmsnorm-fp8": (ROWS, BF16, lambda o, t: bs.rmsnorm_quantize_fp8(o.x, None, residual=t)),
    "rmsnorm-nvfp4": (ROWS, BF16, lambda o, t: bs.rmsnorm_quantize_nvfp4(o.x, None, residual=t)),
    "write_cache": (
        (1, 64, 1, 132),
        torch.uint8,
        lambda o, t: indexer.write_cache(t, o.x[:1], o.ends[:1]),
    ),
    "paged_logits": ((TOKENS, 64), FLOAT, lambda o, t: indexer.paged_logits(*o.paged, 64, out=t)),
    "logits": ((TOKENS, 64), FLOAT, lambda o, t: indexer.logits(*o.unpaged, out=t)),
    "top_k": ((TOKENS, 8), INT, lambda o, t: indexer.top_k(o.logits, o.ends, 8, out=t)),
    "top_k-slots": ((TOKENS, 8), INT, top_k_slots),
    "paged_select": ((TOKENS, 8), INT, lambda o, t: indexer.paged_select(*o.paged, 64, 8, out=t)),
    "paged_select-slots": (
        (TOKENS, 8),
        INT,
        lambda o, t: indexer.paged_select(*o.paged, 64, 8, slots_out=t),
    ),
    "select": ((TOKENS, 8), INT, lambda o, t: indexer.select(*o.unpaged, 8, out=t)),
}


def loss_that_saves(tensor):
    return (torch.ones((), device=tensor.device, requires_grad=True) * tensor).sum()


def assert_refused_after(write, tensor):
    loss = loss_that_saves(tensor)
    write()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("name", WRITES)
def test_autograd_refuses_overwritten_values(auto_device, name):
    shape, dtype, write = WRITES[name]
    operands = Operands(auto_device)
    tensor = operands.zeros(*shape, dtype=dtype)
    assert_refused_after(lambda: write(operands, tensor), tensor)


def test_refilling_a_packed_weight_counts_too(auto_device, any_format):
    w = getattr(bs, f"quantize_{any_format}")(Operands(auto_device).x)
    packed = bs.pack(w)
    for tensor in packed.tensors.values():
        assert_refused_after(lambda: bs.pack(w, out=packed), tensor)


def test_a_compiled_call_counts_too(auto_device):
    torch.compiler.reset()
    operands = Operands(auto_device)
    out = operands.zeros(*ROWS)
    compiled = torch.compile(WRITES["linear"][2], fullgraph=True, backend="aot_eager")
    compiled(operands, out)
    assert_refused_after(lambda: compiled(operands, out), out)


def test_inputs_and_a_refused_call_s_out_keep_their_versions(auto_device):
    operands = Operands(auto_device)
    x, out = operands.x, operands.zeros(*ROWS)
    versions = x._version, out._version
    bs.linear(x, operands.w, alpha=2.0)
    with pytest.raises(ValueError, match="out must not overlap bias"):
        bs.linear(x, operands.w, bias=out[0], out=out)
    assert (x._version, out._version) == versions


def test_inference_tensors_have_no_version_and_are_written_all_the_same(auto_device):
    operands = Operands(auto_device)
    with torch.inference_mode():
        out = operands.zeros(*ROWS)
        bs.linear(operands.x, operands.w, out=out)
    assert torch.equal(out, bs.linear(operands.x, operands.w))
