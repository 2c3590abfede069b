"""The benchmark's peers, filters and reports. No test here needs a GPU, or looks at a time."""

import dataclasses
import functools
import json
import os
import subprocess
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from rich.console import Console
from typer.testing import CliRunner

import blockscale as bs
from blockscale import compat
from blockscale.bench import _linear, _models, _peers, _report, _routing, _runner, _timing, _warm
from blockscale.bench._case import Call, Result, Rival
from blockscale.cli import app
from blockscale.compat import deep_gemm as stand_in
from support import ROOT

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def tiny_model(monkeypatch):
    layers = dict.fromkeys(["wkv", "gate + up", "down"], (128, 256))
    model = _models.Model(256, layers, (2, 128, 256), _models.ExpertLayer(32, 2, 128, 64), 1024)
    monkeypatch.setitem(_models.MODELS, "v4-pro", model)
    monkeypatch.setattr(_timing, "_MAX_COPIES", 2)
    monkeypatch.setattr(_timing, "_CPU_ROUNDS", 3)


@pytest.fixture
def bench(tmp_path):
    def run(*arguments):
        path = tmp_path / "results.json"
        result = CliRunner().invoke(app, ["bench", *arguments, "--device=cpu", f"--json={path}"])
        return result, json.loads(path.read_text()) if path.exists() else None

    return run


@pytest.fixture
def install(monkeypatch, tmp_path):
    """Makes a module of the given source the only peer, "Other"."""

    def make(source="__version__ = '1.2'"):
        (tmp_path / "other_kernels.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)

    for name in list(_peers.PEERS):
        monkeypatch.delitem(_peers.PEERS, name)
    monkeypatch.setitem(_peers.PEERS, "Other", _peers.Peer("other_kernels", "FP4"))
    monkeypatch.setattr(_peers, "can_run_on", lambda device: True)
    monkeypatch.setattr(_warm, "warm", lambda rivals, device: {})
    yield make
    sys.modules.pop("other_kernels", None)


def compete(monkeypatch, **forms):
    """Gives `linear` a rival for each form, which is a function of x and float weights."""

    def adapt(function, x, w):
        return Call(function, (x.float(), w.dequantize()))

    rivals = tuple(
        Rival("Other", form, functools.partial(adapt, function), print, 1e-2)
        for form, function in forms.items()
    )
    monkeypatch.setattr(_linear, "_rivals", lambda *case: rivals)


def right(x, w):
    return x @ w.T


def broken(x, w):
    raise RuntimeError("no kernel for [this] shape")


def test_a_peer_is_found_without_importing_it(install):
    assert _peers.installed() == []
    install("raise SystemExit")
    assert _peers.installed() == ["Other"]


def test_the_stand_in_is_not_taken_for_deep_gemm(monkeypatch, tmp_path):
    monkeypatch.delitem(sys.modules, "deep_gemm", raising=False)
    (tmp_path / "deep_gemm.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert "DeepGEMM" in _peers.installed()
    monkeypatch.syspath_prepend(Path(compat.__file__).with_name("_shadow"))
    assert "DeepGEMM" not in _peers.installed()
    monkeypatch.setitem(sys.modules, "deep_gemm", stand_in)
    assert "DeepGEMM" not in _peers.installed()


def test_peers_run_only_when_asked_for(bench, install, monkeypatch):
    install()
    compete(monkeypatch, one=right)
    result, saved = bench("linear", "--tokens=1")
    assert "Add --peers to time Other" in result.output
    assert saved["peers"] == {}
    assert not any("Other" in row["peer_us"] for row in saved["results"])


def test_an_absent_peer_is_not_shown(bench, install, monkeypatch):
    compete(monkeypatch, one=right)
    result, _ = bench("linear", "--tokens=1", "--peers")
    assert result.exit_code == 0
    assert "No peer" in result.output
    assert "Other" not in result.output


def test_a_peers_figure_is_its_fastest_form(bench, install, monkeypatch):
    install()
    compete(monkeypatch, one=right, two=right)
    result, saved = bench("linear", "--tokens=1", "--variant=nvfp4", "--peers")
    [row] = saved["results"]
    assert saved["peers"] == {"Other": "1.2"}
    assert list(row["rival_us"]) == ["Other (one)", "Other (two)"]
    assert row["peer_us"]["Other"] == min(row["rival_us"].values())
    assert "fastest FP4 peer" in result.output


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (broken, "no kernel for [this] shape"),
        (lambda x, w: 1.1 * right(x, w), "its error is 1.0e-01"),
        (lambda x, w: right(x, w) * torch.nan, "its error is nan"),
    ],
)
def test_a_bad_peer_is_named_and_not_timed(bench, install, monkeypatch, function, reason):
    install()
    compete(monkeypatch, bad=function)
    result, saved = bench("linear", "--tokens=1", "--peers")
    assert result.exit_code == 0
    assert "Other (bad) is left out of linear, nvfp4, 1 x 256 x 256" in result.output
    assert reason in result.output
    assert len(saved["results"]) == 2
    for row in saved["results"]:
        assert reason in row["rival_failures"]["Other (bad)"]
        assert "Other" not in row["peer_us"]


def test_a_peer_that_does_not_import_is_named(bench, install, monkeypatch):
    install("raise OSError('libother.so is missing')")
    compete(monkeypatch, one=right)
    result, saved = bench("linear", "--tokens=1", "--peers")
    assert result.exit_code == 0
    assert "Other failed" in result.output
    assert "libother.so is missing" in saved["peer_failures"]["Other"]


def test_warming_runs_in_other_processes_and_reports_failures(tmp_path):
    def job(source, warm_bytes=0):
        return Rival("Other", "", right, functools.partial(run_source, source), 0, warm_bytes)

    path = tmp_path / "pid"
    writes = f"import os, pathlib; pathlib.Path({str(path)!r}).write_text(str(os.getpid()))"
    failures = _warm.warm({"too large": job(writes, 1 << 60), "bad": job("1 / 0")}, CPU)
    assert int(path.read_text()) != os.getpid()
    assert list(failures) == ["bad"]
    assert "ZeroDivisionError" in failures["bad"]


def run_source(source, device):
    exec(source)


@pytest.mark.parametrize("operation", ["fp8-layers", "projection", "drop-in", "logits"])
def test_deep_gemm_is_given_each_cases_own_problem(monkeypatch, operation):
    """The stand-in has its interface."""
    monkeypatch.setitem(sys.modules, "deep_gemm", stand_in)
    cases = [case for case in _runner.select([operation], "v4-pro", CPU) if case.rivals]
    assert cases
    for case, result in zip(cases, _runner.run(cases, CPU), strict=True):
        case.rivals[0].warm(CPU)
        assert result.rival_failures == {}
        assert "DeepGEMM" in result.peer_us


def test_a_peer_that_writes_nothing_does_not_pass_on_our_result(monkeypatch):
    names = "set_pdl", "fp8_m_grouped_gemm_nt_masked", "m_grouped_fp8_gemm_nt_contiguous"
    idle = SimpleNamespace(**dict.fromkeys(names, lambda *arguments, **options: None))
    monkeypatch.setitem(sys.modules, "deep_gemm", idle)
    results = _runner.run(_runner.select(["drop-in"], "v4-pro", CPU), CPU)
    assert [result.rival_failures["DeepGEMM"][:16] for result in results] == [
        "its error is nan"
    ] * 6


def test_copies_keep_the_padding_of_scales():
    scales = stand_in.get_mn_major_tma_aligned_tensor(torch.rand(1, 6))
    _, (copy,) = _timing._copies(Call(print, (scales,)))
    assert copy.stride() == (1, 4)
    assert copy.data_ptr() != scales.data_ptr()
    assert torch.equal(copy, scales)


def test_routings_are_sorted_into_whole_tiles():
    ids = torch.tensor([[3, 0], [3, 1], [0, 3]], dtype=torch.int32)
    slots, owners, length = _routing.align(ids, 5, 2)
    assert slots.tolist() == [1, 4, 3, 6, 0, 2, 5, 6]
    assert owners.tolist() == [0, 1, 3, 3]
    assert length == 8


def make_result(tokens, us, **peer_us):
    return Result(
        "linear", "nvfp4", (tokens, 8), 0, True, us, 1, 1, None, peer_us, {}, {}, {}, None
    )


def rendered(results):
    console = Console(width=200)
    with console.capture() as capture:
        console.print(*_report.tables(results))
    return [line.split() for line in capture.get().splitlines() if "nvfp4" in line]


def test_a_table_marks_the_cases_that_lack_a_peer():
    rows = rendered([make_result(1, 10, cuBLAS=30), make_result(2, 10, cuBLAS=20, Humming=15)])
    assert [row[-3:-1] for row in rows] == [["3.00x", "-"], ["2.00x", "1.50x"]]


def test_the_summary_is_over_the_fastest_fp4_peer(monkeypatch):
    monkeypatch.setitem(_peers.PEERS, "Other", _peers.Peer("other_kernels", "FP4"))
    results = [
        make_result(1, 10, cuBLAS=1, Humming=90, Other=80),
        make_result(2, 10, Humming=5),
        make_result(4, 10, cuBLAS=1),
    ]
    [line] = _report.summaries(results)
    assert "(2 cases): geometric mean 2.00x, least 0.50x (nvfp4, 2 x 8)" in line


def test_the_scaling_table_shows_growth():
    small, large = (
        dataclasses.replace(make_result(tokens, us), operation="scaling", extra_bytes=extra)
        for tokens, us, extra in [(1, 10, 1_000_000), (10, 70, 9_000_000)]
    )
    assert rendered([small, large])[1][-4:-1] == ["9.00", "7.00x", "9.00x"]


def test_filters_choose_cases(bench):
    _, saved = bench("linear", "fp8", "--tokens=1,512", "--variant=mxfp4 x")
    assert [(row["variant"], row["shape"][0]) for row in saved["results"]] == [
        (variant, tokens) for variant in ("mxfp4 x fp8", "mxfp4 x to fp8") for tokens in (1, 512)
    ]


@pytest.mark.parametrize("option", ["--tokens=many", "--tokens=", "--tokens=3", "--variant=int3"])
def test_a_bad_filter_is_refused(bench, option):
    result, saved = bench("linear", option)
    assert result.exit_code == 2
    assert saved is None


@pytest.mark.parametrize("stop", [MemoryError, KeyboardInterrupt])
def test_a_run_that_stops_keeps_its_results(bench, monkeypatch, stop):
    linear = bs.linear

    def stops_at_16(x, w):
        if len(x) == 16:
            raise stop
        return linear(x, w)

    monkeypatch.setattr(bs, "linear", stops_at_16)
    result, saved = bench("linear")
    assert result.exit_code != 0
    assert [row["shape"][0] for row in saved["results"]] == [1]
    assert not saved["complete"]
    assert stop.__name__ in saved["stopped_by"]


def test_a_table_is_printed_before_the_next_operation_starts(bench, monkeypatch):
    route = bs.route

    def announced(*arguments, **options):
        print("routing")
        return route(*arguments, **options)

    monkeypatch.setattr(bs, "route", announced)
    result, _ = bench("swizzle", "route")
    before, _, after = result.stdout.partition("routing\n")
    assert "speed over torch.neg" in before
    assert "route" in after


def test_invariant_sets_the_option_for_our_call_alone(monkeypatch):
    seen = []
    for name in ("linear", "moe"):
        monkeypatch.setattr(
            bs, name, lambda *_, **__: seen.append(bs.get_options().batch_invariant)
        )
    cases = _runner.select(["invariant"], "v4-pro", CPU)
    for case in cases:
        work = case.prepare(CPU)
        for call in (work.ours, work.peers["default"]):
            call.function(*call.inputs)
    assert {case.variant.split(",")[0] for case in cases} == {"linear", "moe"}
    assert seen == [True, False] * len(cases)
    assert not bs.get_options().batch_invariant


def test_scaling_pairs_each_size_with_ten_times_it(bench):
    result, saved = bench("scaling")
    assert result.exit_code == 0, result.output
    rows = saved["results"]
    operations = {"linear", "quantize", "moe", "logits", "select", "top-k"}
    assert {row["variant"].split(",")[0] for row in rows} == operations
    for small, large in zip(rows[::2], rows[1::2], strict=True):
        assert small["variant"] == large["variant"]
        assert torch.Size(large["shape"]).numel() == 10 * torch.Size(small["shape"]).numel()


def test_the_first_result_example_prints_its_parts():
    example = ROOT / "examples" / "first_result.py"
    lines = subprocess.check_output([sys.executable, example], text=True).splitlines()
    parts = [line.rsplit(maxsplit=2)[0] for line in lines[1:]]
    assert parts == ["import blockscale", "quantize", "pack", "first linear", "total"]


def test_a_timer_keeps_what_its_call_holds(auto_device):
    """A peer whose locks are freed under its graph waits for ever."""
    device = torch.device(auto_device)
    held = torch.zeros(4, device=device)
    watcher = weakref.ref(held)
    with torch.cuda.stream(torch.cuda.Stream() if device.type == "cuda" else None):
        call = Call(functools.partial(torch.add, held), (torch.ones_like(held),))
        timer = _timing.make_timer(call, device, False)
        del held, call
        timer()
    assert watcher() is not None
