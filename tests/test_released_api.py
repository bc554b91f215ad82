"""Every public name, argument, flag and variable of each release still works."""

import json
import pkgutil
import tomllib
from pathlib import Path

import pytest
import torch

import moefuse as mf
import public_api
from moefuse.integrations._engines._settings import read_settings
from moefuse.integrations._vllm import register

TESTS = Path(__file__).parent
SNAPSHOTS = sorted(TESTS.glob("released/*/api.json"))


@pytest.fixture(params=SNAPSHOTS, ids=lambda path: path.parent.name)
def released(request):
    return json.loads(request.param.read_text())


def parameters(signature):
    """The positional names in order, and each name's default, which is "" if it has none."""
    words = [word.partition("=") for word in signature.split()]
    names = [name for name, _, _ in words]
    end = next((index for index, name in enumerate(names) if name[0] == "*"), len(names))
    return names[:end], {name: default for name, _, default in words if name != "*"}


def serves(new, old):
    """Whether each call of the old signature means the same to the new one."""
    if old is None or new is None or old.startswith("="):
        return new == old
    (new_order, new_defaults), (old_order, old_defaults) = parameters(new), parameters(old)
    return (
        new_order[: len(old_order)] == old_order
        and all(name in new_defaults for name in old_defaults)
        and all(new_defaults[name] == value for name, value in old_defaults.items() if value)
        and all(v or k in old_defaults or k[0] == "*" for k, v in new_defaults.items())
    )


@pytest.mark.parametrize(
    ("new", "is_served"),
    [
        ("a b=1 * c=2", True),
        ("a=0 b=1 d=3 * e=4 c=2", True),
        ("a b=1 c=2", True),
        ("b=1 a=0 * c=2", False),
        ("a * b=1 c=2", False),
        ("a b=5 * c=2", False),
        ("a b * c=2", False),
        ("a b=1", False),
        ("a b=1 * c=2 d", False),
        (None, False),
    ],
)
def test_the_comparison_of_signatures(new, is_served):
    assert serves(new, "a b=1 * c=2") == is_served


def test_python_names(released):
    names, broken = released["python"], []
    for path, old in names.items():
        if isinstance(old, str) and old.startswith("see "):
            old = names[old.removeprefix("see ")]
        new = public_api.describe(pkgutil.resolve_name(path))
        if isinstance(old, dict):
            broken += [f"{path}.{k}" for k in old if k not in new or not serves(new[k], old[k])]
        elif not serves(new, old):
            broken.append(path)
    assert not broken


def test_operators(released):
    for name, old in released["operators"].items():
        schema = getattr(torch.ops.moefuse, name).default._schema
        assert schema.is_backward_compatible_with(torch._C.parse_schema(old)), name


def test_flags(released):
    flags, old_flags = public_api.flags(), released["flags"]
    for flag, (count, required, default, choices) in old_flags.items():
        new_count, now_required, new_default, new_choices = flags[flag]
        assert new_count == count or (count, new_count) in ((None, "?"), ("+", "*")), flag
        assert required or (not now_required and new_default == default), flag
        assert new_choices is None or set(choices or [None]) <= set(new_choices), flag
    commands = {flag.rpartition(" ")[0] for flag in old_flags}
    for flag, (_, required, _, _) in flags.items():
        assert not required or flag in old_flags or flag.rpartition(" ")[0] not in commands, flag


def test_entry_points():
    project = tomllib.loads((TESTS.parent / "pyproject.toml").read_text())["project"]
    plugin = project["entry-points"]["vllm.general_plugins"]["moefuse"]
    for path in (project["scripts"]["moefuse"], plugin):
        assert callable(pkgutil.resolve_name(path))


def test_variables_of_the_layer(monkeypatch, tmp_path):
    def build():
        return mf.MoE(*[torch.ones(1, 16, 16).bfloat16()] * 2, activation="relu")

    monkeypatch.setenv("MOEFUSE_BACKEND", "reference")
    assert build().backend == "reference"
    build().tune([1], top_k=1, path=tmp_path / "tuning.json")
    assert not build().plan(1, 1).passes[0].tuned
    monkeypatch.setenv("MOEFUSE_TUNING", str(tmp_path / "tuning.json"))
    assert build().plan(1, 1).passes[0].tuned


@pytest.mark.parametrize(
    "name",
    [
        "MOEFUSE_VLLM",
        "VLLM_MOE_SLICE_LENGTH",
        "VLLM_MOE_CHUNK",
        "VLLM_MOE_TOKEN_BOUNDARY",
        "VLLM_SUPPORT_MOE_CHUNK",
        "PT_HPU_MOE_CHUNK",
        "PT_HPU_MOE_TOKEN_BOUNDARY",
        "MAX_EXPERTS_PER_SLICE",
        "VLLM_MOE_N_SLICE",
    ],
)
def test_variables_of_the_vllm_plugin_are_read(monkeypatch, name):
    """test_vllm_settings.py holds what their values mean."""
    monkeypatch.setenv("VLLM_SUPPORT_MOE_CHUNK", "1")
    monkeypatch.setenv(name, "nonsense")
    with pytest.raises(ValueError, match=f"{name} is 'nonsense'"):
        register() if name == "MOEFUSE_VLLM" else read_settings()
