"""V4's whole layer in a running engine, against `bs.v4`'s own model and the reference."""

# ruff: noqa: I001
from vllm_support import DEVICE

import json
from unittest import mock

import pytest
import torch
from vllm.config import CUDAGraphMode

import blockscale as bs
from tiny_models import write_v4
from v4_engine import engine, prompt, reference_draft

DRAFTS = {
    "method": "mtp",
    "num_speculative_tokens": 3,
    "rejection_sample_method": "synthetic",
    "synthetic_acceptance_rates": [0.7, 0.5, 0.2],
}


@pytest.fixture(scope="module")
def v4(tmp_path_factory):
    return write_v4(tmp_path_factory.mktemp("v4") / "model", mtp_layers=1)


class TestOneEngine:
    @pytest.fixture(scope="class")
    def running(self, v4):
        with engine(v4) as running:
            yield running

    def test_chunks_and_decodes_mix_in_padded_graphs_and_outside(self, running):
        manager, steps = running.runner.cudagraph_manager, set()

        def watched(requests, tokens, *rest, dispatch=manager.dispatch, **options):
            chosen = dispatch(requests, tokens, *rest, **options)
            steps.add((chosen.cg_mode, 1 < requests < tokens, tokens < chosen.num_tokens))
            return chosen

        with mock.patch.object(manager, "dispatch", watched):
            prompts = [prompt(n) for n in (380, 9, 126, 20)]
            results = running.run(prompts, 9, apart=2, prompt_logprobs=0)
        running.assert_exact(results)
        assert steps >= {
            (CUDAGraphMode.NONE, True, False),
            (CUDAGraphMode.PIECEWISE, True, True),
            (CUDAGraphMode.FULL, False, True),
        }

    def test_a_cached_prefix_is_read_by_a_graph_that_was_captured_without_one(self, running):
        running.run([prompt(520)], 1)
        results = running.run([prompt(520)[:512] + prompt(n) for n in (7, 14)])
        assert [each.num_cached_tokens for each in results] == [512, 512]
        running.assert_exact(results)

    @pytest.mark.parametrize("rest", [7, 60])
    def test_a_prefix_is_read_in_the_step_that_computes_it(self, running, rest):
        running.llm.reset_prefix_cache()
        first = prompt(261 + rest)
        results = running.run([first, first[:256] + prompt(rest)], 3)
        assert [each.num_cached_tokens for each in results] == [0, 256]
        running.assert_exact(results)

    def test_log_probabilities_are_near_the_reference(self, running, v4):
        ids, checkpoint = prompt(300), bs.Checkpoint(v4)
        [result] = running.run([ids], 1, prompt_logprobs=0)
        got = [next(iter(each.values())).logprob for each in result.prompt_logprobs[1:]]
        ids, config = torch.tensor(ids, device=DEVICE), json.loads((v4 / "config.json").read_text())
        logits = bs.reference.v4.logits(ids, lambda n: checkpoint.weight(n).to(DEVICE), config)
        expected = logits[:-1].log_softmax(1).gather(1, ids[1:, None])[:, 0].cpu()
        assert (torch.tensor(got) - expected).abs().mean() < 0.04  # docs/v4.md: logits have 3%


def test_preempted_requests_are_computed_again(v4):
    few_pages = {"num_gpu_blocks_override": 80, "max_model_len": 256, "max_num_batched_tokens": 48}
    with engine(v4, scheduler_reserve_full_isl=False, **few_pages) as running:
        scheduler = running.core.scheduler
        preempt = mock.Mock(wraps=scheduler._preempt_request)
        scheduler._preempt_request = preempt
        running.assert_exact(running.run([prompt(n) for n in (58, 59, 60, 61)], 16))
        assert preempt.called


def test_under_vllms_batch_invariance_a_prompt_has_the_same_bits_in_a_batch(v4, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with engine(v4) as running:
        [alone] = running.run([prompt(140)], prompt_logprobs=1)
        _, among, _ = running.run([prompt(100), prompt(140), prompt(3)], prompt_logprobs=1)
    assert alone.prompt_logprobs == among.prompt_logprobs
    assert alone.outputs[0].logprobs == among.outputs[0].logprobs


def test_rejected_drafts_leave_no_trace(v4):
    with engine(v4, speculative_config=DRAFTS) as running:
        drafter, scheduler = running.runner.get_draft_model(), running.core.scheduler
        drafts = []
        drafter.model.logits_processor.register_forward_hook(lambda *call: drafts.append(call[2]))
        [result] = running.run([prompt(150)], 2)
        expected = reference_draft(v4, [*prompt(150), result.outputs[0].token_ids[0]])
        assert (drafts[0][0] - expected).norm() < 0.07 * expected.norm()

        scheduler.make_spec_decoding_stats = mock.Mock(return_value=None)
        running.assert_exact(running.run([prompt(n) for n in (250, 121, 6)], 14, apart=1))
        calls = scheduler.make_spec_decoding_stats.call_args_list
        assert len({call.kwargs["num_accepted_tokens"] for call in calls}) > 1


@pytest.mark.usefixtures("reload_mode")
def test_captured_graphs_see_reloaded_weights(v4, tmp_path):
    other = write_v4(tmp_path / "other", seed=1)
    with engine(v4) as running:
        running.llm.collective_rpc("reload_weights", kwargs={"weights_path": str(other)})
        running.own = bs.v4.load(other, DEVICE)
        running.assert_exact(running.run([prompt(30), prompt(130)], apart=3, prompt_logprobs=0))
