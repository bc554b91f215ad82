"""Random routings that are typical of their distribution and keep the weights cold."""

from collections.abc import Callable
from functools import cache

import torch

from moefuse.bench._workloads import Workload

ACTIVE_TOLERANCE = 0.01
_DRAW_ROUNDS = 8
_LOGITS_PER_ROUND = 1 << 22

# Turns logits [T, E] into ids and weights [T, k].
Route = Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]


def _hot_count(experts: int) -> int:
    return max(1, round(experts / 10))


@cache
def _skew_boost(experts: int, top_k: int) -> float:
    """What to add to the logits of a tenth of the experts so that they take half the rows."""
    logits = torch.randn(2048, experts, generator=torch.Generator().manual_seed(0))
    hot = torch.arange(experts) < _hot_count(experts)
    low, high = 0.0, 8.0
    for _ in range(10):
        boost = (low + high) / 2
        share = hot[(logits + boost * hot).topk(top_k).indices].float().mean()
        low, high = (boost, high) if share < 0.5 else (low, boost)
    return high


def expected_active_experts(workload: Workload, tokens: int, distribution: str) -> float:
    """How many local experts a call touches on average."""
    experts, top_k = workload.experts, workload.top_k
    hot = _hot_count(experts)
    # Each class of experts: how many there are, and how many of a token's slots they take.
    classes = [(experts, float(top_k))]
    if distribution == "skewed" and hot < experts:
        hot_slots = max(min(top_k / 2, hot), top_k - (experts - hot))
        classes = [(hot, hot_slots), (experts - hot, top_k - hot_slots)]
    active = sum(count * (1 - (1 - slots / count) ** tokens) for count, slots in classes)
    return active * workload.local_experts / experts


def local_ids(workload: Workload, ids: torch.Tensor) -> torch.Tensor:
    """Indices into the local weights, with `local_experts` standing for any other rank's expert."""
    local = ids.long() - workload.expert_offset
    here = (local >= 0) & (local < workload.local_experts)
    return torch.where(here, local, workload.local_experts)


def touched_experts(workload: Workload, ids: torch.Tensor) -> torch.Tensor:
    """For ids [..., T, k], a mask [..., local_experts] of the experts that have a row."""
    local = local_ids(workload, ids).flatten(-2)
    mask = local.new_zeros(*local.shape[:-1], workload.local_experts + 1)
    return mask.scatter_(-1, local, 1)[..., :-1].bool()


def _draw_logits(
    workload: Workload, shape: tuple[int, int, int], distribution: str, generator: torch.Generator
) -> torch.Tensor:
    """Normal logits [attempts, calls, tokens, experts]."""
    attempts, calls, tokens = shape
    experts, top_k, device = workload.experts, workload.top_k, generator.device
    logits = torch.randn(*shape, experts, generator=generator, device=device)
    call = torch.arange(calls, device=device).view(calls, 1, 1)
    if tokens == 1:
        # The calls walk through one shuffled list of the experts, k at a time: each call's largest
        # logits move to the experts whose turn it is.
        place = torch.rand(attempts, 1, 1, experts, generator=generator, device=device).argsort()
        turn = (place - call * top_k) % experts < top_k
        order = torch.rand(logits.shape, generator=generator, device=device) + 2 * turn
        return logits.scatter(-1, order.argsort(), logits.sort().values)
    if distribution == "skewed":
        # Hot experts are evenly spaced, so every rank has its share, and move from call to call.
        position = (torch.arange(experts, device=device) + call) % experts
        hot = position * _hot_count(experts) % experts < _hot_count(experts)
        logits += _skew_boost(experts, top_k) * hot
    return logits


def draw_routings(
    workload: Workload,
    route: Route,
    calls: int,
    tokens: int,
    distribution: str,
    active_experts: float,
    generator: torch.Generator,
) -> torch.Tensor:
    """Logits [calls, tokens, experts] whose routes touch about `active_experts` local experts.

    Sets of calls are drawn until one's mean is within ACTIVE_TOLERANCE; failing that, the closest
    is kept. Otherwise a few tokens' luck would decide the time.
    """
    attempts = max(1, min(64, _LOGITS_PER_ROUND // (calls * tokens * workload.experts)))
    drawn = []
    for _ in range(_DRAW_ROUNDS):
        logits = _draw_logits(workload, (attempts, calls, tokens), distribution, generator)
        ids = route(logits.flatten(0, 2))[0].view(attempts, calls, tokens, -1)
        means = touched_experts(workload, ids).sum(-1).float().mean(-1)
        miss, attempt = (means / active_experts - 1).abs().min(0)
        drawn.append((float(miss), logits[attempt].clone()))
        if miss <= ACTIVE_TOLERANCE:
            break
    return min(drawn, key=lambda candidate: candidate[0])[1]
