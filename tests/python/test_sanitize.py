"""tools/sanitize.py, around a stand-in for compute-sanitizer."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SPEC = importlib.util.spec_from_file_location(
    "sanitize", Path(__file__).parents[2] / "tools/sanitize.py"
)
sanitize = importlib.util.module_from_spec(SPEC)
SPEC.loader.exec_module(sanitize)
REAL_SUITE = sanitize.SUITE

NAMES = [f"gemm-{i}" for i in range(7)] + ["route"]
SUITE = f"""
import os, sys, time
if len(sys.argv) == 1:
    print(*{NAMES})
for name in sys.argv[1:]:
    if name == os.environ.get("HANGING"):
        time.sleep(60)
    print("failed" if name == os.environ.get("FAILING") else "passed", name, 0.5, flush=True)
"""
SANITIZER = f"""#!{sys.executable}
import json, os, subprocess, sys
options = [argument for argument in sys.argv if argument.startswith("--")]
print(json.dumps([options, os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"]]))
print("========= COMPUTE-SANITIZER", flush=True)
subprocess.run(sys.argv[1 + len(options) :])
print(os.environ.get(options[0].removeprefix("--tool="), "========= ERROR SUMMARY: 0 errors"))
sys.exit(int(os.environ.get("STATUS", 0)))
"""
KERNEL = (
    "void blockscale::gpu::sm90::gemm_kernel<blockscale::gpu::sm90::Config<"
    "(blockscale::plan::Pairing)3, (int)7>>(blockscale::gpu::sm90::GemmParams)"
)
REPORTS = {
    "memcheck": f"""========= Invalid __global__ read of size 4 bytes
=========     at blockscale::load(const float *)+0x70 in access.h:34
=========     by thread (0,0,0) in block (0,0,0)
=========         Device Frame: {KERNEL}+0x90 in gemm.cuh:9
=========
========= ERROR SUMMARY: 1 error""",
    "racecheck": f"""========= Warning: Race reported between Write access at {KERNEL}+0x80
=========     and Read access at {KERNEL}+0x1a0 [8 hazards]
=========
========= RACECHECK SUMMARY: 1 hazard displayed (0 errors, 1 warning)""",
    "synccheck": f"""========= Barrier error detected. Divergent thread(s) in warp.
=========     at {KERNEL}+0xf0
=========     by thread (31,0,0) in block (0,0,0)
=========
========= ERROR SUMMARY: 1 error""",
}


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    (tmp_path / "suite.py").write_text(SUITE)
    (tmp_path / "compute-sanitizer").write_text(SANITIZER)
    (tmp_path / "compute-sanitizer").chmod(0o755)
    monkeypatch.setattr(sanitize, "SUITE", tmp_path / "suite.py")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    def run(*arguments):
        status = sanitize.main(["--logs", str(tmp_path / "logs"), "--processes=1", *arguments])
        return status, capsys.readouterr().out

    return run


def test_each_tool_gets_each_call_once(run, tmp_path):
    status, out = run("--processes=5")
    assert status == 0
    for tool in ("memcheck", "racecheck", "synccheck"):
        assert f"{tool}: clean; 8 of 8" in out
        logs = [log.read_text().splitlines() for log in tmp_path.glob(f"logs/{tool}-*.log")]
        assert len(logs) == 5
        assert sorted(line.split()[1] for log in logs for line in log[2:-1]) == NAMES
        options, is_uncached = json.loads(logs[0][0])
        assert {f"--tool={tool}", "--kernel-name=kns=blockscale"} <= set(options)
        assert ("--padding=1024" in options, is_uncached) == (tool == "memcheck", "1")


def test_tools_and_calls_can_be_picked(run, tmp_path):
    status, out = run("--tools", "synccheck", "--calls", "gemm-*", "--skip", "*-[0-4]")
    assert status == 0
    assert "synccheck: clean; 2 of 2" in out
    assert [log.name for log in tmp_path.glob("logs/*")] == ["synccheck-0.log"]


@pytest.mark.parametrize("tool", REPORTS)
def test_a_report_fails_the_run_and_names_its_kernel(run, monkeypatch, tool):
    monkeypatch.setenv(tool, REPORTS[tool])
    status, out = run()
    assert status == 1
    assert f"{tool}: FAILED; 8 of 8 calls passed, 1 distinct" in out
    assert out.count(": clean;") == 2
    assert " in sm90::gemm_kernel<sm90::Config<3, 7>>\n" in out


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("FAILING", "route", "1 did not pass: route"),
        ("STATUS", "9", "exit status 9"),
        ("memcheck", "", "no summary"),
        ("memcheck", "========= Error: Device not supported", "x Error: Device not supported"),
    ],
)
def test_other_trouble_fails_the_run(run, monkeypatch, variable, value, message):
    monkeypatch.setenv(variable, value)
    status, out = run("--tools", "memcheck")
    assert status == 1
    assert message in out


def test_a_hanging_call_is_stopped_and_named(run, monkeypatch):
    monkeypatch.setenv("HANGING", "route")
    status, out = run("--tools", "memcheck", "--calls", "route", "--timeout=1")
    assert status == 1
    assert "ran out of time; 1 did not pass: route" in out


def test_what_is_missing_is_named(run, monkeypatch, tmp_path):
    with pytest.raises(SystemExit, match=r"found no .*absent"):
        run("--sanitizer", str(tmp_path / "absent"))
    with pytest.raises(SystemExit, match="no call matches 'gem'"):
        run("--calls", "gem")
    monkeypatch.setattr(sanitize, "SUITE", REAL_SUITE)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(SystemExit, match="no CUDA GPU"):
        run()


def test_the_real_suite_s_verdicts_are_understood(tmp_path):
    job = sanitize.Job("memcheck", ["route", "absent", "swizzle"], tmp_path)
    command = [sys.executable, REAL_SUITE, "--device=cpu", *job.calls]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    job.status, job.output = result.returncode, result.stdout
    assert job.failure().endswith("exit status 1; 1 did not pass: absent")
