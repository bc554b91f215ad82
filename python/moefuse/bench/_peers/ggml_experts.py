"""ggml's mul_mat_id, in the graph that llama.cpp builds for a layer.

BF16 and four-bit weights keep their values. ggml has no FP8, so those become Q8_0. With quantised
weights ggml rounds activations to 8 bits. Its objects are freed when the worker process ends.
"""

import ctypes
from typing import Any

import ggml
import torch

from moefuse.bench._peers import Adapter, Forward
from moefuse.bench._problem import Batch, Call, Problem

_TYPES = {
    "bf16": ggml.GGML_TYPE_BF16,
    "fp8_block": ggml.GGML_TYPE_Q8_0,
    "mxfp4": ggml.GGML_TYPE_MXFP4,
    "nvfp4": ggml.GGML_TYPE_NVFP4,
    "mxint4": ggml.GGML_TYPE_Q4_0,
}
_REPACKED_ON_X86 = ("mxfp4", "mxint4")
_MAX_TENSORS = 256


def _blocks(scales: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
    """[..., blocks, bytes]: each block's scales, then its codes."""
    return torch.cat([scales.view(torch.uint8), codes.view(torch.uint8)], -1)


def _split_nibbles(data: torch.Tensor, group: int) -> torch.Tensor:
    """ggml puts a group's first half in the low nibbles and its second in the high ones."""
    halves = torch.stack([data & 15, data >> 4], -1).view(*data.shape[:-1], -1, 2, group // 2)
    return halves[..., 0, :] | halves[..., 1, :] << 4


def _q8_0(values: torch.Tensor) -> torch.Tensor:
    groups = values.unflatten(-1, (-1, 32))
    step = (groups.abs().amax(-1, keepdim=True) / 127).half().clamp(min=2**-24)
    return _blocks(step, (groups / step).round().clamp(-127, 127).to(torch.int8))


def _stored(format: str, weights: Any) -> torch.Tensor:
    if format == "bf16":
        return weights
    if format == "fp8_block":
        return torch.stack([_q8_0(expert) for expert in weights.dequantize()])
    if format == "mxfp4":
        return _blocks(weights.scale[..., None], _split_nibbles(weights.data, 32))
    if format == "mxint4":
        return _blocks(weights.scale[..., None].half(), _split_nibbles(weights.data ^ 0x88, 32))
    codes = _split_nibbles(weights.data, 16).unflatten(-2, (-1, 4)).flatten(-2)
    return _blocks(weights.scale.unflatten(-1, (-1, 4)), codes)


def _context() -> Any:
    size = _MAX_TENSORS * ggml.ggml_tensor_overhead() + ggml.ggml_graph_overhead()
    return ggml.ggml_init(ggml.ggml_init_params(size, None, True))


def _write(tensor: Any, values: torch.Tensor) -> None:
    ggml.ggml_backend_tensor_set(tensor, values.data_ptr(), 0, values.nbytes)


def _plain_buffer_type() -> Any:
    # ggml-python's ggml_backend_cpu_buffer_type() cuts the pointer to 32 bits.
    device = ggml.ggml_backend_reg_dev_get(ggml.ggml_backend_cpu_reg(), 0)
    return ggml.ggml_backend_dev_buffer_type(device)


def _repacking_buffer_type() -> Any:
    registry = ggml.ggml_backend_cpu_reg()
    address = ggml.ggml_backend_reg_get_proc_address(registry, b"ggml_backend_dev_get_extra_bufts")
    list_types = ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.c_void_p)(address)
    for buffer_type in list_types(ggml.ggml_backend_reg_dev_get(registry, 0)):
        if buffer_type is None or ggml.ggml_backend_buft_name(buffer_type) == b"CPU_REPACK":
            return buffer_type


class Peer(Adapter):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        if not ggml.ggml_cpu_has_avx2():
            raise RuntimeError("ggml was built without vector instructions; build it from source")
        self.backend = ggml.ggml_backend_cpu_init()
        ggml.ggml_backend_cpu_set_n_threads(self.backend, torch.get_num_threads())
        format, (weights,) = problem.case.format, problem.copies
        buffer_types = {"plain": _plain_buffer_type()}
        if format in _REPACKED_ON_X86 and (repacking := _repacking_buffer_type()):
            buffer_types["repacked"] = repacking
        self.matrices: dict[str, list[Any]] = {name: [] for name in buffer_types}
        for matrix in weights.w1, weights.w2:
            stored = _stored(format, matrix)
            for name, buffer_type in buffer_types.items():
                context = _context()
                tensor = ggml.ggml_new_tensor_3d(context, _TYPES[format], *reversed(matrix.shape))
                ggml.ggml_backend_alloc_ctx_tensors_from_buft(context, buffer_type)
                _write(tensor, stored)
                self.matrices[name].append(tensor)

    def _forward(self, tokens: int, w1: Any, w2: Any) -> Forward:
        workload, (weights,) = self.problem.case.workload, self.problem.copies
        hidden, top_k, context = workload.hidden, workload.top_k, _context()
        x = ggml.ggml_new_tensor_3d(context, ggml.GGML_TYPE_F32, hidden, 1, tokens)
        ids = ggml.ggml_new_tensor_2d(context, ggml.GGML_TYPE_I32, top_k, tokens)
        z_scale, y_scale = (
            ggml.ggml_new_tensor_3d(context, ggml.GGML_TYPE_F32, 1, top_k, tokens) for _ in range(2)
        )
        ggml.ggml_backend_alloc_ctx_tensors(context, self.backend)
        has_tensor_scale = self.problem.case.format == "nvfp4"

        z = ggml.ggml_mul_mat_id(context, w1, x, ids)
        if has_tensor_scale:
            z = ggml.ggml_mul(context, z, z_scale)
        y = ggml.ggml_mul_mat_id(context, w2, ggml.ggml_swiglu(context, z), ids)
        y = ggml.ggml_mul(context, y, y_scale)
        row_bytes = 4 * hidden
        total, *others = (
            ggml.ggml_view_2d(context, y, hidden, tokens, top_k * row_bytes, slot * row_bytes)
            for slot in range(top_k)
        )
        for other in others:
            total = ggml.ggml_add(context, total, other)
        graph = ggml.ggml_new_graph(context)
        ggml.ggml_build_forward_expand(graph, total)
        ggml.ggml_gallocr_alloc_graph(ggml.ggml_gallocr_new(_plain_buffer_type()), graph)

        def forward(call: Call) -> torch.Tensor:
            route_weights = call.weights
            if has_tensor_scale:
                _write(z_scale, weights.w1.tensor_scale[call.ids])
                route_weights = route_weights * weights.w2.tensor_scale[call.ids]
            _write(x, call.x.float())
            _write(ids, call.ids)
            _write(y_scale, route_weights)
            ggml.ggml_backend_graph_compute(self.backend, graph)
            out = torch.empty(tokens, hidden)
            ggml.ggml_backend_tensor_get(total, out.data_ptr(), 0, out.nbytes)
            return out.bfloat16()

        return forward

    def settings(self, batch: Batch) -> dict[str, Forward]:
        return {name: self._forward(batch.tokens, *pair) for name, pair in self.matrices.items()}
