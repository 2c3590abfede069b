"""`blockscale run`, and how the stand-in looks to an engine that probes it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import blockscale as bs
from blockscale.cli import app
from blockscale.cli._run import environment
from blockscale.compat import deep_gemm
from support import ROOT

SERVER = """
import multiprocessing, sys

def owner():
    import importlib.util, torch
    assert importlib.util.find_spec("deep_gemm")
    from deep_gemm.utils.layout import get_mn_major_tma_aligned_tensor
    import deep_gemm.utils.math
    import neighbour
    assert deep_gemm.get_mn_major_tma_aligned_tensor is get_mn_major_tma_aligned_tensor
    assert not torch.cuda.is_initialized()
    return deep_gemm.__name__

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as workers:
        print(workers.apply(owner), *sys.argv[1:])
    sys.exit(7)
"""


@pytest.fixture
def python(tmp_path):
    """Runs Python where another deep_gemm is installed."""
    (tmp_path / "site").mkdir()
    for name in ("deep_gemm", "neighbour"):
        (tmp_path / "site" / f"{name}.py").write_text("is_real = True")
    path = os.pathsep.join([str(tmp_path / "site"), str(Path(deep_gemm.__file__).parents[3])])
    return lambda *arguments: subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
        check=False,
    )


def test_a_servers_workers_get_ours(python, tmp_path):
    (tmp_path / "server.py").write_text(SERVER)
    result = python(
        "-m", "blockscale", "run", sys.executable, tmp_path / "server.py", "--help", "-x"
    )
    assert (result.returncode, result.stdout) == (7, "blockscale.compat.deep_gemm --help -x\n")


def test_importing_ours_shadows_nothing(python):
    result = python("-c", "import blockscale.compat.deep_gemm, deep_gemm; print(deep_gemm.is_real)")
    assert result.stdout == "True\n"


def test_an_engine_cannot_quietly_do_without(python):
    engine = "try: import deep_gemm\nexcept Exception: pass"
    result = python(
        "-m",
        "blockscale",
        "run",
        sys.executable,
        "-S",
        "-c",
        "import sys; sys.modules['torch'] = None\n" + engine,
    )
    assert result.returncode == 1
    assert "cannot import blockscale" in result.stderr


@pytest.mark.parametrize(("major", "is_shadowed"), [(8, True), (9, True), (10, False), (12, False)])
def test_blackwell_keeps_its_own_deep_gemm(monkeypatch, major, is_shadowed):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (major, 0))
    assert ("_shadow" in environment().get("PYTHONPATH", "")) == is_shadowed


@pytest.mark.parametrize(("listed", "expected"), [("", "blockscale"), ("a,b", "a,b,blockscale")])
def test_a_list_of_vllms_plug_ins_gains_ours(monkeypatch, listed, expected):
    monkeypatch.setenv("VLLM_PLUGINS", listed)
    assert environment()["VLLM_PLUGINS"] == expected


def test_a_missing_program_is_named(python):
    result = python("-m", "blockscale", "run", "no-such-server")
    assert result.returncode == 127
    assert "cannot run no-such-server" in result.stderr


@pytest.mark.parametrize(("gpus", "has_cuda"), [(1, False), (1, True), (0, False)])
def test_a_build_that_cannot_use_the_gpu_is_told_at_the_start(monkeypatch, gpus, has_cuda):
    started = []
    monkeypatch.setattr(os, "execvpe", lambda program, *_: started.append(program))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(bs, "build_info", lambda: bs.BuildInfo(has_cuda, "portable"))
    result = CliRunner().invoke(app, ["run", "server"])
    assert started == ["server"]
    assert ("no CUDA kernels" in result.output) == (gpus > 0 and not has_cuda)


def test_the_manual_lists_every_name_as_offered_or_not():
    manual = (ROOT / "docs" / "deep-gemm.md").read_text()
    offered, missing = (
        set(
            re.findall(
                r"`(\w+)`",
                "".join(
                    re.findall(r"^\|[^|]*", manual.split(f"## {title}\n")[1].split("\n#")[0], re.M)
                ),
            )
        )
        for title in ("Offered", "Not offered")
    )
    assert offered == set(deep_gemm.__all__) - {"utils"}
    assert "fp8_mega_moe" in missing
    for name in missing:
        with pytest.raises(AttributeError, match=f"does not offer {name}"):
            getattr(deep_gemm, name)
