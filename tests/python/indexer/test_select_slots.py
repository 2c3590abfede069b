"""What select_slots chooses, and the slots that it gives."""

import json

import pytest
import torch

import blockscale as bs
from blockscale import indexer
from support import ROOT
from support.common import FLOAT_TYPES, INF, NAN, assert_equal, inside, randn
from support.library import runs_hopper_code
from support.ragged_indexer import (
    assert_selection,
    check_ragged,
    moved,
    of_tokens,
    random_ragged,
    random_rope,
)

# Decode tokens, drafts, a prompt that outgrows k = 40, and a later chunk of one.
MIXED = [(9000, 1), (2, 1), (161, 1), (1279, 3), (140, 45), (2040, 19)]


def select(arguments, device, **options):
    return tuple(each.cpu() for each in indexer.select_slots(**moved(arguments, device), **options))


@pytest.mark.parametrize("precision", ["exact", "fast"])
@pytest.mark.parametrize("heads", [8, 32, 64, 128])
def test_a_mixed_batch_gets_the_best_keys(device, heads, precision):
    check_ragged(device, MIXED, 40, heads, precision, padding=3)


@pytest.mark.parametrize("num_sms", [None, 5])
def test_a_long_prompt_among_decode_tokens(device, num_sms):
    with bs.options(num_sms=num_sms):
        check_ragged(device, [(3000, 1), (0, 530), (700, 2)], 20, 8)


def test_long_contexts_among_short_ones(device):
    check_ragged(device, [(140000, 1), (33000, 1), (7000, 1), (9, 1)], 4096, 8, ratio=1)


@pytest.mark.parametrize("precision", ["exact", "fast"])
def test_it_equals_paged_select_of_prepared_queries(auto_device, precision):
    if auto_device == "cuda" and not runs_hopper_code():
        pytest.skip("the portable GPU kernels of the two calls sum in different orders")
    a = random_ragged([(5000, 1), (4000, 11), (3000, 2)], 512, page_size=64)
    q, weights = bs.reference.indexer.prepare_queries(
        a["q"], a["weights"], a["positions"], a["rope"]
    )
    paged = q[:, None], a["cache"], weights, (a["positions"] + 1) // 4, a["block_table"]
    *paged, table = (each.to(auto_device) for each in paged)
    expected = table.new_empty((len(q), 512))
    table = table[a["requests"].to(auto_device)]
    indexer.paged_select(*paged, table, 2000, 512, precision=precision, slots_out=expected)
    got = select(a | {"slot_table": None}, auto_device, precision=precision)
    assert_equal(got[0], expected.cpu())


def test_a_token_that_sees_at_most_k_keys_takes_them_all_unread(device):
    arguments = random_ragged([(0, 20), (900, 1)], 5, page_size=2)
    arguments["q"][:20] = NAN
    arguments["block_table"][0] = 2**31 - 1
    arguments["slot_table"][0, :3] = torch.tensor([7, 2, 30])
    slots, lengths = select(arguments, device)
    assert lengths.tolist() == [(p + 1) // 4 for p in range(20)] + [5]
    every = torch.tensor([14, 15, 4, 5, 60], dtype=torch.int32)
    assert_equal(slots[:20], every.where(torch.arange(5) < lengths[:20, None], -1))


def test_without_requests_each_token_is_its_own(device):
    arguments = random_ragged([(700, 1), (90, 1), (333, 1)], 30)
    alone = arguments | {"requests": None, "window_slots": None}
    assert_selection(select(alone, device, workspace_bytes=1000), arguments)


def test_tokens_without_a_place_get_empty_lists(device):
    arguments = random_ragged([(400, 7)], 8)
    arguments["window_slots"][1] = -(2**40)
    arguments["positions"][2:4] = torch.tensor([-1, 5 - 2**32])
    arguments["requests"][4:6] = torch.tensor([-1, 1])
    got = select(arguments, device)
    assert got[1].tolist() == [8, 0, 0, 0, 0, 0, 8]
    assert_selection(got, arguments)


@pytest.mark.parametrize("bound", ["max_len", "block_table", "slot_table"])
def test_a_position_is_clamped_to_what_exists(device, bound):
    arguments = random_ragged([(2000, 2)], 100)
    arguments["positions"][1] = 2**32 + 3
    bounds = {
        "max_len": 128,
        "block_table": arguments["block_table"][:, :2],
        "slot_table": arguments["slot_table"][:, :8],
    }
    got = select(arguments | {bound: bounds[bound]}, device)
    assert_selection(got, arguments | {"max_len": 128})


def test_pages_that_do_not_exist_rank_last_or_give_no_slot(device):
    arguments = random_ragged([(767, 1)], 128, page_size=64)
    arguments["block_table"][0, 1] = -1
    arguments["slot_table"][0, :3] = torch.tensor([2**25 - 1, 5, 2**25])
    slots, lengths = select(arguments, device)
    assert (slots.tolist(), lengths.item()) == ([[*range(2**31 - 64, 2**31), *[-1] * 64]], 128)


@pytest.mark.parametrize("value", [0, NAN, INF])
def test_a_query_without_scores_takes_the_first_keys_and_harms_no_other(device, value):
    arguments = random_ragged([(900, 5)], 16)
    expected = select(arguments, device)[0]
    arguments["q"][2, slice(None) if value == 0 else 9] = value
    expected[2] = arguments["slot_table"][0, 0] * 16 + torch.arange(16)
    assert_equal(select(arguments, device)[0], expected)


def test_a_heads_scale_has_the_models_floor(device):
    """Under a scale for 1e-4, values of 1e-10 round to zero, and all keys tie."""
    arguments = random_ragged([(900, 1)], 16)
    arguments["q"] = randn(1, 64, 128, device="cpu").sign() * 1e-10
    first = arguments["slot_table"][0, 0] * 16 + torch.arange(16, dtype=torch.int32)
    assert_equal(select(arguments, device)[0][0], first)


@pytest.mark.parametrize("precision", ["exact", "fast"])
@pytest.mark.parametrize("heads", [32, 64])
def test_a_tokens_list_depends_on_nothing_else(device, heads, precision):
    """All keys are nearly one, so any change in a logit's last bits changes the list."""
    arguments = random_ragged([(4000, 1), (4000, 19)], 500, heads)
    cache = arguments["cache"].flatten(1)
    cache[:, :8192] = cache[1, :128].repeat(64)
    cache[:, 0:8192:128] = torch.randint(8, (len(cache), 64), dtype=torch.uint8)
    cache[:, 8192:].view(torch.float32).copy_(1 + torch.randint(8, (len(cache), 64)) * 2.0**-23)
    expected = select(arguments, device, precision=precision)
    order = torch.randperm(20)
    with bs.options(num_sms=3):
        got = select(of_tokens(arguments, order), device, precision=precision)
    assert_equal(got, tuple(each[order] for each in expected))
    assert_equal(select(arguments, device, precision=precision, workspace_bytes=15000), expected)


def test_the_batch_that_vllm_hands_a_layer(device):
    record = json.loads((ROOT / "tests/python/data/vllm_v4_batch.json").read_text())["layers"]["2"]
    caches = {name: each["metadata"] for name, each in record["caches"].items()}

    def recorded(field):
        return torch.tensor(field["values"], dtype=getattr(torch, field["dtype"]))

    positions = recorded(record["arguments"]["positions"])
    requests = recorded(caches["attn"]["req_id_per_token"])
    block_table = recorded(caches["attn.indexer.k_cache"]["block_table"])
    cache = indexer.new_cache(int(block_table.max()) + 1)
    slots = (block_table[:, :2, None] * 64 + torch.arange(64)).flatten()
    indexer.write_cache(cache, torch.randn(len(slots), 128), slots)
    cache[0] = 0xFF
    joined = randn(len(positions), 512 + 64 * 128 + 64, device="cpu")
    arguments = {
        "q": joined[:, 512:-64].unflatten(1, (64, 128)),
        "cache": cache[:, :, 0],
        "weights": joined[:, -64:],
        "positions": positions,
        "block_table": block_table,
        "max_len": 4096,
        "k": 16,
        "rope": random_rope(300),
        "requests": torch.nn.functional.pad(requests, (0, len(positions) - len(requests))),
        "window_slots": recorded(caches["attn.swa_cache"]["slot_mapping"]),
        "ratio": 4,
        "slot_table": recorded(caches["attn"]["block_table"]),
        "page_size": 64,
    }
    got = select(arguments, device)
    assert not got[1][recorded(record["is_padding"])].any()
    assert_selection(got, arguments)


def test_sparse_attention_takes_the_lists():
    """A query of zeros gives the mean of its entries."""
    arguments = random_ragged([(900, 2), (20, 1)], 16, padding=1)
    slots, lengths = indexer.select_slots(**arguments)
    cache = bs.attention.new_cache(int(arguments["slot_table"].max()) + 1, 16)
    entries = torch.randint(-4, 5, (len(cache) * 16, 512)).bfloat16()
    bs.attention.write_cache(cache, entries, torch.arange(len(entries)))
    lists = {"extra_cache": cache, "extra_slots": slots, "extra_lengths": lengths}
    got = bs.attention.sparse(entries.new_zeros(4, 8, 512), cache, slots[:, :0], **lists)
    sums = (entries[slots].float() * (slots >= 0)[..., None]).sum(1)
    assert lengths.tolist() == [16, 16, 5, 0]
    torch.testing.assert_close(got[:, 0], (sums / lengths.clamp(min=1)[:, None]).bfloat16())


def random_case(draw):
    ratio = draw.choice([1, 3, 4, 4])
    chunks = [
        (draw.choice([0, 255, draw.randrange(700 * ratio)]), draw.choice([1, 1, 3, 9, 35]))
        for _ in range(draw.randint(1, 4))
    ]
    heads = 8 * draw.choice([1, 3, 4, 5, 8, 8, 9, 16])
    arguments = random_ragged(
        chunks,
        draw.choice([0, 1, 7, 64, 200]),
        heads,
        ratio=ratio,
        page_size=2 ** draw.randint(1, 8),
        key_page_size=draw.choice([32, 64]),
        padding=draw.choice([0, 5]),
        stride=8448 + draw.choice([0, 0, 64, 4]),
        offset=draw.choice([0, 64]),
    )
    count = len(arguments["q"])
    if draw.random() < 0.3:
        arguments = of_tokens(arguments, torch.randperm(count))
    arguments["max_len"] = draw.choice([262144, 262144, draw.randrange(300)])
    q = torch.full((count, heads + 1, 128 + draw.choice([0, 8])), NAN, dtype=torch.bfloat16)
    arguments["q"] = q[:, 1:, :128].copy_(arguments["q"])
    weights = arguments["weights"].to(draw.choice(FLOAT_TYPES))
    arguments["weights"] = inside(weights, heads + draw.randrange(3), draw.randrange(3))[0]
    arguments["rope"] = inside(arguments["rope"], draw.choice([64, 68]), 4)[0]
    for name in ("positions", "window_slots"):
        column = arguments[name].to(draw.choice([torch.int32, torch.int64]))[:, None]
        arguments[name] = inside(column, draw.randint(1, 2), 1, -1)[0][:, 0]
    for name in ("block_table", "slot_table"):
        table = arguments[name]
        arguments[name] = inside(table, table.shape[1] + draw.randrange(3), 1, 2**31 - 1)[0]
    return arguments


def test_random_batches_and_layouts(for_each_case):
    def check(draw):
        arguments, device = random_case(draw), draw.device
        count, k = len(arguments["q"]), arguments["k"]
        memory = torch.full((count + 2, k + 3), -7, dtype=torch.int32, device=device)
        line = memory.new_full((count + 2,), -7)
        buffers = {"out": memory[1:-1, 1:-2], "lengths_out": line[1:-1]}
        precision = draw.choice(["exact", "fast"])
        options = {"precision": precision, "workspace_bytes": draw.choice([20000, 1 << 30])}
        with bs.options(num_sms=draw.choice([None, 1, 7])):
            got = indexer.select_slots(**moved(arguments, device), **options, **buffers)
        assert all(a is b for a, b in zip(got, buffers.values(), strict=True))
        assert_selection(got, arguments, precision)
        assert (memory != -7).sum() + (line != -7).sum() == count * (k + 1)

    for_each_case(check)


def test_it_selects_as_transformers_indexer_does():
    """That one neither rounds nor quantizes, so keys near the k-th differ."""
    pytest.importorskip("transformers", "5.27")  # its modules differ in 5.17
    v4 = pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")
    count, k = 600, 32
    config = v4.DeepseekV4Config(hidden_size=64, q_lora_rank=32, index_topk=k)
    module = v4.DeepseekV4Indexer(config, 0).requires_grad_(False)
    module.position_bias.normal_()
    seen = {}
    module.scorer.register_forward_hook(lambda _, inputs, out: seen.update(keys=inputs[1], out=out))
    x, latent, positions = torch.randn(1, count, 64), torch.randn(1, count, 32), torch.arange(count)
    theirs = module(x, latent, positions[None], torch.arange(count + 1)[None])[0]

    cache = indexer.new_cache(3)
    indexer.write_cache(cache, seen["keys"][0], torch.arange(count // 4))
    turns = module.rotary_emb(x, position_ids=positions[None], layer_type="compress")
    slots, lengths = indexer.select_slots(
        module.q_b_proj(latent[0]).unflatten(1, (64, 128)).bfloat16(),
        cache,
        module.scorer.weights_proj(x[0]),
        positions,
        torch.arange(3)[None],
        count // 4,
        k,
        rope=torch.cat([each[0, :, ::2] for each in turns], 1),
        requests=torch.zeros(count, dtype=torch.int32),
    )
    assert_equal(lengths.long(), (theirs >= 0).sum(1))
    full, scores = lengths == k, seen["out"][0]
    is_shared = (slots[:, :, None] == theirs[:, None]).any(2)
    assert is_shared[~full].all()
    assert is_shared[full].float().mean() > 0.97
    ours, best = (scores[full].gather(1, each[full].long()).amin(1) for each in (slots, theirs))
    assert (best - ours < 0.25 * scores[full].std(1)).all()
