"""The BF16 experts of transformers, which is what a quantised model becomes there on a CPU."""

from functools import partial
from typing import Any

import torch
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts

from moefuse.bench._peers import Adapter, Forward
from moefuse.bench._problem import Batch, Call, Problem


def bf16_parameter(weights: Any) -> torch.nn.Parameter:
    values = weights if isinstance(weights, torch.Tensor) else weights.dequantize(torch.bfloat16)
    return torch.nn.Parameter(values, requires_grad=False)


class Peer(Adapter):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        workload = problem.case.workload
        (weights,) = problem.copies
        self.config = Qwen3MoeConfig(
            hidden_size=workload.hidden,
            moe_intermediate_size=workload.intermediate,
            num_experts=workload.experts,
        )
        with torch.device("meta"):
            self.experts = Qwen3MoeExperts(self.config)
        self.experts.gate_up_proj = bf16_parameter(weights.w1)
        self.experts.down_proj = bf16_parameter(weights.w2)

    @torch.no_grad()
    def _run(self, implementation: str, call: Call) -> torch.Tensor:
        self.config._experts_implementation = implementation
        return self.experts(call.x, call.ids.long(), call.weights.bfloat16())

    def settings(self, batch: Batch) -> dict[str, Forward]:
        return {name: partial(self._run, name) for name in ("eager", "grouped_mm")}
