"""The quantisers and their layouts."""

from moefuse.compat.flashinfer.quantization import fp4_quantization, fp8_quantization
from moefuse.compat.flashinfer.quantization.fp4_quantization import *  # noqa: F403
from moefuse.compat.flashinfer.quantization.fp8_quantization import *  # noqa: F403

__all__ = ["fp4_quantization", "fp8_quantization"]
__all__ += fp4_quantization.__all__
__all__ += fp8_quantization.__all__
