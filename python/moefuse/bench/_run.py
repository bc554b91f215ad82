"""Runs jobs, ours first and then the peers', and turns what happened into rows."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

import moefuse as mf
from moefuse.bench._compare import Baseline
from moefuse.bench._flashinfer import ACTIVATION_TYPES
from moefuse.bench._layer import Bench, Measurement, describe_tactic
from moefuse.bench._limits import count_work, measure_ceilings, measure_link
from moefuse.bench._peers import pool
from moefuse.bench._peers.worker import Cell, Outcome
from moefuse.bench._problem import Batch
from moefuse.bench._reference import tolerance
from moefuse.bench._results import (
    ADAPTIVE,
    BLOCK_COLUMNS,
    BLOCK_SCHEMA,
    OURS,
    VARIANT_COLUMNS,
    VARIANT_SCHEMA,
    Row,
    new_row,
)
from moefuse.bench._timing import Effort
from moefuse.bench._workloads import Case

# What the library and torch raise for a case that cannot run.
CASE_ERRORS = (ValueError, TypeError, RuntimeError, OSError, MemoryError)


@dataclass(frozen=True)
class Job:
    """A case at some token counts. `columns` are labels that pass through to its rows."""

    case: Case
    tokens: list[int]
    cuda_graph: bool = True
    warm_rounds: int | None = None
    timed_rounds: int | None = None
    autotune: bool = False
    tuning_file: Path | None = None
    allow_mismatch: bool = False
    columns: Row = field(default_factory=dict)

    def effort(self, tokens: int) -> Effort:
        effort = Effort.usual(tokens, torch.device(self.case.device))
        if self.warm_rounds is not None:
            effort = replace(effort, warm_rounds=self.warm_rounds)
        if self.timed_rounds is not None:
            effort = replace(effort, timed_seconds=0.0, timed_rounds=self.timed_rounds)
        return effort


def _routing_columns(case: Case) -> Row:
    routing = case.workload.routing if case.from_logits else None
    return {
        "routing_method": routing.method if routing else "precomputed",
        "n_group": routing and routing.n_group,
        "topk_group": routing and routing.topk_group,
        "routed_scaling_factor": routing and routing.scale,
        "use_routing_bias": bool(routing and routing.bias),
    }


def _block_columns(case: Case) -> Row:
    if not case.block:
        return {}
    columns: Row = dict.fromkeys(BLOCK_COLUMNS) | {"schema": BLOCK_SCHEMA}
    if case.shared and case.workload.shared:
        columns.update(
            shared_intermediate_size=case.shared.workload.intermediate,
            shared_format=case.shared.format,
            shared_gate=case.workload.shared.gate,
        )
    return columns


def _variant_columns(case: Case) -> Row:
    if not case.is_variant:
        return {}
    given = {name: getattr(case, name, None) or None for name in VARIANT_COLUMNS}
    return given | {"schema": VARIANT_SCHEMA}


def _act_columns(format: str, act_format: str) -> Row:
    fp4_mode = format if act_format == format else f"{format}_{act_format}"
    return {"act_format": act_format, "fp4_mode": fp4_mode if format.endswith("fp4") else None}


def _case_row(job: Job, case: Case, tokens: int, cell: int) -> Row:
    workload = case.workload
    return new_row(
        **job.columns,
        **_routing_columns(case),
        **_block_columns(case),
        **_variant_columns(case),
        cell=cell,
        backend=OURS,
        resolved_backend=case.backend,
        version=mf.__version__,
        device=next(d.name for d in mf.devices() if d.device == torch.device(case.device)),
        workload=workload.name,
        format=case.format,
        **_act_columns(case.format, case.act_format),
        group_size=case.group_size,
        distribution=case.distribution,
        num_tokens=tokens,
        hidden_size=workload.hidden,
        intermediate_size=workload.intermediate,
        num_experts=workload.experts,
        top_k=workload.top_k,
        local_expert_offset=workload.expert_offset,
        local_num_experts=workload.local_experts,
        use_routing_scales_on_input=workload.weight_on_input,
        activation_type=ACTIVATION_TYPES[workload.activation],
        weight_dtype="bfloat16" if case.format == "bf16" else case.format,
        input_dtype=case.input_dtype,
        quantized_input=case.quantized_input,
        random_seed=case.seed,
        allow_output_mismatch=job.allow_mismatch,
        enable_pdl=case.backend == "hopper",
        # The layer is given plain weights, and every result is checked.
        use_shuffled_weight=False,
        weight_layout=0,
        use_cupti=False,
        refcheck=True,
    )


def _work_columns(batch: Batch) -> Row:
    work, ceilings = count_work(batch), measure_ceilings(batch.problem.device)
    return {
        "calls": len(batch.calls),
        "active_experts": batch.active_experts,
        "cold_l2_cache": batch.cold,
        "flops": work.flops,
        "bytes": work.bytes,
        "floor_us": work.floor_us(ceilings),
        "bound_us": work.bound_us(ceilings),
        "compute_bound": work.compute_us(ceilings) == work.floor_us(ceilings),
        "read_tb_per_sec": ceilings.read_tb_per_sec,
        "bf16_tflops": ceilings.bf16_tflops,
        "fp8_tflops": ceilings.fp8_tflops,
    }


def _failed(row: Row, reason: str) -> Row:
    return row | {"status": "failed", "note": reason}


def _with_result(row: Row, result: Measurement, allow_mismatch: bool = False) -> Row:
    row = row | {"status": "ok", "error": result.error, "no_cuda_graph": not result.cuda_graph}
    if not result.ok:
        row["status"] = "mismatch" if allow_mismatch else "failed"
        row["note"] = (
            "an output row is not finite, or should be zero and is not"
            if math.isinf(result.error)
            else f"a row is off the reference by {result.error:.3g}; "
            f"the limit is {tolerance(row['act_format'])}"
        )
    if row["status"] == "failed":
        return row
    return row | {
        "median_us": result.median_us,
        "median_time": result.median_us / 1e3,
        "std_time": result.std_us / 1e3,
        "tflops": row["flops"] / result.median_us / 1e6,
        "tb_per_sec": row["bytes"] / result.median_us / 1e6,
    }


class Run:
    """Cells are numbered as they run. A peer's row has the number of ours."""

    def __init__(self, baseline: Baseline | None = None) -> None:
        self._baseline = baseline
        # Our row of each cell as it was before the timing, which a peer's row starts from.
        self._cells: list[Row] = []
        self._peer_layers: list[pool.Layer] = []

    def _active_experts(self, case: Case, tokens: int) -> float | None:
        if self._baseline is None or case.distribution != "uniform":
            return None
        return self._baseline.active_experts(case.workload.name, case.format, tokens)

    def _time(self, job: Job, bench: Bench, row: Row, cells: list[Cell]) -> Row:
        tokens = row["num_tokens"]
        active_experts = self._active_experts(job.case, tokens)
        batch = bench.batch(tokens, active_experts)
        plan = bench.first_pass(tokens)
        setting = describe_tactic(plan.tactic) + ADAPTIVE * (job.case.act_format == "adaptive")
        row.update(_work_columns(batch), autotune=plan.tuned, setting=setting)
        row.update(_act_columns(job.case.format, plan.act_format))
        cells.append(Cell(row["cell"], tokens, active_experts, job.effort(tokens), job.cuda_graph))
        result = bench.time(batch, job.effort(tokens), job.cuda_graph)
        done = _with_result(row, result, job.allow_mismatch)
        if not (job.case.block or job.case.is_variant) or done["status"] == "failed":
            return done
        if job.case.resident_experts:
            done.update(hit_rate=result.hit_rate, copied_bytes=result.copied_bytes)
            done.update(link_gb_per_sec=measure_link(bench.problem.device))
        result = bench.time(batch, job.effort(tokens), job.cuda_graph, bare=True)
        bare = _with_result(row, result, job.allow_mismatch)
        if not result.ok:
            verdict = {"status": bare["status"], "note": f"in the bare layer, {bare['note']}"}
            done = (bare if bare["status"] == "failed" else done) | verdict
        if job.case.block and tokens == 1:
            done["host_us"] = bench.host_us(batch)
        return done | {"layer_us": bare["median_us"]}

    def ours(self, job: Job) -> Iterator[Row]:
        """One row for each token count, whatever goes wrong."""
        case, failure = job.case, None
        cells: list[Cell] = []
        try:
            bench = Bench(case)
            if job.autotune:
                bench.tune(job.tokens, job.tuning_file)
            elif job.tuning_file:
                bench.load_tuning(job.tuning_file)
            case = bench.problem.case
            self._peer_layers.append(pool.Layer(case, cells, bench.problem.nbytes))
        except CASE_ERRORS as error:
            failure = str(error) or repr(error)
        for tokens in job.tokens:
            row = _case_row(job, case, tokens, cell=len(self._cells))
            self._cells.append(row)
            try:
                done = _failed(row, failure) if failure else self._time(job, bench, row, cells)
            except CASE_ERRORS as error:
                done = _failed(row, str(error))
            yield done

    def peer_tasks(self, names: list[str]) -> list[pool.Task]:
        return [
            pool.Task(name, layer) for name in names for layer in self._peer_layers if layer.cells
        ]

    def peer_row(self, task: pool.Task, outcome: Outcome) -> Row:
        row = self._cells[outcome.cell] | {
            "backend": task.peer,
            "resolved_backend": task.peer,
            "setting": outcome.setting,
            "version": task.version,
            "status": outcome.status,
            "note": outcome.note,
            "autotune": False,
            "enable_pdl": None,
            "allow_output_mismatch": False,
            **_routing_columns(replace(task.layer.case, from_logits=task.layer.case.block)),
        }
        return _with_result(row, outcome.result) if outcome.result else row
