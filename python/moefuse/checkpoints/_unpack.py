"""Takes experts out of their layers again, exactly as they went in."""

from dataclasses import replace
from typing import Any

import torch

from moefuse._layer import MoE
from moefuse._layer_state import Stack
from moefuse.checkpoints._block import Block
from moefuse.checkpoints._matrix import Expert, Matrix
from moefuse.checkpoints._mixed import MixedMoE


def narrowed(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """In `dtype`, if that changes no value."""
    cast = tensor.to(dtype)
    return cast if torch.equal(cast.to(tensor.dtype), tensor) else tensor


def _expert(weights: dict[str, Any], stack: Stack, dtype: torch.dtype) -> Expert:
    """From the arguments of `pack_expert`. The biases are narrowed to `dtype`."""
    w1 = weights["w1"] if isinstance(weights["w1"], tuple) else (weights["w1"],)
    first, second = (weights.get(name) for name in ("w1_bias", "w2_bias"))
    biases = [*([None] * len(w1) if first is None else first.chunk(len(w1))), second]
    scales = [stack.static_scale("x_scale")] * len(w1) + [stack.static_scale("h_scale")]
    return tuple(
        replace(
            Matrix.from_tensor(matrix),
            bias=None if bias is None else narrowed(bias, dtype),
            input_scale=scale,
        )
        for matrix, bias, scale in zip((*w1, weights["w2"]), biases, scales, strict=True)
    )


def unpack_routed(layer: MoE | MixedMoE, row: int, dtype: torch.dtype) -> Expert:
    layer, row = layer._rows[row] if isinstance(layer, MixedMoE) else (layer, row)
    return _expert(layer.unpack_expert(row), Stack(layer), dtype)


def unpack_shared(block: Block, dtype: torch.dtype) -> Expert | None:
    if block._shared is not None:
        return unpack_routed(block._shared, 0, dtype)
    layer = _first_layer(block)
    if not layer._info["has_shared_expert"]:
        return None
    stack = Stack(layer, shared=True)
    return _expert(stack.expert(stack.read(), 0), stack, dtype)


def _first_layer(block: Block) -> Any:
    return block._layer.layers[0] if isinstance(block._layer, MixedMoE) else block._layer


def block_tensors(block: Block, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """All but its experts, by their names in its checkpoint."""
    stored, router = block._stored, block.router
    checkpoint, family = stored.checkpoint, stored.checkpoint.family
    if checkpoint.norms or family.expert_scale:
        raise NotImplementedError(f"the norms of a {checkpoint.model_type} block cannot be saved")
    weights = {f"{family.router}.weight": router.weight, f"{family.router}.bias": router.logit_bias}
    if family.shared_gate and checkpoint.shared_width():
        alone: Any = block._shared
        gate = alone.router.weight if alone else _first_layer(block)._shared_gate
        weights[f"{family.shared_gate}.weight"] = gate
    if checkpoint.has_latent and family.latent:
        steps = block._parts.routed_input, block._parts.routed_output
        for name, (linear,) in zip(family.latent, steps, strict=True):
            weights |= {f"{name}.{role}": each for role, each in linear.named_buffers()}
    named = {name: narrowed(each, dtype) for name, each in weights.items() if each is not None}
    if router.bias is not None:
        named[str(family.selection_bias)] = router.bias
    if router.table is not None:
        named[str(family.hash_table)] = router.table.long()
    return {stored.prefix + name: each for name, each in named.items()}
