"""Wrote other_layers.pt and nemotron/, under blockscale 0.1.0.

In these models, later releases quantize other layers than it did.

python write_other_layers.py FOLDER
"""

import os
import shutil
import sys

import torch
import transformers

import blockscale as bs
from blockscale.cli import app

COMMON = {"vocab_size": 16, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
MOE = COMMON | {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 32}
MOE |= {"num_experts_per_tok": 2, "initializer_range": 0.2, "eos_token_id": None}
NEMOTRON = MOE | {"n_routed_experts": 2, "moe_intermediate_size": 64, "num_hidden_layers": 2}
NEMOTRON |= {"moe_shared_expert_intermediate_size": 32, "layers_block_type": ["attention", "moe"]}
NEMOTRON |= {"time_step_limit": [0.0, 100.0]}  # 0.1.0 cannot read how infinity is saved
MODELS = {
    "nemotron_h": NEMOTRON,
    "llama4_text": MOE | {"num_local_experts": 2},
    "rwkv": COMMON | {"num_hidden_layers": 2, "rescale_every": 0},
}
IDS = torch.arange(16)[None]


def build(kind):
    config = transformers.AutoConfig.for_model(kind, **MODELS[kind])
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


@torch.no_grad()
def main():
    os.chdir(sys.argv[1])
    torch.manual_seed(0)
    stored = {"ids": IDS, "settings": MODELS, "transformers": transformers.__version__}
    cases = [("nemotron_h", "nvfp4"), ("llama4_text", "mxfp4")]
    for kind, format in cases + [("rwkv", format) for format in ("nvfp4", "mxfp4", "fp8")]:
        model = bs.hf.quantize(build(kind), format, input_format="bf16")
        stored[kind, format] = {"state": model.state_dict(), "y": model(IDS).logits}

    build("nemotron_h").save_pretrained("source")
    options = ["--format", "fp8", "--device", "cpu"]
    app(["quantize", "source", "nemotron", *options], standalone_mode=False)
    shutil.rmtree("source")
    stored["nemotron"] = bs.hf.load("nemotron", input_format="bf16")(IDS).logits
    torch.save(stored, "other_layers.pt")


if __name__ == "__main__":
    main()
