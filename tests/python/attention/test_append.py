"""What `append` computes: against the reference, against transformers, and however it is cut."""

import random

import pytest
import torch

import blockscale as bs
from support.append import DECOY, PARTS, Layer, check_append, random_steps
from support.common import INF, NAN, assert_equal

each_ratio = pytest.mark.parametrize("ratio", [4, 128])


@pytest.mark.parametrize(
    ("ratio", "parts"),
    [
        (0, "window"),
        (4, "compressor"),
        (4, "indexer"),
        (4, "window compressor"),
        (4, "window indexer"),
        (4, "compressor indexer"),
        (4, "window compressor indexer"),
        (128, "compressor"),
        (128, "window compressor"),
    ],
)
def test_any_subset_matches_the_reference(device, ratio, parts):
    check_append(device, ratio, max(ratio - 3, 13), parts.split())


@each_ratio
def test_chunks_give_the_bits_of_one_token_at_a_time(auto_device, ratio):
    lengths = [3 * ratio + 1, ratio] if ratio == 4 else [ratio + 2, ratio]
    layer, rng = Layer(ratio, lengths), random.Random(0)
    singly = [[(r, p, p + 1) for r in (0, 1) if p < lengths[r]] for p in range(lengths[0])]
    expected = layer.run(auto_device, singly)
    for sizes in ([999], [1, 2, 3, 5], [ratio - 1, ratio + 1]):
        assert torch.equal(layer.run(auto_device, random_steps(lengths, sizes, rng)), expected)


@each_ratio
def test_a_long_prompt_gives_the_bits_of_short_chunks(auto_device, ratio):
    """A GPU deals out the tokens of a large call in another way."""
    layer = Layer(ratio, [4300 if ratio == 128 else 600, 130])
    steps = random_steps([layer.starts[1], 130], [100], random.Random(0))
    whole = [[(1, 0, 126)], [(1, 126, 130), (0, 0, layer.starts[1])]]
    assert torch.equal(layer.run(auto_device, whole), layer.run(auto_device, steps))


@pytest.mark.parametrize(("ratio", "count", "prompt"), [(4, 6, 520), (128, 2, 126)])
def test_one_block_may_complete_several_entries(auto_device, ratio, count, prompt):
    """Those of a group at ratio 4, and at ratio 128 those that lie 127 tokens apart."""
    layer = Layer(ratio, [ratio] * count + [prompt])
    memory = layer.run(auto_device, [[(r, 0, ratio - 1) for r in range(count)]])
    *lasts, last = [(r, ratio - 1, ratio) for r in range(count)]
    layer.check(memory, layer.batch([*lasts, (count, 0, prompt), last]))


@each_ratio
def test_rejected_drafts_are_overwritten(device, ratio):
    layer = Layer(ratio, [ratio + 6])
    memory = layer.run(device, [[(0, 0, ratio - 2)]])
    drafts = layer.batch([(0, ratio - 2, ratio + 4)])
    for name in drafts:
        if name.endswith(("kv", "product")):
            drafts[name][1:] = NAN
    bs.attention.append(**layer.arguments(memory, drafts))
    for chunk in ((0, ratio - 1, ratio + 1), (0, ratio + 1, ratio + 6)):
        bs.attention.append(**layer.arguments(memory, layer.batch([chunk])))
    assert torch.equal(memory, layer.run(device, [[(0, 0, ratio + 6)]]))


@each_ratio
def test_padding_is_neither_written_nor_pooled(device, ratio):
    """It has NaN, and the very request and positions that its neighbour's entry looks for."""
    layer = Layer(ratio, [ratio])
    first, last = (0, 0, ratio - 1), (0, ratio - 1, ratio)
    padded = [(*first, "padding"), last, (*last, "padding")]
    assert torch.equal(layer.run(device, [[first], padded]), layer.run(device, [[first], [last]]))


@each_ratio
def test_a_neighbour_of_another_request_is_not_pooled(device, ratio):
    layer = Layer(ratio, [ratio, ratio - 1])
    memory = layer.run(device, [[(0, 0, ratio - 1)]])
    layer.check(memory, layer.batch([(1, 0, ratio - 1), (0, ratio - 1, ratio)]))


@each_ratio
@pytest.mark.parametrize("value", [NAN, INF])
def test_a_bad_row_harms_no_other_request(device, ratio, value):
    layer = Layer(ratio, [ratio + 4] * 3)
    steps = [[(r, *span) for r in range(3)] for span in ((0, 3), (3, ratio + 4))]
    clean = layer.run(device, steps)
    for values in layer.inputs.values():
        values[layer.starts[1] + 2] = value
    spoiled = layer.run(device, steps)
    for part in layer.parts:
        count = (ratio + 4) // (1 if part == "window" else ratio)
        for request in (0, 2):
            assert_equal(*(layer.entries(m, part, request, count) for m in (spoiled, clean)))
        assert layer.entries(spoiled, part, 1, count).isnan().any()


@each_ratio
@pytest.mark.parametrize("size", [0, 1e-20, 1e4, 1e30])
def test_values_and_scores_of_any_size_match_the_reference(auto_device, ratio, size):
    layer = Layer(ratio, [2 * ratio])
    for values in layer.inputs.values():
        values *= size
    memory = layer.new_memory(auto_device)
    layer.check(memory, layer.batch([(0, 0, 2 * ratio)]))
    assert all(layer.entries(memory, part, 0, 2).isfinite().all() for part in layer.parts)


@each_ratio
def test_rows_that_the_call_pools_need_not_be_saved(device, ratio):
    layer = Layer(ratio, [2 * ratio])
    memory, batch = layer.new_memory(device), layer.batch([(0, 0, 2 * ratio)])
    for part in layer.parts[1:]:
        batch[f"{part} state_slots"].fill_(-1)
    layer.check(memory, batch)
    expected = layer.run(device, [[(0, 0, 2 * ratio)]])
    for part in layer.parts:
        assert_equal(*(layer.entries(each, part, 0, 2) for each in (memory, expected)))


@each_ratio
def test_only_a_token_that_completes_an_entry_uses_its_slot(device, ratio):
    layer = Layer(ratio, [ratio + 2])
    memory, batch = layer.new_memory(device), layer.batch([(0, 0, ratio + 2)])
    for part in layer.parts[1:]:
        batch[f"{part} slots"].clamp_(min=DECOY)
    bs.attention.append(**layer.arguments(memory, batch))
    assert torch.equal(memory, layer.run(device, [[(0, 0, ratio + 2)]]))


def test_without_requests_each_token_is_its_own(device):
    layer = Layer(4, [8, 8, 8], ["compressor", "indexer"])
    memory = layer.run(device, [[(0, 0, 6), (1, 0, 7), (2, 0, 3)]])
    batch = layer.batch([(0, 6, 7), (1, 7, 8), (2, 3, 4)])
    expected = memory.clone()
    layer.check(expected, batch)
    del batch["requests"], batch["window_slots"]
    bs.attention.append(**layer.arguments(memory, batch))
    assert torch.equal(memory, expected)


@pytest.mark.parametrize("ratio", [0, 4, 128])
def test_transformers_computes_the_same_entries(ratio):
    """It rounds nothing, so ours are within E4M3's half step of it, and bfloat16's few."""
    transformers = pytest.importorskip("transformers", "5.27")  # its modules differ in 5.17
    from transformers.models.deepseek_v4 import modeling_deepseek_v4 as v4

    kind = "heavily_compressed_attention" if ratio == 128 else "compressed_sparse_attention"
    config = transformers.DeepseekV4Config(
        hidden_size=64, num_hidden_layers=1, layer_types=[kind], q_lora_rank=8, index_n_heads=1
    )
    length = 2 * max(ratio, 8) + 1
    layer, x = Layer(ratio, [length], dtype=torch.float32), torch.randn(1, length, 64)
    positions, counts = torch.arange(length)[None], torch.arange(length + 1)[None]
    compressor = v4.DeepseekV4Compressor(config, 0).requires_grad_(False)
    cos, sin = compressor.rotary_emb(x, positions, "compress")
    layer.rope = torch.cat([cos[0, :, ::2], sin[0, :, ::2]], 1)

    norm = v4.DeepseekV4RMSNorm(512).requires_grad_(False)
    norm.weight.copy_(layer.weights["window"])
    normalized = norm(layer.inputs["window"])[None, None]
    expected = {"window": v4.apply_rotary_pos_emb(normalized, cos, sin)[0, 0]}

    class Recorder:
        def get_compression_tail(self, *_, **__):
            return None

        def update_compressed_states(self, entries, *_, name="indexer", **__):
            expected[name] = entries[0]
            return entries

    for part in PARTS[ratio][1:]:
        module = compressor if part == "compressor" else compressor.indexer
        module.position_bias.copy_(layer.apes[part])
        module.kv_norm.weight.copy_(layer.weights[part])
        module.gate_proj.weight *= 4
        layer.inputs[part] = torch.cat([module.kv_proj(x[0]), module.gate_proj(x[0])], 1)
    if ratio != 0:
        compressor(x, x[..., :8], positions, counts, Recorder())

    memory = layer.run("cpu", random_steps([length], [1, 3, 50], random.Random(0)))
    for part in layer.parts:
        count = length if part == "window" else length // ratio
        got = layer.entries(memory, part, 0, count)
        torch.testing.assert_close(got, expected[part][:count].double(), rtol=0.07, atol=0.02)
