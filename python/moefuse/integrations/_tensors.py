"""Reads the tensors of a transformers model that are not experts."""

import re
from collections.abc import Iterable
from typing import Any

import torch

from moefuse.checkpoints._dialects import Dialect
from moefuse.checkpoints._files import Files
from moefuse.checkpoints._matrix import FLOATS, Stored, dtype_name
from moefuse.integrations._origins import Origin, Origins
from moefuse.integrations._placement import Placement


def plain_tensor(files: Files, name: str, like: torch.Tensor) -> torch.Tensor:
    """A view of the mapped file: it is unaligned, and changes with the file."""
    tensor = files.tensor(name)
    if tensor.dtype not in FLOATS if like.is_floating_point() else tensor.is_floating_point():
        kind = " or ".join(map(dtype_name, FLOATS if like.is_floating_point() else [like.dtype]))
        raise files.error(name, f"is {dtype_name(tensor.dtype)}, but must be {kind}")
    return tensor


def check_tensor(files: Files, name: str, value: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    if value.shape != like.shape:
        problem = f"has shape {list(value.shape)}, but the config implies {list(like.shape)}"
        raise files.error(name, problem)
    return value


def assign(model: Any, name: str, value: torch.Tensor) -> None:
    path, _, role = name.rpartition(".")
    module = model.get_submodule(path)
    if role in module._parameters and not isinstance(value, torch.nn.Parameter):
        value = torch.nn.Parameter(value, requires_grad=False)
    setattr(module, role, value)


def compute_buffers(model: Any, placement: Placement) -> None:
    """Fills the buffers that no checkpoint holds, such as the rotary frequencies."""
    for name, buffer in list(model.named_non_persistent_buffers(remove_duplicate=False)):
        assign(model, name, torch.empty_like(buffer, device=placement.device(name)))
    model.initialize_weights()  # Costs nothing for the tensors that are still on the meta device.


class TensorReader:
    def __init__(
        self, model: Any, origins: Origins, files: Files, dialect: Dialect, placement: Placement
    ) -> None:
        self._model, self._origins, self._files = model, origins, files
        self._dialect, self._placement = dialect, placement
        self._wide = [name.replace("*", ".*") for name in model._get_dtype_plan(model.dtype)]

    def _read(self, name: str, origin: Origin) -> torch.Tensor:
        """A copy, with a quantised matrix expanded."""
        files, target = self._files, origin.targets[0]
        like, device = self._origins.wanted[target], self._placement.device(target)
        is_wide = like.is_floating_point() and any(re.search(each, target) for each in self._wide)
        dtype = torch.float32 if is_wide else like.dtype
        prefix, _, role = name.rpartition(".")
        if role != "weight" or like.ndim != 2 or not like.is_floating_point():
            return plain_tensor(files, name, like).to(device, dtype, copy=True)
        rows = sum(len(self._origins.wanted[each]) for each in origin.targets) // len(origin.parts)
        shape: Any = (rows, like.shape[1])
        if origin.converter and name in files and (tensor := files.tensor(name)).dtype in FLOATS:
            shape = tuple(tensor.shape)
        stored = Stored(files, prefix, shape)
        others = self._origins.direct.intersection(files.names(f"{prefix}.")) - {name}
        stored.skip(*(other.removeprefix(f"{prefix}.") for other in others))
        return self._dialect.read(stored, has_bias=False).dequantize(dtype, device)

    def load(self, origin: Origin) -> None:
        model = self._model
        for target, value in origin.convert(
            lambda name: self._read(name, origin), model, model.config
        ).items():
            check_tensor(self._files, origin.parts[0][0], value, self._origins.wanted[target])
            is_part = value.untyped_storage().nbytes() > value.nbytes
            assign(model, target, value.to(self._placement.device(target), copy=is_part))

    def tie(self, experts: Iterable[str]) -> None:
        """Fills in what is not stored, those modules too. On another device a tensor is a copy."""
        model, origins = self._model, self._origins
        for path in experts:
            source = origins.tied[f"{path}.down_proj"].rpartition(".")[0]
            model.set_submodule(path, model.get_submodule(source))
        for target in origins.wanted.keys() - origins.keys():
            value = model.get_parameter_or_buffer(origins.tie_of(target))
            assign(model, target, value.to(self._placement.device(target)))
