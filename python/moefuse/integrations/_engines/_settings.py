"""The plugins' own variables, and the slice and chunk variables that vLLM has on Gaudi."""

import os
from dataclasses import dataclass

from moefuse.checkpoints._output import parse_size

ACT_FORMAT = "MOEFUSE_ACT_FORMAT"
ALLOW_REQUANTIZE = "MOEFUSE_ALLOW_REQUANTIZE"
EXPERT_MEMORY = "MOEFUSE_EXPERT_MEMORY"
VARIABLES = (
    ACT_FORMAT,
    ALLOW_REQUANTIZE,
    EXPERT_MEMORY,
    "VLLM_MOE_SLICE_LENGTH",
    "VLLM_MOE_CHUNK",
    "VLLM_MOE_TOKEN_BOUNDARY",
    "VLLM_SUPPORT_MOE_CHUNK",
    "PT_HPU_MOE_CHUNK",
    "PT_HPU_MOE_TOKEN_BOUNDARY",
    "MAX_EXPERTS_PER_SLICE",
    "VLLM_MOE_N_SLICE",
)
_DEFAULT_CHUNKS = [64, 128, 512, 1024, 1536, 2048, 4096]
_DEFAULT_BOUNDARIES = [64, 128, 1536, 1736, 2048, 3072, 4096]


@dataclass(frozen=True)
class Settings:
    slice_tokens: int | None
    chunk_table: list[tuple[int, int]] | None
    experts_per_slice: int | None
    expert_slices: int | None
    act_format: str
    allow_requantize: bool
    expert_memory: int | None

    def count_slices(self, experts: int) -> int:
        """The number of layers that share a rank's experts."""
        if self.experts_per_slice:
            return max(experts // self.experts_per_slice, 1)
        return min(self.expert_slices or 1, experts)


def _text(name: str) -> str:
    return os.environ.get(name, "").strip()


def is_on(name: str) -> bool:
    text = _text(name).lower()
    if text not in ("1", "true", "0", "false", ""):
        raise ValueError(f"{name} is {_text(name)!r}; it must be 1, true, 0 or false")
    return text in ("1", "true")


def _numbers(name: str) -> list[int]:
    items = [item.strip() for item in _text(name).split(",") if item.strip()]
    if not all(item.isdecimal() and int(item) > 0 for item in items):
        raise ValueError(f"{name} is {_text(name)!r}; it must hold positive whole numbers")
    return [int(item) for item in items]


def _number(name: str, off: str = "") -> int | None:
    if _text(name) in ("", off):
        return None
    values = _numbers(name)
    if len(values) != 1:
        raise ValueError(f"{name} is {_text(name)!r}; it must be one number")
    return values[0]


def _chunk_table() -> list[tuple[int, int]] | None:
    flag = is_on("VLLM_SUPPORT_MOE_CHUNK")
    names = ("VLLM_MOE_CHUNK", "VLLM_MOE_TOKEN_BOUNDARY")
    chunks, boundaries = map(_numbers, names)
    if not chunks and not boundaries:
        if not flag:
            return None
        names = ("PT_HPU_MOE_CHUNK", "PT_HPU_MOE_TOKEN_BOUNDARY")
        chunks = _numbers(names[0]) or _DEFAULT_CHUNKS
        boundaries = _numbers(names[1]) or _DEFAULT_BOUNDARIES
    if len(chunks) != len(boundaries):
        raise ValueError(
            f"{names[0]} has {len(chunks)} entries and {names[1]} has {len(boundaries)}; "
            "each chunk size needs one boundary"
        )
    return list(zip(boundaries, chunks, strict=True))


def _act_format() -> str:
    text = _text(ACT_FORMAT) or "auto"
    if text not in ("auto", "bf16", "adaptive"):
        raise ValueError(f"{ACT_FORMAT} is {text!r}; it must be auto, bf16 or adaptive")
    return text


def read_settings() -> Settings:
    memory = _text(EXPERT_MEMORY)
    return Settings(
        slice_tokens=_number("VLLM_MOE_SLICE_LENGTH"),
        chunk_table=_chunk_table(),
        experts_per_slice=_number("MAX_EXPERTS_PER_SLICE", off="-1"),
        expert_slices=_number("VLLM_MOE_N_SLICE"),
        act_format=_act_format(),
        allow_requantize=is_on(ALLOW_REQUANTIZE),
        expert_memory=parse_size(EXPERT_MEMORY, memory) if memory else None,
    )
