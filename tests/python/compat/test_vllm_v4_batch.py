"""What vLLM 0.36.0 hands a V4 layer, as tests/engines/record_v4_batch.py saw it on an H100.

The batch has two sequences that each verify two drafts, a new prompt of 137 tokens, and padding up
to 160. A layer of ours inside vLLM has to take all this as it is.
"""

import json
import math

import pytest

from support import ROOT

RECORD = json.loads((ROOT / "tests" / "python" / "data" / "vllm_v4_batch.json").read_text())
LAYERS = dict(zip((0, 4, 128), RECORD["layers"].values(), strict=True))  # by ratio
TOKENS, PADDED = 143, 160
WINDOW = "attn.swa_cache"
# By ratio and name: the type, a page's shape, and the tokens that a page covers.
CACHES = {
    (0, WINDOW): ("uint8", [64, 584], 64),
    (4, WINDOW): ("uint8", [64, 584], 64),
    (4, "attn"): ("uint8", [64, 584], 256),
    (4, "attn.indexer.k_cache"): ("uint8", [64, 132], 256),
    (4, "attn.compressor.state_cache"): ("float32", [4, 2048], 4),
    (4, "attn.indexer.compressor.state_cache"): ("float32", [4, 512], 4),
    (128, WINDOW): ("uint8", [64, 584], 64),
    (128, "attn"): ("uint8", [2, 584], 256),
    (128, "attn.compressor.state_cache"): ("float32", [8, 1024], 8),
}
each_cache = pytest.mark.parametrize(("ratio", "name"), CACHES)

POSITIONS = LAYERS[4]["attention"]["positions"]["values"]
BATCH = LAYERS[4]["caches"][WINDOW]["metadata"]
REQUESTS = BATCH["token_to_req_indices"]["values"]


def kind(tensor):
    return tensor["dtype"], tensor["shape"]


def test_the_batch_is_mixed_with_drafts_first():
    assert BATCH["query_start_loc"]["values"] == [0, 3, 6, TOKENS]
    assert (BATCH["num_decodes"], BATCH["num_prefills"]) == (2, 1)
    assert REQUESTS == [0] * 3 + [1] * 3 + [2] * 137
    assert POSITIONS[:TOKENS] == [276, 277, 278, 132, 133, 134, *range(137)]
    assert {(r, name) for r, layer in LAYERS.items() for name in layer["caches"]} == set(CACHES)


@each_cache
def test_caches_are_strided_views_of_one_allocation(ratio, name):
    cache, (dtype, page, _) = LAYERS[ratio]["caches"][name]["cache"], CACHES[ratio, name]
    assert (cache["dtype"], cache["shape"][1:], cache["strides"][1:]) == (dtype, page, [page[1], 1])
    assert cache["strides"][0] * (4 if dtype == "float32" else 1) == 1002240
    assert cache["allocation"] == LAYERS[0]["caches"][WINDOW]["cache"]["allocation"]
    assert (cache["allocation"] + cache["offset"]) % 64 == 0


def test_caches_overlap_and_are_aligned_to_only_64_bytes():
    caches = {name: each["cache"] for name, each in LAYERS[4]["caches"].items()}
    assert caches["attn"]["offset"] == caches["attn.compressor.state_cache"]["offset"]
    assert caches[WINDOW]["offset"] % 128 == 64


@each_cache
def test_slots_follow_from_positions_and_tables(ratio, name):
    """A compressed slot is -1 unless its token completes an entry."""
    metadata, (_, (rows, _), tokens) = (
        LAYERS[ratio]["caches"][name]["metadata"],
        CACHES[ratio, name],
    )
    slots, table = metadata["slot_mapping"], metadata["block_table"]
    assert (slots["dtype"], table["dtype"]) == ("int64", "int32")
    step = tokens // rows
    expected = [
        table["values"][request][p // tokens] * rows + p % tokens // step
        if (p + 1) % step == 0
        else -1
        for request, p in zip(REQUESTS, POSITIONS, strict=False)
    ]
    assert slots["values"][:TOKENS] == expected
    assert max(expected) >= 0


def test_each_kind_of_cache_has_its_own_table():
    tables = {
        key: LAYERS[key[0]]["caches"][key[1]]["metadata"]["block_table"]["values"] for key in CACHES
    }
    assert tables[4, "attn"] == tables[128, "attn"] == tables[4, "attn.indexer.k_cache"]
    assert tables[4, WINDOW] != tables[4, "attn"]
    assert tables[4, WINDOW] != tables[128, WINDOW]


def test_unused_table_entries_are_zero_or_stale():
    unused = [
        page
        for (ratio, name), (_, _, tokens) in CACHES.items()
        for row, length in zip(
            LAYERS[ratio]["caches"][name]["metadata"]["block_table"]["values"],
            BATCH["seq_lens"]["values"],
            strict=True,
        )
        for page in row[(length + 2) // tokens + 1 :]
    ]
    assert min(unused) == 0 < max(unused)


@each_cache
def test_only_the_slots_of_every_token_reach_the_padding(ratio, name):
    """There they are -1. Compressed slots, and each token's request, end with the real tokens."""
    metadata, (_, (rows, _), tokens) = (
        LAYERS[ratio]["caches"][name]["metadata"],
        CACHES[ratio, name],
    )
    padding = metadata["slot_mapping"]["values"][TOKENS:]
    assert padding == ([-1] * (PADDED - TOKENS) if rows == tokens else [])
    assert kind(BATCH["token_to_req_indices"]) == ("int32", [TOKENS])


def test_padding_is_marked_and_keeps_stale_inputs():
    layer = LAYERS[4]
    assert layer["is_padding"]["values"] == [False] * TOKENS + [True] * (PADDED - TOKENS)
    assert any(POSITIONS[TOKENS:])
    assert any(layer["arguments"]["input_ids"]["values"][TOKENS:])


def test_layers_pass_on_streams_with_the_post_step_pending():
    assert {name: kind(tensor) for name, tensor in LAYERS[4]["arguments"].items()} == {
        "x": ("bfloat16", [PADDED, 4096]),
        "positions": ("int64", [PADDED]),
        "input_ids": ("int32", [PADDED]),
        "post": ("float32", [PADDED, 4, 1]),
        "comb": ("float32", [PADDED, 4, 4]),
        "streams": ("bfloat16", [PADDED, 4, 4096]),
    }
    assert LAYERS[0]["arguments"]["streams"] is None


def test_only_attention_runs_eagerly_into_a_padded_buffer():
    assert RECORD["eager_calls"] == 0
    assert kind(LAYERS[4]["attention"]["out"]) == ("bfloat16", [PADDED, 64, 512])  # for 8 heads


def test_the_profile_run_has_neither_metadata_nor_caches():
    assert not RECORD["profile_run_has_metadata"]
    assert not RECORD["profile_run_has_caches"]


def test_rope_comes_from_a_table_whose_late_angles_are_inexact():
    table = LAYERS[4]["rope"]
    assert kind(table) == ("float32", [1 << 20, 64])
    frequencies = [
        160000 ** (-i / 32) * (1 - 15 / 16 * min(max((i - 15) / 10, 0), 1)) for i in range(32)
    ]
    early, late = (
        max(
            abs(complex(row[i], row[32 + i]) - complex(math.cos(t), math.sin(t)))
            for i, t in enumerate(int(position) * f for f in frequencies)
        )
        for position, row in table["rows"].items()
    )
    assert early < 1e-6
    assert 0.01 < late < 0.1


def test_weights_arrive_joined():
    parameters = {name: kind(tensor) for name, tensor in LAYERS[4]["parameters"].items()}
    expected = {
        "attn.fused_wqa_wkv.weight": ("float8_e4m3fn", [1024 + 512, 4096]),
        "attn.compressor.fused_wkv_wgate.weight": ("bfloat16", [2 * 1024, 4096]),
        "attn.indexer.compressor.fused_wkv_wgate.weight": ("bfloat16", [2 * 256, 4096]),
        "ffn.shared_experts.gate_up_proj.weight": ("float8_e4m3fn", [2 * 256, 4096]),
        "attn.attn_sink": ("float32", [64]),
        "ffn.gate.tid2eid": ("int32", [16160, 6]),
    }
    assert {name: parameters[name] for name in expected} == expected
