"""ExpertParallel in real processes: gloo over loopback, and NCCL on as many GPUs as there are."""

import datetime
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import blockscale as bs
from blockscale.distributed import ExpertParallel
from support.common import NAN, assert_equal, capture, randn, random_fp8
from support.experts import random_layer
from support.shared_expert import random_shared

HIDDEN = 96
# For each rank: its experts, and its number of tokens.
SHARES = {
    1: [(range(7), 9)],
    2: [(range(2, 7), 9), (range(2), 4)],
    4: [(range(4), 0), (range(4, 4), 6), (range(4, 5), 11), (range(5, 7), 1)],
}


def make_experts(held, device, has_shared=False, **rule):
    torch.manual_seed(0)
    layer = random_layer(("mxfp4", "fp8"), 7, HIDDEN, 64, device, biases=True, **rule)
    part = slice(held.start, held.stop)
    biases = {name: bias[part] for name, bias in layer.options.items() if "bias" in name}
    shared = random_shared("fp8", HIDDEN, 48, device, **rule) if has_shared else None
    return bs.Experts(
        layer.gate_up[part],
        layer.down[part],
        input_format="fp8",
        first_expert=held.start,
        shared=shared,
        **biases,
        **rule,
    )


def make_routing(tokens, device):
    """With repeats, and with ids that no rank holds."""
    ids = torch.randint(-1, 8, (tokens, 3), device=device)
    return torch.rand(tokens, 3, device=device).where((ids >= 0) & (ids < 7), NAN), ids


def compare_with_one_process(layer, whole, tokens, device):
    floats = randn(tokens, HIDDEN, device=device)
    squares = random_fp8(tokens, HIDDEN, device=device, block=(32, 32), e8m0=True)
    weights, ids = make_routing(tokens, device)
    for x in (floats, floats.float(), bs.quantize_fp8(floats), squares):
        for chosen in (ids.int(), ids.clamp(max=0), torch.full_like(ids, -1)):
            routing = weights.where(chosen == ids, 1), chosen
            got, expected = layer(x, *routing), whole(x, *routing)
            torch.testing.assert_close(got, expected)
            assert_equal(layer(x, *routing), got)


def check_refusals(rank, experts, device):
    with pytest.raises(ValueError, match="ranks 0 and 1 both hold expert 0"):
        ExpertParallel(make_experts(range(2), device))
    with pytest.raises(ValueError, match=r"one max_tokens, got \[None, 1"):
        ExpertParallel(experts, max_tokens=rank or None)
    with pytest.raises(ValueError, match=r"one shared expert width, got \[None, 48"):
        ExpertParallel(make_experts(range(rank, rank + 1), device, has_shared=rank == 1))


def check_the_shared_expert_is_added_once(rank, held, tokens, device):
    experts, whole = (make_experts(each, device, has_shared=True) for each in (held, range(7)))
    torch.manual_seed(1 + rank)
    for max_tokens in (None, 11):
        layer = ExpertParallel(experts, None, max_tokens)
        compare_with_one_process(layer, whole, tokens, device)
    if dist.get_world_size() == 2:
        arguments = randn(tokens, HIDDEN, device=device), *make_routing(tokens, device)
        compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
        assert_equal(compiled(*arguments), layer(*arguments))


def check_other_activations(rank, held, tokens, device):
    for activation in (bs.GeGLU(), bs.ReLU2()):
        experts, whole = (
            make_experts(each, device, has_shared=True, activation=activation)
            for each in (held, range(7))
        )
        torch.manual_seed(1 + rank)
        compare_with_one_process(ExpertParallel(experts), whole, tokens, device)


def check_a_subgroup(rank, whole):
    group = dist.new_group([1, 3])
    if rank % 2 == 0:
        with pytest.raises(ValueError, match="group must include this rank"):
            ExpertParallel(whole, group)
        return
    experts = make_experts(range(3) if rank == 1 else range(3, 7), "cpu")
    compare_with_one_process(ExpertParallel(experts, group), whole, rank, "cpu")


def run_rank(rank, ranks, backend, store):
    torch.set_num_threads(1)
    device = torch.device(f"cuda:{rank}" if backend == "nccl" else "cpu")
    if backend == "nccl":
        torch.cuda.set_device(device)
    timeout = datetime.timedelta(minutes=2)
    dist.init_process_group(backend, f"file://{store}", timeout, ranks, rank)
    bs.set_options(batch_invariant=True)
    held, tokens = SHARES[ranks][rank]
    experts, whole = make_experts(held, device), make_experts(range(7), device)
    torch.manual_seed(1 + rank)
    compare_with_one_process(ExpertParallel(experts), whole, tokens, device)
    fixed = ExpertParallel(experts, max_tokens=11).half()
    compare_with_one_process(fixed, whole, tokens, device)
    with pytest.raises(ValueError, match="at most max_tokens = 11 tokens, got 12"):
        fixed(randn(12, HIDDEN, device=device), *make_routing(12, device))
    x, routing = randn(tokens, HIDDEN, device=device), make_routing(tokens, device)
    if backend == "nccl":
        graph, result = capture(lambda: fixed(x, *routing))
        for old, new in zip(routing, make_routing(tokens, device), strict=True):
            old.copy_(new)
        graph.replay()
        assert_equal(result, fixed(x, *routing))
        del graph
    check_the_shared_expert_is_added_once(rank, held, tokens, device)
    check_other_activations(rank, held, tokens, device)
    if ranks == 2:
        compiled = torch.compile(fixed, fullgraph=True, backend="aot_eager")
        assert_equal(compiled(x, *routing), fixed(x, *routing))
        check_refusals(rank, experts, device)
    if ranks == 4 and backend == "gloo":
        check_a_subgroup(rank, whole)
    dist.destroy_process_group()


@pytest.fixture(autouse=True)
def _loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")


@pytest.mark.parametrize("ranks", [2, 4])
def test_gloo_ranks_match_one_process(ranks, tmp_path):
    torch.multiprocessing.spawn(run_rank, (ranks, "gloo", tmp_path / "store"), ranks)


@pytest.mark.parametrize("auto_device", ["cuda"], indirect=True)
def test_nccl_ranks_match_one_process(auto_device, tmp_path):
    ranks = max(count for count in SHARES if count <= torch.cuda.device_count())
    torch.multiprocessing.spawn(run_rank, (ranks, "nccl", tmp_path / "store"), ranks)


def test_it_needs_a_process_group():
    with pytest.raises(ValueError, match="init_process_group"):
        ExpertParallel(make_experts(range(2), "cpu"))


def test_the_example_runs_under_torchrun():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    example = Path(__file__).parents[2] / "examples" / "expert_parallel.py"
    place = ["--master-addr=127.0.0.1", f"--master-port={port}", "--nproc-per-node=2"]
    output = subprocess.check_output(
        [sys.executable, "-m", "torch.distributed.run", *place, example],
        text=True,
        env={**os.environ, "OMP_NUM_THREADS": "1"},
        timeout=300,
    )
    assert sorted(line[:6] for line in output.splitlines() if "error" in line) == [
        "rank 0",
        "rank 1",
    ]
