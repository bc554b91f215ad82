"""What a call must at least cost: the work it holds, and the rates that the device sustains."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import torch

import moefuse as mf
from moefuse._torch_internals import has_avx512_bf16, scaled_mm
from moefuse.bench._problem import Batch
from moefuse.bench._timing import Effort, Round
from moefuse.bench._workloads import Case

# What a chain of four overlapped kernels takes beyond its bytes and FLOPs.
_GPU_LAUNCH_US = 4.0
_SUSTAINED = Effort(0.3, 1.0, rest_seconds=0.3)


@dataclass(frozen=True)
class Ceilings:
    read_tb_per_sec: float
    bf16_tflops: float
    fp8_tflops: float  # The BF16 rate where there are no FP8 tensor cores.
    launch_us: float


@dataclass(frozen=True)
class Work:
    """One call on this rank, averaged over a batch."""

    flops: float
    bytes: float  # The experts touched with their scales and biases, x, the routing and the output.
    intermediate_bytes: float  # h and each expert's result, written once and read once.
    fp8: bool
    bf16_flops: float = 0.0  # Those of `flops` that are BF16 even if the routed experts' are not.

    def compute_us(self, ceilings: Ceilings) -> float:
        rate = ceilings.fp8_tflops if self.fp8 else ceilings.bf16_tflops
        return (
            (self.flops - self.bf16_flops) / rate + self.bf16_flops / ceilings.bf16_tflops
        ) / 1e6

    def floor_us(self, ceilings: Ceilings) -> float:
        return max(self.bytes / ceilings.read_tb_per_sec / 1e6, self.compute_us(ceilings))

    def bound_us(self, ceilings: Ceilings) -> float:
        memory_us = (self.bytes + self.intermediate_bytes) / ceilings.read_tb_per_sec / 1e6
        return max(memory_us, self.compute_us(ceilings)) + ceilings.launch_us


def _row_bytes(columns: int, act_format: str) -> int:
    """One token in an activation format, as the library stores it."""
    row = torch.ones(1, columns, dtype=torch.bfloat16)
    return (row if act_format == "bf16" else mf.quantize_activations(row, act_format)).nbytes


def _pair_flops(case: Case) -> int:
    workload = case.workload
    return 2 * workload.hidden * (workload.w1_rows + workload.intermediate)


def _pair_bytes(case: Case, act_format: str) -> int:
    """h and the expert's result, written and read."""
    h, y = case.workload.intermediate, case.workload.hidden
    return 2 * (_row_bytes(h, act_format) + _row_bytes(y, "bf16"))


def _with_block(work: Work, batch: Batch) -> Work:
    """A block reads its router's weight and its shared expert, and is given no logits."""
    block, shared, tokens = batch.problem.blocks[0], batch.problem.case.shared, batch.tokens
    dense = 2 * tokens * sum(w.numel() for w in (block.router, block.gate) if w is not None)
    shared_flops = tokens * _pair_flops(shared) if shared else 0
    return replace(
        work,
        flops=work.flops + dense + shared_flops,
        bf16_flops=work.bf16_flops
        + dense
        + (shared_flops if shared and shared.act_format == "bf16" else 0),
        bytes=work.bytes + block.nbytes - batch.calls[0].logits.nbytes,
        intermediate_bytes=work.intermediate_bytes
        + (tokens * _pair_bytes(shared, shared.act_format) if shared else 0),
    )


def count_work(batch: Batch) -> Work:
    case, call = batch.problem.case, batch.calls[0]
    workload = case.workload
    x_bytes = call.x.nbytes
    if case.quantized_input:
        x_bytes = batch.tokens * _row_bytes(workload.hidden, case.act_format)
    routing_bytes = (
        call.logits.nbytes if case.from_logits else call.ids.nbytes + call.weights.nbytes
    )
    weight_bytes = batch.active_experts * batch.problem.expert_bytes
    rest = batch.local_pairs * batch.bf16_rest / batch.tokens
    work = Work(
        flops=batch.local_pairs * _pair_flops(case),
        bytes=weight_bytes + x_bytes + routing_bytes + call.x.nbytes,
        intermediate_bytes=(batch.local_pairs - rest) * _pair_bytes(case, batch.act_format)
        + rest * _pair_bytes(case, "bf16"),
        fp8=batch.act_format.startswith("fp8"),
        bf16_flops=rest * _pair_flops(case),
    )
    if call.adapter_ids is not None:
        each = batch.problem.adapter_bytes  # Two bytes and two FLOPs for each value.
        work = replace(
            work,
            flops=work.flops + batch.local_pairs * each,
            bf16_flops=work.bf16_flops + batch.local_pairs * each,
            bytes=work.bytes + batch.active_adapters * each + call.adapter_ids.nbytes,
        )
    return _with_block(work, batch) if case.block else work


def _tera_rate(
    amount: float, step: Callable[[], torch.Tensor], device: torch.device, effort: Effort
) -> float:
    return amount / Round(lambda: [step()], device, cuda_graph=False).time(effort).median_us / 1e6


def _cpu_ceilings(device: torch.device) -> Ceilings:
    effort = Effort(0.0, 0.05, warm_rounds=0, timed_rounds=3)
    trials = 4  # Other programs can only slow a trial, so the best one counts.
    memory = torch.ones(1 << 27)
    read = max(_tera_rate(memory.nbytes, memory.sum, device, effort) for _ in range(trials))
    # Without BF16 instructions, a kernel widens its operands and multiplies in FP32.
    matrices = [torch.randn(1024, 1024, dtype=dtype) for dtype in (torch.float32, torch.bfloat16)]
    if not has_avx512_bf16():
        matrices.pop()
    products = [partial(torch.mm, matrix, matrix.T) for matrix in matrices]
    dense = max(_tera_rate(2 * 1024**3, step, device, effort) for step in trials * products)
    return Ceilings(read, dense, dense, launch_us=0.0)


def _gpu_ceilings(device: torch.device) -> Ceilings:
    memory = torch.randn(
        min(4 << 30, torch.cuda.mem_get_info()[0] // 4) >> 16, 1 << 14, device=device
    )
    reads = (memory.sum, lambda: memory.sum(1), lambda: memory.view(-1, 2048).sum(1))
    read = max(_tera_rate(memory.nbytes, step, device, Effort(0.01, 0.02)) for step in reads)

    size = 8192
    a, b = torch.randn(2, size, size, dtype=torch.bfloat16, device=device)
    # Random operands and a long run, so that the power limit acts as it does in service.
    bf16 = fp8 = _tera_rate(2 * size**3, lambda: a @ b.T, device, _SUSTAINED)
    if torch.cuda.get_device_capability() >= (8, 9):
        a, b = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn)
        one = torch.ones((), device=device)

        def multiply() -> torch.Tensor:
            return scaled_mm(a, b.T, one, one, out_dtype=torch.bfloat16)

        fp8 = _tera_rate(2 * size**3, multiply, device, _SUSTAINED)
    return Ceilings(read, bf16, fp8, _GPU_LAUNCH_US)


@cache
def measure_link(device: torch.device) -> float:
    """The GB/s at which a GPU copies from pinned host memory."""
    host = torch.ones(1 << 26, pin_memory=True)
    copy = partial(torch.empty_like(host, device=device).copy_, host, non_blocking=True)
    return 1e3 * _tera_rate(host.nbytes, copy, device, Effort(0.02, 0.1))


@cache
def measure_ceilings(device: torch.device) -> Ceilings:
    """Takes a second or two, once for each device."""
    return _gpu_ceilings(device) if device.type == "cuda" else _cpu_ceilings(device)
