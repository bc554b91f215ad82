"""The older path of quantization.fp8_quantization."""

from moefuse.compat.flashinfer.quantization.fp8_quantization import *  # noqa: F403
from moefuse.compat.flashinfer.quantization.fp8_quantization import __all__ as __all__
