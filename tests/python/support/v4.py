"""Small random V4 checkpoints, and a caller that pages their caches as vLLM does."""

import dataclasses
import functools
import json

import torch

import blockscale as bs
from blockscale.bench import _random_v4
from support.checkpoints import save, stored

TINY = _random_v4.MODELS["tiny"]
SMALLEST = dataclasses.replace(TINY, heads=8, index_heads=8, top_k=16, hidden=128)
# Past the window, two entries of ratio 128, and more entries of ratio 4 than the indexer keeps.
IDS = torch.randint(TINY.vocabulary, (2, 330), generator=torch.Generator().manual_seed(1))
# The root mean square of E4M3's relative error, just above a power of two, where it is largest.
FP8_NOISE = 2**-4 / 3**0.5
# A change of one last bit soon makes other codes, so two right results each have their own noise.
TWO_NOISES = 2**0.5 * FP8_NOISE


@functools.cache
def _tensors(sizes):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return {name: t for shard in _random_v4.shards(sizes) for name, t in shard.items()}


def tensors_of(sizes):
    return dict(_tensors(sizes))


def write(folder, sizes=TINY, tensors=None, shards=1, **settings):
    tensors = tensors_of(sizes) if tensors is None else tensors
    return save(folder, tensors, _random_v4.config(sizes) | settings, shards)


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def reader(folder):
    return functools.cache(bs.Checkpoint(folder).weight)


def values_of(tensors, module):
    data, scales = tensors[f"{module}.weight"], tensors[f"{module}.scale"]
    if data.dtype == torch.int8:
        return bs.QTensor("mxfp4", data, scales).dequantize()
    return bs.QTensor("fp8", data, scales, block=(128, 128)).dequantize()


def restored(tensors, styles):
    """With the quantized weights whose names contain a key in that style; None is bfloat16."""
    result = dict(tensors)
    for module in (name.removesuffix(".scale") for name in tensors if name.endswith(".scale")):
        for style in [style for part, style in styles.items() if part in module][:1]:
            values = values_of(tensors, module)
            del result[f"{module}.weight"], result[f"{module}.scale"]
            plain = {f"{module}.weight": values.bfloat16()}
            result |= plain if style is None else stored(style, module, values)[0]
    return result


def errors(got, expected):
    """Each token's, relative to its own size."""
    got, expected = (each.cpu().double().flatten(1) for each in (got, expected))
    return (got - expected).norm(dim=1) / expected.norm(dim=1)


def rope_table(ratio, positions, device):
    pairs = torch.arange(32, dtype=torch.float64)
    frequencies = 10000 ** (-pairs / 32)
    if ratio:
        frequencies = 160000 ** (-pairs / 32) * (1 - 15 / 16 * ((pairs - 15) / 10).clamp(0, 1))
    angles = torch.arange(float(positions))[:, None] * frequencies.float()
    return torch.cat([angles.cos(), angles.sin()], 1).to(device)


# By ratio, in the order of bs.v4.Caches: the type, a page's shape, and the tokens that it covers.
_WINDOW = (torch.uint8, 64, 584, 64)
_LAYOUTS = {
    0: [_WINDOW],
    128: [_WINDOW, (torch.uint8, 2, 584, 256), (torch.float32, 8, 1024, 8)],
    4: [
        _WINDOW,
        (torch.uint8, 64, 584, 256),
        (torch.float32, 4, 2048, 4),
        (torch.uint8, 64, 132, 256),
        (torch.float32, 4, 512, 4),
    ],
}
_PAGE_BYTES = 37440


class Engine:
    """One layer's caches overlay one allocation that starts as NaN, with their pages shuffled."""

    def __init__(self, ratio, requests, max_len, device):
        self.max_len, self.device, self._layouts = max_len, device, _LAYOUTS[ratio]
        self._rope = rope_table(ratio, max_len, device)
        counts = [requests * -(-max_len // layout[3]) for layout in self._layouts]
        pages = sum(counts) + 1
        self.memory = torch.full((pages, _PAGE_BYTES + 64), 255, dtype=torch.uint8, device=device)
        order = 1 + torch.randperm(pages - 1, dtype=torch.int32)
        self._tables = [part.view(requests, -1) for part in order.split(counts)]
        self._caches = [
            self.memory[:, 64:].view(dtype)[:, : rows * columns].unflatten(1, (rows, columns))
            for dtype, rows, columns, _ in self._layouts
        ]

    def share_prefix(self, tokens):
        """All requests get the first one's pages for these."""
        for table, layout in zip(self._tables, self._layouts, strict=True):
            table[1:, : tokens // layout[3]] = table[0, : tokens // layout[3]]

    def batch(self, runs, padding=0):
        """`runs` has each request's positions. Padding has stale ones, and slots of -1."""
        requests = torch.tensor([r for r, run in runs.items() for _ in run], dtype=torch.long)
        positions = torch.tensor([p for run in runs.values() for p in run], dtype=torch.long)

        def padded(values, filler):
            return torch.nn.functional.pad(values, (0, padding), value=filler).to(self.device)

        paged = []
        for (_, rows, _, covered), cache, table in zip(
            self._layouts, self._caches, self._tables, strict=True
        ):
            step = covered // rows
            slots = table[requests, positions // covered] * rows + positions % covered // step
            slots = padded(slots.where((positions + 1) % step == 0, -1), -1)
            paged.append(bs.v4.Paged(cache, table.to(self.device), slots))
        stale = padded(positions, 127), padded(requests.int(), 0)
        return bs.v4.Tokens(*stale, self._rope, self.max_len), bs.v4.Caches(*paged)
