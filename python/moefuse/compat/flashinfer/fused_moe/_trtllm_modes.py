"""The formats of each trtllm function's call."""

import math
from functools import partial

import torch

from moefuse.compat._checks import (
    E2M1_DTYPES,
    E4M3,
    SCALE_BYTES,
    member,
    ranked,
    refuse,
    refuse_given,
    typed,
)
from moefuse.compat._jobs import Call, Job
from moefuse.compat.flashinfer._layouts import swizzled_shape
from moefuse.compat.flashinfer.fused_moe._trtllm_call import Result, translate
from moefuse.compat.flashinfer.tllm_enums import (
    ActivationType,
    Fp8QuantizationType,
    GatedActType,
    SfLayout,
)

_BLACKWELL = (
    "nvfp4_4over6",
    "routing_metadata",
    "localized_weights",
    "localized_streams",
    "localized_sm_count",
    "fc2_input_out",
)

bf16 = partial(translate, "bf16", "bf16")
fp8_tensor = partial(translate, "fp8_tensor", "fp8_tensor")
fp8_channel = partial(translate, "fp8_channel", "fp8_token")
mxint4 = partial(translate, "mxint4", "bf16")


def fp8_block(call: Call) -> Job | Result:
    kind = member("fp8_quantization_type", call["fp8_quantization_type"], Fp8QuantizationType)
    if kind not in (Fp8QuantizationType.DeepSeekFp8, Fp8QuantizationType.MxFp8):
        raise ValueError(f"fp8_quantization_type is {kind.name}; expected DeepSeekFp8 or MxFp8")
    format = "mxfp8" if kind is Fp8QuantizationType.MxFp8 else "fp8_block"
    return translate(format, format, call)


def fp4(call: Call) -> Job | Result:
    """The number of scales tells the weights' format, and the input's dtype the activations'."""
    if call["gated_act_type"] is not None:
        legacy = member("gated_act_type", call["gated_act_type"], GatedActType)
        kind = ActivationType.Geglu if legacy is GatedActType.GeGlu else ActivationType.Swiglu
        if call["activation_type"] not in (kind, ActivationType.Swiglu):
            raise ValueError(
                f"gated_act_type is {legacy.name}, but activation_type is "
                f"{call['activation_type']!r}; give one of them"
            )
        call = {**call, "activation_type": kind}

    refuse_given(call, *_BLACKWELL)
    layout = call["hidden_states_scale_layout"]
    refuse(hidden_states_scale_layout=layout not in (None, SfLayout.layout_linear))
    x = typed("hidden_states", call["hidden_states"], torch.bfloat16, E4M3, *E2M1_DTYPES)
    shape = ranked("gemm1_weights", call["gemm1_weights"], "experts", "rows", "columns").shape
    if shape[2] <= 32:  # Padding gives both formats four scales in a row.
        raise ValueError(f"gemm1_weights has rows of {2 * shape[2]} values; expected more than 64")
    formats = {
        shape[0] * math.prod(swizzled_shape(shape[1], blocks, SfLayout.layout_128x4)): format
        for format, blocks in (("nvfp4", shape[2] // 8), ("mxfp4", shape[2] // 16))
    }
    scales = typed("gemm1_weights_scale", call["gemm1_weights_scale"], *SCALE_BYTES)
    if (format := formats.get(scales.numel())) is None:
        raise ValueError(f"gemm1_weights_scale has {scales.numel()} scales; expected {formats}")
    return translate(format, {torch.bfloat16: "bf16", E4M3: "mxfp8"}.get(x.dtype, format), call)
