"""Checks SGLang's server arguments, before any model is fetched or process started."""

from functools import wraps
from typing import Any

from sglang.srt.arg_groups import pipeline
from sglang.srt.arg_groups.overrides import declare_resolution, resolving_view

from moefuse.integrations._sglang import refusal

_OFF = (False,)
_LOAD_FORMATS = (
    *("auto", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer"),
    *("pt", "npcache", "mistral", "dummy"),
)
# The values that the plugin runs with, beside None. Any other moves or edits the experts'
# parameters, reads weights in a kernel's layout, or wants another kernel.
_ALLOWED: dict[str, tuple[object, ...]] = {
    "moe_runner_backend": ("auto",),
    "speculative_moe_runner_backend": ("auto",),
    "moe_a2a_backend": ("none", "deepep"),
    "speculative_moe_a2a_backend": ("none", "deepep"),
    "deepep_dispatcher_output_dtype": ("auto", "bf16", "fp8"),
    "load_format": _LOAD_FORMATS,
    "speculative_draft_load_format": _LOAD_FORMATS,
    "startup_weight_load_mode": ("serial",),
    "weight_cache_mode": ("off",),
    "cpu_offload_gb": (0,),
    "offload_group_size": (-1, 0),
    "dwdp_size": (1,),
    "elastic_ep_backend": ("none",),
    "kt_weight_path": _OFF,
    "lora_paths": ([],),
    "enable_lora": _OFF,
    "enable_memory_saver": _OFF,
    "enable_paged_experts": _OFF,
    "enable_single_batch_overlap": _OFF,
    "enable_nvidia_megakernel": _OFF,
}
_RUNNERS = {"moe_runner_backend": "auto", "speculative_moe_runner_backend": "auto"}


def check_options(arguments: Any) -> None:
    for name, allowed in _ALLOWED.items():
        if (value := getattr(arguments, name)) not in (None, *allowed):
            flag = f"--{name.replace('_', '-')}"
            raise refusal(flag if value is True else f"{flag} {value}")


def install() -> None:
    resolve_stock = pipeline.run_resolution_pipeline

    @wraps(resolve_stock)
    def resolve(arguments: Any) -> None:
        check_options(arguments)  # What the user gave.
        resolve_stock(arguments)
        # SGLang picks a runner for many models, and each changes how weights are loaded and routed.
        declare_resolution(arguments, "moefuse", **_RUNNERS)
        check_options(resolving_view(arguments))  # What SGLang made of it.

    pipeline.run_resolution_pipeline = resolve
