"""The public face of a checkpoint."""

import os

import torch
from torch import Tensor

import blockscale as bs
from blockscale.checkpoint._experts import StoredExperts
from blockscale.checkpoint._files import Files
from blockscale.checkpoint._formats import describe
from blockscale.checkpoint._tensors import Tensors
from blockscale.checkpoint._weights import read_weight

INPUT_FORMATS = (None, "bf16", "fp8", "nvfp4", "fastest")


class Checkpoint:
    """A folder of safetensors files, one such file, or a Hub id. It reads only what is asked for.

    Whatever is broken, missing or unsupported raises a ValueError that names the file and tensor.
    """

    __module__ = "blockscale"

    def __init__(self, path_or_hub_id: str | os.PathLike[str], revision: str | None = None) -> None:
        self._tensors = Tensors(Files(path_or_hub_id, revision))

    def weight(
        self, module_name: str, device: torch.device | str | int = "cpu"
    ) -> "bs.QTensor | Tensor":
        """The weight of a module such as "layers.3.attn.wq_b"; a tensor if it is not quantized."""
        _check_name("weight", module_name)
        stored = describe(self._tensors, module_name)
        if stored.format is None:
            return self._tensors.read(stored.data).to(device)
        return read_weight(self._tensors, stored).to(device)

    def experts(
        self,
        module_name: str,
        device: torch.device | str | int = "cpu",
        experts: range | None = None,
        input_format: str | None = None,
        *,
        activation: "bs.Activation | None" = None,
    ) -> "bs.Experts":
        """A layer such as "layers.3.ffn.experts", with its activation and biases.

        `experts` are the ones that this rank holds; by default, all. `activation` takes the place
        of the config's, which is refused if it is unclear or none of ours.
        """
        _check_name("experts", module_name)
        check_input_format("Checkpoint.experts", input_format)
        if not isinstance(activation, bs.Activation | None):
            rule = "be a SwiGLU, a GeGLU or a ReLU2"
            raise bs.checks.bad("Checkpoint.experts", "activation", rule, activation)
        stored = StoredExperts(self._tensors, module_name)
        stored.check_supported()
        experts = range(stored.count) if experts is None else experts
        if not (
            isinstance(experts, range)
            and experts.step == 1
            and 0 <= experts.start <= experts.stop <= stored.count
        ):
            raise ValueError(
                f"Checkpoint.experts: experts must be a range with step 1 within the "
                f"{stored.count} of {module_name}, got {experts!r}"
            )
        activation = stored.activation() if activation is None else activation
        return stored.load(experts, torch.device(device), input_format, activation)

    def __repr__(self) -> str:
        return f"Checkpoint({self._tensors.files.source!r})"


def check_input_format(operation: str, input_format: str | None) -> None:
    if input_format not in INPUT_FORMATS:
        raise ValueError(
            f"{operation}: input_format must be one of {INPUT_FORMATS}, got {input_format!r}"
        )


def _check_name(method: str, name: object) -> None:
    if not isinstance(name, str):
        raise ValueError(f"Checkpoint.{method}: module_name must be a string, got {name!r}")
