"""FlashInfer's quantisers and dequantisers, on the native ones.

`enable_pdl`, `backend` and `batch_invariant` choose among FlashInfer's kernels, and change no
result: a row's codes never depend on other rows.
"""

import torch

from moefuse._arguments import is_costly, trial_without_rows, without_rows
from moefuse._quantized import QuantizedTensor
from moefuse._quantizers import quantize, quantize_activations
from moefuse.compat._checks import (
    E2M1_DTYPES,
    E4M3,
    HALVES,
    SCALE_BYTES,
    as_bytes,
    member,
    ranked,
    refuse,
    refuse_given,
    typed,
)
from moefuse.compat.flashinfer._layouts import shuffle_rows, swizzle, unswizzle
from moefuse.compat.flashinfer.tllm_enums import SfLayout

Pair = tuple[torch.Tensor, torch.Tensor]


def codes_and_scales(tensor: QuantizedTensor) -> Pair:
    assert tensor.scale is not None
    return tensor.data, tensor.scale


def _layout(swizzled: bool, is_8x4: bool = False, named: int | None = None) -> SfLayout:
    if named is not None:
        return member("the scale layout", named, SfLayout)
    if not swizzled:
        return SfLayout.layout_linear
    return SfLayout.layout_8x4 if is_8x4 else SfLayout.layout_128x4


def _fp4_format(sf_vec_size: int, has_e8m0_scales: bool) -> str:
    if sf_vec_size != (32 if has_e8m0_scales else 16):
        raise NotImplementedError(
            f"sf_vec_size is {sf_vec_size}; E4M3 scales go with 16, and E8M0 scales with 32"
        )
    return "mxfp4" if has_e8m0_scales else "nvfp4"


def _quantize(
    x: torch.Tensor, format: str, layout: SfLayout, multiplier: torch.Tensor | float | None = None
) -> Pair:
    typed("the input", x, *HALVES, torch.float32)
    # Unlike quantize_activations, this does not round FP16 values to BF16 first.
    quantizer = quantize_activations if x.dtype == torch.bfloat16 else quantize
    if is_costly(x):  # reshape may copy it.
        with trial_without_rows("the input", x.shape):
            _quantize(without_rows("the input", x), format, SfLayout.layout_linear, multiplier)
    rows = x.reshape(x.shape[:-1].numel(), x.shape[-1])
    codes, scales = codes_and_scales(quantizer(rows, format, tensor_scale=multiplier))
    return codes.view(*x.shape[:-1], codes.shape[-1]), swizzle(as_bytes(scales), layout)


def fp4_quantize(
    input: torch.Tensor,
    global_scale: torch.Tensor | None = None,
    sf_vec_size: int = 16,
    sf_use_ue8m0: bool = False,
    is_sf_swizzled_layout: bool = True,
    is_sf_8x4_layout: bool = False,
    is_global_scale_inversed: bool = False,
    enable_pdl: bool | None = None,
    backend: str = "cuda",
    nvfp4_4over6: object = None,
    *,
    batch_invariant: bool = False,
) -> Pair:
    """NVFP4, or with E8M0 scales MXFP4, which has no global scale. The scales are 2-D bytes."""
    refuse(nvfp4_4over6=nvfp4_4over6 is not None)
    format = _fp4_format(sf_vec_size, sf_use_ue8m0)
    multiplier: torch.Tensor | float | None = None
    if format == "nvfp4":
        multiplier = 1.0 if global_scale is None else torch.as_tensor(global_scale).float()
        multiplier = multiplier if is_global_scale_inversed else 1 / multiplier
    return _quantize(input, format, _layout(is_sf_swizzled_layout, is_sf_8x4_layout), multiplier)


def nvfp4_quantize(
    a: torch.Tensor,
    a_global_sf: torch.Tensor | float,
    sfLayout: int = SfLayout.layout_128x4,
    do_shuffle: bool = False,
    sf_vec_size: int = 16,
    enable_pdl: bool | None = None,
    backend: str = "cuda",
    per_token_activation: bool = False,
    expanded_idx_to_permuted_idx: torch.Tensor | None = None,
    out_scale: torch.Tensor | float | None = None,
    nvfp4_4over6: object = None,
    *,
    batch_invariant: bool = False,
) -> tuple[torch.Tensor, ...]:
    """With `per_token_activation`, a third result holds each row's amax times `a_global_sf`,
    and times `out_scale`. The rows of a batch of matrices count as those of one."""
    refuse_given(locals(), "expanded_idx_to_permuted_idx", "nvfp4_4over6")
    if out_scale is not None and not per_token_activation:
        raise ValueError("out_scale is given, but it needs per_token_activation")
    _fp4_format(sf_vec_size, False)
    layout = member("sfLayout", sfLayout, SfLayout)
    if typed("a", a, *HALVES, torch.float32).ndim < 2:
        ranked("a", a, "rows", "columns")
    if do_shuffle:
        a = shuffle_rows(a.flatten(0, -2), 128, gated=False).view(a.shape)
    if not per_token_activation:
        return _quantize(a, "nvfp4", layout, 1 / torch.as_tensor(a_global_sf).float())
    leading, a = a.shape[:-1], a.flatten(0, -2)
    row_scales = a.abs().amax(1).float() * torch.as_tensor(a_global_sf).float().reshape(())
    usable = torch.where(row_scales > 0, row_scales, 1)
    codes, scales = codes_and_scales(quantize(a[:, None], "nvfp4", tensor_scale=usable))
    if out_scale is not None:
        row_scales = row_scales * torch.as_tensor(out_scale).float().reshape(())
    return codes[:, 0].unflatten(0, leading), swizzle(as_bytes(scales[:, 0]), layout), row_scales


def mxfp4_quantize(
    a: torch.Tensor,
    backend: str = "cuda",
    enable_pdl: bool | None = None,
    sfLayout: int = SfLayout.layout_128x4,
    *,
    batch_invariant: bool = False,
) -> Pair:
    """MXFP4 codes, and 2-D scale bytes."""
    return _quantize(a, "mxfp4", member("sfLayout", sfLayout, SfLayout))


def mxfp8_quantize(
    input: torch.Tensor,
    is_sf_swizzled_layout: bool = True,
    alignment: int = 32,
    enable_pdl: bool | None = None,
    backend: str = "cuda",
    sf_swizzle_layout: int | None = None,
    *,
    batch_invariant: bool = False,
) -> Pair:
    """MXFP8 codes, padded with zeros to a multiple of `alignment`, and flat scale bytes."""
    if alignment < 1 or alignment % 32:
        raise ValueError(f"alignment is {alignment}; it must be a positive multiple of 32")
    if padding := -input.shape[-1] % alignment:
        input = torch.nn.functional.pad(input, (0, padding))
    layout = _layout(is_sf_swizzled_layout, named=sf_swizzle_layout)
    codes, scales = _quantize(input, "mxfp8", layout)
    return codes, scales.flatten()


def quantize_mxfp4_ties_to_zero(weights: torch.Tensor) -> Pair:
    """[E, N, K] as CutlassW4A16Config rounds it. Ties to even go up at three values only."""
    codes, scales = codes_and_scales(quantize(weights, "mxfp4"))
    for values, expert_codes, exponents in zip(weights, codes, scales, strict=True):
        blocks = values.float().abs().unflatten(-1, (-1, 32))
        size = (blocks / exponents.view(torch.float8_e8m0fnu).float()[..., None]).flatten(-2)
        went_up = ((size == 0.75) | (size == 1.75) | (size == 3.5)).to(torch.uint8)
        expert_codes.sub_(went_up[:, 0::2] + 16 * went_up[:, 1::2])
    return codes, scales


def _dequantize(
    format: str,
    codes: torch.Tensor,
    scales: torch.Tensor,
    layout: SfLayout,
    multiplier: torch.Tensor | None = None,
) -> torch.Tensor:
    if typed("the codes", codes, E4M3, *E2M1_DTYPES).ndim > 2:  # As the quantisers take a batch.
        values = _dequantize(format, codes.flatten(0, -2), scales, layout, multiplier)
        return values.unflatten(0, codes.shape[:-1])
    rows, columns = ranked("the codes", codes, "rows", "columns").shape
    blocks = columns // {"nvfp4": 8, "mxfp4": 16, "mxfp8": 32}[format]
    scales = as_bytes(typed("the scale tensor", scales, *SCALE_BYTES)).cpu()
    scales = unswizzle("the scale tensor", scales, rows, blocks, layout=layout)
    if format == "mxfp8":
        codes = typed("the codes", codes, E4M3, torch.uint8).view(E4M3)
    else:
        codes = as_bytes(typed("the codes", codes, *E2M1_DTYPES))
    if format == "nvfp4":
        scales = scales.view(E4M3)
        multiplier = torch.ones(1, device="cpu") if multiplier is None else multiplier
        multiplier = multiplier.float().cpu().reshape(-1)
    return QuantizedTensor(format, codes.cpu(), scales, tensor_scale=multiplier).dequantize()


def e2m1_and_ufp8sf_scale_to_float(
    e2m1_tensor: torch.Tensor,
    ufp8_scale_tensor: torch.Tensor,
    global_scale_tensor: torch.Tensor | None = None,
    sf_vec_size: int = 16,
    ufp8_type: int = 1,
    is_sf_swizzled_layout: bool = True,
    is_sf_8x4_layout: bool = False,
) -> torch.Tensor:
    """FP32 values on the CPU. `global_scale_tensor` is the reciprocal of NVFP4's global scale."""
    if ufp8_type not in (0, 1):
        raise ValueError(f"ufp8_type is {ufp8_type}; expected 0 for E8M0 or 1 for E4M3")
    format = _fp4_format(sf_vec_size, ufp8_type == 0)
    layout = _layout(is_sf_swizzled_layout, is_sf_8x4_layout)
    multiplier = global_scale_tensor if format == "nvfp4" else None
    return _dequantize(format, e2m1_tensor, ufp8_scale_tensor, layout, multiplier)


def mxfp4_dequantize(
    a_fp4: torch.Tensor, a_sf: torch.Tensor, sfLayout: int = SfLayout.layout_128x4
) -> torch.Tensor:
    """FP32 values on the CPU."""
    return _dequantize("mxfp4", a_fp4, a_sf, member("sfLayout", sfLayout, SfLayout))


def mxfp4_dequantize_host(
    weight: torch.Tensor, scale: torch.Tensor, group_size: int = 32
) -> torch.Tensor:
    """FP32 values on the CPU, from unswizzled scales."""
    refuse(group_size=group_size != 32)
    return _dequantize("mxfp4", weight, scale, SfLayout.layout_linear)


def mxfp8_dequantize_host(
    input: torch.Tensor,
    scale_tensor: torch.Tensor,
    is_sf_swizzled_layout: bool = True,
    sf_swizzle_layout: int | None = None,
) -> torch.Tensor:
    """FP32 values on the CPU."""
    layout = _layout(is_sf_swizzled_layout, named=sf_swizzle_layout)
    return _dequantize("mxfp8", input, scale_tensor, layout)
