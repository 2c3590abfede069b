"""The environment that ./dev sets up."""

import os
import runpy
import shutil
import subprocess

from support import ROOT


def test_pip_in_the_venv_is_the_venvs_own(tmp_path, monkeypatch):
    for name in ("dev", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    monkeypatch.setenv("PATH", os.environ["PATH"])  # restores what ./dev changes
    runpy.run_path(str(tmp_path / "dev"))["create_venv"]()
    (tmp_path / "python").mkdir()
    (tmp_path / "python" / "pip.py").write_text("import sys; print(sys.prefix)")
    result = subprocess.run(["pip"], cwd=tmp_path / "python", capture_output=True, check=True)
    assert result.stdout.decode().strip() == str(tmp_path / ".venv")
