"""torch's grouped GEMM, which takes rows sorted by expert with no padding."""

import torch
import torch.nn.functional as F

from moefuse.bench._peers import Adapter, Forward
from moefuse.bench._peers.steps import Steps
from moefuse.bench._problem import Batch, Call


class Peer(Adapter):
    def settings(self, batch: Batch) -> dict[str, Forward]:
        steps = Steps(batch)

        def forward(call: Call) -> torch.Tensor:
            weights = self.problem.copies[call.copy]
            order = steps.sort(call, tile=256, padded=False)
            ends = order.starts[1:]
            z = F.grouped_mm(steps.stage(call, order).values, weights.w1.mT, offs=ends)
            y = F.grouped_mm(steps.activate(z, order, by_row=True).values, weights.w2.mT, offs=ends)
            return steps.combine(call, y, order, by_row=True)

        return {"default": forward}
