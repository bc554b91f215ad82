"""The unified API's trtllm configs, which quantise and lay out weights as FlashInfer does."""

from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor

from moefuse._arguments import require_type
from moefuse._quantizers import quantize, quantize_activations
from moefuse.compat._checks import E4M3, also_named, ranked, shaped, typed
from moefuse.compat._jobs import Call
from moefuse.compat.flashinfer._layouts import shuffle_rows, swizzle, to_blocks
from moefuse.compat.flashinfer._quantize import codes_and_scales
from moefuse.compat.flashinfer.fused_moe._activations import ActivationConfig
from moefuse.compat.flashinfer.fused_moe._constants import scale_per_expert
from moefuse.compat.flashinfer.fused_moe._quant import (
    VARIANTS,
    Formats,
    QuantConfig,
    QuantVariant,
    check_options,
    formats_of,
)
from moefuse.compat.flashinfer.fused_moe._trtllm_weights import ACTIVATION_CONSTANTS, SCALARS
from moefuse.compat.flashinfer.tllm_enums import ActivationType

View = dict[str, Tensor]
Device = torch.device | str | None
PermuteCache = dict[Any, Tensor] | None  # Row orders are too cheap to need it.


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


def _constants_view(activation: ActivationConfig | None, unit: Tensor) -> View:
    """What is added to a sum of codes, or bounds it, is divided by the sum's `unit`."""
    if activation is None:
        return {}
    one = torch.ones_like(unit)
    units = (one, one if activation.type == ActivationType.Situ else unit, unit)
    entries = zip(ACTIVATION_CONSTANTS, activation._constants, units, strict=True)
    return {name: value / unit for name, value, unit in entries if value is not None}


def _ones(weights: Tensor) -> Tensor:
    return weights.new_ones(len(weights), dtype=torch.float32)


def global_scales(call: Call, device: torch.device) -> list[Tensor]:
    """Those of x and of h, from the arguments of `prepare_weights`."""
    return [
        scale_per_expert(name, torch.as_tensor(call[name], dtype=torch.float32, device=device), 1)
        for name in ("hidden_states_scale_global", "intermediate_scale_global")
    ]


@dataclass(frozen=True)
class BackendConfig:
    _formats: ClassVar[tuple[Formats, ...]] = ()
    _multiple: ClassVar[int] = 128  # Of H and I.
    _may_swizzle: ClassVar[bool] = False  # The input's scales.

    @classmethod
    def supported(cls, arch: int) -> bool:
        """Whether moefuse runs it on a GPU of this compute capability, such as 90."""
        return bool(cls._formats) and arch >= 80

    @classmethod
    def _chosen(cls, quant: QuantConfig | None, variant: QuantVariant | None = None) -> Formats:
        """`quant` takes the place of the older `variant`."""
        require_type("quant", quant, QuantConfig, optional=True)
        if quant is not None:
            check_options(quant, cls._may_swizzle)
        elif variant is None:
            if len(cls._formats) > 1:
                raise TypeError(f"{cls.__name__} needs quant, or variant")
            return cls._formats[0]
        formats = formats_of(quant) if quant else VARIANTS.get(variant)  # type: ignore[arg-type]
        if formats is None or formats not in cls._formats:
            given = f"quant is {quant.pair}" if quant else f"variant is {variant!r}"
            raise ValueError(f"{given}; {cls.__name__} takes {cls._formats}")
        return formats

    @classmethod
    def _checked(cls, call: Call) -> tuple[Tensor, Tensor]:
        """The two matrices, from the arguments of `prepare_weights`."""
        w1, w2, activation = call["w1_bf16"], call["w2_bf16"], call["activation"]
        hidden, intermediate = call["hidden_size"], call["intermediate_size"]
        require_type("activation", activation, ActivationConfig, optional=True)
        for name, weights in (("w1_bf16", w1), ("w2_bf16", w2)):
            if ranked(name, weights, "experts", "rows", "columns").dtype != torch.bfloat16:
                raise ValueError(f"{name} has dtype {weights.dtype}; expected BF16")
        if hidden % cls._multiple or intermediate % cls._multiple:
            raise ValueError(
                f"hidden_size is {hidden} and intermediate_size is {intermediate}; "
                f"both must be divisible by {cls._multiple}"
            )
        is_gated = w1.shape[1] != intermediate if activation is None else activation.is_gated
        shaped("w1_bf16", w1, call["num_local_experts"], intermediate * (1 + is_gated), hidden)
        shaped("w2_bf16", w2, call["num_local_experts"], hidden, intermediate)
        device = call["device"] or w1.device
        return w1.detach().to(device), w2.detach().to(device)


def quantize_input(x: Tensor, formats: Formats) -> tuple[Tensor, Tensor | None]:
    ranked("x_bf16", typed("x_bf16", x, torch.bfloat16), "tokens", "hidden")
    format = formats[1]
    if format == "bf16":
        return x, None
    multiplier = 1.0 if format == "nvfp4" else None
    codes, scales = codes_and_scales(quantize_activations(x, format, tensor_scale=multiplier))
    if format == "fp8_block":
        return codes, scales.T  # Left as a view, which the layer reads without a copy.
    return codes, scales.view(E4M3) if formats[0] == "mxfp4" else scales


class Bf16Input(BackendConfig):
    @classmethod
    @also_named(hidden_states_bf16="x_bf16")
    def prepare_activations(cls, x_bf16: Tensor) -> tuple[Tensor, Tensor | None]:
        """BF16 input goes in as it is, with no scale."""
        return quantize_input(x_bf16, ("bf16", "bf16"))


class Fp8PerTensorInput(BackendConfig):
    _formats = (("fp8_tensor", "fp8_tensor"),)

    @classmethod
    @also_named(hidden_states_bf16="x_bf16")
    def prepare_activations(
        cls, x_bf16: Tensor, *, hidden_states_scale_global: Tensor | float
    ) -> tuple[Tensor, None]:
        """E4M3 codes. Their scale is part of the weights' scalars."""
        require_type("x_bf16", x_bf16, Tensor)
        multiplier = 1 / torch.as_tensor(hidden_states_scale_global, dtype=torch.float32)
        return quantize_activations(x_bf16, "fp8_tensor", tensor_scale=multiplier).data, None


class TrtllmFp4Config(BackendConfig):
    _formats = (("nvfp4", "nvfp4"), ("mxfp4", "mxfp8"), ("mxfp4", "bf16"))

    @classmethod
    def prepare_weights(
        cls,
        w1_bf16: Tensor,
        w2_bf16: Tensor,
        *,
        variant: QuantVariant = QuantVariant.NVFP4,
        quant: QuantConfig | None = None,
        num_local_experts: int,
        hidden_size: int,
        intermediate_size: int,
        activation: ActivationConfig | None = None,
        device: Device = None,
        permute_cache: PermuteCache = None,
    ) -> View:
        """The view for "trtllm_fp4_routed". NVFP4's global scales are 1."""
        pair = cls._checked(locals())
        view = _trtllm_view(format := cls._chosen(quant, variant)[0], *pair)
        for name in ("gemm1_weights_scale", "gemm2_weights_scale"):
            view[name] = view[name].view(E4M3)
        for name in (*SCALARS, "gemm1_alpha") if format == "nvfp4" else SCALARS:
            view[name] = _ones(pair[0])
        return view | _constants_view(activation, _ones(pair[0]))

    @classmethod
    @also_named(hidden_states_bf16="x_bf16")
    def prepare_activations(
        cls,
        x_bf16: Tensor,
        *,
        variant: QuantVariant = QuantVariant.NVFP4,
        quant: QuantConfig | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Codes and unswizzled scales, or for W4A16 the input and None."""
        return quantize_input(x_bf16, cls._chosen(quant, variant))


class TrtllmFp8BlockConfig(BackendConfig):
    _formats = (("fp8_block", "fp8_block"), ("mxfp8", "mxfp8"))

    @classmethod
    def prepare_weights(
        cls,
        w1_bf16: Tensor,
        w2_bf16: Tensor,
        *,
        variant: QuantVariant | None = None,
        quant: QuantConfig | None = None,
        num_local_experts: int,
        hidden_size: int,
        intermediate_size: int,
        activation: ActivationConfig | None = None,
        device: Device = None,
    ) -> View:
        """The view for "trtllm_fp8_block"."""
        pair = cls._checked(locals())
        view = _trtllm_view(cls._chosen(quant, variant)[0], *pair)
        return view | _constants_view(activation, _ones(pair[0]))

    @classmethod
    @also_named(hidden_states_bf16="x_bf16")
    def prepare_activations(
        cls,
        x_bf16: Tensor,
        *,
        variant: QuantVariant | None = None,
        quant: QuantConfig | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Codes, and scales [H / 128, T] for DeepSeekFp8 or [T, H / 32] for MxFp8."""
        return quantize_input(x_bf16, cls._chosen(quant, variant))


class TrtllmFp8PerTensorConfig(Fp8PerTensorInput):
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
        activation: ActivationConfig | None = None,
        device: Device = None,
    ) -> View:
        """The view for "trtllm_fp8_per_tensor". Weights of 2I rows are for Swiglu or Geglu."""
        pair = cls._checked(locals())
        x_global, h_global = global_scales(locals(), pair[0].device)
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
            **_constants_view(activation, 1 / gate),
        }


class _Bf16InputTrtllm(Bf16Input):
    @classmethod
    def prepare_weights(
        cls,
        w1_bf16: Tensor,
        w2_bf16: Tensor,
        *,
        num_local_experts: int,
        hidden_size: int,
        intermediate_size: int,
        activation: ActivationConfig | None = None,
        device: Device = None,
        permute_cache: PermuteCache = None,
    ) -> View:
        """Rows interleaved, shuffled and in BlockMajorK, with any scales in tiles of 128 by 4."""
        pair = cls._checked(locals())
        return _trtllm_view(cls._formats[0][0], *pair) | _constants_view(activation, _ones(pair[0]))


class TrtllmBf16Config(_Bf16InputTrtllm):
    _formats = (("bf16", "bf16"),)
    _multiple = 64


class TrtllmMxInt4Config(_Bf16InputTrtllm):
    _formats = (("mxint4", "bf16"),)
    _multiple = 256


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
