"""FlashInfer's routing arguments and routing functions."""

from collections.abc import Mapping
from typing import Any

import torch

from moefuse._router import Router, Routes
from moefuse.compat._checks import member, ranked, shaped, typed
from moefuse.compat._jobs import Logits
from moefuse.compat.flashinfer.tllm_enums import RoutingMethodType as Method

_NAMES = {
    Method.Default: "softmax",
    Method.Renormalize: "renormalize",
    Method.DeepSeekV3: "deepseek_v3",
    Method.Llama4: "llama4",
    Method.RenormalizeNaive: "renormalize_naive",
    Method.TopK: "topk",
    Method.SigmoidRenorm: "sigmoid_renorm",
    Method.MiniMax2: "minimax2",
    Method.Sigmoid: "sigmoid",
    Method.TopKSigmoid: "topk_sigmoid",
    Method.LogitBiasSigmoidRenorm: "logit_bias_sigmoid_renorm",
    Method.LogitBiasSigmoid: "logit_bias_sigmoid",
}
_BIASED = (
    Method.DeepSeekV3,
    Method.MiniMax2,
    Method.LogitBiasSigmoidRenorm,
    Method.LogitBiasSigmoid,
)


def _router(call: Mapping[str, Any]) -> Router:
    """Each method reads the arguments that it does in FlashInfer, whose callers pass them all."""
    method = member("routing_method_type", call["routing_method_type"], Method)
    if method is Method.Unspecified:
        raise ValueError("routing_method_type is Unspecified; routing from logits needs a method")
    options: dict[str, Any] = {}
    if method in _BIASED:
        options = {"bias": call["routing_bias"], "scale": call["routed_scaling_factor"]}
    if method is Method.DeepSeekV3 and (call["n_group"] or 0) > 1:
        options |= {"n_group": call["n_group"], "topk_group": call["topk_group"]}
    if method is Method.SigmoidRenorm:
        options = {"renormalize": bool(call.get("norm_topk_prob", True))}
    return Router(_NAMES[method], call["top_k"], **options)


def given_routes(names: tuple[str, str], ids: Any, weights: Any, *shape: int) -> Routes:
    shaped(names[0], typed(names[0], ids, torch.int32), *shape)
    shaped(names[1], typed(names[1], weights, torch.bfloat16, torch.float32), *shape)
    return Routes(ids, weights)


def routing_of(call: Mapping[str, Any], tokens: int) -> Routes | Logits:
    """From the arguments of a trtllm function. The bias is read by each call, never copied."""
    shape = (tokens, call["top_k"] + (call.get("num_fused_shared_experts") or 0))
    if "routing_logits" in call:
        logits = shaped("routing_logits", call["routing_logits"], tokens, call["num_experts"])
        return _router(call), logits
    given = call["topk_ids"]
    if isinstance(given, tuple | list) and len(given) == 2:
        return given_routes(("topk_ids", "topk_weights"), given[0], given[1], *shape)
    return Routes.from_packed(shaped("topk_ids", typed("topk_ids", given, torch.int32), *shape))


def replay_rows(out: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """The rows of `routing_replay_out` that take `ids`."""
    ranked("routing_replay_out", typed("routing_replay_out", out, torch.int16), "tokens", "top_k")
    if out.device != ids.device:
        raise ValueError(f"routing_replay_out is on {out.device}; expected {ids.device}")
    return shaped("routing_replay_out", out[: len(ids)], *ids.shape)


def check_shared_experts(
    shared: int, method: int, top_k: int, num_experts: int, local_experts: int
) -> None:
    if shared < 0:
        raise ValueError(f"num_fused_shared_experts is {shared}; it cannot be negative")
    rules = {
        "DeepSeekV3 routing": method == Method.DeepSeekV3,
        "every expert on this rank": local_experts == num_experts,
        "at most 32 slots for each token": top_k + shared <= 32,
        "at most 512 experts in all": num_experts + shared <= 512,
    }
    for rule, holds in rules.items():
        if shared and not holds:
            raise ValueError(f"num_fused_shared_experts is {shared}, which needs {rule}")


def fused_topk_deepseek(
    scores: torch.Tensor,
    bias: torch.Tensor,
    n_group: int,
    topk_group: int,
    topk: int,
    routed_scaling_factor: float,
    topk_values: torch.Tensor,
    topk_indices: torch.Tensor,
    launch_with_pdl: bool = True,
    routing_replay_out: torch.Tensor | None = None,
    *,
    backend: str = "default",
) -> None:
    """Routes the logits in `scores` as DeepSeek-V3 does, into `topk_values` and `topk_indices`."""
    groups: dict[str, Any] = {"n_group": n_group, "topk_group": topk_group}
    router = Router("deepseek_v3", topk, bias=bias, scale=routed_scaling_factor, **groups)
    ids, weights = router(scores)
    typed("topk_values", topk_values, torch.float32, torch.bfloat16, torch.float16)
    typed("topk_indices", topk_indices, torch.int32, torch.int64)
    shaped("topk_values", topk_values, *ids.shape)
    shaped("topk_indices", topk_indices, *ids.shape)
    if routing_replay_out is not None:
        replay_rows(routing_replay_out, ids).copy_(ids)
    topk_values.copy_(weights)
    topk_indices.copy_(ids)


def hash_topk(
    router_logits: torch.Tensor,
    input_ids: torch.Tensor,
    tid2eid: torch.Tensor,
    num_fused_shared_experts: int = 0,
    routed_scaling_factor: float = 1.0,
    launch_with_pdl: bool = True,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Weights and ids. The caller scales the layer's output, so a shared slot has weight 1/c."""
    if num_fused_shared_experts not in (0, 1):
        raise ValueError(f"num_fused_shared_experts is {num_fused_shared_experts}; expected 0 or 1")
    top_k = ranked("tid2eid", tid2eid, "vocabulary", "top_k").shape[1]
    ids, weights = Router("hash", top_k, table=tid2eid)(router_logits, input_ids)
    if num_fused_shared_experts:
        ids = torch.nn.functional.pad(ids, (0, 1), value=router_logits.shape[-1])
        weights = torch.nn.functional.pad(weights, (0, 1), value=1 / routed_scaling_factor)
    return weights, ids
