"""What the FP8 tensor cores' accumulators lose in a long dot product. `pytest -s` prints it.

Nothing else rounds. W1 copies x into h, FP8 holds x and W2 exactly, and W2's bias takes the exact
sum away again, so that BF16 rounds only what is left.
"""

import pytest
import torch

import moefuse as mf
from conftest import Backend
from moefuse.fuzz._layers import Random

EXPERTS, HIDDEN, COPIES = 4, 1024, 64
# The products that one instruction adds.
STEP = 32
# For each kind of input: the mean and deviation of x, the share of negative weights, and how many
# of x's columns hold 448.
KINDS = {
    "mixed": (0, 64, 0.5, 0),
    "outliers": (0, 4, 0.5, 4),
    "mean": (32, 64, 0.4, 0),
    "positive": (256, 64, 0, 0),
}


def draw(kind, depth, device):
    """A token for each expert, and mxfp4's values for W2."""
    mean, deviation, negative, outliers = KINDS[kind]
    random = Random(device, depth)
    x = (mean + deviation * random.normal(EXPERTS, HIDDEN)).clamp(-448 * (negative > 0), 448)
    x[:, : 1 + outliers] = 448  # The first makes each row's scale 1, and W2 ignores it.
    shape = (EXPERTS, HIDDEN, depth)
    w2 = random.normal(*shape).abs() * torch.where(random.uniform(*shape) < negative, -1, 1)
    w2[..., ::HIDDEN] = 0
    return x.to(torch.float8_e4m3fn).float(), mf.quantize(w2, "mxfp4").dequantize()


def held_exactly(values, format):
    if format == "mxfp4":
        weights = mf.quantize(values, format)
    else:
        scale = torch.ones_like(values[..., :1])
        weights = mf.QuantizedTensor(format, values.to(torch.float8_e4m3fn), scale)
    assert torch.equal(weights.dequantize(), values)
    return weights


def truncated_sum(terms, bits):
    """Each step keeps `bits` bits from its largest addend's first on, and as many of its result."""

    def cut(values, largest):
        unit = torch.exp2(torch.frexp(largest).exponent.double() - bits)
        return (values / unit).trunc() * unit

    total = torch.zeros_like(terms[..., :1])
    for step in terms.split(STEP, -1):
        addends = torch.cat([total, step], -1)
        total = cut(addends, addends.abs().amax(-1, True)).sum(-1, True)
        total = cut(total, total)
    return total[..., 0]


def measure(backend, format, kind, depth):
    """The relative L2 error of each kernel's first tactic, and a function for a model's."""
    x, w2 = draw(kind, depth, backend.device)
    w1 = torch.eye(HIDDEN, device=backend.device).repeat(EXPERTS, depth // HIDDEN, 1)
    terms = w2.double() * x.repeat(1, depth // HIDDEN)[:, None]
    exact = terms.sum(-1)
    bias = -exact.bfloat16().float()
    weights = (held_exactly(each, format) for each in (w1, w2))
    options = {"activation": "identity", "act_format": "fp8_token", "backend": backend.name}
    layer = mf.MoE(*weights, w2_bias=bias, **options)
    ids = torch.arange(EXPERTS, device=backend.device).repeat(COPIES if x.is_cuda else 1)
    routes = mf.Routes(ids[:, None].int(), torch.ones_like(x[ids, :1]))

    def error(sums):
        return ((sums - exact).square().mean() / exact.square().mean()).sqrt().item()

    errors = {}
    for kernel, tactic in {each.kernel: each for each in layer.tactics(len(ids), 1)[::-1]}.items():
        layer.force_tactic(tactic)
        errors[kernel] = error(layer(x[ids], routes).double().view(-1, *exact.shape) - bias)
    return errors, lambda bits: error(truncated_sum(terms, bits))


@pytest.mark.parametrize("kind", KINDS)
def test_the_measurement_sees_only_the_accumulator(kind):
    cpu = torch.device("cpu")
    errors, model = measure(Backend(mf.backends(cpu)[0], cpu), "mxfp4", kind, HIDDEN)
    assert model(40) == 0
    assert errors["host"] < 2**-17 and errors["host"] < model(14) / 10 < model(13) / 15


@pytest.mark.parametrize("depth", [2048, 7168, 14336])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("format", ["mxfp4", "fp8_channel"])
@pytest.mark.gpu
def test_the_accumulators_keep_more_than_13_bits(hopper, format, kind, depth):
    """The model's order of terms need not be the kernel's, so the bound gives away a bit."""
    errors, model = measure(hopper, format, kind, depth)
    print(
        f"\n{format} {kind} {depth}: wgmma {errors['wgmma']:.3%}; "
        f"a model of 14 bits {model(14):.3%}, of 13 {model(13):.3%}"
    )
    assert errors["wgmma"] < model(13)
