"""Whether V4's layers become ours. Those that do not still get the separate kernels."""

import importlib.metadata
from typing import Any

from blockscale.compat._engine_policy import ONLY_UNDER_RUN, is_among
from blockscale.compat._switches import V4, switches
from blockscale.compat.vllm._policy import why_not_here, why_not_in_this_model

_RELEASE = "0.36"  # whose cache layouts and page tables the tests run on
PAGE_TOKENS = 256
_ARCHITECTURE = {
    "hc_mult": 4,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "index_head_dim": 128,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
}


def why_not_in_this_process() -> str | None:
    if not switches().is_under_run:
        return ONLY_UNDER_RUN
    if switches().v4 != "layer":
        return f"{V4} is not 'layer'"
    release = importlib.metadata.version("vllm")
    if not is_among(release, (_RELEASE,)):
        return f"the caches' layouts were tested with vLLM {_RELEASE}, not {release}"
    return why_not_here()


def _why_not_this_checkpoint(model: Any) -> str | None:
    if model.model_type != "deepseek_v4":
        return "V4.1's layers differ"
    if getattr(model, "vision_n_layers", 0) > 0:
        return "this is the vision variant"
    for name, expected in (_ARCHITECTURE | {"o_groups": model.num_attention_heads / 8}).items():
        if (got := getattr(model, name, None)) != expected:
            return f"{name} is {got}, not {expected}"
    return None


def _why_not_these_arguments(config: Any) -> str | None:
    parallel, kernels, caches = config.parallel_config, config.kernel_config, config.cache_config
    attention, drafts = config.attention_config, config.speculative_config
    contexts = parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
    reasons = {
        "LoRA is on": config.lora_config is not None,
        "context parallelism is on": contexts > 1,
        "batches are split in two": parallel.use_ubatching,
        "the drafter reads inner layers' states": drafts and drafts.uses_aux_hidden_states,
        "--attention-backend was given": attention.backend is not None,
        "--linear-backend was given": (
            kernels.linear_backend != "auto" or kernels.linear_backend_per_quant
        ),
        "--moe-backend was given": kernels.moe_backend != "auto",
        "--sparse-indexer-topk-backend was given": kernels.sparse_indexer_topk_backend != "auto",
        f"--block-size is not {PAGE_TOKENS}": (
            caches.user_specified_block_size and caches.block_size != PAGE_TOKENS
        ),
        "the indexer's keys are not FP8": attention.indexer_kv_dtype == "mxfp4",
        "caches are offloaded": attention.hisparse_config is not None,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def why_not_whole(config: Any) -> str | None:
    """By vLLM's config, which must be the current one."""
    return (
        why_not_in_this_process()
        or _why_not_this_checkpoint(config.model_config.hf_config)
        or why_not_in_this_model(config.model_config.dtype)
        or _why_not_these_arguments(config)
    )
