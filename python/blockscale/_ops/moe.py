"""The expert layer: gate and up projections, an activation, and a down projection."""

import math

import torch
from torch import Tensor

from blockscale._checks import (
    INDEX_TYPES,
    bad,
    check_count,
    check_device,
    check_finite,
    check_fits,
    check_floats,
    check_tensor,
)
from blockscale._native import operator, ops
from blockscale._ops.activation import PLAIN_SWIGLU, Activation, GeGLU, SwiGLU, check_activation
from blockscale._ops.linear import linear
from blockscale._ops.products import as_index, check_operands, input_operand, make_output, row_hint
from blockscale._ops.route import route_arguments
from blockscale._ops.router import Router
from blockscale._ops.shared_expert import (
    Shared,
    SharedWeight,
    check_packed_without_gate,
    check_shared,
    shared_input_format,
)
from blockscale._tensors.matrices import (
    as_matrix,
    as_output_matrix,
    check_writable,
    with_contiguous_rows,
)
from blockscale._tensors.pack import PackedWeight, packed_operand
from blockscale._tensors.qtensor import QTensor, as_operand

_ACTIVATION_NUMBERS = {"bf16": 0, "fp8": 1, "nvfp4": 2}
_GELU_NUMBERS = {"tanh": 1, "none": 2}
_RELU2_NUMBER = 3
_MOST_BYTES = 1 << 62

_Arguments = tuple[Tensor | int | float | bool | None, ...]

_masked_moe = operator("masked_moe")
_moe = operator("moe")
_moe_with_shared = operator("moe_with_shared")
_routed_moe = operator("routed_moe")
_routed_moe_with_shared = operator("routed_moe_with_shared")


def moe(
    x: Tensor | QTensor,
    gate_up: PackedWeight,
    down: PackedWeight,
    weights: Tensor,
    ids: Tensor,
    *,
    activation: Activation = PLAIN_SWIGLU,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    first_expert: int = 0,
    expert_map: Tensor | None = None,
    scale: float = 1.0,
    shared: Shared | None = None,
    workspace: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """For x [T, H], the sum over each token's slots of scale * weight * expert(x).

    `gate_up` is [E, 2 I, H], packed with `gate_up=`, and `down` is [E, H, I]. `weights` and `ids`
    are [T, k]. The local expert is expert_map[id], or else id - first_expert; one that does not
    exist adds nothing. `out` may be `x`.

    `shared` is a dense expert, ([2 I', H], [H, I']), that every token takes with weight 1 and
    without `scale`. Its weights are QTensors, with the gate rows first, or packed.

    If the activation has no gate, `gate_up` is [E, I, H] and packed without `gate_up=`, and the
    shared expert's is [I', H].
    """
    experts = _expert_arguments("moe", gate_up, down, activation, gate_up_bias, down_bias)
    if shared is not None:
        experts += _shared_arguments("moe", shared, gate_up, down)
    check_routed_input("moe", x, down, weights, ids)
    local = _local_arguments("moe", first_expert, expert_map, scale, down.device)
    out = make_output("moe", x, x.shape[-1], out, out_dtype)
    (_moe if shared is None else _moe_with_shared)(
        as_output_matrix("moe", "out", out),
        _workspace_bytes("moe", workspace, down.device),
        *input_operand(x, is_stacked=False, by_rows=True),
        *experts,
        *(as_matrix(weights), as_matrix(ids), *local),
    )
    return out


def routed_moe(
    x: Tensor | QTensor,
    gate_up: PackedWeight,
    down: PackedWeight,
    router: Router,
    *,
    ids: Tensor | None = None,
    activation: Activation = PLAIN_SWIGLU,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    first_expert: int = 0,
    shared: Shared | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    constant_weights: bool = False,
) -> Tensor:
    """`linear` by the router's weight to float32 logits, `route`, and `moe`.

    On Hopper, a thin layer takes three launches for all that. `ids` is `route`'s, as in hash
    routing, and `constant_weights` is `linear`'s.
    """
    name = "routed_moe"
    experts = _expert_arguments(name, gate_up, down, activation, gate_up_bias, down_bias)
    if shared is not None:
        experts += _shared_arguments(name, shared, gate_up, down)
    _check_input(name, x, down)
    if not isinstance(router, Router):
        raise bad(name, "router", "be a Router", router)
    check_operands(f"{name}: the router", x, router.weight, "EH")
    check_count(name, "first_expert", first_expert, 0)
    out = make_output(name, x, x.shape[-1], out, out_dtype)
    logits = linear(x, router.weight, out_dtype=torch.float32, constant_weights=constant_weights)
    choice = router.top_k, router.score, router.bias, router.normalize, router.scale
    (_routed_moe if shared is None else _routed_moe_with_shared)(
        as_output_matrix(name, "out", out),
        None,
        *input_operand(x, is_stacked=False, by_rows=True),
        *experts,
        first_expert,
        *route_arguments(name, logits, *choice, groups=None, group_score="top2", ids=ids),
    )
    return out


def masked_moe(
    x: Tensor | QTensor,
    gate_up: PackedWeight,
    down: PackedWeight,
    counts: Tensor,
    *,
    activation: Activation = PLAIN_SWIGLU,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    expected_rows: int | None = None,
    workspace: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """For x [E, C, H], each expert's unweighted results on its first counts[e] rows.

    The other rows are not written. `expected_rows`, a typical count, only guides the kernel.
    """
    name = "masked_moe"
    experts = _expert_arguments(name, gate_up, down, activation, gate_up_bias, down_bias)
    _check_input(name, x, down)
    count = down.shape[0]
    if len(x.shape) != 3 or x.shape[0] != count:
        raise ValueError(f"{name}: x must have shape [{count}, C, H], got shape {list(x.shape)}")
    counts = as_index(name, "counts", counts, count, down.device)
    out = make_output(name, x, x.shape[-1], out, out_dtype)
    check_writable(name, "out", out)
    _masked_moe(
        out,
        _workspace_bytes(name, workspace, down.device),
        *input_operand(x, is_stacked=True, by_rows=True),
        *experts,
        counts,
        row_hint(name, expected_rows),
    )
    return out


def moe_workspace_bytes(
    gate_up: PackedWeight, down: PackedWeight, rows: int, *, shared: Shared | None = None
) -> int:
    """The size of a `workspace` that serves up to `rows`: T * k for `moe`, E * C for `masked_moe`.

    It does not depend on the number of experts, and stops growing near 2 GiB. A shared expert
    adds up to 512 MiB, and needs T rows even if k is 0.
    """
    _check_packed("moe_workspace_bytes", gate_up, down)
    is_gated = gate_up.spec.rows != down.spec.columns
    _check_weights("moe_workspace_bytes", gate_up, down, is_gated)
    check_count("moe_workspace_bytes", "rows", rows, 0, _MOST_BYTES)
    _, hidden, width = down.shape
    shared_width = 0
    if shared is not None:
        shared_width = check_shared("moe_workspace_bytes", shared, hidden, down.device, is_gated)
    return int(ops.moe_workspace_bytes(hidden, width, rows, shared_width))


def _check_packed(operation: str, gate_up: PackedWeight, down: PackedWeight) -> None:
    for name, w in (("gate_up", gate_up), ("down", down)):
        if not isinstance(w, PackedWeight):
            raise bad(operation, name, "be a PackedWeight (Experts takes QTensors)", w)


def _check_weights(
    operation: str, gate_up: PackedWeight, down: PackedWeight, is_gated: bool
) -> None:
    if not is_gated:
        check_packed_without_gate(operation, "gate_up", gate_up)
    elif gate_up.spec.gate_up is None:
        raise ValueError(
            f"{operation}: gate_up must be packed with gate_up='halves' or 'interleaved', got None"
        )
    if down.spec.gate_up is not None:
        raise bad(operation, "down", "be packed without gate_up=", down.spec.gate_up)
    check_expert_shapes(operation, gate_up, down, is_gated)


def check_expert_shapes(
    operation: str, gate_up: PackedWeight | QTensor, down: PackedWeight | QTensor, is_gated: bool
) -> None:
    shape = gate_up.shape
    parts, rows = (2, "2 I") if is_gated else (1, "I")
    if len(shape) != 3 or shape[1] % (16 * parts) != 0 or 0 in shape[1:]:
        raise ValueError(
            f"{operation}: gate_up must have shape [E, {rows}, H], with H and I positive multiples "
            f"of 16, got shape {list(shape)}"
        )
    expected = (shape[0], shape[2], shape[1] // parts)
    if down.shape != expected:
        raise ValueError(
            f"{operation}: down must have shape {list(expected)} for gate_up of shape "
            f"{list(shape)} = [E, {rows}, H], got shape {list(down.shape)}"
        )
    if down.device != gate_up.device:
        raise ValueError(
            f"{operation}: down must be on {gate_up.device} like the rest, got {down.device}"
        )


def _projection(operation: str, name: str, w: PackedWeight, bias: Tensor | None) -> _Arguments:
    if bias is not None:
        check_fits(operation, f"{name}_bias", bias, w.shape[:2], w.device)
        bias = with_contiguous_rows(bias)
    return (*packed_operand(operation, w, name), _ACTIVATION_NUMBERS[w.input_format], bias)


def _expert_arguments(
    operation: str,
    gate_up: PackedWeight,
    down: PackedWeight,
    activation: Activation,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
) -> _Arguments:
    check_activation(operation, activation)
    _check_packed(operation, gate_up, down)
    _check_weights(operation, gate_up, down, activation.is_gated)
    return (
        *_projection(operation, "gate_up", gate_up, gate_up_bias),
        *_projection(operation, "down", down, down_bias),
        down.spec.columns,
        gate_up.spec.gate_up == "halves",
        *_activation_arguments(activation),
    )


def _activation_arguments(rule: Activation) -> _Arguments:
    """The number of its ActivationKind, and the fields of a SwiGlu."""
    if isinstance(rule, SwiGLU):
        return 0, math.inf if rule.limit is None else rule.limit, rule.alpha, rule.up_offset
    kind = _GELU_NUMBERS[rule.approximate] if isinstance(rule, GeGLU) else _RELU2_NUMBER
    return kind, math.inf, 1.0, 0.0


def _local_arguments(
    operation: str, first_expert: int, expert_map: Tensor | None, scale: float, device: torch.device
) -> _Arguments:
    check_count(operation, "first_expert", first_expert, 0)
    check_finite(operation, "scale", scale)
    if expert_map is not None:
        check_tensor(operation, "expert_map", expert_map, INDEX_TYPES)
        if expert_map.dim() != 1 or len(expert_map) == 0:
            raise bad(operation, "expert_map", "be a vector with an entry for each id", expert_map)
        expert_map = as_index(operation, "expert_map", expert_map, len(expert_map), device)
    return first_expert, expert_map, scale


def _shared_projection(
    operation: str, name: str, w: SharedWeight, routed: PackedWeight
) -> _Arguments:
    operand = as_operand(w) if isinstance(w, QTensor) else packed_operand(operation, w, name)
    return (*operand, _ACTIVATION_NUMBERS[shared_input_format(w, routed.input_format)])


def _shared_arguments(
    operation: str, shared: Shared, gate_up: PackedWeight, down: PackedWeight
) -> _Arguments:
    is_gated = gate_up.spec.gate_up is not None
    width = check_shared(operation, shared, down.spec.rows, down.device, is_gated)
    first, second = shared
    order = first.spec.gate_up if isinstance(first, PackedWeight) else None
    # Packing with either order interleaves FP4, and leaves FP8 as it is.
    is_halves = order is None or (order == "halves" and first.format == "fp8")
    return (
        *_shared_projection(operation, "shared gate_up", first, gate_up),
        *_shared_projection(operation, "shared down", second, down),
        width,
        is_halves,
    )


def _check_input(operation: str, x: Tensor | QTensor, down: PackedWeight) -> None:
    if not isinstance(x, QTensor):
        check_floats(operation, "x", x)
    elif x.format != "fp8":
        raise bad(operation, "x", "be a float tensor or an FP8 QTensor", x.format)
    check_device(operation, "x", x.data if isinstance(x, QTensor) else x, down.device)
    if x.shape[-1] != down.spec.rows:
        raise ValueError(
            f"{operation}: x must have H = {down.spec.rows} like the experts, "
            f"got shape {list(x.shape)}"
        )


def check_routed_input(
    operation: str, x: Tensor | QTensor, down: PackedWeight, weights: Tensor, ids: Tensor
) -> None:
    _check_input(operation, x, down)
    check_tensor(operation, "ids", ids, INDEX_TYPES)
    if ids.shape[:-1] != x.shape[:-1] or ids.dim() == 0:
        raise bad(operation, "ids", f"have shape [T, k] for x of shape {list(x.shape)}", ids)
    check_device(operation, "ids", ids, down.device)
    check_fits(operation, "weights", weights, ids.shape, down.device)


def _workspace_bytes(operation: str, space: Tensor | None, device: torch.device) -> Tensor | None:
    if space is None:
        return None
    if not isinstance(space, Tensor) or not space.is_contiguous() or space.numel() == 0:
        raise bad(operation, "workspace", "be a contiguous tensor that is not empty", space)
    check_device(operation, "workspace", space, device)
    return space if space.dtype == torch.uint8 else space.unsqueeze(-1).view(torch.uint8).view(-1)
