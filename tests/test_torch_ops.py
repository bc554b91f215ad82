"""The layer under torch.library's checks, torch.compile and CUDA graphs."""

import re
from pathlib import Path

import pytest
import torch

import moefuse as mf
from checkpoint_tools import relative_error
from moefuse.compat.aiter.fused_moe import fused_moe

HIDDEN, EXPERTS = 64, 6


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def layer(device):
    torch.manual_seed(0)
    w1, w2 = (torch.randn(EXPERTS, 64, size, device=device) / 8 for size in (HIDDEN, 32))
    router = mf.Router("deepseek_v3", 2, bias=torch.randn(EXPERTS, device=device), scale=2.5)
    return mf.MoE(mf.quantize(w1, "mxfp4"), mf.quantize(w2, "mxfp4"), router=router)


def inputs(layer, tokens):
    x = torch.randn(tokens, HIDDEN, device=layer.device, dtype=torch.bfloat16)
    return x, torch.randn(tokens, EXPERTS, device=layer.device)


def test_opcheck(layer):
    x, logits = inputs(layer, 5)
    routes = layer.router(logits)
    strided = x.float().T.contiguous().T
    for arguments in ((x, logits), (strided, *routes), (x, routes.packed())):
        torch.library.opcheck(torch.ops.moefuse.moe, (layer.op_id, *arguments))
    arguments = (layer.op_id, strided.requires_grad_(), logits)  # Backward raises, by design.
    torch.library.opcheck(torch.ops.moefuse.moe, arguments, test_utils="test_autograd_registration")
    arguments = (layer.op_id, x, logits, None, None, torch.empty_like(x), None)
    torch.library.opcheck(torch.ops.moefuse.moe_out, arguments)
    arguments = (logits, None, "minimax2", 2, layer.router.bias, None, None, 2.5, None, None)
    torch.library.opcheck(torch.ops.moefuse.route, arguments)


def test_an_op_id_does_not_keep_its_layer():
    op_id = mf.MoE(torch.ones(1, 32, 16).bfloat16(), torch.ones(1, 16, 16).bfloat16()).op_id
    with pytest.raises(ValueError, match="living"):
        torch.ops.moefuse.moe(op_id, torch.ones(1, 16), torch.ones(1, 1))


def test_every_form_of_call_compiles_whole(layer):
    workspace = torch.empty(layer.workspace_size(9), dtype=torch.uint8, device=layer.device)

    def calls(x, logits, out):
        layer(x, mf.Routes(*layer.router(logits)), out=out, workspace=workspace)
        return layer(x, logits), layer(x, layer.router(logits, packed=True), workspace=workspace)

    compiled = torch.compile(calls, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, 9, 1, 0):
        x, logits = inputs(layer, tokens)
        out, expected_out = torch.empty_like(x), torch.empty_like(x)
        assert all(map(torch.equal, compiled(x, logits, out), calls(x, logits, expected_out)))
        assert torch.equal(out, expected_out)


def test_one_compiled_function_tells_layers_apart(layer):
    weights = torch.ones(EXPERTS, 64, HIDDEN, device=layer.device, dtype=torch.bfloat16)
    other = mf.MoE(weights, weights, activation="relu", router=layer.router)
    compiled = torch.compile(lambda f, *rest: f(*rest), fullgraph=True, backend="aot_eager")
    x, logits = inputs(layer, 3)
    for each in (layer, other, layer):
        assert torch.equal(compiled(each, x, logits), each(x, logits))


def test_building_a_layer_breaks_the_graph_and_still_works(layer):
    def function(x, logits, w):
        built = mf.MoE(w, w, activation="relu", router=mf.Router("softmax", 2))
        ids, weights = built.router(logits)
        return built(x, logits), fused_moe(x, w, w, weights, ids)

    arguments = *inputs(layer, 3), torch.randn(EXPERTS, 64, 64, device=layer.device).bfloat16()
    compiled = torch.compile(function, backend="aot_eager")
    assert all(map(torch.equal, compiled(*arguments), function(*arguments)))


def test_block_under_inductor(samples):
    expected = samples.expected("qwen2moe-ct-int4-asym")
    block = mf.load_block(samples.path("qwen2moe-ct-int4-asym"))
    y = torch.compile(block, fullgraph=True)(expected["moe_input"].requires_grad_())
    assert relative_error(y, expected["moe_output"]) < 0.015
    with pytest.raises(NotImplementedError, match="inference"):
        y.sum().backward()


@pytest.mark.parametrize("folder", ["gptoss-mxfp4", "kimik2-ct-int4-g32"])
def test_model_compiles_whole(samples, folder):
    pytest.importorskip("transformers")
    expected = samples.expected(folder)
    model = mf.from_pretrained(samples.path(folder), progress=False)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    logits = compiled(expected["input_ids"], use_cache=False).logits
    assert relative_error(logits, expected["logits"]) < 0.015


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("folder", ["gptoss-mxfp4", "qwen2moe-ct-int4-asym", "llama4-bf16"])
def test_block_in_a_cuda_graph(samples, folder, compiled):
    expected = samples.expected(folder, "cuda:0")
    block = mf.load_block(samples.path(folder), device="cuda:0")
    run = torch.compile(block, fullgraph=True, backend="aot_eager") if compiled else block
    x = torch.zeros_like(expected["moe_input"])
    run(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = run(x)
    x.copy_(expected["moe_input"])
    y.fill_(torch.nan)
    graph.replay()
    assert relative_error(y, expected["moe_output"]) < 0.015


def test_private_parts_of_torch_are_used_in_one_module():
    private = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]|\._version\b|from torch\S* import _")
    files = Path(mf.__file__).parent.rglob("*.py")
    assert [each.name for each in files if private.search(each.read_text())] == [
        "_torch_internals.py"
    ]
