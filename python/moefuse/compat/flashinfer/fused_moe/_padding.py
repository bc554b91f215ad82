"""Pads quantised experts to the sizes that FlashInfer's trtllm kernels take."""

from typing import NamedTuple

import torch
from torch import Tensor

from moefuse.compat._checks import E2M1_DTYPES, E4M3, SCALE_BYTES, as_bytes, ranked, shaped, typed

_SCALE_OF_ONE = {32: 0x7F, 16: 0x38}  # By the group: in E8M0, and in E4M3.


class TrtllmMoePaddedWeights(NamedTuple):
    gemm1_weights: Tensor
    gemm1_weights_scale: Tensor
    gemm2_weights: Tensor
    gemm2_weights_scale: Tensor
    hidden_size: int
    intermediate_size: int
    valid_hidden_size: int
    valid_intermediate_size: int


def pad_trtllm_moe_weights(
    gemm1_weights: Tensor,
    gemm1_weights_scale: Tensor,
    gemm2_weights: Tensor,
    gemm2_weights_scale: Tensor,
    hidden_size: int,
    intermediate_size: int,
    *,
    is_gated_act: bool = True,
    hidden_alignment: int = 512,
    intermediate_alignment: int = 128,
) -> TrtllmMoePaddedWeights:
    """Plain codes and scales, with zeros after each half's rows and after the columns.

    W2's rows go only to a multiple of 128, as a call with `valid_hidden_size` expects.
    """
    alignments = (hidden_alignment, intermediate_alignment)
    if any(each < 1 or each % 128 for each in alignments):
        raise ValueError(
            f"hidden_alignment and intermediate_alignment are {alignments}; "
            "both must be multiples of 128"
        )
    hidden = hidden_size + -hidden_size % hidden_alignment
    intermediate = intermediate_size + -intermediate_size % intermediate_alignment
    # Halves, the rows of each and the columns, and the last two with their padding.
    layouts = (
        (2 if is_gated_act else 1, intermediate_size, hidden_size, intermediate, hidden),
        (1, hidden_size, intermediate_size, hidden_size + -hidden_size % 128, intermediate),
    )
    padded = {}
    for part, pair, dtypes, known in (
        ("weights", (gemm1_weights, gemm2_weights), (E4M3, *E2M1_DTYPES), (1, 2)),
        ("weights_scale", (gemm1_weights_scale, gemm2_weights_scale), SCALE_BYTES, (16, 32)),
    ):
        width = ranked(f"gemm1_{part}", pair[0], "experts", "rows", "columns").shape[2]
        group = next((each for each in known if width * each == hidden_size), 0)
        if not group or intermediate_size % group:
            raise ValueError(
                f"gemm1_{part} has {width} columns; each must stand for {known[0]} or {known[1]} "
                f"values of hidden_size {hidden_size}, and as many must divide intermediate_size"
            )
        for gemm, (tensor, layout) in enumerate(zip(pair, layouts, strict=True), 1):
            name, (halves, rows, columns, new_rows, new_columns) = f"gemm{gemm}_{part}", layout
            shaped(
                name,
                typed(name, tensor, *dtypes),
                len(gemm1_weights),
                halves * rows,
                columns // group,
            )
            amounts = (0, (new_columns - columns) // group, 0, new_rows - rows)
            whole = torch.nn.functional.pad(
                as_bytes(tensor).unflatten(1, (halves, rows)),
                amounts,
                value=_SCALE_OF_ONE.get(group, 0),
            )
            padded[name] = whole.flatten(1, 2).view(tensor.dtype)
    return TrtllmMoePaddedWeights(
        **padded,
        hidden_size=hidden,
        intermediate_size=intermediate,
        valid_hidden_size=hidden_size,
        valid_intermediate_size=intermediate_size,
    )
