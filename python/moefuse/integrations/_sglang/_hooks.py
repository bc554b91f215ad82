"""Gives each of SGLang's expert layers the plugin's method, or stops the engine."""

import logging
from collections import Counter
from functools import cache, wraps
from typing import Any
from unittest.mock import patch

import torch
from sglang.srt.arg_groups.overrides import resolving_view
from sglang.srt.layers.moe import MoeRunnerBackend, get_moe_a2a_backend
from sglang.srt.layers.moe.ep_moe.layer import DeepEPMoE
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.quantization import modelopt_quant
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.runtime_context import get_parallel

from moefuse.integrations._sglang import refusal
from moefuse.integrations._sglang._activations import translate_activation
from moefuse.integrations._sglang._dialects import find_dialect
from moefuse.integrations._sglang._method import NO_UPDATES, ServedByMoefuse, name_of
from moefuse.integrations._sglang._options import check_options

_logger = logging.getLogger("sglang.moefuse")
# A layer works these out from the kernels that it expects to run.
_FIXED = {
    "deprecate_flag": True,  # DeepEPMoE calls its method only then.
    "should_fuse_routed_scaling_factor_in_topk": False,  # As for SGLang's Triton runner.
}
# The MoE blocks that multiply by routed_scaling_factor themselves. With standard dispatch on a GPU
# none does.
_SCALE_WITH_DEEPEP = {"DeepseekV2MoE", "Glm4MoeSparseMoeBlock", "Glm4MoeLiteSparseMoeBlock"}
_SCALE_ON_CPU = _SCALE_WITH_DEEPEP | {"MiniCPM5Moe"}


@cache
def _served_class(stock: type) -> type:
    # SGLang's weight loader branches on the name of the class.
    return type(stock.__name__, (ServedByMoefuse, stock), {})


def _take_over(layer: Any, method: Any) -> None:
    config = layer.moe_runner_config
    factor = config.routed_scaling_factor
    factor = 1.0 if factor is None else factor
    on_input = "routing weights on the experts' input"
    refused = {
        # A subclass has maths that the layer's config does not show.
        type(layer).__name__: type(layer) not in (FusedMoE, DeepEPMoE),
        "experts whose outputs are not summed (no_combine)": config.no_combine,
        f"{on_input} with DeepEP": config.apply_router_weight_on_input
        and get_moe_a2a_backend().is_deepep(),
        f"{on_input} with a scaling factor": config.apply_router_weight_on_input and factor != 1,
    }
    try:
        for what, is_so in refused.items():
            if is_so:
                raise NotImplementedError(what)
        dialect, activation = find_dialect(method, layer), translate_activation(config)
    except NotImplementedError as error:
        raise refusal(error, name_of(layer)) from None
    stock: type = type(method)
    method.__class__ = _served_class(stock)
    method.dialect, method.activation, method.experts = dialect, activation, None
    method.routed_scale = factor
    layer._derived_weight_cache_error = NO_UPDATES  # SGLang's answer to a request for one.


def _settle_scaling(block: torch.nn.Module, layer: Any) -> None:
    """The factor must be applied once, and only the block's class says whether the block does."""
    method, names = layer.quant_method, {each.__name__ for each in type(block).__mro__}
    if get_moe_a2a_backend().is_deepep():
        if method.routed_scale != 1 and not names & _SCALE_WITH_DEEPEP:
            what = f"DeepEP with the routed_scaling_factor of {type(block).__name__}"
            raise refusal(what, name_of(layer))
    elif method.experts.device.type == "cpu" and names & _SCALE_ON_CPU:
        method.routed_scale = 1.0


def _finish_model(runner: Any) -> None:
    kinds: Counter[str] = Counter()
    for block in runner.model.modules():
        for layer in block.children():
            if not isinstance(layer, FusedMoE):
                continue
            if (experts := layer.quant_method.experts) is None:
                raise refusal("a loader that does not finish the experts' weights", name_of(layer))
            _settle_scaling(block, layer)
            plan = experts.plan(1, layer.top_k)
            kind = f"{plan.w1_format} experts with {experts.act_format} activations"
            shared = ", shared experts included" if layer.num_fused_shared_experts else ""
            kinds[f"{kind} on its {plan.backend} back end{shared}"] += 1
    # A draft model or a stage of a pipeline may well be dense.
    if not kinds and not runner.is_draft_worker and get_parallel().pp_size == 1:
        raise refusal(f"{type(runner.model).__name__}, which has no FusedMoE layer")
    for kind, count in kinds.items():
        _logger.info("moefuse serves %d layer%s of %s.", count, "s" * (count > 1), kind)


def install() -> None:
    nvfp4 = modelopt_quant.ModelOptNvFp4FusedMoEMethod
    set_stock, load_stock, build_stock = (
        FusedMoE.__setattr__,
        ModelRunner.load_model,
        nvfp4.__init__,
    )

    def set_attribute(layer: Any, name: str, value: Any) -> None:
        """No hook lies between a layer's choice of method and that method's making of weights."""
        if name == "quant_method" and value is not None:
            _take_over(layer, value)
        set_stock(layer, name, _FIXED.get(name, value))

    @wraps(load_stock)
    def load_model(runner: Any) -> None:
        # They may have been resolved before SGLang loaded its plugins.
        check_options(resolving_view(runner.server_args))
        load_stock(runner)
        _finish_model(runner)

    @wraps(build_stock)
    def build_nvfp4(*arguments: Any, **options: Any) -> None:
        # For Marlin it accepts any device, and loads the weights as they are stored.
        with patch.object(
            modelopt_quant, "get_moe_runner_backend", lambda: MoeRunnerBackend.MARLIN
        ):
            build_stock(*arguments, **options)

    FusedMoE.__setattr__, ModelRunner.load_model = set_attribute, load_model
    nvfp4.__init__ = build_nvfp4
