"""More of V4's operations under random sizes, options and layouts, as in test_properties.py."""

import pytest
import torch

import blockscale as bs
from support.common import FLOAT_TYPES, assert_same_bytes, randn, random_fp8
from support.experts import reshuffled
from support.hyper import assert_collapse, assert_normalized, on_cpu, random_mixer, random_update
from support.indexer import FORMATS, poisoned_cache
from support.products import assert_products, norm_operands, weight_of
from support.thin_experts import random_whole


@pytest.mark.slow_cases
def test_routed_thin_layers(for_each_case):
    """Most have sizes that Hopper's two kernels take."""

    def check(case):
        experts, foreign, tokens = case.size(9, 1), case.size(3), case.randint(1, 18)
        count = case.choice([experts + foreign] * 3 + [case.size(400, experts)])
        whole = random_whole(
            case.device,
            case.choice(["fp8", "fp8", "mxfp4", None]),
            experts,
            128 * case.randint(4, 9),
            (128 * case.randint(1, 3), 128 * case.randint(1, 3)),
            all_experts=count,
            top_k=case.randint(1, min(count, 8)),
            score=case.choice(["sqrtsoftplus", "sqrtsoftplus", "sigmoid", "softmax"]),
            normalize=case.random() < 0.7,
        )
        ids, options = None, {"first_expert": case.size(foreign)}
        if case.random() < 0.3:
            ids = case.indices(tokens * whole.router.top_k, count - 1).view(tokens, -1)
        if count > experts + foreign:  # or hardly a token would come here
            whole.router.bias[options["first_expert"] :][:experts] += 1
        hint, alignment = case.random() < 0.5, case.choice([8, 8, 8, 1])

        def call(x):
            x, out = case.scatter(x, alignment), case.output(*x.shape)
            whole(x, ids=ids, out=out, constant_weights=hint, **options)
            routing = whole.route(x, ids)
            return out, whole.layer.expected(x, *routing, shared=whole.shared, **options)

        with bs.options(num_sms=case.choice([None, None, case.size(64, 9)])):
            whole.layer.assert_rows(map(call, reshuffled(whole.x(tokens))), whole.shared)

    for_each_case(check)


def test_products_whose_x_is_given_as_fp8_too(for_each_case):
    """The two differ here, so that a product shows which one it took."""

    def check(case):
        tokens, columns = case.size(case.choice([16, 150])), 128 * case.size(12, 1)
        x = norm_operands(tokens, columns, case.device)[0]
        fp8 = random_fp8(tokens, columns, device=case.device)
        kinds = case.choices(["fp8", "fp8-e8m0", "bf16"], k=case.size(5, 1))
        ws = [weight_of(kind, case.size(300, 1), columns, device=case.device) for kind in kinds]
        dtypes = [case.choice(FLOAT_TYPES) for _ in ws]
        results = bs.multi_linear(case.scatter(x), ws, out_dtype=dtypes, fp8=case.scatter(fp8))
        for kind, w, got in zip(kinds, ws, results, strict=True):
            assert_products([got], x if kind == "bf16" else fp8, [w])

    for_each_case(check)


def test_the_hyper_head(for_each_case):
    def check(case):
        width = 64 * case.size(case.choice([8, 130]), 1)
        streams = random_update(case.size(70), width, case.device)[1]
        mixer = random_mixer(width, case.device, 4)
        weight = randn(width, device=case.device, dtype=case.choice(FLOAT_TYPES))
        given = [case.scatter(each) for each in (streams, *mixer)]
        with bs.options(num_sms=case.choice([None, case.size(64, 1)])):
            plain = bs.hyper.head(*given)
            normalized = bs.hyper.head(*given, norm_weight=case.scatter(weight))
        assert_collapse(plain, bs.reference.hyper.head(*on_cpu(streams, *mixer)), streams)
        assert_normalized(normalized, plain, weight)

    for_each_case(check)


def test_the_indexers_cache(for_each_case):
    def check(case):
        format, pages, size = case.choice(FORMATS), case.size(4, 1), case.choice([32, 64])
        stride, offset = size * 132 + 4 * case.size(20), 4 * case.size(8)
        cache = poisoned_cache(pages, format, case.device, stride, offset, size)
        slots = case.indices(case.size(70), pages * size - 1)
        distinct = slots.unique()
        keys = randn(len(distinct), 128, device=case.device, dtype=case.choice(FLOAT_TYPES))
        keys *= 2.0 ** case.randint(-12, 12)
        options = {"pow2_scales": case.random() < 0.5, "amax_floor": case.choice([0.0, 1e-4])}
        bs.indexer.write_cache(cache, case.scatter(keys), case.scatter(distinct), **options)

        gather = bs.reference.indexer.gather_cache
        exists = (distinct >= 0) & (distinct < pages * size)
        quantize = getattr(bs.reference, f"quantize_{format}")
        expected = quantize(keys[exists], **options if format == "fp8" else {})
        assert_same_bytes(gather(cache, distinct[exists]), expected)
        assert_same_bytes(bs.indexer.gather_cache(cache, slots), gather(cache, slots))
        memory = cache.new_empty(0).set_(cache.untyped_storage())
        untouched = torch.arange(pages * size, device=case.device)
        untouched = gather(cache, untouched[~torch.isin(untouched, distinct)])
        assert (untouched.data.view(torch.uint8) == 0xFF).all()
        assert untouched.scales.float().isnan().all()
        cache.fill_(0xFF)
        assert (memory == 0xFF).all()

    for_each_case(check)
