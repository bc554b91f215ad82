"""vLLM's LoRA on the packed experts, with the layer's own adapters and kernels.

vLLM still reads the adapters, cuts them for this rank, and gives each a slot.
"""

from copy import copy
from functools import cache
from typing import Any

import torch

from moefuse._adapters import MAX_RANK
from moefuse.integrations._vllm._refusals import refusal


def adapter_ids(context: Any, tokens: int) -> torch.Tensor | None:
    """Each token's slot or -1, or None if no token has an adapter."""
    if context is None:
        return None
    if context.local_token_lora_mapping is not None:  # Gathered from all ranks.
        return context.local_token_lora_mapping
    wrapper = context.punica_wrapper
    if wrapper.device.type == "cpu":
        return wrapper.token_lora_indices.int()
    # vLLM's own kernels skip on this flag too, so it is clear in any graph that serves adapters.
    meta = wrapper.token_mapping_meta
    return None if meta.no_lora_flag_cpu.item() else meta.token_lora_mapping[:tokens]


class _HeldByMoefuse:
    """For vLLM's two wrappers of an MoE layer. Their stacks keep only their shapes."""

    stock: Any
    device: torch.device
    moe_config: Any
    expert_lora_slot_rank: int
    w13_lora_a_stacked: tuple[torch.Tensor, ...]

    def __init__(self, runner: Any) -> None:
        method = runner._quant_method
        self.stock.__init__(self, runner)
        del runner.routed_experts.quant_method  # vLLM's replacement would read the packed weights.
        runner._replace_quant_method(method)
        self._name = method.name
        (self._layer,) = method.layers

    def create_lora_weights(self, slots: int, config: Any, model_config: Any = None) -> None:
        self._configs = config, model_config
        self.device = torch.device("meta")
        self.stock.create_lora_weights(self, slots, config, model_config)
        self.device = self._layer.device
        rank, parts = self.expert_lora_slot_rank, len(self.w13_lora_a_stacked)
        if parts * rank > MAX_RANK:
            raise refusal(
                self._name,
                f"adapters of rank {rank} on these experts",
                f"set --max-expert-lora-rank {MAX_RANK // parts}",
            )
        self._layer.reserve_adapters(slots, (parts * rank, rank))

    def reset_lora(self, index: int) -> None:
        self._layer.load_adapter(index)

    def set_lora(self, index: int, lora_a: Any, lora_b: Any) -> None:
        one = object.__new__(self.stock)  # vLLM's own wrapper, with one real slot.
        vars(one).update(vars(self), moe_config=copy(self.moe_config))
        # It then cuts the adapter where the weights were cut, after whole scale groups.
        one.moe_config.intermediate_size_per_partition_unpadded = None
        one.create_lora_weights(1, *self._configs)
        one.set_lora(0, lora_a, lora_b)
        experts, width = self._layer.local_experts, self._layer.intermediate_size

        def of_experts(stacks: tuple[torch.Tensor, ...]) -> list[torch.Tensor]:
            return [each[0].expand(experts, -1, -1) for each in stacks]  # Some are shared.

        w1_a = torch.cat(of_experts(one.w13_lora_a_stacked), dim=1)
        (w2_a,), (w2_b,) = of_experts(one.w2_lora_a_stacked), of_experts(one.w2_lora_b_stacked)
        pad = torch.nn.functional.pad  # The layer may be wider than vLLM's.
        halves = self._gate_and_up(of_experts(one.w13_lora_b_stacked))
        w1_b = torch.cat([pad(half, (0, 0, 0, width - half.shape[1])) for half in halves], dim=1)
        w2_a = pad(w2_a, (0, width - w2_a.shape[2]))
        self._layer.load_adapter(index, w1=(w1_a, w1_b), w2=(w2_a, w2_b))

    def _gate_and_up(self, parts: list[torch.Tensor]) -> list[torch.Tensor]:
        """B's rows for each, with a column for every row of the joined A."""
        if len(parts) == 2:
            gate, up = parts
            zeros = torch.zeros_like(gate)
            return [torch.cat([gate, zeros], dim=2), torch.cat([zeros, up], dim=2)]
        (joined,) = parts
        if not self.moe_config.is_act_and_mul:
            return [joined[:, : self.moe_config.intermediate_size_per_partition]]
        if self.moe_config.activation.value == "swigluoai":
            return [joined[:, 0::2], joined[:, 1::2]]
        return list(joined.chunk(2, dim=1))


@cache
def install() -> None:
    from vllm.lora import utils

    # vLLM branches on the names of these classes.
    utils._all_lora_classes = tuple(
        type(stock.__name__, (_HeldByMoefuse, stock), {"stock": stock})
        if stock in (utils.FusedMoEWithLoRA, utils.FusedMoE3DWithLoRA)
        else stock
        for stock in utils._all_lora_classes
    )
