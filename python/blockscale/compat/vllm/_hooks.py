"""What the plug-in calls, overrides or replaces in vLLM, with the parameters that it counts on."""

_LAYERS = "vllm.model_executor.layers"
_MOE = f"{_LAYERS}.fused_moe"
_KERNEL = f"{_MOE}.modular_kernel"
_LINEAR = "vllm.model_executor.kernels.linear"
_TOP_K = f"{_LAYERS}.indexer_topk:SparseIndexerTopk"

HOOKS = {
    "vllm.envs:environment_variables": "",
    "vllm.envs:VLLM_BATCH_INVARIANT": "",
    "vllm.model_executor.model_loader.utils:process_weights_after_loading": (
        "model model_config target_device"
    ),
    "vllm.utils.deep_gemm:_import_deep_gemm": "",
    "vllm.utils.deep_gemm:_deep_gemm_nvcc_path": "",
    "vllm.utils.deep_gemm:_nvcc_version": "nvcc",
    f"{_LAYERS}.quantization.online.requantization:skip_checkpoint_backend_selection": "",
    f"{_LINEAR}.base:LinearKernel.apply_weights": "self layer x bias",
    f"{_LINEAR}.base:LinearKernel.process_weights_after_loading": "self layer",
    f"{_MOE}.routed_experts:RoutedExperts._get_quant_method": "self prefix quant_config moe_config",
    f"{_MOE}.routed_experts:RoutedExperts._expert_routing_tables": "self",
    f"{_MOE}.routed_experts:RoutedExperts.forward_modular": "self x topk_weights topk_ids",
    f"{_MOE}.routed_experts:RoutedExperts.weight_loader": (
        "self param loaded_weight weight_name shard_id expert_id"
    ),
    f"{_MOE}.fused_moe_method_base:FusedMoEMethodBase.apply": (
        "self layer x topk_weights topk_ids shared_experts shared_experts_input"
    ),
    f"{_MOE}.fused_moe_method_base:FusedMoEMethodBase.maybe_roundup_sizes": (
        "self hidden_size intermediate_size_per_partition act_dtype moe_parallel_config"
    ),
    f"{_MOE}.oracle.base:make_moe_kernel": "moe_quant_config moe_config experts_cls routing_tables",
    f"{_MOE}.prepare_finalize.no_dp_ep:MoEPrepareAndFinalizeNoDPEPModular": "",
    f"{_MOE}.topk_weight_and_reduce:TopKWeightAndReduceDelegate": "",
    f"{_MOE}.topk_weight_and_reduce:TopKWeightAndReduceNoOP": "",
    f"{_KERNEL}:FusedMoEKernel.apply": (
        "self hidden_states w1 w2 topk_weights topk_ids activation global_num_experts expert_map "
        "apply_router_weight_on_input shared_experts shared_experts_input"
    ),
    f"{_KERNEL}:FusedMoEExpertsModular.apply": (
        "self output hidden_states w1 w2 topk_weights topk_ids activation global_num_experts "
        "expert_map a1q_scale a2_scale workspace13 workspace2 expert_tokens_meta "
        "apply_router_weight_on_input"
    ),
    f"{_KERNEL}:FusedMoEExpertsModular.moe_problem_size": "self a1 w1 w2 topk_ids",
    f"{_KERNEL}:FusedMoEExpertsModular.workspace_shapes": (
        "self M N K topk global_num_experts local_num_experts expert_tokens_meta activation"
    ),
    f"{_TOP_K}._row_ends": "seq_lens next_n num_rows",
    f"{_TOP_K}.forward": "self logits seq_lens next_n topk_indices topk_tokens max_seq_len",
    f"{_TOP_K}.forward_prefill": "self logits row_starts row_ends topk_indices topk_tokens",
}
