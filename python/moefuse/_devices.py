"""What this build can run on here."""

from dataclasses import dataclass

import torch

from moefuse._arguments import require_type
from moefuse._native import from_device, lib, to_device


@dataclass(frozen=True)
class DeviceInfo:
    """One device. The last three fields are 0 for the CPU; compute capability 9.0 is 90."""

    device: torch.device
    name: str
    compute_capability: int
    multiprocessors: int
    memory_bytes: int


def built_with_cuda() -> bool:
    """Whether the GPU back ends were compiled in."""
    return bool(lib.has_cuda())


def devices() -> list[DeviceInfo]:
    """The CPU, then every GPU that this build can see."""
    records = [dict(record) for record in lib.list_devices()]
    return [DeviceInfo(to_device(record.pop("index")), **record) for record in records]


def backends(device: torch.device | str) -> list[str]:
    """The back ends that can run on `device`, the default first."""
    return list(lib.list_backends(from_device(device)))


def require_device(device: torch.device | str) -> torch.device:
    """The device with its index, if the library can use it."""
    if not isinstance(device, torch.device):
        require_type("device", device, str)
    backends(device)
    return to_device(from_device(device))
