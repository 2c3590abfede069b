"""Argument checks. A message names the operation, the rule and the value received."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32)
INDEX_TYPES = (torch.int32, torch.int64)
MOST_ROWS = 1 << 30  # or columns
FLOAT32_MAX = torch.finfo(torch.float32).max
FLOAT32_TINY = 2.0**-149


def describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} of shape {list(value.shape)}"
    if value is None or isinstance(value, str | int | float | tuple | torch.dtype):
        return repr(value)
    return f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")


def bad(operation: str, name: str, rule: str, value: object) -> ValueError:
    return ValueError(f"{operation}: {name} must {rule}, got {describe(value)}")


def check_choice(operation: str, name: str, value: object, choices: Collection[object]) -> None:
    if isinstance(value, Tensor) or value not in tuple(choices):
        raise bad(operation, name, f"be one of {', '.join(map(repr, choices))}", value)


def check_tensor(operation: str, name: str, value: object, dtypes: Collection[torch.dtype]) -> None:
    if not isinstance(value, Tensor) or value.dtype not in dtypes:
        names = " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        raise bad(operation, name, f"be a tensor of {names}", value)
    if value.layout != torch.strided or value.is_nested:
        raise ValueError(f"{operation}: {name} must be a dense tensor, got a sparse or nested one")


def check_floats(operation: str, name: str, value: Tensor) -> None:
    """`value` is [..., K] in one of the three float types."""
    check_tensor(operation, name, value, FLOAT_TYPES)
    if value.dim() == 0:
        raise bad(operation, name, "have a dimension", value)


def check_device(operation: str, name: str, value: Tensor, device: torch.device) -> None:
    if value.device != device:
        raise ValueError(
            f"{operation}: {name} must be on {device} like the rest, got {value.device}"
        )


def check_fits(
    operation: str,
    name: str,
    value: Tensor,
    shape: Sequence[int],
    device: torch.device,
    dtypes: Collection[torch.dtype] = FLOAT_TYPES,
) -> None:
    """A tensor whose shape and device the other arguments have settled."""
    check_tensor(operation, name, value, dtypes)
    check_device(operation, name, value, device)
    if value.shape != tuple(shape):
        raise bad(operation, name, f"have shape {list(shape)}", value)


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def is_integer(value: object) -> bool:
    """Tracing may pass a symbolic one."""
    return isinstance(value, int | torch.SymInt) and not isinstance(value, bool)


def check_count(operation: str, name: str, value: int, least: int, most: int = MOST_ROWS) -> None:
    if not is_integer(value) or not least <= value <= most:
        raise bad(operation, name, f"be an integer from {least} to {most}", value)


def check_finite(operation: str, name: str, value: float) -> None:
    if not is_number(value) or not abs(value) <= FLOAT32_MAX:
        raise bad(operation, name, "be finite as a float32", value)


def check_positive(operation: str, name: str, value: float) -> None:
    if not is_number(value) or not FLOAT32_TINY <= value <= FLOAT32_MAX:
        raise bad(operation, name, "be positive and finite as a float32", value)


def check_not_negative(operation: str, name: str, value: float) -> None:
    if not is_number(value) or not 0 <= value <= FLOAT32_MAX:
        raise bad(operation, name, "be finite and not negative", value)


def check_search(operation: str, x: Tensor, search: bool, importance: Tensor | None) -> bool:
    """Returns whether an FP4 quantizer is to search."""
    check_choice(operation, "search", search, (False, True))
    if importance is not None:
        check_fits(operation, "importance", importance, x.shape[-1:], x.device)
    return search or importance is not None


def check_global_scale(
    operation: str, scale: Tensor, leading: torch.Size, device: torch.device
) -> Tensor:
    """Returns `scale` shaped as a prefix of `leading`. Checkpoints may store one value as [1]."""
    check_tensor(operation, "global_scale", scale, (torch.float32,))
    check_device(operation, "global_scale", scale, device)
    if scale.shape == leading[: scale.dim()]:
        return scale
    if scale.numel() == 1:
        return scale.view(())
    raise bad(operation, "global_scale", f"have a prefix of {list(leading)} as its shape", scale)
