"""Decodes with the first layers of a random DeepSeek-V4-Flash, in bfloat16 and then quantized.

The formats are the official ones: FP8 for linear layers and MXFP4 for experts. Four layers need
about 60 GB. The last column is the time that a GPU spends in kernels, without the waits for Python.
"""

import argparse
import itertools
import time
from typing import Any

import torch
import transformers
from torch.profiler import ProfilerActivity, profile

import blockscale as bs

PROMPT_TOKENS = 128


def build(layers: int, shrink: int, device: str) -> Any:
    widths = {"hidden_size": 4096, "moe_intermediate_size": 2048, "n_routed_experts": 256}
    widths |= {"vocab_size": 129280, "q_lora_rank": 1024, "o_lora_rank": 1024}
    config = transformers.AutoConfig.for_model(
        "deepseek_v4",
        num_hidden_layers=layers,
        compress_ratios=[0, 0] + [4, 128] * layers,
        eos_token_id=None,
        **{name: width // shrink for name, width in widths.items()},
    )
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, table in model.named_buffers():
        if name.endswith("tid2eid"):
            scores = torch.rand(len(table), config.n_routed_experts, device=device)
            table.copy_(scores.topk(table.shape[1]).indices)
    return model.eval()


def generate(model: Any, tokens: int) -> float:
    """Seconds from the first new token to the last."""
    times: list[float] = []

    def note_time(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        scores[0, 0].item()
        times.append(time.perf_counter())
        return scores

    torch.manual_seed(0)
    ids = torch.randint(model.config.vocab_size, (1, PROMPT_TOKENS), device=model.device)
    options = {"attention_mask": torch.ones_like(ids), "logits_processor": [note_time]}
    model.generate(ids, max_new_tokens=tokens + 1, do_sample=False, **options)
    return times[-1] - times[0]


def kernel_seconds(model: Any, tokens: int) -> float:
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        generate(model, tokens)
    return float(sum(event.self_device_time_total for event in trace.key_averages())) / 1e6


def report(name: str, model: Any, steps: int) -> None:
    size = sum(t.nbytes for t in itertools.chain(model.parameters(), model.buffers()))
    is_gpu = model.device.type == "cuda"
    generate(model, 4)
    if is_gpu:
        torch.cuda.reset_peak_memory_stats()
    row = f"{name:14}{size / 1e9:11.3f}{steps / generate(model, steps):10.1f}"
    if is_gpu:
        row += f"{torch.cuda.max_memory_allocated() / 1e9:9.2f}"
        row += f"{(kernel_seconds(model, 4) - kernel_seconds(model, 0)) / 4 * 1e3:18.2f}"
    print(row, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--shrink", type=int, default=1, help="divide the widths by this")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    model = build(arguments.layers, arguments.shrink, arguments.device)
    steps = 64 if arguments.shrink == 1 else 2
    print(f"{'':14} weights GB  tokens/s  peak GB  kernel ms a token")
    report("transformers", model, steps)
    bs.hf.quantize(model, "fp8", expert_format="mxfp4", input_format="fastest")
    report("blockscale", model, steps)


if __name__ == "__main__":
    main()
