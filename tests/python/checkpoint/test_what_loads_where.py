"""The column for plain transformers in docs/checkpoints.md's table of what loads where."""

import contextlib
import json
import re

import pytest
import torch

import blockscale as bs
from support import ROOT
from support.models import (
    BF16_ERROR,
    FP8_ERROR,
    logits,
    on_a_grid,
    quantize,
    small_model,
    total_error,
)

WHOLE_BLOCKS = {"intermediate_size": 128, "num_key_value_heads": 4}
# The table's rows.
MODELS = {
    "Dense": [("llama", WHOLE_BLOCKS), ("llama", {})],
    "Qwen3-MoE, Mixtral": [
        ("qwen3_moe", {"hidden_size": 256, "moe_intermediate_size": 256}),
        ("mixtral", {}),
    ],
    "DeepSeek-V3.2": [("deepseek_v32", {"hidden_size": 256})],
    "DeepSeek-V4": [("deepseek_v4", {"hidden_size": 256})],
    "gpt-oss": [("gpt_oss", {})],
    "Llama 4": [("llama4_text", {})],
    "Qwen3-VL-MoE": [("qwen3_vl_moe", {})],
    "Gemma 4 with experts": [("gemma4_text", {})],
    "Nemotron-H with experts": [
        ("nemotron_h", {}),
        ("nemotron_h", {"hidden_size": 256, "moe_intermediate_size": 256}),
    ],
}


def promised(row):
    manual = (ROOT / "docs" / "checkpoints.md").read_text()
    cell = re.search(rf"^\| {re.escape(row)} \|(.*?)\|", manual, re.MULTILINE)[1].strip()
    return list(bs.FORMATS) if cell == "All" else re.findall(r"`(\w+)`", cell)


@pytest.mark.parametrize(
    ("row", "kind", "settings"),
    [pytest.param(row, *model, id=model[0]) for row, models in MODELS.items() for model in models],
)
def test_it_loads_as_promised_and_is_never_wrong_unannounced(
    tmp_path, row, kind, settings, any_format
):
    pytest.importorskip("compressed_tensors")
    source = on_a_grid(small_model(kind, **settings)).bfloat16()
    source.save_pretrained(tmp_path / "in")
    result = quantize(tmp_path / "in", tmp_path / "out", "--json", format=any_format)
    ours = logits(bs.hf.load(tmp_path / "out", input_format="bf16"))
    assert total_error(ours, logits(source.float())) < 0.3
    is_promised = any_format in promised(row)
    if not is_promised and json.loads(result.stdout)["notes"]:
        return
    with contextlib.nullcontext() if is_promised else contextlib.suppress(RuntimeError):
        theirs = logits(type(source).from_pretrained(tmp_path / "out", dtype=torch.bfloat16))
        # It rounds inputs to FP8, where ours were bfloat16.
        assert total_error(theirs, ours) < (FP8_ERROR if any_format == "fp8" else BF16_ERROR)
