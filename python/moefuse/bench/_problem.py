"""The data of a case: what moefuse and every peer are given, and what they must return."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

import moefuse as mf
from moefuse.bench._reference import reference_rows, shared_rows
from moefuse.bench._routings import (
    draw_routings,
    expected_active_experts,
    local_ids,
    touched_experts,
)
from moefuse.bench._weights import random_adapters, random_block_weights, random_weights
from moefuse.bench._workloads import Case

# The weights that one round of calls must touch to count as cold: several times any cache.
COLD_BYTES = 300e6
_MAX_COPIES = 16
_MAX_CALLS = 256
# Every call of a block reads its router and shared expert, which one copy would keep in the cache.
_BLOCK_COPIES = 4
# How far a block's chosen logits are raised, so that no rounding of x or of a logit moves a route.
_MARGIN = 0.1
_NEVER_CHOSEN = -30.0


@dataclass(frozen=True)
class Call:
    """One call's inputs. `copy` says which of the problem's sets of weights it goes through."""

    x: torch.Tensor
    logits: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    copy: int
    adapter_ids: torch.Tensor | None = None


class Problem:
    """A case's weights. The same case gives the same data in any process on the same device."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.device = torch.device(case.device)
        if self.device.type == "cuda":
            self.device = torch.device("cuda", self.device.index or 0)
            torch.cuda.set_device(self.device)
        workload = case.workload
        count = (
            workload.local_experts * workload.hidden * (workload.w1_rows + workload.intermediate)
        )
        size = mf.bytes_per_element(case.format, workload.hidden, group_size=case.group_size)
        copies = _BLOCK_COPIES if case.block else 1
        self.require_memory(2 * copies * count * size, "the weights and the layer's copy of them")
        generator = self.generator(0)
        self.copies = [random_weights(case, generator)]
        self.expert_bytes = self.copies[0].nbytes / case.workload.local_experts
        if self.device.type == "cuda":
            # A small layer would stay in the cache, so calls take turns among several.
            copies = max(copies, min(_MAX_COPIES, math.ceil(COLD_BYTES / self.copies[0].nbytes)))
        self.copies += [random_weights(case, generator) for _ in range(copies - 1)]
        self.nbytes = len(self.copies) * self.copies[0].nbytes
        self.router = self._make_router(generator) if case.from_logits else None
        self.blocks = random_block_weights(case, copies, generator) if case.block else []
        sides = 2 * workload.hidden + workload.w1_rows + workload.intermediate
        self.adapter_bytes = 2 * case.adapter_rank * sides  # Of one adapter of one expert.
        stacks = copies * case.adapters * workload.local_experts
        self.require_memory(3 * stacks * self.adapter_bytes, "the adapters")
        self.adapters = [random_adapters(case, generator) for _ in self.copies if case.adapters]

    def require_memory(self, needed: float, what: str) -> None:
        """Refuses at once what could only end with the system killing the process."""
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if self.device.type == "cuda":
            total = torch.cuda.get_device_properties(self.device).total_memory
        if needed > total:
            raise ValueError(
                f"{what} need {needed / 1e9:,.0f} GB, but {self.device} has {total / 1e9:.0f}"
            )

    def generator(self, stream: int) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(self.case.seed * 1_000_003 + stream)

    def _make_router(self, generator: torch.Generator) -> mf.Router:
        workload = self.case.workload
        routing = workload.routing
        # Small enough to leave the load even, large enough to change some choices.
        bias = 0.002 * torch.randn(workload.experts, generator=generator, device=self.device)
        return mf.Router(
            routing.method,
            workload.top_k,
            bias=bias if routing.bias else None,
            n_group=routing.n_group,
            topk_group=routing.topk_group,
            scale=routing.scale,
        )

    def route(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if self.router is not None:
            routes = self.router(logits)
            return routes.ids, routes.weights
        best = logits.topk(self.case.workload.top_k)
        return best.indices.int(), best.values.softmax(-1)

    def steer(self, call: Call) -> Call:
        """The call with an x, still about normal, that a block's router sends to the call's ids.

        That needs no more experts than H. Otherwise the routes are whatever comes nearest.
        """
        weight, x = self.blocks[call.copy].router.float(), call.x.float()
        wanted = call.logits.scatter_add(
            -1, call.ids.long(), torch.full_like(call.weights, _MARGIN)
        )
        x = torch.addmm(x, wanted - x @ weight.T, weight).to(call.x.dtype)
        logits = x.float() @ weight.T
        ids, weights = self.route(logits)
        return replace(call, x=x, logits=logits, ids=ids, weights=weights)


class Batch:
    """Several calls of one size, each with inputs and a routing of its own.

    `act_format` is the first pass's. An adaptive layer's `plan` may leave `bf16_rest` tokens for a
    last pass in BF16.
    """

    def __init__(
        self,
        problem: Problem,
        tokens: int,
        active_experts: float | None = None,
        plan: mf.Plan | None = None,
    ) -> None:
        case, workload = problem.case, problem.case.workload
        self.problem = problem
        self.tokens = tokens
        self.act_format = plan.act_format if plan else case.act_format
        passes = plan.passes if plan else ()
        self.bf16_rest = sum(each.tokens for each in passes if each.act_format != self.act_format)
        drawn = workload  # The experts among which routes are drawn.
        if case.cache_hits and (few := case.resident_experts):
            drawn = replace(workload, experts=few, local_experts=few, expert_offset=0)
        target = active_experts or expected_active_experts(drawn, tokens, case.distribution)
        count = self._call_count(target)
        token_bytes = 4 * workload.hidden + 8 * workload.experts
        problem.require_memory(count * tokens * token_bytes, f"calls of {tokens} tokens")
        generator = problem.generator(tokens)
        before = workload.expert_offset - drawn.expert_offset

        def widen(logits: torch.Tensor) -> torch.Tensor:
            after = workload.experts - drawn.experts - before
            return torch.nn.functional.pad(logits, (before, after), value=_NEVER_CHOSEN)

        def route(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            ids, weights = problem.route(widen(logits))
            return ids - before, weights

        logits = widen(
            draw_routings(drawn, route, count, tokens, case.distribution, target, generator)
        )
        ids, weights = (t.view(count, tokens, -1) for t in problem.route(logits.flatten(0, 1)))
        shape, dtype = (tokens, workload.hidden), getattr(torch, case.input_dtype)
        self.calls = [
            Call(
                torch.randn(shape, generator=generator, device=problem.device, dtype=dtype),
                # Copies, so that each starts at an allocation's alignment as a caller's would.
                logits[index].clone(),
                ids[index].clone(),
                weights[index].clone(),
                copy=index % len(problem.copies),
            )
            for index in range(count)
        ]
        if case.block:
            self.calls = [problem.steer(call) for call in self.calls]
            ids = torch.stack([call.ids for call in self.calls])

        self.active_adapters = 0.0  # Of one expert each.
        if case.adapters:
            chosen = torch.randint(
                case.adapters, (count, tokens), generator=generator, device=problem.device
            ).int()
            self.calls = [
                replace(call, adapter_ids=own.clone())
                for call, own in zip(self.calls, chosen, strict=True)
            ]
            for adapter in range(case.adapters):
                own = torch.where(chosen[..., None] == adapter, ids, -1)
                self.active_adapters += int(touched_experts(workload, own).sum()) / count

        touched = touched_experts(workload, ids)
        local = local_ids(workload, ids) < workload.local_experts
        self._has_local_expert = local.any(-1)
        self.active_experts = int(touched.sum()) / count
        self.local_pairs = int(local.sum()) / count
        copies = len(problem.copies)
        distinct = sum(int(touched[copy::copies].any(0).sum()) for copy in range(copies))
        self.cold = distinct * problem.expert_bytes >= COLD_BYTES

    def _call_count(self, active_experts: float) -> int:
        for_cold = math.ceil(1.25 * COLD_BYTES / (active_experts * self.problem.expert_bytes))
        if self.problem.device.type == "cpu":
            return max(len(self.problem.copies), min(8 if self.tokens <= 8 else 2, for_cold))
        # Short calls come in long rounds, which hide the cost of starting a graph.
        least = (
            32 if self.tokens == 1 else 8 if self.tokens <= 256 else 4 if self.tokens < 4096 else 2
        )
        return max(least, len(self.problem.copies), min(_MAX_CALLS, for_cold))

    @cached_property
    def _samples(self) -> list[torch.Tensor]:
        """For each call, some evenly spaced tokens that have work here, the last one among them."""
        budget = 64 if self.problem.device.type == "cuda" else 8
        samples = []
        for has_work in self._has_local_expert.cpu():
            tokens = has_work.nonzero().flatten()
            count = min(len(tokens), max(1, budget // len(self.calls)))
            chosen = torch.linspace(len(tokens) - 1, 0, count, dtype=torch.float64).long()
            samples.append(tokens[chosen].to(self.problem.device))
        return samples

    def _sampled(self, tensors: Sequence[torch.Tensor], copy: int) -> torch.Tensor:
        own = slice(copy, None, len(self.problem.copies))
        return torch.cat(
            [t[rows] for t, rows in zip(tensors[own], self._samples[own], strict=True)]
        )

    def _reference(self, copy: int, adapted: bool = False) -> torch.Tensor:
        def sampled(name: str) -> torch.Tensor:
            return self._sampled([getattr(call, name) for call in self.calls], copy)

        lora = (self.problem.adapters[copy], sampled("adapter_ids")) if adapted else None
        inputs = sampled("x"), sampled("ids"), sampled("weights")
        layer = self.problem.case.workload, self.problem.copies[copy]
        rows = reference_rows(*layer, self.act_format, *inputs, lora)
        if self.bf16_rest:
            tokens = torch.cat(self._samples[copy :: len(self.problem.copies)])
            in_rest = tokens[:, None] >= self.tokens - self.bf16_rest
            rows = torch.where(in_rest, reference_rows(*layer, "bf16", *inputs, lora), rows)
        return rows

    @cached_property
    def _expected(self) -> list[torch.Tensor]:
        return [self._reference(copy) for copy in range(len(self.problem.copies))]

    @cached_property
    def _expected_adapted(self) -> list[torch.Tensor]:
        return [self._reference(copy, True) for copy in range(len(self.problem.adapters))]

    @cached_property
    def _expected_shared(self) -> torch.Tensor | None:
        case, inputs = self.problem.case.shared, [call.x for call in self.calls]
        if case is None:
            return None
        blocks = enumerate(self.problem.blocks)
        return torch.cat([shared_rows(case, each, self._sampled(inputs, i)) for i, each in blocks])

    def error(self, outputs: Sequence[torch.Tensor], bare: bool = False) -> float:
        """The worst relative L2 error among the sampled rows. `bare` is Bench.time's.

        Infinite if any row at all is not finite, or has no expert here and is not zero.
        """
        shared = None if bare else self._expected_shared
        has_expert = self._has_local_expert | (shared is not None)
        norms = torch.stack([out.norm(dim=-1, dtype=torch.float32) for out in outputs])
        if not torch.where(has_expert, norms.isfinite(), norms == 0).all():
            return math.inf
        routed = self._expected_adapted if self.problem.adapters and not bare else self._expected
        expected = torch.cat(routed) + (0 if shared is None else shared)
        got = torch.cat([self._sampled(outputs, copy) for copy in range(len(routed))])
        errors = (got.float() - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)
        return float(errors.max()) if len(errors) else 0.0
