import dataclasses
import importlib.metadata
import json
import sys

import pytest
import torch
from typer.testing import CliRunner

import blockscale as bs
from blockscale.bench import _models, _moe, _runner, _timing
from blockscale.cli import app
from blockscale.cli._info import describe_device
from support.library import runs_hopper_code


@pytest.fixture
def bench(monkeypatch):
    """`blockscale bench` on a tiny model."""
    experts = _models.ExpertLayer(32, 2, 128, 64)
    layers = dict.fromkeys(["wkv", "wq_a + wkv", "gate + up", "down"], (128, 256))
    layers |= {"wq_b": (1024, 128), "wo_b": (256, 1024)}
    model = _models.Model(256, layers, (2, 128, 256), experts, 1024)
    monkeypatch.setattr(_moe, "GPT_OSS", dataclasses.replace(experts, has_biases=True))
    monkeypatch.setitem(_models.MODELS, "v4-pro", model)
    monkeypatch.setattr(_runner, "_REST_SECONDS", 0)
    monkeypatch.setattr(_timing, "_MAX_COPIES", 2)
    monkeypatch.setattr(_timing, "_CPU_ROUNDS", 3)
    return lambda *arguments: CliRunner().invoke(app, ["bench", *map(str, arguments)])


def test_info_names_the_kernels():
    result = CliRunner().invoke(app, ["info"])
    assert result.exit_code == 0
    assert f"{bs.build_info().cpu_instruction_set} kernels" in result.output


def test_info_says_hopper_only_where_its_kernels_run(device):
    is_tuned = device == "cuda" and bs.get_options().backend == "auto" and runs_hopper_code()
    assert bs.uses_hopper_kernels(device) == is_tuned
    assert ("wgmma" in describe_device(torch.device(device))) == is_tuned


def test_bench_prints_saves_and_plots(auto_device, bench, tmp_path):
    operations = [name for name in _runner.OPERATIONS if not name.endswith("sweep")]
    result = bench(
        *operations,
        "--device",
        auto_device,
        "--json",
        tmp_path / "r.json",
        "--plot",
        tmp_path / "r.png",
    )
    assert result.exit_code == 0, result.output
    rows = json.loads((tmp_path / "r.json").read_text())["results"]
    assert {row["operation"] for row in rows} == set(operations)
    assert all(row["passed"] for row in rows)
    without_peers = {row["operation"] for row in rows if not row["peer_us"]}
    assert without_peers <= {"scaling", "hyper", "append", "attention"}
    assert "128 x 256" in result.output
    assert (tmp_path / "r.png").read_bytes().startswith(b"\x89PNG")


def test_bench_fails_on_a_wrong_result(auto_device, bench, monkeypatch):
    right = bs.linear
    monkeypatch.setattr(bs, "linear", lambda x, w: right(x, w, alpha=1.01))
    result = bench("linear-layers", "--device", auto_device)
    assert result.exit_code == 1
    assert "WRONG" in result.output


@pytest.mark.parametrize(
    "arguments",
    [
        ["conv"],
        ["--model", "v5"],
        ["--device", "tpu"],
        ["--json", "/missing/r.json"],
        ["--plot", "r.txt"],
    ],
)
def test_bench_refuses_a_bad_argument_before_it_runs(bench, arguments):
    result = bench(*arguments)
    assert result.exit_code == 2
    assert "Invalid value" in result.output


def test_asking_for_a_gpu_says_that_there_is_none(bench, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    result = bench("--device=cuda")
    assert result.exit_code == 2
    assert "PyTorch sees no GPU" in result.output


def test_a_large_step_says_what_it_needs(bench):
    assert "Hopper" in bench("step", "--variant=whole", "--device=cpu").output
    assert "Hopper" not in bench("step", "--tokens=3", "--device=cpu").output


def test_the_advice_for_transformers_names_the_packages_and_this_python(monkeypatch):
    """The package that ./dev links has no extras, so naming one would install nothing."""
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "4.57.0")
    result = CliRunner().invoke(app, ["eval", "model", "--device=cpu"])
    assert result.exit_code == 1
    assert f"{sys.executable} -m pip install accelerate 'transformers>=5.17'" in result.output
