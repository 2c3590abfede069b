"""`blockscale bench step`. No test here looks at a time."""

import json

import pytest
import torch
from typer.testing import CliRunner

from blockscale.bench import _random_v4, _runner, _step, _step_model, _step_profile
from blockscale.cli import app

CPU = torch.device("cpu")


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setattr(_step, "_ROUNDS", 1)

    def run(*arguments):
        path = tmp_path / "results.json"
        result = CliRunner().invoke(app, ["bench", *arguments, f"--json={path}"])
        return result, json.loads(path.read_text())

    return run


def test_it_prints_saves_and_plots(auto_device, bench, tmp_path):
    plot = tmp_path / "steps.svg"
    result, saved = bench("step", "--variant=tiny", f"--device={auto_device}", f"--plot={plot}")
    assert result.exit_code == 0, result.output
    assert saved["complete"]
    shapes = [(step["case"]["tokens"], step["case"]["context"]) for step in saved["steps"]]
    assert shapes == [(1, 512), (8, 512), (1, 4096), (64, 0)]
    for step in saved["steps"]:
        profile = step["profile"]
        assert step["is_finite"]
        assert step["tokens_per_s"] == pytest.approx(step["case"]["tokens"] / step["ms"] * 1e3)
        assert profile["launches"] == sum(kernel["launches"] for kernel in profile["kernels"])
        assert profile["launches"] >= 11 * 4
    assert "tiny, 8 sequences at 512: " in result.output
    assert "tiny, prefill of 64" in plot.read_text()


def test_the_default_run_ends_with_it(bench, monkeypatch):
    monkeypatch.setattr(_runner, "DEFAULT_OPERATIONS", [])
    result, saved = bench("--device=cpu", "--tokens=8")
    assert [step["case"]["tokens"] for step in saved["steps"]] == [8]
    assert "tiny, 8 sequences at 512" in result.output.strip().splitlines()[-1]


def test_logits_that_are_not_finite_fail_it(bench, monkeypatch):
    monkeypatch.setattr(_random_v4, "gain", lambda n: torch.full((n,), torch.nan))
    result, _ = bench("step", "--device=cpu", "--tokens=8")
    assert result.exit_code == 1
    assert "NOT FINITE" in result.output


def test_a_model_that_does_not_fit_is_named(bench, monkeypatch):
    monkeypatch.setattr(_step, "misfit", lambda model, device: "they need 38 GiB")
    result, saved = bench("step", "--device=cpu")
    assert result.exit_code == 1
    assert "The steps of tiny are left out: they need 38 GiB" in result.output
    assert saved["steps_left_out"] == {"tiny": "they need 38 GiB"}


def test_the_floor_counts_each_weight_and_visible_entry_once():
    sizes = _random_v4.MODELS["tiny"]
    network = _step_model.build(sizes, CPU)
    pages = _step_model.filled_pages(network, 1, 1023, 1)
    _, got = _step_model.probe(network, pages, torch.tensor([7]))
    tensors = {name: t for shard in _random_v4.shards(sizes) for name, t in shard.items()}
    unread = ("embed", "tid2eid", "experts.6", "experts.7")
    weights = sum(t.nbytes for name, t in tensors.items() if not any(p in name for p in unread))
    caches = 584 * (4 * 128 + 64 + 8) + 132 * 256
    assert got == pytest.approx(weights + caches, rel=0.01)  # packing adds a little


def test_a_launch_is_charged_only_after_the_one_before_it_ends():
    ours = "void blockscale::gpu::(anonymous namespace)::thin<blockscale::Tile<(int)8>>(Params)"
    theirs = "void at::native::(anonymous namespace)::reduce_kernel<512, at::Op<float>>(at::Op)"
    step = [(0, 5, ours), (2, 8, ours), (3, 7, "Memset (Device)"), (10, 11, theirs)]
    spans = step + [(start + 20, end + 20, name) for start, end, name in step]
    profile = _step_profile.summarize(reversed(spans), 2)
    assert profile.launches == 4
    assert [us for _, us in profile.timeline] == [5, 3, 0, 1]
    assert profile.kernels == [
        _step_profile.Kernel("thin<Tile<(int)8>>", 2, 8),
        _step_profile.Kernel("PyTorch's reduce_kernel", 1, 1),
        _step_profile.Kernel("Memset", 1, 0),
    ]
