"""FlashInfer's activations and per-expert scalars, as the native layer takes them."""

from typing import Any

import torch

from moefuse._activation import Activation
from moefuse.compat._checks import member, reshaped, typed
from moefuse.compat.flashinfer.tllm_enums import ActivationType

_NAMES = {
    ActivationType.Gelu: "gelu",
    ActivationType.Relu: "relu",
    ActivationType.Silu: "silu",
    ActivationType.Swiglu: "swiglu",
    ActivationType.Geglu: "geglu",
    ActivationType.SwigluBias: "swiglu",
    ActivationType.Relu2: "relu2",
    ActivationType.SwigluStep: "swiglu_step",
    ActivationType.GegluTanh: "geglu_tanh",
    ActivationType.Identity: "identity",
    ActivationType.Situ: "situ",
    ActivationType.ClampedRelu2: "clamped_relu2",
    ActivationType.PowLU: "powlu",
}


def activation_type_of(value: Any) -> ActivationType:
    kind = member("activation_type", value, ActivationType)
    if kind is ActivationType.InvalidType:
        raise ValueError("activation_type is InvalidType (11); expected 0 to 10, 12 or 13")
    return kind


def activation_arguments(
    kind: ActivationType, alpha: Any = None, beta: Any = None, limit: Any = None
) -> dict[str, Any]:
    # Prepared NVFP4 weights come with an alpha of 1, whatever the activation.
    is_usual = kind is not ActivationType.PowLU
    if is_usual and alpha is not None and bool((torch.as_tensor(alpha) == 1).all()):
        alpha = None
    return {
        "activation": Activation(_NAMES[kind], alpha, beta, limit),
        "gate_up": "up_first" if kind.is_gated else "gate_first",
    }


def per_expert(name: str, tensor: Any, experts: int) -> torch.Tensor:
    """FP32 [experts], from that or from one value."""
    typed(name, tensor, torch.float32)
    if tensor.numel() == 1:
        return tensor.reshape(1).repeat(experts)
    return reshaped(name, tensor, experts)


def scale_per_expert(name: str, tensor: Any, experts: int) -> torch.Tensor:
    scales = per_expert(name, tensor, experts)
    for expert, scale in enumerate(scales.tolist()):
        if not 0 < scale < torch.inf:
            raise ValueError(
                f"{name} is {scale} for expert {expert}; it must be positive and finite"
            )
    return scales


def require_ones(name: str, tensor: torch.Tensor | None) -> None:
    if tensor is not None and not bool((tensor == 1).all()):
        raise NotImplementedError(f"{name} is not all ones, but MX formats have no global scale")


def static_multiplier(global_scales: torch.Tensor) -> float:
    """The layer has one for all experts: the one that clips none of them."""
    return 1 / float(global_scales.min())
