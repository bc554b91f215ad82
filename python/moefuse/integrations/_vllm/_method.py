"""Takes over the method that vLLM chooses for a layer's routed experts.

The method keeps its own `create_weights`, so vLLM's loaders work as ever. Routing, shared experts
and the reductions between ranks stay with vLLM too.
"""

import os
from functools import cache, partial, wraps
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import (
    FusedMoEMethodBase,
    RoutedExperts,
    UnquantizedFusedMoEMethod,
)
from vllm.model_executor.layers.quantization.online.requantization import (
    skip_checkpoint_backend_selection,
)
from vllm.model_executor.model_loader.reload.direct import direct_reload_enabled

from moefuse._activation import Activation
from moefuse._layer import MoE
from moefuse._router import Routes
from moefuse.checkpoints._dialects import Reader
from moefuse.checkpoints._experts import Share
from moefuse.integrations._engines._settings import (
    ACT_FORMAT,
    ALLOW_REQUANTIZE,
    VARIABLES,
    read_settings,
)
from moefuse.integrations._engines._weights import Stacks, expert_parameters
from moefuse.integrations._vllm import SWITCH
from moefuse.integrations._vllm._dialects import find_reader

_logger = init_logger("vllm.moefuse")
_MX_GROUP = 32
# These hold weights in the layout of whichever kernel saved them.
_KERNEL_LOAD_FORMATS = ("sharded_state", "runai_streamer_sharded")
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


def _refuse_engine_options(layer: Any, moe: Any) -> None:
    """Each of these moves or edits the experts' parameters, or wants another kernel."""
    config, parallel = get_current_vllm_config(), moe.moe_parallel_config
    offload, load_format = config.offload_config, config.load_config.load_format
    options = {
        "LoRA": moe.is_lora_enabled,
        "expert load balancing (EPLB)": parallel.enable_eplb,
        "elastic expert parallelism": config.parallel_config.enable_elastic_ep,
        "sleep mode": getattr(config.model_config, "enable_sleep_mode", False),
        "weight offloading": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
        "direct weight reloads (set VLLM_RELOAD_MODE=layerwise)": direct_reload_enabled(),
        f"--load-format {load_format}": load_format in _KERNEL_LOAD_FORMATS,
        "--monokernel": config.kernel_config.monokernel,
        "fused shared experts": layer.expert_map_manager.num_fused_shared_experts,
        f"--moe-backend {moe.moe_backend}": moe.moe_backend != "auto",
        f"--all2all-backend {parallel.all2all_backend}": parallel.use_all2all_kernels
        and not parallel.use_ag_rs_all2all_kernels,
    }
    for name, is_set in options.items():
        if is_set:
            raise NotImplementedError(name)


class ServedByMoefuse(FusedMoEMethodBase):
    """Overrides everything in one of vLLM's methods that depends on its choice of kernel."""

    is_monolithic = False
    accepts_quantized_input = False
    supports_eplb = False
    supports_pre_processed_weights = False
    skip_forward_padding = False
    has_unpadded_output = False
    topk_indices_dtype = torch.int32

    moe: Any
    reader: Reader
    activation: Activation
    is_left_out: bool  # Whether these are unquantised experts of a quantised model.
    layers: list[MoE]  # One for each slice of the experts.

    def maybe_roundup_sizes(
        self, hidden: int, width: int, *unused: object, **more: object
    ) -> tuple[int, int]:
        # gpt-oss's MXFP4 loader gives each rank whole groups, and leaves the rest zero.
        if self._interleaved and "mxfp4" in getattr(self, "weight_dtype", ""):
            width += -width % _MX_GROUP
        return hidden, width

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    @property
    def _interleaved(self) -> bool:
        return bool(self.moe.activation.value == "swigluoai")

    def process_weights_after_loading(self, layer: Any) -> None:
        """Packs the experts and frees vLLM's copy. After a reload, no address changes."""
        parameters = expert_parameters(layer)
        if not any(parameter.numel() for parameter in parameters.values()):
            return  # Nothing was loaded since the last call.
        device = next(iter(parameters.values())).device
        settings = read_settings()
        count = layer.local_num_experts
        slices = len(self.layers) or settings.count_slices(count)
        slots = range(count) if layer.expert_map is None else layer.expert_map.tolist()
        order: Any = "interleaved" if self._interleaved else "gate_first"
        sizes = self.moe.hidden_dim, self.moe.intermediate_size_per_partition
        gate_up = order if self.moe.is_act_and_mul else None
        stacks = Stacks(layer.layer_name, parameters, self.reader, *sizes, gate_up)
        for index in range(slices):
            held = Share(index, slices).of(count)
            stacked = stacks.source(held, device).stacked()
            if index < len(self.layers):
                self.layers[index].load_weights(**stacked)
                continue
            try:
                built = MoE(
                    **stacked,
                    activation=self.activation,
                    expert_map=[slot - held.start if slot in held else -1 for slot in slots],
                    weight_on_input=layer.apply_router_weight_on_input,
                    act_format="auto" if self.is_left_out else settings.act_format,
                    allow_requantize=settings.allow_requantize,
                    slice_tokens=settings.slice_tokens,
                    chunk_table=settings.chunk_table,
                    batch_invariant=bool(envs.VLLM_BATCH_INVARIANT),
                )
            except (ValueError, NotImplementedError) as error:
                if settings.act_format != "adaptive":
                    raise
                raise type(error)(
                    f"{layer.layer_name}: {error}. In vLLM, {ACT_FORMAT} sets act_format and "
                    f"{ALLOW_REQUANTIZE}=1 sets allow_requantize"
                ) from error
            self.layers.append(built)
        for name, parameter in parameters.items():
            empty = torch.empty(0, dtype=parameter.dtype, device=device)
            setattr(layer, name, torch.nn.Parameter(empty, requires_grad=False))
        plan = self.layers[0].plan(1, self.moe.experts_per_token)
        _logger.info_once(
            "moefuse serves %s experts with %s activations on its %s back end.",
            plan.w1_format,
            self.layers[0].act_format,
            plan.backend,
        )

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: object = None,
        shared_experts_input: object = None,
    ) -> torch.Tensor:
        """This rank's part of the routed sum. vLLM's runner calls the shared experts itself."""
        routes = Routes(topk_ids, topk_weights)
        first, *others = self.layers
        if not others:
            return first(x, routes)
        wide = x.float()  # So that the slices add up in FP32.
        return sum((each(wide, routes) for each in others), first(wide, routes)).to(x.dtype)


@cache
def _served_class(stock: type) -> type:
    # vLLM's weight loader branches on the name of the class.
    return type(stock.__name__, (ServedByMoefuse, stock), {})


def _refusal(prefix: str, what: object) -> NotImplementedError:
    return NotImplementedError(
        f"{prefix}: the moefuse plugin does not support {what}; "
        f"unset {SWITCH} to use vLLM's kernels"
    )


@cache
def install() -> None:
    """vLLM's registry of replacement layers misses subclasses, such as gpt-oss's; this does not."""
    build_stock, choose_stock = RoutedExperts.__init__, RoutedExperts._get_quant_method

    def choose(layer: Any, prefix: str, quant_config: Any, moe_config: Any) -> Any:
        # vLLM need not have a kernel of its own for this format on this device.
        with skip_checkpoint_backend_selection():
            method = choose_stock(layer, prefix, quant_config, moe_config)
        try:
            _refuse_engine_options(layer, moe_config)
            reader, activation = find_reader(method), translate_activation(moe_config)
        except NotImplementedError as error:
            raise _refusal(prefix, error) from None
        stock: type = type(method)
        method.__class__ = _served_class(stock)
        method.reader, method.activation, method.layers = reader, activation, []
        method.is_left_out = quant_config is not None and isinstance(
            method, UnquantizedFusedMoEMethod
        )
        method.experts_cls = ServedByMoefuse  # vLLM's log gives this as the kernel's name.
        return method

    @wraps(build_stock)
    def build(layer: Any, layer_name: str, *arguments: Any, **options: Any) -> None:
        # A model that chooses its own method has maths that the layer's config does not show.
        if type(layer)._get_quant_method is not choose:
            raise _refusal(layer_name, type(layer).__name__)
        build_stock(layer, layer_name, *arguments, **options)

    RoutedExperts.__init__, RoutedExperts._get_quant_method = build, choose
    # vLLM then accepts these names, and keys its cache of compiled graphs by their values.
    for name in (SWITCH, *VARIABLES):
        envs.environment_variables.setdefault(name, partial(os.getenv, name))
