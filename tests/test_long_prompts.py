"""The paths that the wgmma kernel takes only when experts have many rows."""

from dataclasses import replace

import pytest
import torch

import moefuse as mf
from layers import (
    FAST_PAIRS,
    check_every_tactic,
    random_input,
    random_layer,
    run_poisoned,
    same_bits,
)
from moefuse._plain import ACTIVATIONS

pytestmark = pytest.mark.gpu

FP8_PAIRS = [("fp8_tensor", "fp8_tensor"), ("fp8_channel", "fp8_token"), ("fp8_block", "fp8_block")]
PAIRS = [("bf16", "bf16"), ("mxfp8", "bf16"), ("nvfp4", "nvfp4"), FAST_PAIRS[0], *FP8_PAIRS]


def check_against_short_calls(arguments, tokens, top_k=2):
    """Each tactic must be right, and give the bits that calls of 24 tokens give."""
    layer = mf.MoE(**arguments, batch_invariant=True)
    x, routes = random_input(layer, tokens, top_k)
    check_every_tactic(layer, arguments, x, routes)
    short = mf.MoE(**arguments, batch_invariant=True, slice_tokens=24)(x, routes)
    for tactic in layer.tactics(tokens, top_k):
        layer.force_tactic(tactic)
        assert same_bits(layer(x, routes), short), tactic


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("pair", FP8_PAIRS, ids="-".join)
def test_wide_fp8_tiles_with_every_activation(hopper, pair, activation):
    index = ACTIVATIONS.index(activation)
    options = {"bias": index % 2 == 1, "weight_on_input": index % 3 == 1}
    arguments = random_layer(
        hopper, *pair, hidden=400, intermediate=384, activation=activation, **options
    )
    check_against_short_calls(arguments, 450)


@pytest.mark.parametrize("matrix", ["w1", "w2"])
def test_fp8_blocks_that_start_between_multiples_of_128_rows(hopper, matrix):
    arguments = random_layer(hopper, "fp8_block", "fp8_block", hidden=256, intermediate=128)
    scale = arguments[matrix].scale
    scale = torch.cat([scale, 3 * scale[:, :1]], 1)
    arguments[matrix] = replace(arguments[matrix], scale=scale, block_offset=(32, 0))
    check_against_short_calls(arguments, 500)


@pytest.mark.parametrize("intermediate", [64, 256, 384])
@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
def test_a_short_second_gemm_that_keeps_its_input(hopper, pair, intermediate):
    """With this many tiles, a task is a run of blocks."""
    arguments = random_layer(
        hopper, *pair, experts=24, hidden=7200, intermediate=intermediate, bias=intermediate == 64
    )
    check_against_short_calls(arguments, 1500, 8)


@pytest.mark.parametrize("options", [{}, {"weight_on_input": True, "num_experts": 4}], ids=str)
@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
def test_x_is_spread_for_many_weight_rows(hopper, pair, options):
    arguments = random_layer(hopper, *pair, experts=3, hidden=4224, intermediate=2560, **options)
    check_against_short_calls(arguments, 600)


@pytest.mark.parametrize("experts", [3, 70])
@pytest.mark.parametrize("pair", [PAIRS[0], ("mxfp4", "bf16"), FP8_PAIRS[2]], ids="-".join)
def test_the_second_gemm_never_overtakes_the_first(hopper, pair, experts):
    """GEMM1's tasks are long and leave multiprocessors idle, and h is NaN until it is written."""
    arguments = random_layer(hopper, *pair, experts=experts, hidden=4096, intermediate=256)
    layer = mf.MoE(**arguments)
    x, routes = random_input(layer, 40 * experts, 2)
    check_every_tactic(layer, arguments, x, routes)
    first = run_poisoned(layer, x, routes)
    assert all(same_bits(run_poisoned(layer, x, routes), first) for _ in range(20))
