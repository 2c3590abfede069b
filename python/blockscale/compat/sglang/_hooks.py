"""What the plug-in calls, overrides or replaces in SGLang, and the parameters that it counts on."""

_LAYERS = "sglang.srt.layers"
_MOE = f"{_LAYERS}.moe"
_LAYER = f"{_MOE}.fused_moe_triton.layer:FusedMoE"
_BASES = f"{_LAYERS}.quantization.base_config"
_LOADING = "sglang.srt.model_executor.model_runner_components.load_model_utils"

HOOKS = {
    "sglang.srt.arg_groups.model_override_base:model_config_of": "server_args",
    "sglang.srt.arg_groups.model_override_base:register_model_override_predicate": "predicate",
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
}
