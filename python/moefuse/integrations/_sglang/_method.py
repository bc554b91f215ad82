"""Takes over the method that SGLang chooses for a layer's routed experts.

The method keeps its own `create_weights`, so SGLang's loaders work as ever. Routing, separate
shared experts and all communication between ranks stay with SGLang too.
"""

import logging
from collections import Counter
from functools import cache, wraps
from typing import Any
from unittest.mock import patch

import torch
from sglang.srt.arg_groups.overrides import resolving_view
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.moe import MoeRunnerBackend, get_moe_a2a_backend
from sglang.srt.layers.moe.ep_moe.layer import DeepEPMoE
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.token_dispatcher import (
    DeepEPLLCombineInput,
    DeepEPNormalCombineInput,
    StandardCombineInput,
)
from sglang.srt.layers.quantization import modelopt_quant
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.runtime_context import get_exec, get_model, get_parallel

from moefuse._activation import Activation
from moefuse._layer import MoE
from moefuse._quantized import QuantizedTensor
from moefuse._router import Routes
from moefuse.integrations._engines._settings import ACT_FORMAT, ALLOW_REQUANTIZE, read_settings
from moefuse.integrations._engines._weights import Stacks, expert_parameters, read_plain
from moefuse.integrations._sglang import refusal
from moefuse.integrations._sglang._activations import row_order, translate_activation
from moefuse.integrations._sglang._dialects import Dialect, find_dialect, fp8_step
from moefuse.integrations._sglang._loading import mark_unloaded, require_loaded, settle_dummy_scales
from moefuse.integrations._sglang._options import check_options

_logger = logging.getLogger("sglang.moefuse")
_NO_UPDATES = "the moefuse plugin cannot update the weights of a running engine; restart it"
# A layer works these out from the kernels that it expects to run.
_FIXED = {
    "deprecate_flag": True,  # DeepEPMoE calls its method only then.
    "should_fuse_routed_scaling_factor_in_topk": False,  # As for SGLang's Triton runner.
}
# The MoE blocks that multiply by routed_scaling_factor themselves. With standard dispatch on a GPU
# none does.
_SCALE_WITH_DEEPEP = {"DeepseekV2MoE", "Glm4MoeSparseMoeBlock", "Glm4MoeLiteSparseMoeBlock"}
_SCALE_ON_CPU = _SCALE_WITH_DEEPEP | {"MiniCPM5Moe"}


class ServedByMoefuse(FusedMoEMethodBase):
    """Overrides everything in one of SGLang's methods that depends on its choice of kernel."""

    load_up_proj_weight_first = False

    dialect: Dialect
    activation: Activation
    experts: MoE | None  # Once the weights are loaded.
    routed_scale: float

    def _tp_weight_block_sizes(self, *, layer: Any, **sizes: int) -> tuple[Any, None]:
        method: Any = self
        if not method.block_quant or method.use_mxfp8 or method.is_fp4_expert:
            return method.weight_block_size, None
        return [fp8_step(layer)] * 2, None

    def _supports_blockwise_fp8_tail(self, layer: Any) -> bool:
        return False

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        """This follows `create_weights`."""
        self.moe_runner_config, self.runner = moe_runner_config, None
        self.load_up_proj_weight_first = False  # A scheme may have set it.
        self.dialect.prepare(layer)
        mark_unloaded(layer)

    def get_moe_runner_backend(self, layer: Any) -> None:
        """None asks for routes, and not logits, with this rank's own ids."""
        return None

    def get_moe_routing_method_type(self, layer: Any, requested_method: Any) -> Any:
        return requested_method

    def restore_weights_before_loading(self, layer: Any) -> None:
        raise NotImplementedError(_NO_UPDATES)

    def process_weights_after_loading(self, layer: Any) -> None:
        """Packs the experts, and leaves their rows as the layer's only weights.

        Load balancing copies the rows of every parameter that has one for each expert.
        """
        if self.experts is not None:
            raise NotImplementedError(_NO_UPDATES)
        if get_model().load_format == "dummy":
            settle_dummy_scales(layer)
        else:
            require_loaded(layer, _name(layer))
        parameters = expert_parameters(layer)
        self.experts = self._build(layer, parameters)
        for name, parameter in parameters.items():
            setattr(layer, name, torch.nn.Parameter(parameter.new_empty(0), requires_grad=False))
        for name, rows in self.experts.expert_tensors().items():
            setattr(layer, f"moefuse_{name}", torch.nn.Parameter(rows, requires_grad=False))
        if get_moe_a2a_backend().is_deepep():
            self._choose_transport_format(layer, self.experts)

    def _build(self, layer: Any, parameters: dict[str, torch.nn.Parameter]) -> MoE:
        config, settings = layer.moe_runner_config, read_settings()
        tensors = {}
        for name, parameter in parameters.items():
            role = name.partition("_")[2]
            if role not in self.dialect.unused:
                restore = self.dialect.restore.get(role, torch.Tensor.detach)
                tensors[name.replace("weight_bias", "bias")] = restore(parameter.data)
        # The MXFP4 method pads the width with zeros.
        padded = getattr(self, "intermediate_size_per_partition", None)
        width = padded or layer.intermediate_size_per_partition
        layout = layer.hidden_size, width, row_order(config), self.dialect.output_axis
        stacks = Stacks(_name(layer), tensors, self.dialect.read, *layout)
        is_left_out = layer.quant_config is not None and self.dialect.read is read_plain
        source = stacks.source(range(layer.num_local_experts), next(iter(tensors.values())).device)
        try:
            return source.build(
                activation=self.activation,
                weight_on_input=config.apply_router_weight_on_input,
                act_format="auto" if is_left_out else settings.act_format,
                allow_requantize=settings.allow_requantize,
                batch_invariant=get_exec().deterministic.enable_deterministic_inference,
            ).layer  # type: ignore[return-value]
        except (ValueError, NotImplementedError) as error:
            hint = f". In SGLang, {ACT_FORMAT} sets act_format and {ALLOW_REQUANTIZE}=1 sets "
            hint = f"{hint}allow_requantize" * (settings.act_format == "adaptive")
            raise type(error)(f"{_name(layer)}: {error}{hint}") from error

    def _choose_transport_format(self, layer: Any, experts: MoE) -> None:
        """DeepEP sends FP8 only to experts that would round x to it anyway."""
        # On Blackwell its scales are packed exponents.
        takes_fp8 = experts.act_format == "fp8_block" and not deep_gemm_wrapper.DEEPGEMM_BLACKWELL
        if get_exec().moe.deepep_dispatcher_output_dtype == "fp8" and not takes_fp8:
            what = f"--deepep-dispatcher-output-dtype fp8 with {experts.act_format} activations"
            raise refusal(what, _name(layer))
        layer.dispatcher.set_quant_config({"dispatcher_output_dtype": ("bf16", "fp8")[takes_fp8]})

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        sent, experts = dispatch_output, self.experts
        assert experts is not None
        x = sent.hidden_states
        if sent.hidden_states_scale is not None:
            x = QuantizedTensor("fp8_block", x, sent.hidden_states_scale)
        if sent.format.is_deepep_ll():
            y = experts.batched(x, sent.masked_m, expected_rows=sent.expected_m)
            return DeepEPLLCombineInput(y, sent.topk_ids, sent.topk_weights)
        if sent.format.is_deepep_normal():
            y = experts(x, Routes(sent.topk_ids, sent.topk_weights))
            return DeepEPNormalCombineInput(y, sent.topk_ids, sent.topk_weights)
        weights = sent.topk_output.topk_weights
        if self.routed_scale != 1:
            weights = weights * self.routed_scale
        return StandardCombineInput(experts(x, Routes(sent.topk_output.topk_ids, weights)))


def _name(layer: Any) -> str:
    return str(layer.layer_name or f"the experts of layer {layer.layer_id}")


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
        raise refusal(error, _name(layer)) from None
    method.__class__ = _served_class(type(method))
    method.dialect, method.activation, method.experts = dialect, activation, None
    method.routed_scale = factor
    layer._derived_weight_cache_error = _NO_UPDATES  # SGLang's answer to a request for one.


def _settle_scaling(block: torch.nn.Module, layer: Any) -> None:
    """The factor must be applied once, and only the block's class says whether the block does."""
    method, names = layer.quant_method, {each.__name__ for each in type(block).__mro__}
    if get_moe_a2a_backend().is_deepep():
        if method.routed_scale != 1 and not names & _SCALE_WITH_DEEPEP:
            what = f"DeepEP with the routed_scaling_factor of {type(block).__name__}"
            raise refusal(what, _name(layer))
    elif method.experts.device.type == "cpu" and names & _SCALE_ON_CPU:
        method.routed_scale = 1.0


def _finish_model(runner: Any) -> None:
    kinds: Counter[str] = Counter()
    for block in runner.model.modules():
        for layer in block.children():
            if not isinstance(layer, FusedMoE):
                continue
            if (experts := layer.quant_method.experts) is None:
                raise refusal("a loader that does not finish the experts' weights", _name(layer))
            _settle_scaling(block, layer)
            plan = experts.plan(1, layer.top_k)
            kind = f"{plan.w1_format} experts with {experts.act_format} activations"
            kinds[f"{kind} on its {plan.backend} back end"] += 1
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
