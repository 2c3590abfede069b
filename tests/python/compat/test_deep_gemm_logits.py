"""The stand-in's logits, called as SGLang and vLLM call them."""

import pytest
import torch

from blockscale import indexer
from blockscale.compat import deep_gemm
from blockscale.reference import indexer as reference
from support.common import INF, assert_equal, capture
from support.indexer import FORMATS, assert_logits, random_keys, random_paged, random_queries


def pair(values):
    if isinstance(values, torch.Tensor):
        return values, None
    if values.format == "fp8":
        return values.data, values.scales[:, 0]
    return values.data.view(torch.int8), values.scales.view(torch.int32)[..., 0]


def assert_seen(got, expected):
    assert got.stride(0) % 256 == 0
    assert_logits(got.where(expected > -INF, -INF), expected)


def unpaged(format, device):
    starts = torch.randint(100, (9,), dtype=torch.int32, device=device)
    q, keys = random_queries(format, 9, 64, device=device), random_keys(format, 300, device)
    return q, keys, torch.randn(9, 64, device=device), starts, starts + 150


def test_unpaged_as_sglang_calls_it(device):
    q, keys, *rest = unpaged("fp8", device)
    whole, from_starts = (reference.logits(q, keys, *rest, max_len=each) for each in (None, 160))
    assert_logits(deep_gemm.fp8_mqa_logits(q, pair(keys), *rest), whole)
    assert_seen(deep_gemm.fp8_mqa_logits(q, pair(keys), *rest, clean_logits=False), whole)
    got = deep_gemm.fp8_mqa_logits(q, pair(keys), *rest, clean_logits=False, max_seqlen_k=160)
    assert_seen(got, from_starts)


@pytest.mark.parametrize("format", FORMATS)
def test_unpaged_in_the_order_of_either_release(device, format):
    q, keys, *rest = unpaged(format, device)
    arguments = pair(q), pair(keys), *rest
    expected = reference.logits(q, keys, *rest, max_len=160)
    got = deep_gemm.fp8_fp4_mqa_logits(*arguments, False, 160)
    assert_seen(got, expected)
    assert_seen(deep_gemm.fp8_fp4_mqa_logits(*arguments, 160, logits_dtype=torch.float32), expected)
    assert deep_gemm.fp8_fp4_mqa_logits(*arguments, 0).shape == (9, 0)
    short = deep_gemm.fp8_fp4_mqa_logits(*arguments, 160, logits_dtype=torch.bfloat16)
    assert_equal(short[:, :150], got[:, :150].bfloat16())


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("next_n", [1, 3, 4])
@pytest.mark.parametrize("size", [32, 64])
def test_paged_with_padded_pages_and_any_schedule(device, format, next_n, size):
    lengths = torch.randint(500, (3, next_n))
    q, *rest, max_len = arguments = random_paged(
        lengths, 64, device, (format, format), size, stride=8640
    )
    expected = reference.paged_logits(*arguments)
    own = deep_gemm.get_paged_mqa_logits_metadata(rest[2], size, 132)
    assert (own.shape, own.dtype) == ((133, 2), torch.int32)
    for schedule in (own, torch.randint_like(own[:67], -9, 1 << 30)):
        got = deep_gemm.fp8_fp4_paged_mqa_logits(
            pair(q), *rest, schedule, max_len, logits_dtype=torch.float32
        )
        assert_seen(got, expected)


def test_paged_in_a_graph_with_sglangs_buffers(gpu):
    q, cache, weights, lengths, table, max_len = random_paged([[300, 301], [90, 91]], 32, gpu)
    rest = cache, weights, lengths, table
    schedule = deep_gemm.get_paged_mqa_logits_metadata(lengths, 64, deep_gemm.get_num_sms())

    def step():
        schedule.copy_(deep_gemm.get_paged_mqa_logits_metadata(lengths, 64, len(schedule) - 1))
        return deep_gemm.fp8_paged_mqa_logits(q, *rest, schedule, max_len, False)

    graph, got = capture(step)
    lengths.copy_(torch.tensor([[0, 0], [64, 65]]))
    graph.replay()
    assert_seen(got, reference.paged_logits(q, *rest, max_len))


def test_the_environment_picks_the_precision(auto_device, monkeypatch):
    q, keys, *rest = unpaged("fp8", auto_device)
    monkeypatch.setenv("BLOCKSCALE_INDEXER_PRECISION", "fast")
    assert_equal(
        deep_gemm.fp8_mqa_logits(q, pair(keys), *rest),
        indexer.logits(q, keys, *rest, precision="fast"),
    )
    monkeypatch.setenv("BLOCKSCALE_INDEXER_PRECISION", "quick")
    with pytest.raises(ValueError, match="BLOCKSCALE_INDEXER_PRECISION must be one of"):
        deep_gemm.fp8_mqa_logits(q, pair(keys), *rest)


def test_other_sizes_of_head_and_page_are_not_offered():
    q, cache, *rest, max_len = random_paged([[9]], 32, "cpu")
    with pytest.raises(NotImplementedError, match="other than 128 values"):
        deep_gemm.fp8_paged_mqa_logits(q[..., :64], cache, *rest, None, max_len)
    with pytest.raises(NotImplementedError, match="pages of 16 keys"):
        deep_gemm.fp8_paged_mqa_logits(q, cache[:, :16], *rest, None, max_len)
    with pytest.raises(NotImplementedError, match="pages of 128 keys"):
        deep_gemm.get_paged_mqa_logits_metadata(rest[1], 128, 132)
