"""What the plugin uses of vLLM, for the check of a release that is newer than the tests."""

import inspect
import pkgutil

_MOE = "vllm.model_executor.layers.fused_moe"
_LOADER = "vllm.model_executor.model_loader"
_RUNNER = f"{_MOE}.runner.moe_runner:MoERunner"
_LORA = "vllm.lora.layers.fused_moe:FusedMoEWithLoRA"
_ROUTED = "topk_weights topk_ids shared_experts shared_experts_input"

# Functions that the plugin replaces, or whose work it does, must take just these: a new argument
# would carry a meaning that it ignores.
SIGNATURES = {
    f"{_MOE}:FusedMoEMethodBase.apply": f"self layer x {_ROUTED}",
    f"{_MOE}:FusedMoEMethodBase.apply_monolithic": "self layer x router_logits input_ids",
    f"{_MOE}:FusedMoEMethodBase.process_weights_after_loading": "self layer",
    f"{_MOE}:FusedMoEMethodBase.maybe_roundup_sizes": (
        "self hidden_size intermediate_size_per_partition act_dtype moe_parallel_config"
    ),
    f"{_MOE}:RoutedExperts._get_quant_method": "self prefix quant_config moe_config",
    f"{_MOE}:RoutedExperts._load_w13": (
        "self expert_data shard_dim shard_id loaded_weight tp_rank load_full"
    ),
    f"{_MOE}:RoutedExperts._load_w2": "self expert_data shard_dim loaded_weight tp_rank load_full",
    f"{_MOE}:RoutedExperts.get_expert_weights": "self",
    f"{_MOE}:RoutedExperts.forward_modular": f"self x {_ROUTED}",
    f"{_RUNNER}.__init__": (
        "self layer_name moe_config router routed_experts enable_dbo gate shared_experts "
        "shared_expert_gate routed_input_transform routed_output_transform routed_scaling_factor "
        "routed_scale_mode"
    ),
    f"{_RUNNER}._forward_impl": "self hidden_states router_logits shared_experts_input input_ids",
    f"{_RUNNER}._select_forward": "self",
    f"{_RUNNER}.process_weights_after_loading": "self",
    f"{_MOE}.router.base_router:BaseRouter._compute_routing": (
        "self hidden_states router_logits indices_type input_ids"
    ),
    f"{_MOE}.modular_kernel:FusedMoEExpertsModular.apply": (
        "self output hidden_states w1 w2 topk_weights topk_ids activation global_num_experts "
        "expert_map a1q_scale a2_scale workspace13 workspace2 expert_tokens_meta "
        "apply_router_weight_on_input"
    ),
    f"{_LORA}.create_lora_weights": "self max_loras lora_config model_config",
    f"{_LORA}.set_lora": "self index lora_a lora_b",
    f"{_LORA}.reset_lora": "self index",
    f"{_LOADER}.base_loader:BaseModelLoader.create_model": "self vllm_config model_config prefix",
    f"{_LOADER}.reload.direct:direct_reload_enabled": "",
    "vllm.model_executor.layers.quantization.online.requantization:"
    "skip_checkpoint_backend_selection": "",
}
# These need only exist.
ATTRIBUTES = {
    f"{_MOE}.config:FusedMoEConfig": (
        "swiglu_limit swiglu_alpha swiglu_beta activation_situ_beta activation_situ_linear_beta "
        "intermediate_size_per_partition_unpadded require_decomposed_backend "
        "is_lora_enabled moe_backend"
    ),
    f"{_MOE}:FusedMoEMethodBase": "create_weights is_monolithic supports_eplb topk_indices_dtype",
    _RUNNER: "_apply_quant_method shared_experts",
    _LORA: "_tp_shard_size",
}


def changed_interfaces() -> list[str]:
    expected: dict[str, str | None] = dict(SIGNATURES)
    for owner, names in ATTRIBUTES.items():
        expected |= dict.fromkeys(f"{owner}.{name}" for name in names.split())
    changes = []
    for path, arguments in expected.items():
        name = path.partition(":")[2]
        try:
            found = pkgutil.resolve_name(path)
        except (ImportError, AttributeError):
            changes.append(f"{name} is gone")
            continue
        if arguments is not None:
            taken = list(inspect.signature(found).parameters)
            if taken != arguments.split():
                changes.append(f"{name} now takes ({', '.join(taken)})")
    return changes
