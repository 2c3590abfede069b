"""Times transformers' `generate` for one sequence, on a random model that is built in memory.

A process takes one model in one format. It decodes uncompiled with the default cache, then compiled
with a static one. It exits with 1 if their logits disagree, or if decoding is not one graph that a
GPU replays.
"""

import argparse
import inspect
import itertools
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch
import transformers
from torch._dynamo.utils import counters

import blockscale as bs

PROMPT_TOKENS = 32
FIRST_TOKENS = 4  # by then a CUDA graph has been warmed up and recorded
# Inductor rounds less often, which may also change a token's experts. Unrelated logits give 1.4.
MOST_ERROR = 0.25

WIDTHS = {
    "llama": {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256},
    "qwen3_moe": {"hidden_size": 2048, "moe_intermediate_size": 1024, "vocab_size": 151936},
}
COUNTS = {
    "llama": {"num_hidden_layers": 32, "num_key_value_heads": 8},
    "qwen3_moe": {"num_hidden_layers": 12, "num_key_value_heads": 4}
    | {"num_experts": 64, "num_experts_per_tok": 8},
}


def seconds(call: Callable[[], object]) -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def build(kind: str, format: str, layers: int | None, shrink: int, device: str) -> Any:
    settings = COUNTS[kind] | {name: width // shrink for name, width in WIDTHS[kind].items()}
    settings |= {"num_attention_heads": 32, "head_dim": max(128 // shrink, 4)}
    if layers is not None:
        settings["num_hidden_layers"] = layers
    config = transformers.AutoConfig.for_model(kind, eos_token_id=None, **settings)
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    return model if format == "bfloat16" else bs.hf.quantize(model, format)


class Run:
    """Compiled calls share one cache: for a new one, PyTorch would record its CUDA graph anew."""

    def __init__(self, model: Any, steps: int, *, is_compiled: bool) -> None:
        self.model, self.steps = model, steps
        self.options: dict[str, Any] = {}
        self.cache: Any = None
        if is_compiled:
            config = transformers.CompileConfig()
            vars(config)["_compile_all_devices"] = True  # else a CPU's decoding is not compiled
            length = PROMPT_TOKENS + FIRST_TOKENS + steps
            self.cache = transformers.StaticCache(config=model.config, max_cache_len=length)
            is_renamed = "cache" in inspect.signature(model.forward).parameters
            name = "cache" if is_renamed else "past_key_values"
            self.options = {name: self.cache, "compile_config": config}

    def generate(self, tokens: int, **options: Any) -> Any:
        if self.cache is not None:
            self.cache.reset()
        ids = torch.arange(PROMPT_TOKENS, device=self.model.device)[None]
        return self.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=tokens,
            do_sample=False,
            **self.options,
            **options,
        )

    def logits(self) -> torch.Tensor:
        """The tokens are forced, since rounding can change a random model's choice."""
        output = self.generate(
            FIRST_TOKENS + min(self.steps, 4),
            prefix_allowed_tokens_fn=lambda _, ids: [len(ids)],
            output_logits=True,
            return_dict_in_generate=True,
        )
        return torch.cat(output.logits)

    def report_rate(self, rounds: int) -> None:
        """A difference of two lengths leaves out the prompt and the start of decoding."""
        short, long = (partial(self.generate, FIRST_TOKENS + n) for n in (0, self.steps))
        step = statistics.median(seconds(long) - seconds(short) for _ in range(rounds)) / self.steps
        say(f"  {1 / step:.1f} tokens a second, {step * 1e3:.2f} ms a token")

    def replays(self) -> int:
        """Of CUDA graphs, in the steps that are timed."""
        graph, counts = torch.cuda.CUDAGraph, []
        for tokens in (FIRST_TOKENS, FIRST_TOKENS + self.steps):
            with mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay) as spy:
                self.generate(tokens)
            counts.append(spy.call_count)
        return counts[1] - counts[0]


def say(text: str) -> None:
    print(text, flush=True)


def check_compiled(run: Run, expected: torch.Tensor) -> bool:
    error = float(((run.logits() - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
    say(f"  largest relative error of a token's logits: {error:.4f}")
    graphs, breaks = counters["stats"]["unique_graphs"], counters["graph_break"].total()
    say(f"  graphs: {graphs}, graph breaks: {breaks}")
    is_right = error < MOST_ERROR and (graphs, breaks) == (1, 0)
    if run.model.device.type != "cuda":
        return is_right
    replays, skips = run.replays(), counters["inductor"]["cudagraph_skips"]
    say(f"  CUDA graphs: {replays} replays in {run.steps} steps, {skips} skipped")
    say(f"peak memory: {torch.cuda.max_memory_allocated() / 1e9:.1f} GB")
    return is_right and replays >= run.steps and skips == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=WIDTHS)
    parser.add_argument("format", choices=("bfloat16", "nvfp4", "mxfp4", "fp8"))
    parser.add_argument("--layers", type=int)
    parser.add_argument("--shrink", type=int, default=1, help="divide the widths by this")
    parser.add_argument("--steps", type=int, default=32, help="tokens timed in a round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    given = parser.parse_args()
    transformers.logging.set_verbosity_error()
    model = build(given.model, given.format, given.layers, given.shrink, given.device)
    size = sum(t.nbytes for t in itertools.chain(model.parameters(), model.buffers()))
    say(f"{given.model} in {given.format}: {size / 1e9:.2f} GB of weights")
    say(f"transformers {transformers.__version__}")

    say("uncompiled")
    eager = Run(model, given.steps, is_compiled=False)
    expected = eager.logits()
    eager.report_rate(given.rounds)

    say("compiled")
    compiled = Run(model, given.steps, is_compiled=True)
    say(f"  the first call takes {seconds(partial(compiled.generate, FIRST_TOKENS)):.0f} s")
    compiled.generate(FIRST_TOKENS)
    compiled.report_rate(given.rounds)
    return 0 if check_compiled(compiled, expected) else 1


if __name__ == "__main__":
    sys.exit(main())
