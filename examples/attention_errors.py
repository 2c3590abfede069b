"""Compares each head's relative error against float64 with FlashMLA's, on a Hopper GPU.

A head's error is over all of the call's tokens, and a row's over one. Two kernels round the same
probabilities apart, so single rows scatter both ways.

FlashMLA comes from an installed vLLM, or from the library that BLOCKSCALE_FLASH_MLA names.
"""

import itertools
import math
import sys
from collections.abc import Iterator

import torch
from torch import Tensor

import blockscale as bs
from blockscale.bench import _attention_problems as problems
from blockscale.bench import _flash_mla, _peers

SHARPNESS = {"ordinary": 1, "sharp": 30}  # the logits' standard deviation
SINKS = {"-inf": -math.inf, "normal": None, "+80": 80.0}
LEAST_SIZE = 1e-35  # a sink of +80 can push a head below what bfloat16 holds
HEADING = """\
                                    ours over FlashMLA's          mean row        worst row
tokens heads scores   sink   worst head  best row worst row     ours FlashMLA     ours FlashMLA"""


def row_errors(problem: problems.Problem, is_prefill: bool) -> list[Tensor]:
    """Ours and FlashMLA's, by token and head. They are NaN where a row is too small."""
    adapt = _flash_mla.prefill_call if is_prefill else _flash_mla.decode_call
    call = adapt(problem, len(problem["q"]))
    assert call.finish is not None
    results = bs.attention.sparse(**problem), call.finish(call.function(*call.inputs))
    exact = bs.reference.attention.sparse(**problem)
    sizes = exact.norm(dim=2)
    sizes = sizes.where(sizes > LEAST_SIZE, math.nan)
    return [(result - exact).norm(dim=2) / sizes for result in results]


def ratios(ours: Tensor, theirs: Tensor) -> Tensor:
    return torch.where(ours == theirs, 1, ours / theirs)[~theirs.isnan()]


def rows(tokens: int, heads: int, is_prefill: bool, device: torch.device) -> Iterator[str]:
    if is_prefill:
        problem = problems.prefill(tokens, heads, 4, device)
    else:
        problem = problems.with_lists(problems.decode(tokens, heads, 4, 2048, device))
    for (scores, factor), (sinks, value) in itertools.product(SHARPNESS.items(), SINKS.items()):
        sink = problem["sink"] if value is None else torch.full_like(problem["sink"], value)
        errors = row_errors(problem | {"q": problem["q"] * factor, "sink": sink}, is_prefill)
        by_head = ratios(*(each.square().nanmean(0).sqrt() for each in errors))
        by_row = ratios(*errors)
        ours, theirs = (each[~errors[1].isnan()] for each in errors)
        yield (
            f"{tokens:6} {heads:5} {scores:8} {sinks:6} {by_head.max():10.3f}"
            f" {by_row.min():9.3f} {by_row.max():9.3f}"
            f" {ours.mean():8.2e} {theirs.mean():8.2e} {ours.max():8.2e} {theirs.max():8.2e}"
        )


def main() -> None:
    device = torch.device("cuda")
    if not torch.cuda.is_available() or not _peers.can_run_on(device):
        sys.exit("FlashMLA needs a Hopper GPU")
    if _flash_mla.library() is None:
        sys.exit("Install vLLM, or set BLOCKSCALE_FLASH_MLA to its _flashmla_C.abi3.so")
    torch.manual_seed(0)
    for kernel, token_counts in (("decode", (1, 64, 1024)), ("prefill", (1024,))):
        print(f"Against its {kernel} kernel", HEADING, sep="\n")
        for tokens, heads in itertools.product(token_counts, (8, 64)):
            print(*rows(tokens, heads, kernel == "prefill", device), sep="\n")


if __name__ == "__main__":
    main()
