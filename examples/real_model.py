"""Quantizes a real language model to each format, and lets it answer a question on the CPU.

Its perplexity stands beside that of the same dequantized weights in plain PyTorch, with activations
rounded in the same way. The rest of both models is in float32. The text is Python's own help.

FP8 needs a long text. The order of a sum flips a few roundings, and those flip more further on,
so two right implementations differ by about 1% on 500 tokens.
"""

import argparse
import math
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor

import blockscale as bs

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"
WINDOW = 512


def round_input(format: str, x: Tensor) -> Tensor:
    if format == "fp8":
        return bs.quantize_fp8(x, pow2_scales=True).dequantize()
    return x.bfloat16().float()


def both_models(name: str, format: str) -> tuple[Any, Any]:
    ours = bs.hf.quantize(bs.hf.load(name, dtype=torch.float32), format)
    plain = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for key, layer in ours.named_modules():
        if isinstance(layer, bs.Linear):
            twin: Any = plain.get_submodule(key)
            twin.weight.data = layer.weight.unpack().dequantize()
            twin.register_forward_pre_hook(lambda _, inputs: round_input(format, inputs[0]))
    return ours, plain


def windows(tokenizer: Any, count: int) -> Tensor:
    ids = tokenizer(" ".join(" ".join(topics.values()).split()), verbose=False).input_ids
    return torch.tensor(ids[: count * WINDOW]).view(-1, 1, WINDOW)


@torch.no_grad()
def perplexity(model: Any, ids: Tensor) -> float:
    return math.exp(sum(float(model(window, labels=window).loss) for window in ids) / len(ids))


def answer(model: Any, tokenizer: Any) -> str:
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": QUESTION}], add_generation_prompt=True, return_tensors="pt"
    )
    ids = model.generate(**prompt, max_new_tokens=8, do_sample=False)[0]
    return str(tokenizer.decode(ids[prompt.input_ids.shape[1] :], skip_special_tokens=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--windows", type=int, default=32, help=f"of {WINDOW} tokens")
    arguments = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    ids = windows(tokenizer, arguments.windows)
    print("format  blockscale  PyTorch  difference  answer")
    for format in ("nvfp4", "mxfp4", "fp8"):
        models = both_models(arguments.model, format)
        ours, plain = (perplexity(model, ids) for model in models)
        said = answer(models[0], tokenizer)
        print(f"{format:6}{ours:12.3f}{plain:9.3f}{ours / plain - 1:12.2%}  {said!r}", flush=True)


if __name__ == "__main__":
    main()
