"""Tensor parallelism in real processes: gloo over loopback."""

import dataclasses
import multiprocessing

import torch

import blockscale as bs
from support import v4, v4_rank
from support.common import assert_equal
from support.v4 import TWO_NOISES, errors

SIZES = dataclasses.replace(v4.SMALLEST, layers=3, heads=32, width=512)


def test_two_and_four_ranks_match_one(tmp_path, smallest, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    tensors = v4.restored(v4.tensors_of(SIZES), {"0.ffn.experts": "modelopt", "1.attn.wo": None})
    folder = v4.write(tmp_path / "model", SIZES, tensors)
    # The ranks then share one import of PyTorch.
    multiprocessing.set_forkserver_preload(["blockscale"])
    torch.multiprocessing.start_processes(
        v4_rank.run, (tmp_path, folder, smallest), 4, start_method="forkserver"
    )
    model = bs.v4.load(folder, "cpu")
    whole = v4_rank.results(model)
    saved = [torch.load(tmp_path / f"{rank}.pt") for rank in range(4)]
    for ranks in (2, 4):
        first, *others = (each[ranks] for each in saved)
        for other in others[: ranks - 1]:
            for name in ("logits", "greedy", "sampled"):
                assert_equal(other[name], first[name])
        error = errors(first["logits"].flatten(0, 1), whole["logits"].flatten(0, 1))
        assert error.mean() < TWO_NOISES
        assert_equal(first["greedy"][:, 0], first["logits"][:, v4_rank.PROMPT - 1].argmax(1))
        assert first["expert_bytes"] * ranks < 1.1 * whole["expert_bytes"]
        # With one seed for all, the ranks' noise is that of a lone rank.
        assert_equal(first["noise"], whole["noise"])
    # The embedding, and two for each layer; then the logits.
    assert saved[0]["calls"] == ["reduce"] * 7 + ["gather"]
    assert_equal(saved[0]["replaced"], saved[0][4]["logits"][:, : v4_rank.PROMPT])
    assert "group's size must divide the 1 groups of 8 heads, got 4" in saved[0]["refusal"]
