"""An expert is a row: callers move rows, own them, fill them and read them back."""

import dataclasses

import pytest
import torch

import moefuse as mf
from layers import (
    INT4_FORMATS,
    PAIRS,
    SOME_PAIRS,
    Captured,
    random_input,
    random_layer,
    same_bits,
    select_experts,
    weights_of,
)
from moefuse.fuzz._layers import map_parts

EVERY_PAIR = list(dict.fromkeys(PAIRS + [(format, "bf16") for format in INT4_FORMATS]))
every_pair = pytest.mark.parametrize("pair", EVERY_PAIR, ids="-".join)
some_pairs = pytest.mark.parametrize("pair", SOME_PAIRS, ids="-".join)
OWN_CONSTANTS = mf.Activation("swiglu", alpha=[1.0, 1.7, 0.5, 2.0], limit=[7.0, 1.0, 2.0, 0.5])


def expert_of(arguments, index):
    return weights_of(select_experts(arguments, index))


def parts(weights):
    found = []
    for name in sorted(weights):
        map_parts(weights[name], lambda part: found.append(part.reshape(-1)) or part)
    return found


def assert_same_expert(got, expected):
    assert got.keys() == expected.keys()
    for one, other in zip(parts(got), parts(expected), strict=True):
        assert one.dtype == other.dtype and same_bits(one, other)


@every_pair
def test_permuting_the_rows_and_the_map_together_changes_no_bit(backend, pair):
    options = {"expert_map": [2, -1, 0, 3, 1], "activation": OWN_CONSTANTS}
    layer = mf.MoE(**random_layer(backend, *pair, bias=True, **options))
    x, routes = random_input(layer, 40)
    before = layer(x, routes)
    graph = Captured(lambda: layer(x, routes)) if backend.device.type == "cuda" else None

    order = torch.tensor([3, 0, 1, 2], device=backend.device)
    for tensor in layer.expert_tensors().values():
        assert tensor.dtype == torch.uint8 and len(tensor) == 4 and tensor.is_contiguous()
        tensor.copy_(tensor[order])
    assert not same_bits(layer(x, routes), before)
    layer.expert_map.copy_(torch.tensor([3, -1, 1, 0, 2]))
    assert same_bits(layer(x, routes), before)
    assert graph is None or same_bits(graph.replay(), before)


@every_pair
@pytest.mark.parametrize("order", ["gate_first", "interleaved", "pair", "ungated"])
def test_a_row_unpacks_to_exactly_what_went_in(backend, pair, order):
    options = {"pair": {"paired": True}, "ungated": {"activation": "relu2"}}
    options = options.get(order, {"gate_up": order})
    arguments = random_layer(backend, *pair, hidden=208, intermediate=144, bias=True, **options)
    layer = mf.MoE(**arguments)
    for row in (0, 3):
        assert_same_expert(layer.unpack_expert(row), expert_of(arguments, row))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_int4_scales_unpack_in_their_own_dtype(backend, dtype):
    arguments = random_layer(backend, "int4/32z")
    w2 = arguments["w2"]
    arguments["w2"] = dataclasses.replace(w2, scale=w2.scale.to(dtype) * 1.001)
    assert_same_expert(mf.MoE(**arguments).unpack_expert(1), expert_of(arguments, 1))


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "mxint4"])
@pytest.mark.parametrize("act_format", ["bf16", "fp8_token"])
def test_quantised_zeros_unpack_too(backend, format, act_format):
    arguments = random_layer(backend, "bf16", act_format)
    for name in ("w1", "w2"):
        arguments[name][:, 5:40, 32:96] = 0
        arguments[name] = mf.quantize(arguments[name], format)
    assert_same_expert(mf.MoE(**arguments).unpack_expert(2), expert_of(arguments, 2))


def test_rounded_weights_refuse_to_unpack(gpu_backend):
    arguments = random_layer(gpu_backend, "mxfp4", "fp8_token")
    arguments["w2"].scale[1, 7, 0] = 60
    layer = mf.MoE(**arguments)
    with pytest.raises(NotImplementedError, match=r"w2 of row 1 .*allow_requantize"):
        layer.unpack_expert(1)
    assert_same_expert(layer.unpack_expert(2), expert_of(arguments, 2))
    layer.pack_expert(1, **expert_of(arguments, 0))
    assert_same_expert(layer.unpack_expert(1), expert_of(arguments, 0))


@every_pair
def test_a_layer_filled_one_expert_at_a_time_has_the_same_rows(backend, pair):
    arguments = random_layer(backend, *pair, bias=True, activation=OWN_CONSTANTS)
    whole = mf.MoE(**arguments)
    layer = mf.MoE(**select_experts(arguments, slice(0, 1)), capacity=4)
    x, routes = random_input(layer, 9)
    assert layer(x, routes).isnan().any(-1).equal((routes.ids != 0).any(-1))
    for row in (3, 1, 2):
        layer.pack_expert(row, **expert_of(arguments, row))
    assert same_bits(layer(x, routes), whole(x, routes))
    for name, tensor in whole.expert_tensors().items():
        assert torch.equal(layer.expert_tensors()[name], tensor), name


@some_pairs
def test_an_expert_brings_its_constants_to_another_row(backend, pair):
    arguments = random_layer(backend, *pair, activation=OWN_CONSTANTS)
    layer = mf.MoE(**arguments)
    x, routes = random_input(layer, 9, top_k=1)
    expected = layer(x, mf.Routes(routes.ids * 0 + 1, routes.weights))
    own = mf.Activation("swiglu", alpha=1.7, limit=1.0)
    layer.pack_expert(3, **layer.unpack_expert(1), activation=own)
    assert same_bits(layer(x, mf.Routes(routes.ids * 0 + 3, routes.weights)), expected)


@some_pairs
def test_the_caller_supplies_the_tensors_and_moves_them(backend, pair):
    arguments = random_layer(backend, *pair, bias=True)
    first = mf.MoE(**arguments)
    x, routes = random_input(first, 40)
    expected = first(x, routes)
    own = {name: torch.zeros_like(tensor) for name, tensor in first.expert_tensors().items()}
    layer = mf.MoE(**arguments, expert_tensors=own)
    for name, tensor in layer.expert_tensors().items():
        assert tensor.data_ptr() == own[name].data_ptr()
    assert same_bits(layer(x, routes), expected)

    moved = {name: tensor.clone() for name, tensor in own.items()}
    layer.bind(moved)
    for tensor in own.values():
        tensor.fill_(255)
    del moved
    assert same_bits(layer(x, routes), expected)
    first.bind(first.expert_tensors())
    assert same_bits(first(x, routes), expected)


def test_packing_needs_spare_memory_for_one_expert(gpu_backend):
    arguments = random_layer(gpu_backend, "mxfp4", experts=1, hidden=1024, intermediate=1024)
    expert = expert_of(arguments, 0)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    layer = mf.MoE(**arguments, capacity=64)
    for row in range(1, 64):
        layer.pack_expert(row, **expert)
    size = sum(part.nbytes for part in parts(expert))
    assert torch.cuda.max_memory_allocated() - before < 66 * size


def test_a_map_entry_outside_the_rows_is_refused_or_skipped(backend):
    layer = mf.MoE(**random_layer(backend, expert_map=[0, 1, 2, 3]))
    x, routes = random_input(layer, 9)
    layer.expert_map[3] = -1
    expected = layer(x, routes)
    layer.expert_map[3] = 4
    if backend.device.type == "cuda":
        assert same_bits(layer(x, routes), expected)
    else:
        with pytest.raises(ValueError, match="expert_map holds 4"):
            layer(x, routes)
    assert mf.MoE(**random_layer(backend)).expert_map is None


def test_bad_rows_are_refused_by_name_and_change_nothing(backend):
    arguments = random_layer(backend, "mxfp4")
    layer = mf.MoE(**arguments)
    x, routes = random_input(layer, 9)
    before = layer(x, routes)
    name, tensor = list(layer.expert_tensors().items())[-1]
    spare = torch.zeros(tensor.numel() + 1, dtype=torch.uint8, device=backend.device)
    good = expert_of(arguments, 0)
    other = expert_of(random_layer(backend, "nvfp4"), 0)
    for action, text in [
        (lambda: layer.bind({name: tensor * 0, "w3": tensor}), "'w3'; expected one of"),
        (lambda: layer.bind({name: tensor[:3]}), f"{name} has shape"),
        (lambda: layer.bind({name: tensor[:, ::2]}), f"{name} is strided"),
        (lambda: layer.bind({name: spare[1:].view_as(tensor)}), f"{name} starts 1 bytes"),
        (lambda: layer.bind({"activation": tensor.view(-1)[:48].view(4, 12)}), "overlaps"),
        (lambda: layer.pack_expert(4, **good), "row 4, but the layer's rows are 0 to 3"),
        (lambda: layer.unpack_expert(-1), "row -1"),
        (lambda: layer.pack_expert(1, **weights_of(arguments)), "one expert's has 2"),
        (lambda: layer.pack_expert(1, good["w1"], other["w2"]), "w2 is nvfp4"),
        (lambda: layer.pack_expert(1, **good, activation=mf.Activation("geglu")), "is geglu"),
        (lambda: mf.MoE(**arguments, capacity=3), "capacity is 3"),
    ]:
        with pytest.raises(ValueError, match=text):
            action()
    assert same_bits(layer(x, routes), before)
