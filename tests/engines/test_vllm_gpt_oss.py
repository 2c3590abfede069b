"""gpt-oss's experts, through its own loader, against transformers' module for them."""

# ruff: noqa: I001
from vllm_support import DEVICE, engine_config, reload_weights, worker
from tiny_models import TINY_GPT_OSS, rows, write_gpt_oss

import os
from unittest import mock

import pytest
import torch
import torch.multiprocessing
from transformers import GptOssConfig
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssMLP
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model

import blockscale as bs
from checkpoints import assert_close
from gpt_oss_weights import float_state, tensors

TOKENS = (9, 5)
_TP, _DP = {"tensor_parallel_size": 2}, {"data_parallel_size": 2}
_EP = {"enable_expert_parallel": True}
LAYOUTS = [_TP, _TP | _EP, _DP, _DP | _EP, _DP | _EP | {"all2all_backend": "deepep_low_latency"}]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return [write_gpt_oss(tmp_path_factory.mktemp("gpt-oss") / "model", seed) for seed in (0, 1)]


def transformers_mlp(folder):
    mlp = GptOssMLP(GptOssConfig.from_pretrained(folder, experts_implementation="eager"))
    mlp.load_state_dict(float_state(folder, "model.layers.1.mlp.", DEVICE))
    return mlp.double().requires_grad_(False)


def route(hidden_states, router_logits, *_, **__):
    return bs.route(router_logits, 4, "softmax")


def check(config, model, folder, sender=0):
    """x is so large that the limits matter. Both sides get the same logits."""
    torch.manual_seed(sender)
    x = 4 * torch.randn(TOKENS[sender], TINY_GPT_OSS.hidden)
    expected, mlp = transformers_mlp(folder), model.model.layers[1].mlp
    logits, weights, ids = expected.router(x.double())
    is_shared_out = config.parallel_config.data_parallel_size > 1
    counts = torch.tensor(TOKENS, device="cpu") if is_shared_out else None
    with (
        set_forward_context(None, config, len(x), counts),
        mock.patch.object(mlp.router, "forward", return_value=logits.float()),
        mock.patch.object(mlp.experts.router, "_compute_routing", route),
    ):
        got = mlp(x.clone())
    assert_close(got, expected.experts(x.double(), ids, weights))


def check_reload(config, model, folder, sender=0):
    before = [p.data_ptr() for p in model.model.layers[1].mlp.parameters()]
    reload_weights(config, model, lambda: model.load_weights(tensors(folder, DEVICE)))
    assert [p.data_ptr() for p in model.model.layers[1].mlp.parameters()] == before
    check(config, model, folder, sender)


def test_its_experts_are_ours_and_reload_in_place(folders, reload_mode, caplog):
    with worker(engine_config(folders[0])) as config:
        model = get_model(vllm_config=config)
        assert rows(model)[0][:2] == ("experts MXFP4", "blockscale")
        check(config, model, folders[0])
        check_reload(config, model, folders[1])


def test_dummy_weights_pass_the_check(folders):
    with worker(engine_config(folders[0], load_format="dummy")) as config:
        assert rows(get_model(vllm_config=config))[0][:2] == ("experts MXFP4", "blockscale")


def run_rank(rank, folders, stores):
    for number, arguments in enumerate(LAYOUTS):
        for mode in ("layerwise", "direct") if arguments == _TP else ("layerwise",):
            os.environ["VLLM_RELOAD_MODE"] = mode
            config = engine_config(
                folders[0], max_num_batched_tokens=16, max_num_seqs=8, **arguments
            )
            parallel = config.parallel_config
            sender = rank if parallel.data_parallel_size > 1 else 0
            parallel.data_parallel_rank = parallel.data_parallel_index = sender
            with worker(config, rank, stores / f"{mode}{number}"):
                model = get_model(vllm_config=config)
                assert rows(model)[0][:2] == ("experts MXFP4", "blockscale")
                check(config, model, folders[0], sender)
                check_reload(config, model, folders[1], sender)


def test_ranks_get_uneven_blocks_or_whole_experts(folders, tmp_path):
    torch.multiprocessing.spawn(run_rank, (folders, tmp_path), 2)
