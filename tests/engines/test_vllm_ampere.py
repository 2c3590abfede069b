"""vLLM reads the card as it is imported, so each older one gets a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("card", ["A100", "RTX 4090"])
def test_fp4_and_v4_are_ours_on_older_cards(card):
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("ampere_cases.py")]
    subprocess.run(command, env=os.environ | {"PRETENDED_GPU": card}, check=True)
