"""Today's models: each block computes what transformers' does, or what its formulas say."""

import copy
import re

import pytest
import torch

import moefuse as mf
from checkpoint_tools import Operators, relative_error
from dialects import DIALECTS
from families import RELEASES, build_model, kimi_k3, random_tokens
from moefuse.checkpoints._parts import Parts
from moefuse.cli import main

X, IDS = random_tokens()
LIMIT = 0.006  # Rounding to BF16 gives 0.002 to 0.004.
every_release = pytest.mark.parametrize("name", RELEASES)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """By name: the model, and a folder with its checkpoint."""
    built = {}

    def find(name):
        if name not in built:
            root = tmp_path_factory.mktemp(name)
            model = build_model(name, root / "stock")
            built[name] = model, model.draft.save(root / "makers")
        return built[name]

    return find


@every_release
def test_blocks_compute_what_the_model_does(models, device, name):
    model, folder = models(name)
    assert mf.load_block(folder).layer_index == RELEASES[name].layers[0]
    for layer in RELEASES[name].layers:
        expected = model.compute(layer, X, IDS)
        for path in [folder, folder.with_name("stock")] if model.stock else [folder]:
            block = mf.load_block(path, layer, device=device)
            assert relative_error(block(X.to(device), IDS.to(device)).cpu(), expected) < LIMIT
        for dtype in (torch.bfloat16, torch.float16):
            y = block(X.to(device, dtype), IDS.to(device))
            assert y.dtype == dtype and relative_error(y.cpu(), expected) < 2 * LIMIT
        assert block(X[:, :0].to(device), IDS[:, :0].to(device)).shape == X[:, :0].shape


@pytest.mark.parametrize("name", [name for name in RELEASES if RELEASES[name].is_one_call])
def test_a_block_without_norms_or_latents_is_one_operator(models, device, name):
    x, ids = X.to(device), IDS.to(device)
    for layer in RELEASES[name].layers:
        block = mf.load_block(models(name)[1], layer, device=device)
        with Operators() as operators:
            block(x, ids)
        assert operators.seen == ["moefuse"]


@every_release
def test_the_check_command_passes(models, device, name, capsys):
    assert main(["check", str(models(name)[1]), "--device", str(device)]) == 0
    assert "{0} of {0} blocks passed".format(len(RELEASES[name].layers)) in capsys.readouterr().out


@pytest.mark.parametrize("name", ["gemma-4", "kimi-k3"])
def test_the_check_command_covers_the_parts_around_the_call(models, name, monkeypatch):
    build = Parts.__init__

    def without_a_norm(self, *arguments):
        build(self, *arguments)
        del self.routed_output[0]

    monkeypatch.setattr(Parts, "__init__", without_a_norm)
    assert main(["check", str(models(name)[1]), "--device", "cpu"]) == 1


@pytest.mark.parametrize("name", ["deepseek-v4", "gemma-4", "kimi-k3"])
def test_a_block_compiles_whole_and_ignores_autocast(models, device, name):
    block, x, ids = mf.load_block(models(name)[1], device=device), X.to(device), IDS.to(device)
    y = block(x, ids)
    assert torch.equal(torch.compile(block, backend="eager", fullgraph=True)(x, ids), y)
    with torch.autocast(device.type, torch.bfloat16):
        assert torch.equal(block(x, ids), y)
    with pytest.raises(NotImplementedError, match="inference"):
        block(x.clone().requires_grad_(), ids).sum().backward()


def test_gemmas_router_logits_include_its_norm(models):
    model, folder = models("gemma-4")
    probabilities = model.stock.get_decoder().layers[0].router(X.flatten(0, 1))[0]
    logits = mf.load_block(folder).router_logits(X.bfloat16())
    assert relative_error(logits.softmax(-1).flatten(0, 1), probabilities) < 1e-5


def test_kimis_latent_norm_is_optional(tmp_path):
    draft = kimi_k3(latent_moe_use_norm=False).draft
    with pytest.raises(ValueError, match=r"routed_expert_norm\.weight is left over"):
        mf.load_block(draft.save(tmp_path))
    (name,) = (name for name in draft.tensors if "norm" in name)
    del draft.tensors[name]
    assert main(["check", str(draft.save(tmp_path)), "--device", "cpu"]) == 0


def test_names_as_released(models, tmp_path):
    """transformers saves V4 under "model.", and Qwen3-VL's stacks with K last."""
    changes = {
        "deepseek-v4": lambda name, tensor: (name.removeprefix("model."), tensor),
        "qwen3-vl": lambda name, tensor: (name, tensor.mT if ".experts." in name else tensor),
    }
    for name, change in changes.items():
        model, folder = models(name)
        draft = copy.copy(model.draft)
        draft.tensors = dict(change(*each) for each in draft.tensors.items())
        y = mf.load_block(draft.save(tmp_path / name))(X, IDS)
        assert torch.equal(y, mf.load_block(folder)(X, IDS))


@pytest.mark.parametrize(
    ("name", "routed", "shared"),
    [
        ("deepseek-v4", "v4-fp4", "v4-fp8-ue8m0"),
        ("deepseek-v4", "v4-nvfp4", "v4-fp8-ue8m0"),
        ("kimi-k3", "ct-mxfp4", None),
        ("minimax-m3", "m3-mxfp8", "m3-mxfp8"),
        ("step-3.7", "fp8-block", None),
    ],
)
def test_formats_as_released(models, tmp_path, device, name, routed, shared):
    plain, packed = (copy.deepcopy(models(name)[0].draft) for _ in range(2))
    text = packed.config.get("text_config", packed.config)
    text["quantization_config"] = DIALECTS[routed].settings
    torch.manual_seed(0)
    for key, tensor in plain.tensors.items():
        is_routed = re.search(r"\.(experts\.\d+\.w\d|moe\.\w+_proj)\.weight", key)
        dialect = routed if is_routed else shared if "shared_experts" in key else None
        if dialect:
            parts, matrices = [], tensor.view(-1, *tensor.shape[-2:])  # Step's are stacks.
            for matrix in matrices:
                values, stored = DIALECTS[dialect].write(matrix.shape, matrix.std())
                matrix.copy_(values)
                parts.append(stored)
            del packed.tensors[key]
            for role, part in stored.items():
                whole = torch.stack([each[role] for each in parts]) if parts[1:] else part
                packed.tensors[key.removesuffix("weight") + role] = whole
    expected = mf.load_block(plain.save(tmp_path / "plain"), 1)(X)
    block = mf.load_block(packed.save(tmp_path / "packed"), 1, device=device, act_format="bf16")
    assert block.formats == (DIALECTS[routed].runs_as,) * 2
    assert relative_error(block(X.to(device)).cpu(), expected) < LIMIT


@pytest.mark.parametrize("name", ["deepseek-v4", "gemma-4", "kimi-k3", "minimax-m3", "step-3.7"])
def test_no_tensor_can_be_missing_or_left_over(models, tmp_path, name):
    model, folder = models(name)
    layer, draft = RELEASES[name].layers[0], copy.copy(model.draft)
    names = mf.load_block(folder)._stored.names()
    whole = {key: draft.tensors[key] for key in names}
    draft.tensors = whole
    expected = model.compute(layer, X, IDS)
    assert relative_error(mf.load_block(draft.save(tmp_path))(X, IDS), expected) < LIMIT
    for key in [key for key in names if not re.search(r"experts\.[0-6]\.", key)]:
        extra = f"{key.rpartition('.')[0]}.surplus"
        without = {other: tensor for other, tensor in whole.items() if other != key}
        for draft.tensors, cause in [(without, key), (whole | {extra: X}, f"{extra} is left over")]:
            with pytest.raises(ValueError, match=re.escape(cause.removesuffix(".weight"))):
                mf.load_block(draft.save(tmp_path))


def test_hash_routing_needs_token_ids_and_a_sound_table(models, tmp_path):
    model, folder = models("deepseek-v4")
    block = mf.load_block(folder, 0)
    with pytest.raises(ValueError, match=r"layer 0 .* block\(x, input_ids\)"):
        block(X)
    with pytest.raises(ValueError, match=r"input_ids has shape \[12, 2\]"):
        block(X, IDS.T)
    with pytest.raises(TypeError, match="input_ids"):
        block(X, IDS.tolist())
    with pytest.raises(ValueError, match="1000"):
        block(X, torch.full_like(IDS, 1000))
    assert relative_error(block(X, IDS), model.compute(0, X, IDS)) < LIMIT

    draft = copy.deepcopy(model.draft)
    draft.config["num_hash_layers"] = 2
    with pytest.raises(ValueError, match=r"layers\.1\.ffn\.gate\.tid2eid is missing"):
        mf.load_block(draft.save(tmp_path), 1)
    draft.tensors["model.layers.0.ffn.gate.tid2eid"][5, 1] = 8
    with pytest.raises(ValueError, match="tid2eid names expert 8, but the config has 8"):
        mf.load_block(draft.save(tmp_path), 0)
