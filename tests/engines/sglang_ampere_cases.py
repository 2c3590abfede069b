"""Run in a process of its own, where SGLang believes in an A100."""

from sglang_support import load_model, worker

# isort: split
import pytest
from sglang.srt.runtime_context import get_platform

import test_sglang_dense as dense
import test_sglang_experts as experts
from tiny_models import rows, write_gpt_oss


@pytest.mark.parametrize("kind", experts.NAMES)
def test_fp4_experts_are_ours_with_bfloat16_activations(llama, kind):
    assert get_platform().device_sm == 80
    with worker(llama):
        layer = experts.build(experts.config_of(kind))
        experts.check(layer, experts.load(layer, kind, 0))
    assert layer.quant_method.experts.weights["w2"].input_format == "bf16"


@dense.fp4_kinds
def test_dense_fp4_is_ours(llama, kind):
    with worker(llama):
        layer = dense.build_kind(kind)
        dense.check(layer, dense.load(layer, kind, 0))
    assert layer.blockscale_check == "passed"


def test_fp8_stays_with_sglang(llama):
    with worker(llama):
        layers = (
            dense.build_kind("v3"),
            dense.build("fp8", dense.V41),
            experts.build(experts.config_of("v3"), 256),
        )
    for layer in layers:
        assert type(layer.quant_method).__module__.startswith("sglang.")
        assert "slower in prefill" in layer.blockscale_verdict.why


def test_gpt_oss_needs_no_flag(tmp_path):
    with worker(write_gpt_oss(tmp_path / "model")) as arguments:
        assert rows(load_model(arguments))[0][:2] == ("experts MXFP4", "blockscale")
