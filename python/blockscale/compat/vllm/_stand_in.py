"""Fits vLLM to the stand-in for DeepGEMM, which needs no compiler and refuses some calls."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from vllm.logger import init_logger
from vllm.utils import deep_gemm as wrappers

from blockscale.compat import deep_gemm

_BUNDLED = "vllm.third_party.deep_gemm"


def _or_bundled(name: str, ours: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(ours)
    def call(*arguments: Any, **options: Any) -> Any:
        try:
            return ours(*arguments, **options)
        except NotImplementedError as refusal:  # which comes before any launch
            init_logger("vllm.blockscale").warning_once(
                "%s. vLLM's own DeepGEMM runs such calls.", str(refusal)
            )
        return getattr(importlib.import_module(_BUNDLED), name)(*arguments, **options)

    return call


class _StandIn:
    """What vLLM takes for the module."""

    def __getattr__(self, name: str) -> Any:
        found = getattr(deep_gemm, name)
        setattr(self, name, _or_bundled(name, found) if callable(found) else found)
        return getattr(self, name)


def install_stand_in() -> None:
    module = _StandIn()
    wrappers._import_deep_gemm = lambda: module
    wrappers._deep_gemm_nvcc_path = lambda: "none is needed"
    wrappers._nvcc_version = lambda nvcc: None
    wrappers.is_deep_gemm_supported.cache_clear()
