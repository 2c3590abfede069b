"""A gpt-oss checkpoint's tensors, as stored and as transformers' modules take them."""

from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors


def tensors(folder, device="cpu"):
    for path in sorted(folder.glob("*.safetensors")):
        yield from load_file(path, str(device)).items()


def float_state(folder, prefix, device="cpu"):
    """Of the module with that prefix, with its experts dequantized by transformers."""
    state = {name.removeprefix(prefix): t for name, t in tensors(folder, device) if prefix in name}
    for name in [key.removesuffix("_blocks") for key in state if key.endswith("_blocks")]:
        blocks, scales = state.pop(f"{name}_blocks"), state.pop(f"{name}_scales")
        state[name] = convert_moe_packed_tensors(blocks, scales)
    return state
