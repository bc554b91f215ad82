"""LoRA adapters on a layer. The fuzzer also draws them, beside every other option."""

import copy

import pytest
import torch

import moefuse as mf
from checkpoint_tools import relative_error
from conftest import find_backend
from layers import PAIRS, SOME_PAIRS, Captured, fewest_large, random_input, random_layer, same_bits
from moefuse.fuzz._adapters import Lora, random_adapters, w1_rows
from moefuse.fuzz._buffers import poisoned
from moefuse.fuzz._layers import Random
from oracle import Expected

RANKS = [(8, 16), (24, 0), (0, 5)]


class Adapted:
    """A layer with adapters, and a call whose tokens take turns among them and none."""

    def __init__(self, backend, *formats, tokens=21, ranks=RANKS, delta=False, **options):
        self.arguments = random_layer(backend, *formats, **options)
        self.layer = mf.MoE(**self.arguments)
        self.x, self.routes = random_input(self.layer, tokens)
        random = Random(backend.device, 5)
        turns = torch.arange(1, tokens + 1, dtype=torch.int32, device=backend.device)
        self.ids = turns % (len(ranks) + 1) - 1
        self.lora = Lora(random_adapters(self.arguments, ranks, random), self.ids)
        self.slots = 2 + self.layer.shared_experts
        if delta:
            shape = (tokens, self.slots, w1_rows(self.arguments))
            self.lora.w1_delta = (random.normal(*shape) / 2).bfloat16()
        self.lora.load(self.layer)

    def __call__(self, **options):
        given = {"adapter_ids": self.lora.adapter_ids, "w1_delta": self.lora.w1_delta}
        return self.layer(self.x, self.routes, **given | options)

    def empty_h(self):
        shape = (len(self.x) * self.slots, self.layer.intermediate_size)
        return poisoned(shape, torch.bfloat16, self.layer.device)

    def expected(self, on_gpu=None):
        call = self.arguments, self.x, self.routes, on_gpu
        if self.layer.act_format != "adaptive":
            return Expected(*call, lora=self.lora)
        return Expected.as_planned(self.layer.plan(len(self.x), 2), *call, self.lora)

    def check(self):
        size = self.layer.workspace_size(len(self.x), 2)
        h, expected = self.empty_h(), self.expected()
        expected.check(self(workspace=poisoned(size, torch.uint8, self.layer.device), h_out=h))
        assert expected.h_mismatch(h) is None


@pytest.fixture
def best(device):
    return find_backend(mf.backends(device)[0])


@pytest.fixture
def call(best):
    return Adapted(best, "mxfp4", hidden=64, intermediate=32, tokens=6)


@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
def test_every_format(backend, pair):
    Adapted(backend, *pair, bias=True, delta=True).check()


def test_an_adapter_is_the_same_as_merged_weights(backend):
    """Independent of the fuzzer's reference."""
    call = Adapted(backend, ranks=[(16, 8)], weight_on_input=True, gate_up="interleaved")
    (adapter,) = call.lora.adapters
    merged = {
        name: (call.arguments[name] + adapter[name][1] @ adapter[name][0].float()).bfloat16()
        for name in ("w1", "w2")
    }
    layers = mf.MoE(**call.arguments | merged), call.layer
    expected = torch.where(call.ids[:, None] == 0, *(each(call.x, call.routes) for each in layers))
    assert relative_error(call(), expected) < 0.01
    assert relative_error(call(adapter_ids=None), expected) > 0.2


OPTIONS = {
    "up_first": {"gate_up": "up_first"},
    "interleaved": {"gate_up": "interleaved"},
    "paired": {"paired": True},
    "not_gated": {"activation": "relu2"},
    "weight_on_input": {"weight_on_input": True, "bias": True},
    "shared_experts": {"shared_experts": 1, "slice_tokens": 8},
    "expert_map": {"expert_map": [3, -1, 0, 2, -1, 1], "slice_tokens": 5},
    "expert_offset": {"num_experts": 7, "expert_offset": 2},
    "rank_128": {"ranks": [(128, 128), (100, 48)]},
    "one_token": {"tokens": 1},
    "narrow": {"hidden": 48, "intermediate": 16},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_every_option(backend, options):
    Adapted(backend, "fp8_block", "fp8_block", delta=True, **options).check()


@pytest.mark.sanitize
@pytest.mark.parametrize("tokens", [1, 7, 150])
@pytest.mark.parametrize("pair", SOME_PAIRS, ids="-".join)
def test_every_tactic(gpu_backend, pair, tokens):
    options = {"delta": True, "bias": True, "expert_map": [3, -1, 0, 2, 1]}
    call = Adapted(gpu_backend, *pair, tokens=tokens, **options)
    expected = call.expected()
    for tactic in call.layer.tactics(tokens, 2):
        call.layer.force_tactic(tactic)
        expected.check(call(h_out=call.empty_h()))


def test_an_adaptive_layer_in_both_formats(backend):
    large = fewest_large(mf.MoE(**random_layer(backend, "mxfp4", "adaptive")))
    call = Adapted(backend, "mxfp4", "adaptive", tokens=large + 9, slice_tokens=large)
    passes = call.layer.plan(large + 9, 2).passes
    assert [each.act_format for each in passes] == ["fp8_token", "bf16"]
    call.check()


def test_a_delta_with_quantised_x(backend):
    call = Adapted(backend, "fp8_block", "fp8_block", ranks=[], delta=True)
    call.lora.adapter_ids = None
    x = mf.quantize_activations(call.x, "fp8_block")
    call.expected().check(call.layer(x, call.routes, w1_delta=call.lora.w1_delta))


def test_without_the_last_sum(backend):
    call = Adapted(backend, slice_tokens=8)
    outputs, weights, rows = call(finalize=False)
    call.expected().check((weights[..., None] * outputs[rows.view_as(weights).long()]).sum(1))


def test_a_token_has_the_same_bits_in_every_batch(backend):
    call = Adapted(backend, "fp8_block", "fp8_block", tokens=200, batch_invariant=True)
    whole = call()
    for rows in (slice(0, 1), slice(3, 4), slice(5, 14)):
        routes = mf.Routes(*(each[rows] for each in call.routes))
        assert same_bits(call.layer(call.x[rows], routes, adapter_ids=call.ids[rows]), whole[rows])


def test_a_call_without_adapters_is_unchanged(backend):
    call = Adapted(backend, "fp8_block", "fp8_block")
    plain = mf.MoE(**call.arguments)
    size = plain.workspace_size(len(call.x), 2)
    workspace = poisoned(size, torch.uint8, backend.device)
    assert same_bits(call(adapter_ids=None, workspace=workspace), plain(call.x, call.routes))
    with pytest.raises(ValueError, match="workspace has"):
        call(workspace=workspace)
    call.layer.release_adapters()
    assert (call.layer.adapters, call.layer.workspace_size(len(call.x), 2)) == (None, size)
    with pytest.raises(ValueError, match="has no adapters"):
        call()


def test_the_default_passes_keep_the_workspace_under_4_gb(call):
    call.layer.reserve_adapters(3, 128)
    assert 3e9 < call.layer.workspace_size(10**8, 32) < 4e9


def test_a_graph_follows_ids_and_swapped_adapters(gpu_backend):
    call = Adapted(gpu_backend, "fp8_block", "fp8_block")
    graph = Captured(call)
    call.ids.copy_(call.ids.roll(1))
    call.lora.adapters.reverse()
    call.lora.load(call.layer)
    call.expected().check(graph.replay())


def test_an_id_out_of_range(call):
    none = call(adapter_ids=torch.full_like(call.ids, -1))
    for bad in (3, -2):
        ids = torch.full_like(call.ids, bad)
        if ids.is_cuda:
            assert same_bits(call(adapter_ids=ids), none)
        else:
            with pytest.raises(ValueError, match=f"adapter_ids holds {bad} .* from -1 to 2"):
                call(adapter_ids=ids)


def test_reserving_keeps_what_was_loaded(call):
    layer, before = call.layer, call.layer.adapters
    shapes = [(3, 4, 32, 64), (3, 4, 64, 32), (3, 4, 16, 32), (3, 4, 64, 16)]
    assert [each.shape for each in before] == shapes
    layer.reserve_adapters(1, 8)
    assert layer.adapters is before
    with torch.inference_mode():
        layer.reserve_adapters(5, (1, 33))
    assert layer.adapters.w2_b.shape == (5, 4, 64, 48)
    layer.load_adapter(4, **call.lora.adapters[0])
    call.expected().check(call(adapter_ids=torch.where(call.ids == 0, 4, call.ids)))


def test_loading_leaves_nothing_of_the_adapter_before(call):
    call.layer.load_adapter(0, **call.lora.adapters[2])
    assert all(torch.equal(each[0], each[2]) for each in call.layer.adapters)


def test_adapters_move_with_their_rows(best):
    call = Adapted(best, "mxfp4", expert_map=range(4))
    before = call()
    call.layer.bind(call.layer.expert_tensors())
    for rows in call.layer.expert_tensors().values():
        rows.copy_(rows.flip(0))
    call.layer.expert_map.copy_(call.layer.expert_map.flip(0))
    assert same_bits(call(), before)
    with pytest.raises(NotImplementedError, match=r"adapter0\.w1_a"):
        call.layer.bind({name: rows.clone() for name, rows in call.layer.expert_tensors().items()})


@pytest.mark.gpu
def test_a_block_takes_its_adapters_along(samples):
    block = mf.load_block(samples.path("granitemoe-bf16"))
    block.experts.reserve_adapters(2, 8)
    for each in block.experts.adapters:
        each.normal_(std=0.3, generator=torch.Generator().manual_seed(0))
    x, routes = random_input(block.experts, 5)
    ids = torch.ones(5, dtype=torch.int32)
    before = block.experts(x, routes, adapter_ids=ids)
    there = x.cuda(), mf.Routes(*(each.cuda() for each in routes))
    assert relative_error(block.cuda().experts(*there, adapter_ids=ids.cuda()).cpu(), before) < 0.02
    assert same_bits(block.cpu().experts(x, routes, adapter_ids=ids), before)
    assert not same_bits(block.experts(x, routes), before)


def test_batched_and_strided_inputs(best):
    call = Adapted(best, tokens=6, delta=True)
    x, delta = call.x.unflatten(0, (2, 3)), call.lora.w1_delta.unflatten(0, (2, 3))
    ids, delta = call.ids.view(2, 3).T.contiguous().T, delta.mT.contiguous().mT
    assert same_bits(call.layer(x, call.routes, adapter_ids=ids, w1_delta=delta)[1], call()[3:])
    for options in ({"adapter_ids": ids.T}, {"w1_delta": delta.transpose(0, 1)}):
        with pytest.raises(ValueError, match="leading dimensions"):
            call.layer(x, call.routes, **options)


@pytest.mark.parametrize("compiler", ["aot_eager", "export"])
def test_a_traced_call_follows_its_inputs_and_adapters(best, compiler):
    call = Adapted(best, hidden=32, intermediate=16, tokens=5, delta=True)

    class Model(torch.nn.Module):
        def forward(self, ids, delta, h):
            return call(adapter_ids=ids, w1_delta=delta, h_out=h), call(adapter_ids=ids)

    inputs = call.ids.clone(), call.lora.w1_delta.clone(), call.empty_h()
    torch.compiler.reset()
    if compiler == "export":
        traced = torch.export.export(Model(), inputs).module()
    else:
        traced = torch.compile(Model(), fullgraph=True, backend=compiler)
    traced(*inputs)
    call.layer.load_adapter(0, **call.lora.adapters[1])
    inputs, h = (call.ids.roll(1), -call.lora.w1_delta), [call.empty_h(), call.empty_h()]
    assert all(map(same_bits, traced(*inputs, h[0]), Model()(*inputs, h[1])))
    assert same_bits(*h)


def test_gradients_and_copies_are_refused(call):
    delta = call.x.new_zeros(6, 2, 64, requires_grad=True)
    with pytest.raises(NotImplementedError, match="no backward"):
        call(w1_delta=delta).sum().backward()
    a, b = call.lora.adapters[0]["w1"]
    call.layer.load_adapter(0, w1=(a, b.requires_grad_()))
    with pytest.raises(NotImplementedError, match="no backward"):
        call().sum().backward()
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(call.layer)


def test_bad_arguments_change_nothing(call):
    layer, before, h = call.layer, call(), call.empty_h()
    (a, b), delta = call.lora.adapters[1]["w1"], call.x.new_zeros(6, 2, 64)
    wide = a.new_zeros(4, 17, 32), a.new_zeros(4, 64, 17)
    for error, text, action in [
        (ValueError, "count is -1", lambda: layer.reserve_adapters(-1, 8)),
        (ValueError, "rank is 129", lambda: layer.reserve_adapters(1, 129)),
        (ValueError, "or a pair", lambda: layer.reserve_adapters(1, (8, 8, 8))),
        (TypeError, "rank must be an int", lambda: layer.reserve_adapters(1, 8.0)),
        (ValueError, "index is 3, but 3", lambda: layer.load_adapter(3)),
        (ValueError, "index is -1", lambda: layer.load_adapter(-1)),
        (ValueError, "scale is nan", lambda: layer.load_adapter(0, scale=float("nan"))),
        (TypeError, "w1 must be a pair", lambda: layer.load_adapter(0, a)),
        (TypeError, "w1 must be a pair", lambda: layer.load_adapter(0, (a.int(), b))),
        (ValueError, "w1 is on meta", lambda: layer.load_adapter(0, (a.to("meta"), b))),
        (ValueError, r"must be \[4, rank, 64\]", lambda: layer.load_adapter(0, (b, a))),
        (ValueError, r"must be \[4, rank, 64\]", lambda: layer.load_adapter(0, (a[:1], b[:1]))),
        (ValueError, "w2 has rank 17, but 16", lambda: layer.load_adapter(0, (a, b), wide)),
        (TypeError, "adapter_ids must be", lambda: call(adapter_ids=[0] * 6)),
        (TypeError, "adapter_ids has dtype int64", lambda: call(adapter_ids=call.ids.long())),
        (ValueError, "adapter_ids has 5 elements", lambda: call(adapter_ids=call.ids[1:])),
        (TypeError, "w1_delta has dtype float32", lambda: call(w1_delta=delta.float())),
        (ValueError, r"must be \[6, 2, 64\]", lambda: call(w1_delta=delta.transpose(0, 1))),
        (ValueError, r"h_out has shape \[11, 32\]", lambda: call(h_out=h[1:])),
        (ValueError, "h_out is strided", lambda: call(h_out=h.T.contiguous().T)),
        (ValueError, "h_out overlaps x", lambda: call(h_out=call.x.view(12, 32))),
    ]:
        with pytest.raises(error, match=text):
            action()
    assert same_bits(call(), before)


def test_calls_that_the_layer_is_not_ready_for(best):
    call = Adapted(best, "fp8_block", "fp8_block", delta=True)
    with pytest.raises(ValueError, match="x is quantised, but adapter_ids"):
        call.layer(mf.quantize_activations(call.x, "fp8_block"), call.routes, adapter_ids=call.ids)
    call.layer = mf.MoE(**call.arguments)
    with pytest.raises(ValueError, match="w1_delta is given, but the layer is not set up"):
        call(adapter_ids=None)
    call.layer.reserve_adapters(0, 0)
    with pytest.raises(ValueError, match="adapter_ids is given, but the layer has no adapters"):
        call()


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize("pair", SOME_PAIRS, ids="-".join)
def test_the_bounds_catch_a_dropped_or_misplaced_adapter(pair, on_gpu):
    call = Adapted(find_backend("reference"), *pair, ranks=[(16, 16)] * 2)
    expected, tensors = call.expected(on_gpu), call.layer.adapters
    assert (expected.errors(call()).share <= 1).float().mean() > 0.5
    for wrong in (-1, 1):
        ids = call.ids.index_fill(0, torch.tensor([3]), wrong)
        assert expected.errors(call(adapter_ids=ids)).share[3] > 1
    for tensor in tensors:
        right = tensor.clone()
        for wrong in (right.roll(1, 1), right.roll(1, 2), right * 0.8):
            tensor.copy_(wrong)
            assert (expected.errors(call()).share[call.ids >= 0] > 1).float().mean() > 0.7
        tensor.copy_(right)
