"""What stock transformers and vLLM get wrong in a checkpoint that was written here."""

from dataclasses import dataclass, field

from moefuse.checkpoints._encode import Scheme
from moefuse.checkpoints._floats import FP8_BLOCK
from moefuse.checkpoints._matrix import Expert

# transformers reads these families' experts only as stacks. Each is the start of a model_type.
_ONLY_STACKS = ("granite", "gemma4", "gpt_oss", "qwen3_vl", "step3")


@dataclass
class Written:
    """What matters to other libraries about the routed experts."""

    model_type: str
    dialect: str
    is_unread: bool  # Whether transformers is known to lack a rule for experts stored one by one.
    schemes: set[Scheme] = field(default_factory=set)
    mixed_experts: bool = False  # Whether gate, up and down differ in one of them.
    untied: bool = False  # Whether gate and up have different global scales.
    partial_blocks: bool = False

    def note(self, expert: Expert) -> None:
        schemes = set(map(Scheme.of, expert))
        self.schemes |= schemes
        self.mixed_experts |= len(schemes) > 1
        self.untied |= len({matrix.tensor_scale for matrix in expert[:-1]}) > 1
        sizes = [size for each in expert if each.format == "fp8_block" for size in each.shape]
        self.partial_blocks |= any(size % FP8_BLOCK for size in sizes)


def caveats(written: Written) -> list[str]:
    if written.dialect == "mxfp4":
        return []
    formats = {scheme.format for scheme in written.schemes} - {"bf16"}
    compressed = written.dialect == "compressed-tensors"
    only_stacks = _ONLY_STACKS if compressed else (*_ONLY_STACKS, "llama4")
    partial = "H or I is not a multiple of 128, which it needs for fp8_block"
    reasons = {
        "transformers": [
            (
                formats and (written.is_unread or written.model_type.startswith(only_stacks)),
                f"it drops the quantised experts of {written.model_type}, and runs on random ones",
            ),
            (
                formats and compressed and written.model_type.startswith("unlimited_ocr"),
                "it fails on this family in compressed-tensors",
            ),
            ("nvfp4" in formats, "it drops nvfp4's global scales, and computes wrong values"),
            ("mxfp8" in formats, "it fails on mxfp8 experts"),
            (any(each.zero_points for each in written.schemes), "it fails on zero points"),
            (compressed and "fp8_block" in formats, "it fails on fp8_block beside other formats"),
            (compressed and len(written.schemes) > 1, "it takes one format for all experts"),
            (written.partial_blocks, f"{partial}; it fails or computes wrong values"),
        ],
        "vLLM": [
            (formats and written.model_type == "gpt_oss", "use mxfp4, the format of its releases"),
            (written.mixed_experts, "it needs one format for gate, up and down"),
            (written.untied, "it takes one global scale for gate and up, and here they differ"),
            (written.partial_blocks, partial),
        ],
    }
    return [
        f"do not load this checkpoint with stock {library}: {'; '.join(found)}"
        for library, each in reasons.items()
        if (found := [reason for applies, reason in each if applies])
    ]
