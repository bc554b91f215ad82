"""Stands in for SGLang's compiled kernels: every name imports, and no kernel can be called."""

import sys
from types import ModuleType

_SUBMODULES = "allreduce attention elementwise flash_attn kvcacheio mamba moe quantization"


def weak_ref_tensor(tensor):
    return tensor


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*_, **__):
        raise NotImplementedError(f"these tests have no sgl_kernel.{name}")

    return missing


for _name in (*_SUBMODULES.split(), "speculative", "utils"):
    sys.modules[f"{__name__}.{_name}"] = _module = ModuleType(f"{__name__}.{_name}")
    _module.__getattr__ = __getattr__
sys.modules[f"{__name__}.utils"].is_arch_support_pdl = lambda: False
