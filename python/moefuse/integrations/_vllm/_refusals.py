"""What stops the engine as it builds a layer."""

from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.model_loader.reload.direct import direct_reload_enabled

from moefuse.integrations._engines._settings import EXPERT_MEMORY, Settings
from moefuse.integrations._vllm import SWITCH

# These hold weights in the layout of whichever kernel saved them.
_KERNEL_LOAD_FORMATS = ("sharded_state", "runai_streamer_sharded")
# The others move weights, are for other makers' GPUs, or leave the exchange to the experts.
_TRANSPORTS = (
    "allgather_reducescatter",
    "deepep_high_throughput",
    "deepep_low_latency",
    "deepep_v2",
    "flashinfer_all2allv",
    "flashinfer_nvlink_one_sided",
    "flashinfer_nvlink_two_sided",
    "mooncake_ep",
    "nixl_ep",
)


def refusal(prefix: str, what: object, remedy: str = "") -> NotImplementedError:
    return NotImplementedError(
        f"{prefix}: the moefuse plugin does not support {what}; "
        f"{remedy and remedy + ', or '}unset {SWITCH} to use vLLM's kernels"
    )


def is_offloading() -> bool:
    offload = get_current_vllm_config().offload_config
    return bool(offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size)


def refuse_engine_options(prefix: str, layer: Any, moe: Any, settings: Settings) -> None:
    config, parallel = get_current_vllm_config(), moe.moe_parallel_config
    load_format = config.load_config.load_format
    drop = "leave it out"
    transport = f"--all2all-backend {parallel.all2all_backend}"
    has_transport = parallel.use_all2all_kernels or parallel.use_passthrough_all2all
    has_slices = settings.count_slices(moe.num_local_experts) > 1
    join_slices = "unset MAX_EXPERTS_PER_SLICE and VLLM_MOE_N_SLICE"
    lora = moe.is_lora_enabled
    options = [
        (
            has_transport and parallel.all2all_backend not in _TRANSPORTS,
            transport,
            "use allgather_reducescatter",
        ),
        (
            moe.use_batched_activation_format and moe.in_dtype != torch.bfloat16,
            f"{transport} in {moe.in_dtype}",
            "use --dtype bfloat16",
        ),
        (lora and config.lora_config.fully_sharded_loras, "--fully-sharded-loras", drop),
        (lora and parallel.enable_eplb, "LoRA with --enable-eplb", drop),
        (lora and parallel.pcp_size > 1, "LoRA with prefill context parallelism", drop),
        (lora and has_slices, "LoRA with slices of the experts", join_slices),
        (config.parallel_config.enable_elastic_ep, "--enable-elastic-ep", drop),
        (config.kernel_config.monokernel, "--monokernel", drop),
        (moe.moe_backend != "auto", f"--moe-backend {moe.moe_backend}", drop),
        (
            load_format in _KERNEL_LOAD_FORMATS,
            f"--load-format {load_format}",
            "load the original checkpoint",
        ),
        (
            layer.expert_map_manager.num_fused_shared_experts,
            "shared experts among the routed ones",
            "turn their fusion off",
        ),
        (
            config.offload_config.uva.cpu_offload_gb and envs.VLLM_WEIGHT_OFFLOADING_DISABLE_UVA,
            "VLLM_WEIGHT_OFFLOADING_DISABLE_UVA",
            drop,
        ),
        (
            parallel.enable_eplb and has_slices,
            "--enable-eplb with slices of the experts",
            join_slices,
        ),
    ]
    if settings.expert_memory:
        conflicts = [
            (torch.device(moe.device).type != "cuda", "no GPU", f"unset {EXPERT_MEMORY}"),
            (parallel.enable_eplb, "--enable-eplb", drop),
            (is_offloading(), "vLLM's own offloading", drop),
            (moe.use_batched_activation_format, transport, "use allgather_reducescatter"),
            (has_slices, "slices of the experts", join_slices),
            (direct_reload_enabled(), "direct reloads", "set VLLM_RELOAD_MODE=layerwise"),
        ]
        options += [(is_set, f"{EXPERT_MEMORY} with {name}", to) for is_set, name, to in conflicts]
    for is_set, name, remedy in options:
        if is_set:
            raise refusal(prefix, name, remedy)
