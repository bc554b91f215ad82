"""The parts of the vLLM plugin that need no vLLM. tests/vllm_engine has the rest."""

import sys
from types import SimpleNamespace

import pytest

from moefuse.integrations._engines._settings import VARIABLES, read_settings
from moefuse.integrations._vllm import SWITCH, VLLM_VERSION, register


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    for name in (SWITCH, *VARIABLES):
        monkeypatch.delenv(name, raising=False)

    def assign(text):
        for assignment in text.split():
            monkeypatch.setenv(*assignment.split("="))

    return assign


@pytest.mark.parametrize("text", ["", "MOEFUSE_VLLM=0", "MOEFUSE_VLLM=False VLLM_MOE_CHUNK=x"])
def test_the_plugin_does_nothing_until_it_is_switched_on(environment, monkeypatch, text):
    monkeypatch.setitem(sys.modules, "vllm", None)  # Importing it would now raise.
    environment(text)
    register()
    environment("MOEFUSE_VLLM=1")
    with pytest.raises(ImportError):
        register()


def test_an_older_vllm_is_refused(environment, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__="0.34.0"))
    environment("MOEFUSE_VLLM=1")
    with pytest.raises(RuntimeError, match=f"this is 0.34.0; install vllm=={VLLM_VERSION}"):
        register()


@pytest.mark.parametrize(
    ("text", "table"),
    [
        ("", None),
        ("VLLM_MOE_CHUNK=64,128 VLLM_MOE_TOKEN_BOUNDARY=2048,4096", [(2048, 64), (4096, 128)]),
        ("PT_HPU_MOE_CHUNK=8 PT_HPU_MOE_TOKEN_BOUNDARY=9", None),
        ("VLLM_SUPPORT_MOE_CHUNK=false PT_HPU_MOE_CHUNK=8 PT_HPU_MOE_TOKEN_BOUNDARY=9", None),
        ("VLLM_SUPPORT_MOE_CHUNK=true PT_HPU_MOE_CHUNK=8 PT_HPU_MOE_TOKEN_BOUNDARY=9", [(9, 8)]),
    ],
)
def test_the_chunk_table_applies_exactly_when_it_is_enabled(environment, text, table):
    environment(f"{text} VLLM_MOE_SLICE_LENGTH=100")
    assert (read_settings().chunk_table, read_settings().slice_tokens) == (table, 100)


def test_adaptive_activations_and_rounding_are_asked_for_apart(environment):
    for text, expected in [
        ("", ("auto", False)),
        ("MOEFUSE_ACT_FORMAT=adaptive", ("adaptive", False)),
        ("MOEFUSE_ALLOW_REQUANTIZE=1", ("adaptive", True)),
    ]:
        environment(text)
        assert (read_settings().act_format, read_settings().allow_requantize) == expected


def test_the_flag_alone_gives_the_default_table(environment):
    environment("VLLM_SUPPORT_MOE_CHUNK=1")
    boundaries, chunks = zip(*read_settings().chunk_table, strict=True)
    assert boundaries == (64, 128, 1536, 1736, 2048, 3072, 4096)
    assert chunks == (64, 128, 512, 1024, 1536, 2048, 4096)


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("", 1),
        ("MAX_EXPERTS_PER_SLICE=-1", 1),
        ("MAX_EXPERTS_PER_SLICE=4", 2),
        ("MAX_EXPERTS_PER_SLICE=11", 1),
        ("VLLM_MOE_N_SLICE=8", 8),
        ("VLLM_MOE_N_SLICE=11", 10),
        ("MAX_EXPERTS_PER_SLICE=5 VLLM_MOE_N_SLICE=8", 2),
    ],
)
def test_the_slices_of_ten_experts(environment, text, count):
    environment(text)
    assert read_settings().count_slices(10) == count


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("MOEFUSE_VLLM=yes", "MOEFUSE_VLLM is 'yes'; it must be 1, true, 0 or false"),
        (
            "MOEFUSE_ACT_FORMAT=fp8",
            "MOEFUSE_ACT_FORMAT is 'fp8'; it must be auto, bf16 or adaptive",
        ),
        ("MOEFUSE_ALLOW_REQUANTIZE=yes", "MOEFUSE_ALLOW_REQUANTIZE is 'yes'"),
        ("VLLM_SUPPORT_MOE_CHUNK=2", "VLLM_SUPPORT_MOE_CHUNK is '2'"),
        ("VLLM_MOE_SLICE_LENGTH=0", "VLLM_MOE_SLICE_LENGTH is '0'; it must hold positive"),
        ("VLLM_MOE_SLICE_LENGTH=1,2", "it must be one number"),
        ("VLLM_MOE_N_SLICE=1.5", "VLLM_MOE_N_SLICE is '1.5'"),
        ("VLLM_MOE_CHUNK=64,128", "has 2 entries and VLLM_MOE_TOKEN_BOUNDARY has 0"),
        ("VLLM_MOE_TOKEN_BOUNDARY=64", "VLLM_MOE_CHUNK has 0 entries"),
        ("VLLM_SUPPORT_MOE_CHUNK=1 PT_HPU_MOE_CHUNK=8", "PT_HPU_MOE_TOKEN_BOUNDARY has 7"),
    ],
)
def test_a_bad_value_stops_vllm_as_it_starts(environment, monkeypatch, text, message):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__=f"{VLLM_VERSION}+cpu"))
    environment(f"MOEFUSE_VLLM=1 {text}")
    with pytest.raises(ValueError, match=message):
        register()
