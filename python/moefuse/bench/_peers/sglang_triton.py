"""SGLang's Triton `fused_moe_kernel`, which gathers its rows itself.

The kernel is launched directly: its Python wrapper would quantise in a launch of its own.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import triton.language as tl
from sglang.kernels.ops.moe.fused_moe_triton_kernels import fused_moe_kernel
from triton import cdiv
from triton.tools.tensor_descriptor import TensorDescriptor

from moefuse.bench._peers import Adapter, Forward
from moefuse.bench._peers.steps import Encoded, Sorted, Steps, interleave_halves, plain
from moefuse.bench._problem import Batch, Call, Problem


class Tile(NamedTuple):
    n: int
    k: int
    warps: int
    stages: int
    tma: bool = False

    def __str__(self) -> str:
        return f"n{self.n} k{self.k} w{self.warps} s{self.stages}" + " tma" * self.tma


# For each format: up to so many rows an expert, the token tile and the tiles of the two GEMMs.
# They lie around the choices of SGLang's own tuned tables for Hopper.
_Setting = tuple[int, Tile, Tile]
_ANY = float("inf")
_SETTINGS: dict[str, list[tuple[float, list[_Setting]]]] = {
    "bf16": [
        (12, [
            (16, Tile(32, 256, 4, 4), Tile(32, 128, 4, 5)),
            (16, Tile(64, 128, 4, 5), Tile(64, 128, 4, 3)),
            (16, Tile(128, 128, 4, 4, True), Tile(128, 128, 4, 3, True)),
        ]),
        (48, [
            (32, Tile(128, 128, 4, 3), Tile(128, 128, 4, 3)),
            (64, Tile(128, 64, 4, 4, True), Tile(128, 64, 4, 3, True)),
        ]),
        (_ANY, [
            (128, Tile(256, 64, 8, 4), Tile(256, 64, 8, 4)),
            (128, Tile(256, 64, 8, 4, True), Tile(256, 64, 8, 4, True)),
            (64, Tile(128, 64, 4, 4, True), Tile(128, 64, 4, 3, True)),
        ]),
    ],
    "fp8_block": [
        (12, [
            (16, Tile(64, 128, 4, 5), Tile(128, 128, 4, 2, True)),
            (16, Tile(64, 128, 4, 8), Tile(64, 128, 4, 5)),
            (16, Tile(128, 128, 4, 4), Tile(128, 128, 4, 3)),
        ]),
        (48, [
            (32, Tile(128, 128, 4, 5), Tile(128, 128, 4, 2, True)),
            (64, Tile(128, 128, 4, 4), Tile(128, 128, 4, 3, True)),
        ]),
        (_ANY, [
            (64, Tile(128, 128, 4, 4), Tile(128, 128, 4, 3, True)),
            (128, Tile(128, 128, 8, 4, True), Tile(128, 128, 8, 3, True)),
        ]),
    ],
    "fp8_tensor": [
        (24, [
            (16, Tile(64, 256, 4, 4), Tile(64, 256, 4, 5)),
            (32, Tile(128, 256, 4, 4, True), Tile(64, 256, 4, 5, True)),
        ]),
        (_ANY, [
            (128, Tile(256, 128, 8, 4), Tile(256, 128, 8, 4)),
            (128, Tile(256, 128, 8, 4, True), Tile(256, 128, 8, 4, True)),
            (64, Tile(128, 128, 4, 4, True), Tile(128, 128, 4, 4, True)),
        ]),
    ],
}  # fmt: skip


def _strides(tensor: torch.Tensor | None, rank: int) -> tuple[int, ...]:
    return tensor.stride() if tensor is not None and tensor.ndim == rank else (0,) * rank


class Peer(Adapter):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._format = problem.case.format
        # With BF16 weights, GEMM1 can apply SwiGLU if gate and up rows alternate.
        self._fuses_swiglu = self._format == "bf16" and problem.case.workload.gated
        self._copies = [
            replace(weights, w1=interleave_halves(weights.w1)) if self._fuses_swiglu else weights
            for weights in problem.copies
        ]

    def _gemm(
        self, steps: Steps, order: Sorted, rows: Encoded, weights: Any, m: int, tile: Tile,
        first: bool, h_sorted: bool,
    ) -> torch.Tensor:  # fmt: skip
        a, b = rows.values, plain(weights)
        _, n, k = b.shape
        fp8, blocks = self._format != "bf16", self._format == "fp8_block"
        b_scale = weights.scale if blocks else weights.tensor_scale if fp8 else None
        fused, capacity = first and self._fuses_swiglu, len(order.pair_of_row)
        out = steps.empty(capacity if first and h_sorted else steps.pairs, n // 2 if fused else n)
        (stride_asm, stride_ask), (stride_bse, stride_bsn, stride_bsk) = (
            _strides(rows.scale, 2),
            _strides(b_scale, 3),
        )
        fused_moe_kernel[(capacity // m * cdiv(n, tile.n),)](
            a_ptr=a, b_ptr=b, c_ptr=out, a_scale_ptr=rows.scale, b_scale_ptr=b_scale,
            a_desc=TensorDescriptor.from_tensor(a, [m, tile.k]) if h_sorted and not first else None,
            b_desc=TensorDescriptor.from_tensor(b, [1, tile.n, tile.k]) if tile.tma else None,
            bias_ptr=None, topk_weights_ptr=None, add_mask_ptr=None,
            sorted_token_ids_ptr=order.pair_of_row, expert_ids_ptr=order.expert_of_tile,
            num_tokens_post_padded_ptr=order.starts[-1:],
            N=n, K=k, EM=capacity, num_valid_tokens=steps.pairs,
            stride_am=k, stride_ak=1, stride_be=n * k, stride_bk=1, stride_bn=k,
            stride_bias_e=0, stride_bias_n=0, stride_cm=out.stride(0), stride_cn=1,
            stride_asm=stride_asm, stride_ask=stride_ask,
            stride_bse=stride_bse, stride_bsk=stride_bsk, stride_bsn=stride_bsn,
            group_n=128 * blocks, group_k=128 * blocks,
            BLOCK_SIZE_M=m, BLOCK_SIZE_N=tile.n, BLOCK_SIZE_K=tile.k,
            GROUP_SIZE_M=16 if steps.rows_per_expert > 96 and b[0].nbytes > 8e6 else 1,
            top_k=self.problem.case.workload.top_k if first else 1, compute_type=tl.bfloat16,
            use_fp8_w8a8=fp8, use_int8_w8a8=False, use_int8_w8a16=False, per_channel_quant=False,
            even_Ks=k % tile.k == 0, c_sorted=first and h_sorted, swap_ab=fp8 and m < 64 <= tile.n,
            MUL_ROUTED_WEIGHT=False, FUSE_ADD_TO_OUTPUT=False, MASK_OUTPUT=False,
            FUSE_SUM_ALL_REDUCE=False, ROUTER_TOPK=1, FUSE_SWIGLU=fused,
            USE_GDC=steps.pdl, GDC_EARLY=m <= 16, launch_pdl=steps.pdl,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        return out

    def _forward(self, steps: Steps, m: int, up: Tile, down: Tile, call: Call) -> torch.Tensor:
        weights = self._copies[call.copy]
        # GEMM2 can read h by TMA only if it is sorted, and not with a static scale.
        h_sorted = down.tma and self._format != "fp8_tensor"
        order = steps.sort(call, m)
        z = self._gemm(steps, order, steps.stage(call), weights.w1, m, up, True, h_sorted)
        h = Encoded(z, None) if self._fuses_swiglu else steps.activate(z, order, by_row=h_sorted)
        y = self._gemm(steps, order, h, weights.w2, m, down, False, h_sorted)
        return steps.combine(call, y, order, by_row=False)

    def settings(self, batch: Batch) -> dict[str, Forward]:
        steps = Steps(batch)
        chosen = next(s for most, s in _SETTINGS[self._format] if steps.rows_per_expert <= most)
        return {
            f"m{m}, {up}, {down}": partial(self._forward, steps, m, up, down)
            for m, up, down in chosen
        }
