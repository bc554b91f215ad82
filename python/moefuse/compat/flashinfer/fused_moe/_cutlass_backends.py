"""The unified API's CUTLASS configs. A view holds the arguments of cutlass_fused_moe."""

from typing import ClassVar

import torch
from torch import Tensor

from moefuse._quantizers import quantize
from moefuse.compat._checks import also_named, as_bytes
from moefuse.compat.flashinfer._layouts import interleave_moe_scales_for_sm90_mixed_gemm, swizzle
from moefuse.compat.flashinfer._quantize import codes_and_scales, quantize_mxfp4_ties_to_zero
from moefuse.compat.flashinfer.fused_moe._activations import ActivationConfig
from moefuse.compat.flashinfer.fused_moe._backends import (
    BackendConfig,
    Bf16Input,
    Device,
    Fp8PerTensorInput,
    View,
    global_scales,
    quantize_input,
)
from moefuse.compat.flashinfer.fused_moe._quant import QuantConfig


def _both(*names: str) -> tuple[str, ...]:
    return tuple(f"fc{gemm}_{name}" for name in names for gemm in (1, 2))


def _ones(weights: Tensor, *shape: int) -> Tensor:
    return weights.new_ones(shape, dtype=torch.float32)


WEIGHTS = _both("expert_weights")


class CutlassBackend(BackendConfig):
    _scales: ClassVar[tuple[str, ...]] = ()  # The keys of `quant_scales`, in order.
    _extras: ClassVar[tuple[str, ...]] = ()  # Keys of what those already include.
    _flags: ClassVar[tuple[str, ...]] = ()


class _Uncalibrated(CutlassBackend):
    @staticmethod
    def _matrix(weights: Tensor) -> View:
        """The entries for one GEMM, without the prefix of their keys."""
        return {"expert_weights": weights.contiguous()}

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
    ) -> View:
        """Plain rows. The activation's constants are not in the view: runners read the config."""
        pair = cls._checked(locals())
        entries = [cls._matrix(weights) for weights in pair]
        return {key: entries[int(key[2]) - 1][key[4:]] for key in (*WEIGHTS, *cls._scales)}


class CutlassBf16Config(_Uncalibrated, Bf16Input):
    _formats = (("bf16", "bf16"),)
    _multiple = 1


class CutlassW4A16Config(_Uncalibrated, Bf16Input):
    _formats = (("mxfp4", "bf16"),)
    _scales = _both("expert_scales")
    _flags = ("use_w4_group_scaling",)

    @staticmethod
    def _matrix(weights: Tensor) -> View:
        codes, scales = quantize_mxfp4_ties_to_zero(weights)
        return {
            "expert_weights": codes,
            "expert_scales": interleave_moe_scales_for_sm90_mixed_gemm(scales),
        }


class CutlassW4A8Config(_Uncalibrated, Bf16Input):
    _formats = (("int4", "fp8_tensor"),)
    _scales = _both("expert_scales", "act_scale", "zero", "alpha")
    _flags = ("use_w4_group_scaling", "use_packed_weights")

    @staticmethod
    def _matrix(weights: Tensor) -> View:
        """Unlike moefuse.quantize, FlashInfer maps a group's largest magnitude to 7."""
        codes, scales = [], []
        for expert in weights:
            groups = expert.float().unflatten(-1, (-1, 128))
            steps = groups.abs().amax(-1, keepdim=True) / 7
            steps = steps.masked_fill(steps == 0, 1)
            nibbles = (groups / steps).round().flatten(1).to(torch.int8).view(torch.uint8) & 15
            codes.append(nibbles[:, 0::2] + 16 * nibbles[:, 1::2])
            scales.append(steps[..., 0].bfloat16())
        return {
            "expert_weights": torch.stack(codes),
            "expert_scales": interleave_moe_scales_for_sm90_mixed_gemm(torch.stack(scales), 128),
            "act_scale": weights.new_ones(weights.shape[2]),
            "zero": weights.new_empty(0),
            "alpha": _ones(weights, len(weights)),
        }


class CutlassFp8BlockConfig(_Uncalibrated, Bf16Input):
    _formats = (("fp8_block", "fp8_block"),)
    _scales = _both("block_scale")
    _flags = ("use_deepseek_fp8_block_scale",)

    @staticmethod
    def _matrix(weights: Tensor) -> View:
        codes, scales = codes_and_scales(quantize(weights, "fp8_block"))
        return {"expert_weights": codes, "block_scale": scales}


class _BlockScaledInput(_Uncalibrated):
    @classmethod
    @also_named(hidden_states_bf16="x_bf16")
    def prepare_activations(
        cls, x_bf16: Tensor, *, quant: QuantConfig | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Codes and unswizzled scales, or with `swizzled_scale_factors` flat swizzled bytes."""
        codes, scales = quantize_input(x_bf16, cls._chosen(quant))
        if quant is not None and quant.swizzled_scale_factors and scales is not None:
            scales = swizzle(as_bytes(scales)).flatten()
        return codes, scales


class CutlassNvfp4Config(_BlockScaledInput):
    _formats = (("nvfp4", "nvfp4"),)
    _multiple = 16
    _scales = tuple(
        f"fc{gemm}_{name}_scale"
        for gemm in (1, 2)
        for name in ("act_global", "weight_block", "dequant")
    )

    @staticmethod
    def _matrix(weights: Tensor) -> View:
        codes, scales = codes_and_scales(quantize(weights, "nvfp4", tensor_scale=1.0))
        return {
            "expert_weights": codes,
            "act_global_scale": _ones(weights),
            "weight_block_scale": swizzle(as_bytes(scales)),
            "dequant_scale": _ones(weights, len(weights)),
        }


class _Mxfp8Input(_BlockScaledInput):
    _may_swizzle = True
    _scales = ("fc1_expert_scales", "fc1_input_scale", "fc2_expert_scales", "fc2_input_scale")
    _flags = ("use_mxfp8_act_scaling",)

    @classmethod
    def _matrix(cls, weights: Tensor) -> View:
        codes, scales = codes_and_scales(quantize(weights, format := cls._formats[0][0]))
        scales = swizzle(as_bytes(scales))
        return {
            "expert_weights": codes,
            "expert_scales": scales.view(torch.int32) if format == "mxfp8" else scales,
            "input_scale": _ones(weights, len(weights)),
        }


class CutlassMxfp8Config(_Mxfp8Input):
    _formats = (("mxfp8", "mxfp8"),)


class CutlassMxfp8Mxfp4Config(_Mxfp8Input):
    _formats = (("mxfp4", "mxfp8"),)


class CutlassFp8PerTensorConfig(CutlassBackend, Fp8PerTensorInput):
    _multiple = 16
    _scales = (
        "fc1_dequant_scale",
        "fc2_act_quant_scale",
        "fc2_dequant_scale",
        "fc1_act_dequant_scale",
    )
    _extras = (*_both("dequant"), "hidden_states_scale_global", "intermediate_scale_global")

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
        """Plain rows, with scalars that include the global scales."""
        pair = cls._checked(locals())
        x_global, h_global = (each[0] for each in global_scales(locals(), pair[0].device))
        w1, w2 = (quantize(weights, "fp8_tensor") for weights in pair)
        assert w1.tensor_scale is not None and w2.tensor_scale is not None
        scales = (
            w1.tensor_scale / x_global,
            h_global.clone(),
            w2.tensor_scale / h_global,
            1 / x_global,
        )
        values = (w1.data, w2.data, *scales, w1.tensor_scale, w2.tensor_scale, x_global, h_global)
        return dict(zip((*WEIGHTS, *cls._scales, *cls._extras), values, strict=True))
