import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def labels(folder):
    return {p.name: re.findall(r">([^<>]+)</text>", p.read_text()) for p in folder.glob("*.svg")}


def test_the_manual_s_plots_show_its_tables(tmp_path):
    subprocess.run([sys.executable, ROOT / "tools/plot_figures.py", "--out", tmp_path], check=True)
    drawn = labels(tmp_path)
    assert "NVFP4" in drawn["headline.svg"]
    assert drawn == labels(ROOT / "docs/plots"), "run tools/plot_figures.py"
