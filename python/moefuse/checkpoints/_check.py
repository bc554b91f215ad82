"""Compares a loaded block with plain FP32 torch on the dequantised, stored weights."""

import torch

from moefuse._activation import Activation
from moefuse._plain import activate
from moefuse.checkpoints._block import Block
from moefuse.checkpoints._checkpoint import Expert, StoredBlock
from moefuse.checkpoints._matrix import Matrix


def _project(matrix: Matrix, x: torch.Tensor) -> torch.Tensor:
    y = x @ matrix.dequantize(torch.float32, x.device).T
    return y if matrix.bias is None else y + matrix.bias.to(y)


def _run_expert(expert: Expert, activation: Activation, x: torch.Tensor) -> torch.Tensor:
    halves = [_project(matrix, x) for matrix in expert[:-1]]
    return _project(expert[-1], activate(activation, 0, halves[0], halves[-1]))


def _reference(stored: StoredBlock, block: Block, x: torch.Tensor) -> torch.Tensor:
    """The block's own routes are used, so that a near-tie cannot count as an error."""
    activation = stored.checkpoint.activation()
    routes = block.router(block.router_logits(x))
    latent = stored.latent()
    routed_x = _project(latent[0], x) if latent else x
    y = torch.zeros_like(routed_x)
    for index in routes.ids.unique().tolist():
        tokens, slots = torch.where(routes.ids == index)
        weights, expert = routes.weights[tokens, slots, None], stored.expert(index)
        if stored.checkpoint.family.weight_on_input:
            y[tokens] += _run_expert(expert, activation, weights * routed_x[tokens])
        else:
            y[tokens] += weights * _run_expert(expert, activation, routed_x[tokens])
    if latent:
        y = _project(latent[1], y)
    if shared := stored.shared_expert():
        gate = stored.shared_gate()
        y += _run_expert(shared, activation, x) * (_project(gate, x).sigmoid() if gate else 1)
    return y


def worst_row_error(stored: StoredBlock, block: Block, tokens: int) -> float:
    """The largest relative L2 error of a row, on seeded normal inputs. NaN if either has one."""
    generator = torch.Generator().manual_seed(stored.layer)
    x = torch.randn(tokens, block.hidden_size, generator=generator).to(block.device, torch.bfloat16)
    expected = _reference(stored, block, x.float())
    stored.checkpoint.files.close()
    errors = (block(x).float() - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)
    return errors.max().item()
