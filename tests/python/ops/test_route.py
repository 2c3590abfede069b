import pytest
import torch

import blockscale as bs
from support.common import FLOAT_TYPES, INF, NAN, assert_equal, capture, inside, randn

SCORES = ["sqrtsoftplus", "sigmoid", "softmax"]


def check(logits, *arguments, **options):
    weights, ids = bs.route(logits, *arguments, **options)
    expected_weights, expected_ids = bs.reference.route(logits, *arguments, **options)
    assert weights.dtype == torch.float32
    assert_equal(ids, expected_ids)
    torch.testing.assert_close(
        weights.double(), expected_weights, rtol=2e-6, atol=1e-30, equal_nan=True
    )


def spread_logits(tokens, experts, device):
    """No two of a row are so close that float32 could order their scores wrongly."""
    return torch.rand(tokens, experts, device=device).argsort() * (8 / experts) - 4


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (7, 7), (256, 6), (384, 40), (4096, 8)])
@pytest.mark.parametrize("normalize", [False, True])
def test_routing_matches_the_reference(auto_device, score, experts, top_k, normalize):
    check(spread_logits(33, experts, auto_device), top_k, score, normalize=normalize, scale=2.5)


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (33, 32), (256, 6), (384, 8), (385, 8)])
@pytest.mark.parametrize("bias_type", [None, torch.float32, torch.bfloat16])
def test_many_tokens_get_the_bits_of_few(auto_device, score, experts, top_k, bias_type):
    logits = randn(1301, experts + 3, device=auto_device, dtype=torch.float32)[:, 1:-2]
    logits[:400].round_()
    for first, value in enumerate([NAN, INF, -INF]):
        logits[first::7, first::3] = logits[10 + first] = value
    bias = bias_type and randn(experts, device=auto_device, dtype=bias_type).round()
    parts = [bs.route(part, top_k, score, bias=bias, scale=1.5) for part in logits.split(500)]
    expected = [torch.cat(each) for each in zip(*parts, strict=True)]
    got = bs.route(logits, top_k, score, bias=bias, scale=1.5)
    torch.testing.assert_close(list(got), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_the_bias_affects_only_the_choice(auto_device, score, dtype):
    logits = inside(randn(20, 256, device=auto_device, dtype=dtype), 259, 1)[0]
    check(logits, 6, score, bias=randn(512, device=auto_device, dtype=torch.float32)[::2])


@pytest.mark.parametrize(
    ("experts", "groups"), [(256, (8, 4)), (96, (48, 5)), (40, (40, 9)), (16, (2, 2))]
)
@pytest.mark.parametrize("group_score", ["top2", "max"])
def test_the_group_limit(device, experts, groups, group_score):
    logits = randn(50, experts, device=device, dtype=torch.float32)
    bias = -torch.rand(experts, device=device) - 1
    check(logits, 8, "sigmoid", groups=groups, group_score=group_score, bias=bias)


@pytest.mark.parametrize("route", [bs.route, bs.reference.route])
def test_a_group_may_count_by_its_best_expert_alone(device, route):
    logits = torch.tensor([[0.4, 0.01, 0.3, 0.29]], device=device).log()
    for group_score, expert, weight in [("max", 0, 0.4), ("top2", 2, 0.3)]:
        weights, ids = route(
            logits, 1, "softmax", normalize=False, groups=(2, 1), group_score=group_score
        )
        assert (ids.item(), weights.item()) == (expert, pytest.approx(weight, rel=2e-6))


def test_groups_with_equal_best_experts_tie_and_nan_ranks_last(device):
    logits = torch.tensor([[NAN, NAN, 1, -9, 1, 1], [NAN, 2, 1, 1, 1, 1]], device=device)
    ids = bs.route(logits, 2, "sigmoid", groups=(3, 1), group_score="max")[1]
    assert ids.tolist() == [[2, 3], [1, 0]]


def test_a_group_counts_by_its_two_best_experts(auto_device):
    logits = torch.tensor([[9.0, -9, -9, 1, 1, 1]], device=auto_device)
    assert bs.route(logits, 2, "sigmoid", groups=(2, 1))[1].tolist() == [[3, 4]]


@pytest.mark.parametrize("score", SCORES)
def test_ties_go_to_the_lower_expert(auto_device, score):
    logits = torch.zeros(1, 200, device=auto_device)
    logits[0, [150, 33]] = 1
    assert bs.route(logits, 4, score)[1].tolist() == [[33, 150, 0, 1]]
    assert bs.route(logits * 0, 2, score, groups=(4, 1))[1].tolist() == [[0, 1]]


def test_extreme_logits_still_name_distinct_experts(auto_device):
    rows = [[NAN, -INF, 1e30, 0], [NAN] * 4, [-1e4] * 4, [100, 90, -60, 20]]
    logits = torch.tensor(rows, device=auto_device)
    weights, ids = bs.route(logits, 3, "sqrtsoftplus")
    assert ids.tolist() == [[2, 3, 1], [0, 1, 2], [0, 1, 2], [0, 1, 3]]
    assert weights[1].isnan().all()
    assert weights[2].tolist() == [0, 0, 0]
    check(logits[3:], 3, "sqrtsoftplus")
    check(logits[2:], 2, "softmax")


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_given_ids_get_only_their_weights(auto_device, score, dtype):
    ids = torch.tensor([[5, 5, 0], [-1, 2, 8], [-1, 9, 2**30]], dtype=dtype, device=auto_device)
    check(randn(3, 8, device=auto_device), 3, score, ids=ids, scale=1.5)


def test_a_huge_given_id_does_not_wrap_around(auto_device):
    ids = torch.tensor([[2**32 + 1, 1]], device=auto_device)
    weights, got = bs.route(randn(1, 8, device=auto_device), 2, "sigmoid", ids=ids)
    assert (weights.tolist(), got.tolist()) == ([[0, 1]], [[2**31 - 1, 1]])


@pytest.mark.parametrize("leading", [(), (0,), (2, 3)])
def test_leading_dimensions_are_kept(auto_device, leading):
    check(randn(*leading, 16, device=auto_device, dtype=torch.float32), 2, "softmax")


def test_routing_compiles_and_replays(auto_device):
    logits = spread_logits(4, 32, auto_device)

    def call():
        return bs.route(logits, 2, "sigmoid", groups=(4, 2))

    assert_equal(torch.compile(call, fullgraph=True, backend="aot_eager")(), call())
    if auto_device == "cuda":
        graph, result = capture(call)
        logits.neg_()
        graph.replay()
        assert_equal(result, call())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"top_k": 0}, "top_k must be an integer from 1"),
        ({"top_k": 9}, "top_k must be from 1 to 8, got 9"),
        ({"top_k": 3, "groups": (4, 1)}, "top_k must be from 1 to 2, got 3"),
        ({"score": "tanh"}, "score must be one of"),
        ({"groups": (3, 1)}, "groups must divide the 8 experts, got 3"),
        ({"groups": (2, 3)}, "groups must keep from 1 to 2, got 3"),
        ({"groups": 2}, "groups must be a pair"),
        ({"group_score": "sum"}, "group_score must be one of"),
        ({"scale": NAN}, "scale must be finite"),
        ({"bias": torch.zeros(7)}, r"bias must have shape \[8\]"),
        ({"ids": torch.zeros(2, 2)}, "ids must be a tensor of int32 or int64"),
        ({"logits": torch.zeros(1, 5000)}, "logits must have from 1 to 4096 experts"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    arguments = {"logits": torch.zeros(2, 8), "top_k": 2, "score": "softmax", **changes}
    with pytest.raises(ValueError, match=f"^route: {message}"):
        bs.route(**arguments)
