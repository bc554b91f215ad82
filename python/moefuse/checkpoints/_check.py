"""Compares a loaded block with plain FP32 torch on the dequantised, stored weights."""

import re
from dataclasses import replace

import torch

from moefuse._activation import Activation
from moefuse._plain import ROUNDED_IN_FAST_MODE, activate, keep_four_bits
from moefuse._router import Routes
from moefuse.checkpoints._block import Block
from moefuse.checkpoints._checkpoint import StoredBlock
from moefuse.checkpoints._matrix import Expert, Matrix
from moefuse.checkpoints._mixed import MixedMoE

# Tensors that may well be all zeros.
_MAY_BE_ZERO = re.compile(r".*(bias|qzeros|zero_point|g_idx)")
# A run of zero bytes is suspect from an eighth of a tensor on, within these bounds.
_SHORTEST_RUN, _LONGEST_RUN = 256, 4 << 20


def _project(matrix: Matrix, x: torch.Tensor, to_fp8: bool = False) -> torch.Tensor:
    """`to_fp8` rounds the weights as the fast mode does, which is before their tensor scale."""
    if to_fp8 and matrix.format in ROUNDED_IN_FAST_MODE:
        unscaled = matrix if matrix.tensor_scale is None else replace(matrix, tensor_scale=1.0)
        weights = keep_four_bits(unscaled.dequantize(torch.float32, x.device))
        weights *= matrix.tensor_scale or 1.0
    else:
        weights = matrix.dequantize(torch.float32, x.device)
    y = x @ weights.T
    return y if matrix.bias is None else y + matrix.bias.to(y)


def _run_expert(
    expert: Expert, activation: Activation, x: torch.Tensor, to_fp8: bool
) -> torch.Tensor:
    halves = [_project(matrix, x, to_fp8) for matrix in expert[:-1]]
    return _project(expert[-1], activate(activation, 0, halves[0], halves[-1]), to_fp8)


def planned_format(block: Block, tokens: int) -> str:
    """That of the routed experts' activations in a call of `tokens` tokens."""
    held = block.experts
    assert held is not None
    layers = held.layers if isinstance(held, MixedMoE) else [held]
    formats = (layer.plan(tokens, block.router.top_k).act_format for layer in layers)
    return next((each for each in formats if each != "bf16"), "bf16")


def _normed(stored: StoredBlock, place: str, x: torch.Tensor) -> torch.Tensor:
    gain, epsilon = stored.gain(place, x.device), stored.checkpoint.norm_epsilon
    if gain is None or epsilon is None:
        return x
    return gain * x / (x.square().mean(-1, keepdim=True) + epsilon).sqrt()


def _reference(
    stored: StoredBlock, block: Block, x: torch.Tensor, routes: Routes, to_fp8: bool
) -> torch.Tensor:
    activation = stored.checkpoint.activation(stored.layer)
    latent, scale = stored.latent(), stored.expert_scale(x.device)
    routed_x = _normed(stored, "routed_input", x)
    if latent:
        routed_x = _project(latent[0], routed_x)
    y = torch.zeros_like(routed_x)
    for index in range(block.num_experts):
        tokens, slots = torch.where(routes.ids == index)
        weights = routes.weights[tokens, slots, None] * (1 if scale is None else scale[index])
        expert = stored.expert(index)
        if stored.checkpoint.family.weight_on_input:
            y[tokens] += _run_expert(expert, activation, weights * routed_x[tokens], to_fp8)
        else:  # A table may name an expert twice.
            y.index_add_(
                0, tokens, weights * _run_expert(expert, activation, routed_x[tokens], to_fp8)
            )
    y = _normed(stored, "routed_output", y)
    if latent:
        y = _project(latent[1], y)
    if shared := stored.shared_expert():
        gate = stored.shared_gate()
        share = _project(gate, x).sigmoid() if gate else 1
        activation = stored.checkpoint.activation(stored.layer, shared=True)
        to_fp8 &= block.experts is not None and block.experts.act_format != "adaptive"
        result = _run_expert(shared, activation, _normed(stored, "shared_input", x), to_fp8)
        y += _normed(stored, "shared_output", result) * share
    return _normed(stored, "output", y)


def _has_blank_run(tensor: torch.Tensor) -> bool:
    data = tensor.reshape(-1).view(torch.uint8)
    run = min(max(len(data) // 8, _SHORTEST_RUN), _LONGEST_RUN, len(data))
    return not (data.unfold(0, run, run).amax(1).all() and data[-run:].any())


def blank_tensors(stored: StoredBlock) -> list[str]:
    """The weights and scales with a long run of zero bytes, as a broken download leaves them.

    The layer and the reference would agree on those. It takes the bytes to find them, because in
    INT4 they do not decode to zeros.
    """
    files, found = stored.checkpoint.files, []
    stacks = tuple(stored.prefix + name for name in stored.routed.stacks)
    for name in stored.names():
        if _MAY_BE_ZERO.fullmatch(name):
            continue
        tensor = files.tensor(name)
        if name.startswith(stacks) and tensor.dim() > 1:
            blank = (index for index, part in enumerate(tensor) if _has_blank_run(part))
            found += [f"{files.where(name)}[{index}]" for index in blank]
        elif _has_blank_run(tensor):
            found.append(files.where(name))
    return found


def router_is_finite(block: Block) -> bool:
    """A router passes over an expert whose score is NaN, so no output would show it."""
    logits = block.router_logits(torch.ones(block.hidden_size, device=block.device))
    return all(part is None or part.isfinite().all() for part in (logits, block.router.bias))


def worst_row_error(stored: StoredBlock, block: Block, tokens: int) -> float:
    """The largest relative L2 error of a row, on seeded normal inputs. NaN if either has one.

    `tokens` rows go through the router, and then one more to each expert alone. The reference takes
    the block's own routes, so that a near-tie cannot count as an error.
    """
    experts, device = block.num_experts, block.device
    generator = torch.Generator().manual_seed(stored.layer)
    x = torch.randn(tokens + experts, block.hidden_size, generator=generator)
    x = x.to(device, torch.bfloat16)
    table, input_ids = block.router.table, None
    if table is not None:
        input_ids = torch.randint(len(table), (tokens,), generator=generator).to(device)
    chosen = block.router(block.router_logits(x[:tokens]), input_ids)
    ids = chosen.ids.new_full((experts, block.router.top_k), -1)
    ids[:, 0] = torch.arange(experts, device=device)
    weights = torch.ones_like(ids, dtype=torch.float32)

    routes = Routes(torch.cat([chosen.ids, ids]), torch.cat([chosen.weights, weights]))
    to_fp8 = device.type == "cuda" and planned_format(block, tokens) == "fp8_token"
    with torch.autocast(device.type, enabled=False):
        expected = _reference(stored, block, x.float(), routes, to_fp8)
    stored.checkpoint.files.close()
    got = torch.cat(
        [block(x[:tokens], input_ids), block._compose(x[tokens:], Routes(ids, weights))]
    )
    errors = (got.float() - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)
    return errors.max().item()
