"""A whole Mixture-of-Experts layer in one call, on every weight format."""

from moefuse._activation import Activation
from moefuse._adapters import Adapters
from moefuse._call import ExpertOutputs
from moefuse._devices import DeviceInfo, backends, built_with_cuda, devices
from moefuse._layer import MoE, is_supported
from moefuse._native import lib as _lib
from moefuse._plan import CacheStats, PassPlan, Plan, Tactic, TuneResult
from moefuse._quantized import QuantizedTensor, bytes_per_element
from moefuse._quantizers import quantize, quantize_activations
from moefuse._router import Router, Routes
from moefuse._shared_expert import SharedExpert
from moefuse.checkpoints._block import Block, load_block
from moefuse.integrations import _experts_hook, _peft
from moefuse.integrations._adapters import load_adapter
from moefuse.integrations._pretrained import from_pretrained

_experts_hook.install()
_peft.install()

__version__: str = _lib.library_version()

__all__ = [
    "Activation",
    "Adapters",
    "Block",
    "CacheStats",
    "DeviceInfo",
    "ExpertOutputs",
    "MoE",
    "PassPlan",
    "Plan",
    "QuantizedTensor",
    "Router",
    "Routes",
    "SharedExpert",
    "Tactic",
    "TuneResult",
    "backends",
    "built_with_cuda",
    "bytes_per_element",
    "devices",
    "from_pretrained",
    "is_supported",
    "load_adapter",
    "load_block",
    "quantize",
    "quantize_activations",
]
