"""Finds a checkpoint's files, in a folder or on the hub, and maps its tensors on demand."""

import bisect
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from moefuse._arguments import require_type
from moefuse._json import MAX_BYTES
from moefuse.checkpoints._hub import download, download_matching
from moefuse.checkpoints._settings import Json, Settings, read_object

# In the config of the checkpoints that moefuse writes.
VERSION_KEY, FORMAT_VERSION = "moefuse_format_version", 1

_MAX_INDEX_BYTES = 256 << 20  # About two million tensors.
# Tokenizer, templates, other configs, code and licence; but nothing that describes the weights.
_COMPANIONS = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py", "LICENSE*", "NOTICE*")
_COMPANIONS_BELOW = ("additional_chat_templates/*.jinja",)
_OF_WEIGHTS = re.compile(r"config\.json|.*\.index\.json|.*quant.*config\.json")
_BYTES_PER_NAME = 1 << 16  # Reading this many takes longer than parsing a name in a header.
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_GGUF = "GGUF is not supported; use the model's safetensors release"


def _is_inside(path: PurePosixPath) -> bool:
    return not path.is_absolute() and ".." not in path.parts


class Files:
    """A shard is downloaded and opened only when one of its tensors is asked for.

    Until a tensor or a name is, only the config has been read.
    """

    _CONFIG = "config.json"
    _SINGLE_FILE = "model.safetensors"
    _INDEX = f"{_SINGLE_FILE}.index.json"
    _PICKLES = "pytorch_model*.bin"

    def __init__(
        self,
        source: str | os.PathLike[str],
        revision: str | None = None,
        token: str | bool | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        local_files_only: bool = False,
        subfolder: str | None = None,
    ) -> None:
        if not isinstance(token, str | bool | None):
            raise TypeError(f"token must be a str or a bool, got {type(token).__name__}")
        require_type("local_files_only", local_files_only, bool)
        require_type("subfolder", subfolder, str, optional=True)
        self._subfolder = PurePosixPath(subfolder or "")
        if not _is_inside(self._subfolder):
            raise ValueError(f"subfolder is {subfolder!r}, but must be a path inside the model")
        given = {
            "token": token,
            "cache_dir": cache_dir and Path(cache_dir).expanduser(),
            "local_files_only": local_files_only or None,
        }
        self._client_options = {name: value for name, value in given.items() if value is not None}
        self.source = os.fspath(source)
        self._folder = Path(source).expanduser()
        self._revision = revision
        self._on_hub = self._locate()
        self._folder /= self._subfolder
        self._hub_failure: OSError | None = None
        self._open: dict[str, Any] = {}
        self._unpaid: dict[str, int] = {}  # The bytes still to read, to repay opening each shard.
        self._is_reading = False
        self._stamps: dict[str, tuple[int, int]] = {}
        config = self.json(self._CONFIG)
        if config is None:
            raise self._missing(self._CONFIG)
        self.config: Json = config
        self._check_version(Settings(config, self.path()))

    @staticmethod
    def _check_version(config: Settings) -> None:
        if VERSION_KEY in config.values and config.size(VERSION_KEY) > FORMAT_VERSION:
            raise NotImplementedError(
                f"{config.describe(VERSION_KEY)}, but this moefuse reads versions up to "
                f"{FORMAT_VERSION}; upgrade it"
            )

    def _download(self, name: str) -> Path:
        name = str(self._subfolder / name)
        return download(self.source, name, self._revision, **self._client_options)

    def _locate(self) -> bool:
        """Whether the source is on the hub; if so, settles on one commit of it."""
        if self._folder.is_dir():
            if self._revision is not None:
                raise ValueError(f"revision is for hub names, but {self.source} is a folder")
            return False
        if self.source.lower().endswith((".gguf", "-gguf")):
            raise NotImplementedError(f"{self.source}: {_GGUF}")
        if self._folder.exists():
            raise NotADirectoryError(
                f"{self.source} is a file; give the folder with {self._CONFIG}"
            )
        if not _HUB_NAME.fullmatch(self.source):
            raise FileNotFoundError(f"{self.source!r} is neither a folder nor a hub name")
        self._folder = self._download(self._CONFIG).parents[len(self._subfolder.parts)]
        self._revision = self._folder.name
        return True

    def _find(self, name: str, needed: bool = False) -> Path | None:
        """Without the hub, its cache serves as a folder would, unless it lacks a `needed` file."""
        path = self._folder / name
        if self._on_hub and not path.is_file():
            try:
                self._download(name)
            except FileNotFoundError:
                return None
            except (ConnectionError, PermissionError) as error:
                if needed:
                    raise
                if name != self._SINGLE_FILE:  # Its index is asked for next.
                    warnings.warn(f"{error}; going on without it", RuntimeWarning, stacklevel=2)
                self._hub_failure = error
        return path if path.is_file() else None

    def _missing(self, name: str) -> Exception:
        if self._hub_failure:
            return self._hub_failure
        if any(self._folder.glob("*.gguf")):
            return NotImplementedError(f"{self.source}: {_GGUF}")
        if name != self._CONFIG and any(self._folder.glob(self._PICKLES)):
            return NotImplementedError(
                f"{self.source} holds pickled weights, which are never read; save them as "
                "safetensors"
            )
        return FileNotFoundError(f"{self.path(name)} is missing")

    def path(self, name: str = "") -> Path:
        return self._folder / (name or self._CONFIG)

    def json(self, name: str) -> Json | None:
        """The object in a JSON file, or None if there is no such file."""
        path = self._find(name, needed=name == self._INDEX)
        limit = _MAX_INDEX_BYTES if name == self._INDEX else MAX_BYTES
        return read_object(path, limit) if path else None

    def companions(self) -> dict[str, Path]:
        """The files that a copy of the model with other weights should have too, by name."""
        patterns = (*_COMPANIONS, *_COMPANIONS_BELOW)
        if self._on_hub:
            wanted = [str(self._subfolder / pattern) for pattern in patterns]
            download_matching(self.source, wanted, self._revision, **self._client_options)
        found = (path for each in patterns for path in self._folder.glob(each) if path.is_file())
        named = {str(path.relative_to(self._folder)): path for path in sorted(found)}
        return {name: path for name, path in named.items() if not _OF_WEIGHTS.fullmatch(name)}

    def largest_shard(self) -> int:
        """The bytes of the largest that has been opened."""
        return max(size for size, _ in self._stamps.values())

    @cached_property
    def _names(self) -> list[str]:
        return sorted(self._shards)

    @cached_property
    def _shards(self) -> dict[str, str]:
        """The file of each tensor."""
        # transformers also prefers the single file: an index beside it is left from an older save.
        if self._find(self._SINGLE_FILE):
            names = self._shard(self._SINGLE_FILE, "the weights").keys()
            return dict.fromkeys(names, self._SINGLE_FILE)
        index = self.json(self._INDEX)
        if index is None:
            raise self._missing(f"{self._SINGLE_FILE} (or {self._INDEX})")
        shards = index.get("weight_map")
        if not isinstance(shards, dict):
            raise ValueError(f"{self.path(self._INDEX)} has no weight_map")
        for shard, name in {str(shard): name for name, shard in shards.items()}.items():
            path = PurePosixPath(shard)
            if not _is_inside(path) or path.suffix != ".safetensors":
                raise ValueError(
                    f"{self.path(self._INDEX)} puts {name} in {shard!r}, which is not a "
                    "safetensors file inside the folder"
                )
        return shards

    def _shard(self, shard: str, wanted: str) -> Any:
        if shard not in self._open:
            path = self._find(shard, needed=True)
            if path is None:
                raise FileNotFoundError(f"{self.path(shard)} is missing; it holds {wanted}")
            status = path.stat()
            stamp = (status.st_size, status.st_mtime_ns)
            if self._stamps.setdefault(shard, stamp) != stamp:
                raise OSError(f"{path} has changed since it was first read; load the model again")
            try:
                self._open[shard] = safe_open(path, framework="pt")
            except SafetensorError as error:
                raise ValueError(
                    f"{path}, which holds {wanted}, is cut off or is not a safetensors file "
                    f"({error}); download it again"
                ) from error
            self._unpaid[shard] = _BYTES_PER_NAME * len(self._open[shard].keys())
        return self._open[shard]

    def __contains__(self, name: str) -> bool:
        return name in self._shards

    def names(self, prefix: str = "") -> list[str]:
        """The names of the tensors that start with `prefix`."""
        first = bisect.bisect_left(self._names, prefix)
        return self._names[first : bisect.bisect_left(self._names, prefix + "\U0010ffff")]

    def tensor(self, name: str) -> torch.Tensor:
        """A view of the mapped file: only the parts that are used get read."""
        if name not in self._shards:
            raise self.error(name, "is missing")
        shard = self._shard(self._shards[name], name)
        try:
            tensor = shard.get_tensor(name)
        except SafetensorError as error:
            raise self.error(name, f"cannot be read ({error})") from error
        self._unpaid[self._shards[name]] -= tensor.nbytes
        return tensor

    def where(self, name: str) -> str:
        """The file and the tensor, for the start of a message."""
        shard = self._shards.get(name) or (
            self._SINGLE_FILE if self._SINGLE_FILE in self._stamps else self._INDEX
        )
        return f"{self.path(shard)}: {name}"

    def error(self, name: str, problem: str) -> ValueError:
        return ValueError(f"{self.where(name)} {problem}")

    def close(self) -> None:
        """Unmaps the shards once their tensors are dropped. They are opened again if needed."""
        kept = [shard for shard in self._open if self._is_reading and self._unpaid[shard] > 0]
        self._open = {shard: self._open[shard] for shard in kept}

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Until it ends, `close` spares a shard of which little has been read.

        Opening one parses its whole header, so doing that for each layer would take quadratic time.
        """
        self._is_reading = True
        try:
            yield
        finally:
            self._is_reading = False
            self.close()
