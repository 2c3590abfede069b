"""Shows that opening a checkpoint takes time in proportion to its tensors.

The larger one has about as many as DeepSeek-V4-Flash, but they are tiny, so that only their number
counts. Expert e lies in shard e % 16, which is the worst order for reading a layer.
"""

import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import safetensors.torch
import torch
import transformers
from typer.testing import CliRunner

import blockscale as bs
from blockscale.cli import app

EXPERTS, SHARDS = 256, 16


def write_model(folder: Path, layers: int) -> int:
    """Every layer is a copy of the first. Returns the number of tensors."""
    sizes = {"hidden_size": 32, "moe_intermediate_size": 32, "num_experts": EXPERTS}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    config = transformers.AutoConfig.for_model(
        "qwen3_moe", num_hidden_layers=1, vocab_size=32, **sizes, **heads
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    bs.hf.quantize(model, "mxfp4").save_pretrained(folder)
    shards: list[dict[str, torch.Tensor]] = [{} for _ in range(SHARDS)]
    for name, tensor in safetensors.torch.load_file(folder / "model.safetensors").items():
        expert = int(name.split(".")[5]) if ".experts." in name else 0
        for layer in range(layers):
            shards[expert % SHARDS][name.replace("layers.0", f"layers.{layer}")] = tensor.clone()
    (folder / "model.safetensors").unlink()
    places: dict[str, str] = {}
    for number, shard in enumerate(shards):
        safetensors.torch.save_file(shard, folder / f"{number}.safetensors")
        places |= dict.fromkeys(shard, f"{number}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    settings = json.loads((folder / "config.json").read_text()) | {"num_hidden_layers": layers}
    (folder / "config.json").write_text(json.dumps(settings))
    return len(places)


def run(*words: str) -> None:
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    if result.exit_code != 0:
        raise SystemExit(result.output)


def tasks(folder: str, layers: int) -> dict[str, Callable[[], object]]:
    def experts() -> None:
        checkpoint = bs.Checkpoint(folder)
        for layer in range(layers):
            checkpoint.experts(f"model.layers.{layer}.mlp.experts")

    return {
        "inspect": lambda: run("inspect", folder),
        "experts": experts,
        "hf.load": lambda: bs.hf.load(folder),
        "quantize": lambda: run(
            "quantize", folder, f"{folder}/out", "--format=fp8", "--device=cpu"
        ),
    }


def main() -> None:
    transformers.logging.disable_progress_bar()
    print("Seconds of processor time")
    print("layers  tensors", *(f"{name:>9}" for name in tasks("", 0)))
    for layers in (4, 44):
        with tempfile.TemporaryDirectory() as folder:
            count, seconds = write_model(Path(folder), layers), []
            for task in tasks(folder, layers).values():
                start = time.process_time()
                task()
                seconds.append(time.process_time() - start)
        print(f"{layers:6}{count:9}", *(f"{each:9.2f}" for each in seconds))


if __name__ == "__main__":
    main()
