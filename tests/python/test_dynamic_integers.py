"""One compiled graph serves every value of an integer argument."""

import pytest
import torch

import blockscale as bs
from blockscale import indexer
from support.calls import EXPERTS, SIZE, Operands
from support.common import assert_equal


def square_blocks(o, n):
    """The number of matrices reaches the operators as an integer."""
    return bs.quantize_fp8(o.x.expand(n, -1, -1).contiguous(), block=(32, 32)).dequantize()


def swizzled_and_back(o, n):
    swizzled = bs.swizzle_scales(o.w.data)
    return bs.unswizzle_scales(swizzled, SIZE - n, SIZE // 2)


CALLS = {
    "paged_logits-max_len": lambda o, n: indexer.paged_logits(*o.paged, n),
    "logits-max_len": lambda o, n: indexer.logits(*o.unpaged, max_len=n),
    "paged_select-max_len-k-workspace_bytes": lambda o, n: indexer.paged_select(
        *o.paged, 4 * n, n, workspace_bytes=40 * n
    ),
    "select-k-workspace_bytes": lambda o, n: indexer.select(*o.unpaged, n, workspace_bytes=200 * n),
    "top_k-k": lambda o, n: indexer.top_k(o.logits, o.ends, n),
    "new_cache-pages": lambda o, n: indexer.new_cache(n, device=o.device),
    "masked_linear-expected_rows": lambda o, n: bs.masked_linear(
        o.stack, o.down, o.counts, expected_rows=n
    ),
    "masked_moe-expected_rows": lambda o, n: bs.masked_moe(
        o.stack, *o.experts, o.counts, expected_rows=n
    ),
    "moe-first_expert": lambda o, n: bs.moe(o.x, *o.experts, *o.routing, first_expert=n),
    "route-top_k-groups": lambda o, n: bs.route(o.logits, n, "sigmoid", groups=(EXPERTS, n)),
    "prenorm_linear-splits": lambda o, n: bs.prenorm_linear(o.x, o.mixer, splits=n),
    "hyper.pre-iterations": lambda o, n: bs.hyper.pre(o.update[1], *o.hyper_mixer, iterations=n),
    "attention.sparse-window-ratio": lambda o, n: bs.attention.sparse(
        **o.attention | {"window": n, "extra_ratio": n}
    ),
    "quantize_fp8-matrices": square_blocks,
    "unswizzle_scales-rows": swizzled_and_back,
}


def check(call, device, backend):
    torch.compiler.reset()
    operands = Operands(device)
    compiled = torch.compile(call, fullgraph=True, backend=backend)
    for n in range(2, 13):
        # The second value makes the argument dynamic.
        with torch.compiler.set_stance("default" if n <= 3 else "fail_on_recompile"):
            assert_equal(compiled(operands, n), call(operands, n))


@pytest.mark.parametrize("name", CALLS)
def test_further_values_compile_nothing(auto_device, name):
    check(CALLS[name], auto_device, "aot_eager")


def test_inductor_passes_max_len_on(auto_device):
    check(CALLS["paged_select-max_len-k-workspace_bytes"], auto_device, "inductor")
