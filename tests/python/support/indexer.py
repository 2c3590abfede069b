import torch

import blockscale as bs
from support.common import FP8, INF, NAN, randn

FORMATS = ["fp8", "mxfp4"]


def random_queries(format, *shape, device):
    values = randn(*shape, 128, device=device)
    return values.to(FP8) if format == "fp8" else bs.quantize_mxfp4(values)


def random_keys(format, count, device):
    values = randn(count, 128, device=device)
    return (
        bs.quantize_fp8(values, pow2_scales=True) if format == "fp8" else bs.quantize_mxfp4(values)
    )


def poisoned_cache(pages, format, device, stride=None, offset=0, page_size=64):
    """Every byte is NaN, as a code and as a scale."""
    size = 132 if format == "fp8" else 68
    stride = stride or page_size * size
    buffer = torch.full((offset + pages * stride,), 0xFF, dtype=torch.uint8, device=device)
    return buffer.as_strided((pages, page_size, 1, size), (stride, size, size, 1), offset)


def slots_of(table, positions, page_size):
    return table.long()[:, positions // page_size] * page_size + positions % page_size


def random_paged(lengths, heads, device, formats=("fp8", "fp8"), page_size=64, **layout):
    """The arguments of paged_logits. Pages are shuffled, and what no row sees is poisoned."""
    lengths = torch.as_tensor(lengths, dtype=torch.int32, device=device)
    contexts = lengths.amax(1).clamp(min=0)
    width = (int(contexts.max()) + page_size - 1) // page_size + 1
    is_used = torch.arange(width, device=device) * page_size < contexts[:, None]
    cache = poisoned_cache(
        int(is_used.sum()) + 1, formats[1], device, page_size=page_size, **layout
    )
    table = torch.full(is_used.shape, 2**31 - 1, dtype=torch.int32, device=device)
    table[is_used] = torch.randperm(len(cache), device=device)[1:].int()
    positions = torch.arange(width * page_size, device=device)
    slots = slots_of(table, positions, page_size)[positions < contexts[:, None]]
    bs.indexer.write_cache(cache, randn(len(slots), 128, device=device), slots)
    q = random_queries(formats[0], *lengths.shape, heads, device=device)
    weights = torch.randn(lengths.numel(), heads, device=device)
    return q, cache, weights, lengths, table, width * page_size - 27


def unit_paged(lengths, table, device, pages=3):
    """Keys, queries and weights of 1 give logits of 8192. Only what the rows see is written."""
    lengths, table = (
        torch.tensor(each, dtype=torch.int32, device=device) for each in (lengths, table)
    )
    cache = poisoned_cache(pages, "fp8", device)
    for length, row in zip(lengths.tolist(), table, strict=True):
        positions = torch.arange(length, device=device)
        slots = row[positions // 64] * 64 + positions % 64
        bs.indexer.write_cache(cache, torch.ones(length, 128, device=device), slots)
    q = torch.ones(len(lengths), 1, 64, 128, device=device)
    return q.to(FP8), cache, q[:, 0, :, 0], lengths, table, table.shape[1] * 64


def assert_logits(got, expected, precision="exact"):
    assert got.dtype == torch.float32
    atol = 5e-5 if precision == "exact" else 0.1
    torch.testing.assert_close(got.double(), expected, atol=atol, rtol=1e-5, equal_nan=True)


def assert_fills(function, expected, precision="exact"):
    """Checks function(fill=, out=) with both kinds of filling, in a buffer with guards."""
    rows, columns = expected.shape
    buffer = torch.full((rows + 2, columns + 3), NAN, device=expected.device)
    out = buffer[1:-1, 1:-2]
    assert function(fill=False, out=out) is out
    assert_logits(out, expected.where(expected > -INF, NAN), precision)
    assert_logits(function(fill=True, out=out), expected, precision)
    assert buffer.isnan().sum() == buffer.numel() - out.numel()
