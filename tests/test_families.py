"""Today's models: each block computes what transformers' does, or what its formulas say."""

import pytest
import torch

import moefuse as mf
from checkpoint_tools import relative_error
from families import RELEASES, build_model, random_tokens
from moefuse.cli import main
from test_block_parts import Operators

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
