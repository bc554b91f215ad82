"""The features of vLLM that move or replace the experts' weights."""

import re

import pytest
import torch

from checkpoint_tools import Draft
from vllm_engine.engine import FP8_LIMIT, assert_right, logits_error, needs_gpu, running, the_worker

# Between them: in-place and packed rows, shared experts, and a bias that nothing loads.
RELOADS = [
    ("deepseekv3-fp8-block", "direct"),
    ("mixtral-gptq", "direct"),
    ("kimik2-ct-int4-g32", "layerwise"),
    ("gptoss-mxfp4", "layerwise"),
]


def addresses(llm):
    return [each.data_ptr() for each in the_worker(llm).experts().get_expert_weights()]


def reload(llm, folder):
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})


@pytest.mark.parametrize(("name", "mode"), RELOADS)
def test_a_reload_reaches_the_whole_block_and_moves_nothing(
    checkpoint, monkeypatch, tmp_path, name, mode
):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    folder, expected = checkpoint(name)
    wrong = Draft.read(folder)
    in_block = (key for key in wrong.tensors if ".mlp." in key or "_moe." in key)
    changed = [key for key in in_block if not key.endswith(("_shape", "g_idx"))]
    for key in changed:  # Not all alike, which would only renumber stacked experts.
        tensor = wrong.tensors[key]
        wrong.tensors[key] = tensor.flip(0) if "experts." in key else tensor.roll(1, 0)
    with running(wrong.save(tmp_path / "wrong")) as llm:
        assert logits_error(llm, expected) > FP8_LIMIT
        before = addresses(llm), the_worker(llm).bytes_held()
        for _ in range(2):
            reload(llm, folder)
        assert_right(llm, expected)
        assert (addresses(llm), the_worker(llm).bytes_held()) == before


def test_dummy_weights_run_and_real_ones_can_follow(checkpoint):
    folder, expected = checkpoint("qwen3moe-modelopt-nvfp4")
    with running(folder, load_format="dummy") as llm:
        assert FP8_LIMIT < logits_error(llm, expected) < float("inf")
        tensors = Draft.read(folder).tensors.items()
        llm.collective_rpc("reload_weights", kwargs={"weights_iterator": iter(tensors)})
        assert_right(llm, expected)


@pytest.mark.parametrize("name", ["gptoss-mxfp4", "qwen3moe-modelopt-nvfp4"])
def test_load_balancing_can_move_an_expert_by_copying_its_rows(checkpoint, name):
    folder, expected = checkpoint(name)
    with running(folder) as llm:
        worker = the_worker(llm)
        before, count = worker.routed_output(expected), worker.experts().local_num_experts
        for rows in worker.experts().get_expert_weights():
            assert len(rows) == count
            rows.copy_(rows.roll(1, 0))
        moved = expected | {"topk_ids": (expected["topk_ids"] + 1) % count}
        assert torch.equal(worker.routed_output(moved), before)
        assert not torch.equal(worker.routed_output(expected), before)


@needs_gpu
def test_sleep_keeps_the_rows_or_discards_them_for_a_reload(checkpoint):
    folder, expected = checkpoint("kimik2-ct-int4-g32")
    with running(folder, enable_sleep_mode=True) as llm:
        llm.sleep(1)
        llm.wake_up()
        assert_right(llm, expected)
        llm.sleep(2)
        llm.wake_up()
        reload(llm, folder)
        assert_right(llm, expected)


@needs_gpu
@pytest.mark.parametrize("name", ["mixtral-bf16", "qwen3moe-ct-mxfp4"])
@pytest.mark.parametrize("option", ["cpu_offload_gb", "offload_group_size"])
def test_offloaded_rows_are_read_where_vllm_puts_them(checkpoint, name, option):
    folder, expected = checkpoint(name)
    with running(folder, **{option: 1}) as llm:
        assert_right(llm, expected)
        if option == "cpu_offload_gb":
            assert max(the_worker(llm).experts().parameters(), key=len)._vllm_is_uva_offloaded
            reload(llm, folder)
            assert_right(llm, expected)


@needs_gpu
@pytest.mark.parametrize("name", ["qwen3moe-ct-mxfp4", "deepseekv3-fp8-block"])
def test_experts_in_host_memory_share_the_budget(checkpoint, monkeypatch, name):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "layerwise")
    monkeypatch.setenv("MOEFUSE_EXPERT_MEMORY", "1KB")
    folder, expected = checkpoint(name)
    with pytest.raises(ValueError, match="need at least") as refused, running(folder):
        pass
    monkeypatch.setenv("MOEFUSE_EXPERT_MEMORY", re.findall(r"(\d+) bytes", str(refused.value))[1])
    with running(folder) as llm:
        assert_right(llm, expected)
        method = the_worker(llm).method()
        assert method.resident == method.moe.experts_per_token
        assert method.layers[0].cache_stats().misses > method.resident
        reload(llm, folder)
        assert_right(llm, expected)
