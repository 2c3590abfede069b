"""What the plug-in calls, overrides or replaces in SGLang, and the parameters that it counts on.

Those for V4's parts are checked as a model with such a part is built.
"""

_LAYERS = "sglang.srt.layers"
_MOE = f"{_LAYERS}.moe"
_LAYER = f"{_MOE}.fused_moe_triton.layer:FusedMoE"
_BASES = f"{_LAYERS}.quantization.base_config"
_LOADING = "sglang.srt.model_executor.model_runner_components.load_model_utils"
_MODELS = "sglang.srt.models"
_V4 = f"{_MODELS}.deepseek_v4"
_BACKEND = f"{_LAYERS}.attention.deepseek_v4_backend:DeepseekV4AttnBackend"
_INDEXER = f"{_LAYERS}.attention.dsv4.indexer"
_MIXING = "hc_fn hc_scale hc_base"
_SELECTION = "scores seq_lens page_tables out_page_indices page_size"

HOOKS = {
    "sglang.srt.arg_groups.model_override_base:model_config_of": "server_args",
    "sglang.srt.arg_groups.model_override_base:register_model_override_predicate": "predicate",
    "sglang.srt.batch_invariant_ops:disable_batch_invariant_mode": "",
    "sglang.srt.batch_invariant_ops:enable_batch_invariant_mode": "",
    "sglang.srt.batch_invariant_ops:is_batch_invariant_mode_enabled": "",
    "sglang.srt.runtime_context:get_exec": "",
    "sglang.srt.runtime_context:get_server_args": "",
    "sglang.srt.model_loader.loader:_initialize_model": "model_config load_config quant_config",
    f"{_LOADING}:load_model_with_memory_saver": "",
    f"{_LAYERS}.deep_gemm_wrapper:ENABLE_JIT_DEEPGEMM": "",
    f"{_LAYERS}.quantization.fp8_utils:deepgemm_w8a8_block_fp8_linear_with_fallback": "",
    f"{_LAYERS}.quantization.fp8_utils:triton_w8a8_block_fp8_linear": (
        "input weight block_size weight_scale input_scale bias"
    ),
    f"{_BASES}:QuantizationConfig.get_quant_method": "self layer prefix",
    f"{_BASES}:QuantizeMethodBase.process_weights_after_loading": "self layer",
    f"{_BASES}:QuantizeMethodBase.restore_weights_before_loading": "self layer",
    f"{_BASES}:LinearMethodBase.apply": "self layer x bias",
    f"{_BASES}:FusedMoEMethodBase.create_moe_runner": "self layer moe_runner_config",
    f"{_BASES}:FusedMoEMethodBase.get_moe_runner_backend": "self layer",
    f"{_BASES}:FusedMoEMethodBase.apply": "self layer dispatch_output",
    f"{_LAYER}.run_moe_core": "self dispatch_output",
    f"{_LAYER}._weight_loader_impl": "self param loaded_weight weight_name shard_id expert_id",
    f"{_MOE}.ep_moe.layer:DeepEPMoE.run_moe_core": "self dispatch_output",
    f"{_MOE}.token_dispatcher.base:BaseDispatcher.set_quant_config": "self quant_config",
    f"{_MOE}.token_dispatcher.standard:StandardCombineInput": "hidden_states",
    f"{_MOE}.token_dispatcher.standard:StandardDispatchOutput": (
        "hidden_states hidden_states_scale topk_output"
    ),
    f"{_MOE}.token_dispatcher.deepep:DeepEPNormalCombineInput": (
        "hidden_states topk_ids topk_weights"
    ),
    f"{_MOE}.token_dispatcher.deepep:DeepEPLLCombineInput": "hidden_states topk_ids topk_weights",
    f"{_MOE}.topk:StandardTopKOutput": "topk_weights topk_ids router_logits",
    "sglang.srt.arg_groups.choices:add_deterministic_attention_backend_choices": "",
}

ATTENTION_HOOKS = {
    f"{_V4}:MQALayer._kernel_num_heads": "self num_tokens",
    "sglang.kernels.ops.attention.dsv4.kv_layout:KVLayout.row_addressing": "self page_size",
    f"{_BACKEND}.__init__": "self model_runner",
    f"{_BACKEND}._use_sparse_prefill": "self forward_batch num_qo_tokens",
}

TOP_K_HOOKS = {
    f"{_INDEXER}:topk_transform_paged": f"{_SELECTION} out_raw_indices",
    f"{_INDEXER}:topk_transform_paged_v2": f"{_SELECTION} metadata out_raw_indices",
}

HYPER_HOOKS = {
    f"{_V4}:DeepseekV4CudaDecoderLayer.hc_pre": f"self x {_MIXING} norm forward_batch",
    f"{_V4}:DeepseekV4CudaDecoderLayer.hc_post": "self x residual post comb",
    f"{_V4}:DeepseekV4Model.hc_head": f"self x {_MIXING}",
    f"{_V4}_nextn:DeepseekV4ModelNextN.hc_head": f"self x {_MIXING}",
    f"{_V4}_boundary:HcReadCall.read": "self residual norm",
    f"{_V4}_boundary:HcReadCall.update_and_read": "",
    f"{_V4}_boundary:HcUpdate.update": "self output state",
    f"{_MODELS}.deepseek_common.amd.deepseek_v4_fused_mhc:apply_mhc_post_pre_boundary": (
        f"layer_input residual post comb {_MIXING} hc_mult rms_eps hc_eps hc_post_mult "
        "sinkhorn_iters norm_weight norm_eps fn_transpose"
    ),
}
