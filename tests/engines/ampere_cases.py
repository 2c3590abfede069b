"""What test_vllm_ampere.py runs, in a process that vLLM believes to have an older card."""

# ruff: noqa: I001
from vllm_support import engine_config, finish, skip_without_the_v4_layer, worker

import pytest
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.warmup.jit_warmup import JitWarmupRegistry
from vllm.platforms import current_platform
from vllm.utils.deep_gemm import is_deep_gemm_supported

import test_vllm_dense as dense
import test_vllm_experts as experts
from schemes import KINDS, MXFP8_KINDS
from tiny_models import rows

FP4_KINDS = [name for name, kind in KINDS.items() if kind.format != "fp8"]
SLOW = "before Hopper, blockscale's FP8 kernels are made for decode"


def test_vllm_believes_it():
    assert current_platform.get_device_capability().major == 8
    assert not is_deep_gemm_supported()


@pytest.mark.parametrize("kind", [kind for kind in FP4_KINDS if kind != "v4"])
def test_dense_fp4_is_ours(vllm_config, kind):
    layer = dense.build(kind)
    expected = dense.load(layer, kind, 0)
    finish(vllm_config, layer)
    assert rows(layer)[0][1] == "blockscale"
    assert dense.kernel_of(layer)._weight.input_format == "bf16"
    dense.check(layer, *expected)


@pytest.mark.parametrize("kind", FP4_KINDS)
def test_fp4_experts_are_ours_with_bfloat16_activations(vllm_config, kind):
    layer = experts.build(vllm_config, kind)
    expected = experts.load(layer, kind, 0)
    finish(vllm_config, layer)
    assert experts.input_format(layer) == "bf16"
    experts.check(vllm_config, layer, expected)


def test_fp8_stays_with_vllm(vllm_config):
    dense.assert_left_to_vllm(dense.build("v3"), SLOW)
    dense.assert_left_to_vllm(dense.build(MXFP8_KINDS["modelopt"]), SLOW)
    experts.assert_left_to_vllm(experts.build(vllm_config, "v3"), SLOW)


def test_v4_gets_our_layer_and_compiles_nothing(v4):
    skip_without_the_v4_layer()
    with worker(engine_config(v4)) as config:
        registry = JitWarmupRegistry(config)
        with registry.activate():
            table = rows(get_model(vllm_config=config))
    assert {row[:2] for row in table} == {
        ("V4 layers", "blockscale"),
        ("dense FP8", "blockscale"),
        ("experts MXFP4", "blockscale"),
    }
    assert table[1][2].endswith("slower in prefill, but V4's layer needs it")
    assert len(registry) == 0


def test_v4_runs_in_an_engine(v4):
    from v4_engine import engine, prompt

    with engine(v4, input_format="bf16") as running:
        running.assert_exact(running.run([prompt(140), prompt(9)], 4, apart=1, prompt_logprobs=0))
