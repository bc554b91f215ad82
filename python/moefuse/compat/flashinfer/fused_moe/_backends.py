"""The unified API's back-end configs, which quantise and lay out weights as FlashInfer does."""

from dataclasses import dataclass
from enum import Enum
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor

from moefuse._arguments import require_type
from moefuse._quantizers import quantize, quantize_activations
from moefuse.compat._checks import E4M3, ranked, shaped, typed
from moefuse.compat.flashinfer._layouts import (
    interleave_moe_scales_for_sm90_mixed_gemm,
    shuffle_rows,
    swizzle,
    to_blocks,
)
from moefuse.compat.flashinfer._quantize import codes_and_scales, quantize_mxfp4_ties_to_zero
from moefuse.compat.flashinfer.fused_moe._constants import scale_per_expert
from moefuse.compat.flashinfer.fused_moe._trtllm_weights import SCALARS

View = dict[str, Tensor]
Device = torch.device | str | None
PermuteCache = dict[Any, Tensor] | None  # Row orders are too cheap to need it.


class QuantVariant(Enum):
    BF16 = 0
    FP8PerTensor = 1
    DeepSeekFp8 = 2
    MxFp8 = 3
    NVFP4 = 4
    MXFP4 = 5
    MxInt4 = 6
    W4A16 = 7

    def __repr__(self) -> str:
        return f"QuantVariant.{self.name}"


# The format of the weights, and of the activations.
FORMATS = {
    QuantVariant.BF16: ("bf16", "bf16"),
    QuantVariant.FP8PerTensor: ("fp8_tensor", "fp8_tensor"),
    QuantVariant.DeepSeekFp8: ("fp8_block", "fp8_block"),
    QuantVariant.MxFp8: ("mxfp8", "mxfp8"),
    QuantVariant.NVFP4: ("nvfp4", "nvfp4"),
    QuantVariant.MXFP4: ("mxfp4", "mxfp8"),
    QuantVariant.MxInt4: ("mxint4", "bf16"),
    QuantVariant.W4A16: ("mxfp4", "bf16"),
}


def _checked(
    w1: Tensor,
    w2: Tensor,
    experts: int,
    hidden: int,
    intermediate: int,
    device: Device,
    multiple: int = 128,
) -> tuple[Tensor, Tensor]:
    for name, weights in (("w1_bf16", w1), ("w2_bf16", w2)):
        if ranked(name, weights, "experts", "rows", "columns").dtype != torch.bfloat16:
            raise ValueError(f"{name} has dtype {weights.dtype}; expected BF16")
    if hidden % multiple or intermediate % multiple:
        raise ValueError(
            f"hidden_size is {hidden} and intermediate_size is {intermediate}; "
            f"both must be divisible by {multiple}"
        )
    rows = intermediate if w1.shape[1] == intermediate else 2 * intermediate
    shaped("w1_bf16", w1, experts, rows, hidden)
    shaped("w2_bf16", w2, experts, hidden, intermediate)
    return w1.detach().to(device or w1.device), w2.detach().to(device or w1.device)


def _trtllm_view(format: str, w1: Tensor, w2: Tensor) -> View:
    """For fp8_tensor, the entries for scales hold each expert's multiplier."""
    view = {}
    for name, weights in (("gemm1_weights", w1), ("gemm2_weights", w2)):
        gated = name == "gemm1_weights" and w1.shape[1] != w2.shape[2]
        codes, scales = weights, None
        if format != "bf16":
            quantized = quantize(weights, format, tensor_scale=1.0 if format == "nvfp4" else None)
            codes = quantized.data
            scales = quantized.tensor_scale if format == "fp8_tensor" else quantized.scale
        if format != "fp8_block":
            codes = shuffle_rows(codes, 128, gated)
        if format in ("bf16", "mxint4"):
            codes = to_blocks(codes, 128 // codes.element_size())
        view[name] = codes
        if scales is not None:
            if not format.startswith("fp8"):
                scales = swizzle(shuffle_rows(scales, 128, gated))
            view[f"{name}_scale"] = scales.flatten(1) if format == "mxint4" else scales
    return view


def _global_scale(name: str, value: Tensor | float, device: torch.device) -> Tensor:
    return scale_per_expert(name, torch.as_tensor(value, dtype=torch.float32, device=device), 1)


@dataclass(frozen=True)
class BackendConfig:
    _variants: ClassVar[tuple[QuantVariant, ...]] = ()

    @classmethod
    def supported(cls, arch: int) -> bool:
        """Whether moefuse runs it on a GPU of this compute capability, such as 90."""
        return bool(cls._variants) and arch >= 80

    @classmethod
    def _formats(cls, variant: QuantVariant) -> tuple[str, str]:
        if variant not in cls._variants:
            raise ValueError(f"variant is {variant!r}; {cls.__name__} takes {cls._variants}")
        return FORMATS[variant]

    @classmethod
    def _quantize_input(cls, x: Tensor, variant: QuantVariant) -> tuple[Tensor, Tensor | None]:
        ranked("x_bf16", typed("x_bf16", x, torch.bfloat16), "tokens", "hidden")
        format = cls._formats(variant)[1]
        if format == "bf16":
            return x, None
        multiplier = 1.0 if format == "nvfp4" else None
        codes, scales = codes_and_scales(quantize_activations(x, format, tensor_scale=multiplier))
        if format == "fp8_block":
            return codes, scales.T  # Left as a view, which the layer reads without a copy.
        return codes, scales.view(E4M3) if variant is QuantVariant.MXFP4 else scales


class _Bf16Activations(BackendConfig):
    @classmethod
    def prepare_activations(cls, x_bf16: Tensor) -> tuple[Tensor, Tensor | None]:
        """BF16 input goes in as it is, with no scale."""
        return cls._quantize_input(x_bf16, cls._variants[0])


class TrtllmFp4Config(BackendConfig):
    _variants = (QuantVariant.NVFP4, QuantVariant.MXFP4, QuantVariant.W4A16)

    @classmethod
    def prepare_weights(
        cls,
        w1_bf16: Tensor,
        w2_bf16: Tensor,
        *,
        variant: QuantVariant = QuantVariant.NVFP4,
        num_local_experts: int,
        hidden_size: int,
        intermediate_size: int,
        device: Device = None,
        permute_cache: PermuteCache = None,
    ) -> View:
        """The view for "trtllm_fp4_routed". NVFP4's global scales are 1."""
        format = cls._formats(variant)[0]
        pair = _checked(w1_bf16, w2_bf16, num_local_experts, hidden_size, intermediate_size, device)
        view = _trtllm_view(format, *pair)
        for name in ("gemm1_weights_scale", "gemm2_weights_scale"):
            view[name] = view[name].view(E4M3)
        for name in (*SCALARS, "gemm1_alpha") if format == "nvfp4" else SCALARS:
            view[name] = pair[0].new_ones(num_local_experts, dtype=torch.float32)
        return view

    @classmethod
    def prepare_activations(
        cls, x_bf16: Tensor, *, variant: QuantVariant = QuantVariant.NVFP4
    ) -> tuple[Tensor, Tensor | None]:
        """Codes and unswizzled scales, or for W4A16 the input and None."""
        return cls._quantize_input(x_bf16, variant)


class TrtllmFp8BlockConfig(BackendConfig):
    _variants = (QuantVariant.DeepSeekFp8, QuantVariant.MxFp8)

    @classmethod
    def prepare_weights(
        cls,
        w1_bf16: Tensor,
        w2_bf16: Tensor,
        *,
        variant: QuantVariant,
        num_local_experts: int,
        hidden_size: int,
        intermediate_size: int,
        device: Device = None,
    ) -> View:
        """The view for "trtllm_fp8_block"."""
        pair = _checked(w1_bf16, w2_bf16, num_local_experts, hidden_size, intermediate_size, device)
        return _trtllm_view(cls._formats(variant)[0], *pair)

    @classmethod
    def prepare_activations(
        cls, x_bf16: Tensor, *, variant: QuantVariant
    ) -> tuple[Tensor, Tensor | None]:
        """Codes, and scales [H / 128, T] for DeepSeekFp8 or [T, H / 32] for MxFp8."""
        return cls._quantize_input(x_bf16, variant)


class TrtllmFp8PerTensorConfig(BackendConfig):
    _variants = (QuantVariant.FP8PerTensor,)

    @classmethod
    def prepare_weights(
        cls,
        w1_bf16: Tensor,
        w2_bf16: Tensor,
        *,
        hidden_states_scale_global: Tensor | float,
        intermediate_scale_global: Tensor | float,
        num_local_experts: int,
        hidden_size: int,
        intermediate_size: int,
        device: Device = None,
    ) -> View:
        """The view for "trtllm_fp8_per_tensor". Weights of 2I rows are for Swiglu or Geglu."""
        pair = _checked(w1_bf16, w2_bf16, num_local_experts, hidden_size, intermediate_size, device)
        device = pair[0].device
        x_global = _global_scale("hidden_states_scale_global", hidden_states_scale_global, device)
        h_global = _global_scale("intermediate_scale_global", intermediate_scale_global, device)
        view = _trtllm_view("fp8_tensor", *pair)
        w1_global, w2_global = (1 / view.pop(f"gemm{gemm}_weights_scale") for gemm in (1, 2))
        gate = x_global * w1_global
        is_gated = w1_bf16.shape[1] != intermediate_size
        return view | {
            "output1_scales_gate_scalar": 1 / gate,
            "output1_scales_scalar": h_global / (gate if is_gated else torch.ones_like(gate)),
            "output2_scales_scalar": 1 / (h_global * w2_global),
            "hidden_states_scale_global": x_global,
            "intermediate_scale_global": h_global,
        }

    @classmethod
    def prepare_activations(
        cls, x_bf16: Tensor, *, hidden_states_scale_global: Tensor | float
    ) -> tuple[Tensor, None]:
        """E4M3 codes. Their scale is part of the weights' scalars."""
        require_type("x_bf16", x_bf16, Tensor)
        multiplier = 1 / torch.as_tensor(hidden_states_scale_global, dtype=torch.float32)
        return quantize_activations(x_bf16, "fp8_tensor", tensor_scale=multiplier).data, None


class _Bf16ActivationsTrtllm(_Bf16Activations):
    @classmethod
    def prepare_weights(
        cls,
        w1_bf16: Tensor,
        w2_bf16: Tensor,
        *,
        num_local_experts: int,
        hidden_size: int,
        intermediate_size: int,
        device: Device = None,
        permute_cache: PermuteCache = None,
    ) -> View:
        """Rows interleaved, shuffled and in BlockMajorK, with any scales in tiles of 128 by 4."""
        format = FORMATS[cls._variants[0]][0]
        sizes = (num_local_experts, hidden_size, intermediate_size)
        multiple = 256 if format == "mxint4" else 128
        return _trtllm_view(format, *_checked(w1_bf16, w2_bf16, *sizes, device, multiple))


class TrtllmBf16Config(_Bf16ActivationsTrtllm):
    _variants = (QuantVariant.BF16,)


class TrtllmMxInt4Config(_Bf16ActivationsTrtllm):
    _variants = (QuantVariant.MxInt4,)


class _Cutlass(_Bf16Activations):
    @classmethod
    def prepare_weights(
        cls,
        w1_bf16: Tensor,
        w2_bf16: Tensor,
        *,
        num_local_experts: int,
        hidden_size: int,
        intermediate_size: int,
        device: Device = None,
    ) -> View:
        """Plain rows. W4A16 is MXFP4 with ties toward zero, and its scales are folded."""
        pair = _checked(w1_bf16, w2_bf16, num_local_experts, hidden_size, intermediate_size, device)
        view = {}
        for name, weights in zip(("fc1_expert", "fc2_expert"), pair, strict=True):
            if QuantVariant.W4A16 in cls._variants:
                weights, scales = quantize_mxfp4_ties_to_zero(weights)
                view[f"{name}_scales"] = interleave_moe_scales_for_sm90_mixed_gemm(scales)
            view[f"{name}_weights"] = weights.contiguous()
        return view


class CutlassBf16Config(_Cutlass):
    _variants = (QuantVariant.BF16,)


class CutlassW4A16Config(_Cutlass):
    _variants = (QuantVariant.W4A16,)


class _NeverRuns(BackendConfig):
    """May stand in a list of candidates, where it is passed over."""

    @classmethod
    def prepare_weights(cls, *weights: Any, **options: Any) -> NoReturn:
        raise NotImplementedError(f"moefuse has no {cls.__name__}; use a trtllm or CUTLASS config")


class CuteDslConfig(_NeverRuns):
    pass


class B12xNvfp4Config(_NeverRuns):
    pass


class B12xW4A16Config(_NeverRuns):
    pass


class CutlassConfig(_NeverRuns):
    pass
