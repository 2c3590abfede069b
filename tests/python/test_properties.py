"""Random shapes, formats, strides, alignments and indices, invalid ones too, against the reference.

All memory around an operand is 0xFF: NaN in every float type, and -1 as an index. `--cases` says
how many cases each test draws on each backend.
"""

import pytest
import torch

import blockscale as bs
from support.common import (
    FLOAT_TYPES,
    FP8_BLOCKS,
    INF,
    QUANTIZE,
    assert_equal,
    assert_same_bytes,
    assert_sums,
    exact_floats,
    magnitudes,
    randn,
    random_fp4,
    random_fp8,
)
from support.experts import MAIN_PAIRINGS, random_layer, reshuffled
from support.hyper import assert_post, check_post_pre, random_mixer, random_update
from support.indexer import FORMATS, assert_logits, random_keys, random_paged, random_queries
from support.products import assert_products, norm_operands, weight_of
from support.properties import WILD_INDICES


def test_quantizers(for_each_case):
    def check(case):
        format = case.choice(["fp8", "nvfp4", "mxfp4"])
        columns = case.size(700, 1) if format == "fp8" else 32 * case.size(24, 1)
        shape = (*case.choice([(), (2,)]), case.size(140), columns)
        x = randn(*shape, device=case.device, dtype=case.choice(FLOAT_TYPES))
        x *= 2.0 ** case.randint(-12, 12)
        options = {
            "fp8": {"block": case.choice(FP8_BLOCKS), "pow2_scales": case.random() < 0.5},
            "nvfp4": {"global_scale": case.choice(["tensor", "row"])},
            "mxfp4": {"scale_rounding": case.choice(["ceil", "floor"])},
        }[format]
        got = QUANTIZE.get(format, bs.quantize_fp8)(case.scatter(x), **options)
        assert_same_bytes(got, getattr(bs.reference, f"quantize_{format}")(x, **options))
        values = case.scatter(got).dequantize().double()
        torch.testing.assert_close(values, bs.reference.dequantize(got), rtol=2e-7, atol=0)

    for_each_case(check)


@pytest.mark.slow_cases
def test_searches(for_each_case):
    def check(case):
        format = case.choice(["nvfp4", "mxfp4"])
        shape = (*case.choice([(), (2,)]), case.size(12), 32 * case.size(8, 1))
        x = randn(*shape, device=case.device, dtype=case.choice(FLOAT_TYPES))
        x *= 2.0 ** case.randint(-12, 12)
        importance = randn(shape[-1], device=case.device, dtype=case.choice(FLOAT_TYPES)) ** 4
        options = {"global_scale": case.choice(["tensor", "row"])} if format == "nvfp4" else {}
        got = QUANTIZE[format](case.scatter(x), importance=case.scatter(importance), **options)
        reference = getattr(bs.reference, f"quantize_{format}")
        assert_same_bytes(got, reference(x, importance=importance, **options))

    for_each_case(check)


def quantized(case, format, *shape):
    if format != "fp8":
        return random_fp4(format, *shape, device=case.device)
    block = case.choice([*FP8_BLOCKS, (1, 128), (128, 128)])
    return random_fp8(*shape, device=case.device, block=block, e8m0=case.random() < 0.5)


def product(case, name, x_shape, w_shape, *index, **options):
    """The result, the reference's, and the sums of the terms' magnitudes."""
    w = quantized(case, case.choice(["fp8", "nvfp4", "mxfp4"]), *w_shape)
    input_format = case.choice([None, "bf16", "fastest"])
    prepared = case.scatter(w)
    prepared = prepared if input_format is None else bs.pack(prepared, input_format=input_format)
    x = exact_floats(*x_shape, device=case.device, dtype=case.choice(FLOAT_TYPES))
    if case.random() < 0.5:
        x = quantized(case, case.choice(["fp8", "fp8", "nvfp4", "mxfp4"]), *x_shape)
    out = case.output(*x_shape[:-1], w_shape[-2])
    getattr(bs, name)(case.scatter(x), prepared, *index, out=out, **options)
    reference = getattr(bs.reference, name)
    return out, reference(x, w, *index), reference(magnitudes(x), magnitudes(w), *index)


def sizes(case):
    """Groups, rows, N and K."""
    return case.size(5, 1), case.size(150), case.size(270, 1), 32 * case.size(20, 1)


def test_linear_and_batched_linear(for_each_case):
    def check(case):
        groups, rows, n, k = sizes(case)
        assert_sums(*product(case, "linear", (rows, k), (n, k)))
        assert_sums(*product(case, "batched_linear", (rows, groups, k), (groups, n, k)))

    for_each_case(check)


def test_products_of_floats(for_each_case):
    def check(case):
        tokens, columns = case.size(case.choice([16, 16, 150])), 16 * case.size(200, 1)
        x, norm_weight = norm_operands(tokens, columns, case.device, case.choice(FLOAT_TYPES))
        norm_weight = case.choice([None, case.scatter(norm_weight)])
        kinds = case.choices(["fp8", "fp8-e8m0", "bf16"], k=case.size(8, 1))
        ws = [weight_of(kind, case.size(400, 1), columns, device=case.device) for kind in kinds]
        scattered = [case.scatter(w) if case.random() < 0.3 else w for w in ws]
        options = {"norm_weight": norm_weight, "constant_weights": case.random() < 0.5}
        with bs.options(num_sms=case.choice([None, None, case.size(64, 1)])):
            results = bs.multi_linear(case.scatter(x), scattered, **options)
            out = case.output(tokens, ws[0].shape[0], dtype=torch.float32)
            results.append(bs.linear(case.scatter(x), scattered[0], out=out, **options))
        assert_products(results, x, [*ws, ws[0]], norm_weight)

    for_each_case(check)


def test_groups_of_bfloat16_weights(for_each_case):
    def check(case):
        groups, rows, n, k = sizes(case)
        x, w = randn(rows, k, device=case.device), randn(groups, n, k, device=case.device)
        offsets, out = case.indices(groups + 1, rows).sort().values, case.output(rows, n)
        bs.grouped_linear(case.scatter(x), case.scatter(w), offsets, out=out)
        reference = bs.reference.grouped_linear
        assert_sums(out, reference(x, w, offsets), reference(x.abs(), w.abs(), offsets))

    for_each_case(check)


def test_hyper_connections(for_each_case):
    def check(case):
        tokens, width = case.size(70), 64 * case.size(case.choice([8, 130]), 1)
        update = [case.scatter(each) for each in random_update(tokens, width, case.device)]
        mixer = [case.scatter(each) for each in random_mixer(width, case.device)]
        weight = randn(width, device=case.device, dtype=case.choice(FLOAT_TYPES))
        outs = [case.output(tokens, 4 * width, dtype=torch.bfloat16, alignment=8) for _ in "ab"]
        first, second = (out.unflatten(1, (4, width)) for out in outs)
        assert_post(bs.hyper.post(*update, out=first), *update)
        with bs.options(num_sms=case.choice([None, case.size(64, 1)])):
            check_post_pre(update, mixer, case.choice([None, case.scatter(weight)]), second)

    for_each_case(check)


def test_masked_linear(for_each_case):
    def check(case):
        groups, rows, n, k = sizes(case)
        counts = case.indices(groups, rows)
        results = product(case, "masked_linear", (groups, rows, k), (groups, n, k), counts)
        is_used = torch.arange(rows, device=case.device) < counts[:, None]
        assert_sums(*(each[is_used] for each in results))
        assert results[0][~is_used].isnan().all()

    for_each_case(check)


def test_grouped_linear(for_each_case):
    def check(case):
        groups, rows, n, k = sizes(case)
        offsets = case.indices(groups + 1, rows)
        offsets = offsets.sort().values if case.random() < 0.7 else offsets
        assert_sums(*product(case, "grouped_linear", (rows, k), (groups, n, k), offsets))

    for_each_case(check)


def assert_padded(got, expected, terms, is_real, zeros):
    assert_sums(got[is_real], expected[is_real], terms[is_real])
    is_in_a_real_run = is_real[::128].repeat_interleave(128)[: len(is_real)]
    if zeros is not None:
        assert (got[~is_real & (is_in_a_real_run | (zeros == "all"))] == 0).all()


def test_indexed_linear(for_each_case):
    def check(case):
        groups, _, n, k = sizes(case)
        marks = []
        for expert in case.indices(case.size(4), groups - 1).tolist():
            rows = case.size(128, 1)
            marks += [expert] * rows + [-1] * (128 - rows)
        marks = marks[: len(marks) - case.size(127)]
        index = torch.tensor(marks, dtype=torch.int32, device=case.device)
        zeros = case.choice([None, "tails", "all"])
        results = product(
            case, "indexed_linear", (len(marks), k), (groups, n, k), index, zeros=zeros
        )
        assert_padded(*results, (index >= 0) & (index < groups), zeros)

    for_each_case(check)


def test_padded_linear(for_each_case):
    def check(case):
        (groups, _, n, k), rows = sizes(case), case.size(600)
        ends, zeros = case.indices(groups, rows), case.choice([None, "tails", "all"])
        ends = ends.sort().values if case.random() < 0.7 else ends
        results = product(case, "padded_linear", (rows, k), (groups, n, k), ends, zeros=zeros)
        ones = torch.ones(groups, max(rows, 1), 1, device=case.device)
        is_real = bs.reference.padded_linear(ones[0, :rows], ones[:, :1], ends)[:, 0] > 0
        assert_padded(*results, is_real, zeros)

    for_each_case(check)


@pytest.mark.slow_cases
def test_the_expert_layer(for_each_case):
    def check(case):
        experts, hidden, width = case.size(6, 1), 32 * case.size(9, 2), 32 * case.size(6, 2)
        layout, biases = case.choice(["halves", "interleaved"]), case.random() < 0.5
        pairing = case.choice(MAIN_PAIRINGS)
        rule = case.choice([bs.SwiGLU(), bs.GeGLU(), bs.GeGLU("none"), bs.ReLU2()])
        layer = random_layer(
            pairing, experts, hidden, width, case.device, layout, biases, activation=rule
        )
        tokens, slots, first = case.size(70), case.size(6, 1), case.size(3)
        ids = case.indices(tokens * slots, experts + 1).view(tokens, slots)
        weights = torch.rand(tokens, slots, device=case.device) + 0.1

        def routed(x):
            out = case.output(tokens, hidden)
            layer.moe(*map(case.scatter, (x, weights, ids)), first_expert=first, out=out)
            return out, layer.expected(x, weights, ids, first_expert=first)

        layer.assert_rows(map(routed, reshuffled(randn(tokens, hidden, device=case.device))))

        x, counts = (
            randn(experts, tokens, hidden, device=case.device),
            case.indices(experts, tokens),
        )
        is_used = torch.arange(tokens, device=case.device) < counts[:, None]

        def masked(x):
            out = case.output(experts, tokens, hidden)
            layer.masked(case.scatter(x.where(is_used[..., None], torch.nan)), counts, out=out)
            assert out[~is_used].isnan().all()
            return out[is_used], layer.expected(x, counts)[is_used]

        layer.assert_rows(map(masked, reshuffled(x)))

    for_each_case(check)


def check_logits(case, function, expected):
    fill, out = case.random() < 0.5, case.output(*expected.shape, dtype=torch.float32)
    function(fill=fill, out=out)
    is_seen = expected > -INF
    assert_logits(out[is_seen], expected[is_seen])
    assert ((out == -INF) if fill else ~out.isfinite())[~is_seen].all()


def test_paged_logits_and_selection(for_each_case):
    def check(case):
        batch, next_n, heads = case.size(5, 1), case.size(9, 1), case.choice([8, 24, 32, 64, 72])
        formats = (case.choice(FORMATS), case.choice(FORMATS))
        contexts = [[case.size(400) for _ in range(next_n)] for _ in range(batch)]
        size, unit = case.choice([32, 64]), case.choice([4, 16])
        layout = {"stride": size * 132 + unit * case.size(40), "offset": unit * case.size(8)}
        q, cache, weights, lengths, table, max_len = random_paged(
            contexts, heads, case.device, formats, size, **layout
        )
        for row in range(batch):
            table[row, case.randrange(table.shape[1])] = case.choice([len(cache), *WILD_INDICES])
            lengths[row, 0] = case.choice([lengths[row, 0], *WILD_INDICES[:3]])
        max_len = case.choice([max_len, case.size(max_len, 1)])
        expected = bs.reference.indexer.paged_logits(q, cache, weights, lengths, table, max_len)
        arguments = (case.scatter(q), cache, *map(case.scatter, (weights, lengths, table)), max_len)
        check_logits(case, lambda **o: bs.indexer.paged_logits(*arguments, **o), expected)

        k = case.size(200, 1)
        chosen, slots = (case.output(batch * next_n, k, dtype=torch.int32) for _ in "ab")
        bs.indexer.paged_select(*arguments, k, out=chosen, slots_out=slots)
        ours = bs.indexer.paged_logits(*arguments)
        assert_equal(chosen, bs.reference.indexer.top_k(ours, lengths.flatten(), k))
        pages = (
            table.repeat_interleave(next_n, 0).long().gather(1, chosen.long().clamp(min=0) // size)
        )
        exists = (chosen >= 0) & (pages >= 0) & (pages < len(cache))
        assert_equal(slots.long(), (pages * size + chosen % size).where(exists, -1))

    for_each_case(check)


def test_unpaged_logits_and_top_k(for_each_case):
    def check(case):
        rows, count, heads = case.size(20), case.size(400, 1), case.choice([8, 32, 64])
        q = random_queries(case.choice(FORMATS), rows, heads, device=case.device)
        keys = random_keys(case.choice(FORMATS), count, case.device)
        weights = torch.randn(rows, heads, device=case.device)
        starts, ends = case.indices(rows, count // 2), case.indices(rows, count)
        max_len = case.choice([None, case.size(count, 1)])
        expected = bs.reference.indexer.logits(q, keys, weights, starts, ends, max_len=max_len)
        arguments = (case.scatter(q), case.scatter(keys, 4), case.scatter(weights), starts, ends)
        check_logits(
            case, lambda **o: bs.indexer.logits(*arguments, max_len=max_len, **o), expected
        )

        scores, k = torch.randn(rows, count, device=case.device).round(decimals=1), case.size(99, 1)
        chosen = case.output(rows, k, dtype=torch.int32)
        bs.indexer.top_k(case.scatter(scores), ends, k, starts=starts, out=chosen)
        assert_equal(chosen, bs.reference.indexer.top_k(scores, ends, k, starts=starts))

    for_each_case(check)
