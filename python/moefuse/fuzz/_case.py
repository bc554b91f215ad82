"""From a seed to a layer and a call. All is drawn on the CPU, so every device gets the same."""

import math
import random
from dataclasses import dataclass, field, replace
from typing import Any

import torch

import moefuse as mf
from moefuse._plain import ACT_FORMATS, ACTIVATIONS, GATED
from moefuse.fuzz._adapters import Lora, random_adapters, w1_rows
from moefuse.fuzz._layers import FORMATS, INT4_FORMATS, Random, group_of, random_arguments
from moefuse.fuzz._oracle import Arguments, logits_of, route

_WITH_BIAS = ["softmax", "deepseek_v3", "sigmoid_renorm", "minimax2", "sigmoid", "sqrt_softplus"]
_FIXED_SUM = ["renormalize", "renormalize_naive", "llama4", "topk"]
# Each takes some draws of its key, and the same options, which keeps every other seed's case.
_KIN = {
    "swiglu": "powlu",
    "relu": "clamped_relu2",
    "minimax2": "logit_bias_sigmoid_renorm",
    "sigmoid": "logit_bias_sigmoid",
}
METHODS = [*_WITH_BIAS, *_FIXED_SUM, "topk_sigmoid", "hash", _KIN["minimax2"], _KIN["sigmoid"]]
_FP32_RANGE = [torch.bfloat16, torch.float32]
_FLOATS = [*_FP32_RANGE, torch.float16]
_ACT_FORMATS = ["bf16"] * 4 + ACT_FORMATS
_CPU = torch.device("cpu")
# A second stream of choices, under which the tests' curated seeds have many tokens.
_BLOCK_STREAM = 1995

# These keep a case to some tens of milliseconds of reference arithmetic.
_MOST_WEIGHTS = 400_000  # In w2.
_MOST_PRODUCTS = 20_000_000  # In the second GEMM.
_MOST_VALUES = 100_000  # In the rows that either GEMM reads.
_MOST_ADAPTER_VALUES = 2_000_000


@dataclass
class Case:
    """`routes` are the reference's. A layer gets them only if it has no router.

    Otherwise it gets `input_ids`, and `logits` or else what its router's weight multiplies:
    `router_input`, or x. `shared` describes the shared expert as a layer of one expert.
    """

    seed: int
    arguments: Arguments
    x: torch.Tensor
    routes: mf.Routes
    logits: torch.Tensor | None
    input_ids: torch.Tensor | None
    traits: dict[str, Any]  # Every choice that was made, by name.
    router_input: torch.Tensor | None = None
    shared: Arguments | None = None
    gate_weight: torch.Tensor | None = None
    lora: Lora | None = None


@dataclass
class _Dice:
    """Makes choices and records them."""

    source: random.Random
    traits: dict[str, Any] = field(default_factory=dict)

    def note(self, name: str, value: Any) -> Any:
        self.traits[name] = value
        return value

    def pick(self, name: str, choices: list[Any]) -> Any:
        return self.note(name, self.source.choice(choices))

    def pick_with_kin(self, name: str, choices: list[str]) -> tuple[str, random.Random]:
        """Returns the choice that decides the options, and notes it or its kin. Also gives a source
        for the kin's own choices."""
        first = self.source.choice([each for each in choices if each not in _KIN.values()])
        aside = random.Random(hash(self.source.getstate()[1]))
        share = 0.5 / choices.count(first) ** 0.5
        self.note(name, _KIN.get(first, first) if aside.random() < share else first)
        return first, aside

    def chance(self, name: str, probability: float) -> bool:
        return self.note(name, self.source.random() < probability)

    def floats(self) -> list[torch.dtype]:
        """The dtypes that can hold this case's values."""
        return _FP32_RANGE if self.traits["extreme"] else _FLOATS

    def up_to(self, most: float) -> int:
        """From 1 to `most`, with every order of magnitude as likely."""
        return int((max(1, int(most)) + 1) ** self.source.random())


def _formats(act_format: str, hidden: int = 0) -> list[str]:
    """Those that run with `act_format`, and whose groups divide `hidden`."""
    fitting = (each for each in FORMATS if hidden % group_of(each) == 0)
    return [each for each in fitting if mf.is_supported(each.split("/")[0], act_format)]


def _draw_formats(dice: _Dice, act_formats: list[str], hidden: int = 0) -> tuple[Arguments, int]:
    """Also what H and I must be multiples of."""
    act_format = dice.pick("act_format", [each for each in act_formats if _formats(each, hidden)])
    formats = _formats(act_format, hidden)
    format = dice.source.choice(formats)
    int4_formats = [each for each in INT4_FORMATS if hidden % group_of(each) == 0]
    format = dice.pick("format", int4_formats if format in INT4_FORMATS else [format])
    w2_format = dice.pick("w2_format", formats if dice.source.random() < 0.15 else [format])
    group = max(group_of(format), group_of(w2_format))
    return {"format": format, "w2_format": w2_format, "act_format": act_format}, group


def _draw_shape(dice: _Dice) -> Arguments:
    formats, group = _draw_formats(dice, _ACT_FORMATS)
    # One long side reaches the kernels that split a dot product.
    limits = dice.source.choice([(512, 512), (512, 512), (4096, 128), (128, 4096)])
    hidden, intermediate = (group * dice.up_to(limit // group) for limit in limits)
    most_experts = min(dice.source.choice([8, 16, 300]), _MOST_WEIGHTS / hidden / intermediate)
    return formats | {
        "hidden": dice.note("hidden", hidden),
        "intermediate": dice.note("intermediate", intermediate),
        "experts": dice.note("experts", 1 + dice.up_to(most_experts - 1)),
    }


def _draw_activation(dice: _Dice, experts: int) -> Arguments:
    name, aside = dice.pick_with_kin("activation", ["swiglu"] * 3 + ACTIVATIONS)
    ranges = {"alpha": (0.5, 4.0), "beta": (0.5, 2.0), "limit": (0.5, 8.0)}
    constants = {}
    for key in {"swiglu": ranges, "situ": ranges, "swiglu_step": ["limit"]}.get(name, []):
        if count := dice.pick(f"{key}_values", [0, 0, 1, experts]):
            constants[key] = [dice.source.uniform(*ranges[key]) for _ in range(count)]
    if (name := dice.traits["activation"]) == "powlu":
        constants.pop("beta", None)
    elif name == "clamped_relu2" and aside.random() < 0.5:
        constants["limit"] = [aside.uniform(*ranges["limit"])]
    options: Arguments = {"activation": mf.Activation(name, **constants)}
    if name in GATED:
        order = dice.pick("gate_up", ["gate_first", "up_first", "interleaved", "paired"])
        options |= {"paired": True} if order == "paired" else {"gate_up": order}
    return options


def _draw_placement(dice: _Dice, stored: int) -> Arguments:
    shared = min(dice.source.choice([0, 0, 0, 0, 1, 2]), stored - 1)
    routed = stored - dice.note("shared_experts", shared)
    shard = dice.pick("shard", [None, None, None, "offset", "map"])
    total = dice.note("num_experts", routed + (dice.up_to(4 * routed) if shard else 0))
    options: Arguments = {"shared_experts": shared, "num_experts": total}
    if shard == "offset":
        options["expert_offset"] = dice.source.randint(0, total - routed)
    elif shard == "map":
        options["expert_map"] = dice.source.sample(
            [*range(routed)] + [-1] * (total - routed), total
        )
    return options


def _draw_schedule(dice: _Dice, tokens: int) -> Arguments:
    options: Arguments = {"batch_invariant": dice.chance("batch_invariant", 0.15)}
    if dice.source.random() < 0.3:
        size = dice.source.randint(tokens // 5, tokens + 1)
        options["slice_tokens"] = dice.note("slice_tokens", size)
    if dice.source.random() < 0.2:
        table = [(dice.up_to(2 * tokens), dice.up_to(200)), (math.inf, dice.up_to(200))]
        options["chunk_table"] = dice.note("chunk_table", table)
    return options


def _vary_storage(dice: _Dice, arguments: Arguments, values: Random) -> None:
    """Changes the dtypes that may vary, and starts fp8_block weights inside a block."""

    def start_at(weights: Any, offset: tuple[int, int]) -> Any:
        experts, *sides = weights.shape
        grid = (-(-(side + start) // 128) for side, start in zip(sides, offset, strict=True))
        scale = values.around(weights.scale.mean().item(), experts, *grid)
        return replace(weights, scale=scale, block_offset=offset)

    for name in ("w1", "w2"):
        parts = arguments[name] if isinstance(arguments[name], tuple) else [arguments[name]]
        format = getattr(parts[0], "format", None)
        if format == "int4":
            dtype = dice.pick(f"{name}_scale_dtype", dice.floats())
            parts = [replace(part, scale=(part.scale.float() * 1.003).to(dtype)) for part in parts]
        if format == "fp8_block" and dice.source.random() < 0.3:
            offset = dice.source.randrange(0, 128, 32), dice.source.randrange(0, 128, 16)
            parts = [start_at(part, dice.note(f"{name}_offset", offset)) for part in parts]
        arguments[name] = tuple(parts) if len(parts) == 2 else parts[0]
        if dice.chance(f"{name}_bias", 0.1 if dice.traits["extreme"] else 0.35):
            experts, rows, _ = parts[0].shape
            bias = values.normal(experts, len(parts) * rows) / 2
            arguments[f"{name}_bias"] = bias.to(dice.source.choice(_FLOATS))


def _draw_router(dice: _Dice, values: Random, experts: int, top_k: int) -> mf.Router:
    method, _ = dice.pick_with_kin("method", METHODS)
    options: dict[str, Any] = {"scale": dice.pick("routed_scale", [None, 2.5, 0.37])}
    if method == "llama4":
        top_k = 1
    if method not in _FIXED_SUM:
        options["renormalize"] = dice.pick("renormalize", [None, False, True])
    if method in _WITH_BIAS and dice.chance("router_bias", 0.6):
        options["bias"] = (values.normal(experts) / 4).to(dice.source.choice(_FLOATS))
    group_counts = [count for count in range(2, 33) if experts % count == 0 and count < experts]
    if method == "deepseek_v3" and group_counts:
        groups = options["n_group"] = dice.pick("n_group", group_counts)
        kept = options["topk_group"] = dice.note("topk_group", dice.up_to(groups))
        top_k = min(top_k, experts // groups * kept)
    if method == "hash":
        dtype = dice.source.choice([torch.int32, torch.int64])
        options["table"] = values.integers(0, experts, 50, top_k, dtype=dtype)
    return mf.Router(dice.traits["method"], dice.note("top_k", top_k), **options)


def _draw_logits(
    dice: _Dice, values: Random, router: mf.Router, favour: torch.Tensor, tokens: int
) -> tuple[mf.Routes, torch.Tensor, torch.Tensor | None]:
    dtype = dice.pick("logits_dtype", _FLOATS)
    input_ids = None
    if router.table is not None:
        input_ids = values.integers(0, len(router.table), tokens, dtype=torch.int64)
    logits = torch.empty(tokens, len(favour), dtype=dtype)
    close = torch.ones(tokens, dtype=torch.bool)
    while close.any():
        logits[close] = (values.normal(int(close.sum()), len(favour)) + favour).to(dtype)
        routes, close = route(router, logits, input_ids)
    return routes, logits, input_ids


def _draw_routes(dice: _Dice, values: Random, favour: torch.Tensor, tokens: int) -> mf.Routes:
    top_k = dice.traits["top_k"]
    ids = (values.normal(tokens, len(favour)) + favour).topk(top_k).indices
    weights = values.uniform(tokens, top_k) + 0.1
    if dice.chance("duplicates", 0.3):
        ids = torch.where(values.uniform(tokens, top_k) < 0.3, ids[:, :1], ids)
    if share := dice.pick("empty_slots", [0, 0, 0, 0.1, 0.5, 0.9]):
        empty = values.uniform(tokens, top_k) < share
        ids[empty], weights[empty] = -1, math.nan
    if dice.traits["input"] == "packed":
        return mf.Routes.from_packed(mf.Routes(ids, weights).packed())
    ids = ids.to(dice.pick("ids_dtype", [torch.int32, torch.int64]))
    return mf.Routes(ids, weights.to(dice.pick("weights_dtype", _FP32_RANGE)))


def _draw_x(dice: _Dice, values: Random, tokens: int, hidden: int) -> torch.Tensor:
    x = values.normal(tokens, hidden)
    if dice.traits["extreme"]:
        x *= torch.exp2(20 * values.uniform(tokens, 1) - 10)
        x[values.uniform(tokens) < 0.1] = 0
        x[values.uniform(tokens) < 0.1, :128] = 0
    return x.to(dice.pick("x_dtype", dice.floats()))


def _add_router_weight(dice: _Dice, values: Random, case: Case, favour: torch.Tensor) -> None:
    """Draws a token again until no logits that FP32 could give would change its experts."""
    tokens, depth = case.x.shape
    # Extreme x would saturate the scores, and quantised x is not routed on.
    is_apart = dice.traits["extreme"] or dice.traits["quantized_x"]
    if dice.chance("router_input", 1 if is_apart else 0.25):
        depth = dice.note("router_depth", 16 * dice.up_to(min(448, _MOST_VALUES / 16 / tokens)))
        dtype = dice.pick("router_input_dtype", _FLOATS)
        case.router_input = torch.empty(tokens, depth, dtype=dtype)
    weight = values.normal(len(favour), depth) / depth**0.5
    tensors: Any = {"weight": weight.to(dice.pick("router_weight_dtype", _FLOATS))}
    if dtype := dice.pick("logit_bias_dtype", [None, None, *_FLOATS]):
        tensors["logit_bias"] = (values.normal(len(favour)) / 4 + favour).to(dtype)
    router = case.arguments["router"] = replace(case.arguments["router"], **tensors)
    case.logits = None
    rows = case.x if case.router_input is None else case.router_input
    close = torch.ones(tokens, dtype=torch.bool)
    while close.any():
        rows[close] = values.normal(int(close.sum()), depth).to(rows.dtype)
        logits, doubts = logits_of(router, rows)
        case.routes, close = route(router, logits, case.input_ids, doubts)


def _add_shared(whole: _Dice, values: Random, case: Case, gains: tuple[float, float]) -> None:
    """Its traits have the names of the layer's, after "shared_"."""
    (tokens, hidden), layer = case.x.shape, case.arguments
    dice = _Dice(whole.source, {"extreme": whole.traits["extreme"]})
    is_alike = whole.traits["quantized_x"] or dice.source.random() < 0.4
    options, group = _draw_formats(
        dice, [layer["act_format"]] if is_alike else _ACT_FORMATS, hidden
    )
    most = min(_MOST_WEIGHTS / hidden, _MOST_PRODUCTS / hidden / tokens, _MOST_VALUES / tokens)
    options["intermediate"] = dice.note("intermediate", group * dice.up_to(most / group))
    inherited = ["act_format"] if is_alike else []
    has_one_activation = all(
        whole.traits.get(f"{key}_values", 0) <= 1 for key in ("alpha", "beta", "limit")
    )
    if dice.chance("own_activation", 0.4 if has_one_activation else 1):
        options |= {"gate_up": "gate_first"} | _draw_activation(dice, 1)
    else:
        options |= {name: layer[name] for name in ("activation", "gate_up") if name in layer}
        inherited += ["activation", "gate_up"]
    dice.note("inherits", inherited)
    seed = dice.source.getrandbits(32)
    case.shared = random_arguments(
        _CPU, experts=1, hidden=hidden, gains=gains, seed=seed, **options
    )
    _vary_storage(dice, case.shared, values)
    if case.shared.pop("allow_requantize", False):
        layer["allow_requantize"] = True
    if dice.chance("gate", 0 if whole.traits["quantized_x"] else 0.5):
        largest = case.x.double().norm(dim=1).max().item() or 1  # No gate saturates.
        dtype = dice.pick("gate_dtype", dice.floats())
        case.gate_weight = (values.normal(1, hidden) / largest).to(dtype)
    whole.traits |= {f"shared_{name}": value for name, value in dice.traits.items()}


def _make_adaptive(dice: _Dice, case: Case) -> None:
    """Turns some cases that could be so, which leaves the other seeds their cases."""
    traits = dice.traits
    formats = (traits[name].split("/")[0] for name in ("format", "w2_format"))
    is_free = not (traits["batch_invariant"] or traits["quantized_x"])
    if not (is_free and all(mf.is_supported(format, "adaptive") for format in formats)):
        return
    if traits["act_format"] in ("bf16", "fp8_token") and dice.source.random() < 0.4:
        case.arguments |= {
            "act_format": dice.note("act_format", "adaptive"),
            "allow_requantize": True,
        }
        if case.shared:  # It would inherit "auto", which depends on the device.
            traits["shared_inherits"] = [
                name for name in traits["shared_inherits"] if name != "act_format"
            ]


def _add_lora(dice: _Dice, values: Random, case: Case, gains: tuple[float, float]) -> None:
    """Adapters, a delta or h_out: at least one of them."""
    experts, hidden, intermediate = case.arguments["w2"].shape
    (tokens, top_k), rows = case.routes.ids.shape, w1_rows(case.arguments)
    lora = case.lora = Lora([])
    if dice.chance("adapters", 0 if dice.traits["quantized_x"] else 0.85):
        room = _MOST_ADAPTER_VALUES / experts / (2 * hidden + intermediate + rows)
        count = dice.up_to(min(9, room / 16))
        most = max(1, min(128, int(room / count)))
        targets = dice.pick("adapted", ["both", "both", "both", "w1", "w2"])

        def rank() -> int:
            return dice.source.choice([dice.up_to(most), dice.up_to(most), most])

        ranks = [(rank() * (targets != "w2"), rank() * (targets != "w1")) for _ in range(count)]
        lora.adapters = random_adapters(case.arguments, dice.note("ranks", ranks), values, gains)
        ids = values.integers(0, count, tokens, dtype=torch.int32)
        if dice.chance("adapter_runs", 0.3):  # As a server's requests lie.
            ids = ids.sort().values
        unadapted = dice.pick("unadapted", [0, 0, 0.3, 0.3, 0.9])
        lora.adapter_ids = torch.where(values.uniform(tokens) < unadapted, -1, ids)
    if dice.chance("w1_delta", 0.25 if lora.adapters else 0.7):
        slots = top_k + dice.traits["shared_experts"]
        lora.w1_delta = (values.normal(tokens, slots, rows) / 2).bfloat16()
    dice.chance("h_out", 0.3 if lora.adapters or lora.w1_delta is not None else 1)


def draw_case(seed: int) -> Case:
    dice, values = _Dice(random.Random(seed)), Random(_CPU, 2 * seed + 1)
    block_dice = _Dice(random.Random(f"{_BLOCK_STREAM} {seed}"), dice.traits)
    options = _draw_shape(dice)
    hidden, intermediate, stored = (options[key] for key in ("hidden", "intermediate", "experts"))
    options |= _draw_activation(dice, stored) | _draw_placement(dice, stored)
    experts = options["num_experts"]
    top_k = dice.note("top_k", dice.up_to(min(experts, 32)))
    pairs = min(_MOST_PRODUCTS / hidden / intermediate, _MOST_VALUES / max(hidden, intermediate))
    most_tokens = min(pairs / (top_k + options["shared_experts"]), 1000)
    tokens = max(dice.up_to(most_tokens), dice.up_to(most_tokens))
    tokens = block_dice.pick("tokens", [1, 1, 2] + [tokens] * 7)  # Few have kernels of their own.
    options |= _draw_schedule(dice, tokens)
    options["weight_on_input"] = dice.chance("weight_on_input", 0.15)
    if dice.chance("extreme", 0.2):
        powers = dice.note(
            "log2_gains", (dice.source.randint(-12, 8), dice.source.randint(-30, 30))
        )
        options["gains"] = tuple(2.0**power for power in powers)
    arguments = random_arguments(_CPU, seed=2 * seed, **options)
    _vary_storage(dice, arguments, values)
    x = _draw_x(dice, values, tokens, hidden)

    # Uneven loads leave some experts empty and give others every token.
    favour = dice.pick("skew", [0, 1, 4]) * (values.uniform(experts) < 0.3).float()
    logits = input_ids = None
    if dice.pick("input", ["logits", "logits", "routes", "packed"]) == "logits":
        arguments["router"] = _draw_router(dice, values, experts, top_k)
        routes, logits, input_ids = _draw_logits(dice, values, arguments["router"], favour, tokens)
    else:
        routes = _draw_routes(dice, values, favour, tokens)

    dice.chance("quantized_x", 0.25 * (arguments["act_format"] != "bf16"))
    dice.chance("unfinalized", 0.12)
    dice.chance("reloaded", 0.1)
    dice.chance("replayed", 0.25)
    case = Case(seed, arguments, x, routes, logits, input_ids, dice.traits)
    if block_dice.chance("router_weight", 0.6 * (logits is not None)):
        _add_router_weight(block_dice, values, case, favour)
    if block_dice.chance("shared", 0.4):
        _add_shared(block_dice, values, case, options.get("gains", (1, 1)))
    _make_adaptive(_Dice(random.Random(f"{seed} adaptive"), dice.traits), case)
    cache_dice = _Dice(random.Random(f"{seed} cache"), dice.traits)
    least, routed = max(routes.ids.shape[1], 2), stored - options["shared_experts"]
    if least <= routed and cache_dice.source.random() < 0.3:  # Only a GPU takes it.
        cache_dice.note("resident_experts", least - 1 + cache_dice.up_to(routed - least + 1))
    lora_dice = _Dice(random.Random(f"{seed} lora"), dice.traits)
    if lora_dice.chance("lora", 0.3):
        _add_lora(lora_dice, values, case, options.get("gains", (1, 1)))
    return case
