"""Process-wide settings."""

import functools
from collections.abc import Callable
from typing import ParamSpec

import torch

from blockscale import get_options, set_options
from blockscale.checks import check_count

_Arguments = ParamSpec("_Arguments")

INDEX_TYPES = (torch.int32, torch.int64)
RESULT_TYPES = (torch.bfloat16, torch.float32)

_compile_mode = 0


def not_offered(operation: str, what: str) -> NotImplementedError:
    return NotImplementedError(f"{operation}: blockscale's deep_gemm does not offer {what}")


def _all_sms() -> int:
    if not torch.cuda.is_available():
        return torch.get_num_threads()
    return int(torch.cuda.get_device_properties().multi_processor_count)


def get_num_sms() -> int:
    return min(get_options().num_sms or _all_sms(), _all_sms())


def set_num_sms(new_num_sms: int) -> None:
    """0 stands for all."""
    check_count("set_num_sms", "the count", new_num_sms, 0, _all_sms())
    set_options(num_sms=None if new_num_sms in (0, _all_sms()) else new_num_sms)


def get_deterministic_algorithms() -> bool:
    return get_options().batch_invariant


def use_deterministic_algorithms(enabled: bool) -> None:
    set_options(batch_invariant=enabled)


def set_pdl(enabled: bool) -> None:
    """Changes nothing: kernels always overlap their start with the prior one's end."""


def get_compile_mode() -> int:
    return _compile_mode


def set_compile_mode(mode: int) -> None:
    """Mode 1 only compiles. There is nothing to compile, so the GEMMs then return at once."""
    global _compile_mode
    check_count("set_compile_mode", "mode", mode, 0, 1)
    _compile_mode = mode


def unless_only_compiling(gemm: Callable[_Arguments, None]) -> Callable[_Arguments, None]:
    @functools.wraps(gemm)
    def run(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> None:
        if _compile_mode == 0:
            gemm(*arguments, **options)

    return run
