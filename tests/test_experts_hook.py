"""`experts_implementation="moefuse"` gives the module's own result, or refuses by name."""

import copy
import weakref

import pytest
import torch

import moefuse
from checkpoint_tools import relative_error

transformers = pytest.importorskip("transformers")

EXPERTS, HIDDEN = 6, 64
# A model's folder in transformers, and its classes of experts and of config.
FAMILIES = {
    "mixtral": ("MixtralExperts", "MixtralConfig"),
    "gpt_oss": ("GptOssExperts", "GptOssConfig"),
    "nemotron_h": ("NemotronHExperts", "NemotronHConfig"),
    "lfm2_moe": ("Lfm2MoeExperts", "Lfm2MoeConfig"),
    "deepseek_v4": ("DeepseekV4Experts", "DeepseekV4Config"),
    "ergo": ("ErgoExperts", "ErgoConfig"),
    "muse_spark": ("MuseSparkExperts", "MuseSparkTextConfig"),
}


def random_experts(
    family="mixtral", dtype=torch.bfloat16, device="cpu", subclass=lambda kind: kind
):
    code = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    kind, config = (getattr(code, name) for name in FAMILIES[family])
    config = config()
    for keys, size in [
        (("num_experts", "num_local_experts", "n_routed_experts"), EXPERTS),
        (("hidden_size", "moe_hidden_size"), HIDDEN),
        (("intermediate_size", "moe_intermediate_size"), 48),
    ]:
        config.update(dict.fromkeys(keys, size))
    config._experts_implementation = "moefuse"
    module = subclass(kind)(config).requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for parameter in module.parameters():
        parameter.copy_(parameter.normal_(std=0.15, generator=generator).bfloat16())
    return module.to(device, dtype)


def inputs(module, tokens=5):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(tokens, HIDDEN, generator=generator).bfloat16()
    weights, ids = torch.rand(tokens, EXPERTS, generator=generator).topk(2)
    like = module.down_proj
    return x.to(like), ids.to(like.device), weights.to(like)


def own_result(module, x, ids, weights):
    stock = copy.deepcopy(module).float()
    stock.config._experts_implementation = "eager"
    return stock(x.float(), ids, weights.float())


def error_of(module, tokens=5, call=None):
    arguments = inputs(module, tokens)
    return relative_error(
        (module if call is None else call)(*arguments), own_result(module, *arguments)
    )


@pytest.fixture(params=["cpu", "cpu-in-place", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request, monkeypatch):
    """A device. The reference back end reads weights in place, so it can take a GPU's path."""
    if request.param == "cpu-in-place":
        from moefuse.integrations import _experts_op

        monkeypatch.setenv("MOEFUSE_BACKEND", "reference")
        monkeypatch.setitem(_experts_op._RUNNERS, "cpu", _experts_op._RUNNERS["cuda"])
    return request.param.partition("-")[0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_result_is_the_modules_own(place, family, dtype):
    module = random_experts(family, dtype, place)
    assert 0 < error_of(module) < 0.01
    x, ids, weights = inputs(module)
    assert module(x, ids, weights).dtype == dtype
    assert module(x[:0], ids[:0], weights[:0]).shape == (0, HIDDEN)


@pytest.mark.parametrize("family", ["mixtral", "nemotron_h", "deepseek_v4"])
def test_only_experts_with_many_rows_are_packed(family, monkeypatch):
    module = random_experts(family)
    x, _, weights = inputs(module, 8)
    # Expert 0 has eight rows, 1 has three and 4 has two. The last id is another rank's.
    ids = torch.tensor([[0, other] for other in (1, 4, 1, EXPERTS, 4, 1, EXPERTS, -1)])
    is_local = (ids >= 0) & (ids < EXPERTS)
    expected = own_result(module, x, ids * is_local, weights * is_local)
    module(x, ids, weights)
    built, build = [], moefuse.MoE.__init__
    monkeypatch.setattr(
        moefuse.MoE, "__init__", lambda self, **k: build(self, **k) or built.append(self)
    )
    monkeypatch.delattr(moefuse.MoE, "load_weights")
    for tokens, experts in [(3, [EXPERTS]), (8, [EXPERTS, 1])]:
        built.clear()
        y = module(x[:tokens], ids[:tokens], weights[:tokens])
        assert relative_error(y, expected[:tokens]) < 0.005
        assert [layer.local_experts for layer in built] == experts
        assert built[0]._info["borrows_w1"] and built[0]._info["borrows_w2"]
    with pytest.raises(ValueError, match="top_k_index holds 8"):
        module(x[:1], ids[:1] + 7 * ids[:1], weights[:1])


@pytest.mark.parametrize("family", ["gpt_oss", "ergo", "muse_spark"])
def test_another_ranks_slots_add_nothing(place, family):
    module = random_experts(family, device=place)
    x, ids, weights = inputs(module)
    expected = own_result(module, x, ids[:, :1], weights[:, :1])
    ids[:, 1] = EXPERTS
    assert relative_error(module(x, ids, weights), expected) < 0.01


@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("family", "dtype"),
    [("mixtral", torch.bfloat16), ("mixtral", torch.float32), ("gpt_oss", torch.bfloat16)],
)
def test_writes_that_leave_no_trace_are_followed(place, family, dtype, mode, tokens):
    with mode():
        module = random_experts(family, dtype, place)
        for parameter in reversed(list(module.parameters())):
            before = module(*inputs(module, tokens))
            parameter.data += parameter.data.flip(0) * 2
            assert relative_error(module(*inputs(module, tokens)), before) > 0.05
            assert error_of(module, tokens) < 0.01


def test_weights_are_never_written(monkeypatch):
    monkeypatch.setenv("MOEFUSE_BACKEND", "reference")
    module = random_experts()
    before = copy.deepcopy(module.state_dict())
    assert error_of(module) < 0.01
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_replaced_weights_are_freed(place, family):
    """As `module.to(...)` replaces them, with no later call that could notice."""
    module = random_experts(family, device=place)
    module(*inputs(module))
    old = [weakref.ref(parameter.untyped_storage()) for parameter in module.parameters()]
    for parameter in module.parameters():
        parameter.data = -parameter.data
    assert not any(storage() is not None for storage in old)
    assert error_of(module) < 0.01


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_offloaded_experts_leave_nothing_behind(place, family, tmp_path, monkeypatch):
    import accelerate

    module = random_experts(family, device=place)
    arguments = inputs(module)
    expected = own_result(module, *arguments)
    layers, build = weakref.WeakSet(), moefuse.MoE.__init__
    monkeypatch.setattr(
        moefuse.MoE, "__init__", lambda self, *a, **k: layers.add(self) or build(self, *a, **k)
    )
    accelerate.disk_offload(module, tmp_path, execution_device=torch.device(place))
    for _ in range(2):
        assert relative_error(module(*arguments), expected) < 0.01
        assert module.down_proj.is_meta and not layers


def with_a_new_flag(change):
    """Experts as a later transformers might write them."""
    from transformers.integrations.moe import use_experts_implementation

    def subclass(kind):
        @use_experts_implementation
        class LaterExperts(kind):
            def __init__(self, config):
                super().__init__(config)
                self.has_novelty = True

            def forward(self, x, ids, weights):
                return change(kind.forward.__wrapped__(self, x, ids, weights))

        return LaterExperts

    return subclass


@pytest.mark.parametrize(
    "change",
    [lambda y: y * 1.03, lambda y: y.clamp(-20, 20), lambda y: y.roll(1, 1)],
    ids=["scale", "clamp", "order"],
)
def test_an_unknown_flag_is_refused_by_name(device, change):
    module = random_experts(device=device, subclass=with_a_new_flag(change))
    for _ in range(2):
        with pytest.raises(NotImplementedError, match=r"LaterExperts computes .* has_novelty"):
            module(*inputs(module))


def test_a_flag_that_changes_nothing_is_accepted():
    assert error_of(random_experts(subclass=with_a_new_flag(lambda y: y))) < 0.01


def test_weights_of_zeros_do_not_count_as_agreement():
    module = random_experts(subclass=with_a_new_flag(torch.neg))
    weights = module.down_proj.clone()
    module.down_proj.zero_()
    assert not module(*inputs(module)).any()
    module.down_proj.copy_(weights)
    with pytest.raises(NotImplementedError, match="LaterExperts"):
        module(*inputs(module))


def test_the_comparison_leaves_the_random_state_alone():
    module, state = random_experts(), torch.get_rng_state()
    module(*inputs(module))
    assert torch.equal(torch.get_rng_state(), state)


def test_compiling_does_not_skip_the_comparison():
    module = random_experts(subclass=with_a_new_flag(torch.neg))
    with pytest.raises(Exception, match="LaterExperts computes"):
        torch.compile(module, fullgraph=True, backend="eager")(*inputs(module))


@pytest.mark.parametrize("family", ["lfm2_moe", "ergo"])
def test_a_compiled_module_follows_its_weights(family):
    module = random_experts(family)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    for _ in range(2):
        assert error_of(module, call=compiled) < 0.01
        module.down_proj.data.neg_()


@pytest.mark.parametrize("trained", ["x", "weights", "down_proj"])
def test_a_backward_pass_raises(trained):
    module = random_experts()
    x, ids, weights = inputs(module)
    {"x": x, "weights": weights, "down_proj": module.down_proj}[trained].requires_grad_()
    y = module(x, ids, weights) + x
    with pytest.raises(NotImplementedError, match="inference"):
        y.sum().backward()


def test_a_module_is_exported_once_it_has_run():
    module = random_experts()
    with pytest.raises(NotImplementedError, match="run the model once"):
        torch.export.export(module, inputs(module))
    module(*inputs(module))
    assert error_of(module, call=torch.export.export(module, inputs(module)).module()) < 0.01


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "ergo"])
def test_autocast_changes_nothing(place, family, dtype):
    module = random_experts(family, torch.float32, place)
    with torch.autocast(place, dtype):
        y = module(*inputs(module))
    assert torch.equal(y, module(*inputs(module)))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_a_captured_graph_follows_the_weights(family, tokens):
    module = random_experts(family, device="cuda")
    arguments = inputs(module, tokens)
    module(*arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = module(*arguments)
    for parameter in module.parameters():
        parameter.data.neg_()
    graph.replay()
    assert relative_error(y, own_result(module, *arguments)) < 0.01
