"""What DeepGEMM's tests ask of the contiguous layouts. They compare whole results."""

import functools
import itertools

import pytest
import torch

import blockscale as bs
from blockscale.compat import deep_gemm
from support.common import NAN, assert_equal, capture, small_integers

ROWS, N, K = 1152, 200, 256
COUNTS = [130, 0, 128, 1, 255]  # which leave three runs over


def layouts(counts, device):
    """Each row's expert, and each expert's end."""
    ids, ends = [], []
    for expert, count in enumerate(counts):
        ends.append(len(ids) + count)
        ids += [expert] * count + [-1] * (-count % 128)
    ids += [-1] * (ROWS - len(ids))
    return [torch.tensor(each, dtype=torch.int32, device=device) for each in (ids, ends)]


def as_fp8(values, block_rows):
    shape = (*values.shape[:-2], -(-values.shape[-2] // block_rows), K // 128)
    return values.to(torch.float8_e4m3fn), values.new_ones(shape)


@pytest.fixture(params=["fp8", "bf16-nt", "bf16-nn", "bf16-invariant"])
def problem(request, auto_device):
    """The GEMM with its operands, and the exact product of each expert with all rows."""
    a, b = (small_integers(*shape, device=auto_device) for shape in ((ROWS, K), (5, N, K)))
    if request.param == "fp8":
        call = deep_gemm.m_grouped_fp8_fp4_gemm_nt_contiguous, as_fp8(a, 1), as_fp8(b, 128)
    elif request.param == "bf16-nn":
        call = (
            deep_gemm.m_grouped_bf16_gemm_nn_contiguous,
            a.bfloat16(),
            b.mT.contiguous().bfloat16(),
        )
    else:
        call = deep_gemm.m_grouped_bf16_gemm_nt_contiguous, a.bfloat16(), b.bfloat16()
    with bs.options(batch_invariant=request.param == "bf16-invariant"):
        yield functools.partial(*call), (a.double() @ b.double().mT).bfloat16()


def expected_of(products, ids):
    return products[ids, torch.arange(ROWS, device=ids.device)].where(ids[:, None] >= 0, 0)


@pytest.mark.parametrize(("is_psum", "ensures"), list(itertools.product((False, True), repeat=2)))
def test_padding_gives_zeros(problem, is_psum, ensures):
    gemm, products = problem
    ids, ends = layouts(COUNTS, products.device)
    d = torch.full_like(products[0], NAN)
    gemm(d, ends if is_psum else ids, use_psum_layout=is_psum, ensure_zero_padding=ensures)
    promised = slice(768)
    if is_psum and not ensures:
        promised = ids >= 0
    elif ensures and not is_psum:
        promised = slice(None)
    assert_equal(d[promised], expected_of(products, ids)[promised])


@pytest.mark.parametrize("auto_device", ["cuda"], indirect=True)
def test_prefix_sums_change_between_replays(problem):
    gemm, products = problem
    d, ends = torch.empty_like(products[0]), layouts(COUNTS, products.device)[1]
    step = functools.partial(gemm, d, ends, use_psum_layout=True)
    step()
    graph, _ = capture(step)
    for counts in ([0, 0, 0, 0, 1100], [1, 1, 1, 1, 1], [0] * 5, COUNTS):
        ids, new = layouts(counts, d.device)
        ends.copy_(new)
        d.fill_(NAN)
        graph.replay()
        used = deep_gemm.align(int(new[-1]), 128)
        assert_equal(d[:used], expected_of(products, ids)[:used])


@pytest.mark.parametrize("problem", ["fp8"], indirect=True)
def test_unused_runs_cost_nothing_unless_their_zeros_are_promised(problem):
    gemm, products = problem
    ids, ends = layouts(COUNTS, products.device)
    d = torch.full_like(products[0], NAN)
    gemm(d, ids, ensure_zero_padding=False)
    gemm(d, ends, use_psum_layout=True, expected_m_for_psum_layout=100)
    assert d[768:].isnan().all()


def test_prefix_sums_have_one_for_each_expert(problem):
    gemm, products = problem
    with pytest.raises(ValueError, match=r"must have shape \[5\]"):
        gemm(products[0], layouts(COUNTS, products.device)[0], use_psum_layout=True)
