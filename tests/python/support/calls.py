"""Small operands that suit every operation, for tests of what they all promise."""

import torch

import blockscale as bs
from support.common import FP8, randn, random_fp4
from support.hyper import random_mixer, random_update
from support.sparse import random_problem

TOKENS, EXPERTS, SIZE = 4, 16, 128


class Operands:
    def __init__(self, device):
        self.device = device
        self.x = randn(TOKENS, SIZE, device=device)
        self.stack = randn(EXPERTS, TOKENS, SIZE, device=device)
        self.w = random_fp4("mxfp4", SIZE, SIZE, device=device)
        self.down = bs.pack(random_fp4("mxfp4", EXPERTS, SIZE, SIZE, device=device))
        gate_up = random_fp4("mxfp4", EXPERTS, 2 * SIZE, SIZE, device=device)
        self.experts = bs.pack(gate_up, gate_up="halves"), self.down
        self.counts = self.numbers(EXPERTS, TOKENS)
        self.routing = bs.route(self.x[:, :EXPERTS], 4, "softmax")
        self.mixer = randn(8, SIZE, device=device, dtype=torch.float32)
        self.update = random_update(TOKENS, SIZE, device)
        self.hyper_mixer = random_mixer(SIZE, device)
        self.attention = random_problem(TOKENS, 8, (20, 9), device, derived=2)

        self.cache = bs.indexer.new_cache(1, device=device)
        slots = torch.arange(64, device=device)
        bs.indexer.write_cache(self.cache, randn(64, 128, device=device), slots)
        q = randn(TOKENS, 8, 128, device=device).to(FP8)
        weights = randn(TOKENS, 8, device=device)
        self.ends = self.numbers(TOKENS, 60)
        self.table = self.numbers(TOKENS, 0)[:, None]
        self.paged = q[:, None], self.cache, weights, self.ends, self.table
        keys = bs.indexer.gather_cache(self.cache, slots)
        self.unpaged = q, keys, weights, self.numbers(TOKENS, 1), self.ends
        self.logits = randn(TOKENS, 64, device=device, dtype=torch.float32)

    def numbers(self, count, value):
        return torch.full((count,), value, dtype=torch.int32, device=self.device)

    def zeros(self, *shape, dtype=torch.bfloat16):
        return torch.zeros(shape, dtype=dtype, device=self.device)
