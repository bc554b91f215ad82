"""Lets vLLM's own release run on a CPU.

Its wheel has the CPU platform's Python but only CUDA kernels. Triton's interpreter runs the model
runner's kernels, and the functions here stand in for paged attention. None of this touches the
experts, their routers or the weight loaders.
"""

import torch
from vllm import _cpu_ops


def write_cache(key, value, key_cache, value_cache, slots, *_, **__):
    """A cache is [blocks, heads, block size, head size]."""
    size = key_cache.shape[2]
    (tokens,) = torch.where(slots >= 0)
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache[slots[tokens] // size, :, slots[tokens] % size] = new[tokens]


def attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, **call):
    assert call["causal"] and not call["softcap"] and call["alibi_slopes"] is None
    size, repeats = key_cache.shape[2], query.shape[1] // key_cache.shape[1]
    for request, length in enumerate(seq_lens.tolist()):
        start, stop = query_start_loc[request : request + 2].tolist()
        positions = torch.arange(length)
        blocks = call["block_table"][request, positions // size].long()
        key, value = (
            cache[blocks, :, positions % size].float().repeat_interleave(repeats, dim=1)
            for cache in (key_cache, value_cache)
        )
        scores = torch.einsum("qhd,khd->hqk", query[start:stop].float(), key) * call["scale"]
        distance = positions[length - (stop - start) :, None] - positions
        window = call["sliding_window"] if call["sliding_window"] > 0 else length
        scores.masked_fill_((distance < 0) | (distance >= window), -torch.inf)
        if call["s_aux"] is not None:
            sinks = call["s_aux"].float()[:, None, None].expand(-1, stop - start, 1)
            scores = torch.cat((scores, sinks), dim=-1)
        weights = scores.softmax(-1)[..., :length]
        output[start:stop] = torch.einsum("hqk,khd->qhd", weights, value)


def install():
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    _cpu_ops.cpu_attn_reshape_and_cache = write_cache
    _cpu_ops.cpu_attention_with_kv_cache = attend
