import copy
import json

import pytest
import torch
import transformers

import blockscale as bs
from blockscale.hf._evaluate import cache_name, decode_speed
from support.checkpoints import read_all, save, stored
from support.models import (
    BF16_ERROR,
    FP8_ERROR,
    IDS,
    SETTINGS,
    logits,
    on_a_grid,
    save_official,
    small_model,
    total_error,
    worst_error,
)

OFFICIAL = [
    ("deepseek_v4", "v4-experts", "v4"),
    ("deepseek_v4", "modelopt", "v4"),
    ("deepseek_v4", "v3", "v3"),
    ("deepseek_v4", "v4-experts", "v4.1"),
    ("deepseek_v3", "v3", "v3"),
    ("qwen3_moe", "ct-nvfp4", "modelopt-fp8"),
    ("gpt_oss", None, None),
]


def float_matrices(model):
    return {name for name, p in model.named_parameters() if p.dim() > 1 and "layers" in name}


def blocks(model):
    return {n: m.weight.spec.block for n, m in model.named_modules() if hasattr(m, "packed")}


def generate(model):
    ids = IDS[:, :6].to(model.device)
    options = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **options).cpu()


@pytest.mark.parametrize(("kind", "experts", "dense"), OFFICIAL)
def test_official_checkpoints_match_transformers(auto_device, tmp_path, kind, experts, dense):
    reference = small_model(kind)
    unquantized = logits(reference)
    save_official(tmp_path, reference, experts, dense)
    expected = logits(reference)
    assert worst_error(unquantized, expected) > 2 * BF16_ERROR

    model = bs.hf.load(tmp_path, device_map=auto_device, input_format="bf16")
    assert type(model) is type(reference)
    assert {t.device.type for t in (*model.parameters(), *model.buffers())} == {auto_device}
    assert not [name for name in float_matrices(model) if "experts" in name or "o_a_" in name]
    assert worst_error(logits(model), expected) < BF16_ERROR
    for input_format in (None, "fastest"):
        model = bs.hf.load(tmp_path, device_map=auto_device, input_format=input_format)
        assert total_error(logits(model), expected) < FP8_ERROR


@pytest.mark.parametrize(("kind", "experts", "dense"), OFFICIAL)
def test_a_saved_model_generates_the_same_bits(auto_device, tmp_path, kind, experts, dense):
    save_official(tmp_path / "official", small_model(kind), experts, dense)
    model = bs.hf.load(tmp_path / "official", device_map=auto_device, dtype=torch.bfloat16)
    model.save_pretrained(tmp_path / "saved", max_shard_size="300KB")
    again = bs.hf.load(tmp_path / "saved", device_map=auto_device)
    assert again.dtype == torch.bfloat16
    # The block picks a GPU's kernel, so the same values in another one would give other bits.
    assert blocks(again) == blocks(model)
    assert torch.equal(logits(again), logits(model))
    assert torch.equal(generate(again), generate(model))


@pytest.mark.parametrize("kind", SETTINGS)
def test_quantize_works_in_place_and_saves(auto_device, tmp_path, kind, any_format):
    model = small_model(kind).to(auto_device)
    expected = logits(model)
    assert bs.hf.quantize(model, any_format) is model
    kept = ["gate.weight", "router.weight", "_bias", "_hc.fn", "compressor"]
    assert all(any(part in name for part in kept) for name in float_matrices(model))
    assert 0.01 < total_error(logits(model), expected) < (0.2 if any_format == "fp8" else 0.6)
    model.save_pretrained(tmp_path)
    again = bs.hf.load(tmp_path, device_map=auto_device)
    assert torch.equal(logits(again), logits(model))
    assert generate(again).shape == (2, 10)


@pytest.mark.parametrize("for_engines", [False, True])
def test_only_engines_get_fp8_with_a_scale_for_each_row(for_engines):
    model = bs.hf.quantize(small_model("llama"), "fp8", for_engines=for_engines)
    w = model.model.layers[0].mlp.down_proj.weight.unpack()  # whose K ends inside a block
    assert (w.global_scale is not None) == for_engines


@pytest.mark.parametrize("kind", SETTINGS)
def test_quantize_keeps_weights_that_the_format_holds(kind):
    model = on_a_grid(small_model(kind))
    expected = logits(model)
    assert worst_error(logits(bs.hf.quantize(model, "mxfp4")), expected) < BF16_ERROR


def test_decoding_agrees_with_the_whole_sequence(auto_device, tmp_path):
    save_official(tmp_path, small_model("deepseek_v4"))
    model = bs.hf.load(tmp_path, device_map=auto_device, input_format="bf16")
    name = cache_name(model)
    with torch.no_grad():
        cache = model(IDS[:, :-1].to(auto_device))[name]
        last = model(IDS[:, -1:].to(auto_device), **{name: cache}).logits.cpu()
    assert worst_error(last, logits(model)[:, -1:]) < BF16_ERROR


@pytest.mark.filterwarnings("error:.*past_key_values:FutureWarning")
def test_timed_decoding_keeps_its_context():
    model, lengths = small_model("llama"), []
    name = cache_name(model)
    model.register_forward_hook(lambda _, __, out: lengths.append(out[name].get_seq_length()))
    decode_speed(model, torch.arange(5), steps=2)
    assert lengths == [5, 6, 7, 8, 9]


def test_a_device_map_splits_the_model(auto_device, tmp_path):
    reference = small_model("deepseek_v4")
    save_official(tmp_path / "official", reference)
    rest = ["model.embed_tokens", "model.norm", "model.hc_head", "model.rotary_emb", "lm_head"]
    places = dict.fromkeys([*rest, "model.layers.0"], 0 if auto_device == "cuda" else "cpu")
    places |= {"model.layers.1": "cpu", "model.layers.2": places["lm_head"]}
    if auto_device == "cpu":  # only an offloaded module makes accelerate take part
        places["lm_head"] = "disk"
    options = {"input_format": "bf16", "offload_folder": tmp_path / "offload"}
    model = bs.hf.load(tmp_path / "official", device_map=places, **options)
    assert model.hf_device_map == places
    found = [layer.mlp.experts.quantized.down.device.type for layer in model.model.layers]
    assert found == [auto_device, "cpu", auto_device]
    assert worst_error(logits(model), logits(reference)) < BF16_ERROR
    assert generate(model).shape == (2, 10)
    model.save_pretrained(tmp_path / "saved")
    again = bs.hf.load(tmp_path / "saved", input_format="bf16")
    assert worst_error(logits(again), logits(reference)) < BF16_ERROR


def test_an_automatic_map_counts_the_quantized_size(auto_device, tmp_path):
    reference = small_model("deepseek_v4", n_routed_experts=64)
    save_official(tmp_path, reference)
    size = bs.hf.load(tmp_path).get_memory_footprint()
    assert size < reference.get_memory_footprint() / 5
    if auto_device == "cpu":
        bs.hf.load(tmp_path, device_map="auto", max_memory={"cpu": int(1.5 * size)})
        with pytest.raises(ValueError, match=r"puts model\.layers.* on the disk"):
            bs.hf.load(tmp_path, device_map="auto", max_memory={"cpu": int(0.9 * size)})
        return
    memory = {0: int(0.9 * size), "cpu": 2 * size}
    model = bs.hf.load(tmp_path, device_map="auto", max_memory=memory, input_format="bf16")
    found = [layer.mlp.experts.quantized.down.device.type for layer in model.model.layers]
    assert (found[0], found[-1]) == ("cuda", "cpu")
    assert worst_error(logits(model), logits(reference)) < BF16_ERROR


def test_a_model_moves_after_loading(auto_device, tmp_path):
    reference = small_model("deepseek_v4")
    save_official(tmp_path, reference)
    model = copy.deepcopy(bs.hf.load(tmp_path, input_format="bf16")).to(auto_device)
    assert worst_error(logits(model), logits(reference)) < BF16_ERROR


def test_an_unquantized_checkpoint_opens_as_it_is(tmp_path):
    reference = small_model("mixtral")
    reference.generation_config.max_new_tokens = 7
    reference.save_pretrained(tmp_path)
    for path in tmp_path.glob("*.json"):
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    model, report = bs.hf.load(tmp_path, use_cache=False, output_loading_info=True)
    assert (model.generation_config.max_new_tokens, model.config.use_cache) == (7, False)
    assert not any(report.values())
    torch.testing.assert_close(logits(model), logits(reference))


def test_a_config_with_an_infinity_opens(tmp_path):
    reference = small_model("granitemoehybrid")
    reference.save_pretrained(tmp_path)
    assert '"__float__": "Infinity"' in (tmp_path / "config.json").read_text()
    model = bs.hf.load(tmp_path, use_cache=False)
    assert model.config.time_step_limit[1] == torch.inf
    torch.testing.assert_close(logits(model), logits(reference))


@pytest.mark.parametrize("default", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize(("kind", "experts", "dense"), [OFFICIAL[0], *OFFICIAL[-2:]])
def test_the_default_type_changes_nothing(tmp_path, default, kind, experts, dense):
    save_official(tmp_path / "official", small_model(kind, dtype="float32"), experts, dense)
    expected = logits(bs.hf.load(tmp_path / "official"))
    torch.set_default_dtype(default)
    try:
        bs.hf.load(tmp_path / "official").save_pretrained(tmp_path / "saved")
        model = bs.hf.load(tmp_path / "saved")
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(logits(model), expected)


def test_a_quantized_layer_whose_weight_the_model_reads_is_dequantized(tmp_path):
    reference = small_model("hunyuan_v1_moe")
    reference.save_pretrained(tmp_path)
    tensors, router = read_all(tmp_path), "model.layers.0.mlp.gate.wg"
    parts, values = stored("ct-nvfp4", router, tensors.pop(f"{router}.weight"))
    reference.get_submodule(router).weight.data = values
    with pytest.warns(UserWarning, match="wg is no plain linear"):
        model = bs.hf.load(save(tmp_path, tensors | parts))
    torch.testing.assert_close(logits(model), logits(reference))


def test_llama_4s_experts_move_copy_and_follow_a_device_map(auto_device, tmp_path):
    model = bs.hf.quantize(small_model("llama4_text"), "mxfp4")
    model.save_pretrained(tmp_path)
    expected = logits(model)
    assert worst_error(logits(copy.deepcopy(model).to(auto_device)), expected) < BF16_ERROR
    places = {"model": 0 if auto_device == "cuda" else "cpu", "lm_head": "disk"}
    mapped = bs.hf.load(tmp_path, device_map=places, offload_folder=tmp_path / "offload")
    assert worst_error(logits(mapped), expected) < BF16_ERROR


def test_layers_of_any_kind_may_be_quantized_or_not(tmp_path):
    reference = small_model("qwen3_moe", tie_word_embeddings=True)
    tensors = read_all(save_official(tmp_path / "a", reference, "ct-mxfp4", None))
    for key, weight in reference.state_dict().items():
        if key.startswith("model.layers.1.mlp.experts"):
            tensors = {k: t for k, t in tensors.items() if "layers.1.mlp.experts.0" not in k}
            tensors = {k: t for k, t in tensors.items() if "layers.1.mlp.experts.1" not in k}
            tensors[key] = weight
    for module in ("model.embed_tokens", "lm_head"):
        parts, values = stored("ct-mxfp4", module, tensors.pop(f"{module}.weight"))
        tensors |= parts
    reference.lm_head.weight.data.copy_(values)
    save(tmp_path / "b", tensors, json.loads(reference.config.to_json_string()))
    with pytest.warns(UserWarning, match="embed_tokens is no plain linear"):
        model = bs.hf.load(tmp_path / "b")
    assert isinstance(model.lm_head, bs.Linear)
    assert [hasattr(layer.mlp.experts, "quantized") for layer in model.model.layers] == [
        True,
        False,
    ]
    assert worst_error(logits(model), logits(reference)) < BF16_ERROR


def without(part):
    return lambda tensors, _: [tensors.pop(key) for key in list(tensors) if part in key]


def without_gates(tensors, _):
    for key in [key for key in tensors if ".experts." in key and ".w3." in key]:
        del tensors[key]


def setting(**settings):
    return lambda _, config: config.update(settings)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (without("1.attn_norm"), r"layers\.1\.input_layernorm\.weight.*is missing"),
        (without("1.attn.wq_a"), r"layers\.1\.self_attn\.q_a_proj\.weight.*is missing"),
        (without("1.ffn.experts"), r"layers\.1\.mlp\.experts\.gate_up_proj.*is missing"),
        (without("1.ffn.experts.7"), r"experts\.7\.w1\.weight.*no such tensor"),
        (without_gates, r"experts': the config gives .* a gate, but it is missing"),
        (without("1.attn.wo_a.scale"), r"safetensors: tensor 'layers.1.attn.wo_a.weight.*missing"),
        (setting(q_lora_rank=64), r"safetensors: tensor .*the config gives"),
        (setting(vocab_size=100), r"safetensors: tensor .*the config gives"),
        (setting(hidden_act="gelu"), "activation is no SwiGLU"),
        (setting(hidden_act="SiLU"), r"config\.json: .*hidden_act is 'SiLU'"),
        (setting(num_hidden_layers=10**7), r"config\.json: num_hidden_layers must be at most 1024"),
        (setting(n_routed_experts=10**9), r"config\.json: n_routed_experts must be at most 16384"),
        (setting(model_type="unheard_of"), r"config\.json: .* no model_type 'unheard_of'"),
        (setting(hidden_size="wide"), r"config\.json: transformers refuses it"),
        (setting(quantization_config={"a": [{"location": "input"}]}), "transforms of activations"),
        (lambda _, config: config.clear(), r"config\.json: the file is missing or empty"),
        (
            lambda tensors, _: tensors.update(
                hc_head_fn=tensors["hc_head_fn"].to(torch.float8_e4m3fn)
            ),
            "'hc_head_fn': is F8_E4M3 .* not supported",
        ),
    ],
)
def test_load_names_what_is_wrong(tmp_path, spoil, message):
    tensors = read_all(save_official(tmp_path / "a", small_model("deepseek_v4")))
    config = json.loads((tmp_path / "a" / "config.json").read_text())
    spoil(tensors, config)
    with pytest.raises(ValueError, match=message):
        bs.hf.load(save(tmp_path / "b", tensors, config))


def test_a_refused_model_is_left_whole():
    model = small_model("mixtral")
    last = model.model.layers[1].mlp.experts.down_proj.data
    last[1, 0, :32] *= 1e-8
    expected = logits(model)
    for arguments, message in [
        ({"format": "int4"}, "format must be one of"),
        ({"format": "nvfp4", "input_format": "fp8"}, "must be fp8 or mxfp4"),
        ({"format": "mxfp4", "input_format": "fp8"}, r"layers\.1\.mlp\.experts: down of expert 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            bs.hf.quantize(model, **arguments)
        assert torch.equal(logits(model), expected)
    last[0, 0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts\.down_proj must be finite"):
        bs.hf.quantize(model, "fp8")
    assert type(model.model.layers[0].self_attn.q_proj) is torch.nn.Linear


def test_quantize_refuses_what_it_cannot_change():
    with pytest.raises(ValueError, match="quantized already"):
        bs.hf.quantize(bs.hf.quantize(small_model("llama"), "fp8"), "fp8")
    with pytest.raises(ValueError, match="must be a transformers model"):
        bs.hf.quantize(torch.nn.Linear(32, 32), "fp8")
    config = transformers.GPT2Config(n_layer=1, n_embd=32, n_head=1, vocab_size=8)
    with pytest.raises(ValueError, match=r"has no expert or torch\.nn\.Linear layers"):
        bs.hf.quantize(transformers.GPT2LMHeadModel(config), "fp8")


@pytest.mark.parametrize("kind", ["deepseek_v3", "deepseek_v4"])
def test_a_saved_config_promises_no_mtp_layer(tmp_path, kind):
    save_official(tmp_path / "in", small_model(kind, num_nextn_predict_layers=1))
    with pytest.warns(UserWarning, match="holds no MTP layers"):
        bs.hf.load(tmp_path / "in").save_pretrained(tmp_path / "out")
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    counts = [
        config[key] for key in ("num_nextn_predict_layers", "num_mtp_layers") if key in config
    ]
    assert set(counts) == {0}
