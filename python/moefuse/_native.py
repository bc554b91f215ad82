"""Loads the compiled library. `lib.NAME` is the function that src/binding exports as NAME."""

import importlib
import os
from pathlib import Path
from typing import Any

import torch


def _import_tvm_ffi() -> Any:
    """Imports it without its shims for older torch.

    They ask whether there is a GPU, which starts the driver and spoils it for forked children.
    """
    switch = "TVM_FFI_DISABLE_TORCH_C_DLPACK"
    was_unset = switch not in os.environ
    os.environ.setdefault(switch, "1")
    try:
        return importlib.import_module("tvm_ffi")
    finally:
        if was_unset:
            del os.environ[switch]


tvm_ffi = _import_tvm_ffi()

_PATH = Path(__file__).with_name("libmoefuse_binding.so")
if not _PATH.exists():
    raise ImportError(f"{_PATH} has not been built; run `make build` or `pip install .`")

tvm_ffi.register_error("NotImplementedError", NotImplementedError)
tvm_ffi.register_error("OSError", OSError)
tvm_ffi.register_error("OutOfMemoryError", torch.OutOfMemoryError)

lib: Any = tvm_ffi.load_module(str(_PATH))

# OpenMP's thread count is per thread. torch hands its own to a thread when it is first asked there.
follow_torch_threads = torch.get_num_threads


def to_device(index: int) -> torch.device:
    """The library names a device as Tensor.get_device() does: a GPU's index, or -1."""
    return torch.device("cpu") if index < 0 else torch.device("cuda", index)


def parse_device(device: torch.device | str) -> torch.device:
    try:
        return torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"device is {device!r}, but must be cpu, cuda or cuda:N") from error


def from_device(device: torch.device | str) -> int:
    device = parse_device(device)
    if device.type == "cpu":
        return -1
    if device.type != "cuda":
        raise NotImplementedError(f"device is {device}; moefuse runs on cpu and cuda")
    if device.index is not None:
        return device.index
    return torch.cuda.current_device() if torch.cuda.is_initialized() else 0
