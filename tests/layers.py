"""Random layers and inputs. Codes and scales are drawn directly, so no quantiser is involved."""

import dataclasses
import math

import torch

import moefuse as mf
from oracle import GATED, Expected

# After "int4" comes the group size, and "z" for zero points.
INT4_FORMATS = ["int4/32", "int4/32z", "int4/64", "int4/64z", "int4/128", "int4/128z"]
FP8_FORMATS = ["fp8_tensor", "fp8_channel", "fp8_block", "mxfp8"]
FORMATS = ["bf16", *FP8_FORMATS, "nvfp4", "mxfp4", "mxint4", "int4/64z"]
QUANTIZED_PAIRS = [
    ("fp8_tensor", "fp8_tensor"),
    ("fp8_tensor", "fp8_token"),
    ("fp8_channel", "fp8_token"),
    ("fp8_block", "fp8_block"),
    ("mxfp8", "mxfp8"),
    ("nvfp4", "nvfp4"),
    ("mxfp4", "mxfp8"),
    ("mxfp4", "mxfp4"),
]
PAIRS = [(format, "bf16") for format in FORMATS] + QUANTIZED_PAIRS
# One of each kind of kernel.
SOME_PAIRS = [("bf16", "bf16"), ("mxfp4", "bf16"), ("fp8_block", "fp8_block"), ("nvfp4", "nvfp4")]

STATIC_SCALES = {"fp8_tensor": (0.0123, 0.077), "nvfp4": (0.0021, 0.013)}


def group_of(format):
    """What H and I must be multiples of."""
    if format.startswith("int4"):
        return int(format[5:].rstrip("z"))
    return 32 if format.startswith("mx") else 16


class Random:
    def __init__(self, device, seed):
        self.options = {"device": device, "generator": torch.Generator(device).manual_seed(seed)}

    def normal(self, *shape):
        return torch.randn(shape, **self.options)

    def uniform(self, *shape):
        return torch.rand(shape, **self.options)

    def integers(self, low, high, *shape, dtype=torch.uint8):
        return torch.randint(low, high, shape, dtype=dtype, **self.options)

    def around(self, middle, *shape):
        """Within a factor of two of `middle`."""
        return middle * torch.exp2(2 * self.uniform(*shape) - 1)


def random_weights(format, shape, random):
    """Values of about 1 / sqrt(columns), whose scales differ from block to block."""
    experts, rows, columns = shape
    size = columns**-0.5
    if format == "bf16":
        return random.normal(*shape).mul_(size).bfloat16()
    blocks = (experts, rows, columns // group_of(format))

    def exponents(middle):
        power = 127 + round(math.log2(middle))
        return random.integers(power - 1, power + 2, *blocks)

    if format in FP8_FORMATS:
        data = random.normal(*shape).mul_(64).clamp_(-448, 448).to(torch.float8_e4m3fn)
        size /= 64
        if format == "fp8_tensor":
            return mf.QuantizedTensor(format, data, tensor_scale=random.around(size, experts))
        if format == "mxfp8":
            return mf.QuantizedTensor(format, data, exponents(size))
        grid = (rows, 1) if format == "fp8_channel" else (-(-rows // 128), -(-columns // 128))
        return mf.QuantizedTensor(format, data, random.around(size, experts, *grid))

    data = random.integers(0, 256, experts, rows, columns // 2)
    if format == "mxfp4":
        return mf.QuantizedTensor(format, data, exponents(size / 4))
    if format == "nvfp4":
        scale = random.around(128, *blocks).to(torch.float8_e4m3fn)
        multiplier = random.around(size / 512, experts)
        return mf.QuantizedTensor(format, data, scale, tensor_scale=multiplier)
    zero_point = random.integers(-8, 8, *blocks, dtype=torch.int8) if "z" in format else None
    scale = random.around(size / 7, *blocks).bfloat16()
    return mf.QuantizedTensor(format.split("/")[0], data, scale, zero_point=zero_point)


def random_layer(
    backend,
    format="bf16",
    act_format="bf16",
    *,
    experts=4,
    hidden=256,
    intermediate=128,
    bias=False,
    paired=False,
    w2_format=None,
    seed=0,
    **options,
):
    """Arguments for MoE. `experts` counts those stored; sizes round up to the format's group."""
    random = Random(backend.device, seed)
    group = max(group_of(format), group_of(w2_format or format))
    hidden, intermediate = (-(-size // group) * group for size in (hidden, intermediate))
    activation = options.get("activation", "swiglu")
    rows = intermediate * (2 if getattr(activation, "name", activation) in GATED else 1)
    if paired:
        w1 = tuple(random_weights(format, (experts, rows // 2, hidden), random) for _ in range(2))
    else:
        w1 = random_weights(format, (experts, rows, hidden), random)
    w2 = random_weights(w2_format or format, (experts, hidden, intermediate), random)
    arguments = {"w1": w1, "w2": w2, "act_format": act_format, "backend": backend.name}
    if bias:
        arguments["w1_bias"] = random.normal(experts, rows).bfloat16() / 2
        arguments["w2_bias"] = random.normal(experts, hidden) / 2
    if act_format in STATIC_SCALES:
        arguments["x_scale"], arguments["h_scale"] = STATIC_SCALES[act_format]
    return arguments | options


def random_input(layer, tokens, top_k=2, seed=1):
    """x, and routes that favour the last experts."""
    random = Random(layer.device, seed)
    x = random.normal(tokens, layer.hidden_size).bfloat16()
    favour = torch.linspace(0, 0.5, layer.num_experts, device=layer.device)
    ids = (random.uniform(tokens, layer.num_experts) + favour).topk(top_k).indices.int()
    return x, mf.Routes(ids, random.uniform(tokens, top_k) + 0.25)


def poisoned(shape, dtype, device):
    """Every byte is 0xFF, which is NaN in every float type."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    tensor.view(torch.uint8).fill_(255)
    return tensor


def run_poisoned(layer, x, routing):
    top_k = routing.ids.shape[-1] if isinstance(routing, mf.Routes) else None
    size = layer.workspace_size(x.shape[:-1].numel(), top_k)
    dtype = x.dtype if isinstance(x, torch.Tensor) else torch.bfloat16
    out = poisoned(x.shape, dtype, layer.device)
    return layer(x, routing, out=out, workspace=poisoned(size, torch.uint8, layer.device))


def check_layer(arguments, tokens=19, top_k=2):
    layer = mf.MoE(**arguments)
    x, routes = random_input(layer, tokens, top_k)
    Expected(arguments, x, routes).check(run_poisoned(layer, x, routes))


def check_every_tactic(layer, arguments, x, routes):
    """Reports all the tactics that fail, not only the first."""
    expected = Expected(arguments, x, routes)
    tactics = layer.tactics(*routes.ids.shape)
    assert tactics
    failures = []
    for tactic in tactics:
        layer.force_tactic(tactic)
        if mismatch := expected.mismatch(run_poisoned(layer, x, routes)):
            failures.append(f"{len(x)} tokens, {tuple(tactic)}: {mismatch}")
    layer.force_tactic(None)
    assert not failures, "\n".join([f"{len(failures)} of {len(tactics)} tactics fail", *failures])


class Captured:
    """A CUDA graph of `call`, which returns one tensor."""

    def __init__(self, call):
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.out = call()

    def replay(self):
        self.out.view(torch.uint8).fill_(255)
        self.graph.replay()
        return self.out


def same_bits(one, other):
    return torch.equal(one.contiguous().view(torch.uint8), other.contiguous().view(torch.uint8))


def map_parts(weights, change):
    """`weights`, with `change` applied to its data and to each of its scales."""
    if isinstance(weights, torch.Tensor):
        return change(weights)
    names = ["data", "scale", "tensor_scale", "zero_point"]
    parts = {name: change(part) for name in names if (part := getattr(weights, name)) is not None}
    return dataclasses.replace(weights, **parts)


def map_weights(arguments, change):
    return arguments | {name: map_parts(w, change) for name, w in weights_of(arguments).items()}


def weights_of(arguments):
    return {
        name: arguments[name] for name in ("w1", "w2", "w1_bias", "w2_bias") if name in arguments
    }


def select_experts(arguments, experts):
    return map_weights(arguments, lambda part: part[experts])


def guarded(tensor, offset=256):
    """A copy of `tensor` with 0xFF on both sides, and the buffer that holds it."""
    buffer = poisoned(offset + tensor.nbytes + 4096, torch.uint8, tensor.device)
    inside = buffer[offset : offset + tensor.nbytes]
    inside.copy_(tensor.contiguous().view(torch.uint8).flatten())
    return inside.view(tensor.dtype).view(tensor.shape), buffer
