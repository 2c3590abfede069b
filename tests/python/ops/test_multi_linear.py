"""Products of floats with a norm, by bfloat16 weights, and by several weights at once."""

import pytest
import torch

import blockscale as bs
from support.common import (
    FLOAT_TYPES,
    INF,
    NAN,
    assert_equal,
    assert_sums,
    capture,
    exact_floats,
    inside,
    randn,
    random_fp8,
)
from support.library import runs_hopper_code
from support.products import assert_products, norm_operands, weight_of

FLOAT = torch.float32
# The products of x in a DeepSeek-V4-Flash layer with an indexer.
V4_WEIGHTS = [("fp8", 1024), ("fp8", 512), ("bf16", 2048), ("bf16", 512), ("bf16", 64)]


def weights(kinds, columns, device):
    return [weight_of(kind, rows, columns, device=device) for kind, rows in kinds]


def row_error(got, expected):
    return ((got - expected).norm(dim=-1) / expected.norm(dim=-1)).max()


@pytest.mark.parametrize("tokens", [0, 1, 3, 8, 9, 16, 17, 300])
@pytest.mark.parametrize("columns", [16, 272, 2064])
def test_each_weight_gives_its_own_product(device, tokens, columns):
    kinds = [("fp8", 200), ("bf16", 67), ("bf16", 0), ("fp8-e8m0", 1), ("bf16", 256)]
    x, ws = exact_floats(tokens, columns, device=device), weights(kinds, columns, device)
    dtypes = [None, FLOAT, None, FLOAT, torch.float16]
    results = bs.multi_linear(x, ws, out_dtype=dtypes)
    assert [each.dtype for each in results] == [dtype or x.dtype for dtype in dtypes]
    assert_products(results, x, ws)


@pytest.mark.parametrize("tokens", [2, 16, 40])
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_the_norm_comes_first(device, tokens, dtype):
    x, norm_weight = norm_operands(tokens, 1552, device, dtype)
    ws = weights([("bf16", 70), ("fp8", 130)], 1552, device)
    results = bs.multi_linear(x, ws, norm_weight=norm_weight, out_dtype=FLOAT)
    assert_products(results, x, ws, norm_weight)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("columns", [16, 1024, 1552])
def test_a_norm_has_the_same_bits_inside_the_quantizer(device, dtype, columns):
    """It has a launch of its own only if some weight wants floats."""
    x = randn(70, columns, device=device, dtype=dtype)
    x[3], x[5, 1] = 0, NAN
    options = {"norm_weight": randn(columns, device=device, dtype=dtype), "out_dtype": FLOAT}
    ws = weights([("fp8", 130), ("fp8", 64), ("bf16", 8)], columns, device)
    assert_equal(bs.multi_linear(x, ws[:2], **options), bs.multi_linear(x, ws, **options)[:2])


@pytest.mark.parametrize("tokens", [0, 5, 70])
def test_only_fp8_weights_take_the_given_fp8(device, tokens):
    x, fp8 = exact_floats(tokens, 272, device=device), random_fp8(tokens, 272, device=device)
    ws = weights([("fp8", 200), ("bf16", 67), ("fp8-e8m0", 1), ("nvfp4", 40)], 272, device)
    results = bs.multi_linear(x, ws, fp8=fp8, out_dtype=FLOAT)
    assert_products(results[::2], fp8, ws[::2])
    assert_products(results[1::2], x, ws[1::2])


@pytest.mark.parametrize("kind", ["bf16", "fp8", "nvfp4"])
@pytest.mark.parametrize("size", [1e-3, 1e30])
@pytest.mark.parametrize("tokens", [11, 33])
def test_the_norm_of_any_values_with_bias_and_alpha(device, kind, size, tokens):
    x, w = randn(tokens, 1024, device=device) * size, weight_of(kind, 300, 1024, device=device)
    options = {"norm_weight": randn(1024, device=device, dtype=FLOAT), "norm_eps": 1e-5}
    options |= {"bias": randn(300, device=device), "alpha": torch.tensor(0.3, device=device)}
    got = bs.linear(x, w, out_dtype=FLOAT, **options)
    assert row_error(got, bs.reference.linear(x, w, **options)) < 1e-3


@pytest.mark.parametrize("tokens", [1, 5, 16, 64])
@pytest.mark.parametrize(
    ("kinds", "columns"),
    [
        (V4_WEIGHTS, 4096),
        ([("fp8", 32768), ("fp8", 8192)], 1024),
        ([("fp8", 4096)], 8192),
        ([("fp8", 7168)], 16384),
        ([("bf16", 256)], 4096),
        ([("bf16", 384)] * 8, 7168),
        ([("bf16", 70000)], 512),
    ],
)
def test_a_model_s_shapes(gpu, tokens, kinds, columns):
    x, norm_weight = norm_operands(tokens, columns, gpu)
    ws = weights(kinds, columns, gpu)
    plain = bs.multi_linear(x, ws, out_dtype=FLOAT)
    assert_products(plain, x, ws)
    hints = {"constant_weights": True}
    assert_equal(bs.multi_linear(x, ws, out_dtype=FLOAT, **hints), plain)
    assert_products(bs.multi_linear(x, ws, norm_weight=norm_weight, **hints), x, ws, norm_weight)


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
@pytest.mark.parametrize("gpu", ["cuda"], indirect=True)
@pytest.mark.parametrize(("tokens", "launches"), [(16, 1), (17, 2 + len(V4_WEIGHTS))])
def test_few_tokens_take_one_launch_and_more_share_their_preparation(gpu, tokens, launches):
    if not runs_hopper_code():
        pytest.skip("only Hopper has the kernel")
    (x, norm_weight), ws = norm_operands(tokens, 4096, gpu), weights(V4_WEIGHTS, 4096, gpu)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        bs.multi_linear(x, ws, norm_weight=norm_weight)
        torch.cuda.synchronize()
    assert sum("blockscale::gpu" in event.name for event in profile.events()) == launches


def test_any_weights_and_inputs_mix(device):
    ws = weights([("nvfp4", 40), ("fp8", 50), ("mxfp4", 60), ("bf16", 70)], 256, device)
    packed = [bs.pack(ws[0]), bs.pack(ws[1]), bs.pack(ws[2], input_format="fp8"), ws[3]]
    for x in (exact_floats(2, 3, 256, device=device), random_fp8(6, 256, device=device)):
        assert_products(bs.multi_linear(x, packed), x, ws)


@pytest.mark.parametrize("stride", [288, 291])
@pytest.mark.parametrize("tokens", [7, 150])
def test_bfloat16_weights_may_lie_anywhere(device, stride, tokens):
    x, w = randn(tokens, 272, device=device), randn(133, 272, device=device)
    got = bs.linear(inside(x, stride, 8)[0], inside(w, stride, 8)[0], out_dtype=FLOAT)
    assert_products([got], x, [w])
    assert_products([bs.linear(x, torch.nn.Parameter(w.T.contiguous().T))], x, [w])


@pytest.mark.parametrize("tokens", [4, 40])
def test_long_sums_of_positive_terms_keep_float32_s_accuracy(device, tokens):
    x, w = (torch.rand(rows, 16384, device=device).bfloat16() for rows in (tokens, 64))
    expected = bs.reference.linear(x, w)
    assert_sums(bs.linear(x, w, out_dtype=FLOAT), expected, 20 * expected)


@pytest.mark.parametrize("poison", [NAN, INF])
@pytest.mark.parametrize("has_norm", [False, True])
def test_a_spoilt_token_harms_no_other(device, poison, has_norm):
    x, norm_weight = norm_operands(5, 1024, device)
    ws = weights([("fp8", 64), ("bf16", 64)], 1024, device)
    options = {"norm_weight": norm_weight if has_norm else None}
    clean = bs.multi_linear(x, ws, **options)
    x[2, 700] = poison
    for got, expected in zip(bs.multi_linear(x, ws, **options), clean, strict=True):
        assert not got[2].isfinite().any()
        assert_equal(got[[0, 1, 3, 4]], expected[[0, 1, 3, 4]])


def test_batch_invariance(device):
    x, norm_weight = randn(300, 2048, device=device), randn(2048, device=device)
    ws = weights([("fp8", 192), ("bf16", 192)], 2048, device)
    with bs.options(batch_invariant=True):
        whole = bs.multi_linear(x, ws, norm_weight=norm_weight, out_dtype=FLOAT)
        for count in (1, 16, 70):
            got = bs.multi_linear(x[-count:], ws, norm_weight=norm_weight, out_dtype=FLOAT)
            assert_equal(got, [each[-count:] for each in whole])


@pytest.mark.parametrize("kind", ["fp8", "bf16"])
def test_out_may_be_x(device, kind):
    x, norm_weight = norm_operands(4, 512, device)
    w, result = weight_of(kind, 512, 512, device=device), x.clone()
    bs.linear(result, w, norm_weight=norm_weight, out=result)
    assert_products([result], x, [w], norm_weight)


def test_without_the_promise_a_weight_may_come_from_the_prior_kernel(gpu):
    x = torch.ones(16, 1024, dtype=torch.bfloat16, device=gpu)
    sources = [torch.full((512, 1024), value, device=gpu) for value in (448.0, 896.0, -448.0)]
    graph, results = capture(
        lambda: [bs.linear(x, bs.quantize_fp8(sources[i % 3], block=(128, 128))) for i in range(99)]
    )
    graph.replay()
    assert [each.unique().item() for each in results] == [448 << 10, 896 << 10, -448 << 10] * 33


@pytest.mark.parametrize("tokens", [9, 64, 700])
@pytest.mark.parametrize(
    "kinds",
    [
        [("fp8", 2048), ("bf16", 2048)],
        # These run side by side, and the last to start is the first to end.
        [("fp8", 2048), ("fp8", 2048), ("fp8", 8192), ("fp8", 16)],
        [("bf16", 2048), ("bf16", 2048), ("nvfp4", 64), ("bf16", 8)],
    ],
)
def test_a_graph_chains_calls_on_new_data(gpu, tokens, kinds):
    x, norm_weight = randn(tokens, 2048, device=gpu), randn(2048, device=gpu)
    ws = weights(kinds, 2048, gpu)

    def chain(after_each=lambda: None):
        y = x
        for step in range(40):
            hints = {"constant_weights": step % 3 == 0}
            y = bs.multi_linear(y, ws, norm_weight=norm_weight, **hints)[step % 2]
            after_each()
        return y

    graph, result = capture(chain)
    x.normal_()
    graph.replay()
    assert_equal(result, chain(torch.cuda.synchronize))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_it_compiles(auto_device, backend):
    def layer(x, ws, norm_weight):
        first, second = bs.multi_linear(x, ws, norm_weight=norm_weight, out_dtype=[None, FLOAT])
        return second, bs.linear(first, ws[1], norm_weight=norm_weight)

    torch.compiler.reset()
    x, norm_weight = norm_operands(3, 128, auto_device)
    arguments = x, weights([("fp8", 128), ("bf16", 32)], 128, auto_device), norm_weight
    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    assert_equal(compiled(*arguments), layer(*arguments))


X = torch.zeros(2, 64, dtype=torch.bfloat16)
W4A4 = bs.pack(bs.quantize_nvfp4(X), input_format="nvfp4")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ws": X}, "ws must be a list of 1 to 8 weights"),
        ({"ws": []}, "ws must be a list of 1 to 8 weights, got 0"),
        ({"ws": [X] * 9}, "ws must be a list of 1 to 8 weights, got 9"),
        ({"ws": [X.float()]}, "w must be a PackedWeight, a QTensor or a bfloat16 tensor"),
        ({"ws": [X, X[:, :32]]}, "x must have K = 32 like w"),
        ({"ws": [W4A4]}, "each w must have another input_format, got 'nvfp4'"),
        ({"out_dtype": [FLOAT] * 2}, "out_dtype must have a type for each weight"),
        ({"constant_weights": "yes"}, "constant_weights must be one of"),
        ({"out_dtype": torch.int32}, "out_dtype must be one of"),
        ({"fp8": X}, r"fp8 must be an FP8 QTensor of shape \[2, 64\]"),
        ({"fp8": bs.quantize_fp8(X[:1])}, "fp8 must be an FP8 QTensor of shape"),
        ({"fp8": bs.quantize_fp8(X), "norm_weight": X[0]}, "fp8 must be None if x is to be"),
        ({"norm_weight": X}, r"norm_weight must have shape \[64\]"),
        ({"norm_weight": X[0], "norm_eps": -1}, "norm_eps must be finite and not negative"),
        ({"norm_weight": X[0], "x": bs.quantize_fp8(X)}, "x must be a float tensor to be normal"),
    ],
)
def test_a_bad_argument_is_named(arguments, message):
    with pytest.raises(ValueError, match=f"^multi_linear: {message}"):
        bs.multi_linear(**{"x": X, "ws": [X]} | arguments)
