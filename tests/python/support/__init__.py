"""What the tests share."""

from pathlib import Path

ROOT = Path(__file__).parents[3]
DATA = ROOT / "tests" / "python" / "data"
