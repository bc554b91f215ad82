"""The layer in FP64 torch, sharing no code with the library. It takes MoE's own arguments."""

import math

import torch

import moefuse as mf

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
GATED = ["swiglu", "geglu", "geglu_tanh", "swiglu_step", "situ"]
ACTIVATIONS = [*GATED, "relu2", "relu", "gelu", "silu", "identity"]

# The largest relative error of any one row.
TOLERANCE = {
    "bf16": 0.01,
    **dict.fromkeys(["fp8_tensor", "fp8_token", "fp8_block", "mxfp8"], 0.04),
    **dict.fromkeys(["nvfp4", "mxfp4"], 0.08),
}
# The typical row's. Leaving activations unquantised costs 0.03 or more, and so fails this.
TYPICAL_TOLERANCE = 0.02


def decode(weights, expert):
    """One expert's matrix in FP64."""
    if isinstance(weights, torch.Tensor):
        return weights[expert].double()
    format, codes = weights.format, weights.data[expert]
    if format in ("nvfp4", "mxfp4", "mxint4", "int4"):
        codes = codes.view(torch.uint8)
        nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()
        table = [*range(8), *range(-8, 0)] if "int4" in format else E2M1 + [-v for v in E2M1]
        values = torch.tensor(table, dtype=torch.float64, device=codes.device)[nibbles]
    else:
        values = codes.float().double()

    def spread(blocks):
        rows, columns = (torch.arange(size, device=codes.device) for size in values.shape)
        if format == "fp8_block":
            row, column = weights.block_offset
            return blocks[(rows + row) // 128][:, (columns + column) // 128]
        return blocks[:, columns // (len(columns) // blocks.shape[1])]

    if weights.zero_point is not None:
        values = values - spread(weights.zero_point[expert].double())
    if format in ("mxfp4", "mxfp8"):
        values = values * spread(torch.exp2(weights.scale[expert].view(torch.uint8).double() - 127))
    elif weights.scale is not None:
        values = values * spread(weights.scale[expert].float().double())
    if weights.tensor_scale is not None:
        values = values * weights.tensor_scale[expert].double()
    return values


def to_e4m3(values):
    return values.clamp(-448, 448).to(torch.float8_e4m3fn).float()


def to_e2m1(values):
    size = values.abs().clamp(max=6)
    step = torch.where(size < 2, 0.5, torch.where(size < 4, 1.0, 2.0))
    return values.sign() * (size / step).round() * step


def fake_quantize(rows, act_format, static_scale):
    """FP32 rows, quantised one FP32 operation at a time and then dequantised to FP64."""
    if act_format == "bf16":
        return rows.bfloat16().double()

    def constant(value):  # On a GPU, dividing by a Python number multiplies by its reciprocal.
        return torch.full((), value, dtype=torch.float32, device=rows.device)

    if act_format == "fp8_tensor":
        multiplier = constant(static_scale)
        return to_e4m3(rows * (1 / multiplier)).double() * multiplier.double()
    columns = rows.shape[-1]
    width = {"fp8_token": columns, "fp8_block": 128, "nvfp4": 16}.get(act_format, 32)
    blocks = torch.nn.functional.pad(rows, (0, -columns % width)).unflatten(-1, (-1, width))
    largest = blocks.abs().amax(-1, keepdim=True)
    if act_format == "nvfp4":
        multiplier = constant(static_scale)
        scale = to_e4m3((1 / multiplier) * (largest * (1 / 6))) * multiplier
        codes = to_e2m1(blocks * torch.where(scale > 0, 1 / scale, 0))
    elif act_format in ("mxfp8", "mxfp4"):
        top, encode = (448, to_e4m3) if act_format == "mxfp8" else (6, to_e2m1)
        fraction, exponent = torch.frexp(largest / constant(top))
        scale = torch.exp2((exponent - (fraction == 0.5).int()).clamp(min=-126).double()).float()
        codes = encode(blocks / scale)
    else:
        scale = (largest / constant(448)).clamp(min=1e-12)
        codes = to_e4m3(blocks / scale)
    return (codes.double() * scale.double()).flatten(-2)[..., :columns]


def activate(activation, expert, gate, up):
    def constant(name, default):
        value = getattr(activation, name)
        if value is None:
            return default
        values = torch.as_tensor(value).flatten().tolist()
        return values[expert % len(values)]

    def gelu(v):
        return v * (1 + torch.erf(v / math.sqrt(2))) / 2

    def gelu_tanh(v):
        return v * (1 + torch.tanh(math.sqrt(2 / math.pi) * (v + 0.044715 * v**3))) / 2

    name = activation.name
    alpha = constant("alpha", 1.0)
    beta = constant("beta", 1.0 if name == "situ" else 0.0)
    limit = constant("limit", 7.0 if name == "swiglu_step" else math.inf)
    g, u = gate.clamp(max=limit), up.clamp(-limit, limit)
    return {
        "swiglu": lambda: g * torch.sigmoid(alpha * g) * (u + beta),
        "geglu": lambda: gelu(gate) * up,
        "geglu_tanh": lambda: gelu_tanh(gate) * up,
        "swiglu_step": lambda: (gate * gate.sigmoid()).clamp(max=limit) * u,
        "situ": lambda: alpha * torch.tanh(g / alpha) * g.sigmoid() * beta * torch.tanh(u / beta),
        "relu2": lambda: gate.relu() ** 2,
        "relu": gate.relu,
        "gelu": lambda: gelu(gate),
        "silu": lambda: gate * gate.sigmoid(),
        "identity": lambda: gate,
    }[name]()


def split_gate_up(rows, order):
    """The gate and up parts of the first dimension."""
    if order == "interleaved":
        return rows[0::2], rows[1::2]
    first, second = rows.chunk(2)
    return (first, second) if order == "gate_first" else (second, first)


def local_slots(arguments, routes):
    """Each slot's stored expert (-1 for none) and weight, with the shared experts' appended."""
    shared = arguments.get("shared_experts", 0)
    routed = arguments["w2"].shape[0] - shared
    ids = routes.ids.long().flatten(0, -2)
    if arguments.get("expert_map") is not None:
        table = torch.as_tensor(arguments["expert_map"], device=ids.device).long()
        local = torch.where((ids >= 0) & (ids < len(table)), table[ids % len(table)], -1)
    else:
        local = ids - arguments.get("expert_offset", 0)
        local = torch.where((local >= 0) & (local < routed), local, -1)
    extra = torch.arange(routed, routed + shared, device=ids.device).expand(len(ids), shared)
    weights = routes.weights.double().flatten(0, -2)
    return torch.cat([local, extra], 1), torch.cat([weights, torch.ones_like(extra)], 1)


def first_projection(arguments, activation, expert, rows, weights, decode):
    order, w1 = arguments.get("gate_up", "gate_first"), arguments["w1"]

    def halves(tensor):
        return split_gate_up(tensor, order) if activation.name in GATED else (tensor, tensor)

    matrices = [decode(w, expert) for w in w1] if type(w1) is tuple else halves(decode(w1, expert))
    bias = arguments.get("w1_bias")
    biases = (0, 0) if bias is None else halves(bias[expert].double())
    if arguments.get("weight_on_input"):
        rows = rows * weights
    gate, up = (rows @ matrix.T + bias for matrix, bias in zip(matrices, biases, strict=True))
    return activate(activation, expert, gate, up)


def rounds_on_decoding(weights):
    return getattr(weights, "format", None) in ("fp8_block", "mxint4", "int4")


class Expected:
    """What a layer may give for x and routes.

    h may or may not pass through BF16 before it is quantised, and an FP32 sum can land on the other
    side of a rounding boundary, which a narrow code makes visible; FP8 tensor cores add with fewer
    bits still. A GPU that multiplies in BF16 rounds each decoded weight once. So there are several
    right answers, and each row is compared with the nearest.
    """

    def __init__(self, arguments, x, routes):
        self._compute(arguments, x, routes, decode)
        if x.is_cuda and self.act_format == "bf16" and rounds_on_decoding(arguments["w2"]):
            exact = self.answers
            self._compute(arguments, x, routes, lambda *at: decode(*at).bfloat16().double())
            self.answers = torch.cat([exact, self.answers])

    def _compute(self, arguments, x, routes, decode):
        self.act_format = act_format = arguments["act_format"]
        activation = arguments.get("activation", "swiglu")
        if isinstance(activation, str):
            activation = mf.Activation(activation)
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
            h = first_projection(arguments, activation, expert, rows[tokens], weights, decode)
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
