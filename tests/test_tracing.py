"""Whatever watches torch's operators sees the library's too, or is told that it cannot."""

import io
import pickle

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

import moefuse as mf
from moefuse.compat.aiter.fused_moe import fused_moe

HIDDEN, EXPERTS = 64, 6
ROUTER = mf.Router("softmax", 2)
pytestmark = pytest.mark.filterwarnings("ignore:.*(torch.jit|performance drop|LeafSpec)")


@pytest.fixture(autouse=True)
def fresh_state():
    torch.compiler.reset()
    torch.manual_seed(0)


def weights(device):
    return [torch.randn(EXPERTS, 64, size, device=device).bfloat16() / 8 for size in (HIDDEN, 32)]


@pytest.fixture
def layer(device):
    pair = (mf.quantize(each, "mxfp4") for each in weights(device))
    return mf.MoE(*pair, router=ROUTER, act_format="mxfp8")


def inputs(device, tokens=5):
    x = torch.randn(tokens, HIDDEN, device=device, dtype=torch.bfloat16)
    return x, torch.randn(tokens, EXPERTS, device=device)


def into_buffers(layer, x, logits):
    out = torch.zeros_like(x)
    workspace = torch.empty(1 << 20, dtype=torch.uint8, device=x.device)
    layer(x, logits, out=out, workspace=workspace)
    return out


def unfinalized(layer, x, logits):
    outputs, weights, rows = layer(x, logits, finalize=False)
    return outputs[rows.long()] * weights.view(-1, 1)


CALLS = {
    "logits": lambda layer, x, logits: layer(x, logits),
    "routes": lambda layer, x, logits: layer(x, ROUTER(logits)),
    "packed": lambda layer, x, logits: layer(x, ROUTER(logits, packed=True)),
    "buffers": into_buffers,
    "unfinalized": unfinalized,
    "quantised x": lambda layer, x, logits: layer(mf.quantize_activations(x, "mxfp8"), logits),
}


def every_call(layer):
    def function(x, logits):
        results = [call(layer, x, logits) for call in CALLS.values()]
        results += list(ROUTER(logits))
        for format in ("fp8_tensor", "fp8_block", "nvfp4"):
            results.append(mf.quantize_activations(x, format).dequantize())
        results.append(mf.quantize_activations(x, "nvfp4", tensor_scale=0.25).dequantize())
        stack = x.unflatten(1, (2, 32))  # As many experts as tokens.
        for format in ("bf16", "fp8_tensor", "fp8_block", "nvfp4", "mxfp4"):
            results.append(mf.quantize(stack, format).dequantize(torch.bfloat16))
        results.append(mf.quantize(stack[0], "int4", group_size=32).scale)
        return tuple(results)

    return function


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, logits):
        return self.function(x, logits)


def exported(function, example, strict):
    tokens = {0: torch.export.Dim("tokens", min=2, max=64)}
    shapes = (tokens, tokens)
    return torch.export.export(Module(function), example, dynamic_shapes=shapes, strict=strict)


# Each makes a graph from a function and an example, and says whether it serves other lengths.
TRACERS = {
    "make_fx real": (lambda f, example: make_fx(f)(*example), False),
    "make_fx fake": (lambda f, example: make_fx(f, tracing_mode="fake")(*example), False),
    "make_fx symbolic": (lambda f, example: make_fx(f, tracing_mode="symbolic")(*example), True),
    "make_fx pre_dispatch": (lambda f, example: make_fx(f, pre_dispatch=True)(*example), False),
    "functionalize": (
        lambda f, example: exported(f, example, False).run_decompositions().module(),
        True,
    ),
    "export": (lambda f, example: exported(f, example, False).module(), True),
    "export strict": (lambda f, example: exported(f, example, True).module(), True),
    "jit": (lambda f, example: torch.jit.trace(f, example, check_trace=False), False),
    "compile": (
        lambda f, _: torch.compile(f, fullgraph=True, dynamic=True, backend="aot_eager"),
        True,
    ),
}


def assert_same(results, expected):
    for index, (one, other) in enumerate(zip(results, expected, strict=True)):
        assert one.dtype == other.dtype, index
        assert torch.equal(one, other), index


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_graph_gives_the_values_of_the_calls(layer, tracer):
    trace, is_dynamic = TRACERS[tracer]
    function = every_call(layer)
    graph = trace(function, inputs(layer.device))
    for tokens in (5, 9) if is_dynamic else (5,):
        fresh = inputs(layer.device, tokens)
        assert_same(graph(*fresh), function(*fresh))


@pytest.mark.parametrize("tracer", ["make_fx real", "export", "export strict"])
def test_routes_and_quantised_tensors_are_inputs_and_not_constants(layer, tracer):
    def arguments():
        x, logits = inputs(layer.device)
        return mf.quantize_activations(x, "mxfp8"), ROUTER(logits)

    module = Module(layer)
    if tracer.startswith("export"):
        graph = torch.export.export(module, arguments(), strict="strict" in tracer).module()
    else:
        graph = make_fx(module)(*arguments())
    fresh = arguments()
    assert torch.equal(graph(*fresh), layer(*fresh))


def test_a_saved_graph_runs_only_its_own_layer(layer):
    example = inputs(layer.device)
    program = exported(layer, example, strict=False)
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    assert torch.equal(torch.export.load(file).module()(*example), layer(*example))
    # Every process counts op_ids from 0, so one would name some other layer there.
    (call,) = (node for node in program.graph.nodes if node.target is torch.ops.moefuse.moe.default)
    assert call.args[0] >= 2**52


def test_a_dispatch_mode_sees_the_calls(layer):
    seen = set()

    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.add(func.name())
            return func(*args, **(kwargs or {}))

    function, example = every_call(layer), inputs(layer.device)
    with Log():
        results = function(*example)
    assert_same(results, function(*example))
    assert {"moefuse::moe", "moefuse::route"} <= seen


def test_fake_tensors_get_shapes_and_dtypes(layer):
    function, example = every_call(layer), inputs(layer.device)
    with FakeTensorMode() as mode:
        fakes = [mode.from_tensor(each) for each in example]
        results = function(*fakes)
    expected = [(each.shape, each.dtype) for each in function(*example)]
    assert [(each.shape, each.dtype) for each in results] == expected
    assert mode.is_our_fake(layer(*fakes))


def test_a_wrapper_subclass_is_unwrapped_or_refused(layer):
    first, second = inputs(layer.device), inputs(layer.device)
    y = layer(*map(TwoTensor, first, second))
    assert_same((y.a, y.b), (layer(*first), layer(*second)))
    w1, w2 = weights(layer.device)
    with pytest.raises(TypeError, match="w1 is a TwoTensor"):
        mf.MoE(TwoTensor(w1, w1), w2)


@pytest.mark.parametrize("name", CALLS)
def test_vmap(layer, name):
    batch = [
        torch.stack(each) for each in zip(*(inputs(layer.device) for _ in range(3)), strict=True)
    ]
    mapped = torch.vmap(lambda *example: CALLS[name](layer, *example))
    if name in ("logits", "routes", "packed"):
        assert_same(
            mapped(*batch), [CALLS[name](layer, *each) for each in zip(*batch, strict=True)]
        )
    else:
        with pytest.raises(RuntimeError, match="Batching rule not implemented for moefuse"):
            mapped(*batch)


def test_a_tensor_on_meta_cannot_leave_a_real_result_unwritten(layer):
    x, logits = inputs(layer.device)
    with pytest.raises(ValueError, match="meta"):
        torch.ops.moefuse.moe(layer.op_id, x, logits.to("meta"))


def test_integer_logits_are_not_taken_for_packed_routes(layer):
    x, _ = inputs(layer.device)
    compiled = torch.compile(layer, backend="aot_eager")
    with pytest.raises(TypeError, match="logits"):
        compiled(x, torch.zeros(5, EXPERTS, dtype=torch.int32, device=layer.device))


@pytest.mark.parametrize("mode", ["real", "fake"])
def test_what_would_freeze_weights_into_a_graph_is_refused(device, mode):
    x, logits = inputs(device)
    w1, w2 = weights(device)
    built = mf.MoE(w1.clone(), w2.clone())
    ids, scales = ROUTER(logits)
    for function in (
        lambda x, ids, scales, *pair: mf.MoE(*pair)(x, mf.Routes(ids, scales)),
        lambda x, ids, scales, *pair: built.load_weights(*pair),
        lambda x, ids, scales, *pair: fused_moe(x, *pair, scales, ids),
    ):
        with pytest.raises(NotImplementedError, match="cannot be traced"):
            make_fx(function, tracing_mode=mode)(x, ids, scales, w1, w2)


def assert_backward_raises(y, leaf):
    """The residual path alone would give `leaf` a gradient."""
    with pytest.raises(NotImplementedError, match="inference"):
        (y.float().sum() + leaf.sum()).backward()


@pytest.mark.parametrize("which", [0, 1], ids=["x", "logits"])
@pytest.mark.parametrize("name", CALLS)
def test_backward_raises(layer, name, which):
    example = inputs(layer.device)
    expected = CALLS[name](layer, *example)
    example[which].requires_grad_()
    y = CALLS[name](layer, *example)
    assert torch.equal(y, expected)
    with pytest.raises(NotImplementedError, match="inference"):
        torch.autograd.grad(y.sum() + example[which].sum(), example[which])
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            y = CALLS[name](layer, *example)
        assert torch.equal(y, expected)
        assert not y.requires_grad


@pytest.mark.parametrize("tracer", ["export", "compile"])
@pytest.mark.parametrize("name", ["logits", "buffers", "quantised x"])
def test_backward_through_a_graph_raises(layer, name, tracer):
    x, logits = inputs(layer.device)
    graph = TRACERS[tracer][0](lambda *example: CALLS[name](layer, *example), (x, logits))
    assert_backward_raises(graph(x.requires_grad_(), logits), x)


def test_backward_through_routes_and_quantisers_raises(layer):
    x, logits = inputs(layer.device)
    ids, scales = ROUTER(logits)
    assert_backward_raises(layer(x, mf.Routes(ids, scales.requires_grad_())), scales)
    for packed in (False, True):
        assert_backward_raises(ROUTER(logits.requires_grad_(), packed=packed).weights, logits)
    for quantizer in (mf.quantize, mf.quantize_activations):
        assert_backward_raises(quantizer(x.requires_grad_(), "mxfp4").dequantize(), x)


def test_the_routers_bias_has_no_gradient_to_miss(device):
    bias = torch.nn.Parameter(torch.randn(EXPERTS, device=device))
    assert not mf.Router("minimax2", 2, bias=bias)(inputs(device)[1]).weights.requires_grad


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("format", [None, "mxfp4"])
def test_backward_raises_for_weights_that_require_grad(device, format, compiled):
    w1, w2 = weights(device)
    w2.requires_grad_()
    layer = mf.MoE(w1, mf.quantize(w2, format) if format else w2, router=ROUTER)
    call = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    example = inputs(device)
    y = call(*example)
    assert_backward_raises(y, w2)
    layer.load_weights(w1, mf.quantize(w2.detach(), format) if format else w2.detach())
    assert torch.equal(call(*example), y)
    assert not call(*example).requires_grad


@pytest.mark.parametrize("which", range(4), ids=["x", "w1", "w2", "topk_weight"])
def test_backward_through_compat_raises(device, which):
    x, logits = inputs(device)
    ids, scales = ROUTER(logits)
    arguments = [x, *weights(device), scales]
    expected = fused_moe(*arguments, ids)
    arguments[which].requires_grad_()
    y = fused_moe(*arguments, ids)
    assert torch.equal(y, expected)
    assert_backward_raises(y, arguments[which])


def test_other_derivatives_raise(layer):
    x, logits = inputs(layer.device)

    def function(x):
        return (layer(x, logits) + x).sum()

    with pytest.raises(NotImplementedError, match="inference"):
        torch.func.grad(function)(x)
    with pytest.raises(NotImplementedError, match="inference"):
        torch.func.jvp(function, (x,), (x,))
    with torch.autograd.forward_ad.dual_level():
        with pytest.raises(NotImplementedError, match="inference"):
            function(torch.autograd.forward_ad.make_dual(x, x))
        assert function(x).isfinite()


def test_autograd_notices_that_out_was_overwritten(layer):
    x, logits = inputs(layer.device)
    out, factor = torch.ones_like(x), torch.ones_like(x, requires_grad=True)
    loss = (factor * out).sum()
    layer(x, logits, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_routes_and_quantised_tensors_survive_pickling(device):
    x, logits = inputs(device)
    routes, codes = ROUTER(logits, packed=True), mf.quantize(x.requires_grad_(), "mxfp4")
    assert_same(pickle.loads(pickle.dumps(routes)), routes)
    assert torch.equal(pickle.loads(pickle.dumps(codes)).dequantize(), codes.dequantize())
