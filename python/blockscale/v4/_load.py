"""Reads the official files. Their headers are checked against the config before any weight."""

import dataclasses
import os

import torch
import torch.distributed as dist
from torch import Tensor

import blockscale as bs
from blockscale.checkpoint._checkpoint import check_input_format
from blockscale.checkpoint._experts import StoredExperts, bias_name
from blockscale.checkpoint._files import CONFIG, Files
from blockscale.checkpoint._formats import FLOATS, Stored, describe
from blockscale.checkpoint._stacking import Expert, UnfitExpertError, stack_experts
from blockscale.checkpoint._tensors import Tensors
from blockscale.checkpoint._weights import read_weight
from blockscale.checks import bad, check_count
from blockscale.v4._assemble import Assembly, expert_share
from blockscale.v4._config import Config, Shapes, read_config
from blockscale.v4._model import Model
from blockscale.v4._ranks import Collective, Ranks, ranks_of

_OPERATION = "v4.load"
_HASH_TABLE = ".tid2eid"
# Tensors of two dimensions that meet no matrix product.
_TABLES = ("embed", "_fn", ".ape", _HASH_TABLE)
# Each of these is joined with its sibling.
_JOINED = {".wq_a": ".wkv", ".wgate": ".wkv", ".w3": ".w1"}


def load(
    path_or_hub_id: str | os.PathLike[str],
    device: torch.device | str | int | None = None,
    *,
    group: "dist.ProcessGroup | None" = None,
    layers: int | None = None,
    input_format: str | None = "fastest",
    revision: str | None = None,
    all_reduce: Collective | None = None,
    all_gather: Collective | None = None,
) -> Model:
    """A DeepSeek-V4 on `device`: by default the current GPU, if there is one.

    With `group`, this rank's tensor-parallel share. With `layers`, only so many first ones.
    `input_format` is the routed experts'. `all_reduce` sums a tensor over the ranks, and
    `all_gather` joins their columns; each takes the place of torch.distributed's.
    """
    target = _device(device)
    check_input_format(_OPERATION, input_format)
    ranks = ranks_of(group, all_reduce, all_gather)
    tensors = Tensors(Files(path_or_hub_id, revision))
    config = _config(tensors)
    if layers is not None:
        check_count(_OPERATION, "layers", layers, 1, len(config.ratios))
        config = dataclasses.replace(config, ratios=config.ratios[:layers])
    ranks.check_divides(config)
    source = _Source(tensors, config, target, ranks, input_format)
    source.check()
    return Model(Assembly(config, target, ranks, source.read, source.routed).network())


def _device(given: torch.device | str | int | None) -> torch.device:
    has_gpu = torch.cuda.is_available() and bs.build_info().has_cuda
    if given is None:
        given = "cuda" if has_gpu else "cpu"
    try:
        device = torch.device(given)
    except (RuntimeError, TypeError):
        raise bad(_OPERATION, "device", "name the CPU or a GPU that is there", given) from None
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda" or not has_gpu or (device.index or 0) >= torch.cuda.device_count():
        raise bad(_OPERATION, "device", "be the CPU, or a GPU that this build can use", str(device))
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def _config(tensors: Tensors) -> Config:
    stored = tensors.config
    if not stored.settings:
        raise stored.error(f"a model needs its {CONFIG}, which is missing or empty")
    try:
        return read_config(stored.settings)
    except ValueError as error:
        raise stored.error(error) from None


@dataclasses.dataclass(frozen=True)
class _Source:
    tensors: Tensors
    config: Config
    device: torch.device
    ranks: Ranks
    input_format: str | None

    def check(self) -> None:
        self._check_weights(self.config.outer_shapes())
        for number in range(len(self.config.ratios)):
            self._check_weights(self.config.layer_shapes(number))
            name = f"layers.{number}.ffn.experts"
            self._check_weights(self.config.expert_shapes(f"{name}.0"))
            experts = StoredExperts(self.tensors, name)
            experts.check_supported()
            if experts.count != self.config.experts:
                cause = f"has {experts.count} experts, but the config says {self.config.experts}"
                raise self.tensors.error(name, cause)
            experts.check_present()
            experts.activation()

    def _check_weights(self, shapes: Shapes) -> None:
        found = {name: self._describe(name) for name in shapes}
        for name, stored in found.items():
            if cause := self._fault(stored, shapes[name]):
                header = self.tensors.header(stored.data)
                raise self.tensors.error(stored.data, f"{cause}, got {header}")
            parent, dot, last = name.rpartition(".")
            if dot + last in _JOINED:
                other = found[parent + _JOINED[dot + last]]
                if (stored.format, stored.block) != (other.format, other.block):
                    raise self.tensors.error(stored.data, f"must have the format of {other.data}")
            if last != "gate" and bias_name(stored) in self.tensors:
                raise self.tensors.error(bias_name(stored), "is a bias, which V4's layers lack")

    def _describe(self, name: str) -> Stored:
        is_bare = name.endswith((*_TABLES[1:], "_scale", "_base", "_sink", ".bias"))
        if is_bare and name not in self.tensors:
            raise self.tensors.error(name, "the checkpoint has no such tensor")
        return describe(self.tensors, name)

    def _fault(self, stored: Stored, shape: tuple[int, ...]) -> str | None:
        name, dtype = stored.module, self.tensors.header(stored.data).dtype
        if stored.shape != shape:
            return f"must have shape {list(shape)} by the config"
        if name.endswith(_HASH_TABLE):
            return None if dtype in ("I32", "I64") else "must hold int32 or int64"
        if stored.format is None and dtype not in FLOATS:
            return "must hold floats"
        if stored.format is None and "experts." in name:
            return "must be quantized, like every expert"
        if stored.format is not None and name.endswith(_TABLES):
            return "must not be quantized"
        return None

    def read(self, name: str) -> "Tensor | bs.QTensor":
        stored = describe(self.tensors, name)
        if stored.format is not None:
            return read_weight(self.tensors, stored)
        tensor = self.tensors.read(stored.data)
        experts = self.config.experts
        if name.endswith(_HASH_TABLE) and (is_bad := (tensor < 0) | (tensor >= experts)).any():
            cause = f"must name experts from 0 to {experts - 1}, got {int(tensor[is_bad][0])}"
            raise self.tensors.error(name, cause)
        return tensor

    def routed(self, number: int) -> "bs.Experts":
        name = f"layers.{number}.ffn.experts"

        def read(expert: int) -> Expert:
            return Expert(*expert_share(self.read, f"{name}.{expert}", self.ranks))

        activation = StoredExperts(self.tensors, name).activation()
        every = range(self.config.experts)
        try:
            return stack_experts(read, every, self.device, self.input_format, activation)
        except UnfitExpertError as error:
            part = "w1" if error.projection == "gate_up" else "w2"
            stored = describe(self.tensors, f"{name}.{error.expert}.{part}")
            raise self.tensors.error(stored.data, error) from None
