"""SGLang's activations, with the meanings that its Triton runner gives them."""

from typing import Any

from moefuse._activation import Activation

_CONSTANTS = ("gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit", "swiglu_limit")
_SITU_BETA = 4.0
# By SGLang's name, and whether there is a gate.
_PLAIN = {
    ("silu", True): "swiglu",
    ("gelu", True): "geglu",
    ("gelu_tanh", True): "geglu_tanh",
    ("silu", False): "silu",
    ("gelu", False): "gelu",
    ("relu2", False): "relu2",
}


def translate_activation(config: Any) -> Activation:
    given = {name: value for name in _CONSTANTS if (value := getattr(config, name)) is not None}
    alpha, limit = config.gemm1_alpha, config.gemm1_clamp_limit
    match config.activation, config.is_gated, list(given):
        case name, is_gated, [] if (name, is_gated) in _PLAIN:
            return Activation(_PLAIN[name, is_gated])
        case "silu", True, ["swiglu_limit"]:
            return Activation("swiglu", limit=config.swiglu_limit)
        case "silu", True, ["gemm1_clamp_limit"]:
            return Activation("swiglu_step", limit=limit)
        case "silu", True, ["gemm1_alpha", "gemm1_clamp_limit"]:
            return Activation("swiglu", alpha=alpha, beta=1.0, limit=limit)
        case "silu", True, ["gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit"]:
            return Activation("swiglu", alpha=alpha, beta=config.gemm1_beta, limit=limit)
        case "situ", True, ["gemm1_clamp_limit"] | ["gemm1_alpha", "gemm1_clamp_limit"]:
            return Activation("situ", alpha=_SITU_BETA if alpha is None else alpha, beta=limit)
        case "relu2", False, ["gemm1_clamp_limit"]:
            return Activation("clamped_relu2", limit=limit)
    kind = "gated" if config.is_gated else "non-gated"
    raise NotImplementedError(f"the {kind} activation {config.activation} with constants {given}")


def row_order(config: Any) -> Any:
    if not config.is_gated:
        return None
    is_gpt_oss = config.activation == "silu" and config.gemm1_alpha is not None
    return "interleaved" if is_gpt_oss and config.gate_up_interleaved else "gate_first"
