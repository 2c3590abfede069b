"""The stand-in for DeepGEMM, called through vLLM's own wrappers."""

# ruff: noqa: I001
import vllm_support  # noqa: F401

import torch
from vllm.model_executor.layers.quantization.utils import fp8_utils
from vllm.model_executor.layers.sparse_attn_indexer import kv_cache_as_quant_view
from vllm.utils import deep_gemm as wrappers

import blockscale as bs
from blockscale.compat.vllm import _stand_in
from checkpoints import assert_close


def test_products():
    x, w = (
        bs.quantize_fp8(torch.randn(128, 256)),
        bs.quantize_fp8(torch.randn(192, 256), block=(128, 128)),
    )
    a, b = (
        (x.data, x.scales),
        fp8_utils.deepgemm_post_process_fp8_weight_block(w.data, w.scales, (128, 128), False),
    )
    stack, zeros = (b[0][None], b[1][None]), torch.zeros(128, dtype=torch.int32)
    results = torch.zeros(5, 128, 192, dtype=torch.bfloat16)
    wrappers.fp8_gemm_nt(a, b, results[0])
    wrappers.fp8_einsum(
        "bhr,hdr->bhd",
        (a[0][:, None], a[1][:, None]),
        stack,
        results[1, :, None],
        recipe=(1, 128, 128),
    )
    with wrappers.mk_alignment_scope(
        wrappers.get_theoretical_mk_alignment_for_contiguous_layout(6, 256)
    ):
        wrappers.m_grouped_fp8_gemm_nt_contiguous(a, stack, results[2], zeros)
    wrappers.fp8_m_grouped_gemm_nt_masked(
        (a[0][None], a[1][None]), stack, results[3:4], zeros[:1] + 128, 100
    )
    wrappers.m_grouped_fp8_gemm_nt_contiguous(
        a, stack, results[4], zeros[:1] + 128, use_psum_layout=True
    )
    for result in results:
        assert_close(result, bs.reference.linear(x, w))


def test_the_streams_mixing_product():
    mixes, squares = torch.zeros(2, 128, 24), torch.zeros(2, 128)
    wrappers.tf32_hc_prenorm_gemm(
        torch.ones(128, 64).bfloat16(), torch.ones(24, 64), mixes, squares, 2
    )
    assert (mixes.sum(0) == 64).all()
    assert (squares.sum(0) == 64).all()


def test_logits():
    zeros = torch.zeros(4, dtype=torch.int32)
    q, weights = torch.ones(4, 64, 128).to(torch.float8_e4m3fn), torch.ones(4, 64)
    keys = q[0], torch.arange(64.0)
    logits = wrappers.fp8_fp4_mqa_logits((q, None), keys, weights, zeros[:4] + 5, zeros[:4] + 8, 3)
    assert logits.tolist() == [[5 * 8192, 6 * 8192, 7 * 8192]] * 4

    cache, lengths = bs.indexer.new_cache(1), zeros[None, :4] + 2
    bs.indexer.write_cache(cache, torch.ones(2, 128), torch.arange(2))
    schedule = wrappers.get_paged_mqa_logits_metadata(lengths, 64, 132)
    logits = wrappers.fp8_fp4_paged_mqa_logits(
        (q[None], None), cache, weights, lengths, zeros[None, :1], schedule, max_model_len=64
    )
    assert (logits[:, :2] == 8192).all()


def test_v41s_decode_stays_with_the_stand_in(monkeypatch):
    """Its layers of ratio 2 have 32 keys in a block, and pages lie among those of other layers."""
    monkeypatch.setattr(_stand_in, "_BUNDLED", "no_such_module")
    pool = torch.zeros(3, 9000 * 16, dtype=torch.uint8)
    cache = pool[:, 576:][:, : 32 * 132].unflatten(1, (32, 132))
    bs.indexer.write_cache(cache, torch.ones(64, 128), torch.arange(32, 96))
    q, lengths = torch.ones(1, 2, 32, 128).to(torch.float8_e4m3fn), torch.tensor([[39, 40]]).int()
    scales, weights = wrappers.mqa_logits_mx_inputs(q, None, torch.ones(2, 32), torch.float32)
    logits = wrappers.fp8_fp4_paged_mqa_logits(
        (q, scales),
        kv_cache_as_quant_view(cache, 128, False),
        weights,
        lengths,
        torch.tensor([[2, 1, 0]]).int(),
        wrappers.get_paged_mqa_logits_metadata(lengths, 32, 132, indices=None),
        max_model_len=4096,
        indices=None,
    )
    assert (logits[:, :39] == 4096).all()
    assert logits[1, 39] == 4096
