"""The MXFP8 quantiser."""

from moefuse.compat.flashinfer._quantize import mxfp8_dequantize_host, mxfp8_quantize
from moefuse.compat.flashinfer.tllm_enums import SfLayout

__all__ = ["SfLayout", "mxfp8_dequantize_host", "mxfp8_quantize"]
