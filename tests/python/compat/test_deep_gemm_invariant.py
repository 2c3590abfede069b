"""The stand-in's bfloat16 GEMMs under `batch_invariant`, which SGLang's deterministic mode sets."""

import pytest
import torch

import blockscale as bs
from blockscale.compat import deep_gemm
from support.common import assert_equal, randn


@pytest.fixture(autouse=True)
def _invariant(auto_device):
    """After that fixture, which restores the default options."""
    with bs.options(batch_invariant=True):
        yield


def assert_product(d, a, b, c=0):
    expected = a.double() @ b.double().T + c
    torch.testing.assert_close(d.double(), expected, rtol=2**-8, atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("k", [1024, 72])
def test_a_rows_bits_do_not_depend_on_the_batch(auto_device, dtype, k):
    a, b = randn(130, k, device=auto_device), randn(24, k, device=auto_device)
    whole, row = (a.new_empty(rows, 24, dtype=dtype) for rows in (130, 1))
    deep_gemm.bf16_gemm_nn(a, b.T, whole)
    deep_gemm.bf16_gemm_nt(a[77:78], b, row)
    assert_product(whole, a, b)
    assert_equal(row, whole[77:78])


def test_c_is_added_into_a_strided_result(auto_device):
    a, b = randn(5, 64, device=auto_device), randn(24, 64, device=auto_device)
    d = randn(24, 5, device=auto_device).T
    c = d.double()
    deep_gemm.bf16_gemm_nn(a, b.T.contiguous(), d, d)
    assert_product(d, a, b, c)


def test_both_grouped_layouts_give_the_same_bits(auto_device):
    a, b = randn(256, 64, device=auto_device), randn(2, 24, 64, device=auto_device)
    layout = torch.tensor([0] * 9 + [-1] * 119 + [1] * 128, dtype=torch.int32, device=auto_device)
    counts = torch.tensor([9, 128], dtype=torch.int32, device=auto_device)
    flat, masked = a.new_empty(256, 24), a.new_empty(2, 128, 24)
    deep_gemm.m_grouped_bf16_gemm_nt_contiguous(a, b, flat, layout)
    deep_gemm.m_grouped_bf16_gemm_nt_masked(a.view(2, 128, 64), b, masked, counts, 64)
    for expert, count in enumerate(counts.tolist()):
        assert_product(flat[layout == expert], a[layout == expert], b[expert])
        assert_equal(masked[expert, :count], flat[layout == expert])
