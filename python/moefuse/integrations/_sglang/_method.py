"""The method that runs a layer's routed experts, mixed into the one that SGLang chose.

That one keeps its own `create_weights`, so SGLang's loaders work as ever. Routing, separate
shared experts and all communication between ranks stay with SGLang too.
"""

from typing import Any

import torch
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.moe import get_moe_a2a_backend
from sglang.srt.layers.moe.token_dispatcher import (
    DeepEPLLCombineInput,
    DeepEPNormalCombineInput,
    StandardCombineInput,
)
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.runtime_context import get_exec, get_model

from moefuse._activation import Activation
from moefuse._layer import MoE
from moefuse._quantized import QuantizedTensor
from moefuse._router import Routes
from moefuse.integrations._engines._settings import ACT_FORMAT, ALLOW_REQUANTIZE, read_settings
from moefuse.integrations._engines._weights import expert_parameters, read_plain
from moefuse.integrations._sglang import refusal
from moefuse.integrations._sglang._dialects import Dialect, fp8_step
from moefuse.integrations._sglang._loading import mark_unloaded, require_loaded, settle_dummy_scales

NO_UPDATES = "the moefuse plugin cannot update the weights of a running engine; restart it"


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
        mark_unloaded(layer, self.dialect.loaded(layer))

    def get_moe_runner_backend(self, layer: Any) -> None:
        """None asks for routes, and not logits, with this rank's own ids."""
        return None

    def get_moe_routing_method_type(self, layer: Any, requested_method: Any) -> Any:
        return requested_method

    def restore_weights_before_loading(self, layer: Any) -> None:
        raise NotImplementedError(NO_UPDATES)

    def process_weights_after_loading(self, layer: Any) -> None:
        """Packs the experts, and leaves their rows as the layer's only weights.

        Load balancing copies the rows of every parameter that has one for each expert.
        """
        if self.experts is not None:
            raise NotImplementedError(NO_UPDATES)
        if get_model().load_format == "dummy":
            settle_dummy_scales(self.dialect.loaded(layer))
        else:
            require_loaded(layer, self.dialect.loaded(layer), name_of(layer))
        self.experts = self._build(layer)
        for name, parameter in expert_parameters(layer).items():
            setattr(layer, name, torch.nn.Parameter(parameter.new_empty(0), requires_grad=False))
        for name, rows in self.experts.expert_tensors().items():
            setattr(layer, f"moefuse_{name}", torch.nn.Parameter(rows, requires_grad=False))
        if get_moe_a2a_backend().is_deepep():
            self._choose_transport_format(layer, self.experts)

    def _build(self, layer: Any) -> MoE:
        config, settings = layer.moe_runner_config, read_settings()
        # The MXFP4 method pads the width with zeros.
        padded = getattr(self, "intermediate_size_per_partition", None)
        width = padded or layer.intermediate_size_per_partition
        stacks = self.dialect.stacks(layer, name_of(layer), width)
        is_left_out = layer.quant_config is not None and self.dialect.read is read_plain
        source = stacks.source(range(layer.num_local_experts), next(layer.parameters()).device)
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
            raise type(error)(f"{name_of(layer)}: {error}{hint}") from error

    def _choose_transport_format(self, layer: Any, experts: MoE) -> None:
        """DeepEP sends FP8 only to experts that would round x to it anyway."""
        # On Blackwell its scales are packed exponents.
        takes_fp8 = experts.act_format == "fp8_block" and not deep_gemm_wrapper.DEEPGEMM_BLACKWELL
        if get_exec().moe.deepep_dispatcher_output_dtype == "fp8" and not takes_fp8:
            what = f"--deepep-dispatcher-output-dtype fp8 with {experts.act_format} activations"
            raise refusal(what, name_of(layer))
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


def name_of(layer: Any) -> str:
    return str(layer.layer_name or f"the experts of layer {layer.layer_id}")
