"""Takes over the method that vLLM chooses for a layer's routed experts.

The method keeps its own `create_weights`, so vLLM's loaders work as ever. The reductions between
ranks stay with vLLM too.
"""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, UnquantizedFusedMoEMethod

from moefuse._activation import Activation
from moefuse._layer import MoE
from moefuse._layer_state import reload_shared
from moefuse._router import Routes
from moefuse.checkpoints._budget import Demand
from moefuse.checkpoints._experts import Share, Source
from moefuse.integrations._engines._rows import Rows
from moefuse.integrations._engines._settings import (
    ACT_FORMAT,
    ALLOW_REQUANTIZE,
    Settings,
    read_settings,
)
from moefuse.integrations._engines._weights import Stacks, expert_parameters, is_read
from moefuse.integrations._vllm._dialects import Dialect, find_dialect
from moefuse.integrations._vllm._fusion import Fusion
from moefuse.integrations._vllm._host_memory import stage_on_host
from moefuse.integrations._vllm._log import log_when_all_are_loaded
from moefuse.integrations._vllm._modular import call_kernel, make_kernel, needs_kernel
from moefuse.integrations._vllm._refusals import refusal, refuse_engine_options
from moefuse.integrations._vllm._shards import load_whole_groups

_PLAIN_ACTIVATIONS = {
    "gelu": "geglu",
    "gelu_tanh": "geglu_tanh",
    "silu_no_mul": "silu",
    "gelu_no_mul": "gelu",
    "relu2_no_mul": "relu2",
}


def translate_activation(moe: Any) -> Activation:
    name, limit = moe.activation.value, moe.swiglu_limit
    if name == "swigluoai":
        return Activation("swiglu", alpha=1.702, beta=1.0, limit=7.0 if limit is None else limit)
    if name in ("silu", "swigluoai_uninterleave"):
        return Activation("swiglu", alpha=moe.swiglu_alpha, beta=moe.swiglu_beta, limit=limit)
    if name == "swiglustep":
        return Activation("swiglu_step", limit=limit)
    if name == "situ" and (moe.activation_situ_linear_beta or 0) > 0:
        alpha, beta = moe.activation_situ_beta, moe.activation_situ_linear_beta
        return Activation("situ", alpha=alpha, beta=beta)
    if name in _PLAIN_ACTIVATIONS:
        return Activation(_PLAIN_ACTIVATIONS[name])
    raise NotImplementedError(f"the activation {name}" + " without linear_beta" * (name == "situ"))


def _allow_dummies(parameters: Mapping[str, Any]) -> None:
    """vLLM's dummy values may be negative, and a whole matrix's scale must not be."""
    for name, parameter in parameters.items():
        if "scale" in name and parameter.dtype == torch.float32 and parameter.ndim <= 2:
            parameter.dummy_weight_value = 1.0


class ServedByMoefuse(FusedMoEMethodBase):
    """Overrides everything in one of vLLM's methods that depends on its choice of kernel."""

    accepts_quantized_input = False
    supports_eplb = True
    supports_pre_processed_weights = False
    skip_forward_padding = False
    has_unpadded_output = False

    moe: Any
    moe_kernel: Any  # None unless a transport or LoRA needs one.
    name: str
    dialect: Dialect
    activation: Activation
    settings: Settings
    act_format: str
    slices: list[range]  # Of the local experts.
    layers: list[MoE]  # One for each slice. Calls take them from `bound_layers`.
    loaded_names: list[str]  # Of the parameters that are packed.
    rows: Rows | None = None  # None if the experts are in host memory. Then:
    demand: Demand
    resident: int | None = None
    is_cut_by_groups = False
    fusion: Fusion
    has_met_block: bool
    config: Any

    @property
    def is_monolithic(self) -> bool:
        return self.fusion.router is not None

    @property
    def topk_indices_dtype(self) -> torch.dtype:
        kernel = self.moe_kernel
        return (kernel and kernel.prepare_finalize.topk_indices_dtype()) or torch.int32

    @property
    def _interleaved(self) -> bool:
        return bool(self.moe.activation.value == "swigluoai")

    def maybe_roundup_sizes(
        self,
        hidden_size: int,
        intermediate_size_per_partition: int,
        act_dtype: torch.dtype,
        moe_parallel_config: Any,
    ) -> tuple[int, int]:
        """Each rank has room for whole scale groups."""
        moe, group = self.moe, self.dialect.group
        hidden, width = FusedMoEMethodBase.maybe_roundup_sizes(
            self, hidden_size, intermediate_size_per_partition, act_dtype, moe_parallel_config
        )
        # gpt-oss's MXFP4 loader always does so.
        is_gpt_oss = self._interleaved and "mxfp4" in getattr(self, "weight_dtype", "")
        if width % group and moe.tp_size > 1 and not is_gpt_oss:
            if self._interleaved:  # The model cuts these itself.
                raise refusal(
                    self.name,
                    f"{moe.tp_size} ranks that cut scale groups of {group} in gpt-oss's layout",
                    "add --enable-expert-parallel",
                )
            self.is_cut_by_groups = True
        return hidden, width + -width % group

    def _stacks(self, tensors: Mapping[str, torch.Tensor]) -> Stacks:
        moe, width = self.moe, self.moe.intermediate_size_per_partition
        if self.is_cut_by_groups:
            filled = min(max(moe.intermediate_size - moe.tp_rank * width, 0), width)
        else:
            filled = width if self._interleaved else moe.intermediate_size_per_partition_unpadded
        order: Any = "interleaved" if self._interleaved else "gate_first"
        read, axis = self.dialect.read, self.dialect.output_axis
        gate_up = order if moe.is_act_and_mul else None
        return Stacks(self.name, tensors, read, moe.hidden_dim, width, gate_up, axis, filled)

    def _build(self, layer: Any, make: Callable[..., Any], **options: Any) -> Any:
        """`make` takes a MoE's options."""
        try:
            return make(
                **options,
                activation=self.activation,
                weight_on_input=layer.apply_router_weight_on_input,
                act_format=self.act_format,
                allow_requantize=self.settings.allow_requantize,
                slice_tokens=self.settings.slice_tokens,
                chunk_table=self.settings.chunk_table,
                batch_invariant=bool(envs.VLLM_BATCH_INVARIANT),
            )
        except (ValueError, NotImplementedError) as error:
            hint = (
                f". In vLLM, {ACT_FORMAT} sets act_format and {ALLOW_REQUANTIZE}=1 sets "
                "allow_requantize"
            )
            raise type(error)(
                f"{self.name}: {error}{hint * (self.act_format == 'adaptive')}"
            ) from error

    def create_weights(self, layer: Any, *arguments: Any, **options: Any) -> None:
        """A layer of one expert shows how large the rows are, and refuses what cannot run."""
        is_on_host = self.settings.expert_memory is not None
        with torch.device("cpu") if is_on_host else nullcontext():
            super().create_weights(layer, *arguments, **options)
        if self.is_cut_by_groups:
            load_whole_groups(layer, self)
        found = expert_parameters(layer).items()
        parameters = {name: each for name, each in found if is_read(name) and each.numel()}
        self.loaded_names = list(parameters)
        device = torch.device(self.moe.device)
        ones = {
            name: torch.ones(1, *each.shape[1:], device=device).to(each.dtype)
            for name, each in parameters.items()
        }
        sample = self._build(layer, self._stacks(ones).source(range(1), device).build).layer
        row_bytes = {name: rows.shape[1] for name, rows in sample.expert_tensors().items()}
        if is_on_host:
            stage_on_host(parameters.values())
            sizes = self.moe.num_local_experts, sum(row_bytes.values()), self.moe.experts_per_token
            self.demand, self.requires_device_loading = Demand(*sizes), False
        else:
            self.rows = Rows(parameters, row_bytes, [len(held) for held in self.slices])
        _allow_dummies(parameters)
        for parameter in parameters.values():  # What a loader skips must not be left as rows.
            vars(parameter)["fill_on_reload"] = True

    def meet(self, block: Any, runner: Any) -> None:
        if self.has_met_block:
            return
        self.has_met_block = True
        self.fusion = Fusion.take_from(block, runner, len(self.slices) == 1)
        if self.fusion.shared is not None:
            _allow_dummies(dict(self.fusion.shared.named_parameters()))
            # vLLM calls this after each load, once all the model's modules have their weights.
            runner.process_weights_after_loading = self._refresh_shared

    def _refresh_shared(self) -> None:
        shared = self.fusion.build_shared(self.name, self.act_format)
        assert shared is not None
        reload_shared(self.layers[0], shared)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        """Packs the experts, in place of what was loaded. After a reload, no address changes."""
        parameters = {name: getattr(layer, name) for name in self.loaded_names}
        if all(each.ndim == 1 for each in parameters.values()):
            return  # Nothing was loaded since the last call.
        is_first, device = not self.layers, torch.device(self.moe.device)
        sources = [self._stacks(parameters).source(held, device) for held in self.slices]
        if self.rows is None:
            self._pack_apart(layer, *sources)
            for each in parameters.values():
                each.data = each.data.new_empty(0, device=device)
        else:
            copies = [source.stacked() for source in sources]
            for holder in self.rows.take_over(parameters):
                vars(holder).pop("_vllm_is_uva_offloaded", None)  # So vLLM offloads it again.
            self._pack_into(layer, self.rows, copies)
        if is_first:
            if needs_kernel(self.moe):
                self.moe_kernel = make_kernel(self, layer)
            log_when_all_are_loaded(served_methods(self.config))

    def _block_options(self, layer: Any, held: range) -> dict[str, Any]:
        self.fusion.settle()
        return {
            "expert_map": self._expert_map(layer, held),
            "router": self.fusion.build_router(),
            "shared": self.fusion.build_shared(self.name, self.act_format),
        }

    def _pack_into(self, layer: Any, rows: Rows, copies: list[dict[str, Any]]) -> None:
        if self.layers:
            for each, weights in zip(self.bound_layers(layer), copies, strict=True):
                each.load_weights(**weights)
            return
        for held, weights, tensors in zip(self.slices, copies, rows.tensors(), strict=True):
            options = self._block_options(layer, held)
            self.layers.append(
                self._build(layer, MoE, **weights, **options, expert_tensors=tensors)
            )
        rows.follow(self.layers)

    def _pack_apart(self, layer: Any, source: Source) -> None:
        """Into the layer's own memory. At first the experts pass through the GPU one at a time."""
        if self.layers:
            self.layers[0].load_weights(**source.stacked())
            return
        options = self._block_options(layer, *self.slices) | {"resident_experts": self.resident}
        self.layers.append(self._build(layer, source.build, **options).layer)

    def _expert_map(self, layer: Any, held: range) -> list[int] | None:
        if layer.expert_map is None and len(self.slices) == 1:
            return None
        theirs = layer.expert_map
        slots = range(layer.local_num_experts) if theirs is None else theirs.tolist()
        return [slot - held.start if slot in held else -1 for slot in slots]

    def bound_layers(self, layer: Any) -> list[MoE]:
        """Offloading moves the rows after they are packed."""
        # Dynamo comes here only on a CPU, where nothing is offloaded.
        if self.rows is not None and not torch.compiler.is_compiling():
            self.rows.follow(self.layers)
        return self.layers

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: object = None,
        shared_experts_input: object = None,
    ) -> torch.Tensor:
        """This rank's part of the sum. Any shared expert that the runner has kept, it calls."""
        routes = Routes(topk_ids, topk_weights)
        if self.moe_kernel is not None:
            return call_kernel(
                self.moe_kernel, layer, x, routes, shared_experts, shared_experts_input
            )
        first, *others = self.bound_layers(layer)
        if not others:
            return first(x, routes)
        wide = x.float()  # So that the slices add up in FP32.
        return sum((each(wide, routes) for each in others), first(wide, routes)).to(x.dtype)

    def apply_monolithic(
        self,
        layer: Any,
        x: torch.Tensor,
        router_logits: torch.Tensor,
        input_ids: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Where the layer has the gate, `router_logits` is only a placeholder."""
        (block,) = self.bound_layers(layer)
        logits = router_logits if self.fusion.gate is None else None
        is_hash = block.router is not None and block.router.table is not None
        return block(x, logits, input_ids=input_ids if is_hash else None)


@cache
def _served_class(stock: type) -> type:
    # vLLM's weight loader branches on the name of the class.
    return type(stock.__name__, (ServedByMoefuse, stock), {})


def served_methods(config: Any) -> list[Any]:
    """Of all the layers that this process has built for that engine."""
    layers = config.compilation_config.static_forward_context.values()
    return [each.routed_experts.served for each in layers if hasattr(each, "routed_experts")]


def serve(method: Any, layer: Any) -> None:
    """Makes vLLM's method one that moefuse serves, or raises."""
    moe, name, settings = layer.moe_config, layer.layer_name, read_settings()
    refuse_engine_options(name, layer, moe, settings)
    try:
        dialect, activation = find_dialect(method), translate_activation(moe)
    except NotImplementedError as error:
        raise refusal(name, error) from None
    is_left_out = layer.quant_config is not None and isinstance(method, UnquantizedFusedMoEMethod)
    count = settings.count_slices(moe.num_local_experts)
    stock: type = type(method)
    method.__class__ = _served_class(stock)
    vars(method).update(
        name=name,
        dialect=dialect,
        activation=activation,
        settings=settings,
        act_format="auto" if is_left_out else settings.act_format,
        slices=[Share(index, count).of(moe.num_local_experts) for index in range(count)],
        layers=[],
        fusion=Fusion(),
        has_met_block=False,
        config=get_current_vllm_config(),
        experts_cls=ServedByMoefuse,  # vLLM's log gives this as the kernel's name.
    )
