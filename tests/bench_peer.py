"""A peer for the tests. The layer's top_k chooses how it misbehaves."""

import os
import time

import torch
import torch.nn.functional as F

from moefuse.bench._peers import Adapter


class Peer(Adapter):
    def __init__(self, problem):
        super().__init__(problem)
        if problem.case.workload.top_k == 4:
            raise ImportError("built for another torch")

    def honest(self, call):
        weights, ids = self.problem.copies[call.copy], call.ids.long()
        z = torch.einsum("th,tknh->tkn", call.x.float(), weights.w1[ids].float())
        gate, up = z.chunk(2, -1)
        y = torch.einsum("tki,tkhi->tkh", F.silu(gate) * up, weights.w2[ids].float())
        return (y * call.weights.unsqueeze(-1)).sum(1).bfloat16()

    def settings(self, batch):
        wrong = {"wrong": lambda call: call.x.clone()}
        return {
            1: wrong | {"raises": lambda call: 1 / 0, "honest": self.honest},
            2: wrong,
            3: {"crashes": lambda call: os._exit(3), "honest": self.honest},
            5: {"hangs": lambda call: time.sleep(60)},
        }[self.problem.case.workload.top_k]
