"""Runs one case on one back end, in every way that must give the same answer."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

import moefuse as mf
from moefuse._router import routes_to_native
from moefuse.fuzz._bounds import Bounds
from moefuse.fuzz._buffers import Captured, guarded, same_bits
from moefuse.fuzz._case import Case
from moefuse.fuzz._layers import map_weights, weights_of
from moefuse.fuzz._oracle import logits_of, route

_GUARD = 256


@dataclass
class Outcome:
    """The worst figures are of the rows that passed, and the others of the default tactic's."""

    act_format: str
    faults: list[str] = field(default_factory=list)
    calls: int = 0
    worst_share: float = 0.0
    worst_plain_error: float = 0.0  # Of a row with next to no allowance for steps.
    median_error: float = 0.0
    median_allowed: float = 0.0


class _Trial:
    """A layer and its buffers, all of them between guards."""

    def __init__(
        self,
        case: Case,
        device: torch.device,
        backend: str,
        build: Any,
        resident_experts: int | None,
    ) -> None:
        self.case, self.device = case, device
        self.traits = case.traits
        self.layer = self._build(build, {"backend": backend, "resident_experts": resident_experts})
        self.tokens, self.top_k = case.routes.ids.shape

        ids, weights = (None, None) if self.layer.router else routes_to_native(case.routes)
        given = {"x": case.x, "ids": ids, "weights": weights, "router_input": case.router_input}
        given |= {"logits": case.logits, "input_ids": case.input_ids}
        if case.lora:
            case.lora.load(self.layer)
            given |= {"adapter_ids": case.lora.adapter_ids, "w1_delta": case.lora.w1_delta}
        self.given = {name: tensor for name, tensor in given.items() if tensor is not None}
        self.finalize = not self.traits["unfinalized"]
        plain = self.finalize and not self.traits["quantized_x"]
        shared = self.layer.shared_experts + self.traits["shared"]
        slots = 1 if self.finalize else self.top_k + shared
        out = torch.empty(
            self.tokens * slots, case.x.shape[1], dtype=case.x.dtype if plain else torch.bfloat16
        )
        size = self.layer.workspace_size(self.tokens, self.top_k)
        written = {"out": out, "workspace": torch.empty(size, dtype=torch.uint8)}
        if self.traits.get("h_out"):
            pairs = self.tokens * (self.top_k + self.layer.shared_experts)
            written["h_out"] = torch.empty(pairs, self.layer.intermediate_size).bfloat16()
        self.tensors, self.buffers = {}, {}
        for name, tensor in (self.given | written).items():
            self.tensors[name], self.buffers[name] = guarded(tensor, _GUARD, device)

    def _build(self, build: Any, options: dict[str, Any]) -> mf.MoE:
        def place(part: torch.Tensor) -> torch.Tensor:
            return guarded(part, _GUARD, self.device)[0]

        def rotate(part: torch.Tensor) -> torch.Tensor:
            return torch.cat([part[1:], part[:1]])

        arguments: dict[str, Any] = self.case.arguments | options
        if router := arguments.get("router"):
            tensors = {name: place(each) for name, each in router._tensors().items()}
            arguments["router"] = replace(router, **tensors)
        if shared := self.case.shared:
            own = map_weights(shared, lambda part: place(part)[0])
            own |= dict.fromkeys(self.traits["shared_inherits"])
            gate = None if self.case.gate_weight is None else place(self.case.gate_weight)
            arguments["shared"] = mf.SharedExpert(gate_weight=gate, **own)
        if not self.traits["reloaded"]:
            return build(**map_weights(arguments, place))
        layer = build(**map_weights(map_weights(arguments, rotate), place))
        layer.load_weights(**weights_of(map_weights(arguments, place)))
        return layer

    def call(self, rows: slice = slice(None), **instead: torch.Tensor | None) -> torch.Tensor:
        """Fills the output and the workspace with NaN first."""
        inputs: Any = {name: self.tensors[name][rows] for name in self.given} | instead
        x, count = inputs["x"], len(inputs["x"])
        if self.traits["quantized_x"]:
            scale = self.case.arguments.get("x_scale")
            x = mf.quantize_activations(x, self.layer.act_format, tensor_scale=scale)
        routing = inputs.get("logits")
        if "weights" in inputs:
            routing = mf.Routes(inputs["ids"], inputs["weights"])
        elif "ids" in inputs:
            routing = mf.Routes.from_packed(inputs["ids"])
        out, workspace = self.tensors["out"], self.tensors["workspace"].fill_(255)
        out.view(torch.uint8).fill_(255)
        options = {"out": out[: len(out) // self.tokens * count], "workspace": workspace}
        options |= {name: inputs.get(name) for name in ("input_ids", "router_input")}
        options |= {name: inputs.get(name) for name in ("adapter_ids", "w1_delta")}
        if (h := self.tensors.get("h_out")) is not None:
            h.view(torch.uint8).fill_(255)
            options["h_out"] = h[: len(h) // self.tokens * count]
        if self.finalize:
            return self.layer(x, routing, finalize=True, **options).clone()
        outputs, weights, places = self.layer(x, routing, finalize=False, **options)
        places = places.view_as(weights).long()
        terms = weights[..., None].double() * outputs[places]
        return torch.where(places[..., None] >= 0, terms, 0).sum(1).float()

    def logits(self) -> torch.Tensor:
        """The library's own, computed pass by pass as a call computes them."""
        router: Any = self.layer.router
        rows = self.tensors.get("router_input", self.tensors["x"])
        sizes = [each.tokens for each in self.layer.plan(self.tokens, self.top_k).passes]
        return torch.cat([router.logits(part) for part in rows.split(sizes)])

    def replay(self) -> torch.Tensor:
        """Runs on other input and adapters, then on the real ones: by a CUDA graph on a GPU."""
        inputs = [self.tensors[name] for name in self.given] + list(self.layer.adapters or ())
        real = [tensor.clone() for tensor in inputs]
        for tensor in inputs:
            tensor.copy_(-tensor if tensor is self.tensors["x"] else tensor.roll(1, 0))
        again = Captured(self.call).replay if self.device.type == "cuda" else self.call
        again()
        for tensor, values in zip(inputs, real, strict=True):
            tensor.copy_(values)
        return again()

    def forced_tactics(self) -> Iterator[mf.Tactic]:
        """Forces in turn each tactic that both the full passes and a shorter last one can run."""
        has_rest = (
            len({each.tokens for each in self.layer.plan(self.tokens, self.top_k).passes}) > 1
        )
        for tactic in self.layer.tactics(self.tokens, self.top_k):
            self.layer.force_tactic(tactic)
            try:
                self.layer.plan(self.tokens, self.top_k)
            except ValueError:
                if not has_rest:
                    raise
            else:
                yield tactic
        self.layer.force_tactic(None)

    def damage(self) -> Iterator[str]:
        for name, on_device in self.buffers.items():
            buffer, end = on_device.cpu(), _GUARD + self.tensors[name].nbytes
            if (buffer[:_GUARD] != 255).any() or (buffer[end:] != 255).any():
                yield f"memory next to {name} was written"
            if name in self.given and not same_bits(
                buffer[_GUARD:end], self.given[name].flatten().view(torch.uint8)
            ):
                yield f"{name} was changed"


def _check_logits(case: Case, logits: torch.Tensor, faults: list[str]) -> mf.Routes:
    """The routes that follow from the library's logits."""
    router = case.arguments["router"]
    exact, doubts = logits_of(router, case.x if case.router_input is None else case.router_input)
    shares = ((logits - exact).abs() / doubts).nan_to_num(torch.inf)
    if wrong := int((shares > 1).sum()):
        faults.append(f"{wrong} logits are wrong, by up to {shares.max():.3g} times the allowance")
    return route(router, logits, case.input_ids)[0]


def _routed_bounds(case: Case, plan: mf.Plan, routes: mf.Routes, on_gpu: bool) -> Bounds:
    if case.arguments["act_format"] == "adaptive":
        return Bounds.as_planned(plan, case.arguments, case.x, routes, on_gpu, case.lora)
    return Bounds(case.arguments, case.x, routes, on_gpu, lora=case.lora)


def _with_shared(case: Case, bounds: Bounds, on_gpu: bool) -> Bounds:
    if case.shared is None:
        return bounds
    gates = case.x.new_ones(len(case.x), 1, dtype=torch.float64)
    if case.gate_weight is not None:
        gates = (case.x.double() @ case.gate_weight.double().T).sigmoid()
    everyone = mf.Routes(torch.zeros_like(gates, dtype=torch.int32), gates)
    return bounds + Bounds(case.shared, case.x, everyone, on_gpu)


def run_case(case: Case, device: torch.device, backend: str, build: Any = mf.MoE) -> Outcome:
    """`build` makes the layer that is put to the test."""
    on_gpu = device.type == "cuda"
    resident = case.traits.get("resident_experts") if on_gpu else None
    trial = _Trial(case, device, backend, build, resident)
    results = {"replay": trial.replay()} if case.traits["replayed"] else {}
    results["default"] = trial.call()
    h = trial.tensors["h_out"].clone() if "h_out" in trial.tensors else None
    results |= {str(tuple(tactic)): trial.call() for tactic in trial.forced_tactics()}
    if resident:
        results["a warm cache"] = trial.call()
        results["no cache"] = _Trial(case, device, backend, build, None).call()
    invariant = case.traits["batch_invariant"]
    logits = trial.logits() if case.traits["router_weight"] else None
    if logits is not None and not invariant:  # Such a layer sums its logits in one fixed way.
        results["given logits"] = trial.call(logits=logits, router_input=None)
    alone = trial.call(slice(trial.tokens - 1, None)).cpu() if invariant else None
    # One copy and one wait, since other processes may share the GPU.
    results = dict(zip(results, torch.stack(list(results.values())).cpu(), strict=True))

    outcome = Outcome(case.arguments["act_format"], list(trial.damage()), len(results))
    default = results.pop("default")
    if alone is not None and not same_bits(alone, default[-1:]):
        outcome.faults.append("the last token has other bits alone than in its batch")
    differing = {name: got for name, got in results.items() if not same_bits(got, default)}
    outcome.faults += [
        f"{name}: the bits differ from a plain call's"
        for name in differing
        if invariant or name in ("replay", "given logits", "a warm cache", "no cache")
    ]

    routes = case.routes if logits is None else _check_logits(case, logits.cpu(), outcome.faults)
    named = {"backend": backend}  # It decides whether weights are rounded.
    shared = None if case.shared is None else case.shared | named
    case = replace(case, arguments=case.arguments | named, shared=shared)
    bounds = _routed_bounds(case, trial.layer.plan(trial.tokens, trial.top_k), routes, on_gpu)
    if h is not None and (fault := bounds.h_mismatch(h.cpu())):
        outcome.faults.append(f"h_out: {fault}")
    bounds = _with_shared(case, bounds, on_gpu)
    for name, got in (differing | {"default": default}).items():
        if fault := bounds.mismatch(got):
            outcome.faults.append(f"{name}: {fault}")
            continue
        errors = bounds.errors(got)
        outcome.worst_share = max(outcome.worst_share, errors.share.max().item())
        plain = torch.where(errors.allowed < 0.011, errors.relative, 0).max().item()
        outcome.worst_plain_error = max(outcome.worst_plain_error, plain)
        outcome.median_error = errors.relative.nanmedian().item()
        outcome.median_allowed = errors.allowed.nanmedian().item()
    return outcome
