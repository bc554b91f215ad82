"""A checkpoint's folder while it is written: it appears whole or not at all."""

import json
import mmap
import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from moefuse.checkpoints._settings import Json

SHARD_BYTES = 2 * 10**9
_CHUNK_BYTES = 128 << 20
_NO_ROOM = torch.empty(0, dtype=torch.uint8, device="cpu")
_UNITS = {"": 0, "K": 1, "M": 2, "G": 3, "T": 4}


def parse_size(name: str, size: int | str) -> int:
    """Bytes, or a string such as "500MB" or "2GiB"."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(I?))?B?", str(size).upper())
    nbytes = found and int(float(found[1]) * (1024 if found[3] else 1000) ** _UNITS[found[2] or ""])
    if not nbytes:
        raise ValueError(f"{name} is {size!r}, but must be a positive size such as '2GB'")
    return nbytes


class Output:
    """A context in which `put` adds tensors and `finish` makes them a checkpoint.

    Until then they lie in a hidden folder, under names that no loader looks for, so even a killed
    process leaves no checkpoint. Leaving the context in any other way removes all that it made.
    """

    def __init__(self, folder: Path, shard_bytes: int) -> None:
        self.folder = folder
        self.nbytes = 0
        self._shard_bytes = shard_bytes
        self._staging = folder / ".incomplete"
        self._held: dict[str, torch.Tensor] = {}
        self._held_bytes = 0
        self._large: list[torch.Tensor] = []  # Those of them that were not copied.
        self._room = _NO_ROOM  # What is left of the last chunk.
        self._shards: list[list[str]] = []  # The names of the tensors in each.
        self._staged: dict[str, Path] = {}  # By their final names.
        self._made: list[Path] = []  # Outermost first.

    def __enter__(self) -> "Output":
        try:
            self._make_folder(self.folder)
            self._staging.mkdir()  # Fails if another process is writing here.
        except BaseException:
            self._undo()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        shutil.rmtree(self._staging, ignore_errors=True)
        self._undo()

    def _make_folder(self, folder: Path) -> None:
        for path in [*reversed(folder.parents), folder]:
            if not path.is_dir():
                path.mkdir()
                self._made.append(path)

    def _undo(self) -> None:
        for path in reversed(self._made):
            with suppress(OSError):
                path.rmdir() if path.is_dir() else path.unlink()

    def _stage(self, name: str) -> Path:
        self._staged[name] = self._staging / f"{len(self._staged)}.part"
        return self._staged[name]

    def copy(self, files: Mapping[str, Path]) -> None:
        """Files that the folder has already, such as a tokenizer saved before, are kept."""
        for name, path in files.items():
            if not (self.folder / name).exists():
                shutil.copyfile(path, self._stage(name))

    def put_json(self, name: str, value: Json) -> None:
        self._stage(name).write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")

    def put(self, name: str, tensor: torch.Tensor) -> None:
        if self._held and self._held_bytes + tensor.nbytes > self._shard_bytes:
            self._write_shard()
        self._held[name] = self._keep(tensor)
        self._held_bytes += tensor.nbytes
        self.nbytes += tensor.nbytes

    def _keep(self, tensor: torch.Tensor) -> torch.Tensor:
        """Small ones are copied into chunks. Among temporaries, they would double the heap."""
        chunk, size = min(self._shard_bytes, _CHUNK_BYTES), tensor.nbytes
        if not 0 < size <= chunk // 4:
            tensor = tensor.cpu().contiguous()
            is_tied = any(each.data_ptr() == tensor.data_ptr() for each in self._large)
            self._large.append(tensor.clone() if is_tied else tensor)
            return self._large[-1]
        if size > len(self._room):
            # malloc may keep a freed chunk resident, and put the next one beside it.
            pages = mmap.mmap(-1, chunk, mmap.MAP_PRIVATE)
            self._room = torch.frombuffer(pages, dtype=torch.uint8)
        place, self._room = self._room[:size], self._room[size + -size % 16 :]
        return place.view(tensor.dtype).view(tensor.shape).copy_(tensor)

    def _write_shard(self) -> None:
        path = self._staging / f"shard-{len(self._shards)}.part"
        try:
            save_file(self._held, path, {"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"cannot write to {self.folder}: {error}") from error
        self._shards.append(list(self._held))
        self._held, self._held_bytes, self._room = {}, 0, _NO_ROOM
        self._large = []

    def finish(self, config: Json) -> None:
        self._write_shard()
        count = len(self._shards)
        where: dict[str, str] = {}
        for index, names in enumerate(self._shards):
            number = f"-{index + 1:05}-of-{count:05}" if count > 1 else ""
            self._staged[f"model{number}.safetensors"] = self._staging / f"shard-{index}.part"
            where |= dict.fromkeys(names, f"model{number}.safetensors")
        if count > 1:
            listing = {"metadata": {"total_size": self.nbytes}, "weight_map": where}
            self.put_json("model.safetensors.index.json", listing)
        self.put_json("config.json", config)  # The last to be moved.
        for path in self._staged.values():
            shutil.copymode(self._staged["config.json"], path)  # A shard starts as private.
            with path.open("rb") as file:
                os.fsync(file.fileno())  # A full disk may show only here.
        for name, path in self._staged.items():
            self._make_folder((self.folder / name).parent)
            self._made.append(self.folder / name)
            path.rename(self.folder / name)
        self._made.clear()
