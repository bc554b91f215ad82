"""Bad arguments are refused by name, and the layer works afterwards."""

import copy
import math

import pytest
import torch

import moefuse as mf
from layers import random_input, random_layer, same_bits


def weights(*shape, dtype=torch.bfloat16):
    return torch.ones(shape, dtype=dtype)


GOOD = {"w1": weights(4, 64, 16), "w2": weights(4, 16, 32)}
HALF = weights(4, 32, 16)


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        ({"w1": None}, TypeError, "w1 must be a Tensor"),
        ({"w1": (HALF, None)}, TypeError, "w1 must be a Tensor"),
        ({"w1": (HALF,) * 3}, ValueError, "w1 has 3 tensors"),
        ({"w2": [1.0]}, TypeError, "w2 must be a Tensor"),
        ({"w1": weights(4, 64, 16, dtype=torch.float32)}, TypeError, "w1 has dtype float32"),
        ({"w2": weights(4, 16, 32, dtype=torch.float64)}, TypeError, "w2 has dtype float64"),
        ({"w1": weights(64, 16)}, ValueError, r"w1 has shape \[64, 16\]"),
        ({"w1": weights(0, 64, 16), "w2": weights(0, 16, 32)}, ValueError, "none of them 0"),
        ({"w1": weights(3, 64, 16)}, ValueError, r"w1 must hold \[4, 64, 16\]"),
        ({"w1": HALF}, ValueError, r"swiglu is gated, so w1 must hold \[4, 64, 16\]"),
        ({"activation": "relu2"}, ValueError, r"relu2 is not gated, so w1 must hold \[4, 32, 16\]"),
        ({"w1": (HALF, HALF), "activation": "relu"}, ValueError, "pair, but activation relu"),
        ({"w1": (HALF, GOOD["w1"])}, ValueError, r"w1 \(up\) must hold \[4, 32, 16\]"),
        (
            {"w1": (HALF, mf.quantize(HALF, "nvfp4"))},
            ValueError,
            "gate is bf16 and its up is nvfp4",
        ),
        ({"w1": weights(4, 64, 24), "w2": weights(4, 24, 32)}, ValueError, "multiple of 16"),
        ({"w1": GOOD["w1"].to("meta")}, NotImplementedError, "meta"),
        ({"w1_bias": weights(4, 32)}, ValueError, r"w1_bias has shape .* \[4, 64\]"),
        ({"w2_bias": weights(4, 16, dtype=torch.int32)}, TypeError, "w2_bias has dtype int32"),
        ({"activation": "swish"}, ValueError, "activation is 'swish'.*swiglu"),
        ({"activation": 99}, TypeError, "activation must be"),
        ({"activation": mf.Activation("swiglu", [1, 2])}, ValueError, "alpha has 2 values.* 4"),
        ({"gate_up": "columns"}, ValueError, "gate_up is 'columns'.*interleaved"),
        ({"w1": HALF, "activation": "relu", "gate_up": "up_first"}, ValueError, "is not gated"),
        ({"act_format": "int8"}, ValueError, "act_format is 'int8'"),
        ({"router": "softmax"}, TypeError, "router must be"),
        ({"router": mf.Router("softmax", 5)}, ValueError, "top_k"),
        ({"router": mf.Router("minimax2", 2, bias=torch.ones(5))}, ValueError, "bias"),
        ({"num_experts": 3}, ValueError, "holds 4 routed experts, but num_experts is 3"),
        ({"num_experts": 2**32 + 4}, ValueError, "num_experts is 4294967300"),
        ({"num_experts": 4.0}, TypeError, "num_experts must be an int"),
        ({"expert_offset": 1}, ValueError, "expert_offset is 1"),
        ({"expert_offset": -1, "num_experts": 8}, ValueError, "expert_offset is -1"),
        ({"expert_map": []}, ValueError, "expert_map is empty"),
        ({"expert_map": [0, 1, 2, 3, 3]}, ValueError, "sends both 3 and 4 to local expert 3"),
        ({"expert_map": [0, 1, -1, 3]}, ValueError, "omits local expert 2"),
        ({"expert_map": [0, 1, 2, 3, 4]}, ValueError, r"expert_map\[4\] is 4"),
        ({"expert_map": [0, 1, 2, 3], "num_experts": 5}, ValueError, "expert_map has 4 entries"),
        ({"expert_map": [0, 1, 2, 3], "expert_offset": 1}, ValueError, "give one of them"),
        ({"shared_experts": 4}, ValueError, "shared_experts is 4.* 0 to 3"),
        ({"weight_on_input": "no"}, TypeError, "weight_on_input must be"),
        ({"x_scale": torch.ones(4), "h_scale": 1}, ValueError, "x_scale has 4 values"),
        ({"x_scale": "1", "h_scale": 1}, TypeError, "x_scale must hold numbers"),
        ({"slice_tokens": -1}, ValueError, "slice_tokens is -1"),
        ({"chunk_table": [(64, 8), (64, 16)]}, ValueError, r"chunk_table\[1\] is \(64, 16\)"),
        ({"chunk_table": [(64, 0)]}, ValueError, r"chunk_table\[0\] is \(64, 0\)"),
        ({"chunk_table": [64, 8]}, ValueError, r"chunk_table\[0\] is 64"),
        ({"backend": "fast"}, ValueError, "backend is 'fast'.*reference"),
        ({"backend": "hopper"}, NotImplementedError, "backend is hopper, .* on cpu"),
    ],
)
def test_a_bad_layer_is_refused(change, error, text):
    with pytest.raises(error, match=text):
        mf.MoE(**GOOD | change)


@pytest.mark.parametrize(
    ("name", "constants", "text"),
    [
        ("geglu", {"limit": 7}, "geglu has no limit"),
        ("swiglu_step", {"alpha": 2}, "swiglu_step has no alpha"),
        ("swiglu", {"alpha": math.nan}, "alpha is nan"),
        ("swiglu", {"limit": [7, -1]}, "limit is -1 for expert 1"),
        ("swiglu", {"beta": []}, "beta is empty"),
        ("situ", {"beta": 0}, "beta is 0"),
        ("powlu", {"beta": 1}, "powlu has no beta"),
        ("powlu", {"alpha": 0}, "alpha is 0; it must be positive"),
        ("clamped_relu2", {"limit": math.inf}, "limit is inf"),
    ],
)
def test_a_constant_is_obeyed_or_refused(name, constants, text):
    with pytest.raises(ValueError, match=text):
        mf.Activation(name, **constants)


def test_a_bad_call_is_refused_and_the_next_works(backend):
    layer = mf.MoE(**random_layer(backend, router=mf.Router("softmax", 2)))
    x, routes = random_input(layer, 6)
    ids, weights = routes
    logits = x[:, :4].float()
    before = layer(x, routes)
    for change, error, text in [
        ({"x": x.tolist()}, TypeError, "x must be a Tensor"),
        ({"x": x.double()}, TypeError, "x has dtype float64"),
        ({"x": x.int()}, TypeError, "x has dtype int32"),
        ({"x": x[:, :128]}, ValueError, "x has rows of 128 .* 256"),
        ({"x": x[0, 0]}, ValueError, "^x "),
        ({"x": mf.quantize_activations(x, "mxfp8")}, ValueError, "x is quantised as mxfp8"),
        ({"routing": (ids, weights)}, TypeError, "routing must be logits or Routes"),
        ({"routing": ids}, TypeError, "logits has dtype int32"),
        ({"routing": logits[:5]}, ValueError, r"logits has shape \[5, 4\].* \[6, 4\]"),
        ({"routing": logits[:, :3]}, ValueError, r"logits has shape \[6, 3\]"),
        ({"routing": logits, "input_ids": ids[:, 0]}, ValueError, "only hash routing"),
        ({"routing": mf.Routes(ids[:5], weights[:5])}, ValueError, r"routes.* \[6, 2\]"),
        ({"routing": mf.Routes(ids, weights[:, :1])}, ValueError, "routes.weights has shape"),
        ({"routing": mf.Routes(ids[:, :0], weights[:, :0])}, ValueError, "top_k"),
        ({"routing": mf.Routes(weights, weights)}, TypeError, "routes.ids has dtype float32"),
        ({"routing": mf.Routes(ids, weights.half())}, TypeError, "routes.weights has dtype"),
        ({"out": x.float()}, TypeError, "out has dtype float32; expected bfloat16"),
        ({"out": x[:5].clone()}, ValueError, r"out has shape \[5, 256\].* \[6, 256\]"),
        ({"x": x.to("meta")}, ValueError, "x is on meta"),
        ({"routing": logits.to("meta")}, ValueError, "routing is on meta"),
        ({"out": x.to("meta")}, ValueError, "out is on meta"),
        ({"finalize": "no"}, TypeError, "finalize must be of type bool"),
        ({"out": 0}, TypeError, "out must be a tensor"),
        ({"out": x.clone(), "finalize": False}, ValueError, r"\[12, 256\]"),
        ({"workspace": x.float()}, TypeError, "workspace has dtype float32"),
    ]:
        with pytest.raises(error, match=text):
            layer(**{"x": x, "routing": routes} | change)
    assert same_bits(layer(x, routes), before)


def test_logits_need_a_router():
    with pytest.raises(ValueError, match="no router"):
        mf.MoE(**GOOD)(weights(2, 16), weights(2, 4))


def test_bad_queries_are_refused():
    layer = mf.MoE(**GOOD)
    with pytest.raises(ValueError, match="token count is -1"):
        layer.workspace_size(-1)
    with pytest.raises(TypeError, match="tokens must be an int"):
        layer.plan(1.5)
    with pytest.raises(ValueError, match="top_k is 0"):
        layer.tactics(1, 0)
    with pytest.raises(ValueError, match="device is 'banana'"):
        mf.backends("banana")
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(layer)


def test_a_forced_tactic_must_be_a_candidate(backend):
    layer = mf.MoE(**random_layer(backend))
    x, routes = random_input(layer, 6)
    before = layer(x, routes)
    last = layer.tactics(6, 2)[-1]
    layer.force_tactic(last)
    assert layer.plan(6, 2).passes[0].tactic == last
    layer.force_tactic(last._replace(tile_tokens=12345))
    with pytest.raises(ValueError, match=r"forced tactic is \(.*12345"):
        layer(x, routes)
    with pytest.raises(ValueError, match="kernel is 'fast'"):
        layer.force_tactic(last._replace(kernel="fast"))
    layer.force_tactic(None)
    assert layer.plan(6, 2).passes[0].tactic == layer.tactics(6, 2)[0]
    assert same_bits(layer(x, routes), before)


def test_the_environment_picks_the_back_end_of_its_kind_of_device(backend, monkeypatch):
    arguments = random_layer(backend) | {"backend": None}
    default = mf.backends(backend.device)[0]
    monkeypatch.setenv("MOEFUSE_BACKEND", backend.name)
    assert mf.MoE(**arguments).backend == backend.name
    assert mf.MoE(**arguments | {"backend": default}).backend == default
    monkeypatch.setenv(
        "MOEFUSE_BACKEND", "portable" if backend.device.type == "cpu" else "reference"
    )
    assert mf.MoE(**arguments).backend == default
    monkeypatch.setenv("MOEFUSE_BACKEND", "fast")
    with pytest.raises(ValueError, match="MOEFUSE_BACKEND is 'fast'"):
        mf.MoE(**arguments)


def test_leading_dimensions_must_be_equal_or_flat(backend):
    layer = mf.MoE(**random_layer(backend, router=mf.Router("softmax", 2)))
    x, _ = random_input(layer, 6)
    logits = x[:, :4].float()
    routes = layer.router(logits)

    def op(x, *routing):
        return torch.ops.moefuse.moe(layer.op_id, x, *routing)

    def direct(x, first, second=None):
        if second is not None:
            return layer(x, mf.Routes(first, second))
        return layer(x, first if first.is_floating_point() else mf.Routes.from_packed(first))

    for call in (direct, op):
        for parts in ([logits], [*routes], [routes.packed()]):
            expected = call(x, *parts)
            for of_x, of_routing in [((2, 3), (2, 3)), ((2, 3), (6,)), ((6,), (3, 2))]:
                y = call(x.view(*of_x, -1), *(part.view(*of_routing, -1) for part in parts))
                assert y.shape[:-1] == of_x and same_bits(y.view(6, -1), expected)
            with pytest.raises(ValueError, match=r"x has shape \[2, 3, 256\], routing \[3, 2, "):
                call(x.view(2, 3, -1), *(part.view(3, 2, -1) for part in parts))
        with pytest.raises(ValueError, match=r"routes.weights \[3, 2, 2\]"):
            call(x, routes.ids.view(2, 3, 2), routes.weights.view(3, 2, 2))


def test_input_ids_must_be_shaped_like_the_tokens():
    layer = mf.MoE(**GOOD, router=mf.Router("hash", 1, table=torch.arange(4).int()[:, None]))
    x, logits, words = weights(2, 3, 16), weights(2, 3, 4), torch.zeros(2, 3, dtype=torch.int64)
    assert same_bits(layer(x, logits, input_ids=words), layer(x, logits, input_ids=words.view(6)))
    with pytest.raises(ValueError, match=r"input_ids \[3, 2\]"):
        layer(x, logits, input_ids=words.T)
