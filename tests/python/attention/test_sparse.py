"""Sparse attention against float64, and the reference against transformers."""

import pytest
import torch

import blockscale as bs
from support.common import FP8, INF, assert_equal, randn, random_weight
from support.sparse import (
    WILD_SLOTS,
    assert_attention,
    assert_same_results,
    check,
    everything,
    page_parts,
    prefixes,
    random_cache,
    random_problem,
    random_rope,
    relocated,
    slot_count,
)

HEADS = [8, 16, 24, 32, 40, 64, 72, 128]


@pytest.mark.parametrize("heads", HEADS)
@pytest.mark.parametrize("tokens", [1, 3, 17])
def test_few_tokens_match_the_reference(device, tokens, heads):
    problem = random_problem(tokens, heads, (128, 512) if device == "cuda" else (17, 40), device)
    assert_attention([bs.attention.sparse(**problem)], problem)


@pytest.mark.parametrize("heads", HEADS)
@pytest.mark.parametrize("tokens", [64, 150, 300])
def test_many_tokens_match_the_reference(gpu, tokens, heads):
    check(random_problem(tokens, heads, (128, 512), gpu))


@pytest.mark.parametrize("heads", [8, 16, 64, 128])
@pytest.mark.parametrize("derived", [0, 1, 2])
def test_a_prefill_matches_the_reference(gpu, heads, derived):
    options = {"derived": derived, "requests": 2, "fused": derived == 1}
    check(random_problem(1203, heads, (128, 330), gpu, **options))


@pytest.mark.parametrize(
    "lengths",
    [
        *[(width,) for width in (1, 15, 16, 17, 63, 64, 65, 127, 129)],
        *[(0, 33), (31, 0), (1, 1), (47, 81), (128, 191), (127, 513), (128, 1023), (128, 1024)],
    ],
    ids=str,
)
@pytest.mark.parametrize(("tokens", "heads"), [(1, 8), (2, 64), (140, 16)])
def test_lists_may_have_any_width(device, tokens, heads, lengths):
    problem = random_problem(tokens if device == "cuda" else 1, heads, lengths, device)
    check({name: value for name, value in problem.items() if not name.endswith("lengths")})


@pytest.mark.parametrize("heads", [8, 64])
def test_lengths_may_cut_a_list_anywhere(device, heads):
    width = 200 if device == "cuda" else 18
    problem = random_problem(width + 3, heads, (width, width), device)
    problem["lengths"] = torch.arange(-1, width + 2, dtype=torch.int32, device=device)
    problem["extra_lengths"][:2] = torch.tensor([2**31 - 1, -(2**31)])
    check(problem)


@pytest.mark.parametrize(("tokens", "heads"), [(1, 8), (3, 64)])
def test_a_long_list_matches_the_reference(device, tokens, heads):
    check(random_problem(tokens if device == "cuda" else 1, heads, (128, 8192), device))


@pytest.mark.parametrize("order", ["random", "rising", "falling"])
def test_very_sharp_scores_are_right(sized, order):
    """Logits span hundreds, so that a running maximum keeps changing, or never does."""
    problem = sized()
    problem["q"] *= 30
    if order != "random":
        for prefix in prefixes(problem):
            slots = problem[f"{prefix}slots"]
            entries = bs.attention.gather_cache(problem[f"{prefix}cache"], slots)
            logits = (entries @ problem["q"][:, 0, :, None])[..., 0]
            ranks = logits.argsort(descending=order == "falling")
            problem[f"{prefix}slots"] = slots.gather(1, ranks)
    check(problem)


def test_logits_far_below_zero_are_right(sized):
    """A maximum that starts at zero, or an absent entry that scores zero, would lose them all."""
    problem = sized(page_sizes=(None, None))
    problem["q"][..., 5] = -256
    problem["cache"][:, 5] = problem["extra_cache"][:, 5] = 16
    problem["sink"] -= 181
    check(problem, entry_size=2)


@pytest.mark.parametrize("sink", [None, -INF, -80, 80, INF, "mixed"])
def test_a_sink_may_be_extreme(sized, sink):
    problem = sized()
    if sink == "mixed":
        problem["sink"][::2], problem["sink"][1::4] = -INF, 80
    else:
        problem["sink"] = None if sink is None else problem["sink"].fill_(sink)
    check(problem)


@pytest.mark.parametrize("scale", [0.0, -0.1, 1e-30, 1.0])
def test_the_scale_may_be_any_finite_float(sized, scale):
    check(sized() | {"scale": scale})


def test_a_huge_scale_picks_one_entry(device):
    entries = torch.eye(70, 512, device=device).bfloat16()
    slots = torch.arange(70, device=device)[None]
    out = bs.attention.sparse(entries[None, 62:] / 4, entries, slots, scale=1e30)
    assert_equal(out[0], entries[62:])


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_slots_outside_are_skipped_and_repeated_ones_count(sized, dtype):
    problem = sized()
    for prefix in prefixes(problem):
        count, slots = slot_count(problem[f"{prefix}cache"]), problem[f"{prefix}slots"].to(dtype)
        wide = [2**32, 2**32 + 5, 5 - 2**32, 2**63 - 1] * (dtype == torch.int64)
        others = slots.new_tensor([0, 0, count - 1, count, count + 1, *WILD_SLOTS, *wide])
        slots[:, ::3] = others[slots[:, ::3].long() % len(others)]
        slots[::2, 20:100] = -1  # whole tiles without an entry
        slots[1::2, :70] = count
        problem[f"{prefix}slots"] = slots
    check(problem)


@pytest.mark.parametrize("page_sizes", [(2, 256), (256, 2), (16, None), (None, 64), (None, None)])
def test_every_kind_of_cache_is_read(sized, page_sizes):
    check(sized(page_sizes=page_sizes))


@pytest.mark.parametrize(
    ("padding", "offset"), [(0, 0), (1, 0), (3, 5), (8, 8), (16, 16), (64, 64), (64, 2), (9**5, 0)]
)
@pytest.mark.parametrize(("tokens", "heads"), [(2, 8), (70, 64)])
def test_a_page_stride_may_be_any(device, tokens, heads, padding, offset):
    tokens = tokens if device == "cuda" else 1
    problem = random_problem(tokens, heads, (70, 90), device, page_sizes=(64, 2))
    for name in ("cache", "extra_cache"):
        problem[name] = relocated(problem[name], problem[name][0].numel() + padding, offset)
    problem["cache"] = problem["cache"].squeeze(2)  # as vLLM has it
    check(problem)


@pytest.mark.parametrize("heads", [8, 64])
def test_every_code_under_every_scale_is_decoded_exactly(device, heads):
    """A token with one entry and a q of zeros gives that entry. Subnormals may be flushed."""
    cache = random_cache(256, device)
    values, scales = page_parts(cache)
    slots = torch.arange(256, device=device)
    scales[..., :7] = ((slots[:, None] + torch.arange(7, device=device)) % 255).view(4, 64, 7)
    values[..., :448] = (torch.arange(448, device=device) * 37 % 256).byte()
    overflows = ~bs.reference.attention.gather_cache(cache, slots)[:, :448].isfinite()
    values[..., :448].masked_fill_(overflows.view(4, 64, 448), 0)
    expected = bs.reference.attention.gather_cache(cache, slots)[:, None].expand(-1, heads, -1)
    out = bs.attention.sparse(torch.zeros_like(expected), cache, slots[:, None])
    is_flushed = (out == 0) & (expected.float().abs() < 2.0**-126)
    assert_same_results([torch.where(is_flushed, expected, out)], [expected])


@pytest.mark.parametrize("shift", [-100, -30, 30, 100])
def test_entries_may_be_tiny_or_huge(sized, shift):
    problem = sized()
    for name in ("cache", "extra_cache"):
        values, scales = page_parts(problem[name])
        scales.copy_(scales.int() + shift)
        values.view(torch.bfloat16)[..., 224:] *= 2.0**shift
    problem["q"] *= 2.0**-shift
    check(problem, entry_size=2.0**shift)


@pytest.mark.parametrize(("prepare_q", "unrotate"), [(True, False), (False, True), (True, True)])
def test_the_rotations_are_fused(sized, prepare_q, unrotate):
    problem = sized(fused=True) | {"prepare_q": prepare_q, "unrotate": unrotate, "norm_eps": 1e-3}
    if not prepare_q:
        problem["q"].normal_()
    check(problem)


def test_a_position_outside_the_rope_table_is_clamped(device):
    problem = random_problem(6, 16, (20,), device, fused=True)
    problem["rope"] = random_rope(device)[100:110]
    problem["positions"] = torch.tensor([-1, -(2**40), 0, 9, 10, 2**32 + 3], device=device)
    check(problem)


def test_a_head_of_zeros_stays_finite_under_the_norm(device):
    problem = random_problem(2, 8, (20,), device, fused=True)
    problem["q"][:, ::2] = 0
    check(problem)


@pytest.mark.parametrize("page_sizes", [(64, 2), (256, 64)], ids=str)
@pytest.mark.parametrize("derived", [1, 2])
def test_lists_are_derived_from_page_tables(sized, derived, page_sizes):
    check(sized(derived=derived, page_sizes=page_sizes, fused=True))


def test_the_defaults_are_those_of_a_ratio_128_layer(device):
    """With a q of zeros, the lse counts the entries."""
    positions = torch.tensor([0, 126, 127, 128, 254, 255, 1000], dtype=torch.int32, device=device)
    table = torch.zeros(7, 16, dtype=torch.int32, device=device)
    problem = {
        "q": randn(7, 8, 512, device=device) * 0,
        "cache": random_cache(64, device),
        "page_table": table,
        "extra_cache": random_cache(2, device, 2),
        "extra_page_table": table,
        "positions": positions,
    }
    counts = check(problem)[1][:, 0].exp().round().tolist()
    assert counts == [1, 127, 128 + 1, 128 + 1, 128 + 1, 128 + 2, 128 + 7]


def test_what_a_page_table_does_not_map_is_skipped(device):
    problem = random_problem(9, 8, (128, 40), device, derived=2, page_sizes=(16, 2))
    problem["positions"][:5] = torch.tensor([-1, -(2**40), 2**40, 2**31 - 1, 250])
    problem["requests"][5:8] = torch.tensor([-1, 3, 2**31 - 1])
    problem["page_table"][:, 3::4] = -1
    problem["extra_page_table"][:, ::5] = 2**31 - 1
    check(problem)


def test_fp8_alone_goes_straight_into_wo_a(sized):
    problem = sized(fused=True)
    tokens, heads, _ = problem["q"].shape
    out, lse, _, codes, scales = everything(problem)
    fp8, its_lse = bs.attention.sparse(**problem, out_dtype=FP8, return_lse=True)
    assert (fp8.shape, fp8.block) == ((tokens, heads // 8, 4096), (1, 128))
    ours = fp8.data.view(torch.uint8).view_as(codes), fp8.scales.view_as(scales)
    assert_same_results([out, its_lse, lse, *ours], [out, lse, lse, codes, scales])
    w = random_weight("fp8", heads // 8, 16, 4096, device=out.device)
    separately = bs.quantize_fp8(out.view(fp8.shape), pow2_scales=True)
    assert_equal(bs.batched_linear(fp8, w), bs.batched_linear(separately, w))


@pytest.mark.parametrize("layer_type", ["sliding_attention", "heavily_compressed_attention"])
def test_the_mathematics_is_transformers(layer_type):
    pytest.importorskip("transformers", "5.27")  # its modules differ in 5.17
    model = pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")
    sizes = {"hidden_size": 64, "q_lora_rank": 32, "num_attention_heads": 8, "o_groups": 1}
    others = {"n_routed_experts": 8, "moe_intermediate_size": 8, "o_lora_rank": 8, "vocab_size": 99}
    config = model.DeepseekV4Config(
        **sizes, **others, num_hidden_layers=1, layer_types=[layer_type]
    )
    config._attn_implementation = "eager"
    network = model.DeepseekV4Model(config)
    layer, seen = network.layers[0].self_attn, {}
    layer.sinks.data.normal_(3)
    for name, module in layer.named_children():
        module.register_forward_hook(lambda _, x, y, name=name: seen.update({name: (x[0], y)}))
    positions = torch.arange(270)
    with torch.no_grad():
        network(torch.randint(99, (1, 270)), use_cache=False)
        cos, sin = network.rotary_emb(layer.sinks, positions[None], layer.rope_layer_type)
        entries = model.apply_rotary_pos_emb(seen["kv_norm"][1][:, None], cos, sin)
    problem = {
        "q": seen["q_b_proj"][1].view(270, 8, 512).bfloat16(),
        "cache": entries[0, 0].bfloat16(),
        "slots": positions[:, None] - torch.arange(128),
        "sink": layer.sinks.data,
        "positions": positions,
        "rope": torch.cat([cos[0, :, ::2], sin[0, :, ::2]], 1),
    }
    if layer.compressor is not None:
        problem["extra_cache"] = seen["compressor"][1][0][0, 0].bfloat16()
        problem["extra_slots"] = torch.arange(2).expand(270, 2)
        problem["extra_lengths"] = ((positions + 1) // 128).int()
    expected = seen["o_a_proj"][0].view(270, 8, 512)
    for sparse in (bs.attention.sparse, bs.reference.attention.sparse):
        out = sparse(**problem, prepare_q=True, unrotate=True)
        assert ((out - expected).norm(dim=2) / expected.norm(dim=2)).max() < 1.5e-2
