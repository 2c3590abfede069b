"""DeepSeek-V4's hyper-connections on `bs.hyper`.

A layer calls its own methods for a lone pre or post, and a function that other models share for
both at once. That function knows our layers by a mark on their mixing weights.
"""

import functools
from typing import Any

from sglang.srt.environ import envs
from sglang.srt.models import deepseek_v4_boundary as boundary
from sglang.srt.models.deepseek_common.amd import deepseek_v4_fused_mhc as fused
from sglang.srt.runtime_context import get_spec
from torch import Tensor

import blockscale as bs
from blockscale.compat._engine_policy import why_not_in
from blockscale.compat._engine_probes import compare, random_values
from blockscale.compat.sglang._policy import why_not_in_this_server

_STREAMS, _COLUMN_STEP, _POST_FACTOR = 4, 64, 2.0
_CHOICES = (
    envs.SGLANG_OPT_USE_FLASHINFER_MHC,
    envs.SGLANG_OPT_USE_TILELANG_MHC_PRE,
    envs.SGLANG_OPT_USE_TILELANG_MHC_POST,
)
_PROBE_TOKENS, _PROBE_ERROR = 8, 0.01

_stock_post_pre = fused.apply_mhc_post_pre_boundary


def _settings(layer: Any) -> dict[str, Any]:
    return {
        "iterations": layer.hc_sinkhorn_iters,
        "eps": layer.hc_eps,
        "norm_eps": layer.rms_norm_eps,
    }


def _pre(
    layer: Any,
    x: Tensor,
    hc_fn: Tensor,
    hc_scale: Tensor,
    hc_base: Tensor,
    norm: Any = None,
    forward_batch: Any = None,
) -> tuple[Any, ...]:
    """The last result says whether x is normalized."""
    weights, gain = (hc_fn, hc_scale, hc_base), None if norm is None else norm.weight
    collapsed = bs.hyper.pre(
        x, *weights, norm_weight=gain, constant_weights=True, **_settings(layer)
    )
    return (*collapsed, norm is not None)


def _post(x: Tensor, residual: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    """Never in place: to capture a layer's output, SGLang applies one post twice."""
    return bs.hyper.post(x, residual, post, comb)


def _post_pre(
    y: Tensor,
    streams: Tensor,
    post: Tensor,
    comb: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    hc_mult: int,
    rms_eps: float,
    hc_eps: float,
    hc_post_mult: float,
    iterations: int,
    norm_weight: Tensor | None,
    norm_eps: float | None,
    *,
    fn_transpose: bool,  # which only AMD's kernels read
) -> tuple[Any, ...]:
    """V4's norms all have one epsilon."""
    results = bs.hyper.post_pre(
        *(y, streams, post, comb, fn, scale, base),
        norm_weight=norm_weight,
        iterations=iterations,
        eps=hc_eps,
        norm_eps=rms_eps,
        constant_weights=True,
    )
    return (*results, norm_weight is not None)


@functools.wraps(_stock_post_pre)
def _either_post_pre(*arguments: Any, **options: Any) -> Any:
    is_ours = len(arguments) > 4 and hasattr(arguments[4], "blockscale_is_ours")
    return (_post_pre if is_ours else _stock_post_pre)(*arguments, **options)


def _head(config: Any, x: Tensor, hc_fn: Tensor, hc_scale: Tensor, hc_base: Tensor) -> Tensor:
    return bs.hyper.head(
        x, hc_fn, hc_scale, hc_base, eps=config.hc_eps, norm_eps=config.rms_norm_eps
    )


def _why_not(layer: Any) -> str | None:
    if layer.hc_pre_from_prev_sublayer or layer.boundary_pre_from_prev:
        return "V4.1 collapses the streams with the weights of the sublayer before"
    if type(layer).__name__ != "DeepseekV4CudaDecoderLayer":
        return f"the model has a layer of its own, {type(layer).__name__}"
    is_usual = layer.hc_mult == _STREAMS and boundary.mhc.MHC_POST_MULT_VALUE == _POST_FACTOR
    if not is_usual or layer.hidden_size % _COLUMN_STEP:
        return f"blockscale needs V4's {_STREAMS} streams, of a multiple of {_COLUMN_STEP} values"
    if given := [choice.name for choice in _CHOICES if choice.is_set()]:
        return f"{given[0]} is set"
    return why_not_in(layer.input_layernorm.weight.dtype) or why_not_in_this_server()


def take(layer: Any, model: Any) -> str | None:
    """And the head, which follows the last layer."""
    if why := _why_not(layer):
        return why
    layer.hc_pre, layer.hc_post = functools.partial(_pre, layer), _post
    layer.hc_attn_fn.blockscale_is_ours = layer.hc_ffn_fn.blockscale_is_ours = True
    fused.apply_mhc_post_pre_boundary = _either_post_pre  # V4's layers import it at each call
    model.model.hc_head = functools.partial(_head, layer.config)
    # The load would compile TileLang's kernels, which only DSpark's drafter still needs.
    if get_spec().speculative_algorithm != "DSPARK":
        model._mhc_prewarmed_at_load = True
    return None


def check(layer: Any) -> None:
    """A layer's two sublayers, through the objects with which SGLang reads and updates streams."""
    shape = (_PROBE_TOKENS, _STREAMS + 1, layer.hidden_size)
    values = random_values(*shape, device=layer.hc_attn_fn.device).bfloat16()
    streams, y = values[:, :_STREAMS].contiguous(), values[:, _STREAMS].contiguous()
    norms = layer.input_layernorm, layer.post_attention_layernorm
    reads = [boundary.HcRead(layer, is_first).bind(None, None) for is_first in (True, False)]
    first, state = reads[0].read(streams, norms[0])
    second, next_state = reads[1].update_and_read(
        boundary.HcUpdate(layer, True), y, state, norms[1]
    )
    last = boundary.HcUpdate(layer, False).update(y, next_state)

    def expect(x: Tensor, state: Any, sublayer: str, norm: Any) -> Tensor:
        weights = [getattr(layer, f"hc_{sublayer}_{name}") for name in ("fn", "scale", "base")]
        options = _settings(layer) | {"norm_weight": norm.weight}
        expected, post, comb = bs.reference.hyper.pre(state.streams, *weights, **options)
        compare(x, expected, _PROBE_ERROR)
        return bs.reference.hyper.post(y, state.streams, post, comb)

    compare(next_state.streams, expect(first, state, "attn", norms[0]), _PROBE_ERROR)
    compare(last, expect(second, next_state, "ffn", norms[1]), _PROBE_ERROR)
