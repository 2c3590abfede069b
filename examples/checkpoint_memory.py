"""Measures the peak host memory of `blockscale quantize` and `Checkpoint.experts`.

Each runs in a process of its own, on random models that differ tenfold in their number of layers.
That of `quantize` grows until the result fills one shard.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import safetensors.torch
import torch
import transformers

QUANTIZE = """
from blockscale.cli import app
app(["quantize", "{0}/in", "{0}/out", "--format=mxfp4", "--device=cpu"], standalone_mode=False)
"""
EXPERTS = """
import blockscale as bs
bs.Checkpoint("{0}/out").experts("model.layers.1.mlp.experts", experts=range(8))
"""
PEAK = "print([line.split()[1] for line in open('/proc/self/status') if 'VmHWM' in line][0])"


def write_model(folder: Path, layers: int) -> int:
    """As one file, in which every layer is a copy of the first. Returns its size."""
    sizes = {"hidden_size": 1024, "moe_intermediate_size": 512, "num_experts": 16}
    config = transformers.AutoConfig.for_model(
        "qwen3_moe", num_hidden_layers=1, vocab_size=1024, **sizes
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    shard, settings = folder / "model.safetensors", folder / "config.json"
    tensors = {
        name.replace("layers.0", f"layers.{layer}"): tensor.clone()
        for name, tensor in safetensors.torch.load_file(shard).items()
        for layer in range(layers)
    }
    safetensors.torch.save_file(tensors, shard)
    settings.write_text(
        json.dumps(json.loads(settings.read_text()) | {"num_hidden_layers": layers})
    )
    return shard.stat().st_size


def peak_bytes(code: str) -> int:
    output = subprocess.check_output([sys.executable, "-c", code + PEAK], text=True)
    return int(output.split()[-1]) * 1024


def main() -> None:
    print("layers  checkpoint MB  quantize MB  experts MB")
    for layers in (4, 20, 40):
        with tempfile.TemporaryDirectory() as folder:
            size = write_model(Path(folder) / "in", layers)
            quantize, experts = (peak_bytes(code.format(folder)) for code in (QUANTIZE, EXPERTS))
        print(f"{layers:6}{size / 1e6:15.0f}{quantize / 1e6:13.0f}{experts / 1e6:12.0f}")


if __name__ == "__main__":
    main()
