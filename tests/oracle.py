"""What a layer may return, from the fuzzer's FP64 steps. It takes MoE's own arguments."""

import math

import torch

from moefuse._plain import GATED, activate, decode, fake_quantize
from moefuse.fuzz._oracle import activation_of, gate_and_up, local_slots, rounds_on_decoding

# The largest relative error of any one row.
TOLERANCE = {
    "bf16": 0.01,
    **dict.fromkeys(["fp8_tensor", "fp8_token", "fp8_block", "mxfp8"], 0.04),
    **dict.fromkeys(["nvfp4", "mxfp4"], 0.08),
}
# The typical row's. Leaving activations unquantised costs 0.03 or more, and so fails this.
TYPICAL_TOLERANCE = 0.02


def first_projection(arguments, expert, rows, weights, decode):
    activation = activation_of(arguments)
    if arguments.get("weight_on_input"):
        rows = rows * weights
    halves = gate_and_up(arguments, activation.name in GATED, expert, decode)
    return activate(activation, expert, *(rows @ matrix.T + bias for matrix, bias in halves))


class Expected:
    """What a layer may give for x and routes.

    h may or may not pass through BF16 before it is quantised, and an FP32 sum can land on the other
    side of a rounding boundary, which a narrow code makes visible; FP8 tensor cores add with fewer
    bits still. A GPU that multiplies in BF16 rounds each decoded weight once. So there are several
    right answers, and each row is compared with the nearest.
    """

    def __init__(self, arguments, x, routes):
        to_fp8 = x.is_cuda and arguments["act_format"] == "fp8_token"
        self._compute(arguments, x, routes, lambda *at: decode(*at, to_fp8))
        if x.is_cuda and self.act_format == "bf16" and rounds_on_decoding(arguments["w2"]):
            exact = self.answers
            self._compute(arguments, x, routes, lambda *at: decode(*at).bfloat16().double())
            self.answers = torch.cat([exact, self.answers])

    def _compute(self, arguments, x, routes, decode):
        self.act_format = act_format = arguments["act_format"]
        nudges = [1, 1 - 1e-5, 1 + 1e-5] if act_format in ("nvfp4", "mxfp4") else [1]
        if act_format.startswith("fp8") and x.is_cuda:
            nudges = [1, 1 - 5e-4, 1 + 5e-4]
        rows = x.flatten(0, -2).bfloat16().float()
        rows = fake_quantize(rows, act_format, arguments.get("x_scale"))
        experts, slot_weights = local_slots(arguments, routes)

        self.answers = rows.new_zeros(len(nudges) * (1 if act_format == "bf16" else 2), *rows.shape)
        for expert in experts[experts >= 0].unique().tolist():
            tokens, slots = (experts == expert).nonzero(as_tuple=True)
            weights = slot_weights[tokens, slots, None]
            h = first_projection(arguments, expert, rows[tokens], weights, decode)
            h = torch.stack([h * nudge for nudge in nudges]).float()
            if act_format != "bf16":
                h = torch.cat([h.bfloat16().float(), h])
            h = fake_quantize(h, act_format, arguments.get("h_scale"))
            y = h @ decode(arguments["w2"], expert).T
            if arguments.get("w2_bias") is not None:
                y += arguments["w2_bias"][expert].double()
            self.answers.index_add_(
                1, tokens, y if arguments.get("weight_on_input") else y * weights
            )

    def errors(self, got):
        """Each row's relative error. A row that should be zero must be exactly so."""
        distance = (got.double().flatten(0, -2) - self.answers).norm(dim=-1)
        errors = torch.where(distance == 0, 0, distance / self.answers.norm(dim=-1))
        return errors.nan_to_num(math.inf, math.inf).amin(0)

    def mismatch(self, got):
        """What is wrong with `got`, or None."""
        errors = self.errors(got)
        bad = (errors > TOLERANCE[self.act_format]).nonzero().flatten().tolist()
        typical = errors.median().item() if len(errors) >= 8 else 0
        if not bad and typical <= TYPICAL_TOLERANCE:
            return None
        return (
            f"{len(bad)} of {len(errors)} rows are wrong (first {bad[:8]}); "
            f"worst error {errors.max():.3g}, median {errors.median():.3g}"
        )

    def check(self, got):
        mismatch = self.mismatch(got)
        assert mismatch is None, mismatch
