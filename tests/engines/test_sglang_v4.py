"""V4's hyper-connections, attention and top-k, as SGLang's own model and backend call them."""

from sglang_support import load_model, worker

# isort: split
import contextlib
import logging
from unittest import mock

import pytest
import torch
from sglang.kernels.ops.layernorm import mhc
from sglang.srt import batch_invariant_ops
from sglang.srt.layers.attention.dsv4 import indexer
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.models import deepseek_v4
from sglang.srt.models.deepseek_common.amd import deepseek_v4_fused_mhc
from sglang.test.kernels.deepseek_v4.k_cache_reference import (
    quant_to_nope_fp8_rope_bf16_pack_triton,
)

import blockscale as bs
from checkpoints import assert_close
from sglang_v4_runner import CONTEXT, PAGE, REQUESTS, make_backend, make_batch
from tiny_models import TINY_V4, rows, write_v4

TOP_K = 512  # the least that SGLang takes
DECODE, PREFILL = ((700, 2), (1, 1)), ((509, 0), (9, 6))


@pytest.fixture(scope="module")
def v4(tmp_path_factory):
    return write_v4(tmp_path_factory.mktemp("v4") / "model", top_k=TOP_K, mtp_layers=1)


@pytest.fixture(autouse=True)
def _options():
    torch.manual_seed(0)
    with bs.options(batch_invariant=False), torch.no_grad():
        yield


@contextlib.contextmanager
def serving(folder, **options):
    with worker(folder, **options) as arguments:
        model = load_model(arguments)
        backend = make_backend(arguments, model)
        with forward_context(ForwardContext(attn_backend=backend)):
            yield model, backend


def start_step(backend, cached, new):
    """The compressors' plans and the top-k's would need SGLang's compiled kernels."""
    batch, requests = make_batch(backend, cached, new)
    module = "sglang.srt.layers.attention.deepseek_v4_backend"
    with (
        mock.patch(f"{module}.create_paged_compressor_data"),
        mock.patch(f"{module}.PagedIndexerMetadata"),
    ):
        backend.init_forward_metadata(batch)
    return batch, requests


def sublayer(x, *_, **__):
    return x.flip(1).sin()


def forward_by_sglangs_formulas(model, ids):
    streams = mhc.hc_broadcast(model.embed_tokens(ids), 4)
    for layer in model.layers:
        for name, norm in ("attn", layer.input_layernorm), ("ffn", layer.post_attention_layernorm):
            weights = [getattr(layer, f"hc_{name}_{part}") for part in ("fn", "scale", "base")]
            post, comb, x = mhc._mhc_pre_torch(streams, *weights, 1e-6, 1e-6, 1e-6, 2.0, 20)
            streams = mhc._mhc_post_torch(sublayer(norm.forward_native(x)), streams, post, comb)
    head = model.hc_head_fn, model.hc_head_scale, model.hc_head_base
    return deepseek_v4.hc_head_torch(streams, *head, norm_eps=1e-6, hc_eps=1e-6)


@pytest.mark.parametrize("is_fused", [True, False])
def test_the_models_forward_mixes_the_streams_as_sglangs_formulas_do(v4, monkeypatch, is_fused):
    monkeypatch.setenv("SGLANG_OPT_FUSE_MHC_POST_PRE", str(int(is_fused)))
    with serving(v4) as (whole, backend):
        model = whole.model
        for layer in model.layers:
            layer.self_attn.forward = layer.mlp.forward = sublayer
        model.norm.forward = lambda x: x
        batch, _ = start_step(backend, *PREFILL)
        monkeypatch.setattr(bs.hyper, "post_pre", mock.Mock(wraps=bs.hyper.post_pre))
        got, _ = model(batch.input_ids, batch.positions, batch, None)
        expected = forward_by_sglangs_formulas(model, batch.input_ids)
    assert bs.hyper.post_pre.call_count == is_fused * (2 * TINY_V4.layers - 1)
    assert_close(got, expected.double())


def fuse(layer, fn, tokens):
    streams = torch.randn(tokens, 4, TINY_V4.hidden).bfloat16()
    gates = torch.rand(tokens, 4), torch.rand(tokens, 4, 4)
    weights = fn, layer.hc_ffn_scale, layer.hc_ffn_base
    numbers = 4, 1e-6, 1e-6, 2.0, 20, layer.input_layernorm.weight.data, 1e-6
    return streams[:, 0].clone(), streams, *gates, *weights, *numbers


def test_the_fused_call_compiles_takes_idle_ranks_and_leaves_other_models_alone(v4):
    with worker(v4) as arguments:
        layer = load_model(arguments).model.layers[0]
    call = deepseek_v4_fused_mhc.apply_mhc_post_pre_boundary
    given = fuse(layer, layer.hc_ffn_fn, 3)
    got = torch.compile(call, backend="aot_eager", fullgraph=True)(*given, fn_transpose=True)
    assert all(map(torch.equal, got[:4], call(*given, fn_transpose=True)[:4]))
    idle = call(*fuse(layer, layer.hc_ffn_fn, 0), fn_transpose=True)
    assert [each.shape[1:] for each in idle[:4]] == [each.shape[1:] for each in got[:4]]
    with mock.patch.object(deepseek_v4_fused_mhc, "try_mhc_fused_post_pre_boundary") as stock:
        assert call(*fuse(layer, layer.hc_ffn_fn.clone(), 3), fn_transpose=True) is stock()


def fill_cache(backend, layer, ratio):
    """With entries that its format holds exactly, by request and position. Ratio 1 is the window.

    SGLang's writer is slow in Triton's interpreter, so it writes only each request's first two.
    """
    pool, size = backend.token_to_kv_pool, PAGE // ratio
    write = pool.set_swa_key_buffer_radix if ratio == 1 else pool.set_extra_key_buffer
    pages = (pool.get_swa_key_buffer_radix if ratio == 1 else pool.get_extra_key_buffer)(layer)
    slots = backend.req_to_token[:REQUESTS, :CONTEXT:ratio].long() // ratio
    entries = (torch.randint(-8, 9, (*slots.shape, 512)) / 4).bfloat16()
    cache = pages.view(torch.uint8)[:, : size * 584].unflatten(1, (size, 584))
    bs.attention.write_cache(cache, entries[:, 2:].flatten(0, 1), slots[:, 2:].flatten())
    packed = quant_to_nope_fp8_rope_bf16_pack_triton(entries[:, :2].flatten(0, 1))
    write(layer, slots[:, :2].flatten(), packed)
    return entries.double()


def attend_plainly(q, entries, sink):
    logits = torch.cat([q.double() @ entries.T * 512**-0.5, sink.double()[:, None]], 1)
    return logits.softmax(1)[:, :-1] @ entries


class Attended(Exception):
    """Ends a layer's forward where SGLang's compiled kernels would go on."""


def attend_in_layer(attention, backend, batch, q):
    """What the layer's own forward gets from the backend for these prepared queries."""
    forward = backend.forward

    def prepare(x, positions, batch, backend, q_out, **_):
        return q if q_out is None else q_out.copy_(q), None

    def record(**arguments):
        raise Attended(forward(**arguments))

    with (
        mock.patch.object(attention, "_forward_prepare", prepare),
        mock.patch.object(backend, "forward", record),
        pytest.raises(Attended) as ended,
    ):
        attention(torch.zeros(len(q), TINY_V4.hidden).bfloat16(), batch.positions, batch)
    return ended.value.args[0]


@pytest.mark.parametrize("step", [DECODE, PREFILL], ids=["decode", "prefill"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_attention_reads_sglangs_caches_by_its_lists_without_padded_heads(v4, step, ranks):
    """Under deterministic inference, so that the lists of ratio 4 are our top-k's."""
    heads = TINY_V4.heads // ranks
    with serving(v4, enable_deterministic_inference=True) as (model, backend):
        batch, requests = start_step(backend, *step)
        lists = backend.forward_metadata.core_attn_metadata
        indexer.topk_transform_paged(
            torch.randn(len(requests), CONTEXT // 4),
            lists.c4_topk_lengths_raw,
            lists.page_table,
            lists.c4_sparse_page_indices,
            64,
            lists.c4_sparse_raw_indices,
        )
        for number, ratio in enumerate((0, 4, 128), 1):
            attention = model.model.layers[number].self_attn
            attention.attn_tp_size, attention.attn_tp_rank = ranks, ranks - 1
            attention.n_local_heads, attention._attn_sink_local = heads, None
            attention.attn_sink.normal_(3)
            window = fill_cache(backend, number, 1)
            compressed = fill_cache(backend, number, ratio) if ratio else window[:, :0]
            q = torch.randn(len(requests), heads, 512).bfloat16()
            got = attend_in_layer(attention, backend, batch, q)
            assert got.shape == q.shape
            for token, (request, end) in enumerate(zip(requests, batch.positions + 1, strict=True)):
                seen = window[request, :end][-128:], compressed[request, : ratio and end // ratio]
                sink = attention.attn_sink[-heads:]
                assert_close(got[token], attend_plainly(q[token], torch.cat(seen), sink))


def test_deterministic_v4_starts_and_selects_what_sglangs_reference_does_in_order(v4, caplog):
    with (
        caplog.at_level(logging.INFO, "sglang.blockscale"),
        worker(v4, enable_deterministic_inference=True) as arguments,
    ):
        model = load_model(arguments)
    assert ("indexer top-k", "blockscale") in [row[:2] for row in rows(model)]
    assert "batch-invariant. Checked against the reference: hyper-" in caplog.text
    assert model.model.layers[2].self_attn.indexer.blockscale_check == "passed"
    lengths = torch.tensor([0, 7, TOP_K, TOP_K + 1, 1900], dtype=torch.int32)
    scores = torch.randn(5, 2048)[:, :1920]
    scores[:3] = torch.nan  # which SGLang does not compute
    table = torch.randperm(5 * 30).int().view(5, 30)
    got, expected = torch.empty(2, 2, 5, TOP_K, dtype=torch.int32)
    indexer.topk_transform_paged_v2(scores, lengths, table, got[0], 64, None, got[1])
    indexer.topk_transform_pytorch_vectorized(scores, lengths, table, expected[0], 64, expected[1])
    order = expected[1].where(expected[1] >= 0, 2048).argsort(1)
    assert torch.equal(got, expected.gather(2, order.expand(2, -1, -1)))


def test_the_drafter_is_ours_and_is_checked_without_sglangs_invariant_operators(v4, monkeypatch):
    seen, reference = [], bs.reference.hyper.post

    def record(*arguments):
        seen.append(batch_invariant_ops.is_batch_invariant_mode_enabled())
        return reference(*arguments)

    monkeypatch.setattr(bs.reference.hyper, "post", record)
    with worker(v4, enable_deterministic_inference=True) as arguments:
        batch_invariant_ops.enable_batch_invariant_mode()
        try:
            drafter = load_model(arguments, is_draft=True)
            assert batch_invariant_ops.is_batch_invariant_mode_enabled()
        finally:
            batch_invariant_ops.disable_batch_invariant_mode()
    assert seen == [False, False]
    ours = {row[0] for row in rows(drafter) if row[1] == "blockscale"}
    assert {"hyper-connections", "sparse attention"} <= ours
    model, streams = drafter.model, torch.randn(3, 4, TINY_V4.hidden).bfloat16()
    given = streams, model.hc_head_fn, model.hc_head_scale, model.hc_head_base
    assert_close(model.hc_head(*given), type(model).hc_head(model, *given).double())


@pytest.mark.parametrize(
    ("server", "variables", "what", "why"),
    [
        ({}, {}, "indexer top-k", "runs when batch-invariant"),
        ({}, {"BLOCKSCALE_V4": "kernels"}, "sparse attention", "BLOCKSCALE_V4 is kernels"),
        ({}, {"SGLANG_OPT_USE_FLASHINFER_MHC": "1"}, "hyper-connections", "FLASHINFER_MHC is set"),
        ({"dsv4_attn_backend": "flashmla"}, {}, "sparse attention", "-attn-backend was given"),
        (
            {"dsa_topk_backend": "torch", "enable_deterministic_inference": True},
            {},
            "indexer top-k",
            "--dsa-topk-backend was given",
        ),
    ],
)
def test_a_part_stays_with_sglang_for_a_reason(v4, monkeypatch, server, variables, what, why):
    monkeypatch.setattr(deepseek_v4.DeepseekV4ForCausalLM, "_prewarm_mhc_kernels", lambda _: None)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with serving(v4, **server) as (model, backend):
        ((_, runner, reason),) = [row for row in rows(model) if row[0] == what]
    assert runner == "SGLang"
    assert why in reason
    layer = model.model.layers[0]
    functions = {
        "indexer top-k": indexer.topk_transform_paged_v2,
        "sparse attention": backend._use_sparse_prefill,
        "hyper-connections": layer.hc_post,
    }
    assert functions[what].__globals__["__name__"].startswith("sglang.")


def test_deterministic_v4_is_refused_with_flashmla(v4):
    with (
        worker(v4, enable_deterministic_inference=True, dsv4_attn_backend="flashmla") as arguments,
        pytest.raises(ValueError, match="only with our attention, but --dsv4-attn-backend"),
    ):
        load_model(arguments)


def test_a_changed_hook_stops_only_v4_and_is_named(v4, llama, monkeypatch):
    monkeypatch.setattr(deepseek_v4.MQALayer, "_kernel_num_heads", lambda self, batch: 64)
    with worker(llama) as arguments:
        load_model(arguments)
    message = r"_kernel_num_heads takes \(self, batch\).*BLOCKSCALE_V4=kernels"
    with worker(v4) as arguments, pytest.raises(RuntimeError, match=message):
        load_model(arguments)


@pytest.mark.parametrize(
    ("module", "name", "what"),
    [
        (bs.hyper, "post", "hyper-connections"),
        (bs.attention, "sparse", "sparse attention"),
    ],
)
def test_a_wrong_result_stops_the_load(v4, monkeypatch, module, name, what):
    right = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *given, **options: right(*given, **options).flip(1))
    with worker(v4) as arguments, pytest.raises(RuntimeError, match=f"check of {what} against"):
        load_model(arguments)
