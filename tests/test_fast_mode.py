"""Four-bit weights on the FP8 tensor cores: what is exact, what is refused and what is rounded."""

import dataclasses

import pytest
import torch

import moefuse as mf
from conftest import find_backend
from layers import FAST_PAIRS, check_every_tactic, fewest_large, random_input, random_layer
from oracle import Expected

REFUSAL = r"w2.scale of expert 1 gives weights that FP8 cannot hold.*allow_requantize=True"


def with_scales(weights, scales):
    return dataclasses.replace(weights, scale=scales)


def exact_layer(backend, format):
    """Scales are powers of two, which FP8 holds exactly."""
    arguments = random_layer(backend, format, "fp8_token") | {"allow_requantize": False}
    for name in ("w1", "w2") if format != "mxfp4" else ():
        scale = arguments[name].scale
        arguments[name] = with_scales(
            arguments[name], scale.float().log2().round().exp2().to(scale)
        )
    return arguments


def spoiled(weights):
    """Expert 1 gets one scale that is too small, or that has too many bits."""
    scale = weights.scale.clone()
    scale.view(torch.uint8)[1, 5, 0] += 256 - 40 if weights.format == "mxfp4" else 7
    return with_scales(weights, scale)


@pytest.mark.parametrize("format", [format for format, _ in FAST_PAIRS])
@pytest.mark.parametrize("act_format", ["fp8_token", "adaptive"])
def test_weights_are_rounded_only_with_permission(gpu_backend, format, act_format):
    arguments = exact_layer(gpu_backend, format) | {"act_format": act_format}
    inexact = arguments | {"w2": spoiled(arguments["w2"])}
    with pytest.raises(NotImplementedError, match=REFUSAL):
        mf.MoE(**inexact)

    layer = mf.MoE(**arguments)
    with pytest.raises(NotImplementedError, match=REFUSAL):
        layer.load_weights(inexact["w1"], inexact["w2"])
    allowed = mf.MoE(**inexact | {"allow_requantize": True})
    for tokens in [3, fewest_large(layer)] if act_format == "adaptive" else [70]:
        x, routes = random_input(layer, tokens)
        check_every_tactic(layer, arguments, x, routes)
        check_every_tactic(allowed, inexact, x, routes)


@pytest.mark.parametrize("format", [format for format, _ in FAST_PAIRS])
def test_the_cpu_rounds_no_weight_and_so_refuses_none(format):
    arguments = exact_layer(find_backend(mf.backends("cpu")[0]), format)
    arguments["w2"] = spoiled(arguments["w2"])
    layer = mf.MoE(**arguments)
    x, routes = random_input(layer, 9)
    Expected(arguments, x, routes).check(layer(x, routes))


@pytest.mark.parametrize("act_format", ["bf16", "fp8_token"])
def test_the_scale_of_a_block_of_zeros_does_not_count(backend, act_format):
    arguments = random_layer(backend, "mxfp4", act_format)
    for name in ("w1", "w2"):
        arguments[name].data[:, :2, :16] = 0x80
        arguments[name].scale[:, 0, 0], arguments[name].scale[:, 1, 0] = 0, 240
    layer = mf.MoE(**arguments)
    check_every_tactic(layer, arguments, *random_input(layer, 70))
