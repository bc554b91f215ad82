"""The comparison that the layer's tests rest on, given results that are wrong on purpose."""

import math
from dataclasses import replace

import pytest
import torch

import moefuse as mf
from conftest import find_backend
from layers import FAST_PAIRS, PAIRS, random_input, random_layer
from oracle import Expected

# Every activation format, and the fast mode, whose sums are the coarsest.
EACH_ACT_FORMAT = [
    ("bf16", "bf16"),
    ("fp8_tensor", "fp8_tensor"),
    ("fp8_channel", "fp8_token"),
    ("fp8_block", "fp8_block"),
    ("mxfp8", "mxfp8"),
    ("nvfp4", "nvfp4"),
    ("mxfp4", "mxfp4"),
    FAST_PAIRS[1],
]
TOKENS = 160


class Call:
    """A right call. Each fault gives its result with one part scaled by `factor`."""

    def __init__(self, device, pair, **options):
        self.arguments = random_layer(find_backend(mf.backends(device)[0]), *pair, **options)
        self.layer = mf.MoE(**self.arguments)
        self.x, routes = random_input(self.layer, TOKENS)
        self.routes = mf.Routes(routes.ids, routes.weights / 4 + 0.5)
        self.result = self.layer(self.x, self.routes)

    def expected(self, on_gpu=None):
        expected = Expected(self.arguments, self.x, self.routes, on_gpu)
        expected.check(self.result)
        return expected

    def _with_weights(self, factors):
        return self.layer(self.x, mf.Routes(self.routes.ids, self.routes.weights * factors))

    def everything(self, factor):
        return self._with_weights(factor)

    def one_expert(self, factor):
        return self._with_weights(torch.where(self.routes.ids == 2, factor, 1))

    def one_slot(self, factor):
        return self._with_weights(self.routes.weights.new_tensor([1, factor]))

    def one_column_block(self, factor):
        result = self.result.float()
        result[:, 48:64] *= factor
        return result.bfloat16()

    def one_row(self, factor):
        result = self.result.float()
        result[57] *= factor
        return result.bfloat16()


FAULTS = [Call.everything, Call.one_expert, Call.one_slot, Call.one_column_block]


def missed(call, expected, faults):
    return [
        (fault.__name__, factor)
        for fault in faults
        for factor in (0.97, 1.03)
        if expected.mismatch(fault(call, factor)) is None
    ]


@pytest.mark.parametrize("pair", EACH_ACT_FORMAT, ids="-".join)
def test_a_scale_that_is_off_by_three_percent(device, pair):
    call = Call(device, pair)
    assert missed(call, call.expected(), FAULTS) == []


@pytest.mark.parametrize("pair", [*EACH_ACT_FORMAT[:-1], FAST_PAIRS[0]], ids="-".join)
def test_the_wider_bounds_of_a_gpu_catch_it_too(pair):
    call = Call("cpu", pair)
    assert missed(call, call.expected(on_gpu=True), FAULTS) == []


@pytest.mark.parametrize("pair", EACH_ACT_FORMAT, ids="-".join)
def test_nine_rows_in_ten_are_held_to_three_percent_each(pair):
    """The others have a step of that size to take. A GPU's FP8 sums allow more."""
    call = Call("cpu", pair)
    shares = call.expected().errors(call.everything(1.03)).share
    assert (shares > 1).float().mean() > 0.9


@pytest.mark.parametrize("factor", [1.02, math.nan])
def test_the_wrong_row_is_named(device, factor):
    call = Call(device, ("bf16", "bf16"))
    assert "first [57]" in call.expected().mismatch(call.one_row(factor))


@pytest.mark.parametrize("format", ["fp8_tensor", "nvfp4"])
@pytest.mark.parametrize("matrix", ["w1", "w2"])
def test_a_wrong_tensor_scale_of_one_expert(device, format, matrix):
    call = Call(device, (format, format))
    weights = call.arguments[matrix]
    scales = weights.tensor_scale * weights.tensor_scale.new_tensor([1, 1, 1, 1.04])
    wrong = mf.MoE(**call.arguments | {matrix: replace(weights, tensor_scale=scales)})
    assert call.expected().mismatch(wrong(call.x, call.routes))


@pytest.mark.parametrize("pair", [pair for pair in PAIRS if pair[1] != "bf16"], ids="-".join)
def test_activations_left_unquantised(device, pair):
    call = Call(device, pair)
    wrong = mf.MoE(**call.arguments | {"act_format": "bf16"})
    assert call.expected().mismatch(wrong(call.x, call.routes))


def test_the_bounds_of_two_layers_add_up(device):
    first = Call(device, ("fp8_block", "fp8_block"))
    second = Call(device, ("mxfp4", "bf16"), intermediate=64)
    total = first.expected() + second.expected()
    total.check(first.result.float() + second.result)
    assert total.mismatch(first.result.float() + second.everything(1.08))
    assert total.mismatch(first.everything(1.08).float() + second.result)
