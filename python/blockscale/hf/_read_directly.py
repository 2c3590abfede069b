"""Finds the linear layers whose weight a model's own code reads, as in `self.wg.weight.dtype`.

A packed weight is no tensor, so those must stay as they are. Nothing but the source tells which
they are before the model has run.
"""

import ast
import functools
import inspect
import re
from collections.abc import Iterator

from torch import nn

_READ = re.compile(r"(\w+)\.([\w.]+?)\.weight\b(?:\.(\w+))?")
_ALSO_OF_PACKED_WEIGHTS = ("device", "shape")


def layers_read_directly(model: nn.Module) -> set[str]:
    found = set()
    for name, module in model.named_modules():
        paths = [path for kind in type(module).__mro__ for path in _paths_read_by(kind)]
        for variable, path in paths:
            # Another variable than self, as in a loop over blocks, may be any module inside.
            owners = [(name, module)] if variable == "self" else module.named_modules(prefix=name)
            found |= {f"{owner}.{path}".removeprefix(".") for owner, _ in owners}
    return found


@functools.cache
def _paths_read_by(kind: type) -> set[tuple[str, str]]:
    paths: set[tuple[str, str]] = set()
    for name, member in vars(kind).items():
        method = inspect.unwrap(member) if inspect.isfunction(member) else None
        if (
            inspect.isfunction(method)
            and "weight" in method.__code__.co_names
            and "init" not in name
        ):
            try:
                source = inspect.getsource(method)
            except OSError:  # it was typed into an interpreter
                continue
            paths.update(_paths(ast.parse(f"if True:\n{source}" if source[0] == " " else source)))
    return paths


def _paths(node: ast.AST) -> Iterator[tuple[str, str]]:
    if isinstance(node, ast.Attribute) and (match := _READ.match(ast.unparse(node))):
        if match[3] not in _ALSO_OF_PACKED_WEIGHTS:
            yield match[1], match[2]
        return
    is_training = isinstance(node, ast.If) and _holds_only_in_training(node.test)
    for child in getattr(node, "orelse", ()) if is_training else ast.iter_child_nodes(node):
        yield from _paths(child)


def _holds_only_in_training(test: ast.expr) -> bool:
    is_and = isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And)
    return "self.training" in map(ast.unparse, getattr(test, "values", ()) if is_and else [test])
