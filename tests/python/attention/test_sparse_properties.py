"""Sparse attention with random sizes, options, strides and slots, as in test_properties.py."""

import torch

from support.common import INF
from support.sparse import (
    WILD_SLOTS,
    assert_attention,
    everything,
    poisoned,
    prefixes,
    random_problem,
    relocated,
)


def draw_problem(case):
    is_large = case.device == "cuda"
    derived = case.choice([0, 0, 1, 2])
    lengths = [case.size(200, int(derived > 0)), case.size(700 if is_large else 100)]
    sizes = [case.choice([2, 8, 64, 64, 256, *[None] * (n >= derived)]) for n in range(2)]
    problem = random_problem(
        case.size(280 if is_large else 4),
        8 * case.choice([1, 1, 2, 8, case.randint(1, 16)]),
        lengths[: case.randint(max(derived, 1), 2)],
        case.device,
        page_sizes=sizes,
        derived=derived,
        requests=case.randint(1, 5),
        fused=case.random() < 0.5,
    )
    problem["scale"] = case.choice([512**-0.5, 512**-0.5, -0.02, 0.4])
    problem["sink"] = case.choice([None, problem["sink"], torch.full_like(problem["sink"], -INF)])
    if case.random() < 0.3:
        problem["window_slots"] = torch.randint(-1, 3, problem["q"].shape[:1], device=case.device)
    for prefix in prefixes(problem):
        indices = problem.get(f"{prefix}slots", problem.get(f"{prefix}page_table"))
        is_wild = torch.rand(indices.shape, device=case.device) < case.choice([0, 0.1, 0.9])
        indices.masked_fill_(is_wild, case.choice(WILD_SLOTS))
        if case.random() < 0.3:
            problem.pop(f"{prefix}lengths", None)
    return problem


def scattered(case, name, value):
    if not isinstance(value, torch.Tensor):
        return value
    if value.dtype == torch.uint8:
        unit = case.choice([1, 8, 64, 576])
        stride = -(-value[0].numel() // unit) * unit + case.randint(0, 2) * unit
        return relocated(value, stride, case.randint(0, 3) * unit)
    if name.endswith(("slots", "positions")):
        value = value.to(case.choice([torch.int32, torch.int64]))
    return case.scatter(value, case.choice([1, 8]))


def test_sparse_attention(for_each_case):
    def check(case):
        problem = draw_problem(case)
        given = {name: scattered(case, name, value) for name, value in poisoned(problem).items()}
        out = case.output(*problem["q"].shape, dtype=torch.bfloat16, alignment=8)
        assert_attention(everything(given, out=out), problem)

    for_each_case(check)
