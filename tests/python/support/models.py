"""Small random models. Rounding cannot change which experts or keys they choose."""

import json
import re

import tokenizers
import torch
import transformers
from typer.testing import CliRunner

from blockscale.cli import app
from support.checkpoints import save, stored, stored_stack

IDS = torch.randint(2, 96, (2, 21), generator=torch.Generator().manual_seed(1))
# Activations are rounded to bfloat16 at every layer, or to FP8.
BF16_ERROR, FP8_ERROR = 0.02, 0.14
WORDS = [f"w{number}" for number in range(96)]
COMMON = {"vocab_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4, "hidden_size": 128}
MOE = {"num_experts_per_tok": 2, "moe_intermediate_size": 128, "intermediate_size": 160}
SETTINGS = {
    "llama": {"intermediate_size": 160, "attention_bias": True, "tie_word_embeddings": True},
    "qwen3_moe": {**MOE, "num_experts": 2, "num_key_value_heads": 2, "moe_intermediate_size": 96},
    "mixtral": {"num_local_experts": 2, "intermediate_size": 64, "num_key_value_heads": 2},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 96}
    | {"head_dim": 32, "num_key_value_heads": 2},
    "deepseek_v3": {**MOE, "n_routed_experts": 4, "first_k_dense_replace": 1, "n_group": 1}
    | {"topk_group": 1, "q_lora_rank": 64, "kv_lora_rank": 32, "num_key_value_heads": 4},
    "deepseek_v4": {"num_hidden_layers": 3, "moe_intermediate_size": 128, "n_routed_experts": 8}
    | {"num_experts_per_tok": 2, "head_dim": 64, "q_lora_rank": 128, "swiglu_limit": 1.0}
    | {"o_groups": 2, "o_lora_rank": 128, "index_n_heads": 4, "index_head_dim": 32}
    | {"compress_ratios": [0, 4, 128], "num_hash_layers": 2},
}


# Models whose layers or files are of an unusual kind.
ROUTED = {"num_experts_per_tok": 2, "num_key_value_heads": 2, "head_dim": 32}
UNUSUAL = {
    "hunyuan_v1_moe": {**ROUTED, "num_experts": 2, "moe_topk": 2, "intermediate_size": 64},
    "llama4_text": {**ROUTED, "num_local_experts": 2, "intermediate_size": 96}
    | {"intermediate_size_mlp": 128},
    "qwen3_vl_moe": {**ROUTED, "num_experts": 2, "moe_intermediate_size": 96}
    | {"rope_parameters": {"rope_type": "default", "mrope_section": [4, 6, 6]}},
    "granitemoe": {**ROUTED, "num_local_experts": 2, "intermediate_size": 96},
    "granitemoehybrid": {**ROUTED, "num_local_experts": 2, "intermediate_size": 64}
    | {"shared_intermediate_size": 64, "layer_types": ["mamba", "attention"]}
    | {"mamba_n_heads": 4, "mamba_d_state": 16, "mamba_chunk_size": 8},
    "jamba": {**ROUTED, "num_experts": 2, "intermediate_size": 64, "mamba_dt_rank": 32}
    | {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "nemotron_h": {**ROUTED, "n_routed_experts": 2, "moe_intermediate_size": 64}
    | {"moe_shared_expert_intermediate_size": 64, "layers_block_type": ["attention", "moe"]},
    "gemma4_text": {"num_key_value_heads": 2, "head_dim": 32, "global_head_dim": 32}
    | {"enable_moe_block": True, "num_experts": 2, "top_k_experts": 2, "moe_intermediate_size": 96}
    | {"intermediate_size": 96, "hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
    | {"num_global_key_value_heads": 1, "layer_types": ["sliding_attention", "full_attention"]},
    "rwkv": {"intermediate_size": 64},
    "mamba": {"time_step_rank": 32},
    "hy_v4": {**MOE, "n_routed_experts": 2, "q_lora_rank": 64, "kv_lora_rank": 32, "n_group": 1}
    | {"topk_group": 1, "num_key_value_heads": 4, "index_n_heads": 2, "pad_token_id": 0},
    "deepseek_v32": SETTINGS["deepseek_v3"] | {"index_n_heads": 2, "index_topk": 64},
}
VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "patch_size": 2}
VISION |= {"out_hidden_size": 128, "deepstack_visual_indexes": [], "num_position_embeddings": 4}


def small_model(kind, **settings):
    own = (SETTINGS | UNUSUAL)[kind]
    settings = COMMON | own | {"initializer_range": 0.06, "eos_token_id": None} | settings
    build = transformers.AutoModelForCausalLM
    if kind == "qwen3_vl_moe":
        settings = {"text_config": settings, "vision_config": VISION}
        build = transformers.AutoModelForImageTextToText
    config = transformers.AutoConfig.for_model(kind, **settings)
    model = build.from_config(config, experts_implementation="eager")
    model.config.architectures = [type(model).__name__]
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), config.n_routed_experts).topk(2).indices)
        elif name.endswith("e_score_correction_bias"):
            tensor.copy_(torch.randperm(len(tensor)) * 10)
        elif name.endswith("router.bias"):
            tensor.copy_(torch.randperm(len(tensor)) // 2 * 16)
        elif name.endswith("bias"):
            tensor.normal_(0, 0.2)
    return model.eval()


@torch.no_grad()
def logits(model):
    return model(IDS.to(model.device)).logits.float().cpu()


def worst_error(got, expected):
    """The largest relative error of any token's logits."""
    return float(((got - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


def total_error(got, expected):
    return float((got - expected).norm() / expected.norm())


OFFICIAL_NAMES = [
    (r"^model\.", ""),
    (r"^embed_tokens", "embed"),
    (r"^lm_head", "head"),
    (r"^hc_head\.hc_", "hc_head_"),
    (r"(attn|ffn)_hc\.", r"hc_\1_"),
    (r"self_attn", "attn"),
    (r"mlp", "ffn"),
    (r"input_layernorm", "attn_norm"),
    (r"post_attention_layernorm", "ffn_norm"),
    (r"compressor\.indexer\.(scorer\.)?(weights_proj|q_b_proj)", r"indexer.\2"),
    (r"compressor\.indexer", "indexer.compressor"),
    (r"compressor\.kv_norm", "compressor.norm"),
    (r"compressor\.gate_proj", "compressor.wgate"),
    (r"([qo])_([ab])_proj", r"w\1_\2"),
    (r"kv_proj", "wkv"),
    (r"q_a_norm", "q_norm"),
    (r"sinks", "attn_sink"),
    (r"position_bias", "ape"),
    (r"e_score_correction_bias", "bias"),
    (r"gate_proj", "w1"),
    (r"(?<!gate_)up_proj", "w3"),
    (r"down_proj", "w2"),
]


def official_name(name):
    for pattern, replacement in OFFICIAL_NAMES:
        name = re.sub(pattern, replacement, name)
    return name


def _store(tensors, style, module, weight):
    parts, values = stored(style, module, weight.contiguous())
    tensors |= parts
    weight.copy_(values)


def _store_experts(tensors, style, layer, names, stack):
    for expert, weight in enumerate(stack):
        for name, rows in zip(names, weight.chunk(len(names)), strict=True):
            _store(tensors, style, f"{layer}.{expert}.{name}", rows)


def save_official(folder, model, experts="v4-experts", dense="v4"):
    """Saves it as its makers do, and gives `model` the dequantized weights."""
    kind, tensors = model.config.model_type, {}
    for key, tensor in model.state_dict().items():
        name = official_name(key) if kind == "deepseek_v4" else key
        parent, _, last = name.rpartition(".")
        if kind == "gpt_oss" and last in ("gate_up_proj", "down_proj"):
            parts, values = stored_stack(name, tensor.mT)
            tensors |= parts
            tensor.copy_(values.mT)
        elif tensor.dim() == 3:
            halves = ("w1", "w3") if kind == "deepseek_v4" else ("gate_proj", "up_proj")
            names = halves if last == "gate_up_proj" else (last,)
            _store_experts(tensors, experts, parent, names, tensor)
        elif (
            dense
            and tensor.dim() == 2
            and re.search(r"(attn\.wkv|w[qo]_[ab]|\.w[123]|(?<!weights)_proj\w*)$", parent)
        ):
            _store(tensors, dense, parent, tensor)
        else:
            tensors[name] = tensor
    if kind == "deepseek_v4":
        tensors |= stored("v4-experts", "mtp.0.ffn.experts.0.w1", torch.randn(32, 32))[0]
    config = json.loads(model.config.to_json_string())
    config["quantization_config"] = (
        {"quant_method": "mxfp4"}
        if kind == "gpt_oss"
        else {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    )
    return save(folder, tensors, config, shards=3)


def command(*arguments):
    return CliRunner().invoke(app, [str(word) for word in arguments], catch_exceptions=False)


def quantize(source, out, *options, format="nvfp4", device="cpu"):
    return command("quantize", source, out, "--format", format, "--device", device, *options)


def save_with_tokenizer(folder, model):
    """Its tokens are WORDS."""
    model.save_pretrained(folder)
    words = tokenizers.models.WordLevel(dict(zip(WORDS, range(96), strict=True)), "w0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


def on_a_grid(model):
    """Rounds its matrices to values that MXFP4 holds."""
    for p in model.parameters():
        if p.dim() > 1:
            p.data = (p.data * 16).round().clamp(-4, 4) / 16
    return model
