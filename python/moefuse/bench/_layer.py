"""moefuse's own layer under test."""

from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

import moefuse as mf
from moefuse.bench._problem import Batch, Call, Problem
from moefuse.bench._reference import static_scales, tolerance
from moefuse.bench._timing import Effort, Round, host_us
from moefuse.bench._workloads import Case


@dataclass(frozen=True)
class Measurement:
    """One call's time, which counts only if `ok`. `error` is that of Batch.error."""

    median_us: float
    std_us: float
    error: float
    ok: bool
    cuda_graph: bool
    hit_rate: float | None = None  # These two are of a cache, and of one call.
    copied_bytes: float | None = None


def measure(
    batch: Batch, calls: Round, effort: Effort, slack: float = 1.0, bare: bool = False
) -> Measurement:
    """Times the calls, then checks what the timed calls wrote."""
    timing = calls.time(effort)
    error = batch.error(calls.outputs, bare)
    ok = error <= slack * tolerance(batch.act_format)
    return Measurement(timing.median_us, timing.std_us, error, ok, calls.captured)


def describe_tactic(tactic: mf.Tactic) -> str:
    return " ".join(f"{name}={value}" for name, value in tactic._asdict().items())


class Bench:
    """A case's layer, built once, to be timed at any token counts."""

    def __init__(self, case: Case) -> None:
        self.problem = Problem(case)
        copies, resident = range(len(self.problem.copies)), case.resident_experts
        self.layers = [self._build(copy) for copy in copies]
        self.cached = [self._build(copy, resident) for copy in copies if resident]
        for layer, adapters in zip(self.layers, self.problem.adapters, strict=False):
            layer.reserve_adapters(case.adapters, case.adapter_rank)
            for index, factors in enumerate(zip(*adapters, strict=True)):
                layer.load_adapter(index, factors[:2], factors[2:])
        self.layer = self.layers[0]
        if case.quantized_input and self.layer.act_format == "bf16":
            raise ValueError("x cannot be quantised: the layer runs with bf16 activations here")
        self.problem.case = replace(
            case, act_format=self.layer.act_format, backend=self.layer.backend
        )

    def _router_and_shared(self, copy: int, scales: dict[str, Any]) -> dict[str, Any]:
        case, router = self.problem.case, self.problem.router
        if router is None or not case.block:
            return {"router": router}
        block, shared = self.problem.blocks[copy], None
        if block.shared and case.shared:
            shared = mf.SharedExpert(
                **block.shared.first_expert(),
                gate_weight=block.gate,
                act_format="bf16" if case.shared.format == "bf16" else None,
                **scales,
            )
        return {"router": replace(router, weight=block.router), "shared": shared}

    def _build(self, copy: int, resident_experts: int | None = None) -> mf.MoE:
        case, workload = self.problem.case, self.problem.case.workload
        weights = self.problem.copies[copy]
        # With static scales at hand, "auto" gives fp8_tensor weights the same kind of activations.
        static = case.format == "fp8_tensor" and case.act_format == "auto"
        x_scale, h_scale = static_scales("fp8_tensor" if static else case.act_format)
        scales: dict[str, Any] = {"x_scale": x_scale, "h_scale": h_scale}
        return mf.MoE(
            weights.w1,
            weights.w2,
            activation=mf.Activation(
                workload.activation, workload.alpha, workload.beta, workload.limit
            ),
            w1_bias=weights.w1_bias,
            w2_bias=weights.w2_bias,
            **self._router_and_shared(copy, scales),
            num_experts=workload.experts,
            expert_offset=workload.expert_offset,
            weight_on_input=workload.weight_on_input,
            act_format=case.act_format,
            allow_requantize=True,
            **scales,
            backend=case.backend,
            resident_experts=resident_experts,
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
        for layer in self.layers + self.cached:
            layer.load_tuning(path)

    def tactics(self, tokens: int) -> list[mf.Tactic]:
        return self.layer.tactics(tokens, self.problem.case.workload.top_k)

    def force_tactic(self, tactic: mf.Tactic | None) -> None:
        for layer in self.layers + self.cached:
            layer.force_tactic(tactic)

    def _plan(self, tokens: int) -> mf.Plan:
        return self.layer.plan(tokens, self.problem.case.workload.top_k)

    def first_pass(self, tokens: int) -> mf.PassPlan:
        return self._plan(tokens).passes[0]

    def batch(self, tokens: int, active_experts: float | None = None) -> Batch:
        return Batch(self.problem, tokens, active_experts, self._plan(tokens))

    def _arguments(self, call: Call, bare: bool) -> tuple[Any, ...]:
        case = self.problem.case
        if case.block:
            return (call.x, mf.Routes(call.ids, call.weights)) if bare else (call.x,)
        x: Any = call.x
        if case.quantized_input:
            x_scale, _ = static_scales(case.act_format)
            x = mf.quantize_activations(x, case.act_format, tensor_scale=x_scale)
        return x, call.logits if case.from_logits else mf.Routes(call.ids, call.weights)

    def time(
        self,
        batch: Batch,
        effort: Effort | None = None,
        cuda_graph: bool = True,
        bare: bool = False,
    ) -> Measurement:
        """`bare` leaves out adapters and a cache, or all of a block but its routed experts."""
        device = self.problem.device
        layers = (
            [layer._without_shared() for layer in self.layers]
            if bare
            else self.cached or self.layers
        )
        size = layers[0].workspace_size(batch.tokens, self.problem.case.workload.top_k)
        workspace = torch.empty(size, dtype=torch.uint8, device=device)
        calls = [
            (
                layers[call.copy],
                self._arguments(call, bare),
                torch.empty_like(call.x),
                None if bare else call.adapter_ids,
            )
            for call in batch.calls
        ]

        def run() -> list[torch.Tensor]:
            return [
                layer(*inputs, out=out, workspace=workspace, adapter_ids=ids)
                for layer, inputs, out, ids in calls
            ]

        effort = effort or Effort.usual(batch.tokens, device)
        if bare or not self.cached:
            return measure(batch, Round(run, device, cuda_graph), effort, bare=bare)
        run()  # Fills the caches.
        rounds = Round(run, device, cuda_graph)
        before = self._cache_counts()
        result = measure(batch, rounds, effort)
        hits, misses, copied = (self._cache_counts() - before).tolist()
        rate = hits / (hits + misses) if hits + misses else None
        return replace(result, hit_rate=rate, copied_bytes=copied / rounds.repeats / len(calls))

    def _cache_counts(self) -> torch.Tensor:
        stats = (layer.cache_stats() for layer in self.cached)
        return torch.tensor([(each.hits, each.misses, each.bytes_copied) for each in stats]).sum(0)

    def host_us(self, batch: Batch) -> float:
        """Of a block's eager call as a model makes it, with neither `out` nor `workspace`."""
        calls = [(self.layers[call.copy], call.x) for call in batch.calls]
        return host_us(lambda: [layer(x) for layer, x in calls], self.problem.device)
