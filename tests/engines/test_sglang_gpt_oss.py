"""gpt-oss's experts, through SGLang's own loader, against transformers' module for them."""

from sglang_support import CPU, load_model, worker

# isort: split
from unittest import mock

import pytest
import torch
import torch.multiprocessing
from sglang.srt.arg_groups.model_overrides import gpt_oss as overrides
from sglang.srt.distributed import tensor_model_parallel_all_reduce
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import get_moe_runner_backend
from sglang.srt.model_loader.loader import DefaultModelLoader
from transformers import GptOssConfig
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

import blockscale as bs
from checkpoints import assert_close
from gpt_oss_weights import float_state, tensors
from tiny_models import TINY_GPT_OSS, rows, write_gpt_oss


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return [write_gpt_oss(tmp_path_factory.mktemp("gpt-oss") / "model", seed) for seed in (0, 1)]


@pytest.fixture(autouse=True)
def _with_triton_kernels(monkeypatch):
    """They come with SGLang's compiled kernels, and before 1.0 it picks them for gpt-oss."""
    monkeypatch.setattr(overrides, "is_triton_kernels_available", lambda: True, raising=False)


def transformers_experts(folder):
    experts = GptOssExperts(GptOssConfig.from_pretrained(folder, experts_implementation="eager"))
    experts.load_state_dict(float_state(folder, "model.layers.1.mlp.experts."))
    return experts.double().requires_grad_(False)


def check(model, folder):
    """x is so large that the limits matter. The layer leaves the sum over ranks to its caller."""
    torch.manual_seed(0)
    x = 4 * torch.randn(9, TINY_GPT_OSS.hidden).bfloat16()
    logits, mlp = torch.randn(9, TINY_GPT_OSS.experts), model.model.layers[1].mlp
    weights, ids = bs.route(logits, 4, "softmax")
    assert mlp.topk.topk_config.output_format.name == "STANDARD"
    with (
        mock.patch.object(mlp.router, "forward", return_value=(logits, None)),
        mock.patch.object(
            mlp.topk, "forward", return_value=StandardTopKOutput(weights, ids, logits)
        ),
    ):
        got = tensor_model_parallel_all_reduce(mlp(x.clone()).float())
    assert_close(got, transformers_experts(folder)(x.double(), ids.long(), weights.double()))


def check_load_and_reload(arguments, folders):
    model = load_model(arguments)
    assert rows(model)[0] == ("experts MXFP4", "blockscale", "in place of Mxfp4MoEMethod")
    check(model, folders[0])
    before = [p.data_ptr() for p in model.model.layers[1].mlp.parameters()]
    DefaultModelLoader.restore_weights_before_loading(model, CPU)
    model.load_weights(tensors(folders[1]))
    DefaultModelLoader.postprocess_weights(model, CPU)
    assert [p.data_ptr() for p in model.model.layers[1].mlp.parameters()] == before
    check(model, folders[1])


@pytest.mark.parametrize("is_deterministic", [False, True])
def test_its_experts_are_ours_and_reload_in_place(folders, is_deterministic):
    with (
        bs.options(batch_invariant=False),
        worker(folders[0], enable_deterministic_inference=is_deterministic) as arguments,
    ):
        check_load_and_reload(arguments, folders)
        assert bs.get_options().batch_invariant == is_deterministic


def test_dummy_weights_pass_the_check_and_are_not_padded(folders):
    with worker(folders[0], load_format="dummy") as arguments:
        assert get_moe_runner_backend().value in ("marlin", "triton_kernel")
        experts = load_model(arguments).model.layers[0].mlp.experts
    assert experts.blockscale_check == "passed"
    sizes = TINY_GPT_OSS.experts, TINY_GPT_OSS.hidden, TINY_GPT_OSS.width
    assert experts.quant_method.experts.packed(experts)[1].shape == sizes


def run_rank(rank, folders, stores):
    for ep_size in (1, 2):
        with worker(folders[0], rank, 2, stores / f"ep{ep_size}", ep_size=ep_size) as arguments:
            check_load_and_reload(arguments, folders)


def test_ranks_get_uneven_blocks_or_whole_experts(folders, tmp_path):
    torch.multiprocessing.spawn(run_rank, (folders, tmp_path), 2)
