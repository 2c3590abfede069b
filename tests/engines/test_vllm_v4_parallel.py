"""V4's whole layer in engines of several processes, against `bs.v4`'s own model in one."""

# ruff: noqa: I001
import vllm_support  # noqa: F401

import os
import socket

import pytest
import torch.multiprocessing

from tiny_models import write_v4
from v4_engine import engine, prompt

_TP, _DP = {"tensor_parallel_size": 2}, {"data_parallel_size": 2}
_EP = {"enable_expert_parallel": True}
_DRAFTS = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}
LAYOUTS = {
    "tensor": (2, _TP | _DRAFTS),
    "tensor and expert": (2, _TP | _EP),
    "data and expert": (2, _DP | _EP),
    "sequence": (4, _TP | _DP | _EP | _DRAFTS),
}


def run_rank(rank, folder, port, layout):
    ranks, arguments = LAYOUTS[layout]
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": "0", "WORLD_SIZE": str(ranks)}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    # gloo's collectives cannot be captured.
    own = {"distributed_executor_backend": "external_launcher", "enforce_eager": True}
    with engine(folder, **arguments | own) as running:
        sender = running.runner.dp_rank
        prompts = [prompt(131 - 100 * sender), prompt(5, sender)]
        results = running.run(prompts, 4 + 2 * sender, prompt_logprobs=0)
        assert running.errors(results).mean() < 0.04  # docs/v4.md: two right results differ by 3%


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_rank_gets_the_log_probabilities_of_one_process(tmp_path, layout):
    folder = write_v4(tmp_path / "model", width=256, mtp_layers=1)
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    torch.multiprocessing.spawn(run_rank, (folder, port, layout), LAYOUTS[layout][0])


def run_pipeline(_, folder):
    """vLLM starts the stages itself. As forks, they believe in the H100 too."""
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
    with engine(folder, pipeline_parallel_size=2) as running:
        running.assert_exact(running.run([prompt(131), prompt(5)], prompt_logprobs=0))


def test_pipeline_stages_pass_on_the_streams(tmp_path):
    torch.multiprocessing.spawn(run_pipeline, (write_v4(tmp_path / "model"),))
