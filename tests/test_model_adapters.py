"""A quantised model with an adapter that PEFT wrote gives the logits that PEFT gives."""

import copy
import gc
import weakref
from functools import cache
from pathlib import Path

import pytest
import torch

pytest.importorskip("peft")

import peft

import moefuse as mf
from adapter_tools import IDS, ROOT, edit, logits, peft_logits, train, usual_error, write_per_expert
from checkpoint_tools import Draft, random_model
from moefuse.checkpoints._experts import Share
from moefuse.checkpoints._parallel import Parallel
from tiny_families import tiny_model

LIMIT = 0.025
ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
STACKS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
SHARED = {"target_modules": r".*shared_expert.*(_proj|_gate)"}
EVERYTHING = STACKS | {"target_modules": "all-linear"}
NARROW = {"moe_intermediate_size": 32, "head_dim": 32}
SIZES = {
    "qwen3_moe": NARROW | {"num_experts": 6, "num_hidden_layers": 4, "norm_topk_prob": True},
    "nemotron_h": NARROW
    | {"hybrid_override_pattern": "*E", "n_routed_experts": 6, "n_group": 1, "topk_group": 1}
    | {"moe_latent_size": 32, "moe_shared_expert_intermediate_size": 96},
}
pytestmark = [
    pytest.mark.filterwarnings(
        "ignore:.*(did not match|were set but|save_embedding|find a config|now deleted)"
    )
]


def on_grid(tensor):
    """Weights that `mxfp4` holds exactly, along either axis."""
    return torch.randint_like(tensor, 0, 2).mul(2).sub(1) * 0.125


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    """A stock model and its folder. H = 2I, so no shape of W1 tells its axes apart."""

    @cache
    def make(model_type):
        folder, sizes = tmp_path_factory.mktemp(model_type), SIZES.get(model_type)
        stock = random_model(model_type, **sizes) if sizes else tiny_model(model_type)
        for name, tensor in stock.named_parameters():
            if ".experts." in name and tensor.ndim == 3:
                tensor.copy_(on_grid(tensor))
        stock.save_pretrained(folder)
        return stock, folder

    return make


def load(folder, device="cpu", **options):
    options = {"quantize": "mxfp4"} | options
    return mf.from_pretrained(folder, device=device, progress=False, **options)


def assert_adapted(model, expected, base):
    assert usual_error(logits(model), expected) < LIMIT < usual_error(base, expected) / 3


CASES = {
    "attention": ("qwen3_moe", ATTENTION),
    "head": ("qwen3_moe", {"target_modules": ["lm_head"]}),
    "stacks": ("qwen3_moe", STACKS),
    "w1 alone": ("qwen3_moe", STACKS | {"target_parameters": ["experts.gate_up_proj"]}),
    "w2 alone": ("qwen3_moe", STACKS | {"target_parameters": ["experts.down_proj"]}),
    "one layer": ("qwen3_moe", STACKS | {"target_parameters": ["0.mlp.experts.down_proj"]}),
    "converted": ("qwen3_moe", {"target_modules": ["gate_proj", "up_proj"], "use_rslora": True}),
    "patterns": (
        "qwen3_moe",
        STACKS | ATTENTION | {"rank_pattern": {"down_proj": 20}, "alpha_pattern": {"q_proj": 3}},
    ),
    "router": ("qwen3_moe", STACKS | {"target_parameters": ["gate.weight"]}),
    "shared": ("qwen2_moe", SHARED),
    "shared gate": ("qwen2_moe", {"target_modules": ["shared_expert_gate"], "lora_alpha": 32}),
    "shared up": ("llama4_text", {"target_modules": r".*shared_expert.up_proj"}),
    "dense and shared": ("deepseek_v3", EVERYTHING),
    "interleaved": ("gpt_oss", STACKS),
    "unmarked": ("llama4_text", STACKS | {"target_modules": ["up_proj", "down_proj"]}),
    "unmarked w1": ("llama4_text", STACKS | {"target_parameters": ["experts.gate_up_proj"]}),
    "experts alone": (
        "flex_olmo",
        EVERYTHING | {"target_parameters": ["gate.weight", "down_proj"]},
    ),
    "latent": ("nemotron_h", {"target_modules": ["fc1_latent_proj", "fc2_latent_proj"]}),
    "not gated": ("nemotron_h", {"target_modules": ["up_proj"], "target_parameters": ["up_proj"]}),
    "square": ("nemotron_h", STACKS | {"target_parameters": ["down_proj"]}),
    "text of a release": ("qwen3_5_moe", STACKS | SHARED),
    "attention of a release": ("gemma4", {"target_modules": r".*language_model.*(q|v|o)_proj"}),
}


@pytest.mark.parametrize("case", CASES)
def test_logits_are_pefts(family, case, device, tmp_path):
    model_type, settings = CASES[case]
    stock, folder = family(model_type)
    expected = train(stock, tmp_path, **settings)
    model = load(folder, device)
    base, names = logits(model), list(model.state_dict())
    mf.load_adapter(model, tmp_path)
    assert_adapted(model, expected, base)
    model.delete_adapter("default")
    assert torch.equal(logits(model), base) and sorted(model.state_dict()) == sorted(names)
    wrapper = peft.PeftModel.from_pretrained(model, tmp_path)
    assert_adapted(wrapper, expected, base)
    with wrapper.disable_adapter():
        assert torch.equal(logits(wrapper), base)
    assert_adapted(wrapper, expected, base)


@pytest.mark.parametrize("version", ["0.18.1", None])
@pytest.mark.parametrize(
    "targets", [["gate_up_proj"], ["down_proj"], ["gate_up_proj", "down_proj"]]
)
def test_before_0_19_the_axes_were_swapped(family, targets, version, tmp_path):
    stock, folder = family("qwen3_moe")
    expected = train(stock, tmp_path, **STACKS | {"target_parameters": targets})

    def swapped(tensors):
        made = {}
        for name, each in tensors.items():
            if "lora_A" in name:  # Row e * r + j becomes column j * E + e.
                made[name.replace("_A", "_B")] = (
                    each.unflatten(0, (6, 4)).permute(2, 1, 0).flatten(1)
                )
            else:
                made[name.replace("_B", "_A")] = (
                    each.unflatten(1, (4, 6)).permute(2, 1, 0).flatten(0, 1)
                )
        return made

    edit(tmp_path, swapped, peft_version=version)
    model = load(folder)
    base = logits(model)
    mf.load_adapter(model, tmp_path)
    assert_adapted(model, expected, base)


def per_expert_shapes(block, projections, layers=4, experts=6):
    shapes = {}
    for layer in range(layers):
        prefix = f"model.layers.{layer}.{block}"
        shapes[f"{prefix}.gate"] = (6, 64)
        for expert in range(experts):
            for name, shape in zip(projections, [(32, 64), (32, 64), (64, 32)], strict=True):
                shapes[f"{prefix}.experts.{expert}.{name}"] = shape
    return shapes


@pytest.mark.parametrize(
    ("model_type", "block", "projections"),
    [
        ("mixtral", "block_sparse_moe", ["w1", "w3", "w2"]),
        ("qwen3_moe", "mlp", ["gate_proj", "up_proj", "down_proj"]),
        ("flex_olmo", "mlp", ["gate_proj", "up_proj", "down_proj"]),
    ],
)
def test_a_pair_for_each_expert(family, model_type, block, projections, device, tmp_path):
    stock, folder = family(model_type)
    write_per_expert(tmp_path, per_expert_shapes(block, projections))
    model = load(folder, device)
    base = logits(model)
    mf.load_adapter(model, tmp_path)
    assert_adapted(model, peft_logits(stock, tmp_path), base)


def test_some_experts_up_alone(family, tmp_path):
    """PEFT no longer loads this, so its update is merged here."""
    stock, folder = family("qwen3_moe")
    names = {f"model.layers.0.mlp.experts.{e}.up_proj": e for e in (0, 2, 3, 4)}
    tensors = write_per_expert(tmp_path, dict.fromkeys(names, (32, 64)), use_rslora=True)
    edit(tmp_path, target_modules=list(names))
    merged = copy.deepcopy(stock)
    for name, expert in names.items():
        a, b = (tensors[f"{ROOT}{name}.lora_{each}.weight"] for each in "AB")
        merged.model.layers[0].mlp.experts.gate_up_proj[expert, 32:] += 8 / 4**0.5 * b @ a
    model = load(folder)
    base = logits(model)
    mf.load_adapter(model, tmp_path)
    assert_adapted(model, logits(merged), base)


@pytest.fixture(scope="module")
def three(family, tmp_path_factory):
    """A model's folder, and by name each adapter's folder and logits."""
    stock, folder = family("qwen2_moe")
    adapters = {}
    for seed, (name, settings) in enumerate(
        {"all": EVERYTHING, "routed": STACKS | {"r": 2}, "attention": ATTENTION}.items()
    ):
        path = tmp_path_factory.mktemp(name)
        adapters[name] = path, train(stock, path, seed, **settings)
    return folder, adapters


def test_switching(three, device, tmp_path):
    folder, adapters = three
    model = load(folder, device)
    base, alone = logits(model), {}
    for name in reversed(adapters):  # Each needs more room than the last.
        mf.load_adapter(model, adapters[name][0], name)
        assert model.active_adapters() == [name]
    for name, (_, expected) in adapters.items():
        model.set_adapter(name)
        assert_adapted(model, expected, base)
        alone[name] = logits(model)
        model.disable_adapters()
        assert torch.equal(logits(model), base)
        model.enable_adapters()
        assert torch.equal(logits(model), alone[name])
    with pytest.raises(ValueError, match="no adapter is named 'other'"):
        model.set_adapter("other")
    with pytest.raises(NotImplementedError, match="only one can be active"):
        model.set_adapter(list(adapters))
    with pytest.raises(NotImplementedError, match="cannot be merged"):
        model.save_pretrained(tmp_path)
    mf.load_adapter(model, adapters["all"][0], "attention")
    assert torch.equal(logits(model), alone["all"])
    assert_adapted(model.to("cpu"), adapters["all"][1], base)
    assert torch.equal(logits(model.to(device)), alone["all"])
    model.delete_adapter(list(adapters))
    model.save_pretrained(tmp_path)
    held = weakref.ref(model)
    del model
    gc.collect()
    assert held() is None


@pytest.mark.parametrize("first", ["all", "attention"])
def test_switching_through_peft(three, first, device, tmp_path):
    folder, adapters = three
    model = load(folder, device)
    base = logits(model)
    wrapper = peft.PeftModel.from_pretrained(model, adapters[first][0], adapter_name=first)
    for name in adapters.keys() - {first}:
        wrapper.load_adapter(adapters[name][0], name)
    assert_adapted(wrapper, adapters[first][1], base)
    for name in reversed(adapters):
        wrapper.set_adapter(name)
        with wrapper.disable_adapter():
            assert torch.equal(logits(wrapper), base)
        assert_adapted(wrapper, adapters[name][1], base)
    ids = IDS[:1].to(device)
    assert wrapper.generate(ids, max_new_tokens=2, min_new_tokens=2).shape == (1, 5)
    for name, call in {
        "merge_and_unload": wrapper.merge_and_unload,
        "merge_adapter": wrapper.merge_adapter,
        "save_pretrained": lambda: wrapper.save_pretrained(tmp_path),
        "adapter_names": lambda: wrapper.generate(ids, adapter_names=["routed"]),
        "is_trainable": lambda: wrapper.load_adapter(adapters["all"][0], "x", is_trainable=True),
    }.items():
        with pytest.raises(NotImplementedError, match=name):
            call()
    wrapper.delete_adapter("routed")
    assert_adapted(wrapper, adapters["all"][1], base)
    wrapper.delete_adapter("all")
    assert_adapted(wrapper, adapters["attention"][1], base)
    wrapper.load_adapter(adapters["all"][0], "all")
    assert torch.equal(logits(wrapper.unload()), base)


def test_an_adapted_shared_expert_follows_a_state_dict(three, device):
    folder, adapters = three
    early, late = load(folder, device), load(folder, device)
    state = {k: v.flip(-1) if ".shared." in k else v for k, v in early.state_dict().items()}
    early.load_state_dict(state)
    for model in (early, late):
        mf.load_adapter(model, adapters["all"][0])
    assert usual_error(logits(early), logits(late)) > 0.1
    late.load_state_dict(state)
    assert torch.equal(logits(early), logits(late))


def test_one_compiled_graph_follows_every_switch(three):
    folder, adapters = three
    model, graphs = load(folder), []
    base = logits(model)
    compiled = torch.compile(model, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    assert torch.equal(logits(compiled), base)
    for name, (path, expected) in adapters.items():
        mf.load_adapter(model, path, name)
        assert_adapted(compiled, expected, base)
    model.disable_adapters()
    assert usual_error(logits(compiled), base) < LIMIT and len(graphs) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("expert_memory", [None, "50kB"])
def test_a_captured_graph_follows_every_switch(three, expert_memory):
    folder, adapters = three
    model = load(folder, "cuda", expert_memory=expert_memory)
    block, base = model.model.layers[0].mlp, logits(model)
    mf.load_adapter(model, adapters["all"][0], "all")
    assert_adapted(model, adapters["all"][1], base)
    x, graph = torch.randn(5, 64, device="cuda"), torch.cuda.CUDAGraph()
    model.disable_adapters()
    plain = block(x)
    with torch.cuda.graph(graph):
        y = block(x)
    for name in ("routed", "all"):
        mf.load_adapter(model, adapters[name][0], name)
        graph.replay()
        assert torch.equal(y, block(x)) and usual_error(y, plain) > 0.1
    model.disable_adapters()
    graph.replay()
    assert usual_error(y, plain) < LIMIT


@pytest.mark.gpu
def test_generate_in_graphs_follows_every_switch(three):
    folder, adapters = three
    model, ids, seen = load(folder, "cuda"), IDS[:1].cuda(), set()
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
    for name, (path, _) in adapters.items():
        mf.load_adapter(model, path, name)
        found = model.generate(ids, cache_implementation="static", **options)
        assert torch.equal(found, model.generate(ids, **options))
        seen.add(tuple(found[0].tolist()))
    assert len(seen) == 3


def test_the_documented_example_runs(three, tmp_path, monkeypatch):
    folder, adapters = three
    (tmp_path / "Qwen").mkdir()
    links = {
        "Qwen/Qwen3-30B-A3B-FP8": folder,
        "sql": adapters["all"][0],
        "chat": adapters["routed"][0],
    }
    for name, target in links.items():
        (tmp_path / name).symlink_to(target)
    page = (Path(__file__).parents[1] / "docs" / "lora.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    exec(page.partition("```py\n")[2].partition("```")[0], names := {})
    assert usual_error(logits(names["model"]), adapters["routed"][1]) < LIMIT


def without(part):
    return lambda tensors: {name: each for name, each in tensors.items() if part not in name}


def changed(part, change):
    return lambda tensors: {k: change(v) if part in k else v for k, v in tensors.items()}


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): each for name, each in tensors.items()}


def added(name):
    return lambda tensors: tensors | {ROOT + name: torch.ones(6, 64)}


def widened(tensors):
    wide = changed("experts.lora_A", lambda each: each.repeat(33, 1))(tensors)
    return changed("experts.lora_B", lambda each: each.repeat(1, 33))(wide)


UNSUPPORTED = {
    "use_dora is True": {"use_dora": True},
    "lora_bias is True": {"lora_bias": True},
    "bias is 'all'": {"bias": "all"},
    "init_lora_weights is 'pissa_niter_4'": {"init_lora_weights": "pissa_niter_4"},
    "init_lora_weights is 'olora'": {"init_lora_weights": "olora"},
    "init_lora_weights is 'loftq'": {"init_lora_weights": "loftq"},
    "peft_type is 'IA3'": {"peft_type": "IA3"},
    "next_years_flag": {"next_years_flag": 1},
    "mlp.gate.weight is not lora_A": {"change": added("model.layers.3.mlp.gate.weight")},
    "lm_head.weight is not lora_A": {"change": added("lm_head.weight")},
    "rank 132 on w2": {"change": widened, "rank_pattern": {"experts.down_proj": 132}},
}
WRONG = {
    "layers.4.* is no projection": {"change": renamed("layers.3", "layers.4")},
    "layers.3.* is missing, though": {"change": without("layers.3")},
    "lora_B.weight is missing": {"change": without("3.self_attn.v_proj.lora_B")},
    r"v_proj has A \[4, 48\]": {
        "change": changed("3.self_attn.v_proj.lora_A", lambda a: a[:, :48])
    },
    r"experts has A \[20, 32\]": {"change": changed("3.mlp.experts.lora_A", lambda a: a[:20])},
    "not finite": {"change": changed("3.mlp.experts.lora_B", lambda b: b / 0)},
    "with rank 8": {"r": 8},
    "lora_alpha is '8'": {"lora_alpha": "8"},
    "is no pattern": {"alpha_pattern": {"(": 1}},
    "no LoRA pair": {"change": without("lora")},
}


def test_a_refusal_names_its_cause_and_changes_nothing(family, tmp_path):
    stock, folder = family("qwen3_moe")
    train(stock, good := tmp_path / "good", **STACKS | ATTENTION)
    files = {path.name: path.read_bytes() for path in good.iterdir()}
    bare, model = load(folder), load(folder)
    wrapper = peft.PeftModel.from_pretrained(model, good)
    before = [(logits(each), repr(each)) for each in (bare, wrapper)]

    def refused(error, message):
        for call in (mf.load_adapter, peft.PeftModel.from_pretrained):
            with pytest.raises(error, match=message):
                call(bare, tmp_path)
        with pytest.raises(error, match=message):
            wrapper.load_adapter(tmp_path, "default")

    refused(FileNotFoundError, "adapter_config.json is missing")
    for error, cases in ((NotImplementedError, UNSUPPORTED), (ValueError, WRONG)):
        for message, changes in cases.items():
            for name, content in files.items():
                (tmp_path / name).write_bytes(content)
            edit(tmp_path, **changes)
            refused(error, message)
    for sizes, message in (({"experts": 5}, "5.* is missing"), ({"experts": 7}, "6.* is no proj")):
        shapes = per_expert_shapes("mlp", ["gate_proj", "up_proj", "down_proj"], **sizes)
        write_per_expert(tmp_path, shapes)
        refused(ValueError, f"experts.{message}")
    (tmp_path / "adapter_model.safetensors").rename(tmp_path / "adapter_model.bin")
    refused(NotImplementedError, "pickled")
    for each, (found, text) in zip((bare, wrapper), before, strict=True):
        assert torch.equal(logits(each), found) and repr(each) == text
    with pytest.raises(TypeError, match="did not return"):
        mf.load_adapter(stock, good)


@pytest.mark.parametrize("case", [each for each in CASES if each != "attention of a release"])
def test_a_new_adapter_is_refused_if_it_needs_packed_modules(family, case):
    model_type, settings = CASES[case]
    model = load(family(model_type)[1])
    text = repr(model)
    if case in ("attention", "head"):
        assert "lora_A" in repr(peft.get_peft_model(model, peft.LoraConfig(**settings)))
        return
    with pytest.raises(NotImplementedError, match=r"target_.* asks for .* moefuse has packed"):
        peft.get_peft_model(model, peft.LoraConfig(**settings))
    assert repr(model) == text and not hasattr(model, "peft_config")


def test_every_way_to_a_new_adapter_is_checked(family, tmp_path):
    stock, folder = family("qwen3_moe")
    model, inject = load(folder), peft.inject_adapter_in_model
    train(stock, tmp_path, **STACKS | ATTENTION)
    keys = {"model.layers.1.mlp.experts.lora_A.weight": None}
    for setting, call in [
        ("target_modules", lambda: inject(peft.LoraConfig(target_modules="all-linear"), model)),
        ("target_modules", lambda: inject(peft.LoHaConfig(target_modules=["up_proj"]), model)),
        ("target_parameters", lambda: inject(peft.LoraConfig(**STACKS), model.model)),
        ("target_parameters", lambda: peft.PeftModel.from_pretrained(model.model, tmp_path)),
        (
            "modules_to_save",
            lambda: inject(peft.LoraConfig(**ATTENTION, modules_to_save=["gate"]), model),
        ),
        ("state_dict", lambda: inject(peft.LoraConfig(**ATTENTION), model, state_dict=keys)),
    ]:
        with pytest.raises(NotImplementedError, match=f"{setting} asks for"):
            call()
    config = peft.LoraConfig(target_modules="all-linear", exclude_modules=r".*\.mlp\..*")
    wrapper = peft.get_peft_model(model, config)
    with pytest.raises(NotImplementedError, match="target_parameters asks for"):
        wrapper.add_adapter("more", peft.LoraConfig(**STACKS))
    assert list(wrapper.peft_config) == ["default"]


def test_tied_experts_are_refused(family, tmp_path):
    model = load(family("diffusion_gemma")[1])
    for side in ("encoder.language_model", "decoder"):
        write_per_expert(tmp_path, {f"model.{side}.layers.0.experts": (64, 32)})
        with pytest.raises(NotImplementedError, match="experts is tied"):
            mf.load_adapter(model, tmp_path)


@pytest.mark.parametrize("scheme", ["expert", "tensor"])
def test_each_rank_takes_its_part(scheme, device, tmp_path, monkeypatch):
    sizes = {"moe_intermediate_size": 96, "shared_expert_intermediate_size": 64, "num_experts": 5}
    stock = random_model("qwen2_moe", **sizes)
    stock.save_pretrained(folder := tmp_path / "model")
    train(stock, tmp_path, **EVERYTHING)
    x = torch.randn(9, 64, generator=torch.Generator().manual_seed(0)).to(device)
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda *_, **__: None)

    def term(part):
        monkeypatch.setattr(Parallel, "join", lambda asked, _: part if asked else Parallel())
        model = load(folder, device, parallel=part.scheme)
        mf.load_adapter(model, tmp_path)
        return model.model.layers[1].mlp(x)

    total = sum(term(Parallel(scheme, rank=Share(rank, 3))) for rank in range(3))
    assert usual_error(total, term(Parallel())) < 0.01


def test_experts_in_several_formats(family, device, tmp_path):
    """Two experts are stored as FP8, which holds their values exactly."""
    stock, folder = family("qwen3_moe")
    draft = Draft.read(folder)
    draft.config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    for name in [each for each in draft.tensors if "experts.1." in each or "experts.4." in each]:
        draft.tensors[name] = draft.tensors[name].to(torch.float8_e4m3fn)
        draft.tensors[f"{name}_scale_inv"] = torch.ones(1, 1)
    model = load(draft.save(tmp_path / "model"), device, quantize=None, act_format="bf16")
    assert model.model.layers[0].mlp.formats[0] == "bf16+fp8_block"
    base, expected = logits(model), train(stock, tmp_path, **STACKS)
    mf.load_adapter(model, tmp_path)
    assert_adapted(model, expected, base)


def test_peft_adapts_the_experts_of_transformers_own_loader(family, device, tmp_path):
    from transformers import AutoModelForCausalLM

    stock, folder = family("qwen3_moe")
    expected = train(stock, tmp_path, **STACKS)
    model = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="moefuse").to(
        device
    )
    base = logits(model)
    assert_adapted(peft.PeftModel.from_pretrained(model, tmp_path), expected, base)
