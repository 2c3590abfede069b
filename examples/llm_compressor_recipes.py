"""Writes a model in weight-only NVFP4 with llm-compressor, for `blockscale eval --baseline`.

It calibrates on the same tokens as `blockscale quantize`. Run it in an environment of its own,
since llm-compressor pins its transformers.
"""

import argparse
from pathlib import Path
from typing import Any

import datasets
import transformers
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform.awq import AWQModifier

WINDOW = 512


def recipe(observer: str, *, gptq: bool, awq: bool) -> list[Any]:
    scheme = preset_name_to_scheme("NVFP4A16", ["Linear"])
    assert scheme.weights is not None
    scheme.weights.observer = observer
    modifier = GPTQModifier if gptq else QuantizationModifier
    return [AWQModifier()] * awq + [modifier(config_groups={"all": scheme}, ignore=["lm_head"])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("calibration", type=Path)
    parser.add_argument("out")
    parser.add_argument("--windows", type=int, default=32, help=f"of {WINDOW} tokens")
    parser.add_argument("--observer", default="nvfp4_expanded_imatrix")
    parser.add_argument("--gptq", action="store_true")
    parser.add_argument("--awq", action="store_true", help="it pins memory, so it needs a GPU")
    arguments = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    ids = tokenizer(arguments.calibration.read_text(encoding="utf-8"), verbose=False).input_ids
    count = arguments.windows
    starts = [(len(ids) - WINDOW) * i // max(count - 1, 1) for i in range(count)]
    rows = [{"input_ids": ids[s : s + WINDOW], "attention_mask": [1] * WINDOW} for s in starts]
    oneshot(
        model=arguments.model,
        dataset=datasets.Dataset.from_list(rows),
        recipe=recipe(arguments.observer, gptq=arguments.gptq, awq=arguments.awq),
        num_calibration_samples=count,
        max_seq_length=WINDOW,
        output_dir=arguments.out,
    )


if __name__ == "__main__":
    main()
