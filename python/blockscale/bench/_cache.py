"""Weights that are kept from one token count to the next, and then freed all together."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")

_results: dict[Any, Any] = {}


def kept(function: Callable[_P, _T]) -> Callable[_P, _T]:
    @functools.wraps(function)
    def look_up(*arguments: _P.args, **keywords: _P.kwargs) -> _T:
        key = (function, arguments, *keywords.items())
        if key not in _results:
            _results[key] = function(*arguments, **keywords)
        result: _T = _results[key]
        return result

    return look_up


def forget() -> None:
    _results.clear()
