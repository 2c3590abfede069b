"""The quantized checkpoints that the plug-ins take, as their configurations describe them."""

from typing import NamedTuple

import checkpoints


class Kind(NamedTuple):
    format: str
    tensors: object  # a function from a weight to the checkpoint's tensors
    method: str
    settings: dict


def compressed(format, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": {"type": "float", "symmetric": True, **weights}}
    if inputs:
        group["input_activations"] = {"type": "float", "symmetric": True, **inputs}
    return {"format": format, "config_groups": {"all": group}}


def fp8(block=128):
    return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [block] * 2}


_NVFP4 = {"num_bits": 4, "group_size": 16, "strategy": "tensor_group"}
_MXFP4 = {"num_bits": 4, "group_size": 32, "strategy": "group", "scale_dtype": "torch.uint8"}
FP8_BLOCKS = {"num_bits": 8, "strategy": "block", "block_structure": [128, 128]}
_FP8_GROUPS = {"num_bits": 8, "strategy": "group", "group_size": 128, "dynamic": True}


def _compressed_kind(format, *settings):
    name = "float-quantized" if format == "fp8" else f"{format}-pack-quantized"
    return Kind(
        format, checkpoints.compressed_tensors, "compressed-tensors", compressed(name, *settings)
    )


KINDS = {
    "v4": Kind("mxfp4", checkpoints.deepseek_v4, "deepseek_v4_fp8", fp8()),
    "v3": Kind("fp8", checkpoints.deepseek_v3, "fp8", fp8()),
    "modelopt nvfp4": Kind(
        "nvfp4", checkpoints.modelopt, "modelopt_fp4", {"quant_algo": "NVFP4", "group_size": 16}
    ),
    "modelopt fp8": Kind("fp8", checkpoints.modelopt, "modelopt", {"quant_algo": "FP8_PB_WO"}),
    "compressed mxfp4": _compressed_kind("mxfp4", _MXFP4),
    "compressed w4a8": _compressed_kind("mxfp4", _MXFP4, _FP8_GROUPS),
    "compressed mx w4a4": _compressed_kind("mxfp4", _MXFP4, _MXFP4 | {"dynamic": True}),
    "compressed nvfp4": _compressed_kind("nvfp4", _NVFP4),
    "compressed w4a4": _compressed_kind("nvfp4", _NVFP4, _NVFP4 | {"dynamic": "local"}),
    "compressed fp8": _compressed_kind("fp8", FP8_BLOCKS, _FP8_GROUPS),
}
_MXFP8 = _MXFP4 | {"num_bits": 8}
MXFP8_KINDS = {
    "modelopt": Kind("fp8", None, "modelopt_mxfp8", {"quant_algo": "MXFP8"}),
    "compressed": Kind(
        "fp8",
        None,
        "compressed-tensors",
        compressed("mxfp8-quantized", _MXFP8, _MXFP8 | {"dynamic": True}),
    ),
}
