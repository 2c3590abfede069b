"""The attention's cases, and what they hand to FlashMLA. No test here looks at a time."""

import dataclasses
import runpy
import sys

import pytest
import torch

import blockscale as bs
from blockscale.bench import _attention, _attention_problems, _flash_mla, _models, _peers, _runner
from blockscale.bench import _timing as timing
from support import ROOT

CPU = torch.device("cpu")
MODEL = dataclasses.replace(_models.MODELS["v4-flash"], context=1024)


class StandIn:
    """FlashMLA's operators, with the demands of their Hopper build."""

    def __init__(self):
        self.schedules = 0

    @staticmethod
    def demand(q, indices, lengths, sink, out):
        assert q.shape[-2:] in [(64, 512), (128, 512)]
        assert indices.shape[:2] == (len(q), 1)
        assert indices.shape[2] % 128 == 0
        assert (indices.dtype, lengths.dtype) == (torch.int32, torch.int32)
        assert all(each.is_contiguous() for each in (q, indices, lengths, sink, out))

    def sparse_decode_fwd(self, q, kv, indices, lengths, sink, schedule, splits, *others):
        extra, extra_indices, extra_lengths, width, scale, out = others
        self.demand(q, indices, lengths, sink, out)
        self.demand(q, extra_indices, extra_lengths, sink, out)
        assert (width, kv.dim(), kv.stride(0) % 576, extra.stride(0) % 576) == (512, 4, 0, 0)
        if schedule is None:
            self.schedules += 1
            schedule, splits = lengths, extra_lengths
        assert torch.equal(torch.stack([schedule, splits]), torch.stack([lengths, extra_lengths]))
        lists = {"lengths": lengths, "extra_slots": extra_indices[:, 0], "extra_lengths": splits}
        options = {"extra_cache": extra, "sink": sink, "scale": scale, "out": out[:, 0]}
        bs.attention.sparse(q[:, 0], kv, indices[:, 0], **lists, **options)
        return out, None, schedule, splits

    def sparse_prefill_fwd(self, q, kv, indices, scale, width, sink, lengths, out):
        self.demand(q, indices, lengths, sink, out)
        assert kv.shape[1:] == (1, width)
        options = {"lengths": lengths, "sink": sink, "scale": scale, "out": out}
        return [bs.attention.sparse(q, kv[:, 0], indices[:, 0], **options), None, None]


@pytest.fixture
def stand_in(monkeypatch):
    kernels = StandIn()
    monkeypatch.setattr(_flash_mla, "_kernels", lambda: kernels)
    monkeypatch.setattr(timing, "_MAX_COPIES", 2)
    monkeypatch.setattr(timing, "_CPU_ROUNDS", 3)
    return kernels


def test_flash_mla_is_given_each_cases_own_problem(stand_in):
    for result in _runner.run(_attention.sparse(MODEL, False), CPU):
        assert result.passed
        assert result.rival_failures == {}
        assert ("FlashMLA" in result.peer_us) == ("fused" not in result.variant)
    assert stand_in.schedules == 2


@pytest.mark.parametrize(("ratio", "compressed"), [(4, 512), (128, 8)])
def test_no_two_decode_tokens_share_an_entry(ratio, compressed):
    problem = _attention_problems.with_lists(_attention_problems.decode(9, 8, ratio, 1024, CPU))
    for name, width in (("slots", 128), ("extra_slots", compressed)):
        assert problem[name].shape == (9, width)
        assert problem[name].min() >= 0
        assert len(problem[name].unique()) == 9 * width


def test_a_prefill_selects_among_the_visible_entries():
    lengths = _attention_problems.prefill(2100, 8, 4, CPU)["extra_lengths"]
    assert lengths.tolist() == [min((position + 1) // 4, 512) for position in range(2100)]


def test_flash_mla_is_found_without_importing_vllm(monkeypatch, tmp_path):
    monkeypatch.delenv("BLOCKSCALE_FLASH_MLA", raising=False)
    monkeypatch.delitem(sys.modules, "vllm", raising=False)
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm" / "__init__.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    assert "FlashMLA" not in _peers.installed()
    (tmp_path / "vllm" / "_flashmla_C.abi3.so").touch()
    assert "FlashMLA" in _peers.installed()
    monkeypatch.setenv("BLOCKSCALE_FLASH_MLA", str(tmp_path / "missing.so"))
    assert "missing.so" in _peers.load(["FlashMLA"])[1]["FlashMLA"]


@pytest.mark.parametrize("is_prefill", [False, True])
def test_the_example_finds_equal_errors_for_equal_kernels(stand_in, is_prefill):
    rows = runpy.run_path(str(ROOT / "examples" / "attention_errors.py"))["rows"]
    table = [row.split() for row in rows(5, 8, is_prefill, CPU)]
    assert len(table) == 6
    for row in table:
        assert float(row[4]) == pytest.approx(1, abs=0.01)
        assert float(row[9]) < 3e-3
