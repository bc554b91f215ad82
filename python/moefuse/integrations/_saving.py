"""`save_pretrained`: the checkpoint that a model came from, with the model's present values."""

import os
import re
import warnings
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from moefuse.checkpoints._block import Block
from moefuse.checkpoints._matrix import FLOATS, Expert, dtype_name
from moefuse.checkpoints._output import SHARD_BYTES, Output, parse_size
from moefuse.checkpoints._settings import Json
from moefuse.checkpoints._unpack import block_tensors, unpack_routed, unpack_shared
from moefuse.checkpoints._write import Writer
from moefuse.integrations._find_experts import Found, is_unread_by_transformers
from moefuse.integrations._origins import Origin
from moefuse.integrations._packed_experts import ModuleExperts

if TYPE_CHECKING:
    from moefuse.integrations._pretrained import Provenance

# A draft head, a block of a vision tower, or else a whole branch of the model.
_PART = re.compile(r".*?\.\d+\.|[^.]*")


def _changed(stored: Json, before: Json, now: Json) -> Json:
    """`stored` with the changes that turned `before` into `now`."""
    result = dict(stored)
    for key, value in now.items():
        if key.startswith("_") or (key in before and before[key] == value):
            continue
        parts = stored.get(key), before.get(key), value
        is_section = key.endswith("_config") and all(isinstance(each, dict) for each in parts)
        result[key] = _changed(*parts) if is_section else value  # type: ignore[arg-type]
    return result


def _with_dtype(config: Json, dtype: torch.dtype) -> Json:
    keys = [key for key in ("dtype", "torch_dtype") if key in config] or ["dtype"]
    config = config | dict.fromkeys(keys, dtype_name(dtype))
    text = config.get("text_config")
    return config | {"text_config": _with_dtype(text, dtype)} if text else config


def _calibrated(expert: Expert, stored: Expert) -> Expert:
    """A layer keeps its inputs' static scales only if it uses them."""
    return tuple(
        replace(matrix, input_scale=matrix.input_scale or source.input_scale)
        for matrix, source in zip(expert, stored, strict=True)
    )


def settings_of(model: Any) -> tuple[Json, Json | None]:
    """Its config and its generation config."""
    generation = getattr(model, "generation_config", None)
    return model.config.to_dict(), generation and generation.to_diff_dict()


class _Saver:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._source: Provenance = model._provenance
        self._files, self._config = self._source.files, self._source.config
        self._is_quantized = bool(self._config.quantization())

    def _present_config(self) -> Json:
        before, now = self._source.settings[0], settings_of(self._model)[0]
        if self._source.is_text:
            before, now = {"text_config": before}, {"text_config": now}
        return _with_dtype(_changed(self._files.config, before, now), self._model.dtype)

    def _own_tensors(self) -> dict[str, torch.Tensor]:
        """All but the stand-ins', by the model's names."""
        model, origins = self._model, self._source.origins
        parameters = dict(model.named_parameters(remove_duplicate=False))
        held = dict(model.named_buffers(remove_duplicate=False)) | parameters
        for name in sorted((parameters.keys() - origins.wanted) | (origins.wanted.keys() - held)):
            raise ValueError(f"{name} was added or removed after loading, so it cannot be saved")
        for name in sorted(origins.wanted.keys() - origins.keys()):
            tie = str(origins.tie_of(name))
            if not torch.equal(held[name], held[tie].to(held[name].device)):
                raise ValueError(f"{name} now differs from {tie}, but the config ties the two")
        return {name: held[name].detach() for name in origins}

    def _experts(self, packed: Any, found: Found) -> Iterator[Expert]:
        for index in range(packed.num_experts):
            expert = unpack_routed(packed.experts, index, self._model.dtype)
            yield _calibrated(expert, found.routed.expert(index)) if self._is_quantized else expert

    def _shared(self, packed: Any) -> Expert | None:
        shared = unpack_shared(packed, self._model.dtype) if isinstance(packed, Block) else None
        if shared and self._is_quantized:
            return _calibrated(shared, packed._stored.shared_expert())
        return shared

    def _put_origin(self, writer: Writer, origin: Origin, values: dict[str, torch.Tensor]) -> None:
        own = {name: values.pop(name) for name in origin.targets}
        for name, tensor in origin.revert(own, self._model.config).items():
            writer.put(name, tensor)

    def _put_packed(self, writer: Writer, packed: Any, found: Found, waiting: Json) -> None:
        """`waiting` holds stacks that are stored together with those of a later module."""
        experts = self._experts(packed, found)
        if isinstance(found.routed, ModuleExperts) and set(packed.formats) == {"bf16"}:
            waiting |= zip(found.origins, found.routed.stacks(experts), strict=True)
            for origin in found.origins.values():
                if waiting.keys() >= set(origin.targets):
                    self._put_origin(writer, origin, waiting)
        else:
            writer.put_experts(found, packed.num_experts, experts)
        if isinstance(packed, Block):
            for name, tensor in block_tensors(packed, self._model.dtype).items():
                writer.put(name, tensor)
            if shared := self._shared(packed):
                writer.put_shared(packed._stored.shared_names(), shared)

    def _put_unloaded(self, writer: Writer) -> list[str]:
        """Copies vision towers and draft heads. Returns the parts that are in the old dialect."""
        files, source = self._files, self._source
        read = {name for origin in source.origins.values() for name, _ in origin.parts}
        linears = {name.removesuffix(".weight") for name in read} if self._is_quantized else set()
        read.update(chain.from_iterable(found.names for found in source.experts.values()))
        parts: dict[str, list[str]] = {}
        for name in files.names():
            if name not in read and name.rpartition(".")[0] not in linears:
                parts.setdefault(_PART.findall(name)[0].rstrip("."), []).append(name)
        left_out = []
        for part, names in parts.items():
            dtypes = {files.tensor(name).dtype for name in names}
            if self._is_quantized and dtypes - {*FLOATS, torch.int64, torch.bool}:
                left_out.append(part)
                continue
            for name in names:
                writer.put(name, files.tensor(name))
        return left_out

    def write(self, output: Output) -> list[str]:
        files, source, values = self._files, self._source, self._own_tensors()
        output.copy(files.companions())
        if (generation := settings_of(self._model)[1]) and generation != source.settings[1]:
            output.put_json("generation_config.json", generation)
        modules = {path: self._model.get_submodule(path) for path in source.experts}
        formats = {name for each in modules.values() for name in "+".join(each.formats).split("+")}
        formats |= {each.format for m in modules.values() for each in self._shared(m) or ()}
        is_unread = is_unread_by_transformers(self._config, source.experts, source.origins)
        writer = Writer(output, self._config, formats, is_unread)
        waiting: Json = {}
        for path, found in source.experts.items():
            self._put_packed(writer, modules[path], found, waiting)
            files.close()
        for name, origin in source.origins.items():
            if name in values:
                self._put_origin(writer, origin, values)
        notes = []
        if left_out := self._put_unloaded(writer):
            names = ", ".join(left_out)
            notes.append(f"left out {names}: not loaded, and quantised in the source's dialect")
        if not files.path().exists():
            notes.append(f"{files.source} is gone, so no tokenizer was copied from it")
        return notes + writer.finish(self._present_config())


def save_pretrained(
    model: Any,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    *,
    max_shard_size: int | str = SHARD_BYTES,
    safe_serialization: bool = True,
) -> None:
    """Writes the model, with its experts still quantised, and its source's tokenizer.

    Warns if stock transformers or vLLM would misread the result.
    """
    source = model._provenance
    if any(model.get_submodule(path)._parallel.scheme for path in source.experts):
        raise NotImplementedError(
            "a model that was loaded with parallel holds only a part of its experts; load it "
            "without, or use `moefuse quantize`"
        )
    if names := list(model._adapters.loaded):
        raise NotImplementedError(
            f"the model has the adapters {names}, which cannot be merged into packed experts; "
            "call delete_adapter to save it without them"
        )
    if not safe_serialization:
        raise NotImplementedError("safe_serialization is False; only safetensors are written")
    limit = parse_size("max_shard_size", max_shard_size)
    if not is_main_process:
        return
    folder = Path(save_directory).expanduser()
    for path in chain(folder.glob("config.json"), folder.glob("model*.safetensors*")):
        raise FileExistsError(f"{folder} already holds {path.name}; name another folder")
    with source.files.reading(), Output(folder, limit) as output:
        notes = _Saver(model).write(output)
    for note in notes:
        warnings.warn(note, UserWarning, stacklevel=2)
