"""Wrote this folder, under blockscale 0.1.0. Another release's data belongs in a folder of its own.

python write.py FOLDER
"""

import functools
import os
import pickle
import shutil
import sys
from pathlib import Path

import torch
import transformers

import blockscale as bs
from blockscale.cli import app

QUANTIZERS = {
    "nvfp4": bs.quantize_nvfp4,
    "mxfp4": bs.quantize_mxfp4,
    "fp8": functools.partial(bs.quantize_fp8, block=(32, 32)),
}
V4 = {"vocab_size": 16, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
V4 |= {"head_dim": 32, "q_lora_rank": 32, "o_groups": 2, "o_lora_rank": 32, "num_hash_layers": 0}
V4 |= {"moe_intermediate_size": 32, "n_routed_experts": 2, "num_experts_per_tok": 2}
V4 |= {"compress_ratios": [0], "initializer_range": 0.2, "eos_token_id": None}
IDS = torch.arange(16)[None]


def call(module, *inputs):
    return {"module": module, "state": module.state_dict(), "inputs": inputs, "y": module(*inputs)}


def weights_and_modules(format):
    quantize, x = QUANTIZERS[format], torch.randn(3, 32)
    w = quantize(torch.randn(16, 32))
    packed = bs.pack(w, input_format="fastest")
    experts = bs.Experts(
        quantize(torch.randn(2, 64, 32)),
        quantize(torch.randn(2, 32, 32)),
        input_format="bf16",
        activation=bs.SwiGLU(7.0, 1.702, 1.0),
        gate_up_bias=torch.randn(2, 64),
        down_bias=torch.randn(2, 32),
        first_expert=1,
    )
    return {
        "qtensor": w,
        "values": w.dequantize(),
        "packed": packed,
        "spec": packed.spec,
        "holder": experts.gate_up_proj,
        "linear": call(bs.Linear(w, torch.randn(16)), x),
        "experts": call(experts, x, torch.rand(3, 2), torch.tensor([[1, 2], [2, 0], [1, 1]])),
    }


@torch.no_grad()
def main():
    os.chdir(sys.argv[1])
    torch.manual_seed(0)
    torch.save({format: weights_and_modules(format) for format in QUANTIZERS}, "weights.pt")

    config = transformers.AutoConfig.for_model("deepseek_v4", **V4)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("source")
    options = ["--format", "nvfp4", "--expert-format", "mxfp4", "--device", "cpu"]
    app(["quantize", "source", "quantized", *options], standalone_mode=False)
    model = bs.hf.load("source", dtype=torch.bfloat16)
    bs.hf.quantize(model, "fp8", expert_format="nvfp4", input_format="bf16").save_pretrained(
        "saved"
    )
    torch.save(model, "model.pt")
    shutil.rmtree("source")
    attention = model.model.layers[0].self_attn
    parts = {
        "transformers": transformers.__version__,
        "linear": call(attention.q_a_proj, torch.randn(3, 32)),
        "grouped": call(attention.o_a_proj, torch.randn(3, 2, 32)),
        "hooks": list(model.model.norm._forward_hooks.values()),
        "classes": [type(model.hf_quantizer), type(model.config.quantization_config)],
        "ids": IDS,
        "saved": model(IDS).logits,
        "quantized": bs.hf.load("quantized")(IDS).logits,
    }
    torch.save(parts, "model_parts.pt")

    checkpoint = bs.Checkpoint("quantized")
    checkpoint._tensors.files.folder = Path("quantized")  # so that it opens wherever this folder is
    with bs.options(num_sms=3):
        others = {
            "options": bs.get_options(),
            "build_info": bs.BuildInfo(True, "avx2"),
            "swiglu": bs.SwiGLU(10.0),
            "checkpoint": checkpoint,
            "names": {
                name: getattr(bs, name) for name in bs.__all__ if callable(getattr(bs, name))
            },
        }
    Path("others.pkl").write_bytes(pickle.dumps(others))


if __name__ == "__main__":
    main()
