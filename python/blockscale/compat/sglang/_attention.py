"""DeepSeek-V4's attention on `bs.attention.sparse`, over SGLang's own caches and lists.

It takes the place of the backend's call of FlashMLA's decode kernel. Prefill goes the same way, as
it does under SGLang's context parallelism, so no cache is dequantized. Heads are not padded.
"""

import functools
from typing import Any

import torch
from sglang.kernels.ops.attention.dsv4.kv_layout import KVLayout
from sglang.srt.environ import envs
from sglang.srt.layers.attention.deepseek_v4_backend import DeepseekV4AttnBackend
from sglang.srt.runtime_context import get_memory
from torch import Tensor

import blockscale as bs
from blockscale.compat._engine_policy import why_not_in
from blockscale.compat._engine_probes import compare, random_values
from blockscale.compat.sglang._policy import was_given

_ENTRY_SIZE, _ROTARY_SIZE, _HEAD_STEP, _MOST_HEADS = 512, 64, 8, 128
_DATA_BYTES, _SCALE_BYTES = 576, 8  # of an entry
_PROBE_TOKENS, _PROBE_ERROR = 4, 0.01

_build_stock_backend = DeepseekV4AttnBackend.__init__


def _attend(
    *,
    q: Tensor,
    k_cache: Tensor,
    softmax_scale: float,
    indices: Tensor,
    topk_length: Tensor,
    attn_sink: Tensor,
    extra_k_cache: Tensor | None,
    extra_indices_in_kvcache: Tensor | None,
    extra_topk_length: Tensor | None,
    head_dim_v: int = _ENTRY_SIZE,
    is_fp8_kvcache: bool = True,
    block_table: None = None,
    cache_seqlens: None = None,
    tile_scheduler_metadata: Any = None,
) -> tuple[Tensor, None]:
    """Each token is a request of its own. SGLang does not read the second result, the lse."""
    extra: dict[str, Any] = {}
    if extra_k_cache is not None and extra_indices_in_kvcache is not None:
        extra["extra_cache"] = extra_k_cache.view(torch.uint8)
        extra["extra_slots"] = extra_indices_in_kvcache.squeeze(1)
        extra["extra_lengths"] = extra_topk_length
    out = bs.attention.sparse(
        q.squeeze(1),
        k_cache.view(torch.uint8),
        indices.squeeze(1),
        lengths=topk_length,
        sink=attn_sink,
        scale=softmax_scale,
        **extra,
    )
    return out.unsqueeze(1), None


@functools.wraps(_build_stock_backend)
def _build_backend(backend: Any, model_runner: Any, *arguments: Any, **options: Any) -> None:
    _build_stock_backend(backend, model_runner, *arguments, **options)
    if not hasattr(model_runner.model, "blockscale_has_attention"):
        return
    if not hasattr(backend, "_flash_mla_with_kvcache"):
        raise RuntimeError(
            "blockscale: the hook DeepseekV4AttnBackend._flash_mla_with_kvcache is missing; "
            "set BLOCKSCALE_V4=kernels, to leave attention with SGLang"
        )
    backend._flash_mla_with_kvcache = _attend
    backend._use_sparse_prefill = lambda *_, **__: False


def _why_not(layer: Any) -> str | None:
    if layer.is_dsv41:
        return "the plug-in does not replace V4.1's"
    if type(layer).__name__ != "MQALayer":
        return f"the model has a layer of its own, {type(layer).__name__}"
    heads, sizes = layer.n_local_heads, (layer.head_dim, layer.qk_rope_head_dim)
    if heads % _HEAD_STEP or heads > _MOST_HEADS or sizes != (_ENTRY_SIZE, _ROTARY_SIZE):
        return f"blockscale needs V4's heads, in multiples of {_HEAD_STEP} up to {_MOST_HEADS}"
    for backend in ("dsv4_attn_backend", "dsv4_prefill_backend"):
        if was_given(backend):
            return f"--{backend.replace('_', '-')} was given"
    dequantizes = envs.SGLANG_OPT_FLASHMLA_SPARSE_PREFILL
    if dequantizes.is_set() and dequantizes.get():
        return "SGLANG_OPT_FLASHMLA_SPARSE_PREFILL is set"
    if get_memory().enable_hisparse:
        return "--enable-hisparse was given"
    return why_not_in(layer.wq_b.params_dtype)


def take(layer: Any, model: Any) -> str | None:
    """A model's layers all get one answer, which its backend follows once it is built."""
    if why := _why_not(layer):
        return why
    layer._kernel_num_heads = lambda _: layer.n_local_heads
    model.blockscale_has_attention = True
    DeepseekV4AttnBackend.__init__ = _build_backend
    return None


def _filled_cache(pages: int, page_size: int, device: torch.device) -> Tensor:
    """With the stride that SGLang gives its pages."""
    layout = KVLayout.V4
    if layout.row_addressing(page_size) != (_DATA_BYTES, page_size * _DATA_BYTES, _SCALE_BYTES):
        raise ValueError("the engine lays out a page of its cache in another way")
    memory = torch.zeros(pages, layout.page_bytes(page_size), dtype=torch.uint8, device=device)
    cache = memory[:, : page_size * layout.bytes_per_token].view(pages, page_size, 1, -1)
    entries = random_values(pages * page_size, _ENTRY_SIZE, device=device).flip(0)
    bs.attention.write_cache(cache, entries.bfloat16(), torch.arange(len(entries), device=device))
    return cache


def check(layer: Any) -> None:
    """With a layer's heads, over caches with the pages of the window and of ratio 128."""
    device, heads = layer.attn_sink.device, layer._kernel_num_heads(_PROBE_TOKENS)
    window, compressed = _filled_cache(2, 256, device), _filled_cache(32, 2, device)
    q = random_values(_PROBE_TOKENS, heads, _ENTRY_SIZE, device=device).bfloat16()
    sink = random_values(heads, device=device)
    tokens = torch.arange(_PROBE_TOKENS, dtype=torch.int32, device=device)
    slots = tokens[:, None] + torch.arange(-1, 63, dtype=torch.int32, device=device)
    got, _ = _attend(
        q=q[:, None],
        k_cache=window.view(torch.float8_e4m3fn),
        softmax_scale=layer.softmax_scale,
        indices=7 * slots[:, None],
        topk_length=64 - tokens,
        attn_sink=sink,
        extra_k_cache=compressed.view(torch.float8_e4m3fn),
        extra_indices_in_kvcache=slots[:, None],
        extra_topk_length=9 * tokens,
    )
    expected = bs.reference.attention.sparse(
        q,
        window,
        7 * slots,
        lengths=64 - tokens,
        extra_cache=compressed,
        extra_slots=slots,
        extra_lengths=9 * tokens,
        sink=sink,
        scale=layer.softmax_scale,
    )
    compare(got[:, 0], expected, _PROBE_ERROR)
