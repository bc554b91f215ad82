"""Launches each GPU kernel once or twice, for compute-sanitizer.

Data and expected results are made on the CPU, so that little else runs under the sanitizer.
"""

from operator import attrgetter

import pytest
import torch

import moefuse as mf
from layers import FAST_PAIRS, PAIRS, expected_of, fewest_large
from moefuse.fuzz._layers import map_weights, random_arguments
from moefuse.fuzz._oracle import route
from oracle import Expected

pytestmark = [pytest.mark.gpu, pytest.mark.sanitize]
CPU = torch.device("cpu")
tile_tokens = attrgetter("tile_tokens")


def check(arguments, tokens, top_k, tactics=lambda layer: [None], poison=False, **options):
    """Some slots are empty, and an expert may be named twice.

    initcheck does not see the copy engine's stores. Where those occur, NaN poison does its work.
    """
    layer = mf.MoE(**map_weights(arguments, torch.Tensor.cuda), **options)
    generator = torch.Generator().manual_seed(tokens)
    x = torch.randn(tokens, layer.hidden_size, generator=generator).bfloat16()
    ids = torch.randint(-(tokens > 1), layer.num_experts, (tokens, top_k), generator=generator)
    routes = mf.Routes(ids.int(), torch.rand(ids.shape, generator=generator) + 0.25)
    expected = expected_of(layer, arguments, x, routes, on_gpu=True)
    inputs = x.cuda(), mf.Routes(routes.ids.cuda(), routes.weights.cuda())
    size = layer.workspace_size(tokens, top_k)
    for tactic in tactics(layer):
        layer.force_tactic(tactic)
        workspace = torch.full((size,), 255, dtype=torch.uint8).cuda() if poison else None
        assert expected.mismatch(layer(*inputs, workspace=workspace).cpu()) is None, tactic


def last_of_each_kernel(tactics):
    return {tactic.kernel: tactic for tactic in tactics}.values()


@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
def test_every_gemm_kernel_on_ragged_sizes(pair):
    arguments = random_arguments(CPU, *pair, experts=2, hidden=272, intermediate=144, bias=True)
    check(arguments, 1, 2, lambda layer: last_of_each_kernel(layer.tactics(1, 2)[::-1]))
    check(
        arguments,
        170,
        1,
        lambda layer: last_of_each_kernel(sorted(layer.tactics(170, 1), key=tile_tokens)),
    )


@pytest.mark.parametrize("format", [format for format, _ in FAST_PAIRS])
def test_an_adaptive_layers_kernels_on_ragged_sizes(format):
    sizes = {"experts": 2, "hidden": 272, "intermediate": 144}
    arguments = random_arguments(CPU, format, "adaptive", **sizes, bias=True)
    large = fewest_large(mf.MoE(**arguments))
    for n in (1, 9, large - 1, large):
        check(arguments, n, 2, lambda layer, n=n: last_of_each_kernel(layer.tactics(n, 2)))


def gemv_tactics(layer, top_k):
    return [tactic for tactic in layer.tactics(1, top_k) if tactic.kernel == "gemv"] or [None]


@pytest.mark.parametrize("activation", ["swiglu", "relu2"])
@pytest.mark.parametrize("format", ["bf16", "fp8_tensor", "fp8_block"])
def test_a_lone_experts_folded_rows(format, activation):
    sizes = {"experts": 1, "hidden": 7168, "intermediate": 384}
    arguments = random_arguments(CPU, format, format, **sizes, activation=activation, bias=True)
    check(arguments, 1, 6, lambda layer: gemv_tactics(layer, 6)[:1])


@pytest.mark.parametrize("format", ["mxfp4", "fp8_block"])
@pytest.mark.parametrize("tokens", [1, 2, 20])
def test_a_whole_block_with_rings_that_go_round(format, tokens):
    sizes = {"hidden": 4096, "intermediate": 256}
    act_format = format if format == "fp8_block" else "bf16"
    routed = random_arguments(CPU, format, act_format, experts=8, **sizes)
    alone = random_arguments(CPU, experts=1, seed=1, **sizes)
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(n, 4096, generator=generator).bfloat16() for n in (tokens, 9))
    weight /= 64
    router = mf.Router("renormalize", 8, weight=weight[:8])
    gate = (x.float() @ weight[8:].float().T).sigmoid()
    expected = Expected(routed, x, router(router.logits(x)), on_gpu=True)
    expected += Expected(alone, x, mf.Routes(torch.zeros_like(gate).int(), gate), on_gpu=True)
    shared = mf.SharedExpert(alone["w1"][0].cuda(), alone["w2"][0].cuda(), weight[8:].cuda())
    layer = mf.MoE(**map_weights(routed, torch.Tensor.cuda), router=router.to(0), shared=shared)
    for tactic in gemv_tactics(layer, 8) if tokens == 1 else [None]:
        layer.force_tactic(tactic)
        assert expected.mismatch(layer(x.cuda()).cpu()) is None, tactic


@pytest.mark.parametrize(
    "pair", [("nvfp4", "fp8_token"), ("nvfp4", "adaptive"), ("int4/32z", "bf16")], ids="-".join
)
def test_packing_and_unpacking_a_row(pair):
    arguments = random_arguments(CPU, *pair, experts=1, hidden=96, intermediate=96, bias=True)
    layer = mf.MoE(**map_weights(arguments, torch.Tensor.cuda), capacity=2)
    layer.pack_expert(1, **layer.unpack_expert(0))
    assert torch.equal(layer.unpack_expert(1)["w2"].data.cpu(), arguments["w2"].data[0])


@pytest.mark.parametrize("pair", [("mxfp4", "bf16"), ("fp8_block", "fp8_block")], ids="-".join)
def test_every_sort_on_a_rank_with_few_of_the_experts(gpu_backend, pair):
    arguments = random_arguments(CPU, *pair, experts=3, hidden=64, intermediate=32, num_experts=32)
    for tokens in [9, 40, 300, 1100]:
        check(arguments, tokens, 8, backend=gpu_backend.name)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxint4", "int4/32z"])
def test_the_narrow_kernel(format):
    arguments = random_arguments(CPU, format, experts=2, hidden=288, intermediate=160, bias=True)
    check(arguments, 45, 1)


@pytest.mark.parametrize("format", ["bf16", "fp8_tensor", "fp8_block"])
def test_spread_input_and_the_widest_tiles(format):
    arguments = random_arguments(CPU, format, format, experts=2, hidden=128, intermediate=2560)
    check(arguments, 500, 2, lambda layer: [max(layer.tactics(500, 2), key=tile_tokens)])


@pytest.mark.parametrize("format", ["bf16", "fp8_block"])
def test_gathering_into_stages_that_are_used_again(format):
    arguments = random_arguments(CPU, format, format, experts=2, hidden=768, intermediate=128)
    check(arguments, 260, 2)


@pytest.mark.parametrize("pair", [("mxfp4", "bf16"), ("fp8_block", "fp8_block")], ids="-".join)
def test_runs_of_blocks_that_keep_their_input(pair):
    arguments = random_arguments(CPU, *pair, experts=400, hidden=1536, intermediate=32)
    check(arguments, 400, 8, lambda layer: layer.tactics(400, 8)[:2], poison=True)


@pytest.mark.parametrize("format", ["bf16", "mxfp4"])
def test_blocks_that_take_task_after_task(format):
    arguments = random_arguments(CPU, format, experts=450, hidden=32, intermediate=32)
    check(arguments, 400, 8, poison=True, chunk_table=[(400, 16)])


@pytest.mark.parametrize("tokens", [3, 130])
def test_both_routing_kernels(tokens):
    router = mf.Router("deepseek_v3", 8, n_group=8, topk_group=4)
    logits = torch.randn(tokens, 256, generator=torch.Generator().manual_seed(0))
    assert torch.equal(router(logits.cuda()).ids.cpu(), route(router, logits)[0].ids)


@pytest.mark.parametrize("bias", [None, torch.zeros(130)], ids=["plain", "biased"])
def test_softmax_in_a_block(bias):
    router = mf.Router("softmax", 8, bias=bias)
    logits = torch.randn(2, 130, generator=torch.Generator().manual_seed(0))
    ids = router.to(torch.device("cuda"))(logits.cuda()).ids
    assert torch.equal(ids.cpu(), route(router, logits)[0].ids)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "shape", [(1, 135, 2064), (513, 1, 48), (9, 11, 272), (9, 11, 4112), (260, 381, 784)], ids=str
)
def test_every_kernel_of_the_routers_gemm(shape, dtype):
    tokens, experts, depth = shape
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(tokens, depth, generator=generator).bfloat16()
    weight = torch.randn(experts, depth, generator=generator).to(dtype)
    bias = torch.randn(experts, generator=generator).to(dtype)
    got = mf.Router("softmax", 1, weight=weight.cuda(), logit_bias=bias.cuda()).logits(x.cuda())
    exact = x.double() @ weight.double().T + bias.double()
    torch.testing.assert_close(got.cpu().double(), exact, rtol=0, atol=2e-3)
