"""The router's GEMM and the shared expert, inside the layer's one call."""

import pytest
import torch

import moefuse as mf
from layers import PAIRS, SOME_PAIRS, Captured, random_layer, same_bits, select_experts
from moefuse.fuzz._buffers import poisoned
from moefuse.fuzz._layers import Random, random_arguments
from oracle import Expected

FLOATS = [torch.bfloat16, torch.float16, torch.float32]
some_pairs = pytest.mark.parametrize("pair", SOME_PAIRS, ids="-".join)


class Block:
    """A random block, and the bounds of its result."""

    def __init__(self, backend, pair, shared_pair=None, gated=True, width=192, **options):
        device, experts = backend.device, options.setdefault("experts", 8)
        self.random = Random(device, 5)
        router = options.pop("router", {"method": "renormalize", "top_k": 3})
        self.routed = random_layer(backend, *pair, **options)
        self.hidden = hidden = self.routed["w2"].shape[1]
        rows = options.get("num_experts", experts)
        weight = (self.random.normal(rows, hidden) / hidden**0.5).bfloat16()
        self.router = mf.Router(**router, weight=weight, logit_bias=self.random.normal(rows) / 4)
        sizes = {"experts": 1, "hidden": hidden, "intermediate": width}
        self.shared = random_arguments(device, *(shared_pair or pair), **sizes, bias=True, seed=3)
        self.gate = (self.random.normal(1, hidden) / hidden**0.5).bfloat16() if gated else None
        alone = select_experts(self.shared, 0)
        rounds = {"allow_requantize": alone.pop("allow_requantize", False)}
        shared = mf.SharedExpert(gate_weight=self.gate, **alone)
        self.layer = mf.MoE(**rounds | self.routed, router=self.router, shared=shared)

    def input(self, tokens, dtype=torch.bfloat16):
        return self.random.normal(tokens, self.hidden).to(dtype)

    def expected(self, x, routes=None):
        routes = routes or self.router(self.router.logits(x))
        gate = x.new_ones(len(x), 1, dtype=torch.float32)
        if self.gate is not None:
            gate = (x.double() @ self.gate.double().T).sigmoid().float()
        everyone = mf.Routes(torch.zeros_like(gate, dtype=torch.int32), gate)
        return Expected(self.routed, x, routes) + Expected(self.shared, x, everyone)

    def run(self, x, *routing, **options):
        workspace = poisoned(self.layer.workspace_size(len(x)), torch.uint8, x.device)
        out = poisoned(x.shape, x.dtype, x.device)
        return self.layer(x, *routing, out=out, workspace=workspace, **options)

    def check_every_tactic(self, x):
        expected = self.expected(x)
        for tactic in self.layer.tactics(len(x)):
            self.layer.force_tactic(tactic)
            y = self.run(x)
            assert expected.mismatch(y) is None, (len(x), tactic, expected.mismatch(y))
            assert same_bits(self.run(x, self.router.logits(x)), y), (len(x), tactic)
        self.layer.force_tactic(None)


@pytest.mark.parametrize("weight_dtype", FLOATS, ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_logits_keep_the_precision_of_both_sides(device, dtype, weight_dtype):
    random = Random(device, 0)
    shapes = [(1, 1, 16), (1, 384, 7168), (7, 130, 272), (13, 20, 1040), (70, 72, 528)]
    if device.type == "cuda":
        # A vector on one side, then rows that a cluster shares, then tiles of every width.
        shapes += [(1, 135, 2032), (1, 9, 2064), (1, 401, 4096), (1, 133, 8208), (601, 1, 4112)]
        shapes += [(3, 9, 4112), (8, 381, 7168), (15, 500, 4096), (64, 250, 4096), (61, 379, 4352)]
        shapes += [(260, 381, 976), (2000, 250, 976), (4000, 381, 976), (4000, 512, 528)]
        shapes += [(4000, 700, 528), (120, 1000, 4096), (128, 2048, 272)]
    for tokens, experts, depth in [*shapes, (4100, 200, 144)]:
        x = random.normal(tokens, depth).to(dtype)
        weight = random.normal(experts, depth).to(weight_dtype)
        bias = random.normal(experts).to(weight_dtype)
        got = mf.Router("softmax", 1, weight=weight, logit_bias=bias).logits(x)
        exact = x.double() @ weight.double().T + bias.double()
        assert got.dtype == torch.float32
        # Rounding one side to FP16 would err by 3e-4 of the root, and to two BF16 terms by 2e-5.
        error = (got - exact).square().mean().sqrt()
        assert error < (4e-6 if depth < 1000 else 1e-5) * depth**0.5, (tokens, experts, depth)


def test_the_last_bit_of_an_fp32_weight_decides_a_route(backend):
    arguments = random_layer(backend, experts=2)
    weight = torch.zeros(2, 256, device=backend.device)
    weight[:, 7] = torch.tensor([1.0, 1 + 2**-23])
    layer = mf.MoE(**arguments, router=mf.Router("renormalize", 1, weight=weight))
    x = torch.ones(3, 256, dtype=torch.bfloat16, device=backend.device)
    second = mf.Routes(torch.ones_like(x[:, :1]).int(), torch.ones_like(x[:, :1]))
    for tokens in (1, 3):
        routes = mf.Routes(second.ids[:tokens], second.weights[:tokens])
        assert same_bits(layer(x[:tokens]), layer(x[:tokens], routes))


@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
def test_every_format_as_routed_and_as_shared(backend, pair):
    blocks = [Block(backend, pair), Block(backend, ("bf16", "bf16"), pair, gated=False)]
    for block, tokens in zip(blocks, [(1, 3), (1, 37)], strict=True):
        for count in tokens:
            block.check_every_tactic(block.input(count))


@some_pairs
def test_long_prompts_in_slices(gpu_backend, pair):
    block = Block(gpu_backend, pair, slice_tokens=1500, hidden=512, width=2560)
    for tokens in (300, 3001):
        x = block.input(tokens)
        block.expected(x).check(block.run(x))


@pytest.mark.parametrize(
    "router",
    [
        {"method": "softmax", "top_k": 10},
        {"method": "deepseek_v3", "top_k": 8, "n_group": 8, "topk_group": 4, "scale": 2.5},
        {"method": "sigmoid", "top_k": 32},
    ],
    ids=lambda router: router["method"],
)
@pytest.mark.parametrize("experts", [64, 256, 384, 512, 640])
def test_routes_are_the_routers_own_on_a_rank_with_some_experts(backend, router, experts):
    options = {"num_experts": experts, "experts": 48, "expert_offset": 9, "intermediate": 32}
    block = Block(backend, ("mxfp4", "bf16"), router=router, hidden=96, **options)
    for tokens in (1, 2):
        block.check_every_tactic(block.input(tokens))


@some_pairs
@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
def test_wider_inputs_and_weights_on_the_input(backend, pair, dtype):
    block = Block(backend, pair, weight_on_input=True, slice_tokens=4, bias=True)
    for tokens in (1, 9):
        x = block.input(tokens, dtype)
        block.expected(x).check(block.run(x))


@some_pairs
@pytest.mark.parametrize("tokens", [1, 9])
def test_every_kind_of_routing_adds_the_shared_expert(backend, pair, tokens):
    block = Block(backend, pair, slice_tokens=4)
    x, other = block.input(tokens), block.input(tokens)
    routes = block.router(block.router.logits(other))
    expected = block.expected(x, routes)
    y = block.run(x, router_input=other)
    expected.check(y)
    assert same_bits(block.run(x, routes), y)
    assert same_bits(block.run(x, block.router.logits(other)), y)
    Expected(block.routed, x, routes).check(block.layer._without_shared()(x, routes))

    outputs, weights, rows = block.layer(x, router_input=other, finalize=False)
    assert weights.shape == (tokens, 4) and rows.unique().numel() == rows.numel()
    expected.check((weights[..., None] * outputs[rows.view_as(weights).long()]).sum(1))


def test_a_token_with_no_local_expert_gets_the_shared_one_alone(backend):
    block = Block(backend, ("mxfp4", "bf16"))
    x = block.input(1)
    nobody = mf.Routes(torch.full_like(x[:, :2], -1).int(), torch.ones_like(x[:, :2]))
    block.expected(x, nobody).check(block.run(x, nobody))


def test_the_router_may_see_more_columns_than_the_experts(backend):
    random = Random(backend.device, 1)
    router = mf.Router("softmax", 2, weight=random.normal(4, 400))
    layer = mf.MoE(**random_layer(backend), router=router)
    x, wide = random.normal(2, 3, 256).bfloat16(), random.normal(2, 3, 800)[..., ::2]
    assert same_bits(layer(x, router_input=wide), layer(x, router.logits(wide)))
    with pytest.raises(ValueError, match=r"x has rows of 256 .* weight has rows of 400"):
        layer(x)


def test_the_shared_expert_takes_the_layers_activation_unless_it_has_its_own(backend):
    activation = mf.Activation("swiglu", alpha=1.7, limit=0.5)
    options = {"activation": activation, "gate_up": "interleaved"}
    routed, alone = (random_layer(backend, experts=n, seed=n, **options) for n in (4, 1))
    x = Random(backend.device, 1).normal(5, 256).bfloat16()
    first = mf.Routes(torch.zeros_like(x[:, :1]).int(), torch.ones_like(x[:, :1]))
    for own in [{}, {"activation": "geglu", "gate_up": "up_first"}]:
        layer = mf.MoE(**routed, shared=mf.SharedExpert(alone["w1"][0], alone["w2"][0], **own))
        (Expected(routed, x, first) + Expected(alone | own, x, first)).check(layer(x, first))


@pytest.mark.parametrize("pair", SOME_PAIRS[1:3], ids="-".join)
def test_a_batch_invariant_block_gives_a_token_the_same_bits_in_any_batch(backend, pair):
    block = Block(backend, pair, batch_invariant=True, hidden=1024, experts=40, intermediate=32)
    x = block.input(4100 if backend.device.type == "cuda" else 40)
    whole = block.run(x)
    for tokens in (1, 12, 33):
        assert same_bits(block.run(x[-tokens:]), whole[-tokens:])


@some_pairs
@pytest.mark.parametrize("tokens", [1, 9, 300])
def test_a_captured_block_follows_its_input_and_the_routers_weight(gpu_backend, pair, tokens):
    block = Block(gpu_backend, pair)
    x = block.input(tokens)
    graph = Captured(lambda: block.layer(block.layer(x)))  # The layer's very first calls.
    x.copy_(block.input(tokens))
    block.router.weight.copy_(block.router.weight.flip(0))
    assert same_bits(graph.replay(), block.run(block.run(x)))


@pytest.mark.parametrize("tokens", [1, 16])
def test_two_streams_run_blocks_while_a_long_kernel_holds_the_gpu(gpu_backend, tokens):
    """The long kernel holds four multiprocessors in five, and ends only once the blocks have."""
    hold = torch.cuda._compile_kernel(
        """extern "C" __global__ void hold(volatile int* flags) {
          const long long start = clock64();
          while (flags[0] == 0 && clock64() - start < 20000000000LL) __nanosleep(500000);
          if (flags[0] == 0) flags[1] = 1;
        }""",
        "hold",
    )
    block = Block(gpu_backend, ("mxfp4", "bf16"), ("bf16", "bf16"), hidden=1024)
    inputs = [block.input(tokens) for _ in range(2)]
    streams = [torch.cuda.Stream() for _ in range(3)]
    expected = [block.layer(x) for x in inputs]
    flags = torch.zeros(2, dtype=torch.int32).pin_memory()  # To end it, and that it gave up.
    outs = [torch.empty_like(x) for x in inputs]
    spaces = [x.new_empty(block.layer.workspace_size(tokens), dtype=torch.uint8) for x in inputs]

    def run_both():
        for stream, x, out, workspace in zip(streams, inputs, outs, spaces, strict=False):
            with torch.cuda.stream(stream):
                block.layer(x, out=out, workspace=workspace)

    torch.cuda.synchronize()
    run_both()  # Loading a kernel, or making a stream, may wait for the GPU to be idle.
    torch.cuda.synchronize()
    for out in outs:
        out.zero_()
    torch.cuda.synchronize()
    held = torch.cuda.get_device_properties().multi_processor_count * 4 // 5
    shared_bytes = torch.cuda.get_device_properties().shared_memory_per_block_optin
    hold.set_shared_memory_config(shared_bytes)
    hold((held, 1, 1), (1, 1, 1), [flags], shared_bytes, streams[2])
    for _ in range(5):
        run_both()
    for stream in streams[:2]:
        stream.synchronize()
    flags[0] = 1
    torch.cuda.synchronize()
    assert flags[1] == 0, "the blocks waited for the long kernel"
    assert all(map(same_bits, outs, expected))


def test_wrong_parts_are_refused_by_name(backend):
    arguments, device = random_layer(backend), backend.device
    w1, w2 = arguments["w1"][0], arguments["w2"][0]
    weight = torch.zeros(4, 256, device=device)

    def router(**tensors):
        return lambda: {"router": mf.Router("softmax", 2, **tensors)}

    def shared(*tensors, **options):
        return lambda: {"shared": mf.SharedExpert(*tensors, **options)}

    cases = [
        (router(weight=weight[:3]), ValueError, r"router's weight has shape \[3, 256\]"),
        (router(weight=weight[:, :40]), ValueError, "router's weight .* multiple of 16"),
        (router(weight=weight[0]), ValueError, r"router's weight has shape \[256\]"),
        (router(weight=weight.double()), TypeError, "router's weight has dtype float64"),
        (router(weight=weight.int()), TypeError, "router's weight has dtype int32"),
        (router(logit_bias=weight[:, 0]), ValueError, "logit_bias was given"),
        (router(weight=weight, logit_bias=weight[0]), ValueError, "logit_bias has shape"),
        (shared(w1[:, :128], w2[:128]), ValueError, "shared expert: w2 has 128 rows.* 256"),
        (shared(w1[:128], w2), ValueError, "shared expert: w1 holds"),
        (shared(w1[None], w2[None]), ValueError, "shared expert: w1 has shape.* 2 dimensions"),
        (shared(w1.float(), w2), TypeError, "shared expert: w1 has dtype float32"),
        (shared(w1, w2, weight), ValueError, r"shared expert: gate_weight has shape \[4, 256\]"),
        (shared(w1, w2, weight[:1].int()), TypeError, "shared expert: gate_weight has dtype"),
        (shared(w1, w2, act_format="mxfp8"), NotImplementedError, "shared expert: act_format"),
        (lambda: {"shared": (w1, w2)}, TypeError, "shared must be of type SharedExpert"),
    ]
    if device.type == "cuda":
        cases += [
            (router(weight=weight.cpu()), ValueError, "router's weight is on cpu"),
            (shared(w1.cpu(), w2.cpu()), ValueError, "shared expert: w1 is on cpu"),
            (shared(w1, w2, weight[:1].cpu()), ValueError, "shared expert: gate_weight is on cpu"),
        ]
    for options, error, text in cases:
        with pytest.raises(error, match=text):
            mf.MoE(**arguments, **options())


def test_wrong_calls_are_refused_by_name(backend):
    block = Block(backend, ("fp8_block", "fp8_block"))
    x = block.input(3)
    codes, logits = mf.quantize_activations(x, "fp8_block"), block.router.logits(x)
    before = block.layer(x)
    for call, text in [
        (lambda: mf.MoE(**block.routed)(x), "routing is missing"),
        (lambda: block.layer(x, logits, router_input=x), "together with router_input"),
        (lambda: block.layer(x, block.router(logits), router_input=x), "together with"),
        (lambda: block.layer(x, router_input=x[:2]), r"router_input has shape \[2, 256\]"),
        (lambda: block.layer(codes), "pass router_input too"),
        (lambda: block.layer(codes, logits), "gate needs unquantised"),
        (lambda: mf.Router("softmax", 2).logits(x), "no weight"),
    ]:
        with pytest.raises(ValueError, match=text):
            call()
    assert same_bits(block.layer(x), before)


@pytest.mark.parametrize("tokens", [1, 9])
def test_quantised_x_reaches_a_shared_expert_that_reads_its_format(backend, tokens):
    block = Block(backend, ("fp8_block", "fp8_block"), gated=False)
    x = block.input(tokens)
    codes = mf.quantize_activations(x, "fp8_block")
    block.expected(x).check(block.layer(codes, router_input=x))
    with pytest.raises(ValueError, match="shared expert: x is quantised, but not as bf16"):
        other = Block(backend, ("fp8_block", "fp8_block"), ("bf16", "bf16"), gated=False)
        other.layer(codes, router_input=x)


def test_x_alone_may_have_any_shape_strides_and_alignment(backend):
    block = Block(backend, ("bf16", "bf16"))
    x = block.input(6)
    y = block.run(x)
    shifted = torch.cat([x[0, :1], x.flatten()])[1:].view_as(x)
    for same in (x, x.view(2, 3, -1), x.view(1, 2, 1, 3, -1), x.T.contiguous().T, shifted):
        got = block.layer(same)
        assert got.shape == same.shape and same_bits(got.view_as(y), y)
    with pytest.raises(ValueError, match="x is on meta"):
        block.layer(x.to("meta"))
    with pytest.raises(TypeError, match="x must be"):
        block.layer([1.0])
    with pytest.raises(NotImplementedError, match="no backward pass"):
        block.layer(x.requires_grad_()).sum().backward()


def test_a_block_compiles_whole_and_refuses_a_backward_pass(backend):
    block = Block(backend, ("bf16", "bf16"))
    x = block.input(5)
    compiled = torch.compile(block.layer.__call__, fullgraph=True, backend="aot_eager")
    assert same_bits(compiled(x), block.layer(x))
    trained = mf.Router("softmax", 2, weight=block.router.weight.clone().requires_grad_())
    for y in (mf.MoE(**block.routed, router=trained)(x), trained.logits(x)):
        with pytest.raises(NotImplementedError, match="no backward pass"):
            y.sum().backward()
