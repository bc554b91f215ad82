"""The layer in plain FP32 torch. It shares no arithmetic with the library that it checks."""

import torch

from moefuse._activation import Activation
from moefuse._adapters import Adapters
from moefuse._plain import activate, decode, fake_quantize
from moefuse.bench._routings import local_ids
from moefuse.bench._weights import CHUNK_ELEMENTS, BlockWeights, Weights
from moefuse.bench._workloads import Case, Workload

_E4M3_MAX = 448.0


def tolerance(act_format: str) -> float:
    """The largest relative L2 error of a row. Narrow formats amplify a different rounding of h."""
    if act_format == "bf16":
        return 0.01
    return 0.08 if act_format.endswith("fp4") else 0.04


def static_scales(act_format: str) -> tuple[float | None, float | None]:
    """Multipliers that cover x and h as the benchmark draws them, where the format needs them."""
    largest = {"fp8_tensor": _E4M3_MAX, "nvfp4": 6 * _E4M3_MAX}.get(act_format)
    # Round numbers would put BF16 inputs exactly between two codes, where either may be chosen.
    return (6.0731 / largest, 63.719 / largest) if largest else (None, None)


def _low_rank(
    rows: torch.Tensor, a: torch.Tensor, b: torch.Tensor, adapter_ids: torch.Tensor
) -> torch.Tensor:
    """What each token's adapter adds for each expert. `a` and `b` are [adapters, experts, ...]."""
    low = (rows.bfloat16().float() @ a.float().mT).bfloat16().float()
    is_own = torch.arange(len(a), device=a.device).view(-1, 1, 1, 1) == adapter_ids[:, None]
    return torch.einsum("aetr,aenr->etn", low * is_own, b.float())


def reference_rows(
    workload: Workload,
    weights: Weights,
    act_format: str,
    x: torch.Tensor,
    ids: torch.Tensor,
    route_weights: torch.Tensor,
    lora: tuple[Adapters, torch.Tensor] | None = None,
) -> torch.Tensor:
    """The layer's FP32 result for a few tokens, each of which names an expert at most once.

    Every token goes through every expert that any of them uses, and the routes select afterwards.
    That wastes arithmetic to dequantise each expert once, in a few large operations. `lora` is
    the adapters, and each token's.
    """
    x_scale, h_scale = static_scales(act_format)
    activation = Activation(workload.activation, workload.alpha, workload.beta, workload.limit)
    to_fp8 = x.is_cuda and act_format == "fp8_token"

    def rounded(rows: torch.Tensor, scale: float | None) -> torch.Tensor:
        return fake_quantize(rows.bfloat16().float(), act_format, scale, dtype=torch.float32)

    plain_x, x = x, rounded(x, x_scale)
    local = local_ids(workload, ids).T
    table = x.new_zeros(workload.local_experts + 1, len(x))
    share = table.scatter(0, local, route_weights.T.float()).unsqueeze(-1)
    routed = table.scatter(0, local, 1.0).unsqueeze(-1)
    used = routed[:-1].any(1).flatten().nonzero().flatten()
    # The CPU is quicker on an expert that stays in its cache.
    at_once = CHUNK_ELEMENTS // (workload.w1_rows * workload.hidden) if x.is_cuda else 1
    out = torch.zeros_like(x)
    for start in range(0, len(used), max(1, at_once)):
        experts = used[start : start + max(1, at_once)]
        z = x @ decode(weights.w1, experts, to_fp8, torch.float32).mT
        if lora:
            factors = [each[:, experts] for each in lora[0]]
            z = z.bfloat16().float() if x.is_cuda else z
            z += _low_rank(plain_x, factors[0], factors[1], lora[1])
        if workload.weight_on_input:
            z *= share[experts]
        if weights.w1_bias is not None:
            z += weights.w1_bias[experts].unsqueeze(1)
        gate, up = z.chunk(2, -1) if workload.gated else (z, z)
        h = activate(activation, 0, gate, up)
        y = rounded(h, h_scale) @ decode(weights.w2, experts, to_fp8, torch.float32).mT
        if lora:
            y += _low_rank(h, factors[2], factors[3], lora[1])
        if weights.w2_bias is not None:
            y += weights.w2_bias[experts].unsqueeze(1)
        out += (y * (routed if workload.weight_on_input else share)[experts]).sum(0)
    return out


def shared_rows(case: Case, block: BlockWeights, x: torch.Tensor) -> torch.Tensor:
    """What a block's shared expert, whose case this is, adds to a few tokens' results."""
    assert block.shared is not None
    ids = x.new_zeros(len(x), 1, dtype=torch.int32)
    share = ids + 1.0 if block.gate is None else (x.float() @ block.gate.float().T).sigmoid()
    return reference_rows(case.workload, block.shared, case.act_format, x, ids, share)
