"""Linear layers as modules."""

from torch import Tensor

from blockscale._checks import bad, check_fits
from blockscale._ops.grouped import batched_linear
from blockscale._ops.holder import WeightHolder
from blockscale._ops.linear import linear
from blockscale._options import uses_hopper_kernels
from blockscale._tensors.pack import PackedWeight
from blockscale._tensors.qtensor import QTensor


class Linear(WeightHolder):
    """`linear` with a packed weight and an optional bias.

    Casts leave both as they are, and a move to another type of device packs the weight anew. The
    state dict holds the plain layout, with one-byte types as uint8 and a global scale for each row.
    """

    __module__ = "blockscale"  # as pickles name it

    def __init__(
        self,
        w: QTensor | PackedWeight,
        bias: Tensor | None = None,
        *,
        input_format: str | None = None,
    ) -> None:
        _check_weight("Linear", w, "NK")
        if bias is not None:
            check_fits("Linear", "bias", bias, w.shape[:1], w.device)
        super().__init__(w, bias, input_format, None)
        self.out_features, self.in_features = w.shape

    def forward(self, x: Tensor | QTensor) -> Tensor:
        return linear(x, self.weight, bias=self._buffers["bias"])

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"{super().extra_repr()}, kernel={_kernel_of(self.weight)}"
        )


class BatchedLinear(WeightHolder):
    """`batched_linear` with a packed weight [G, N, K]. It casts, moves and saves like `Linear`."""

    __module__ = "blockscale"  # as pickles name it

    def __init__(self, w: QTensor | PackedWeight, *, input_format: str | None = None) -> None:
        _check_weight("BatchedLinear", w, "GNK")
        super().__init__(w, None, input_format, None)

    def forward(self, x: Tensor | QTensor) -> Tensor:
        return batched_linear(x, self.weight)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, kernel={_kernel_of(self.weight)}"


def _kernel_of(w: PackedWeight) -> str:
    """For a float x."""
    if w.device.type != "cuda":
        return "cpu" if w.device.type == "cpu" else "none"
    if uses_hopper_kernels(w.device):
        return "hopper"
    return "general" if w.format == "fp8" and w.spec.block[1] == 32 else "portable"


def _check_weight(operation: str, w: QTensor | PackedWeight, axes: str) -> None:
    if not isinstance(w, QTensor | PackedWeight):
        raise bad(operation, "w", "be a QTensor or a PackedWeight", w)
    if len(w.shape) != len(axes):
        raise ValueError(
            f"{operation}: w must have shape [{', '.join(axes)}], got shape {list(w.shape)}"
        )
