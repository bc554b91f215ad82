"""A whole Mixture-of-Experts layer in one call, on every weight format."""

from moefuse._activation import Activation
from moefuse._devices import DeviceInfo, backends, built_with_cuda, devices
from moefuse._layer import ExpertOutputs, MoE, is_supported
from moefuse._native import lib as _lib
from moefuse._plan import PassPlan, Plan, Tactic, TuneResult
from moefuse._quantized import QuantizedTensor, bytes_per_element, quantize, quantize_activations
from moefuse._router import Router, Routes

__version__: str = _lib.library_version()

__all__ = [
    "Activation",
    "DeviceInfo",
    "ExpertOutputs",
    "MoE",
    "PassPlan",
    "Plan",
    "QuantizedTensor",
    "Router",
    "Routes",
    "Tactic",
    "TuneResult",
    "backends",
    "built_with_cuda",
    "bytes_per_element",
    "devices",
    "is_supported",
    "quantize",
    "quantize_activations",
]
