"""Other libraries, timed on our inputs. An adapter is imported only in a worker process.

To add a peer, write a module with a subclass of `Adapter` named `Peer`, and a row in `PEERS`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch

from moefuse.bench._problem import Batch, Call, Problem
from moefuse.bench._workloads import Case, Routing, Workload

# The whole layer, from a call's BF16 x, ids and weights to a BF16 output that it allocates.
# A whole block takes only x.
Forward = Callable[[Call], torch.Tensor]


class Adapter(ABC):
    """The constructor converts the weights of every one of `problem.copies`; it is not timed."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    @abstractmethod
    def settings(self, batch: Batch) -> dict[str, Forward]:
        """The few ways of running this batch that may be the fastest, by name."""


def transformers_family(workload: Workload) -> str | None:
    """The model whose block has the workload's router and shared expert."""
    routing, gate = workload.routing, workload.shared.gate if workload.shared else None
    if routing.method == "deepseek_v3":
        return "deepseek_v3" if gate is False else None
    if routing in map(Routing, ("softmax", "renormalize", "renormalize_naive")):
        return {None: "qwen3_moe", True: "qwen2_moe"}.get(gate)
    return None


@dataclass(frozen=True)
class PeerInfo:
    module: str
    distribution: str  # What pip installs.
    device_type: str | None  # None for any.
    formats: tuple[tuple[str, str], ...]  # Of the weights and of the activations.
    whole_swiglu_only: bool = False  # No ReLU², and no expert parallelism.
    blocks: bool = False  # Whether it runs whole blocks, and not layers.

    def suits(self, case: Case) -> bool:
        on_device = self.device_type in (None, torch.device(case.device).type)
        return on_device and self.blocks == case.block

    def refusal(self, case: Case) -> str | None:
        """Why the adapter cannot do this case's work, if it cannot."""
        workload = case.workload
        if self.blocks != case.block:
            return "it runs only with --block" if self.blocks else "it has no whole block"
        if not self.suits(case):
            return f"it runs on {self.device_type}"
        if (case.format, case.act_format) not in self.formats:
            return f"its adapter has no {case.format} weights with {case.act_format} activations"
        extras = (
            workload.alpha,
            workload.beta,
            workload.limit,
            workload.bias,
            workload.weight_on_input,
        )
        if workload.activation not in ("swiglu", "relu2") or any(extras):
            return (
                "its adapter has only plain SwiGLU and ReLU², with no bias or weight on the input"
            )
        if self.whole_swiglu_only and (
            workload.activation != "swiglu" or workload.local_experts != workload.experts
        ):
            return "its adapter has only SwiGLU layers that hold every expert"
        if case.block and transformers_family(workload) is None:
            return "it has no block with this router and shared expert"
        if case.input_dtype != "bfloat16" or case.quantized_input:
            return "its adapter takes only BF16 input"
        return None


_BF16 = ("bf16", "bf16")
_FP8_BLOCK = ("fp8_block", "fp8_block")
_FP8_TENSOR = ("fp8_tensor", "fp8_tensor")
_FOUR_BIT = tuple((format, "bf16") for format in ("mxfp4", "nvfp4", "mxint4", "int4"))
_ON_CPU = tuple((format, "bf16") for format in ("bf16", "fp8_block", "mxfp4", "nvfp4", "mxint4"))

PEERS = {
    "humming": PeerInfo(
        f"{__name__}.humming_gemm", "humming-kernels", "cuda", (*_FOUR_BIT, _FP8_BLOCK, _FP8_TENSOR)
    ),
    "sglang-triton": PeerInfo(
        f"{__name__}.sglang_triton", "sglang", "cuda", (_BF16, _FP8_BLOCK, _FP8_TENSOR)
    ),
    "triton_kernels": PeerInfo(
        f"{__name__}.matmul_ogs", "vllm", "cuda", (_BF16, ("mxfp4", "bf16"))
    ),
    "deepgemm": PeerInfo(f"{__name__}.deepgemm", "sgl-deep-gemm", "cuda", (_BF16, _FP8_BLOCK)),
    "torch-grouped-mm": PeerInfo(f"{__name__}.torch_grouped", "torch", "cuda", (_BF16,)),
    "ggml": PeerInfo(
        f"{__name__}.ggml_experts", "ggml-python", "cpu", _ON_CPU, whole_swiglu_only=True
    ),
    "transformers": PeerInfo(
        f"{__name__}.transformers_experts", "transformers", "cpu", _ON_CPU, whole_swiglu_only=True
    ),
    "transformers-block": PeerInfo(
        f"{__name__}.transformers_block",
        "transformers",
        None,
        (*_ON_CPU, _FP8_BLOCK),
        whole_swiglu_only=True,
        blocks=True,
    ),
}
