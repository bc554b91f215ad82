"""Activations that the caller has quantised."""

import torch

from moefuse._quantized import QuantizedTensor
from moefuse.compat._checks import E4M3, SCALE_BYTES, as_bytes, reshaped, typed


def block_scaled_input(
    act_format: str, codes: torch.Tensor, name: str, scales: torch.Tensor | None, one: torch.Tensor
) -> QuantizedTensor:
    """For mxfp8, mxfp4 and nvfp4. Callers label scale bytes with any one-byte dtype."""
    tokens, columns = codes.shape
    blocks = columns // {"mxfp8": 32, "mxfp4": 16, "nvfp4": 8}[act_format]
    scales = reshaped(name, as_bytes(typed(name, scales, *SCALE_BYTES)), tokens, blocks)
    if act_format == "nvfp4":
        return QuantizedTensor(act_format, codes, scales.view(E4M3), tensor_scale=one)
    return QuantizedTensor(act_format, codes, scales)
