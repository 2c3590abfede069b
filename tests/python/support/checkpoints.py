"""Writes checkpoints in each publisher's layout, without the library's writer."""

import json

import safetensors.torch
import torch

import blockscale as bs

DENSE_STYLES = ("v4", "v3", "v4.1", "ct-fp8", "ct-channel", "modelopt-fp8")
FP4_STYLES = ("v4-experts", "modelopt", "ct-nvfp4", "ct-mxfp4")
E8M0 = torch.float8_e8m0fnu


def stored(style, module, weight):
    """The tensors that hold `weight` in that style, and the float32 values they stand for."""
    parts, w = _fp8(style, weight) if style in DENSE_STYLES else _fp4(style, weight)
    return {module + suffix: t.contiguous() for suffix, t in parts.items()}, w


def _fp8(style, weight):
    if style in ("ct-channel", "modelopt-fp8"):
        amax = weight.abs().amax(1, keepdim=True) if style == "ct-channel" else weight.abs().max()
        codes = (weight / (amax / 448)).to(torch.float8_e4m3fn)
        return {".weight": codes, ".weight_scale": amax / 448}, codes.float() * (amax / 448)
    block = (32, 32) if style == "v4.1" else (128, 128)
    q = bs.quantize_fp8(weight, block=block, pow2_scales=style != "v3")
    suffix, dtype = {
        "v3": (".weight_scale_inv", torch.float32),
        "ct-fp8": (".weight_scale", torch.bfloat16),
    }.get(style, (".scale", E8M0))
    return {".weight": q.data, suffix: q.scales.to(dtype)}, q.dequantize()


def _fp4(style, weight):
    if style == "v4-experts":
        q = bs.quantize_mxfp4(weight)
        return {".weight": q.data.view(torch.int8), ".scale": q.scales}, q.dequantize()
    if style == "ct-mxfp4":
        q = bs.quantize_mxfp4(weight)
        parts = {".weight_packed": q.data, ".weight_scale": q.scales.view(torch.uint8)}
    elif style == "modelopt":
        q = bs.quantize_nvfp4(weight)
        parts = {".weight": q.data, ".weight_scale": q.scales, ".weight_scale_2": q.global_scale}
        parts[".input_scale"] = torch.tensor(0.01)
    else:
        divisor = 2688 / weight.abs().max().view(1)
        q = bs.quantize_nvfp4(weight, global_scale=(1 / divisor).view(()))
        parts = {".weight_packed": q.data, ".weight_scale": q.scales}
        parts |= {".weight_global_scale": divisor, ".input_global_scale": torch.tensor([100.0])}
    return parts, q.dequantize()


def stored_stack(name, weight, separator="_"):
    """gpt-oss's layout of [E, N, K]."""
    q = bs.quantize_mxfp4(weight.contiguous())
    return {
        f"{name}{separator}blocks": q.data.unflatten(-1, (-1, 16)),
        f"{name}{separator}scales": q.scales.view(torch.uint8),
    }, q.dequantize()


def stored_experts(style, layer, count, hidden, width, names=("w1", "w3", "w2")):
    """The tensors, and the values of gate_up and down. Every matrix has a size of its own."""
    tensors, values = {}, []
    for expert in range(count):
        for name, shape in zip(names, [(width, hidden)] * 2 + [(hidden, width)], strict=True):
            weight = torch.randn(shape) * (0.2 + torch.rand(()))
            parts, w = stored(style, f"{layer}.{expert}.{name}", weight)
            tensors |= parts
            values.append(w)
    gate, up, down = (torch.stack(values[start::3]) for start in range(3))
    return tensors, torch.cat([gate, up], 1), down


def save(folder, tensors, config=None, shards=1):
    """Several shards take turns, so that a weight and its scales lie in different ones."""
    folder.mkdir(parents=True, exist_ok=True)
    names = (
        [f"model-{n}.safetensors" for n in range(shards)] if shards > 1 else ["model.safetensors"]
    )
    places = {key: names[number % shards] for number, key in enumerate(tensors)}
    for name in names:
        held = {key: t.clone() for key, t in tensors.items() if places[key] == name}
        safetensors.torch.save_file(held, folder / name)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config, indent=1))
    return folder


def read_all(folder):
    paths = sorted(folder.glob("*.safetensors"))
    return {k: t for path in paths for k, t in safetensors.torch.load_file(path).items()}
