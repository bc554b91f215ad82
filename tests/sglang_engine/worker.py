"""SGLang's engine, adapted to a machine without its compiled kernels.

None of this touches the experts, their routers, the dispatchers or the weight loaders.
"""

import multiprocessing
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import deep_ep
import torch
from sglang.kernels.ops.memory import small_field_copy
from sglang.kernels.ops.sampling import argmax_jit
from sglang.srt.entrypoints import engine
from sglang.srt.layers import qk_norm
from sglang.srt.layers.attention import fused_set_kv_buffer
from sglang.srt.layers.attention import torch_native_backend as native
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.layers.moe.token_dispatcher import deepep
from sglang.srt.layers.rotary_embedding import factory
from sglang.srt.managers import scheduler
from sglang.srt.mem_cache import memory_pool
from sglang.srt.models.deepseek_common.attention_backend_handler import (
    AttentionBackendRegistry,
    AttnForwardMethod,
)

from sglang_engine import ON_GPU


def _deepep_buffer(group, hidden_size, param_bytes, deepep_mode, max_tokens, num_experts):
    state = deepep.DeepEPBuffer._state()
    state.buffer = state.buffer or deep_ep.Buffer(group, num_experts)
    return state.buffer


deepep.DeepEPBuffer.get_deepep_buffer = _deepep_buffer
deepep.DeepEPBuffer.clean_buffer = lambda: None
deepep.DeepEPDispatcher.prebuild = lambda _: None
deepep.sglang_per_token_group_quant_fp8 = deep_ep.to_fp8
# The dispatcher takes DeepGEMM for granted, but never calls it.
deepep.deep_gemm_wrapper = SimpleNamespace(
    ENABLE_JIT_DEEPGEMM=True, DEEPGEMM_SCALE_UE8M0=False, DEEPGEMM_BLACKWELL=False
)
# Its CPU version knows only YaRN.
factory.get_rope_cpu = lambda *arguments: factory.get_rope(*arguments[:-1])


def _attend(query, key, value, *, sinks, attn_mask, scale, is_causal, enable_gqa):
    """A sink is one more key, whose score is given and whose value is zero."""
    repeats = query.shape[1] // key.shape[1]
    key, value = (each.float().repeat_interleave(repeats, dim=1) for each in (key, value))
    scores = query.float() @ key.mT * scale
    seen = torch.ones(scores.shape[-2:], dtype=torch.bool).tril() if is_causal else attn_mask
    scores = scores if seen is None else scores.masked_fill(~seen, -torch.inf)
    sinks = sinks.float()[:, None, None].expand(*scores.shape[:-1], 1)
    return (torch.cat((scores, sinks), -1).softmax(-1)[..., :-1] @ value).to(query.dtype)


class WithSinks(native.TorchNativeAttnBackend):
    def forward(self, *arguments, sinks, **options):
        with patch.object(native, "scaled_dot_product_attention", partial(_attend, sinks=sinks)):
            return super().forward(*arguments, **options)


if ON_GPU:  # These would be compiled, and the first does not suit PyTorch's rotary embedding.
    fused_set_kv_buffer._is_cuda = qk_norm._is_cuda = False
    memory_pool.can_use_store_cache = lambda *_: False
    argmax_jit.can_argmax = lambda _: False
    small_field_copy._KERNEL_OK = False
else:
    ATTENTION_BACKENDS["triton"] = WithSinks  # gpt-oss insists on one of a few back ends.
    AttentionBackendRegistry.register("torch_native", lambda *_: AttnForwardMethod.MLA)
    native.TorchNativeAttnBackend.get_cpu_graph_seq_len_fill_value = lambda _: 1
    torch.cpu.empty_cache = lambda: None  # The load balancer calls it.


def run_scheduler(*arguments, **options):
    """A process that is spawned to run this imports the module, and so is adapted too."""
    scheduler.run_scheduler_process(*arguments, **options)


class Engine(engine.Engine):
    run_scheduler_process_func = staticmethod(run_scheduler)

    def __init__(self, **options):
        if not ON_GPU:  # SGLang would spawn its processes, and each would import it again.
            multiprocessing.set_start_method("fork", force=True)
            multiprocessing.set_start_method = lambda *_, **__: None
        super().__init__(**options)
