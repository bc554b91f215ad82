"""Real exchanges between two data-parallel ranks, over gloo, in both layouts."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import get_dp_group, init_distributed_environment, initialize_model_parallel
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.oracle import base as oracle
from vllm.model_executor.layers.fused_moe.prepare_finalize.alltoall_batched import (
    AllToAllBatchedPrepareAndFinalize,
)
from vllm.plugins import load_general_plugins

from checkpoint_tools import relative_error
from engine_tools import LIMIT
from vllm_engine import ON_GPU
from vllm_engine.modular_layers import EXPERTS, build, expected, tokens
from vllm_engine.test_lora_layers import TOKENS as LORA_TOKENS
from vllm_engine.test_lora_layers import Wrapped

TOKENS = [19, 5]


def supply_collectives(group):
    """vLLM's CPU communicator lacks these two."""

    def all_gatherv(tensors, dim, sizes):
        ranks = [None] * group.world_size
        torch.distributed.all_gather_object(ranks, tensors, group.cpu_group)
        return [torch.cat(parts, dim) for parts in zip(*ranks, strict=True)]

    def reduce_scatterv(tensor, dim, sizes):
        torch.distributed.all_reduce(tensor, group=group.cpu_group)
        return tensor.split(sizes, dim)[group.rank_in_group]

    group.all_gatherv, group.reduce_scatterv = all_gatherv, reduce_scatterv
    group.reduce_scatterv_into_output = lambda tensor, out, **cut: out.copy_(
        reduce_scatterv(tensor, **cut)
    )


def check(config, rank, name):
    config.compilation_config.static_forward_context.clear()
    built = build(renormalize=False)
    x, logits = tokens(TOKENS[rank], seed=rank + 20)
    with set_forward_context(None, config, len(x), torch.tensor(TOKENS)):
        error = relative_error(built.runner(x, logits), expected(built.values, x, logits))
    experts = built.runner.routed_experts.quant_method.moe_kernel.fused_experts
    print(f"rank {rank}, {name}: {type(experts).__name__} has an error of {error:.2%}")
    assert error < LIMIT, (name, error)


def check_lora(config, rank):
    """A rank serves the other's adapters even while its own tokens have none."""
    config.compilation_config.static_forward_context.clear()
    wrapped, inputs = Wrapped(config), tokens(LORA_TOKENS, seed=rank + 20)
    wrapped.load(1, seed=30)
    wrapped.choose([1, -1, 1] if rank else [-1])
    own = wrapped.wrapper.token_lora_indices.int()  # Only the GPU's wrapper has these in int32.
    wrapped.wrapper.token_mapping_meta = SimpleNamespace(token_lora_mapping=own)
    with set_forward_context(None, config, LORA_TOKENS, torch.tensor([LORA_TOKENS] * 2)):
        assert relative_error(wrapped.layer(*inputs), wrapped.expected(*inputs)) < LIMIT
    config.lora_config = None


def run_rank(rank, store):
    load_general_plugins()
    config = VllmConfig()
    parallel = config.parallel_config
    torch.distributed.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)
    with set_current_vllm_config(config):
        init_distributed_environment(2, rank, local_rank=rank, backend="gloo")
        parallel.data_parallel_size, parallel.data_parallel_rank = 2, rank
        parallel.enable_expert_parallel = True
        initialize_model_parallel()
        supply_collectives(get_dp_group())
        check(config, rank, "all-gather")

        parallel.enable_expert_parallel = False
        check(config, rank, "all-gather with experts cut in two")
        check_lora(config, rank)

        # vLLM builds this transport for Intel's GPUs alone.
        parallel.enable_expert_parallel, parallel.all2all_backend = True, "mooncake_ep"
        transport = AllToAllBatchedPrepareAndFinalize(max(TOKENS), EXPERTS // 2, 2, rank)
        with mock.patch.object(oracle, "maybe_make_prepare_finalize", return_value=transport):
            check(config, rank, "all-to-all")


@pytest.mark.skipif(ON_GPU, reason="NCCL would need a GPU for each rank")
def test_each_rank_gets_its_own_tokens_results(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store",), nprocs=2)
