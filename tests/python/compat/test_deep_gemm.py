"""The stand-in's GEMMs, called as SGLang and vLLM call them."""

import pytest
import torch

import blockscale as bs
from blockscale.compat import deep_gemm
from support.common import (
    FP8,
    NAN,
    assert_equal,
    assert_product,
    assert_sums,
    capture,
    randn,
    random_fp8,
)


def fp8(*shape, device, block=(1, 128)):
    q = random_fp8(*shape, device=device, block=block)
    return bs.QTensor("fp8", q.data, q.scales, block=block)


def weight(*shape, device):
    return fp8(*shape, device=device, block=(128, 128))


def pair(q):
    return q.data, q.scales


def by_columns(q):
    return q.data, deep_gemm.get_mn_major_tma_aligned_tensor(q.scales)


def result(*shape, device, dtype=torch.bfloat16):
    return torch.full(shape, NAN, device=device, dtype=dtype)


def poison(q, is_padding):
    q.data.view(torch.uint8)[is_padding], q.scales[is_padding] = 0x7F, NAN


def layout_of(counts, rows, device):
    ids = [e for e, count in enumerate(counts) for e in [e] * count + [-1] * (-count % 128)]
    return torch.tensor(ids + [-1] * (rows - len(ids)), dtype=torch.int32, device=device)[:rows]


def assert_contiguous(d, a, b, layout):
    for e in range(len(b)):
        assert_product(d[layout == e], a[layout == e], b[e])
    assert (d[layout < 0] == 0).all()


@pytest.mark.parametrize(("m", "n"), [(0, 128), (1, 576), (67, 2112)])
def test_dense(device, m, n):
    a, b = fp8(m, 384, device=device), weight(n, 384, device=device)
    loaded = deep_gemm.transform_sf_into_required_layout(
        sf=b.scales[None],
        mn=n,
        k=384,
        recipe=(1, 128, 128),
        num_groups=1,
        is_sfa=False,
        disable_ue8m0_cast=True,
    )
    for operands, options in [
        ((by_columns(a), pair(b)), {}),
        ((pair(a), (b.data, b.scales.T.contiguous().T)), {"recipe": (1, 128, 128)}),
        ((by_columns(a), (b.data, loaded.squeeze(0))), {"disable_ue8m0_cast": False}),
        ((pair(a), pair(b)), {"recipe_a": (1, 128), "recipe_b": (128, 128)}),
    ]:
        d = result(m, n, device=device)
        assert deep_gemm.fp8_gemm_nt(*operands, d, **options) is None
        assert_product(d, a, b)


def test_dense_in_blocks_of_32(auto_device):
    a = fp8(5, 96, device=auto_device, block=(1, 32))
    b, d = fp8(64, 96, device=auto_device, block=(32, 32)), result(5, 64, device=auto_device)
    deep_gemm.fp8_fp4_gemm_nt(pair(a), pair(b), d, None, (1, 32, 32), alpha=0.5)
    assert_product(d, a, b, alpha=0.5)


def test_einsum_on_token_major_tensors_and_on_vllms_views(device):
    a, b = fp8(7, 3, 256, device=device), weight(3, 128, 256, device=device)
    codes = a.data.transpose(0, 1).contiguous().transpose(0, 1)
    scales = a.scales.new_empty_strided((7, 3, 2), (1, 8 * 2, 8)).copy_(a.scales)
    for x in (pair(a), (codes, scales)):
        d = result(7, 3, 128, device=device)
        deep_gemm.fp8_einsum(
            "bhr,hdr->bhd", x, pair(b), d, recipe=(1, 128, 128), use_128x4_sfd_layout=False
        )
        for g in range(3):
            assert_product(d[:, g], a[:, g], b[g])


@pytest.mark.parametrize(
    ("counts", "rows"),
    [
        ([1, 0, 0, 2, 0, 33], 40 * 128),  # vLLM's decode
        ([128, 300, 0, 129], 768),  # SGLang's
        ([3, 5], 128 + 5),  # transformers', which ends within a run
        ([700, 1025, 3300, 32], 5376),  # tiles that span runs, and an expert in two windows of 32
    ],
)
def test_contiguous(device, counts, rows):
    layout = layout_of(counts, rows, device)
    a, b = (
        fp8(rows, 256, device=device),
        weight(len(counts), 2048 if device == "cuda" else 64, 256, device=device),
    )
    poison(a, layout < 0)
    d = result(rows, b.shape[1], device=device)
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(
        by_columns(a), pair(b), d, layout, disable_ue8m0_cast=True
    )
    assert_contiguous(d, a, b, layout)


def test_contiguous_with_long_stretches_of_padding(device):
    layout = torch.full((200 * 128,), -1, dtype=torch.int32, device=device)
    for run, expert in [(3, 1), (95, 0), (126, 1), (199, 0)]:
        layout[run * 128 : run * 128 + 5] = expert
    a, b = fp8(len(layout), 128, device=device), weight(2, 64, 128, device=device)
    d = result(len(layout), 64, device=device)
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(pair(a), pair(b), d, layout)
    assert_contiguous(d, a, b, layout)


@pytest.mark.parametrize("expected_m", [0, 1, 128, 16384])
def test_masked(device, expected_m):
    counts = torch.tensor([0, 256, 32, 33, 1], dtype=torch.int32, device=device)
    a, b = fp8(5, 256, 256, device=device), weight(5, 192, 256, device=device)
    is_padding = torch.arange(256, device=device) >= counts[:, None]
    poison(a, is_padding)
    d = result(5, 256, 192, device=device)
    deep_gemm.fp8_m_grouped_gemm_nt_masked(
        by_columns(a), pair(b), d, masked_m=counts, expected_m=expected_m
    )
    for e, count in enumerate(counts.tolist()):
        assert_product(d[e, :count], a[e, :count], b[e])
    assert d[is_padding].isnan().all()


def test_a_graph_replays_with_other_routing(gpu):
    a, b = fp8(512, 256, device=gpu), weight(2, 128, 256, device=gpu)
    stacked = bs.QTensor("fp8", a.data.view(2, 256, 256), a.scales.view(2, 256, 2))
    tokens = bs.QTensor("fp8", a.data.view(256, 2, 256), a.scales.view(256, 2, 2))
    floats, weights = a.data.bfloat16(), b.data.bfloat16()
    layout, counts = layout_of([4, 3], 512, gpu), torch.tensor([4, 3], device=gpu).int()
    flat, plain, dense = (result(512, 128, device=gpu) for _ in range(3))
    masked, projected = result(2, 256, 128, device=gpu), result(256, 2, 128, device=gpu)
    deep_gemm.m_grouped_bf16_gemm_nt_contiguous(floats, weights, plain, layout)

    def step():
        deep_gemm.fp8_gemm_nt(by_columns(a), pair(b[0]), dense)
        deep_gemm.fp8_einsum("bhr,hdr->bhd", pair(tokens), pair(b), projected)
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(by_columns(a), pair(b), flat, layout)
        deep_gemm.m_grouped_fp8_gemm_nt_masked(by_columns(stacked), pair(b), masked, counts, 4)
        deep_gemm.m_grouped_bf16_gemm_nt_contiguous(floats, weights, plain, layout)

    graph, _ = capture(step)
    a.scales.mul_(3)
    layout.copy_(layout_of([0, 400], 512, gpu))
    counts.copy_(torch.tensor([0, 200]))
    graph.replay()
    assert_product(dense, a, b[0])
    assert_product(projected[:, 1], tokens[:, 1], b[1])
    assert_contiguous(flat, a, b, layout)
    assert_product(masked[1, :200], stacked[1, :200], b[1])
    assert_equal(plain[:400], (floats[:400].double() @ weights[1].double().T).bfloat16())


def test_weights_are_not_copied(gpu):
    a, b = fp8(128, 2048, device=gpu), weight(4, 2048, 2048, device=gpu)
    operands = by_columns(a), pair(b), result(128, 2048, device=gpu), layout_of([0, 9], 128, gpu)
    torch.cuda.reset_peak_memory_stats()
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(*operands)
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()


@pytest.mark.parametrize(
    ("m", "n", "k", "splits"),
    [
        (1, 24, 16384, 64),
        (70, 24, 28672, None),
        (133, 24, 1000, 7),
        (17, 53, 64, 5),
        (0, 24, 64, 2),
    ],
)
def test_prenorm(auto_device, m, n, k, splits):
    a, b = (
        result(m, k + 8, device=auto_device)[:, :k].normal_(),
        torch.randn(n, k, device=auto_device),
    )
    leading = (m,) if splits is None else (splits, m)
    d, squares = (
        result(*shape, device=auto_device, dtype=torch.float32)
        for shape in ((*leading, n), leading)
    )

    def run():
        deep_gemm.tf32_hc_prenorm_gemm(a, b, d, squares, splits)

    if auto_device == "cuda":
        graph, _ = capture(run)
        a.normal_()
        graph.replay()
    else:
        run()
    x, w = a.double(), b.double()
    d, squares = (d, squares) if splits is None else (d.sum(0), squares.sum(0))
    assert_sums(d, x @ w.T, 4 * x.abs() @ w.abs().T)
    torch.testing.assert_close(squares.double(), x.square().sum(1), rtol=2e-5, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_dense_bf16(auto_device, dtype):
    a, b = (fp8(rows, 64, device=auto_device).data.bfloat16() for rows in (5, 24))
    d = result(5, 24, device=auto_device, dtype=dtype)
    deep_gemm.bf16_gemm_nt(a, b, d)
    assert_equal(d.double(), a.double() @ b.double().T)
    deep_gemm.bf16_gemm_nn(a, b.T.contiguous(), d, d)
    assert_equal(d.double(), 2 * a.double() @ b.double().T)


@pytest.mark.parametrize("is_invariant", [False, True])
def test_bf16_by_columns_with_alpha(auto_device, is_invariant):
    a, b = (fp8(rows, 64, device=auto_device).data.bfloat16() for rows in (5, 24))
    d = result(5, 24, device=auto_device, dtype=torch.float32)
    with bs.options(batch_invariant=is_invariant):
        deep_gemm.bf16_gemm_tt(a.T.contiguous(), b, d, alpha=0.5)
        assert_equal(d.double(), 0.5 * a.double() @ b.double().T)
        deep_gemm.bf16_gemm_tn(a.T.contiguous(), b.T.contiguous(), d, d, alpha=-2.0)
    assert_equal(d.double(), -1.5 * a.double() @ b.double().T)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_dense_adds_c(device, dtype):
    a, b = fp8(5, 256, device=device), fp8(24, 256, device=device)
    product = result(5, 24, device=device, dtype=torch.float32)
    deep_gemm.fp8_gemm_nt(pair(a), pair(b), product, recipe=(1, 1, 128))
    assert_product(product, a, b)
    c = randn(5, 24, device=device).to(dtype)
    d = c.clone()
    deep_gemm.fp8_gemm_nt(pair(a), pair(b), d, d, recipe=(1, 1, 128))
    assert_equal(d, (product + c).to(dtype))


def test_grouped_bf16(auto_device):
    a, b = (fp8(*shape, 64, device=auto_device).data.bfloat16() for shape in ((390,), (3, 24)))
    layout = torch.tensor([2] * 9 + [-1] * 247 + [0] * 134, dtype=torch.int32, device=auto_device)
    expected = torch.einsum("mk,mnk->mn", a.double(), b[layout].double())[layout >= 0]
    for gemm, weights in [
        (deep_gemm.m_grouped_bf16_gemm_nt_contiguous, b),
        (deep_gemm.m_grouped_bf16_gemm_nn_contiguous, b.mT.contiguous()),
    ]:
        d = result(390, 24, device=auto_device)
        gemm(a, weights, d, layout)
        assert_equal(d[layout >= 0].double(), expected)
    d = result(3, 130, 24, device=auto_device)
    deep_gemm.m_grouped_bf16_gemm_nt_masked(a.view(3, 130, 64), b, d, layout[:3], 2)
    assert_equal(d[:, :2].double(), a.view(3, 130, 64)[:, :2].double() @ b.double().mT)


A, B = pair(fp8(4, 128, device="cpu")), pair(weight(128, 128, device="cpu"))
D, IDS = result(4, 128, device="cpu"), torch.zeros(4, dtype=torch.int32)
X, SQUARES = randn(4, 128, device="cpu"), torch.zeros(4)
FP4 = torch.zeros(1, 128, 64, dtype=torch.int8), torch.ones(1, 128, 4)


@pytest.mark.parametrize(
    ("name", "arguments", "options", "message"),
    [
        ("fp8_einsum", ("bhr,hdr->bhd", A, B, D, D), {}, "adding c"),
        ("fp8_gemm_nt", ((A[0], A[1].int()), B, D), {}, "packed scales for a"),
        ("fp8_gemm_nt", (A, B, D), {"recipe": (1, 64, 64)}, r"blocks of \(1, 64\)"),
        ("fp8_einsum", ("bhd,hdr->bhr", A, B, D), {}, "'bhd,hdr->bhr'"),
        ("fp8_einsum", ("bhr,hdr->bhd", A, B, A), {}, "a quantized result"),
        (
            "m_grouped_fp8_fp4_gemm_nt_contiguous",
            (A, FP4, D, IDS),
            {"recipe_a": (1, 128), "recipe_b": (1, 32)},
            "FP4 for b",
        ),
        (
            "fp8_m_grouped_gemm_nt_masked",
            (A, B, D, IDS, 1),
            {"enable_overlap": True, "max_block_n": 256, "signal": IDS},
            "enable_overlap",
        ),
        ("set_mk_alignment_for_contiguous_layout", (64,), {}, "64, only 128"),
        ("per_token_cast_to_fp8", (X, True, 128, True), {}, "packed scales"),
    ],
)
def test_what_is_not_offered_says_so(name, arguments, options, message):
    with pytest.raises(NotImplementedError, match=f"does not offer .*{message}"):
        getattr(deep_gemm, name)(*arguments, **options)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("fp8_gemm_nt", (A[0], B, D), "a must be a pair"),
        ("fp8_gemm_nt", (A, (B[0], A[1]), D), r"b is no FP8 in blocks of \(128, 128\)"),
        ("fp8_gemm_nt", (A, (B[0].T, B[1]), D), "b must have K contiguous"),
        ("fp8_gemm_nt", (A, B, D, None, None, (1, 128)), "both recipe_a and recipe_b"),
        ("fp8_gemm_nt", (A, B, D[:3]), r"must have shape \[4, 128\]"),
        ("fp8_gemm_nt", (A, B, D[:3], D[:3]), r"d must have shape \[4, 128\]"),
        ("fp8_gemm_nt", (A, B, D, D[:1]), r"c must have shape \[4, 128\]"),
        ("bf16_gemm_nt", (X, X, D), r"d must have shape \[4, 4\]"),
        ("bf16_gemm_nn", (X, X, D), "a must have the K"),
        ("tf32_hc_prenorm_gemm", (X, X.float(), None, SQUARES), "d must be a tensor"),
        ("tf32_hc_prenorm_gemm", (X, X, D, SQUARES), "w must be a tensor of float32"),
        ("tf32_hc_prenorm_gemm", (X, X.float(), torch.zeros(4, 4), SQUARES, 2), r"\[2, 4, 4\]"),
        (
            "tf32_hc_prenorm_gemm",
            (X[:, 1:9], torch.zeros(1, 8), torch.zeros(4, 1), SQUARES),
            "aligned to 16 bytes",
        ),
        ("transform_sf_into_required_layout", (B[1], 128, 128, (1, 128, 128)), "with is_sfa"),
        ("transform_sf_into_required_layout", (B[1], 256, 128, (128, 128)), r"shape \[2, 1\]"),
        ("set_num_sms", (-1,), "from 0 to"),
    ],
)
def test_bad_arguments_are_named(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(deep_gemm, name)(*arguments)
    assert D.isnan().all()


def test_only_compiling_launches_nothing():
    d = D.clone()
    mode = deep_gemm.get_compile_mode()
    deep_gemm.set_compile_mode(1)
    try:
        deep_gemm.fp8_gemm_nt(A, B, d)
    finally:
        deep_gemm.set_compile_mode(mode)
    assert d.isnan().all()
    deep_gemm.fp8_gemm_nt(A, B, d)
    assert d.isfinite().all()


def test_settings_are_blockscales_options(auto_device):
    every = deep_gemm.get_num_sms()
    deep_gemm.set_num_sms(1)
    assert deep_gemm.get_num_sms() == (bs.get_options().num_sms or every) == 1
    deep_gemm.set_num_sms(every)
    assert (deep_gemm.get_num_sms(), bs.get_options().num_sms) == (every, None)
    assert not deep_gemm.get_deterministic_algorithms()
    deep_gemm.use_deterministic_algorithms(True)
    assert bs.get_options().batch_invariant


@pytest.mark.parametrize(("shape", "strides"), [((5, 3), (1, 8)), ((2, 9, 3), (36, 1, 12))])
def test_scales_by_columns(shape, strides):
    scales = torch.rand(shape)
    moved = deep_gemm.get_mn_major_tma_aligned_tensor(scales)
    assert moved.stride() == strides
    assert_equal(moved, scales)
    assert deep_gemm.get_mn_major_tma_aligned_tensor(moved) is moved
    groups = shape[0] if len(shape) == 3 else None
    again = deep_gemm.transform_sf_into_required_layout(
        scales, shape[-2], 300, (1, 128, 128), groups, True
    )
    assert again.stride() == strides


def test_casts_have_deep_gemms_floor_and_ragged_edges():
    x = torch.zeros(130, 130)
    x[129, 129] = 300
    codes, scales = deep_gemm.per_block_cast_to_fp8(x, use_ue8m0=False)
    assert (codes.dtype, codes[129, 129].item()) == (FP8, 448)
    torch.testing.assert_close(
        scales, torch.tensor([[1e-4, 1e-4], [1e-4, 300]]) / 448, atol=0, rtol=2e-7
    )
    assert deep_gemm.per_token_cast_to_fp8(x, True)[1][129].tolist() == [2**-22, 1]
    assert deep_gemm.ceil_to_ue8m0(torch.tensor([0, -3, 4, 4.001])).tolist() == [2**-126, 4, 4, 8]
