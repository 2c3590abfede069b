"""What the built library holds, read from its file."""

import functools
import struct
from pathlib import Path

import torch

import blockscale as bs

LIBRARY = Path(bs.__file__).with_name("libblockscale_torch.so")


@functools.cache
def section(name):
    """Empty if there is none."""
    elf = LIBRARY.read_bytes()
    (table,) = struct.unpack_from("<Q", elf, 0x28)
    step, count, names_index = struct.unpack_from("<3H", elf, 0x3A)
    headers = [struct.unpack_from("<I20xQQ", elf, table + i * step) for i in range(count)]
    names = headers[names_index][1]
    return b"".join(
        elf[start : start + size]
        for place, start, size in headers
        if elf.startswith(name + b"\0", names + place)
    )


def device_code():
    """(whether it is machine code and not PTX, its compute capability) for each piece."""
    data, place, found = section(b".nv_fatbin"), 0, set()
    while place < len(data):
        magic, header, size = struct.unpack_from("<I2xHQ", data, place)
        assert magic == 0xBA55ED50, "the fat binary has an unknown layout"
        place, end = place + header, place + header + size
        while place < end:
            kind, header, size, capability = struct.unpack_from("<H2xIQ12xI", data, place)
            found.add((kind == 2, capability))
            place += header + size
        place += -place % 8
    return found


def has_hopper_code():
    """Only BLOCKSCALE_PTX_ONLY, or a build without CUDA, leaves it out."""
    return (True, 90) in device_code()


def runs_hopper_code():
    return torch.cuda.get_device_capability() == (9, 0) and has_hopper_code()
