"""Before moefuse stands in for a module, the two must agree on a few tokens.

A flag that a later transformers adds then stops the model, and does not change its results.
"""

import copy
import inspect
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from moefuse.checkpoints._block import load_block
from moefuse.checkpoints._checkpoint import Checkpoint

TOKENS = 8
_LIMIT = 0.02  # For the mean of the rows' relative errors. Rounding to BF16 gives about 0.5%.
_KNOWN_FLAGS = {
    "training",
    "has_gate",
    "has_bias",
    "has_post_expert_norm",
    "is_transposed",
    "is_concatenated",
}
_SMALL_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 48,
    "moe_intermediate_size": 16,
    "moe_latent_size": 48,
    "shared_expert_intermediate_size": 80,
    "moe_shared_expert_intermediate_size": 80,
}

_Forward = Callable[[torch.Tensor], torch.Tensor]


def _attributes(module: torch.nn.Module) -> list[tuple[str, Any]]:
    """The plain, public settings of a module and of its parts."""
    return [
        (name, value)
        for part in module.modules()
        for name, value in vars(part).items()
        if isinstance(value, int | float | str) and name[0] != "_" and name != "layer_idx"
    ]


def _refusal(module: torch.nn.Module, difference: str) -> NotImplementedError:
    flags = {name for name, value in _attributes(module) if value is True} - _KNOWN_FLAGS
    return NotImplementedError(
        f"{type(module).__name__} computes something that moefuse does not: {difference}"
        + (f". It sets {', '.join(sorted(flags))}" if flags else "")
    )


def require_agreement(
    module: torch.nn.Module, theirs: _Forward, ours: _Forward, hidden: int, like: torch.Tensor
) -> bool:
    """Raises if they differ. Returns False if `theirs` gave only zeros or NaNs, which say nothing.

    The tokens have the dtype and device of `like`. Half of them are large enough to reach a clamp.
    """
    x = torch.randn(TOKENS, hidden, generator=torch.Generator().manual_seed(0), device="cpu")
    x[::2] *= 8
    x = x.bfloat16().to(like.device, like.dtype)
    with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
        expected, found = theirs(x.clone()).float(), ours(x).float()
    sizes = expected.norm(dim=1)
    telling = sizes.isfinite() & (sizes > 0)
    error = ((found - expected).norm(dim=1) / sizes)[telling].mean().item()
    if telling.any() and not error <= _LIMIT:
        raise _refusal(module, f"on {TOKENS} random tokens the two differ by {error:.1%}")
    return bool(telling.any())


def _small_twin(block: Any, config: Any, sizes: dict[str, int], layer: int) -> Any:
    """A block of the same class and settings, with `sizes` and random weights."""
    config = copy.deepcopy(config)
    config.update(sizes)
    config._experts_implementation = "eager"
    takes_layer = "layer_idx" in inspect.signature(type(block)).parameters
    options = {"layer_idx": layer} if takes_layer else {}
    with torch.device("meta"):
        twin = type(block)(config, **options)
    twin = twin.to_empty(device="cpu").float().eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for tensor in (*twin.parameters(), *twin.buffers()):
        if tensor.is_floating_point():
            tensor.copy_(tensor.normal_(std=0.125, generator=generator).bfloat16())
        else:
            tensor.zero_()
    return twin


def _stored_tensors(twin: Any, checkpoint: Checkpoint, layer: int) -> dict[str, torch.Tensor]:
    family, tensors = checkpoint.family, twin.state_dict()
    names = {"router.weight": f"{family.router}.weight"}
    if len(family.projections) == 3:
        names |= zip(("experts.gate_up_proj", "experts.down_proj"), family.stacked, strict=True)
    else:  # Experts without a gate are never stored in stacks.
        for name in family.projections:
            for index, weight in enumerate(tensors.pop(f"experts.{name}", ())):
                tensors[f"experts.{index}.{name}.weight"] = weight
    prefix = checkpoint.prefix(layer)
    return {prefix + names.get(name, name): each.clone() for name, each in tensors.items()}


def _check_block(block: Any, config: Any, checkpoint: Checkpoint, layer: int) -> None:
    settings = checkpoint.text.values
    sizes = {key: size for key, size in _SMALL_SIZES.items() if settings.get(key)}
    twin = _small_twin(block, config, sizes, layer)
    with tempfile.TemporaryDirectory() as folder:
        small = settings | sizes | {"quantization_config": None, "dtype": "float32"}
        Path(folder, "config.json").write_text(json.dumps(small))
        save_file(_stored_tensors(twin, checkpoint, layer), Path(folder, "model.safetensors"))
        try:
            ours = load_block(folder, layer)
        except (ValueError, NotImplementedError) as error:
            if about_tensor := str(error).partition(".safetensors: ")[2]:
                raise _refusal(twin, about_tensor) from None
            real_folder = str(checkpoint.files.path().parent)
            raise type(error)(str(error).replace(folder, real_folder)) from None

    def theirs(x: torch.Tensor) -> torch.Tensor:
        y = twin(x[None])
        return (y[0] if checkpoint.family.returns_pair else y).view(x.shape)

    like = torch.empty(0, dtype=torch.float32, device="cpu")
    if not require_agreement(twin, theirs, ours, ours.hidden_size, like):
        raise _refusal(twin, "on random weights its results are zero or not finite")


def check_blocks(blocks: dict[int, Any], config: Any, checkpoint: Checkpoint) -> None:
    """`blocks` are transformers' own, by layer.

    They hold no weights, and a real one's could be too large to expand. So a narrow twin is saved,
    loaded as any checkpoint is, and compared with what was loaded: once for each kind of block.
    """
    kinds = {(repr(block), *_attributes(block)): layer for layer, block in blocks.items()}
    for layer in kinds.values():
        _check_block(blocks[layer], config, checkpoint, layer)
