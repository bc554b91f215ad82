"""One MoE block of a checkpoint as a torch module."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

from moefuse._native import from_device, parse_device, to_device
from moefuse._ops import forbid_backward
from moefuse._quantized import weight_format
from moefuse._router import Router, Routes
from moefuse.checkpoints._checkpoint import Checkpoint, Expert, StoredBlock
from moefuse.checkpoints._experts import Experts, Source, cut_width, layout, static_scales
from moefuse.checkpoints._matrix import FLOATS, Matrix
from moefuse.checkpoints._parallel import Parallel


@dataclass(frozen=True)
class Options:
    quantize: str | None = None
    group_size: int | None = None
    act_format: str = "auto"
    allow_requantize: bool = False
    parallel: Parallel = field(default_factory=Parallel)

    def __post_init__(self) -> None:
        if self.group_size is not None and self.quantize is None:
            raise ValueError(f"group_size is {self.group_size}, but it needs quantize='int4'")


def usable_device(device: torch.device | str) -> torch.device:
    """The device with its index filled in."""
    named = parse_device(device)
    if named.type == "cuda" and (named.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device is {named}, but torch sees {torch.cuda.device_count()} GPUs")
    return to_device(from_device(named))


class _Builder:
    """Reads this rank's routed and shared experts."""

    def __init__(self, stored: StoredBlock, options: Options, device: torch.device) -> None:
        self._stored = stored
        self._options = options
        self._device = device
        checkpoint = stored.checkpoint
        self._local = options.parallel.experts.of(checkpoint.num_experts)
        self._activation = checkpoint.activation()
        self._shared = stored.shared_expert()
        self._sample = stored.expert(self._local[0] if self._local else 0)
        self._shared_name = f"{checkpoint.files.path()}: {stored.prefix}{checkpoint.family.shared}"
        if options.quantize and any(matrix.format != "bf16" for matrix in self._sample):
            raise ValueError(
                f"quantize is {options.quantize!r}, but the experts of {checkpoint.files.source} "
                f"are already {self._sample[-1].format}; leave it out to run them as they are"
            )
        self._format = weight_format(options.quantize or self._sample[0].format)
        # A shared expert that looks like a routed one runs in the same kernels, as one more.
        self._fused = (
            self._shared is not None
            and options.parallel.scheme is None
            and not (options.quantize or checkpoint.family.shared_gate or checkpoint.has_latent)
            and layout(self._shared) == layout(self._sample)
        )

    def _activation_options(
        self, format: str, act_format: str, experts: Any, sample: Expert
    ) -> dict[str, Any]:
        static = sample[0].format == ("fp8_tensor" if act_format == "auto" else act_format)
        scales = static_scales(experts) if static and sample[0].input_scale else {}
        if not scales and format == act_format and act_format in ("fp8_tensor", "nvfp4"):
            raise ValueError(
                f"act_format is {act_format!r}, but {self._stored.checkpoint.files.source} has no "
                "static activation scales, or not for every expert; use 'auto' or 'bf16'"
            )
        return {
            "activation": self._activation,
            "act_format": act_format,
            "allow_requantize": self._options.allow_requantize,
            **scales,
        }

    def _read_routed(self, index: int) -> Expert | None:
        if index == len(self._local):
            return self._shared
        expert = self._stored.expert(self._local[index])
        if format := self._options.quantize:  # Before the cut: scales must not depend on the ranks.
            size = self._options.group_size
            try:
                expert = tuple(matrix.quantized(format, size, self._device) for matrix in expert)
            except ValueError as error:
                name = self._stored.expert_name(self._local[index])
                raise ValueError(f"quantize={format!r} fails on {name}: {error}") from error
        return cut_width(expert, self._options.parallel.routed_width)

    def _routed_name(self, index: int) -> str:
        is_shared = index == len(self._local)
        return self._shared_name if is_shared else self._stored.expert_name(self._local[index])

    def routed(self, router: Router) -> Experts | None:
        stored, checkpoint = self._stored, self._stored.checkpoint
        # Static scales come from the experts of all ranks, so that every rank rounds alike.
        everyone = (
            stored.expert(index) if index < checkpoint.num_experts else self._shared
            for index in range(checkpoint.num_experts + self._fused)
        )
        source = Source.open(
            len(self._local) + self._fused, self._read_routed, self._routed_name, self._device
        )
        options = self._activation_options(
            self._format, self._options.act_format, everyone, self._sample
        )
        if source is None:
            return None
        return source.build(
            router=router,
            num_experts=checkpoint.num_experts,
            expert_offset=self._local.start,
            shared_experts=int(self._fused),
            weight_on_input=checkpoint.family.weight_on_input,
            **options,
        )

    def shared(self) -> Experts | None:
        """A layer of one expert, whose weight is the softmax (1) or the sigmoid of one logit."""
        shared = self._shared
        if shared is None or self._fused:
            return None
        alike = shared[0].format == self._format
        act_format = (
            self._options.act_format if alike or self._options.act_format == "bf16" else "auto"
        )
        source = Source.open(
            1,
            lambda _: cut_width(shared, self._options.parallel.shared_width),
            lambda _: self._shared_name,
            self._device,
        )
        options = self._activation_options(shared[0].format, act_format, [shared], shared)
        if source is None:
            return None
        return source.build(
            router=Router(
                "sigmoid" if self._stored.checkpoint.family.shared_gate else "softmax", 1
            ),
            **options,
        )


class _Linear(torch.nn.Module):
    """A small projection beside the experts, computed in its input's dtype even under autocast."""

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
        stored = self._stored
        try:
            router = stored.router(device)
            gate = _Linear(stored.router_matrix(), torch.float32, device)
            builder = _Builder(stored, self._options, device)
            routed, shared = builder.routed(router), builder.shared()
            matrix = stored.shared_gate()
            shared_gate = None if matrix is None else _Linear(matrix, torch.float32, device)
            latent = None
            if pair := stored.latent():
                once = not (self._parallel.sums_outputs and self._parallel.rank.index)
                dtype = stored.checkpoint.dtype
                latent = torch.nn.ModuleList(
                    [_Linear(pair[0], dtype, device), _Linear(pair[1], dtype, device, once)]
                )
        finally:
            stored.checkpoint.files.close()
        # Only now, so that a failed move leaves the block as it was.
        self.device = device
        self.router = router
        self.experts = routed.layer if routed else None
        self.formats = routed.formats if routed else None
        self.nbytes = sum(part.nbytes for part in (routed, shared) if part)
        self._shared = shared.layer if shared else None
        self._gate, self._shared_gate, self._latent = gate, shared_gate, latent

    def router_logits(self, x: torch.Tensor) -> torch.Tensor:
        """[..., E], computed in FP32."""
        if not isinstance(x, torch.Tensor) or x.dtype not in FLOATS:
            found = x.dtype if isinstance(x, torch.Tensor) else type(x).__name__
            raise TypeError(f"x is {found}, but must be a bfloat16, float16 or float32 tensor")
        if x.dim() == 0 or x.shape[-1] != self.hidden_size:
            raise ValueError(f"x has shape {list(x.shape)}, but must be [..., {self.hidden_size}]")
        if x.device != self.device:
            raise ValueError(f"x is on {x.device}, but the block is on {self.device}")
        return self._gate(x.float())

    def _compute(self, x: torch.Tensor, routing: torch.Tensor | Routes) -> torch.Tensor:
        return torch.zeros_like(x) if self.experts is None else self.experts(x, routing)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._forward(x, None)

    def _forward(self, x: torch.Tensor, routes: Routes | None) -> torch.Tensor:
        """`routes` [T, k] replace the router's, which lets a check reach every expert."""
        logits = self.router_logits(x).detach().reshape(-1, self.num_experts)
        tokens = x.detach().reshape(-1, self.hidden_size)
        y = tokens if self._latent is None else self._latent[0](tokens)
        if self._parallel.scheme == "expert_all_to_all":
            routes = self.router(logits) if routes is None else routes
            y = self._parallel.exchange(y, routes, self.num_experts, self._compute)
        else:
            y = self._compute(y, logits if routes is None else routes)
        if self._latent is not None:
            y = self._latent[1](y)
        if self._shared is not None:
            gate = self._shared_gate
            logit = logits.new_zeros(len(tokens), 1) if gate is None else gate(tokens.float())
            y = y + self._shared(tokens, logit)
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
) -> Block:
    """Loads one MoE block, by default the first, from a folder or a name on the Hugging Face hub.

    The experts stay in their stored format; `quantize` names a format for unquantised routed
    experts. `parallel` is "expert", "expert_all_to_all" or "tensor", over `group` or all ranks.
    """
    options = Options(
        quantize, group_size, act_format, allow_requantize, Parallel.join(parallel, group)
    )
    device = usable_device(device)
    checkpoint = Checkpoint(path, revision)
    stored = StoredBlock(checkpoint, checkpoint.moe_layers[0] if layer is None else layer)
    return Block(stored, options, device)
