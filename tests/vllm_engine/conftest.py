import logging
from contextlib import suppress

import pytest
import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import (
    cleanup_dist_env_and_memory,
    init_distributed_environment,
    initialize_model_parallel,
)
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.models import registry
from vllm.plugins import load_general_plugins

from engine_tools import with_plain_linears
from samples import Samples

# vLLM would start a process, and import itself again, to look at each model's class.
registry._run_in_subprocess = lambda function: function()


@pytest.fixture
def checkpoint(vectors, tmp_path):
    """Gives a folder that vLLM can load, and the values that it should compute."""

    def prepare(name):
        samples = Samples(vectors / "checkpoints")
        draft = with_plain_linears(samples.path(name))
        # vLLM's FlashAttention decodes wrongly in a CUDA graph if every layer has a window that
        # is longer than the sequences and shorter than max_model_len. No prompt here fills either.
        if draft.config.get("sliding_window"):
            draft.config["sliding_window"] = 128
        return draft.save(tmp_path / name), samples.expected(name)

    return prepare


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    load_general_plugins()
    with set_current_vllm_config(VllmConfig()):
        init_distributed_environment(1, 0, f"file://{tmp_path_factory.mktemp('rank')}/s", 0, "gloo")
        initialize_model_parallel()
    yield
    cleanup_dist_env_and_memory()


@pytest.fixture
def config(one_rank):
    config = VllmConfig()
    with set_current_vllm_config(config):
        torch.manual_seed(0)
        yield config


@pytest.fixture
def plugin_log(monkeypatch):
    """The first engine sets up vLLM's logger anew, but keeps its children's filters."""
    messages = []
    keep = [lambda record: messages.append(record.getMessage()) or True]
    monkeypatch.setattr(logging.getLogger("vllm.moefuse"), "filters", keep)
    return messages


@pytest.fixture
def non_gated_experts(monkeypatch):
    """vLLM 0.35 refuses them on a CPU, whatever the kernel, in the last line of this method."""
    finish = FusedMoEConfig.__post_init__

    def finish_anyway(config):
        with suppress(NotImplementedError):
            finish(config)

    monkeypatch.setattr(FusedMoEConfig, "__post_init__", finish_anyway)
