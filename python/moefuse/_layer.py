"""The Mixture-of-Experts layer."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NoReturn, overload

import torch

from moefuse import _expert_rows as rows
from moefuse import _layer_arguments as convert
from moefuse._activation import Activation, activation_to_native
from moefuse._adapters import Adapters, AdapterStore, LowRank
from moefuse._arguments import as_int, as_int_or_none, require_type
from moefuse._batched import call_batched
from moefuse._call import ADAPTING_NAMES, NO_ADAPTING, NO_ROUTING, ExpertOutputs, Routing, Runner
from moefuse._devices import require_device
from moefuse._layer_arguments import Scale, Weight
from moefuse._native import follow_torch_threads, from_device, lib, to_device
from moefuse._ops import refuse_recording
from moefuse._plan import CacheStats, PassPlan, Plan, Tactic, TuneResult
from moefuse._quantized import QuantizedTensor
from moefuse._router import Router, Routes, router_to_native, routes_to_native
from moefuse._shared_expert import SharedExpert, shared_to_native

_workspace_size = lib.layer_workspace_size


def is_supported(format: str, act_format: str) -> bool:
    """Whether layers run weights of `format` with `act_format`, on every back end."""
    require_type("format", format, str)
    require_type("act_format", act_format, str)
    return bool(lib.pair_is_supported(format, act_format))


class MoE:
    """A whole Mixture-of-Experts layer, for inference, on `device` or else that of its weights.

    `w1` is [E, N, H] or a pair (gate, up), and `w2` is [E, H, I]: BF16 tensors or QuantizedTensors.
    The layer either reads them in place or keeps a packed copy, so change them only through
    `load_weights`, `pack_expert` or `expert_tensors`. docs/api.md describes every argument.
    """

    def __init__(
        self,
        w1: Weight | Sequence[Weight],
        w2: Weight,
        *,
        activation: str | Activation = "swiglu",
        gate_up: str = "gate_first",
        w1_bias: torch.Tensor | None = None,
        w2_bias: torch.Tensor | None = None,
        router: Router | None = None,
        shared: SharedExpert | None = None,
        num_experts: int | None = None,
        expert_offset: int = 0,
        expert_map: Sequence[int] | torch.Tensor | None = None,
        shared_experts: int = 0,
        weight_on_input: bool = False,
        act_format: str = "auto",
        allow_requantize: bool = False,
        x_scale: Scale = None,
        h_scale: Scale = None,
        slice_tokens: int | None = None,
        chunk_table: Sequence[tuple[float, int]] | None = None,
        batch_invariant: bool = False,
        backend: str | None = None,
        capacity: int | None = None,
        expert_tensors: Mapping[str, torch.Tensor] | None = None,
        device: torch.device | str | None = None,
        resident_experts: int | None = None,
    ) -> None:
        refuse_recording("building a layer")
        require_type("gate_up", gate_up, str)
        require_type("router", router, Router, optional=True)
        require_type("shared", shared, SharedExpert, optional=True)
        require_type("weight_on_input", weight_on_input, bool)
        require_type("act_format", act_format, str)
        require_type("allow_requantize", allow_requantize, bool)
        require_type("batch_invariant", batch_invariant, bool)
        require_type("backend", backend, str, optional=True)
        if not isinstance(activation, Activation):
            activation = Activation(activation)
        given = (w1, w2, w1_bias, w2_bias)
        source = convert.split_w1(w1)[0].device
        to_pack = 1  # Experts that are taken one at a time, as the GPU may have no room for all.
        if device is None:
            device = source
        else:
            device = require_device(device)
            router = router and router.to(device)
            shared = shared and shared._to(device)
            if resident_experts is not None and source != device:
                to_pack = convert.count_experts(*given)
                capacity = to_pack if capacity is None else capacity
            first = 0 if to_pack > 1 else None
            w1, w2, w1_bias, w2_bias = (rows.moved(each, device, first) for each in given)
        # Tells the binding whose stream and allocator to use.
        self._anchor = torch.empty(0, dtype=torch.uint8, device=to_device(from_device(device)))
        supplied = rows.rows_to_native(expert_tensors)
        options: dict[str, Any] = {
            "activation": activation_to_native(activation),
            "gate_up": gate_up,
            "router": None if router is None else router_to_native(router),
            "shared": None if shared is None else shared_to_native(shared),
            "num_experts": as_int_or_none("num_experts", num_experts),
            "expert_offset": as_int("expert_offset", expert_offset),
            "expert_map": convert.expert_map_to_native(expert_map),
            "shared_experts": as_int("shared_experts", shared_experts),
            "weight_on_input": weight_on_input,
            "act_format": act_format,
            "allow_requantize": allow_requantize,
            "slice_tokens": as_int_or_none("slice_tokens", slice_tokens),
            "chunk_table": convert.chunk_table_to_native(chunk_table),
            "batch_invariant": batch_invariant,
            "backend": backend or "",
            "capacity": as_int_or_none("capacity", capacity),
            "expert_tensors": supplied,
            "resident_experts": as_int_or_none("resident_experts", resident_experts),
        }
        weights = convert.weights_to_native(w1, w2, w1_bias, w2_bias, x_scale, h_scale)
        follow_torch_threads()
        self._handle = lib.layer_create(self._anchor, weights, options)
        for row in range(1, to_pack):
            w1_row, w2_row, *biases = (rows.moved(each, device, row) for each in given)
            one = convert.weights_to_native(w1_row, w2_row, biases[0], biases[1], None, None)
            lib.layer_pack_experts(self._anchor, self._handle, row, one, None)
        self._info = dict(lib.layer_info(self._handle))
        self._device = device
        self._runner = Runner(self._handle, device, self._info, router.top_k if router else 0)
        self._adapters = AdapterStore(self._handle, device, self._info)
        beside = [router.weight, router.logit_bias] if router else []
        beside += [shared.gate_weight] if shared else []
        self._trains_beside = any(each is not None and each.requires_grad for each in beside) or (
            shared is not None and convert.require_grad(*shared._weights)
        )
        self._note_gradients(*given)
        self._activation = activation
        self._router = router
        self._shared_gate = shared.gate_weight if shared else None
        # The caller's memory that calls read. Rows go by their names.
        is_full = self.local_experts + self.shared_experts == w2.shape[0]
        self._pinned = (rows.borrowed_parts(weights, self._info) if is_full else {}) | supplied
        self._pinned |= convert.pin("router", options["router"])
        for name, native in (options["shared"] or {}).items():
            if name == "gate_weight" or self._info["borrows_shared"]:
                self._pinned |= convert.pin(f"shared {name}", native)

        if path := os.environ.get("MOEFUSE_TUNING"):
            try:
                self.load_tuning(path)
            except (OSError, ValueError) as error:
                warnings.warn(f"MOEFUSE_TUNING: {error}", RuntimeWarning, stacklevel=2)

    @property
    def backend(self) -> str:
        """The code path that calls take."""
        return str(self._info["backend"])

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def op_id(self) -> int:
        """Names this layer to torch.ops.moefuse.moe, for as long as the layer lives."""
        return self._runner.op_id

    @property
    def act_format(self) -> str:
        """The format of x and h, with "auto" resolved."""
        return str(self._info["act_format"])

    @property
    def activation(self) -> Activation:
        return self._activation

    @property
    def router(self) -> Router | None:
        return self._router

    @property
    def hidden_size(self) -> int:
        return int(self._info["hidden"])

    @property
    def intermediate_size(self) -> int:
        return int(self._info["intermediate"])

    @property
    def num_experts(self) -> int:
        """The routed experts over all ranks."""
        return int(self._info["num_experts"])

    @property
    def local_experts(self) -> int:
        """The routed experts that this layer holds."""
        return int(self._info["local_experts"])

    @property
    def shared_experts(self) -> int:
        return int(self._info["shared_experts"])

    @property
    def resident_experts(self) -> int | None:
        """How many routed experts the GPU holds, if the layer keeps them in host memory."""
        return int(self._info["resident_experts"]) or None

    def cache_stats(self) -> CacheStats:
        """What that cache has done since the layer was built. Waits for torch's current stream."""
        refuse_recording("cache_stats")
        return CacheStats(*map(int, lib.layer_cache_stats(self._anchor, self._handle)))

    @overload
    def __call__(
        self,
        x: torch.Tensor | QuantizedTensor,
        routing: torch.Tensor | Routes | None = None,
        *,
        out: torch.Tensor | None = None,
        workspace: torch.Tensor | None = None,
        finalize: Literal[True] = True,
        input_ids: torch.Tensor | None = None,
        router_input: torch.Tensor | None = None,
        adapter_ids: torch.Tensor | None = None,
        w1_delta: torch.Tensor | None = None,
        h_out: torch.Tensor | None = None,
    ) -> torch.Tensor: ...

    @overload
    def __call__(
        self,
        x: torch.Tensor | QuantizedTensor,
        routing: torch.Tensor | Routes | None = None,
        *,
        out: torch.Tensor | None = None,
        workspace: torch.Tensor | None = None,
        finalize: Literal[False],
        input_ids: torch.Tensor | None = None,
        router_input: torch.Tensor | None = None,
        adapter_ids: torch.Tensor | None = None,
        w1_delta: torch.Tensor | None = None,
        h_out: torch.Tensor | None = None,
    ) -> ExpertOutputs: ...

    def __call__(
        self,
        x: torch.Tensor | QuantizedTensor,
        routing: torch.Tensor | Routes | None = None,
        *,
        out: torch.Tensor | None = None,
        workspace: torch.Tensor | None = None,
        finalize: bool = True,
        input_ids: torch.Tensor | None = None,
        router_input: torch.Tensor | None = None,
        adapter_ids: torch.Tensor | None = None,
        w1_delta: torch.Tensor | None = None,
        h_out: torch.Tensor | None = None,
    ) -> torch.Tensor | ExpertOutputs:
        """Runs x [..., H] through the layer, on torch's current stream.

        `routing` is logits [..., E] for the layer's router, or Routes. Without it the router's
        weight gives the logits, from `router_input` or else from x. Hash routing adds `input_ids`.
        The result has x's shape and dtype, which is BF16 for quantised x. With `out`, `workspace`
        and contiguous inputs, nothing is allocated. The last three need `reserve_adapters`.
        """
        adapting = NO_ADAPTING
        is_adapted = adapter_ids is not None or w1_delta is not None or h_out is not None
        if is_adapted:
            adapting = (adapter_ids, w1_delta, h_out)
            for name, part in zip(ADAPTING_NAMES, adapting, strict=True):
                require_type(name, part, torch.Tensor, optional=True)
        parts: Routing
        if routing is None:
            is_plain = input_ids is None and router_input is None and not is_adapted
            if is_plain and out is None and workspace is None and finalize is True:
                return self._runner.call_block(x)
            parts = NO_ROUTING if is_plain else (None, input_ids, None, None, router_input)
        elif isinstance(routing, Routes):
            parts = (None, input_ids, *routes_to_native(routing), router_input)
        elif isinstance(routing, torch.Tensor):
            parts = (routing, input_ids, None, None, router_input)
        else:
            raise TypeError(f"routing must be logits or Routes, got {type(routing).__name__}")
        if input_ids is not None or router_input is not None or finalize is not True:
            require_type("input_ids", input_ids, torch.Tensor, optional=True)
            require_type("router_input", router_input, torch.Tensor, optional=True)
            require_type("finalize", finalize, bool)
        return self._runner.call(x, parts, out, workspace, finalize, adapting)

    def batched(
        self,
        x: torch.Tensor | QuantizedTensor,
        counts: torch.Tensor,
        *,
        out: torch.Tensor | None = None,
        workspace: torch.Tensor | None = None,
        expected_rows: int | None = None,
    ) -> torch.Tensor:
        """Runs the first `counts[e]` rows of x [local_experts, capacity, H] through expert e.

        The result is BF16, of x's shape, and unweighted. Idle rows are neither read nor written.
        The kernels are chosen for `expected_rows` of each expert, and are right for any counts.
        """
        return call_batched(self._runner, x, counts, out, workspace, expected_rows)

    def _without_shared(self) -> "MoE":
        """The same layer, for calls that leave the SharedExpert out."""
        view = object.__new__(MoE)
        vars(view).update(vars(self))
        top_k = self._router.top_k if self._router else 0
        view._runner = Runner(self._handle, self._device, self._info, top_k, routed_only=True)
        view._runner.is_trainable = self._runner.is_trainable
        return view

    def workspace_size(self, max_tokens: int, top_k: int | None = None) -> int:
        """The bytes of a uint8 workspace that serves every call of at most `max_tokens` tokens.

        It serves routes of at most `top_k` slots: by default the router's, or without one any.
        """
        return int(self._ask(_workspace_size, "max_tokens", max_tokens, top_k))

    def plan(self, tokens: int, top_k: int | None = None) -> Plan:
        """The passes, tiles and formats of a call. `top_k` defaults as in `workspace_size`."""
        plan = self._ask(lib.layer_plan, "tokens", tokens, top_k)
        passes = tuple(
            PassPlan(first, count, Tactic(*tactic), tuned, str(act_format))
            for first, count, tactic, tuned, act_format in plan["passes"]
        )
        return Plan(
            backend=self.backend,
            w1_format=self._info["w1_format"],
            w2_format=self._info["w2_format"],
            act_format=passes[0].act_format if passes else self.act_format,
            top_k=plan["top_k"],
            chunk_size=plan["chunk_size"] or None,
            workspace_bytes=plan["workspace_bytes"],
            passes=passes,
        )

    def load_weights(
        self,
        w1: Weight | Sequence[Weight],
        w2: Weight,
        *,
        w1_bias: torch.Tensor | None = None,
        w2_bias: torch.Tensor | None = None,
        x_scale: Scale = None,
        h_scale: Scale = None,
    ) -> None:
        """Takes new weights of the same formats and shapes, which captured graphs then follow.

        Tensors that the layer reads in place are overwritten: those it was built from. A static
        scale that is not given stays as it was.
        """
        refuse_recording("load_weights")
        sizes = (self.local_experts + self.shared_experts, self.hidden_size, self.intermediate_size)
        if self.resident_experts:
            given = (w1, w2, w1_bias, w2_bias)
            w1, w2, w1_bias, w2_bias = (rows.moved(each, self._device) for each in given)
        weights = convert.weights_to_native(w1, w2, w1_bias, w2_bias, x_scale, h_scale, sizes)
        follow_torch_threads()
        lib.layer_load_weights(self._anchor, self._handle, weights)
        self._note_gradients(w1, w2, w1_bias, w2_bias)

    def _note_gradients(self, *weights: Any) -> None:
        self._runner.is_trainable = self._trains_beside or convert.require_grad(*weights)

    @property
    def adapters(self) -> Adapters | None:
        """What `reserve_adapters` made, to read or to change in place."""
        return self._adapters.tensors

    def reserve_adapters(self, count: int, rank: int | Sequence[int]) -> None:
        """Makes room for at least `count` LoRA adapters of `rank`, or a pair for W1 and W2.

        New ones are zero, and loaded ones stay. If the room grows, `adapters` are new tensors, so
        capture graphs again. Even (0, 0) lets calls take `w1_delta` and `h_out`.
        """
        refuse_recording("reserve_adapters")
        self._adapters.reserve(count, rank)

    def release_adapters(self) -> None:
        """Undoes `reserve_adapters`. Graphs that use adapters must not be replayed."""
        refuse_recording("release_adapters")
        self._adapters.release()

    def load_adapter(
        self, index: int, w1: LowRank | None = None, w2: LowRank | None = None, scale: float = 1.0
    ) -> None:
        """Replaces an adapter, on torch's current stream. Captured graphs follow.

        `w1` and `w2` are each (A [stored experts, rank, K], B [stored experts, N, rank]), which
        adds `scale * B @ A` to that matrix [N, K], or None, which adds nothing.
        """
        refuse_recording("load_adapter")
        self._adapters.load(index, w1, w2, scale)
        self._trains_beside |= any(each.requires_grad for each in (*(w1 or ()), *(w2 or ())))
        self._runner.is_trainable |= self._trains_beside

    def expert_tensors(self) -> dict[str, torch.Tensor]:
        """uint8 [experts, bytes] tensors whose row e is all that the layer knows of expert e.

        They are the layer's own memory: calls and captured graphs follow what is copied into them.
        """
        return {
            str(name): rows.as_rows(self._pinned[name]) if own is None else torch.from_dlpack(own)
            for name, own in sorted(lib.layer_expert_tensors(self._handle).items())
        } | self._adapters.rows()

    @property
    def expert_map(self) -> torch.Tensor | None:
        """int32 [num_experts] on the layer's device, to change in place, or None without a map."""
        own = lib.layer_expert_map(self._handle)
        return None if own is None else torch.from_dlpack(own)

    def bind(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Reads these in place of the `expert_tensors` of the same names, and copies nothing.

        No call may be running, and graphs that were captured before must not be replayed.
        """
        refuse_recording("bind")
        native = rows.rows_to_native(tensors)
        for name, own in self._adapters.rows().items():
            given = native.pop(name, own)
            if given.data_ptr() != own.data_ptr():
                raise NotImplementedError(f"{name} is part of `adapters`, which bind cannot move")
        lib.layer_bind(self._handle, native)
        self._pinned |= native

    def pack_expert(
        self,
        row: int,
        w1: Weight | Sequence[Weight],
        w2: Weight,
        *,
        w1_bias: torch.Tensor | None = None,
        w2_bias: torch.Tensor | None = None,
        activation: Activation | None = None,
    ) -> None:
        """Fills a row from one expert's matrices, in the layer's formats and on its device.

        Without `activation`, the row gets the constants that it was built with.
        """
        refuse_recording("pack_expert")
        require_type("activation", activation, Activation, optional=True)
        given = {"w1": w1, "w2": w2, "w1_bias": w1_bias, "w2_bias": w2_bias}
        if self.resident_experts:
            given = {name: rows.moved(each, self._device) for name, each in given.items()}
        constants = None if activation is None else activation_to_native(activation)
        weights = self._one_expert(given)
        lib.layer_pack_experts(self._anchor, self._handle, as_int("row", row), weights, constants)
        self._runner.is_trainable |= convert.require_grad(*given.values())

    def unpack_expert(self, row: int) -> dict[str, Any]:
        """Exactly what went into a row, as the arguments of `pack_expert`: w1, w2 and any biases.

        Raises NotImplementedError if packing changed it, as `allow_requantize` may.
        """
        refuse_recording("unpack_expert")
        expert = rows.empty_expert(lib.layer_expert_layout(self._handle), self._device)
        weights = self._one_expert({"w1_bias": None, "w2_bias": None} | expert)
        lib.layer_unpack_experts(self._anchor, self._handle, as_int("row", row), weights)
        return expert

    def _one_expert(self, given: dict[str, Any]) -> dict[str, Any]:
        stacked = {name: rows.stack_of_one(name, value) for name, value in given.items()}
        sizes = (1, self.hidden_size, self.intermediate_size)
        follow_torch_threads()
        return convert.weights_to_native(**stacked, x_scale=None, h_scale=None, sizes=sizes)

    def tactics(self, tokens: int, top_k: int | None = None) -> list[Tactic]:
        """The candidates for a call's first pass, the cost model's choice first."""
        return [Tactic(*each) for each in self._ask(lib.layer_tactics, "tokens", tokens, top_k)]

    def force_tactic(self, tactic: Tactic | None) -> None:
        """Makes later calls use one of `tactics`, or refuse if they cannot. None undoes it."""
        require_type("tactic", tactic, Tactic, optional=True)
        if tactic is None:
            lib.layer_release_tactic(self._handle)
        else:
            sizes = convert.int_list("tactic", tactic[1:])
            lib.layer_force_tactic(self._handle, tactic.kernel, *sizes)

    def tune(
        self,
        token_counts: Iterable[int],
        *,
        top_k: int | None = None,
        skewed: bool = False,
        path: str | os.PathLike[str] | None = None,
    ) -> list[TuneResult]:
        """Times the candidates at each token count that has no result yet, and keeps the best.

        `top_k` defaults to the router's, or without one to each of 1, 2, 4, 6, 8 and 10. `skewed`
        times with a few popular experts. With `path`, results are read from that file first and
        saved to it afterwards, even if tuning is interrupted.
        """
        refuse_recording("tune")
        counts = convert.int_list("token_counts", token_counts)
        top_k = as_int_or_none("top_k", top_k)
        if path is not None and os.path.exists(os.path.expanduser(path)):
            self.load_tuning(path)
        follow_torch_threads()
        try:
            records = lib.layer_tune(self._anchor, self._handle, counts, top_k, bool(skewed))
        finally:
            if path is not None:
                self.save_tuning(path)
        return [
            TuneResult(tokens, slots, chunk_size or None, Tactic(*tactic), *outcome)
            for tokens, slots, chunk_size, tactic, *outcome in records
        ]

    def load_tuning(self, path: str | os.PathLike[str]) -> int:
        """Adopts the file's results for this kind of layer, and returns how many there were.

        A result whose tactic no longer exists is left out, with a RuntimeWarning. A file that is
        damaged, or is from another model of device, raises ValueError.
        """
        adopted, notes = lib.layer_load_tuning(self._handle, os.fsencode(os.path.expanduser(path)))
        for note in notes:
            warnings.warn(os.fsdecode(note), RuntimeWarning, stacklevel=2)
        return int(adopted)

    def save_tuning(self, path: str | os.PathLike[str]) -> None:
        """Adds this layer's results to the file, atomically. Processes may share one file."""
        lib.layer_save_tuning(self._handle, os.fsencode(os.path.expanduser(path)))

    def _ask(self, query: Any, name: str, tokens: int, top_k: int | None) -> Any:
        return query(self._handle, as_int(name, tokens), as_int_or_none("top_k", top_k))

    def __reduce__(self) -> NoReturn:
        raise TypeError("a MoE cannot be copied or pickled; build another from the same weights")

    def __repr__(self) -> str:
        formats = "/".join(dict.fromkeys([self._info["w1_format"], self._info["w2_format"]]))
        return (
            f"MoE({self.local_experts} of {self.num_experts} experts, hidden={self.hidden_size}, "
            f"intermediate={self.intermediate_size}, {self._activation.name}, "
            f"{formats} x {self.act_format}, {self.backend} on {self._device})"
        )
