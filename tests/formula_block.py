"""A checkpoint of one Qwen3 block in any mixture of dialects, and its result by the formula."""

import torch
import torch.nn.functional as F

from checkpoint_tools import Draft
from dialects import DIALECTS

BLOCK = "model.layers.0.mlp"
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def write_projection(dialect, shape, size=0.1):
    """The values, and the tensors that store them by the ends of their names."""
    if DIALECTS[dialect].write:
        return DIALECTS[dialect].write(shape, size)
    weight = (size * torch.randn(shape)).bfloat16()
    return weight.float(), {"weight": weight}


class FormulaBlock:
    """`experts` has a name of DIALECTS for each expert, or three: for its gate, up and down."""

    def __init__(self, settings, experts, hidden=256, width=128):
        torch.manual_seed(0)
        self.x = torch.randn(24, hidden).bfloat16().float()
        self.router = (torch.randn(len(experts), hidden) / 16).bfloat16()
        config = {
            "model_type": "qwen3_moe",
            "hidden_size": hidden,
            "moe_intermediate_size": width,
            "num_experts": len(experts),
            "num_experts_per_tok": 2,
            "num_hidden_layers": 1,
            "quantization_config": settings,
        }
        self.draft = Draft(config, {f"{BLOCK}.gate.weight": self.router})
        self.values = []  # Gate, up and down of each expert.
        shapes = [(width, hidden), (width, hidden), (hidden, width)]
        for index, dialects in enumerate(experts):
            dialects = [dialects] * 3 if isinstance(dialects, str) else dialects
            written = list(map(write_projection, dialects, shapes))
            self.values.append([values for values, _ in written])
            for name, (_, stored) in zip(PROJECTIONS, written, strict=True):
                prefix = f"{BLOCK}.experts.{index}.{name}"
                self.draft.tensors |= {f"{prefix}.{role}": part for role, part in stored.items()}

    def expected(self):
        weights, ids = (self.x @ self.router.float().T).softmax(1).topk(2)
        y = torch.zeros_like(self.x)
        for index, (gate, up, down) in enumerate(self.values):
            share = (weights * (ids == index)).sum(1, keepdim=True)
            assert share.any(), "no token reaches this expert"
            y += share * ((F.silu(self.x @ gate.T) * (self.x @ up.T)) @ down.T)
        return y

    def worst_error(self, block):
        """The largest relative error of a token."""
        expected = self.expected()
        found = block(self.x.to(block.device)).cpu()
        return ((found - expected).norm(dim=1) / expected.norm(dim=1)).max().item()

    def assert_held_by(self, block):
        """The layer holds the very values that were written."""
        for index, values in enumerate(self.values):
            expert = block.experts.unpack_expert(index)
            for held, written in zip((*expert["w1"], expert["w2"]), values, strict=True):
                held = held.float() if isinstance(held, torch.Tensor) else held.dequantize()
                # A global scale that divides is inverted in FP32.
                torch.testing.assert_close(held.cpu(), written, rtol=3e-7, atol=0)
