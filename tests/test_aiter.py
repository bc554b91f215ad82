"""AITER's fused_moe."""

import pytest
import torch

import moefuse as mf
from compat_tools import Vector, as_bytes
from conftest import Backend
from layers import Captured, Random, map_weights, random_layer, same_bits
from moefuse.compat.aiter import ActivationType, QuantType
from moefuse.compat.aiter.fused_moe import fused_moe
from moefuse.compat.aiter.ops.flydsl.moe_common import GateMode
from moefuse.compat.aiter.ops.shuffle import (
    moe_shuffle_scale,
    moe_shuffle_weight,
    shuffle_scale,
    shuffle_scale_a16w4,
    shuffle_weight,
    shuffle_weight_a16w4,
)
from moefuse.compat.aiter.utility.fp4_utils import e8m0_shuffle
from oracle import Expected

QUANT_TYPES = {
    "bf16": QuantType.No,
    "fp8_tensor": QuantType.per_Tensor,
    "fp8_channel": QuantType.per_Token,
    "fp8_block": QuantType.per_128x128,
    "mxfp8": QuantType.per_1x32,
    "mxfp4": QuantType.per_1x32,
}
PAIRS = [
    ("bf16", "bf16"),
    ("fp8_tensor", "fp8_tensor"),
    ("fp8_tensor", "fp8_token"),
    ("fp8_channel", "fp8_token"),
    ("fp8_block", "fp8_block"),
    ("mxfp8", "mxfp8"),
    ("mxfp4", "mxfp4"),
]
# The rest need a format, an activation or per-expert constants that the signature lacks.
VECTORS = [
    "bf16_geglu",
    "bf16_swiglu",
    "bf16_swiglu_ep",
    "bf16_swiglu_weight_on_input",
    "fp8_block_swiglu",
    "fp8_tensor_swiglu",
    "fp8_tensor_swiglu_ep",
    "fp8_tensor_swiglu_weight_on_input",
    "mxfp4_mxfp4_swiglu",
    "mxfp4_mxfp8_swiglu",
    "mxfp8_swiglu",
]


class Problem:
    """Native arguments, and the call of fused_moe that means the same."""

    def __init__(self, device, format="bf16", act_format="bf16", num_experts=4, **options):
        self.native = random_layer(Backend(None, device), format, act_format, **options)
        self.device, self.num_experts = device, num_experts
        self.call = {"quant_type": QUANT_TYPES[format]}
        for gemm in (1, 2):
            w = self.native[f"w{gemm}"]
            self.call[f"bias{gemm}"] = self.native.get(f"w{gemm}_bias")
            self.call[f"w{gemm}"] = w if format == "bf16" else w.data
            if format != "bf16":
                self.call[f"w{gemm}_scale"] = w.tensor_scale if w.scale is None else w.scale
        for name, static in [("a1_scale", "x_scale"), ("a2_scale", "h_scale")]:
            if static in self.native:
                self.call[name] = torch.tensor([self.native[static]], device=device)
        self.call |= self.inputs(1)

    def inputs(self, seed):
        random = Random(self.device, seed)
        return {
            "hidden_states": random.normal(11, 256).bfloat16(),
            "topk_weight": random.uniform(11, 2) + 0.25,
            "topk_ids": random.uniform(11, self.num_experts).topk(2).indices.int(),
        }

    def expected(self):
        routes = mf.Routes(self.call["topk_ids"], self.call["topk_weight"])
        return Expected(self.native, self.call["hidden_states"], routes)

    def check(self, **changes):
        result = fused_moe(**self.call | changes)
        self.expected().check(result)
        return result


@pytest.mark.parametrize("case", VECTORS)
def test_vector(vectors, device, case):
    v = Vector(vectors, f"layer_{case}", device)
    call = {"quant_type": QUANT_TYPES[v.weight_format], "doweight_stage1": v.weight_on_input}
    call["activation"] = {3: ActivationType.Silu, 4: ActivationType.Gelu}[v.activation_type]
    call |= {name: v.get(name) for name in ("w1", "w2", "w1_scale", "w2_scale")}
    for name in ("w1", "w1_scale"):  # The vectors hold up before gate.
        if (rows := call[name]) is not None:
            call[name] = as_bytes(rows).roll(rows.shape[1] // 2, 1).view(rows.dtype)
    if "x_global" in v:
        scales = {"w1_scale": "w1", "w2_scale": "w2", "a1_scale": "x", "a2_scale": "h"}
        call |= {name: 1 / v[f"{key}_global"] for name, key in scales.items()}
    if v.local_num_experts != v.num_experts:
        call["expert_mask"] = torch.zeros(v.num_experts, dtype=torch.int32, device=device)
        call["expert_mask"][v.local_expert_offset :][: v.local_num_experts] = 1
    call |= {"topk_weight": v["topk_weights"], "topk_ids": v["topk_ids"]}
    if case != "mxfp4_mxfp8_swiglu":  # A 16-bit input would be quantised to MXFP4.
        v.check(fused_moe(v["x"], **call))
    if "x_q" in v:
        call["a1_scale"] = v.get("x_scale", call.get("a1_scale"))
        v.check(fused_moe(v["x_q"], **call, dtype=torch.bfloat16))


@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
def test_every_quant_type_with_a_scattered_mask(device, pair):
    """Ranks may end the mask with a 0, for an id that no rank holds."""
    mask = [0, 1, 0, 0, 1, 1, 0, 1, 0]
    problem = Problem(device, *pair, 9, bias=True, expert_map=[-1, 0, -1, -1, 1, 2, -1, 3, -1])
    problem.check(expert_mask=torch.tensor(mask, dtype=torch.int32, device=device))


@pytest.mark.parametrize("format", ["fp8_tensor", "fp8_channel"])
def test_input_that_is_quantised_by_token(device, format):
    problem = Problem(device, format, "fp8_token")
    x = mf.quantize_activations(problem.call["hidden_states"], "fp8_token")
    problem.check(hidden_states=x.data, a1_scale=x.scale, dtype=torch.bfloat16)


@pytest.mark.parametrize("scale_dtype", [torch.uint8, torch.float8_e8m0fnu])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float4_e2m1fn_x2])
def test_mxfp4_shuffled_then_viewed(device, dtype, scale_dtype):
    problem = Problem(device, "mxfp4", "mxfp4")
    plain, changes = problem.check(), {}
    for name in ("w1", "w2"):
        shuffled = shuffle_weight(problem.call[name], layout=(16, 16))
        changes[name] = shuffled.view(dtype)
        assert shuffled.is_shuffled and not hasattr(changes[name], "is_shuffled")
        scales = problem.call[f"{name}_scale"].flatten(0, 1)
        changes[f"{name}_scale"] = e8m0_shuffle(scales).view(scale_dtype)
    assert same_bits(fused_moe(**problem.call | changes), plain)
    viewed_first = {name: shuffle_weight(problem.call[name].view(dtype)) for name in ("w1", "w2")}
    assert viewed_first["w1"].dtype == dtype
    assert same_bits(fused_moe(**problem.call | viewed_first), plain)


@pytest.mark.parametrize("mode", [GateMode.INTERLEAVE, GateMode.INTERLEAVE.value], ids=repr)
@pytest.mark.parametrize("pair", [("mxfp4", "bf16"), ("mxfp8", "mxfp8")], ids="-".join)
def test_the_interleaved_gate_mode(device, pair, mode):
    """The shuffles take rows that are gate then up. Even Silu keeps MXFP4's input in BF16."""
    problem = Problem(device, *pair, bias=True)
    w1, w2, s1, s2 = (problem.call[name] for name in ("w1", "w2", "w1_scale", "w2_scale"))
    problem.check(
        w1=shuffle_weight(w1, is_guinterleave=True, gate_up=True),
        w2=moe_shuffle_weight(w2, len(w2), is_guinterleave=True, gate_up=False),
        w1_scale=shuffle_scale(s1.flatten(0, 1), len(w1), is_guinterleave=True, gate_up=True),
        w2_scale=moe_shuffle_scale(s2.flatten(0, 1)),
        gate_mode=mode,
    )


@pytest.mark.parametrize("limit", [None, 0.5])
def test_gpt_oss(device, limit):
    activation = mf.Activation("swiglu", 1.702, 1, limit or 7)
    problem = Problem(device, "mxfp4", activation=activation, bias=True)
    problem.call["hidden_states"] *= 4
    problem.check(
        w1=shuffle_weight_a16w4(problem.call["w1"], 16, True),
        w1_scale=shuffle_scale_a16w4(problem.call["w1_scale"].flatten(0, 1), 4, True),
        activation=ActivationType.Swiglu,
        swiglu_limit=limit,
    )


@pytest.mark.parametrize(
    ("activation", "options"),
    [
        ("identity", {"activation": ActivationType.No}),
        ("silu", {}),
        ("gelu", {"activation": ActivationType.Gelu}),
        (mf.Activation("swiglu", limit=0.5), {"swiglu_limit": 0.5}),
        ("situ", {"activation": ActivationType.Situv2}),
        (mf.Activation("situ", 0.5, 4), {"activation": 3, "beta": 0.5, "linear_beta": 4}),
    ],
)
def test_activations(device, activation, options):
    Problem(device, activation=activation).check(**options)


def test_fp16_and_another_output_dtype(device):
    problem = Problem(device)
    halves = {name: problem.call[name].half() for name in ("hidden_states", "w1", "w2")}
    assert problem.check(**halves).dtype == torch.float16
    assert problem.check(dtype=torch.float16).dtype == torch.float16


def test_rows_past_num_local_tokens_are_not_routed(device):
    problem = Problem(device)
    ids = problem.call["topk_ids"].clone()
    ids[7:], problem.call["topk_ids"][7:] = 12345, -1
    problem.check(topk_ids=ids, num_local_tokens=torch.tensor([7], device=device).int())


@pytest.mark.parametrize("format", ["bf16", "mxfp4"])
def test_padding_adds_nothing(device, format):
    problem = Problem(device, format, format, bias=True, intermediate=256)
    result = fused_moe(**problem.call, hidden_pad=64, intermediate_pad=64)

    def three_quarters(part):
        rows = part.unflatten(1, (2 if part.shape[1] == 2 * 256 else 1, -1))[:, :, :192]
        rows = rows.flatten(1, 2)
        return rows[..., : rows.shape[2] * 3 // 4] if rows.ndim == 3 else rows

    problem.native = map_weights(problem.native, three_quarters)
    problem.call["hidden_states"] = problem.call["hidden_states"][:, :192]
    problem.expected().check(result[:, :192])
    assert not result[:, 192:].any()


def test_refusals(device):
    problem = Problem(device, "fp8_channel", "fp8_token")
    w1, w2, scale = (problem.call[name] for name in ("w1", "w2", "w2_scale"))
    fnuz = {"w1": w1.view(torch.float8_e4m3fnuz), "w2": w2.view(torch.float8_e4m3fnuz)}
    for change, error, text in [
        ({"activation": 9}, ValueError, "activation is 9"),
        ({"activation": ActivationType.No}, ValueError, "activation is No"),
        ({"quant_type": QuantType.per_256x128}, NotImplementedError, "per_256x128"),
        ({"quant_type": QuantType.No}, NotImplementedError, "quant_type is No"),
        (fnuz, NotImplementedError, "float8_e4m3fnuz"),
        ({"w2": w2.view(torch.uint8)}, TypeError, "w2 has dtype"),
        ({"w1": w1[:, :192]}, ValueError, "w1 has shape"),
        ({"w2_scale": None}, ValueError, "w2_scale is missing"),
        ({"w2_scale": scale[:3]}, ValueError, "w2_scale has shape"),
        ({"a2_scale": scale[0, 0]}, NotImplementedError, "a2_scale is given"),
        ({"beta": 2.0}, ValueError, "not Situv2"),
        ({"expert_mask": torch.ones(5, device=device)}, ValueError, "marks 5 local experts"),
        ({"hidden_pad": 256}, ValueError, "hidden_pad"),
        ({"dtype": torch.float32}, TypeError, "dtype is torch.float32"),
        ({"gate_mode": "mixed"}, ValueError, "gate_mode is .mixed."),
        ({"shared_w1": w1}, NotImplementedError, "shared_w1"),
        ({"stage2_scatter": object()}, NotImplementedError, "stage2_scatter"),
    ]:
        with pytest.raises(error, match=text):
            fused_moe(**problem.call | change)
    problem.check()


@pytest.mark.gpu
@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
def test_graphs_replay_on_new_inputs(pair):
    problem = Problem(torch.device("cuda", 0), *pair, 6, expert_map=[0, -1, 1, 2, -1, 3])
    problem.call["expert_mask"] = torch.tensor([1, 0, 1, 1, 0, 1], device="cuda").int()
    problem.check()
    graph = Captured(lambda: fused_moe(**problem.call))
    for name, tensor in problem.inputs(2).items():
        problem.call[name].copy_(tensor)
    problem.expected().check(graph.replay())
