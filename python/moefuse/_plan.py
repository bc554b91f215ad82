"""What a layer reports about how it runs."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Tactic(NamedTuple):
    """The choices that change a call's speed and leave its meaning alone."""

    kernel: str  # "host", "gemv", "mma" or "wgmma"
    tile_tokens: int  # Most rows of one expert in a tile or task.
    gemm1_split: int = 1  # Warps that share one dot product.
    gemm2_split: int = 1


@dataclass(frozen=True)
class PassPlan:
    """One slice of a call. `tuned` says that its tactic comes from a measurement."""

    first_token: int
    tokens: int
    tactic: Tactic
    tuned: bool
    act_format: str = field(default="bf16", compare=False)


@dataclass(frozen=True)
class Plan:
    """How a call will run. `act_format` is the first pass's. `chunk_size` may be None: no table."""

    backend: str
    w1_format: str
    w2_format: str
    act_format: str
    top_k: int
    chunk_size: int | None
    workspace_bytes: int
    passes: tuple[PassPlan, ...]


@dataclass(frozen=True)
class TuneResult:
    """The best tactic for a pass of `tokens` tokens. `measured` is False if it was known before."""

    tokens: int
    top_k: int
    chunk_size: int | None
    tactic: Tactic
    microseconds: float
    default_microseconds: float
    measured: bool


@dataclass(frozen=True)
class CacheStats:
    """What a cache of experts has done so far. An expert counts once in each pass that needs it."""

    hits: int
    misses: int
    bytes_copied: int
    row_bytes: int  # Of one expert.
