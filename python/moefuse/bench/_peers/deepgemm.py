"""DeepGEMM's contiguous grouped GEMMs, which take sorted rows padded to a tile for each expert."""

from functools import partial
from typing import Any

import deep_gemm
import torch

from moefuse.bench._peers import Adapter, Forward
from moefuse.bench._peers.steps import Encoded, Sorted, Steps, plain
from moefuse.bench._problem import Batch, Call


def _gemm(steps: Steps, rows: Encoded, weights: Any, order: Sorted) -> torch.Tensor:
    out = steps.empty(len(rows.values), plain(weights).shape[1])
    if rows.scale is None:
        deep_gemm.m_grouped_bf16_gemm_nt_contiguous(rows.values, weights, out, order.expert_of_row)
    else:
        operands = (rows.values, rows.scale), (weights.data, weights.scale)
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(*operands, out, order.expert_of_row)
    return out


class Peer(Adapter):
    def _forward(self, steps: Steps, tile: int, call: Call) -> torch.Tensor:
        deep_gemm.set_mk_alignment_for_contiguous_layout(tile)
        deep_gemm.set_pdl(steps.pdl)
        weights = self.problem.copies[call.copy]
        order = steps.sort(call, tile, expert_of_row=True)
        # Scales in any other order would cost it a transposing kernel.
        z = _gemm(steps, steps.stage(call, order, group_major=True), weights.w1, order)
        y = _gemm(steps, steps.activate(z, order, by_row=True, group_major=True), weights.w2, order)
        return steps.combine(call, y, order, by_row=True)

    def settings(self, batch: Batch) -> dict[str, Forward]:
        steps = Steps(batch)
        tiles = (64, 128) if steps.rows_per_expert <= 192 else (128,)
        return {f"alignment {tile}": partial(self._forward, steps, tile) for tile in tiles}
