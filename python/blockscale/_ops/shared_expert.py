"""The rules for a shared expert's two weights, for `moe` and `Experts`."""

from collections.abc import Sequence

import torch

from blockscale._checks import bad
from blockscale._tensors.formats import FORMATS
from blockscale._tensors.pack import PackedWeight
from blockscale._tensors.qtensor import QTensor

SharedWeight = QTensor | PackedWeight
Shared = Sequence[SharedWeight]  # gate_up and down


def check_shared(
    operation: str, shared: Shared, hidden: int, device: torch.device, is_gated: bool
) -> int:
    """Returns its width."""
    if not isinstance(shared, tuple | list):
        raise bad(operation, "shared", "be a pair (gate_up, down)", shared)
    if len(shared) != 2:
        raise ValueError(
            f"{operation}: shared must be a pair (gate_up, down), got a length of {len(shared)}"
        )
    for name, w in zip(("shared gate_up", "shared down"), shared, strict=True):
        if not isinstance(w, QTensor | PackedWeight):
            raise bad(operation, name, "be a QTensor or a PackedWeight", w)
        if w.device != device:
            raise ValueError(
                f"{operation}: {name} must be on {device} like the rest, got {w.device}"
            )
    gate_up, down = shared
    shape = gate_up.shape
    parts, rows = (2, "2 I'") if is_gated else (1, "I'")
    if len(shape) != 2 or shape[1] != hidden or shape[0] % (16 * parts) != 0 or shape[0] == 0:
        raise ValueError(
            f"{operation}: shared gate_up must have shape [{rows}, {hidden}], with I' a positive "
            f"multiple of 16, got shape {list(shape)}"
        )
    width = shape[0] // parts
    if down.shape != (hidden, width):
        raise ValueError(
            f"{operation}: shared down must have shape {[hidden, width]} for shared gate_up of "
            f"shape {list(shape)} = [{rows}, H], got shape {list(down.shape)}"
        )
    if isinstance(down, PackedWeight) and down.spec.gate_up is not None:
        raise bad(operation, "shared down", "be packed without gate_up=", down.spec.gate_up)
    if not is_gated and isinstance(gate_up, PackedWeight):
        check_packed_without_gate(operation, "shared gate_up", gate_up)
    return width


def check_packed_without_gate(operation: str, name: str, w: PackedWeight) -> None:
    if w.spec.gate_up is not None:
        rule = "be packed without gate_up= for an activation that has no gate"
        raise bad(operation, name, rule, w.spec.gate_up)


def shared_input_format(w: SharedWeight, routed: str) -> str:
    """A plain FP4 weight follows the routed experts where it can. FP8 is fast only in its own."""
    if isinstance(w, PackedWeight):
        return w.input_format
    if w.format == "fp8" or (w.format == "nvfp4" and routed == "fp8"):
        return FORMATS[w.format].input_format
    return routed
