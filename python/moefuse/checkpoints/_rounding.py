"""Quantises stored experts."""

from dataclasses import replace

import torch

from moefuse.checkpoints._matrix import Expert, Matrix

_GLOBALLY_SCALED = ("fp8_tensor", "nvfp4")


def quantize_expert(
    expert: Expert, format: str, group_size: int | None, device: torch.device
) -> Expert:
    """Gate and up share their global scale, because vLLM keeps one for both."""
    if len(expert) == 2 or format not in _GLOBALLY_SCALED:
        return tuple(matrix.quantized(format, group_size, device) for matrix in expert)
    gate, up, down = expert
    both = Matrix.of("bf16", torch.cat((gate.data(), up.data())))
    both, down = (matrix.quantized(format, group_size, device) for matrix in (both, down))
    first, second = both.halves(interleaved=False)
    return replace(first, bias=gate.bias), replace(second, bias=up.bias), down
