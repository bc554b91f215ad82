"""One MoE block of a checkpoint as a torch module."""

import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

from moefuse._native import from_device, parse_device, to_device
from moefuse._ops import forbid_backward
from moefuse._router import Routes
from moefuse.checkpoints._builder import Builder, Options
from moefuse.checkpoints._checkpoint import Checkpoint, StoredBlock
from moefuse.checkpoints._files import Files
from moefuse.checkpoints._matrix import FLOATS, Matrix
from moefuse.checkpoints._parallel import Parallel


def usable_device(device: torch.device | str) -> torch.device:
    """The device with its index filled in."""
    named = parse_device(device)
    if named.type == "cuda" and (named.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device is {named}, but torch sees {torch.cuda.device_count()} GPUs")
    return to_device(from_device(named))


class _Linear(torch.nn.Module):
    """A latent projection, computed in its input's dtype even under autocast."""

    def __init__(
        self, matrix: Matrix, dtype: torch.dtype, device: torch.device, with_bias: bool = True
    ) -> None:
        super().__init__()
        bias = matrix.bias if with_bias else None
        self.weight = torch.nn.Buffer(matrix.dequantize(dtype, device))
        self.bias = None if bias is None else torch.nn.Buffer(bias.to(device, dtype, copy=True))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        bias = None if self.bias is None else self.bias.to(x.dtype)
        with torch.autocast(x.device.type, enabled=False):
            return F.linear(x, self.weight.to(x.dtype), bias)


class Block(torch.nn.Module):
    """Router, routed experts and shared experts: `block(x)` maps [..., H] to [..., H].

    `load_block` makes one. `formats` names the formats of the routed W1 and W2 (None on a rank
    that holds none), and `nbytes` counts this rank's codes, scales and biases of all experts.
    """

    def __init__(self, stored: StoredBlock, options: Options, device: torch.device) -> None:
        super().__init__()
        self._stored = stored
        self._options = options
        self._parallel = options.parallel
        self.layer_index = stored.layer
        self.hidden_size = stored.checkpoint.hidden
        self.num_experts = stored.checkpoint.num_experts
        self._load(device)

    def _load(self, device: torch.device) -> None:
        stored, parallel = self._stored, self._parallel
        try:
            router = stored.router(device)
            builder = Builder(stored, self._options, device)
            # Then the routed experts see other tokens than the shared one, which needs a layer.
            apart = stored.checkpoint.has_latent or parallel.scheme == "expert_all_to_all"
            routed = builder.routed(router, with_shared=not apart)
            shared = builder.shared_alone() if apart or routed is None else None
            latent = None
            if pair := stored.latent():
                once = not (parallel.sums_outputs and parallel.rank.index)
                dtype = stored.checkpoint.dtype
                latent = torch.nn.ModuleList(
                    [_Linear(pair[0], dtype, device), _Linear(pair[1], dtype, device, once)]
                )
        finally:
            stored.checkpoint.files.close()
        # Only now, so that a failed move leaves the block as it was.
        self.device = device
        self.router = router
        self._layer = layer = routed.layer if routed else None
        self._whole = layer if parallel.scheme is None and latent is None else None
        self.experts = layer
        if layer and not (apart or builder.shared_is_alike) and stored.checkpoint.shared_width():
            self.experts = layer._without_shared()
        self.formats = routed.formats if routed else None
        self.nbytes = sum(part.nbytes for part in (routed, shared) if part)
        self._shared = shared.layer if shared else None
        self._latent = latent

    def _check(self, x: torch.Tensor) -> None:
        if not isinstance(x, torch.Tensor) or x.dtype not in FLOATS:
            found = x.dtype if isinstance(x, torch.Tensor) else type(x).__name__
            raise TypeError(f"x is {found}, but must be a bfloat16, float16 or float32 tensor")
        if x.dim() == 0 or x.shape[-1] != self.hidden_size:
            raise ValueError(f"x has shape {list(x.shape)}, but must be [..., {self.hidden_size}]")
        if x.device != self.device:
            raise ValueError(f"x is on {x.device}, but the block is on {self.device}")

    def router_logits(self, x: torch.Tensor) -> torch.Tensor:
        """[..., E], summed in FP32."""
        self._check(x)
        return self.router.logits(x)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        whole = self._whole  # The layer checks x and refuses a backward pass.
        return self._compose(x, None) if whole is None else whole._runner.call_block(x)

    def _compute(
        self, x: torch.Tensor, routes: Routes | None, router_input: torch.Tensor | None = None
    ) -> torch.Tensor:
        if self._layer is None:
            return torch.zeros_like(x)
        return self._layer(x, routes, router_input=router_input if routes is None else None)

    def _compose(self, x: torch.Tensor, routes: Routes | None) -> torch.Tensor:
        """Any block. `routes` [T, k] replace the router's, so a check can reach every expert."""
        self._check(x)
        tokens = x.detach().reshape(-1, self.hidden_size)
        y = tokens if self._latent is None else self._latent[0](tokens)
        if self._parallel.scheme == "expert_all_to_all":
            routes = self.router(self.router.logits(tokens)) if routes is None else routes
            y = self._parallel.exchange(y, routes, self.num_experts, self._compute)
        else:
            y = self._compute(y, routes, None if self._latent is None else tokens)
        if self._latent is not None:
            y = self._latent[1](y)
        if self._shared is not None:
            y = y + self._shared(tokens)
        if self._parallel.sums_outputs:
            dist.all_reduce(y, group=self._parallel.group)
        return forbid_backward(y.view(x.shape), x)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "Block":
        """Packed weights suit one device, so a move reads them again. A cast changes nothing."""
        device = usable_device(fn(torch.empty(0, device=self.device)).device)
        if device != self.device:
            self._load(device)
        return self

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(
            "packed experts cannot be saved, and a state dict without them would be incomplete; "
            f"keep {self._stored.checkpoint.files.source} and load it again"
        )

    def extra_repr(self) -> str:
        formats = "/".join(dict.fromkeys(self.formats or ["none here"]))
        return f"{self.num_experts} experts, {formats}, {self.nbytes / 1e6:.1f} MB, {self.device}"


def load_block(
    path: str | os.PathLike[str],
    layer: int | None = None,
    *,
    device: torch.device | str = "cpu",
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
    """
    options = Options(
        quantize, group_size, act_format, allow_requantize, Parallel.join(parallel, group)
    )
    device = usable_device(device)
    files = Files(
        path,
        revision,
        token=token,
        cache_dir=cache_dir,
        local_files_only=local_files_only,
        subfolder=subfolder,
    )
    checkpoint = Checkpoint(files)
    stored = StoredBlock(checkpoint, checkpoint.moe_layers[0] if layer is None else layer)
    return Block(stored, options, device)
