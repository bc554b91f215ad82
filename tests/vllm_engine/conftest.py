from contextlib import suppress

import pytest
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

from engine_tools import with_plain_linears
from samples import Samples


@pytest.fixture
def checkpoint(vectors, tmp_path):
    """Gives a folder that vLLM can load, and the values that it should compute."""

    def prepare(name):
        samples = Samples(vectors / "checkpoints")
        return with_plain_linears(samples.path(name)).save(tmp_path / name), samples.expected(name)

    return prepare


@pytest.fixture
def non_gated_experts(monkeypatch):
    """vLLM refuses them on a CPU, whatever the kernel, in the last line of this method."""
    finish = FusedMoEConfig.__post_init__

    def finish_anyway(config):
        with suppress(NotImplementedError):
            finish(config)

    monkeypatch.setattr(FusedMoEConfig, "__post_init__", finish_anyway)
