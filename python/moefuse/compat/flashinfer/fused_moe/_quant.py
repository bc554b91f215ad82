"""The unified API's formats: 0.7.8's pairs, and 0.6.18's names for some of them."""

import inspect
from dataclasses import dataclass, fields
from enum import Enum
from typing import Any

from moefuse._arguments import require_type
from moefuse.compat._checks import refuse


class _Named(Enum):
    def __repr__(self) -> str:
        return str(self)


class QuantFormat(_Named):
    BF16 = 0
    FP16 = 1
    FP8PerTensor = 2
    DeepSeekFp8 = 3
    MXFP8 = 4
    NVFP4 = 5
    MXFP4 = 6
    MXINT4 = 7
    INT4 = 8


class QuantVariant(_Named):
    BF16 = 0
    FP8PerTensor = 1
    DeepSeekFp8 = 2
    MxFp8 = 3
    NVFP4 = 4
    MXFP4 = 5
    MxInt4 = 6
    W4A16 = 7


Formats = tuple[str, str]  # The native names of the weights' format, and of the activations'.

_NATIVE = dict(
    zip(
        QuantFormat,
        ["bf16", "fp16", "fp8_tensor", "fp8_block", "mxfp8", "nvfp4", "mxfp4", "mxint4", "int4"],
        strict=True,
    )
)
_FORMATS = {name: format for format, name in _NATIVE.items()}
VARIANTS: dict[QuantVariant, Formats] = {
    QuantVariant.BF16: ("bf16", "bf16"),
    QuantVariant.FP8PerTensor: ("fp8_tensor", "fp8_tensor"),
    QuantVariant.DeepSeekFp8: ("fp8_block", "fp8_block"),
    QuantVariant.MxFp8: ("mxfp8", "mxfp8"),
    QuantVariant.NVFP4: ("nvfp4", "nvfp4"),
    QuantVariant.MXFP4: ("mxfp4", "mxfp8"),
    QuantVariant.MxInt4: ("mxint4", "bf16"),
    QuantVariant.W4A16: ("mxfp4", "bf16"),
}
_VARIANTS_BY_FORMATS = {formats: variant for variant, formats in VARIANTS.items()}


def pair_of(formats: Formats) -> tuple[QuantFormat, QuantFormat]:
    return _FORMATS[formats[0]], _FORMATS[formats[1]]


def _parameters(  # type: ignore[no-untyped-def]
    variant=QuantVariant.BF16,
    swizzled_scale_factors=None,
    per_token_scale=None,
    *,
    weight=QuantFormat.BF16,
    activation=QuantFormat.BF16,
    output=QuantFormat.BF16,
    nvfp4_4over6=None,
):
    return locals()


@dataclass(frozen=True, init=False)
class QuantConfig:
    """If the first argument is a QuantFormat, the positional ones are weight, activation and
    output. A `variant` sets the first two of those."""

    weight: QuantFormat
    activation: QuantFormat
    output: QuantFormat
    swizzled_scale_factors: bool | None
    per_token_scale: bool | None
    nvfp4_4over6: object

    __signature__ = inspect.signature(_parameters)

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        if arguments and isinstance(arguments[0], QuantFormat):
            if len(arguments) > 3:
                raise TypeError("QuantConfig takes only weight, activation and output by position")
            named = dict(zip(("weight", "activation", "output"), arguments, strict=False))
            arguments, keywords = (), dict(**named, **keywords)
        values = _parameters(*arguments, **keywords)
        if arguments or "variant" in keywords:
            require_type("variant", values["variant"], QuantVariant)
            values["weight"], values["activation"] = pair_of(VARIANTS[values["variant"]])
        for name in ("weight", "activation", "output"):
            require_type(name, values[name], QuantFormat)
        vars(self).update({each.name: values[each.name] for each in fields(self)})

    @property
    def pair(self) -> tuple[QuantFormat, QuantFormat]:
        return self.weight, self.activation

    @property
    def variant(self) -> QuantVariant | None:
        """0.6.18's name for the pair, if it has one."""
        return _VARIANTS_BY_FORMATS.get(formats_of(self))


def formats_of(quant: QuantConfig) -> Formats:
    return _NATIVE[quant.weight], _NATIVE[quant.activation]


def check_options(quant: QuantConfig, may_swizzle: bool) -> None:
    refuse(
        output=quant.output is not QuantFormat.BF16,
        swizzled_scale_factors=quant.swizzled_scale_factors and not may_swizzle,
        per_token_scale=quant.per_token_scale,
        nvfp4_4over6=quant.nvfp4_4over6 is not None,
    )
