"""Prints how long a call of one token keeps the host: python tests/compat_host_time.py

The layers are tiny, and a burst of calls fits the GPU's queue, so no call waits for a kernel.
"""

import functools
import inspect
import statistics
import time

import torch

import moefuse as mf
from compat_tools import cutlass_arguments, trtllm_arguments, trtllm_function
from drawn_vectors import DrawnVector
from moefuse.compat.aiter.fused_moe import fused_moe
from moefuse.compat.flashinfer import fused_moe as moe
from test_aiter import Problem
from test_flashinfer_functions import ONE_OF_EACH
from test_flashinfer_unified import Program

DEVICE = mf.devices()[-1].device
PER_TOKEN = ["x", "x_q", "x_scale", "routing_logits", "topk_ids", "topk_weights"]


def microseconds(function, bursts=15, calls=40):
    times = []
    for _ in range(bursts):
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            function()
        times.append((time.perf_counter() - start) / calls * 1e6)
    return statistics.median(times)


def calls():
    for case in ONE_OF_EACH:
        v = DrawnVector(case, DEVICE)
        v.update({name: v[name][:1].clone() for name in PER_TOKEN if name in v})
        layer = mf.MoE(**v.arguments(), router=v.router())
        yield f"native, logits, {case}", functools.partial(layer, v["x"], v["routing_logits"])
        call = trtllm_arguments(v)
        for routed in (True, False):
            function = trtllm_function(v.weight_format, routed)
            given = {k: call[k] for k in inspect.signature(function).parameters if k in call}
            routing = "routes" if routed else "logits"
            yield f"trtllm, {routing}, {case}", functools.partial(function, **given)
        if v.weight_format != "mxint4":
            yield (
                f"cutlass, {case}",
                functools.partial(moe.cutlass_fused_moe, **cutlass_arguments(v)),
            )
    for name in ("cutlass_bf16", "cutlass_w4a16", "fp8_block", "nvfp4"):
        program = Program(name, DEVICE)
        for mode in list(moe.RoutingInputMode)["cutlass" in name : 2]:
            packs = program.inputs(mode, tokens=1)[0], program.weights
            yield (
                f"MoELayer, {mode.name}, {name}",
                functools.partial(moe.MoELayer(program.config), *packs),
            )
    for formats in [("bf16", "bf16"), ("fp8_block", "fp8_block"), ("mxfp4", "mxfp4")]:
        problem = Problem(DEVICE, *formats)
        call = problem.call | {name: each[:1].clone() for name, each in problem.inputs(1).items()}
        yield f"AITER, {formats[0]}", functools.partial(fused_moe, **call)


if __name__ == "__main__":
    for name, function in calls():
        print(f"{name:48}{microseconds(function):7.1f} us", flush=True)
