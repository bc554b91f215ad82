"""moefuse's own layer under test."""

from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

import moefuse as mf
from moefuse.bench._problem import Batch, Call, Problem
from moefuse.bench._reference import static_scales, tolerance
from moefuse.bench._timing import Effort, Round
from moefuse.bench._weights import Weights
from moefuse.bench._workloads import Case


@dataclass(frozen=True)
class Measurement:
    """One call's time, which counts only if `ok`. `error` is that of Batch.error."""

    median_us: float
    std_us: float
    error: float
    ok: bool
    cuda_graph: bool


def measure(batch: Batch, calls: Round, effort: Effort, slack: float = 1.0) -> Measurement:
    """Times the calls, then checks what the timed calls wrote."""
    timing = calls.time(effort)
    error = batch.error(calls.outputs)
    ok = error <= slack * tolerance(batch.problem.case.act_format)
    return Measurement(timing.median_us, timing.std_us, error, ok, calls.captured)


def describe_tactic(tactic: mf.Tactic) -> str:
    return " ".join(f"{name}={value}" for name, value in tactic._asdict().items())


class Bench:
    """A case's layer, built once, to be timed at any token counts."""

    def __init__(self, case: Case) -> None:
        self.problem = Problem(case)
        self.layers = [self._build(weights) for weights in self.problem.copies]
        self.layer = self.layers[0]
        if case.quantized_input and self.layer.act_format == "bf16":
            raise ValueError("x cannot be quantised: the layer runs with bf16 activations here")
        self.problem.case = replace(
            case, act_format=self.layer.act_format, backend=self.layer.backend
        )

    def _build(self, weights: Weights) -> mf.MoE:
        case, workload = self.problem.case, self.problem.case.workload
        # With static scales at hand, "auto" gives fp8_tensor weights the same kind of activations.
        static = case.format == "fp8_tensor" and case.act_format == "auto"
        x_scale, h_scale = static_scales("fp8_tensor" if static else case.act_format)
        return mf.MoE(
            weights.w1,
            weights.w2,
            activation=mf.Activation(
                workload.activation, workload.alpha, workload.beta, workload.limit
            ),
            w1_bias=weights.w1_bias,
            w2_bias=weights.w2_bias,
            router=self.problem.router,
            num_experts=workload.experts,
            expert_offset=workload.expert_offset,
            weight_on_input=workload.weight_on_input,
            act_format=case.act_format,
            allow_requantize=True,
            x_scale=x_scale,
            h_scale=h_scale,
            backend=case.backend,
        )

    def tune(self, token_counts: list[int], path: Path | None) -> list[mf.TuneResult]:
        """Tunes the layer, extending the file if there is one."""
        case = self.problem.case
        options: Any = {"top_k": case.workload.top_k, "skewed": case.distribution == "skewed"}
        with TemporaryDirectory() as folder:
            path = path or Path(folder, "tuning.json")
            results = self.layer.tune(token_counts, path=path, **options)
            self.load_tuning(path)
        return results

    def load_tuning(self, path: Path) -> None:
        for layer in self.layers:
            layer.load_tuning(path)

    def tactics(self, tokens: int) -> list[mf.Tactic]:
        return self.layer.tactics(tokens, self.problem.case.workload.top_k)

    def force_tactic(self, tactic: mf.Tactic | None) -> None:
        for layer in self.layers:
            layer.force_tactic(tactic)

    def first_pass(self, tokens: int) -> mf.PassPlan:
        return self.layer.plan(tokens, self.problem.case.workload.top_k).passes[0]

    def batch(self, tokens: int, active_experts: float | None = None) -> Batch:
        return Batch(self.problem, tokens, active_experts)

    def _arguments(self, call: Call) -> tuple[Any, Any]:
        case = self.problem.case
        x: Any = call.x
        if case.quantized_input:
            x_scale, _ = static_scales(case.act_format)
            x = mf.quantize_activations(x, case.act_format, tensor_scale=x_scale)
        return x, call.logits if case.from_logits else mf.Routes(call.ids, call.weights)

    def time(
        self, batch: Batch, effort: Effort | None = None, cuda_graph: bool = True
    ) -> Measurement:
        device = self.problem.device
        size = self.layer.workspace_size(batch.tokens, self.problem.case.workload.top_k)
        workspace = torch.empty(size, dtype=torch.uint8, device=device)
        calls = [
            (self.layers[call.copy], self._arguments(call), torch.empty_like(call.x))
            for call in batch.calls
        ]

        def run() -> list[torch.Tensor]:
            return [layer(*inputs, out=out, workspace=workspace) for layer, inputs, out in calls]

        return measure(
            batch, Round(run, device, cuda_graph), effort or Effort.usual(batch.tokens, device)
        )
