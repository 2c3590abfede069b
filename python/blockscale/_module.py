"""The linear layer as a module."""

from torch import Tensor

from blockscale._checks import bad, check_fits
from blockscale._holder import WeightHolder
from blockscale._linear import linear
from blockscale._pack import PackedWeight
from blockscale._qtensor import QTensor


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
        if not isinstance(w, QTensor | PackedWeight):
            raise bad("Linear", "w", "be a QTensor or a PackedWeight", w)
        if len(w.shape) != 2:
            raise ValueError(f"Linear: w must have shape [N, K], got shape {list(w.shape)}")
        if bias is not None:
            check_fits("Linear", "bias", bias, w.shape[:1], w.device)
        super().__init__(w, bias, input_format, None)
        self.out_features, self.in_features = w.shape

    def forward(self, x: Tensor | QTensor) -> Tensor:
        return linear(x, self.weight, bias=self._buffers["bias"])

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"{super().extra_repr()}"
        )
