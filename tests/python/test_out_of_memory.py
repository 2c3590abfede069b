"""A lack of temporary memory has the type that engines catch. No machine holds these sizes."""

import pytest
import torch

import blockscale as bs
from support.common import FP8, unit_fp4


def assert_out_of_memory(call, device):
    with pytest.raises(torch.OutOfMemoryError, match="out of memory for temporary values") as info:
        call()
    assert "\n" not in str(info.value)
    x = torch.ones(1, 32, dtype=torch.float16, device=device)
    assert bs.linear(x, unit_fp4("mxfp4", 1, 32, device)).item() == 32


def test_for_a_product_s_copy_of_x(auto_device):
    w = unit_fp4("mxfp4", 1, 1 << 23, auto_device)
    x = torch.ones(1 << 23, dtype=torch.float16, device=auto_device).expand(1 << 24, -1)
    assert_out_of_memory(lambda: bs.linear(x, w), auto_device)


def test_for_a_selection_s_logits(auto_device):
    rows, pages = 1 << 20, 1 << 20
    q = torch.zeros(1, 1, 8, 128, device=auto_device).to(FP8).expand(rows, -1, -1, -1)
    weights = torch.zeros(1, 8, device=auto_device).expand(rows, -1)
    lengths = torch.zeros(rows, dtype=torch.int32, device=auto_device)
    table = lengths.new_zeros(1, pages).expand(rows, -1)
    paged = q, bs.indexer.new_cache(1, device=auto_device), weights, lengths, table, 64 * pages
    assert_out_of_memory(
        lambda: bs.indexer.paged_select(*paged, 1, workspace_bytes=1 << 60), auto_device
    )


def test_a_failure_of_pytorch_s_allocator_is_told_from_other_errors():
    """The GPU's scratch memory comes the same way as this operator's result."""
    x, w = torch.ones(1, 32), torch.zeros(16, dtype=torch.uint8)
    with pytest.raises(MemoryError, match=rf"could not allocate shape \[1, {1 << 50}\]"):
        torch.ops.blockscale.plain_linear(x, w, 16 << 50)
