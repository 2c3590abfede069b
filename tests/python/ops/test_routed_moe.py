"""The whole feed-forward half, above all as a thin layer."""

import dataclasses

import pytest
import torch

import blockscale as bs
from support.common import NAN, assert_equal, capture, randn, random_fp8
from support.experts import error, random_layer, random_routing
from support.library import runs_hopper_code
from support.shared_expert import packed, random_shared
from support.thin_experts import Whole, random_whole

FLOAT32 = {"out_dtype": torch.float32}


@pytest.mark.parametrize("tokens", [1, 2, 7, 8, 9, 16, 17])
@pytest.mark.parametrize("shared", ["fp8", "mxfp4", None])
def test_it_matches_the_reference(auto_device, tokens, shared):
    whole = random_whole(auto_device, shared)
    whole.check(whole.x(tokens))


@pytest.mark.parametrize(
    ("tokens", "hidden", "widths", "num_sms"),
    [
        (3, 640, (384, 128), None),
        (11, 2176, (128, 384), None),
        (6, 512, (1152, 640), None),
        (16, 512, (2048, 256), 9),
        (5, 4224, (128, 128), None),
        (9, 8192, (128, 128), None),
        (1, 1152, (128, 256), None),
        (4, 1024, (128, 128), None),
    ],
)
def test_any_multiples_of_128_match_the_reference(auto_device, tokens, hidden, widths, num_sms):
    whole = random_whole(auto_device, experts=4, hidden=hidden, widths=widths)
    with bs.options(num_sms=num_sms):
        whole.check(whole.x(tokens))


ROUTERS = {
    "flash": {"all_experts": 256, "top_k": 6},
    "pro": {"all_experts": 384, "top_k": 8},
    "many": {"all_experts": 400},
    "plain": {"score": "sigmoid", "bias": None, "normalize": False, "top_k": 1},
    "softmax": {"score": "softmax"},
}


def assert_bits_of_stages(whole, x):
    """The few experts that exist stand for each run of the router's in turn."""
    routing = whole.route(x)
    for first in range(0, len(whole.router.weight), len(whole.layer.down)):
        options = {"first_expert": first, "shared": whole.shared, **FLOAT32}
        assert_equal(whole(x, **options), whole.layer.moe(x, *routing, **options))


@pytest.mark.parametrize("tokens", [1, 16, 40])
@pytest.mark.parametrize("routing", ROUTERS)
def test_it_has_the_bits_of_its_stages(auto_device, routing, tokens):
    whole = random_whole(auto_device, **{"experts": 32, **ROUTERS[routing]})
    assert_bits_of_stages(whole, whole.x(tokens))


@pytest.mark.parametrize("activation", [bs.SwiGLU(), bs.GeGLU(), bs.ReLU2()], ids=str)
@pytest.mark.parametrize("hashes", [False, True])
def test_the_module_matches_the_reference_twin(device, activation, hashes):
    layer = random_layer(("mxfp4", "bf16"), 4, 128, 64, device, biases=True, activation=activation)
    shared = random_shared("mxfp4", 128, 96, device, activation=activation)
    options = {"first_expert": 1, "shared": shared, **layer.options}
    experts = bs.Experts(layer.gate_up, layer.down, input_format="bf16", **options)
    weight, bias = randn(6, 128, device=device) / 11, torch.rand(6, device=device)
    router = bs.Router(weight, 3, "sigmoid", bias=bias, normalize=False, scale=2.5)
    x = randn(9, 128, device=device)
    ids = random_routing(9, 6, 3, device)[1] if hashes else None
    expected = bs.reference.routed_moe(
        x, layer.gate_up, layer.down, router, ids=ids, input_format="bf16", **options
    )
    assert error(experts.routed(x, router, ids=ids), expected) < 4e-3


def test_every_pair_may_have_an_expert_of_its_own(auto_device):
    whole = random_whole(auto_device, experts=128, top_k=8)
    whole.check(whole.x(16), torch.randperm(128, device=auto_device).view(16, 8))


@pytest.mark.parametrize("score", ["sqrtsoftplus", "sigmoid"])
@pytest.mark.parametrize("logit", [-30.0, -4.85, 0.0, 15.0, 90.0, 200.0])
def test_near_ties_are_decided_as_route_does(auto_device, score, logit):
    """The logits of a token lie within 1e-7 to 1 of each other."""
    whole = random_whole(auto_device, experts=14, all_experts=70, score=score, bias=None)
    whole.router.weight[:, 0] = logit
    x = whole.x(8) * torch.logspace(-7, 0, 8, device=auto_device).bfloat16()[:, None]
    x[:, 0] = 1
    assert_bits_of_stages(whole, x)


def test_ties_go_to_the_lower_expert(auto_device):
    whole = random_whole(auto_device, all_experts=70, bias=None)
    whole.router.weight.zero_()
    x, ids = whole.x(2), torch.arange(3, device=auto_device).repeat(2, 1)
    assert_equal(whole(x), whole(x, ids=ids))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("shared", ["fp8", None])
def test_given_ids_may_repeat_or_name_no_expert(auto_device, dtype, shared):
    whole = random_whole(auto_device, shared, bias=None)
    far = 2**32 + 1 if dtype == torch.int64 else 2**16 + 1
    rows = [[0, -1, 6], [-1, -1, -1], [2, 2, 2], [7, 2, far], [5, 0, 5]]
    ids = torch.tensor(rows * 2, dtype=dtype, device=auto_device)
    whole.check(whole.x(10), ids)
    whole.check(whole.x(10), ids, first_expert=2)
    whole.check(whole.x(1), ids[1:2])


def test_the_weight_of_a_foreign_expert_is_not_used(auto_device):
    whole = random_whole(auto_device)
    weights, ids = random_routing(9, 10, 4, auto_device)
    weights = weights.where(ids < 7, NAN).bfloat16()
    whole.layer.check(whole.x(9), weights, ids, shared=whole.shared)


@pytest.mark.parametrize("layout", [None, "interleaved"])
@pytest.mark.parametrize("e8m0", [False, True])
def test_a_shared_expert_rounds_as_in_a_large_batch(auto_device, layout, e8m0):
    """Another rule for a scale or a sum would change most rows, by 2% or more."""
    whole = random_whole(auto_device)
    plain = [
        random_fp8(n, k, device=auto_device, block=(128, 128), e8m0=e8m0)
        for n, k in [(512, 512), (512, 256)]
    ]
    plain[0].global_scale /= 16
    whole.shared = packed(plain, "fp8", layout)
    x, ids = whole.x(32), random_routing(32, 7, 3, auto_device)[1]
    expected = whole(x, ids=ids, **FLOAT32)
    got = torch.cat([whole(x[i : i + 8], ids=ids[i : i + 8], **FLOAT32) for i in range(0, 32, 8)])
    assert ((got - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 3e-3


def test_weights_with_a_wide_span_of_scales_are_exact(auto_device):
    """Only the blocks with the smallest scale meet values of x."""
    whole = random_whole(auto_device, None)
    gate_up = whole.layer.gate_up
    scales = gate_up.scales.view(torch.uint8)
    scales[:] = scales.max()
    scales[..., 0] += 14
    whole.layer = dataclasses.replace(whole.layer)
    x = whole.x(12)
    x[:, :32] = 0

    def trials():
        while True:
            yield whole(x), whole.layer.expected(x, *whole.route(x))

    whole.layer.assert_rows(trials())


@pytest.mark.parametrize("value", [NAN, float("inf")])
@pytest.mark.parametrize("tokens", [4, 13])
def test_a_bad_row_stays_alone(auto_device, value, tokens):
    whole = random_whole(auto_device)
    x = whole.x(tokens)
    x[0] = 0
    expected = whole(x)
    assert (expected[0] == 0).all()
    x[2, 100] = value
    expected[2] = NAN
    assert_equal(whole(x), expected)


@pytest.mark.parametrize("tokens", [0, 1, 16])
@pytest.mark.parametrize("shared", ["fp8", None])
def test_a_workspace_may_hold_anything_and_out_may_be_x(auto_device, tokens, shared):
    whole = random_whole(auto_device, shared, all_experts=9, top_k=1)
    size = bs.moe_workspace_bytes(*whole.layer.packed, tokens, shared=whole.shared)
    buffer = torch.full((size + 4096,), 0xFF, dtype=torch.uint8, device=auto_device)
    x = whole.x(tokens)
    routing = whole.route(x)
    expected = whole.layer.moe(x, *routing, shared=whole.shared)
    copy = x.clone()
    whole.layer.moe(
        copy, *routing, shared=whole.shared, workspace=buffer[2049 : 2049 + size], out=copy
    )
    assert_equal(copy, expected)
    expected = whole(x)
    assert_equal(whole(x, out=x), expected)
    assert (buffer[:2049] == 0xFF).all()
    assert (buffer[2049 + size :] == 0xFF).all()


@pytest.mark.parametrize("offset", [8, 1])
def test_x_and_out_may_be_views(auto_device, offset):
    whole = random_whole(auto_device)
    x, ids = whole.x(5), random_routing(5, 7, 3, auto_device)[1]
    wide = torch.full((2, 6, 640), NAN, dtype=torch.bfloat16, device=auto_device)
    view, out = wide[0, :5, offset : offset + 512].copy_(x), wide[1, :5, 3:515]
    whole(view, ids=ids, out=out)
    assert error(out, whole(x, ids=ids).double()) < (1e-9 if offset == 8 else 0.03)
    assert wide[1].isnan().sum() == wide[1].numel() - out.numel()


def test_batch_invariant_rows_depend_on_nothing_else(auto_device):
    whole = random_whole(auto_device)
    x = whole.x(40)
    with bs.options(batch_invariant=True):
        assert_equal(whole(x[3:5]), whole(x)[3:5])


def test_other_formats_take_the_same_call(device):
    layer = random_layer(("nvfp4", "bf16"), 5, 160, 64, device, biases=True)
    router = bs.Router(randn(5, 160, device=device) / 12, 2, "softmax")
    whole = Whole(layer, router, packed(random_shared("fp8", 160, 96, device)))
    whole.check(whole.x(11))


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
@pytest.mark.parametrize("gpu", ["cuda"], indirect=True)
@pytest.mark.parametrize("shared", ["fp8", "mxfp4"])
def test_experts_take_three_launches(gpu, shared):
    if not runs_hopper_code():
        pytest.skip("only Hopper has thin layers")
    whole = random_whole(gpu)
    experts = bs.Experts(*whole.layer.packed, shared=random_shared(shared, 512, 128, gpu))
    inputs = whole.x(1), whole.x(16)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for x in inputs:
            experts.routed(x, whole.router)
        torch.cuda.synchronize()
    assert (
        sum("blockscale" in event.name and "gpu::" in event.name for event in profile.events()) == 6
    )


@pytest.mark.parametrize("gpu", ["cuda"], indirect=True)
@pytest.mark.parametrize("tokens", [1, 6, 16])
@pytest.mark.parametrize("has_router", [True, False])
def test_a_captured_chain_of_layers_waits_for_each_link(gpu, tokens, has_router):
    """Each call routes on the last one's result, and reuses its buffers."""
    whole = random_whole(gpu, experts=24, hidden=4096, widths=(256, 256), top_k=6, scale=12.0)
    whole.layer.options["activation"] = bs.SwiGLU(1.0, 1.0, 1.0)
    size = bs.moe_workspace_bytes(*whole.layer.packed, 6 * tokens, shared=whole.shared)
    x = whole.x(tokens)
    workspace, options = x.new_empty(size), {"shared": whole.shared, "out": x}

    def chain(after_each):
        for _ in range(20):
            if has_router:
                whole(x, constant_weights=True, **options)
            else:
                whole.layer.moe(
                    x,
                    *bs.route(x[:, :24], 6, "softmax", scale=16.0),
                    workspace=workspace,
                    **options,
                )
            after_each()

    graph, _ = capture(lambda: chain(lambda: None))
    for _ in range(3):
        start = x.normal_().clone()
        chain(torch.cuda.synchronize)
        expected = x.clone()
        x.copy_(start)
        graph.replay()
        assert (expected.abs().mean(-1) > 0.05).all()
        assert_equal(x, expected)


def test_it_compiles_whole(auto_device):
    torch.compiler.reset()
    whole = random_whole(auto_device)
    experts = bs.Experts(*whole.layer.packed, shared=whole.shared)
    compiled = torch.compile(experts.routed, fullgraph=True, backend="aot_eager", dynamic=True)
    for tokens in (5, 19):
        arguments = whole.x(tokens), whole.router
        assert_equal(compiled(*arguments), experts.routed(*arguments))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight": torch.ones(7, 512)}, "the router: w must be .*bfloat16"),
        ({"weight": torch.ones(7, 256).bfloat16()}, "the router: x must have K = 256"),
        ({"top_k": 8}, "top_k must be from 1 to 7"),
        ({"score": "tanh"}, "score must be"),
        ({"bias": torch.ones(8)}, "bias must"),
    ],
)
def test_a_bad_router_is_named(changes, message):
    whole = random_whole("cpu")
    x = whole.x(2)
    whole.router = dataclasses.replace(whole.router, **changes)
    with pytest.raises(ValueError, match=f"^routed_moe: {message}"):
        whole(x)


def test_a_bare_weight_is_no_router():
    whole = random_whole("cpu")
    with pytest.raises(ValueError, match=r"^routed_moe: router must be a Router"):
        bs.routed_moe(whole.x(2), *whole.layer.packed, whole.router.weight)


def test_an_overlapping_out_is_named():
    whole = random_whole("cpu")
    x, out = whole.x(2), torch.zeros(2, 512)
    with pytest.raises(ValueError, match="out must not overlap the router's inputs"):
        whole(x, ids=out.view(torch.int32)[:, :3], out=out)
