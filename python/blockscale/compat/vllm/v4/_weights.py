"""The parameters of one of vLLM's decoder layers, as views that `bs.v4.Layer` borrows."""

from typing import Any

import torch
from torch import Tensor

import blockscale as bs
from blockscale.compat.vllm._dense import kernel_of


def is_plain(linear: Any) -> bool:
    return bool(linear.weight.dtype == torch.bfloat16)


def _matrix(linear: Any) -> Tensor | bs.QTensor:
    w = linear.weight.data if is_plain(linear) else kernel_of(linear).loaded(linear)
    assert isinstance(w, Tensor | bs.QTensor)
    return w


def _in_groups(w: Tensor | bs.QTensor, groups: int) -> Tensor | bs.QTensor:
    if isinstance(w, Tensor):
        return w.view(groups, -1, w.shape[1])
    data, scales = (part.unflatten(0, (groups, -1)) for part in (w.data, w.scales))
    return bs.QTensor(w.format, data, scales, block=w.block)


def mixing(module: Any, name: str, norm: Any) -> bs.v4.Mixing:
    fn, scale, base = (getattr(module, f"{name}_{part}").data for part in ("fn", "scale", "base"))
    return bs.v4.Mixing(fn, scale, base, norm.weight.data)


def _compressor(module: Any) -> bs.v4.Compressor:
    joined = _matrix(module.fused_wkv_wgate)
    return bs.v4.Compressor(joined, module.ape.data, module.norm.weight.data)


def _indexer(module: Any) -> bs.v4.Indexer:
    wq_b, weights = _matrix(module.wq_b), _matrix(module.weights_proj)
    return bs.v4.Indexer(wq_b, weights, _compressor(module.compressor))


def layer_weights(module: Any) -> bs.v4.Weights:
    attn, gate = module.attn, module.ffn.gate
    bias = gate.e_score_correction_bias
    return bs.v4.Weights(
        hc_attn=mixing(module, "hc_attn", module.attn_norm),
        wq_a_wkv=_matrix(attn.fused_wqa_wkv),
        q_norm=attn.q_norm.weight.data,
        kv_norm=attn.kv_norm.weight.data,
        wq_b=_matrix(attn.wq_b),
        attn_sink=attn.attn_sink.data,
        wo_a=_in_groups(_matrix(attn.wo_a), attn.n_local_groups),
        wo_b=_matrix(attn.wo_b),
        hc_ffn=mixing(module, "hc_ffn", module.ffn_norm),
        gate=_matrix(gate),
        gate_bias=None if bias is None else bias.data,
        compressor=None if attn.compressor is None else _compressor(attn.compressor),
        indexer=None if attn.indexer is None else _indexer(attn.indexer),
    )


def _as_packed(linear: Any, before: bs.PackedWeight | None) -> bs.PackedWeight:
    """Packing FP8 only copies it, and adds global scales, which stay where graphs read them."""
    w = kernel_of(linear).loaded(linear)
    copy = bs.pack(w)
    ones = copy.tensors["global_scale"]
    tensors = {
        "bytes": w.data.view(torch.uint8).flatten(),
        "scales": w.scales.view(copy.tensors["scales"].dtype),
        "global_scale": ones if before is None else before.tensors["global_scale"].copy_(ones),
    }
    return bs.PackedWeight(copy.spec, tensors)


def experts(ffn: Any, before: bs.Experts | None) -> bs.Experts:
    """`before` is the result for the same module before a reload."""
    routed, mlp = ffn.experts.routed_experts, ffn.shared_experts
    gate_up, down = (
        bs.PackedWeight(w.spec, {name: tensor.data for name, tensor in w.tensors.items()})
        for w in routed.quant_method.experts.packed(routed)
    )
    old = (None, None) if before is None or before.shared is None else before.shared
    shared = _as_packed(mlp.gate_up_proj, old[0]), _as_packed(mlp.down_proj, old[1])
    return bs.Experts(gate_up, down, activation=bs.SwiGLU(ffn.swiglu_limit or None), shared=shared)
