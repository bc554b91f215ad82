"""transformers' own whole blocks, on the weights dequantised to BF16."""

from functools import partial
from importlib import import_module
from typing import Any

import torch
from transformers import AutoConfig

from moefuse.bench._peers import Adapter, Forward, transformers_family
from moefuse.bench._peers.transformers_experts import bf16_parameter
from moefuse.bench._problem import Batch, Call, Problem

# Each family's class, and what that calls its shared expert.
_BLOCKS = {
    "qwen3_moe": ("Qwen3MoeSparseMoeBlock", ""),
    "qwen2_moe": ("Qwen2MoeSparseMoeBlock", "shared_expert"),
    "deepseek_v3": ("DeepseekV3MoE", "shared_experts"),
}
# batched_mm copies an expert for each pair.
_MOST_BATCHED_TOKENS = 8


class Peer(Adapter):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        workload, routing = problem.case.workload, problem.case.workload.routing
        self.family = str(transformers_family(workload))
        experts = "n_routed_experts" if self.family == "deepseek_v3" else "num_experts"
        self.config = AutoConfig.for_model(
            self.family,
            hidden_size=workload.hidden,
            num_attention_heads=1,
            num_key_value_heads=1,
            moe_intermediate_size=workload.intermediate,
            num_experts_per_tok=workload.top_k,
            norm_topk_prob=routing.method != "softmax",
            n_group=routing.n_group or 1,
            topk_group=routing.topk_group or 1,
            routed_scaling_factor=routing.scale or 1.0,
            **{experts: workload.experts},
        )
        self.blocks = [self._build(copy) for copy in range(len(problem.copies))]

    def _build(self, copy: int) -> Any:
        problem, (name, shared_name) = self.problem, _BLOCKS[self.family]
        routed, rest = problem.copies[copy], problem.blocks[copy]
        code = import_module(f"transformers.models.{self.family}.modeling_{self.family}")
        with torch.device("meta"):
            block = getattr(code, name)(self.config)
        block.experts.gate_up_proj = bf16_parameter(routed.w1)
        block.experts.down_proj = bf16_parameter(routed.w2)
        block.gate.weight = bf16_parameter(rest.router)
        if self.family == "deepseek_v3" and problem.router:
            bias, zeros = problem.router.bias, torch.zeros(len(rest.router), device=problem.device)
            block.gate.e_score_correction_bias = zeros if bias is None else bias
        if rest.shared:
            mlp = getattr(block, shared_name)
            matrices = (
                *bf16_parameter(rest.shared.w1)[0].chunk(2),
                bf16_parameter(rest.shared.w2)[0],
            )
            for linear, matrix in zip(
                (mlp.gate_proj, mlp.up_proj, mlp.down_proj), matrices, strict=True
            ):
                linear.weight = bf16_parameter(matrix)
        if rest.gate is not None:
            block.shared_expert_gate.weight = bf16_parameter(rest.gate)
        return block

    @torch.no_grad()
    def _run(self, implementation: str, call: Call) -> torch.Tensor:
        self.config._experts_implementation = implementation
        return self.blocks[call.copy](call.x[None])[0]

    def settings(self, batch: Batch) -> dict[str, Forward]:
        names = ["grouped_mm"]
        if self.problem.device.type == "cpu":  # It waits for the device, so no graph can hold it.
            names.append("eager")
        elif batch.tokens <= _MOST_BATCHED_TOKENS:
            names.append("batched_mm")
        return {name: partial(self._run, name) for name in names}
