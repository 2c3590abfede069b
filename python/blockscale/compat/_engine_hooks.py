"""Checks and replaces the functions of an engine that a plug-in counts on."""

import inspect
import pkgutil
import sys
from collections.abc import Callable, Mapping
from typing import Any


def check_hooks(hooks: Mapping[str, str]) -> None:
    """From names to their parameters. A hook may gain some at its end, if they have defaults."""
    for name, expected in hooks.items():
        try:
            hook = pkgutil.resolve_name(name)
        except (ImportError, AttributeError) as error:
            raise RuntimeError(f"the hook {name} is missing ({error})") from error
        if not expected:
            continue
        parameters, count = inspect.signature(hook).parameters, len(expected.split())
        added = list(parameters.values())[count:]
        if list(parameters)[:count] != expected.split() or any(p.default is p.empty for p in added):
            raise RuntimeError(
                f"the hook {name} takes ({', '.join(parameters)}), "
                f"not ({', '.join(expected.split())})"
            )


def replace_everywhere(package: str, stock: Callable[..., Any], ours: Callable[..., Any]) -> None:
    """Also in the modules that have imported the function by name."""
    for name, module in list(sys.modules.items()):
        if name.startswith(f"{package}.") and vars(module).get(stock.__name__) is stock:
            setattr(module, stock.__name__, ours)
