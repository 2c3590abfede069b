"""Problems for sparse attention, each a dict of its arguments, and checks of its results."""

import math

import torch

import blockscale as bs
from support.common import INF, randn

PREFIXES = ("", "extra_")
WILD_SLOTS = (-1, -2, -(2**31), 2**31 - 1, 2**24)
ROPE_ROWS = 300
# Of a head. Rounding the result to bfloat16 gives 1.7e-3 on average, and so does rounding the
# probabilities. One probability that dominates a head may be off by 2^-8.
MEAN_ERROR, WORST_ERROR = 2.7e-3, 5e-3
_SCALE = 512**-0.5


def random_entries(count, device):
    """Each 64 values have a size of their own, so that a scale in the wrong place shows."""
    sizes = 2.0 ** torch.randint(-2, 2, (count, 8, 1), device=device)
    return (torch.randn(count, 8, 64, device=device) * sizes).flatten(1).bfloat16()


def random_cache(count, device, page_size=64):
    """At least `count` entries, all written. They are plain if there is no page size."""
    if page_size is None:
        return random_entries(count, device)
    cache = bs.attention.new_cache(-(-count // page_size), page_size, device=device)
    slots = torch.arange(slot_count(cache), device=device)
    bs.attention.write_cache(cache, random_entries(len(slots), device), slots)
    return cache


def slot_count(cache):
    return len(cache) * (cache.shape[1] if cache.dtype == torch.uint8 else 1)


def random_rope(device):
    angles = torch.rand(ROPE_ROWS, 32, device=device) * 2 * math.pi
    return torch.cat([angles.cos(), angles.sin()], 1)


def _listed(tokens, width, page_size, device):
    """Token 0 and half of the others have whole lists. The first and last slots stay unused."""
    cache = random_cache(min(width, 2000) + 70, device, page_size)
    slots = torch.randint(1, slot_count(cache) - 1, (tokens, width), device=device)
    lengths = torch.randint(2 * width + 1, (tokens,), device=device).clamp(max=width)
    lengths[:1] = width
    return {"cache": cache, "slots": slots.int(), "lengths": lengths.int()}


def _paged(requests, entries, page_size, device):
    """Page 0 stays unused. Requests may share pages."""
    width = -(-entries // page_size) + 1
    cache = random_cache((1 + width * min(requests, 2)) * page_size, device, page_size)
    table = torch.randint(1, len(cache), (requests, width), device=device).int()
    return {"cache": cache, "page_table": table}


def _runs_of_positions(tokens, requests, last, device):
    """Each request has a run of tokens. The first one's ends at `last`, and the others' before."""
    owners = torch.arange(tokens, device=device) * requests // max(tokens, 1)
    ends = torch.randint(last + 1, (requests,), device=device)
    ends[0] = last
    counts = torch.bincount(owners, minlength=requests)
    from_the_end = counts.cumsum(0)[owners] - 1 - torch.arange(tokens, device=device)
    positions = (ends[owners] - from_the_end).clamp(min=0)
    return {"positions": positions, "requests": owners.int()}


def random_problem(
    tokens, heads, lengths, device, *, page_sizes=(64, 64), derived=0, requests=3, fused=False
):
    """`lengths` has the longest list of each source, of which there are one or two.

    The first `derived` sources have page tables: a window, and all entries of ratio 4. `fused` adds
    both rotations. A page size of None gives plain entries.
    """
    problem = {
        "q": randn(tokens, heads, 512, device=device),
        "sink": torch.randn(heads, device=device) * 2 + 3,
    }
    last = 4 * lengths[1] + 2 if derived == 2 else lengths[0] + 150
    for number, (width, size) in enumerate(zip(lengths, page_sizes, strict=False)):
        if number >= derived:
            source = _listed(tokens, width, size, device)
        elif number == 0:
            source = _paged(requests, last + 1, size, device) | {"window": width}
        else:
            source = _paged(requests, width, size, device) | {"ratio": 4}
        problem |= {PREFIXES[number] + name: value for name, value in source.items()}
    if derived or fused:
        problem |= _runs_of_positions(tokens, requests, last, device)
    if fused:
        problem["q"] *= 2.0 ** torch.randint(-6, 7, (tokens, heads, 1), device=device)
        rope = random_rope(device).repeat(last // ROPE_ROWS + 1, 1)
        problem |= {"rope": rope, "prepare_q": True, "unrotate": True}
    return problem


def prefixes(problem):
    return [prefix for prefix in PREFIXES if f"{prefix}cache" in problem]


def with_given_lists(problem):
    """The same problem without page tables."""
    problem = dict(problem)
    for prefix, defaults in zip(prefixes(problem), [(1, 128), (128, None)], strict=False):
        if (table := problem.pop(f"{prefix}page_table", None)) is not None:
            problem[f"{prefix}slots"] = bs.reference.attention.derive_slots(
                table,
                problem[f"{prefix}cache"].shape[1],
                problem["positions"],
                problem.get("requests"),
                ratio=problem.pop(f"{prefix}ratio", defaults[0]),
                window=problem.pop(f"{prefix}window", defaults[1]),
            )
    return problem


def of_tokens(problem, tokens):
    """The problem of some of its tokens. One with page tables must have `requests`."""
    names = ("q", "slots", "lengths", "positions", "requests", "window_slots")
    return {
        name: value[tokens] if name.removeprefix("extra_") in names else value
        for name, value in problem.items()
    }


def relocated(cache, stride, offset=0, fill=0xFF):
    """A copy with that page stride, in memory that is otherwise `fill`."""
    memory = cache.new_full((offset + len(cache) * stride + 64,), fill)
    return memory.as_strided(cache.shape, (stride, *cache.stride()[1:]), offset).copy_(cache)


def page_parts(cache):
    """Views of the values [pages, page_size, 576] and the scales [pages, page_size, 8]."""
    size = cache.shape[1]
    values, scales = cache.flatten(1).split([576 * size, 8 * size], 1)
    return values.unflatten(1, (size, 576)), scales.unflatten(1, (size, 8))


def _with_only(cache, is_used):
    if cache.dtype == torch.bfloat16:
        return cache.masked_fill(~is_used[:, None], math.nan)
    cache = relocated(cache, cache.stride(0), 576)
    values, scales = page_parts(cache)
    for part in (values, scales):
        part.masked_fill_(~is_used.view(*cache.shape[:2], 1), 0xFF)
    scales[..., 7] = 0xFF
    return cache


def poisoned(problem):
    """All that no token uses is NaN, and the tails of lists name such an entry or none at all."""
    listed, problem = with_given_lists(problem), dict(problem)
    for prefix in prefixes(problem):
        cache, slots = problem[f"{prefix}cache"], listed[f"{prefix}slots"]
        count, device = slot_count(cache), cache.device
        is_named = (slots >= 0) & (slots < count)
        if (lengths := problem.get(f"{prefix}lengths")) is not None:
            is_tail = torch.arange(slots.shape[1], device=device) >= lengths[:, None]
            wild = slots.new_tensor([0, 0, count - 1, count - 1, count, *WILD_SLOTS])
            garbage = wild[torch.randint(len(wild), slots.shape, device=device)]
            problem[f"{prefix}slots"] = torch.where(is_tail, garbage, slots)
            is_named &= ~is_tail
        is_used = torch.zeros(count, dtype=torch.bool, device=device)
        is_used[slots[is_named].long()] = True
        problem[f"{prefix}cache"] = _with_only(cache, is_used)
    return problem


def everything(problem, **options):
    """The result, the lse, the largest logits, and the FP8 codes and scales: all [T, H, ...]."""
    *results, fp8 = bs.attention.sparse(
        **problem, **options, return_lse=True, return_max_logits=True, return_fp8=True
    )
    return (*results, *_by_heads(fp8))


def _by_heads(fp8):
    tokens, groups, _ = fp8.shape
    codes = fp8.data.view(torch.uint8).reshape(tokens, 8 * groups, 512)
    return codes, fp8.scales.reshape(tokens, 8 * groups, 4)


def _runs(mask):
    """The numbers of the true places, as in "0-3 8 (5 of 16)"."""
    numbers = mask.nonzero().flatten().tolist()
    present = set(numbers)
    starts = [n for n in numbers if n - 1 not in present]
    ends = [n for n in numbers if n + 1 not in present]
    runs = [f"{a}-{b}" if a < b else str(a) for a, b in zip(starts, ends, strict=True)]
    return f"{' '.join(runs[:16])}{' ...' * (len(runs) > 16)} ({len(numbers)} of {len(mask)})"


def _report(name, got, expected, wrong):
    """`wrong` is a mask over [T, H] or [T, H, columns]."""
    lines = [f"{name} is wrong"]
    for dim, axis in enumerate(("tokens", "heads", "columns")[: wrong.dim()]):
        lines.append(f"  in {axis} {_runs(wrong.movedim(dim, 0).flatten(1).any(1))}")
    first = wrong.flatten().byte().argmax()
    place = tuple(int(index) for index in torch.unravel_index(first, wrong.shape))
    run = (*place[:-1], slice(place[-1], place[-1] + 6))
    for label, values in (("got", got), ("not", expected)):
        lines.append(f"  from {list(place)} {label} {[f'{v:.6g}' for v in values[run].tolist()]}")
    return "\n".join(lines)


def assert_same_results(got, expected):
    """Compares what `everything` gives, or the start of it, for equality."""
    names = ("the result", "lse", "max_logits", "the FP8 codes", "the FP8 scales")
    for name, ours, right in zip(names, got, expected, strict=False):
        _assert_same(name, ours, right)


def _assert_same(name, got, expected):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype), name
    wrong = (got != expected) & ~(got.isnan() & expected.isnan())
    if wrong.any():
        raise AssertionError(_report(name, got, expected, wrong))


def assert_fp8_of(out, codes, scales):
    expected = _by_heads(bs.quantize_fp8(out.flatten(1).unflatten(1, (-1, 4096)), pow2_scales=True))
    _assert_same("the FP8 scales", scales, expected[1])
    _assert_same("the FP8 codes", codes, expected[0])


def _logit_slack(problem, entry_size):
    """How far float32 may move each head's logits, for entries of that typical size."""
    q, scale = problem["q"].double(), abs(problem.get("scale", _SCALE)) * entry_size
    if not problem.get("prepare_q"):
        return 2e-5 * scale * q.norm(dim=2)
    # A value of the prepared q that is next to a tie may round either way.
    q = bs.reference.rmsnorm(q, None, problem.get("norm_eps", 1e-6))[0]
    rope = problem["rope"][problem["positions"].long().clamp(0, len(problem["rope"]) - 1)]
    cos, sin = rope.double()[:, None].chunk(2, 2)
    plain, a, b = q[..., :448], q[..., 448::2], q[..., 449::2]
    doubt = 5e-7 * torch.cat([plain.abs(), *[a.abs() + b.abs()] * 2], 2)
    q = torch.cat([plain, a * cos - b * sin, a * sin + b * cos], 2)
    steps = (q + doubt).bfloat16().double() - (q - doubt).bfloat16().double()
    return scale * (2e-5 * q.norm(dim=2) + 10 * steps.sum(2))


def _assert_heads(out, expected, slack):
    sizes, differences = expected.norm(dim=2), out.double() - expected
    is_empty = sizes == 0
    # Subnormal results may be flushed, but those that must be zero are.
    errors = (differences.norm(dim=2) - ~is_empty * 2.0**-121).clamp(min=0)
    errors = torch.where(is_empty & (errors == 0), 0, errors / sizes - slack)
    wrong = ~(errors <= WORST_ERROR)
    if wrong.any():
        usual = WORST_ERROR * (expected.abs() + 2 * sizes[..., None] / 512**0.5)
        columns = wrong[..., None] & ~(differences.abs() <= usual)
        raise AssertionError(
            f"relative errors reach {float(errors[wrong].max()):.3g}, with a median of "
            f"{float(errors[wrong].median()):.3g} in the wrong heads: "
            + _report("the result", out, expected, columns | (wrong & ~columns.any(2))[..., None])
        )
    if (~is_empty).sum() >= 64:
        mean = float(errors[~is_empty].mean())
        assert mean <= MEAN_ERROR, f"the heads' mean relative error is {mean:.3g}"


def assert_attention(results, problem, entry_size=1.0):
    """Compares what `everything` gives, or the start of it, with float64."""
    expected = bs.reference.attention.sparse(**problem, return_lse=True, return_max_logits=True)
    results = [each.to(expected[0].device) for each in results]
    out = results[0]
    assert (out.shape, out.dtype) == (problem["q"].shape, torch.bfloat16)
    slack = _logit_slack(problem, entry_size).nan_to_num()
    _assert_heads(out, expected[0], slack)
    for name, got, right in zip(("lse", "max_logits"), results[1:], expected[1:], strict=False):
        assert (got.shape, got.dtype) == (right.shape, torch.float32)
        is_close = (got - right).abs() <= 2e-5 + slack + 1e-6 * right.abs()
        wrong = torch.where(right == -INF, got != right, ~is_close)
        if wrong.any():
            raise AssertionError(_report(name, got, right, wrong))
    if len(results) > 3 and len(out) > 0:
        assert_fp8_of(out, *results[3:])


def check(problem, entry_size=1.0):
    results = everything(problem)
    assert_attention(results, problem, entry_size)
    return results


def kernel_call(device, tokens, heads, lengths, **options):
    """For kernel_calls.py, with the options of random_problem. Only the call is on the device."""
    problem = random_problem(tokens, heads, lengths, "cpu", **options)
    moved = {
        name: torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device)
        for name, value in problem.items()
        if isinstance(value, torch.Tensor)
    }
    for name, value in moved.items():
        value.copy_(problem[name])
    assert_attention(everything(problem | moved), problem)
