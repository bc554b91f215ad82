"""FlashInfer's benchmark vocabulary: its routines, its names for things, its files and lines."""

import io
import re
import shlex
from pathlib import Path
from typing import NamedTuple

from moefuse.bench._results import Row
from moefuse.bench._text_files import read_text

# The weight and activation formats behind a mode's name.
FP4_MODES = {
    "nvfp4": ("nvfp4", "nvfp4"),
    "mxfp4_mxfp8": ("mxfp4", "mxfp8"),
    "mxfp4_bf16": ("mxfp4", "bf16"),
}
CUTLASS_VARIANTS = {
    "base": ("bf16", "bf16"),
    "fp8": ("fp8_tensor", "fp8_tensor"),
    "nvfp4": ("nvfp4", "nvfp4"),
}


class Routine(NamedTuple):
    """`formats` is a pair, or the flag that chooses one."""

    formats: tuple[str, str] | str
    from_logits: bool
    quantized_input: bool  # Whether x always arrives in the activation format.


ROUTINES = {
    "trtllm_fp4_block_scale_moe": Routine("fp4_mode", True, True),
    "trtllm_fp8_block_scale_moe": Routine(("fp8_block", "fp8_block"), True, True),
    "trtllm_fp8_per_tensor_scale_moe": Routine(("fp8_tensor", "fp8_tensor"), True, True),
    "trtllm_bf16_moe": Routine(("bf16", "bf16"), True, False),
    "trtllm_mxint4_block_scale_moe": Routine(("mxint4", "bf16"), True, False),
    "cutlass_fused_moe": Routine("cutlass_variant", False, False),
    "unified_nvfp4_moe": Routine(("nvfp4", "nvfp4"), False, True),
}

# Our activations under the names of its ActivationType.
ACTIVATION_TYPES = {
    "swiglu": "Swiglu",
    "geglu": "Geglu",
    "geglu_tanh": "GegluTanh",
    "swiglu_step": "SwigluStep",
    "situ": "Situ",
    "relu2": "Relu2",
    "relu": "Relu",
    "gelu": "Gelu",
    "silu": "Silu",
    "identity": "Identity",
    "clamped_relu2": "ClampedRelu2",
    "powlu": "PowLU",
}


def parse_activation(text: str) -> str:
    """Our name for an activation given by either library's name, in any case."""
    names = {theirs.lower(): ours for ours, theirs in ACTIVATION_TYPES.items()}
    names["swiglubias"] = "swiglu"
    if (name := names.get(text.lower().replace("_", ""))) is None:
        raise ValueError(
            f"unknown activation {text!r}; known: {', '.join(ACTIVATION_TYPES.values())}"
        )
    return name


def read_testlist(path: Path) -> list[tuple[int, str]]:
    """The number and text of every line that holds a case."""
    lines = re.split(r"\r\n?|\n", read_text(path))
    cases = [(number, line.strip()) for number, line in enumerate(lines, start=1)]
    cases = [(number, line) for number, line in cases if line and not line.startswith("#")]
    if not cases:
        raise ValueError(f"{path} holds no cases")
    return cases


def split_line(line: str) -> list[str]:
    """The words before a comment, as a shell finds them. shlex would also cut at the # of `a#b`."""
    rest = io.StringIO(line)
    lexer = shlex.shlex(rest, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    words = []
    while not line[rest.tell() :].lstrip().startswith("#"):
        if (word := lexer.get_token()) is None:
            break
        words.append(word)
    return words


def repro_command(words: list[str]) -> str:
    return shlex.join(["moefuse", "bench", *words])


def perf_line(row: Row) -> str:
    backend = row["backend"] + ("_autotune" if row["autotune"] else "")
    return (
        f"[PERF] {backend:<15}:: median time {row['median_time']:.3f} ms; "
        f"std {row['std_time']:.3f} ms; achieved tflops {row['tflops']:.3f} TFLOPs/sec; "
        f"achieved tb_per_sec {row['tb_per_sec']:.3f} TB/sec"
    )
