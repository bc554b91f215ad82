"""A whole Mixture-of-Experts layer in one call, on every weight format."""

from moefuse._devices import DeviceInfo, backends, built_with_cuda, devices
from moefuse._native import lib as _lib

__version__: str = _lib.library_version()

__all__ = [
    "DeviceInfo",
    "backends",
    "built_with_cuda",
    "devices",
]
