"""What each expert gives for each of its tokens, in FP64, and how far rounding could move it.

Quantising h is a step function. A sum that is right to FP32's precision can still fall on the other
side of a step, and with four-bit codes and a short h one such step moves a row by tens of percent.
A tolerance wide enough for that would hide real faults in all other rows. So the sums' possible
error is carried through the activation and the quantiser, and a row is allowed only the steps that
it could have taken.
"""

from typing import Any

import torch

import moefuse as mf
from moefuse._plain import GATED, activate, decode, fake_quantize
from moefuse.fuzz import _oracle as oracle
from moefuse.fuzz._adapters import Lora, w1_rows

# A dot product's possible error, as a fraction of the norm of its terms.
_FP32_SUM = 2.0**-16
_BF16_TENSOR_CORES = 2.0**-14
_FP8_TENSOR_CORES = 2.0**-10
_UNPROMOTED_FP8 = 2.0**-7
_ROUNDED_OPERANDS = 2.0**-7
# Those hold up to this many terms. Tensor cores truncate, so their error grows with the length.
_TERMS = 4096

# The wgmma kernel multiplies h by its scale's approximate reciprocal, so a tie can go either way.
_RECIPROCAL = 2.0**-21

# FP32's sigmoid ends at about 2^-126, and 1 + erf at 2^-24.
_SIGMOID_FLOOR = 2.0**-100
_ERF_FLOOR = 2.0**-22


def _sum_error(arguments: oracle.Arguments, on_gpu: bool) -> float:
    w1 = arguments["w1"]
    halves = w1 if isinstance(w1, tuple) else (w1,)
    if not on_gpu:
        return _FP32_SUM
    if arguments["act_format"] == "fp8_block" and any(half.block_offset[1] for half in halves):
        return _ROUNDED_OPERANDS  # Scale blocks that straddle those of x are multiplied in BF16.
    if arguments["act_format"] == "fp8_token" and not halves[0].format.startswith("fp8"):
        return _UNPROMOTED_FP8
    if arguments["act_format"].startswith("fp8") or oracle.rounds_on_decoding(halves[0]):
        return _FP8_TENSOR_CORES  # Also covers a weight that was rounded the other way.
    return _BF16_TENSOR_CORES


def _to_bf16(values: torch.Tensor, errors: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The rounded values, and how far from them those within `errors` may be once rounded."""
    middle, low, high = ((values + side * errors).bfloat16().double() for side in (0, -1, 1))
    return middle, torch.maximum(high - middle, middle - low)


def _row_scales(weights: Any, expert: int) -> torch.Tensor:
    """The factor of each row that is the same for all its columns."""
    scales = torch.ones(weights.shape[1], dtype=torch.float64, device=weights.device)
    if getattr(weights, "format", None) == "fp8_channel":
        return scales * weights.scale[expert].flatten()
    tensor_scale = getattr(weights, "tensor_scale", None)
    return scales if tensor_scale is None else scales * tensor_scale[expert]


class Pairs:
    """The pairs of a token and a local expert, sorted by expert, on the device of x.

    `terms` is what each adds to its token's row: [ways, pairs, H], for the ways in which h may be
    rounded. `step_squares` is the square of how far the steps could move it. `repeats` says how
    often its token names its expert. `only` is a mask of the tokens to take. `h` is not yet
    quantised, and may be off by `h_doubt`.
    """

    def __init__(
        self,
        arguments: oracle.Arguments,
        x: torch.Tensor,
        routes: mf.Routes,
        on_gpu: bool,
        only: torch.Tensor | None = None,
        lora: Lora | None = None,
    ) -> None:
        self._arguments = arguments
        self._act_format = arguments["act_format"]
        self._on_gpu = on_gpu
        self._folds_scales = on_gpu or oracle.cpu_backend_of(arguments) == "amx"
        self._lora = lora

        experts, weights = oracle.local_slots(arguments, routes)
        is_taken = experts >= 0 if only is None else (experts >= 0) & only[:, None]
        tokens, slots = is_taken.nonzero(as_tuple=True)
        self.experts, order = experts[tokens, slots].sort(stable=True)
        self.tokens, self.slots = tokens[order], slots[order]
        self.repeats = (experts[self.tokens] == self.experts[:, None]).sum(1)
        weights = weights[self.tokens, self.slots, None]
        used, counts = self.experts.unique(return_counts=True)
        ends = counts.cumsum(0).tolist()
        self._runs = list(zip(used.tolist(), map(slice, [0, *ends], ends), strict=False))

        rows = fake_quantize(x.bfloat16().float(), self._act_format, arguments.get("x_scale"))
        rows = rows[self.tokens]
        on_input = arguments.get("weight_on_input")
        added = None if lora is None else self._w1_terms(lora, x, weights if on_input else 1)
        h, doubt = self._first_gemm(rows * weights if on_input else rows, added)
        self.h, self.h_doubt = h, doubt
        # FP8 tensor-core kernels may quantise h without first rounding it to BF16.
        is_fused = on_gpu and self._act_format[:3] == "fp8" and lora is None
        dtypes = [torch.bfloat16] + [torch.float32] * is_fused
        quantized, steps = zip(*(self._quantize(h, doubt, dtype) for dtype in dtypes), strict=True)
        self.terms, self.step_squares = self._second_gemm(
            torch.stack(quantized), torch.stack(steps)
        )
        if lora is not None:
            self._add_w2_terms(lora)
        if not on_input:
            self.terms *= weights
            self.step_squares *= weights**2

    def _decode(self, weights: Any, expert: int) -> torch.Tensor:
        values = decode(weights, expert, self._on_gpu and self._act_format == "fp8_token")
        if self._folds_scales and self._act_format == "bf16" and oracle.rounds_on_decoding(weights):
            return values.bfloat16().double()
        return values

    def _w1_terms(self, lora: Lora, x: torch.Tensor, weights: Any) -> torch.Tensor:
        """What is added before the activation, and how far it may be off: [2, pairs, N]."""
        rows = x.bfloat16().double()[self.tokens]
        added = rows.new_zeros(2, len(rows), w1_rows(self._arguments))
        fraction = _BF16_TENSOR_CORES if self._on_gpu else _FP32_SUM
        for expert, run in self._runs:
            for mask, a, b in lora.factors("w1", expert, self.tokens[run]):
                own = rows[run][mask]
                norms = (own.square() @ a.square().T).sqrt()
                low, doubt = _to_bf16(own @ a.T, fraction * norms)
                errors = doubt @ b.abs().T + fraction * (low.square() @ b.square().T).sqrt()
                added[:, run][:, mask] = torch.stack([low @ b.T, errors])
        added *= weights
        added[1].abs_()
        if lora.w1_delta is not None:
            added[0] += lora.w1_delta[self.tokens, self.slots]
        return added

    def _add_w2_terms(self, lora: Lora) -> None:
        h, steps = _to_bf16(self.h, self.h_doubt)
        fraction = _BF16_TENSOR_CORES if self._on_gpu else _FP32_SUM
        for expert, run in self._runs:
            for mask, a, b in lora.factors("w2", expert, self.tokens[run]):
                own = h[run][mask]
                squares = (fraction * own).square() + steps[run][mask].square()
                low, doubt = _to_bf16(own @ a.T, (squares @ a.square().T).sqrt())
                self.terms[0, run][mask] += low @ b.T
                self.step_squares[0, run, 0][mask] += doubt.square() @ b.square().sum(0)

    def _round_unscaled(
        self, sums: torch.Tensor, errors: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """With adapters, a GPU rounds W1 x to BF16 before the weights' tensor or channel scale."""
        scales = torch.empty_like(sums)
        for expert, run in self._runs:
            halves = oracle.gate_and_up(self._arguments, len(sums) == 2, expert, _row_scales)
            for half, (scale, _) in enumerate(halves[: len(sums)]):
                scales[half, run] = scale
        rounded, doubt = _to_bf16(sums / scales, errors / scales)
        return rounded * scales, doubt * scales

    def _first_gemm(
        self, rows: torch.Tensor, added: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """h, and how far the library's may be from it."""
        activation = oracle.activation_of(self._arguments)
        gated = activation.name in GATED
        sums = rows.new_empty(1 + gated, len(rows), self._arguments["w2"].shape[2])
        norms, biases = torch.empty_like(sums), torch.empty_like(sums)
        squares = rows.square()
        for expert, run in self._runs:
            halves = oracle.gate_and_up(self._arguments, gated, expert, self._decode)
            for half, (matrix, bias) in enumerate(halves[: len(sums)]):
                sums[half, run], biases[half, run] = rows[run] @ matrix.T, bias
                norms[half, run] = squares[run] @ matrix.square().T
        fraction = _sum_error(self._arguments, self._on_gpu) * max(1, rows.shape[1] / _TERMS)
        errors = fraction * norms.sqrt()
        if added is not None:
            if self._on_gpu:
                sums, errors = self._round_unscaled(sums, errors + _FP32_SUM * sums.abs())
            for total, part in zip((biases, errors), added, strict=True):
                total += torch.stack(oracle.halves(self._arguments, gated, part.T)).mT[: len(sums)]
        sums += biases
        errors += _FP32_SUM * sums.abs()

        # The activation at the middle, and at each corner of the box that the sums lie in.
        sides = rows.new_tensor([[0, 1, -1, 1, -1], [0, 1, -1, -1, 1]])[
            : len(sums), : 3 + 2 * gated
        ]
        corners = sums[:, None] + sides[..., None, None] * errors[:, None]
        h = activate(activation, self.experts[:, None], corners[0], corners[-1])
        floor = _ERF_FLOOR if "gelu" in activation.name or "geglu" in activation.name else 0
        doubt = (h[1:] - h[0]).abs().amax(0) + _FP32_SUM * h[0].abs()
        return h[0], doubt + (floor or _SIGMOID_FLOOR) * sums.abs().prod(0)

    def _quantize(
        self, h: torch.Tensor, doubt: torch.Tensor, through: torch.dtype
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Quantised h, and how far each element moves if it, or its block's largest, is off."""
        middle, low, high, least, most = (
            values.to(through).float()
            for values in (h, h - doubt, h + doubt, (h.abs() - doubt).relu(), h.abs() + doubt)
        )
        format = self._act_format, self._arguments.get("h_scale")
        exact = fake_quantize(middle, *format)
        if self._on_gpu and self._act_format.startswith("fp8"):
            low, high = low - _RECIPROCAL * low.abs(), high + _RECIPROCAL * high.abs()
        scaled_like = torch.stack([least, most])[:, None]
        ends = fake_quantize(torch.stack([low, high]), *format, scaled_like)
        return exact, (ends - exact).abs().flatten(0, -3).amax(0)

    def _second_gemm(
        self, h: torch.Tensor, steps: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each pair's result, and the square of how far the steps move it."""
        w2, bias = self._arguments["w2"], self._arguments.get("w2_bias")
        y = h.new_empty(*h.shape[:2], w2.shape[1])
        step_squares = h.new_empty(*h.shape[:2], 1)
        for expert, run in self._runs:
            matrix = self._decode(w2, expert)
            y[:, run] = h[:, run] @ matrix.T + (0 if bias is None else bias[expert])
            step_squares[:, run, 0] = steps[:, run].square() @ matrix.square().sum(0)
        return y, step_squares
