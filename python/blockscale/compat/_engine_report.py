"""The table, logged at start-up, of who runs what and why."""

import collections
import dataclasses
import io
import re
from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table

import blockscale as bs

_MOST_NAMES = 4


@dataclasses.dataclass(frozen=True)
class Verdict:
    what: str
    is_ours: bool
    why: str


def _short_names(modules: list[str]) -> str:
    """Each name from its last number on, once."""
    names = list(dict.fromkeys(re.sub(r"^.*\b\d+\.", "", name) for name in modules))
    more = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {more} more" if more > 0 else "")


def table(verdicts: Iterable[tuple[str, Verdict]], engine: str) -> str:
    """A row for each verdict, with the modules that got it. Ours come first."""
    modules = collections.defaultdict(list)
    for name, verdict in verdicts:
        modules[verdict].append(name)
    rows = Table("what", "layers", "runs in", "why", "modules", box=box.ASCII2, show_edge=False)
    for verdict in sorted(modules, key=lambda verdict: not verdict.is_ours):
        runner = "blockscale" if verdict.is_ours else engine
        names = modules[verdict]
        rows.add_row(verdict.what, str(len(names)), runner, verdict.why, _short_names(names))
    text = io.StringIO()
    Console(file=text, width=1000, markup=False, emoji=False, color_system=None).print(rows)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def heading(model: object, checked: Iterable[str]) -> str:
    mode = ", batch-invariant" if bs.get_options().batch_invariant else ""
    return (
        f"blockscale {bs.__version__} in {type(model).__name__}{mode}. "
        f"Checked against the reference: {', '.join(checked) or 'nothing'}."
    )
