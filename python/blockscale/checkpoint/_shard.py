"""One safetensors file.

The library checks it, once. Tensors are then read by their offsets, because the library parses the
whole header at each opening, and reads part of a tensor only through a mapping whose pages pile up.
"""

import json
import math
import os
import re
from pathlib import Path
from typing import NamedTuple

import safetensors
import torch
from torch import Tensor

DTYPES = {
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F4": torch.float4_e2m1fn_x2,
}


class Header(NamedTuple):
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"

    @property
    def nbytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return math.prod(self.shape) * (int(bits[0]) if bits else 8) // 8


class Shard:
    """It keeps no file open. Its errors are ValueErrors that give only the cause."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise ValueError("the file is missing")
        self._path = path
        try:
            with safetensors.safe_open(path, "pt", backend="pread"), path.open("rb") as file:
                self._version = _version(file.fileno())
                length = int.from_bytes(file.read(8), "little")
                entries = json.loads(file.read(length))
        except (OSError, safetensors.SafetensorError) as error:
            raise ValueError(f"the file is truncated or damaged: {error}") from None
        entries.pop("__metadata__", None)
        self.headers = {name: Header(e["dtype"], tuple(e["shape"])) for name, e in entries.items()}
        self._starts = {name: 8 + length + e["data_offsets"][0] for name, e in entries.items()}

    def read(self, name: str, index: int | None) -> Tensor:
        header, start = self.headers[name], self._starts[name]
        if index is not None:
            if not header.shape or not 0 <= index < header.shape[0]:
                raise ValueError(f"{header} has no entry {index}")
            header = header._replace(shape=header.shape[1:])
            start += index * header.nbytes
        shape = header.shape
        if header.dtype not in DTYPES or (header.dtype == "F4" and (not shape or shape[-1] % 2)):
            raise ValueError(f"PyTorch has no type for {header}")
        if header.dtype == "F4":
            shape = (*shape[:-1], shape[-1] // 2)
        tensor = torch.empty(shape, dtype=DTYPES[header.dtype], device="cpu")
        if header.nbytes == 0:
            return tensor
        try:
            with self._path.open("rb") as file:
                file.seek(start)
                count = file.readinto(tensor.view(-1).view(torch.uint8).numpy().data)
                if count != header.nbytes or _version(file.fileno()) != self._version:
                    raise ValueError("the file has changed since the checkpoint was opened")
        except OSError as error:
            raise ValueError(str(error)) from None
        return tensor


def _version(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns
