"""A seeded case of a property test, whose operands lie in poisoned and guarded memory."""

import random

import torch

import blockscale as bs
from support.common import FLOAT_TYPES

WILD_INDICES = (-1, -2, -(2**31), 2**31 - 1, 2**24)


class Case(random.Random):
    def __init__(self, seed, device):
        super().__init__(seed)
        torch.manual_seed(seed)
        self.device = device
        self._outputs = []

    def size(self, most, least=0):
        """Often small, or next to a multiple of 8 or 64."""
        step = self.choice([1, 8, 64])
        near = self.randint(0, most) // step * step + self.randint(-1, 1)
        return min(max(self.choice([near, near, self.randint(0, 4)]), least), most)

    def indices(self, count, most):
        """From 0 to `most`, but for a few."""
        wild = self.choice([0, 0.2])
        values = [
            self.choice([most + 1, *WILD_INDICES]) if self.random() < wild else self.size(most)
            for _ in range(count)
        ]
        dtype = self.choice([torch.int32, torch.int64])
        return self.scatter(torch.tensor(values, dtype=dtype, device=self.device))

    def _room(self, shape, dtype, alignment=1):
        """A view, and the bytes that it lies in. Half of all views are aligned to 16 elements."""
        unit = self.choice([alignment, 16])
        strides, span = [], 1
        for dimension, size in enumerate(reversed(shape)):
            span += self.randint(0, 2) * unit * (dimension > 0)
            strides.insert(0, span)
            span *= max(size, 1)
        offset = 64 + self.randint(0, 3) * unit
        size = (offset + span + 256) * dtype.itemsize
        memory = torch.full((size,), 0xFF, dtype=torch.uint8, device=self.device)
        return memory.view(dtype).as_strided(shape, strides, offset), memory

    def scatter(self, value, alignment=1):
        """Of a QTensor, only the scales keep to `alignment`."""
        if isinstance(value, bs.QTensor):
            scales = self.scatter(value.scales, alignment)
            if scales.dim() > 1 and self.random() < 0.3:
                scales = self.scatter(value.scales.mT, alignment).mT
            data = self.scatter(value.data)
            return bs.QTensor(value.format, data, scales, value.global_scale, value.block)
        return self._room(value.shape, value.dtype, alignment)[0].copy_(value)

    def output(self, *shape, dtype=None, alignment=1):
        out, memory = self._room(shape, dtype or self.choice(FLOAT_TYPES), alignment)
        self._outputs.append((out, memory))
        return out

    def check_guards(self):
        for out, memory in self._outputs:
            integers = {2: torch.int16, 4: torch.int32}[out.element_size()]
            out.view(integers).fill_(-1)
            assert (memory == 0xFF).all(), "memory around an output was written"
