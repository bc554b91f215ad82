"""Before moefuse stands in for a module, the two must agree on a few tokens.

A flag that a later transformers adds then stops the model, and does not change its results.
"""

import copy
import inspect
import json
import re
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from moefuse.checkpoints._block import load_block
from moefuse.checkpoints._builder import Options
from moefuse.checkpoints._config import AnyConfig, Config
from moefuse.integrations._formula import find_formula
from moefuse.integrations._packed_experts import (
    ModuleExperts,
    PackedExperts,
    Run,
    sizes,
    stack_names,
)

_TOKENS = 8
_LIMIT = 0.02  # For the mean of the rows' relative errors. Rounding to BF16 gives about 0.5%.
_FEW, _NARROW = 4, 16  # The experts of a twin, and their width.
_SAYS_NOTHING = "on random weights its results are zero or not finite"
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
    "shared_intermediate_size": 80,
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


def _require_agreement(
    module: torch.nn.Module, theirs: _Forward, ours: _Forward, hidden: int, like: torch.Tensor
) -> bool:
    """Raises if they differ. Returns False if `theirs` gave only zeros or NaNs, which say nothing.

    The tokens have the dtype and device of `like`. Half of them are large enough to reach a clamp.
    """
    x = torch.randn(_TOKENS, hidden, generator=torch.Generator().manual_seed(0), device="cpu")
    x[::2] *= 8
    x = x.bfloat16().to(like.device, like.dtype)
    with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
        expected, found = theirs(x.clone()).float(), ours(x).float()
    sizes = expected.norm(dim=1)
    telling = sizes.isfinite() & (sizes > 0)
    error = ((found - expected).norm(dim=1) / sizes)[telling].mean().item()
    if telling.any() and not error <= _LIMIT:
        raise _refusal(module, f"on {_TOKENS} random tokens the two differ by {error:.1%}")
    return bool(telling.any())


def require_own_forward(module: Any, ours: Run) -> bool:
    """Compares an experts module with `ours` on random routes. Returns whether that was telling."""
    (count, hidden, _), like = sizes(module), module.down_proj
    generator = torch.Generator().manual_seed(0)
    scores = torch.rand(_TOKENS, count, generator=generator, dtype=torch.float32, device="cpu")
    weights, ids = scores.to(like.device).topk(min(2, count))
    weights = (weights * 0.75).bfloat16().to(like.dtype)
    theirs = partial(inspect.unwrap(type(module).forward), module)
    return _require_agreement(
        module, lambda x: theirs(x, ids, weights), lambda x: ours(x, ids, weights), hidden, like
    )


def _randomized(twin: Any) -> Any:
    """From the meta device."""
    twin = twin.to_empty(device="cpu").float().eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for tensor in (*twin.parameters(), *twin.buffers()):
        if tensor.is_floating_point():
            tensor.copy_(tensor.normal_(std=0.125, generator=generator).bfloat16())
        else:  # A table of experts.
            tensor.copy_(torch.arange(tensor.shape[-1] if tensor.ndim else 1, device="cpu"))
    return twin


def _distinct(modules: Iterable[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    """One of each kind, from pairs of anything and a module."""
    kinds = {}
    for key, module in modules:
        shapes = tuple((name, each.shape) for name, each in module.state_dict().items())
        kinds[repr(module), shapes, *_attributes(module)] = key, module
    return list(kinds.values())


def _check_experts(module: Any) -> None:
    own = {name for name in module.state_dict() if "." not in name}
    if getattr(module, "has_post_expert_norm", False) is False:
        own = set(module.state_dict())
    if unknown := own.difference(stack_names(module)):
        raise _refusal(module, f"it has {', '.join(sorted(unknown))}")
    twin, (count, hidden, width) = copy.deepcopy(module), sizes(module)
    for name in stack_names(module):  # H stays, because norms and reshapes depend on it.
        stack = getattr(module, name)
        turned = module.is_transposed and stack.ndim == 3
        axis = 1 + (name.startswith("down") != turned)
        if axis < stack.ndim:
            stack = stack.narrow(axis, 0, stack.shape[axis] // width * _NARROW)
        setattr(
            twin,
            name,
            torch.nn.Parameter(torch.empty(min(count, _FEW), *stack.shape[1:], device="meta")),
        )
    twin = _randomized(twin)
    getattr(twin, stack_names(twin)[0]).mul_(2.0 ** -(hidden.bit_length() // 2 - 3))  # By about √H.
    stored = ModuleExperts(twin, lambda name, index: getattr(twin, name)[index], str)
    if not require_own_forward(
        twin, PackedExperts(twin, stored, "", Options(), torch.device("cpu"))
    ):
        raise _refusal(twin, _SAYS_NOTHING)


def check_experts(modules: Iterable[Any], config: AnyConfig) -> None:
    """They hold no weights, so a narrow twin of each kind is packed, and compared with that."""
    for _, module in _distinct(enumerate(modules)):
        try:
            find_formula(module)
        except NotImplementedError as error:
            keys = [key for key in config.text.values if re.search(r"(^|_)act(ivation)?($|_)", key)]
            raise NotImplementedError(
                "; ".join([*map(config.text.describe, keys), str(error)])
            ) from None
        _check_experts(module)


def _check_block(block: Any, config: Any, row: Config, layer: int) -> None:
    settings, family = row.text.values, row.family
    if row.has_latent and not hasattr(block, str(family.latent and family.latent[0])):
        key = family.spellings.get("moe_latent_size", "moe_latent_size")
        raise NotImplementedError(
            f"{row.text.describe(key)}, but transformers' {type(block).__name__} has no latent "
            "experts; load_block reads them"
        )
    small = {key: size for key, size in _SMALL_SIZES.items() if settings.get(key)}
    config = copy.deepcopy(config)
    config.update(small)
    config._experts_implementation = "eager"
    takes_layer = "layer_idx" in inspect.signature(type(block)).parameters
    with torch.device("meta"):
        twin = type(block)(config, **{"layer_idx": layer} if takes_layer else {})
    twin = _randomized(twin)
    prefix = f"model.layers.{layer}.{family.module or family.block}."
    tensors = {prefix + name: each.clone() for name, each in twin.state_dict().items()}
    with tempfile.TemporaryDirectory() as folder:
        plain = {"model_type": row.model_type, "quantization_config": None, "dtype": "float32"}
        Path(folder, "config.json").write_text(json.dumps(settings | small | plain))
        save_file(tensors, Path(folder, "model.safetensors"))
        try:
            ours = load_block(folder, layer)
        except (ValueError, NotImplementedError) as error:
            if about_tensor := str(error).partition(".safetensors: ")[2]:
                raise _refusal(twin, about_tensor) from None
            raise type(error)(str(error).replace(folder, str(row.top.file.parent))) from None
    ids = torch.zeros(_TOKENS, dtype=torch.int64, device="cpu")

    def theirs(x: torch.Tensor) -> torch.Tensor:
        y = twin(x[None], input_ids=ids[None]) if family.hash_table else twin(x[None])
        return (y[0] if family.returns_pair else y).view(x.shape)

    like = torch.empty(0, dtype=torch.float32, device="cpu")
    if not _require_agreement(twin, theirs, lambda x: ours(x, ids), ours.hidden_size, like):
        raise _refusal(twin, _SAYS_NOTHING)


def check_blocks(blocks: dict[int, Any], config: Any, row: Config) -> None:
    """`blocks` are transformers' own, by layer.

    They hold no weights, and a real one's could be too large to expand. So a narrow twin is saved,
    loaded as any checkpoint is, and compared with what was loaded: once for each kind of block.
    """
    for layer, block in _distinct(blocks.items()):
        _check_block(block, config, row, layer)
