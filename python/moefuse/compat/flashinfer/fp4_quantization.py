"""The older path of quantization.fp4_quantization."""

from moefuse.compat.flashinfer.quantization.fp4_quantization import *  # noqa: F403
from moefuse.compat.flashinfer.quantization.fp4_quantization import __all__ as __all__
