"""Puts the plugin into vLLM, whose registry of replacement layers would miss subclasses."""

import os
from functools import cache, partial, wraps
from typing import Any

from torch.nn.modules.module import register_module_module_registration_hook
from vllm import envs
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.quantization.online.requantization import (
    skip_checkpoint_backend_selection,
)
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from moefuse.integrations._engines._settings import VARIABLES
from moefuse.integrations._vllm import SWITCH
from moefuse.integrations._vllm._host_memory import share_expert_memory
from moefuse.integrations._vllm._log import warn_if_none_is_served
from moefuse.integrations._vllm._method import serve, served_methods
from moefuse.integrations._vllm._refusals import refusal


def _meet_block(block: Any, name: str, child: Any) -> None:
    """Only the assignment of a runner shows which block it belongs to."""
    if isinstance(child, MoERunner):
        child.routed_experts.served.meet(block, child)


@cache
def install() -> None:
    build_stock, choose_stock = RoutedExperts.__init__, RoutedExperts._get_quant_method
    create_stock = BaseModelLoader.create_model

    @wraps(choose_stock)
    def choose(layer: Any, prefix: str, quant_config: Any, moe_config: Any) -> Any:
        # vLLM need not have a kernel of its own for this format on this device.
        with skip_checkpoint_backend_selection():
            method = choose_stock(layer, prefix, quant_config, moe_config)
        serve(method, layer)
        vars(layer)["served"] = method  # LoRA wraps `quant_method`.
        return method

    @wraps(build_stock)
    def build(layer: Any, layer_name: str, *arguments: Any, **options: Any) -> None:
        # A model that chooses its own method has maths that the layer's config does not show.
        if type(layer)._get_quant_method is not choose:
            raise refusal(layer_name, type(layer).__name__)
        build_stock(layer, layer_name, *arguments, **options)

    @wraps(create_stock)
    def create_model(loader: Any, vllm_config: Any, *arguments: Any, **options: Any) -> Any:
        model = create_stock(loader, vllm_config, *arguments, **options)
        methods = served_methods(vllm_config)
        warn_if_none_is_served(methods, model)
        share_expert_memory(methods)
        return model

    def get_expert_weights(self: Any) -> Any:
        """What load balancing moves."""
        return [rows for each in self.served.rows.tensors() for rows in each.values()]

    RoutedExperts.__init__, RoutedExperts._get_quant_method = build, choose
    RoutedExperts.get_expert_weights = get_expert_weights
    BaseModelLoader.create_model = create_model
    register_module_module_registration_hook(_meet_block)
    # vLLM then accepts these names, and keys its cache of compiled graphs by their values.
    for name in (SWITCH, *VARIABLES):
        envs.environment_variables.setdefault(name, partial(os.getenv, name))
