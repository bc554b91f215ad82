"""What a block computes in torch, around the calls of its layers."""

import torch
import torch.nn.functional as F
from torch.nn import Buffer, Module, Sequential

from moefuse._router import Routes
from moefuse.checkpoints._checkpoint import StoredBlock
from moefuse.checkpoints._matrix import Matrix


class _Linear(Module):
    """A latent projection, computed in its input's dtype even under autocast."""

    def __init__(
        self, matrix: Matrix, dtype: torch.dtype, device: torch.device, with_bias: bool = True
    ) -> None:
        super().__init__()
        bias = matrix.bias if with_bias else None
        self.weight = Buffer(matrix.dequantize(dtype, device))
        self.bias = None if bias is None else Buffer(bias.to(device, dtype, copy=True))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        bias = None if self.bias is None else self.bias.to(x.dtype)
        with torch.autocast(x.device.type, enabled=False):
            return F.linear(x, self.weight.to(x.dtype), bias)


class _Norm(Module):
    """An RMS norm in FP32. With `narrows`, its result has its input's dtype."""

    def __init__(self, gain: torch.Tensor, epsilon: float | None, narrows: bool) -> None:
        super().__init__()
        self.gain = Buffer(gain)
        self._epsilon = epsilon
        self._narrows = narrows

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = F.rms_norm(x.float(), self.gain.shape, self.gain, self._epsilon)
        return y.to(x.dtype) if self._narrows else y


class Parts(Module):
    """The steps in each place. Most blocks have none, and an empty one returns its input.

    Without `output_bias`, the projection out of the latent space leaves its bias to another rank.
    """

    def __init__(self, stored: StoredBlock, device: torch.device, output_bias: bool) -> None:
        super().__init__()

        def norm(place: str) -> Sequential:
            gain, epsilon = stored.gain(place, device), stored.checkpoint.norm_epsilon
            if gain is None:
                return Sequential()
            return Sequential(_Norm(gain, epsilon, narrows=place != "router_input"))

        self.router_input = norm("router_input")
        self.routed_input = norm("routed_input")
        self.routed_output = norm("routed_output")
        self.shared_input = norm("shared_input")
        self.shared_output = norm("shared_output")
        self.output = norm("output")
        if pair := stored.latent():
            dtype = stored.checkpoint.dtype
            self.routed_input.append(_Linear(pair[0], dtype, device))
            self.routed_output.append(_Linear(pair[1], dtype, device, output_bias))
        scale = stored.expert_scale(device)
        self.expert_scale = None if scale is None else Buffer(scale)

    def __repr__(self) -> str:
        return f"Parts({', '.join(name for name, steps in self._modules.items() if steps)})"

    def scaled(self, routes: Routes) -> Routes:
        if self.expert_scale is None:
            return routes
        return Routes(routes.ids, routes.weights * self.expert_scale[routes.ids])
