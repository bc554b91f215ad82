"""The unified API's activations: 0.7.8's classes, and 0.6.18's ActivationConfig(type)."""

# mypy: disable-error-code="misc"
# Each subclass turns the field `type` into a constant of the class.

import math
import numbers
from dataclasses import dataclass, fields
from typing import ClassVar

from moefuse.compat.flashinfer import tllm_enums as enums
from moefuse.compat.flashinfer.fused_moe._constants import activation_type_of
from moefuse.compat.flashinfer.tllm_enums import ActivationType

Constants = tuple[float | None, float | None, float | None]  # Alpha, beta and limit.

_DEFAULTS: Constants = (None, None, None)


@dataclass(frozen=True, eq=False)
class ActivationConfig:
    """Two are equal if they mean the same, whichever version's way they are written."""

    type: ActivationType = ActivationType.Swiglu

    swiglu: ClassVar["ActivationConfig"]
    geglu: ClassVar["ActivationConfig"]
    relu2: ClassVar["ActivationConfig"]
    identity: ClassVar["ActivationConfig"]

    def __post_init__(self) -> None:
        for each in fields(self):
            name, value = each.name, getattr(self, each.name)
            if name == "type" or (value is None and "None" in str(each.type)):
                continue
            least = -math.inf if name in ("alpha", "beta") else 0
            if not (isinstance(value, numbers.Real) and least < float(value) < math.inf):
                rule = "finite" if least else "positive and finite"
                raise ValueError(f"{name} is {value!r}; it must be {rule}")

    @property
    def is_gated(self) -> bool:
        return activation_type_of(self.type).is_gated

    @property
    def _constants(self) -> Constants:
        """None leaves one to the function's default."""
        return _DEFAULTS

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ActivationConfig):
            return NotImplemented
        return (self.type, self._constants) == (other.type, other._constants)

    def __hash__(self) -> int:
        return hash((self.type, self._constants))


@dataclass(frozen=True, eq=False)
class SwiGLU(ActivationConfig):
    type: ClassVar[ActivationType] = ActivationType.Swiglu
    alpha: float = enums.DEFAULT_SWIGLU_ALPHA
    beta: float = enums.DEFAULT_SWIGLU_BETA
    limit: float = enums.DEFAULT_SWIGLU_LIMIT

    @property
    def _constants(self) -> Constants:
        values = (self.alpha, self.beta, self.limit)
        return _DEFAULTS if values == (SwiGLU.alpha, SwiGLU.beta, SwiGLU.limit) else values


@dataclass(frozen=True, eq=False)
class SwiGLUStep(ActivationConfig):
    type: ClassVar[ActivationType] = ActivationType.SwigluStep
    limit: float = 7.0

    @property
    def _constants(self) -> Constants:
        return _DEFAULTS if self.limit == SwiGLUStep.limit else (None, None, self.limit)


@dataclass(frozen=True, eq=False)
class SiTU(ActivationConfig):
    type: ClassVar[ActivationType] = ActivationType.Situ
    gate_scale: float = enums.DEFAULT_SITU_BETA
    linear_scale: float | None = enums.DEFAULT_SITU_LINEAR_BETA
    clamp_limit: float | None = None

    @property
    def _constants(self) -> Constants:
        # At this scale, beta * tanh(u / beta) is u in FP32.
        return self.gate_scale, self.linear_scale or 2.0**40, self.clamp_limit


@dataclass(frozen=True, eq=False)
class PowLU(ActivationConfig):
    type: ClassVar[ActivationType] = ActivationType.PowLU
    m: float = enums.DEFAULT_POWLU_M
    limit: float | None = None

    @property
    def _constants(self) -> Constants:
        return self.m, None, self.limit or math.inf


@dataclass(frozen=True, eq=False)
class ClampedReLU2(ActivationConfig):
    type: ClassVar[ActivationType] = ActivationType.ClampedRelu2
    limit: float = 0.5

    @property
    def _constants(self) -> Constants:
        return None, None, self.limit


@dataclass(frozen=True, eq=False)
class GeGLU(ActivationConfig):
    type: ClassVar[ActivationType] = ActivationType.Geglu


@dataclass(frozen=True, eq=False)
class GeGLUTanh(ActivationConfig):
    type: ClassVar[ActivationType] = ActivationType.GegluTanh


@dataclass(frozen=True, eq=False)
class ReLU2(ActivationConfig):
    type: ClassVar[ActivationType] = ActivationType.Relu2


@dataclass(frozen=True, eq=False)
class GELU(ActivationConfig):
    type: ClassVar[ActivationType] = ActivationType.Gelu


@dataclass(frozen=True, eq=False)
class ReLU(ActivationConfig):
    type: ClassVar[ActivationType] = ActivationType.Relu


@dataclass(frozen=True, eq=False)
class SiLU(ActivationConfig):
    type: ClassVar[ActivationType] = ActivationType.Silu


@dataclass(frozen=True, eq=False)
class Identity(ActivationConfig):
    type: ClassVar[ActivationType] = ActivationType.Identity


ActivationConfig.swiglu = SwiGLU()
ActivationConfig.geglu = GeGLU()
ActivationConfig.relu2 = ReLU2()
ActivationConfig.identity = Identity()
