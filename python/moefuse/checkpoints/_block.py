"""One MoE block of a checkpoint as a torch module."""

import os
from collections.abc import Collection
from dataclasses import replace
from typing import Any, cast

import torch
import torch.distributed as dist

from moefuse._arguments import require_type
from moefuse._layer import MoE
from moefuse._layer_state import Stack
from moefuse._ops import forbid_backward
from moefuse._router import Routes
from moefuse.checkpoints._adapted import Adapted, Attached, LowRank
from moefuse.checkpoints._budget import require_gpu, share_budget
from moefuse.checkpoints._builder import Builder, Options
from moefuse.checkpoints._checkpoint import Checkpoint, StoredBlock
from moefuse.checkpoints._files import Files
from moefuse.checkpoints._matrix import FLOATS
from moefuse.checkpoints._output import parse_size
from moefuse.checkpoints._packed import Layer, Packed, usable_device
from moefuse.checkpoints._parallel import Parallel
from moefuse.checkpoints._parts import Parts


class Block(Packed):
    """Router, routed experts and shared experts: `block(x)` maps [..., H] to [..., H].

    `load_block` makes one. `formats` names the formats of the routed W1 and W2 (None on a rank
    that holds none), and `nbytes` counts this rank's codes, scales and biases of all experts.
    """

    def __init__(self, stored: StoredBlock, options: Options, device: torch.device) -> None:
        super().__init__()
        options.refuse_misfit(stored.checkpoint)
        self._stored = stored
        self._options = options
        self._parallel = options.parallel
        self.layer_index = stored.layer
        self.hidden_size = stored.checkpoint.hidden
        self.num_experts = stored.checkpoint.num_experts
        # A norm needs a finished sum, so the ranks' terms meet before the outputs' steps.
        self._sums_early = self._parallel.sums_outputs and bool(stored.checkpoint.norms)
        self._sums_late = self._parallel.sums_outputs and not self._sums_early
        self._load(device)

    def _load(self, device: torch.device) -> None:
        stored, parallel = self._stored, self._parallel
        try:
            router = stored.router(device)
            builder = Builder(stored, self._options, device)
            # Then the routed experts see other tokens than the shared one, which needs a layer.
            apart = stored.checkpoint.is_composed or parallel.scheme == "expert_all_to_all"
            routed = builder.routed(router, with_shared=not apart)
            shared = builder.shared_alone() if apart or routed is None else None
            parts = Parts(stored, device, not (self._sums_late and parallel.rank.index))
        finally:
            stored.checkpoint.files.close()
        # Only now, so that a failed move leaves the block as it was.
        self.device = device
        self.router = router
        self._layer = layer = routed.layer if routed else None
        is_one_call = parallel.scheme is None and not apart
        self._whole = layer if is_one_call and isinstance(layer, MoE) else None
        self.experts = layer
        if layer and not (apart or builder.shared_is_alike) and stored.checkpoint.shared_width():
            self.experts = layer._without_shared()
        self.formats = routed.formats if routed else None
        self.nbytes = sum(part.nbytes for part in (routed, shared) if part)
        self._shared = shared.layer if shared else None
        self._parts = parts
        built = {"": routed, "shared_": shared}
        self._places = {prefix: each.places() for prefix, each in built.items() if each}

    def _prepare_adapter(self, adapted: Adapted, roles: Collection[str]) -> None:
        super()._prepare_adapter(adapted, roles)
        first = self._places[""][0].layer if self._layer else None
        is_fused = first is not None and first._info["has_shared_expert"]
        if is_fused and not adapted.apart and any(role.startswith("shared_") for role in roles):
            try:
                alone: Any = Builder(self._stored, self._options, self.device).shared_alone()
            finally:
                self._stored.checkpoint.files.close()
            adapted.apart = cast(Layer, self._layer)._without_shared(), alone.layer
            adapted.places["shared_"] = alone.places()
            self._update_shared_copy()
        for role in set(roles).difference(adapted.terms):
            if role in ("router", "shared_gate"):
                like = cast(torch.Tensor, self.router.weight).float()
                adapted.terms[role] = LowRank(like if role == "router" else like[:1])
            elif role.startswith("latent_"):
                steps = (
                    self._parts.routed_input if role == "latent_in" else self._parts.routed_output
                )
                adapted.attached.append(Attached(steps[-1], is_linear=True))
                adapted.terms[role] = adapted.attached[-1].term

    def _update_shared_copy(self) -> None:
        if self._is_edited and self._adapted and self._adapted.apart:
            fused, alone = self._places[""][0].layer, self._adapted.apart[1]
            Stack(alone).write(Stack(fused, shared=True).read())
            if fused._shared_gate is not None:
                alone.router.weight.copy_(fused._shared_gate)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        self._update_shared_copy()

    def _check(self, x: torch.Tensor) -> None:
        if not isinstance(x, torch.Tensor) or x.dtype not in FLOATS:
            found = x.dtype if isinstance(x, torch.Tensor) else type(x).__name__
            raise TypeError(f"x is {found}, but must be a bfloat16, float16 or float32 tensor")
        if x.dim() == 0 or x.shape[-1] != self.hidden_size:
            raise ValueError(f"x has shape {list(x.shape)}, but must be [..., {self.hidden_size}]")
        if x.device != self.device:
            raise ValueError(f"x is on {x.device}, but the block is on {self.device}")

    def _token_ids(self, x: torch.Tensor, input_ids: torch.Tensor | None) -> torch.Tensor | None:
        """None unless the router looks them up."""
        if self.router.table is None:
            return None
        if input_ids is None:
            raise ValueError(
                f"layer {self.layer_index} chooses its experts by token id; call "
                "block(x, input_ids)"
            )
        require_type("input_ids", input_ids, torch.Tensor)
        if input_ids.shape != x.shape[:-1]:
            raise ValueError(
                f"input_ids has shape {list(input_ids.shape)}, but must be {list(x.shape[:-1])}"
            )
        return input_ids

    def router_logits(self, x: torch.Tensor) -> torch.Tensor:
        """[..., E], summed in FP32."""
        self._check(x)
        return self._logits(self._parts.router_input(x))

    def _logits(self, seen: torch.Tensor) -> torch.Tensor:
        logits, adapted = self.router.logits(seen), self._live_adapter()
        return adapted.added_to("router", logits, seen) if adapted else logits

    def forward(self, x: torch.Tensor, input_ids: torch.Tensor | None = None) -> torch.Tensor:
        """`input_ids` [...] are the tokens' ids, which only a layer with hash routing reads."""
        whole = self._whole  # The layer checks x and refuses a backward pass.
        if whole is None or (self._adapted is not None and self._adapted.is_live()):
            return self._compose(x, None, input_ids)
        if self.router.table is None:
            return whole._runner.call_block(x)
        self._check(x)
        return whole(x, input_ids=self._token_ids(x, input_ids))

    def _compute(self, x: torch.Tensor, routes: Routes | None, **routing: Any) -> torch.Tensor:
        layer, adapted = self._layer, self._live_adapter()
        if adapted:
            layer = adapted.apart[0] if adapted.apart else layer
            routing |= adapted.options("", x)
        return torch.zeros_like(x) if layer is None else layer(x, routes, **routing)

    def _shared_alone(self, tokens: torch.Tensor) -> torch.Tensor | None:
        """None if it is not a call of its own."""
        adapted = self._live_adapter()
        layer: Any = adapted.apart[1] if adapted and adapted.apart else self._shared
        if layer is None:
            return None
        x = self._parts.shared_input(tokens)
        if not adapted:
            return layer(x)
        logits = adapted.added_to("shared_gate", layer.router.logits(x), x)
        return layer(x, logits, **adapted.options("shared_", x))

    def _routed(
        self, tokens: torch.Tensor, routes: Routes | None, input_ids: torch.Tensor | None
    ) -> torch.Tensor:
        parts, exchanges = self._parts, self._parallel.scheme == "expert_all_to_all"
        y = parts.routed_input(tokens)
        if routes is None:
            seen = parts.router_input(tokens)
            adapted = self._live_adapter()
            is_adapted = adapted is not None and "router" in adapted.terms
            if not (exchanges or is_adapted) and parts.expert_scale is None:
                seen = None if seen is y else seen
                return self._compute(y, None, input_ids=input_ids, router_input=seen)
            routes = self.router(self._logits(seen), input_ids)
        if exchanges:
            return self._parallel.exchange(y, parts.scaled(routes), self.num_experts, self._compute)
        return self._compute(y, parts.scaled(routes))

    def _compose(
        self, x: torch.Tensor, routes: Routes | None, input_ids: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Any block. `routes` [T, k] replace the router's, so a check can reach every expert."""
        self._check(x)
        tokens, parts = x.detach().reshape(-1, self.hidden_size), self._parts
        input_ids = self._token_ids(x, input_ids) if routes is None else None
        y = self._routed(tokens, routes, None if input_ids is None else input_ids.reshape(-1))
        shared = self._shared_alone(tokens)
        if self._sums_early:
            both = torch.cat([y, torch.zeros_like(tokens) if shared is None else shared], dim=1)
            dist.all_reduce(both, group=self._parallel.group)
            y, shared = both.split([y.shape[1], self.hidden_size], dim=1)
        y = parts.routed_output(y)
        if shared is not None:
            y = y + parts.shared_output(shared)
        if self._sums_late:
            dist.all_reduce(y, group=self._parallel.group)
        return forbid_backward(parts.output(y).view(x.shape), x)

    def _layers(self) -> dict[str, Layer | None]:
        return {"experts": self._layer, "shared": self._shared}


def load_block(
    path: str | os.PathLike[str],
    layer: int | None = None,
    *,
    device: torch.device | str = "cpu",
    expert_memory: int | str | None = None,
    quantize: str | None = None,
    group_size: int | None = None,
    act_format: str = "auto",
    allow_requantize: bool = False,
    parallel: str | None = None,
    group: "dist.ProcessGroup | None" = None,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    local_files_only: bool = False,
    subfolder: str | None = None,
) -> Block:
    """Loads one MoE block, by default the first, from a folder or a name on the Hugging Face hub.

    The experts stay in their stored format; `quantize` names a format for unquantised routed
    experts. `parallel` is "expert", "expert_all_to_all" or "tensor", over `group` or all ranks.
    `expert_memory`, such as "1GB", limits the routed experts on the GPU; all are then kept in host
    memory.
    """
    options = Options(
        quantize, group_size, act_format, allow_requantize, Parallel.join(parallel, group)
    )
    device = usable_device(device)
    budget = None if expert_memory is None else parse_size("expert_memory", expert_memory)
    require_gpu(expert_memory, [device])
    files = Files(path, revision, token, cache_dir, local_files_only, subfolder)
    checkpoint = Checkpoint(files)
    stored = StoredBlock(checkpoint, checkpoint.moe_layers[0] if layer is None else layer)
    if budget:
        demands = Builder(stored, options, device).demands(checkpoint.routing()["top_k"])
        options = replace(options, resident=tuple(share_budget("expert_memory", budget, demands)))
    return Block(stored, options, device)
