"""The manual's examples run, and its signatures are the code's.

A block that opens with "```python" is an example. One that opens with "```python signature" states
signatures.
"""

import inspect
import re
import shlex

import pytest

import blockscale as bs
from support import ROOT
from support.models import command

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# What the signatures call an instance of each class.
INSTANCES = {
    "checkpoint": bs.Checkpoint,
    "experts": bs.Experts,
    "layer": bs.distributed.ExpertParallel,
}


def blocks(page, kind):
    found = re.findall(r"^```(.*)\n((?:.*\n)*?)```$", page.read_text(), re.MULTILINE)
    assert {name for name, _ in found if name.startswith("py")} <= {"python", "python signature"}
    return [text for name, text in found if name == kind]


def pages_with(kind):
    pages = [page for page in PAGES if blocks(page, kind)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def make_checkpoints(page):
    """Runs the page's `blockscale quantize` lines that name a model on the Hub."""
    for text in blocks(page, "sh"):
        for line in re.findall(r"^blockscale (quantize \w+/.*)", text, re.MULTILINE):
            words = shlex.split(line, comments=True)
            try:
                bs.Checkpoint(words[1])
            except ValueError as error:
                pytest.skip(f"the Hub cannot be reached: {error}")
            assert command(*words).exit_code == 0


@pages_with("python")
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_checkpoints(page)
    names = {}
    with bs.options():
        for text in blocks(page, "python"):
            exec(compile(text, page.name, "exec"), names)
    assert names["bs"] is bs


def real_parameters(path):
    first, *rest = path.split(".")
    if first == "bs":
        return list(inspect.signature(eval(path, {"bs": bs})).parameters.values())
    method = getattr(INSTANCES[first], rest[0] if rest else "forward")
    return list(inspect.signature(method).parameters.values())[1:]


@pages_with("python signature")
def test_signatures_are_the_real_ones(page):
    for text in blocks(page, "python signature"):
        for statement in re.split(r"\n(?=\S)", re.sub(r" *#.*", "", text).strip()):
            path, arguments = re.fullmatch(
                r"(?s)(?:[\w, ]+ = )?([\w.]+)(\(.*\))", statement
            ).groups()
            names = {"bs": bs}
            exec(compile(f"def stated{arguments}: pass", page.name, "exec"), names)
            stated = list(inspect.signature(names["stated"]).parameters.values())
            real = [each.replace(annotation=each.empty) for each in real_parameters(path)]
            assert stated == real, path
