"""Stands in for DeepEP, which needs several GPUs. It gives the same layouts, by all-gather.

Whatever DeepEP leaves undefined is NaN. The low-latency calls never read a value on the host.
"""

from types import SimpleNamespace

import torch
import torch.distributed as dist

FP8_MAX, FP8_BLOCK = 448, 128
_MOST_TOKENS = 32  # Of one rank.
_DONE = SimpleNamespace(current_stream_wait=lambda: None)


def to_fp8(x, *_, **__):
    """Codes, and their scales in column-major order."""
    blocks = x.float().unflatten(-1, (-1, FP8_BLOCK))
    scales = blocks.abs().amax(-1).clamp(min=1e-4) / FP8_MAX
    codes = (blocks / scales[..., None]).flatten(-2).to(torch.float8_e4m3fn)
    return codes, scales.mT.contiguous().mT


class Config:
    pass


class Buffer:
    num_sms = 0
    low_latency_mode = False
    capture = staticmethod(lambda: None)

    def __init__(self, group, num_experts):
        self.group, self.group_size = group, group.size()
        self.experts = num_experts // self.group_size
        self.first = group.rank() * self.experts

    def _gather(self, rows, fill=0):
        padded = rows.new_full((_MOST_TOKENS, rows.shape[1]), fill)
        padded[: len(rows)] = rows
        if self.group_size == 1:
            return padded
        parts = [torch.empty_like(padded.view(torch.uint8)) for _ in range(self.group_size)]
        dist.all_gather(parts, padded.view(torch.uint8), self.group)
        return torch.cat(parts).view(rows.dtype)

    def _local_ids(self, ids):
        ids = self._gather(ids, -1) - self.first
        return torch.where((ids >= 0) & (ids < self.experts), ids, -1)

    def _own_sums(self, terms, tokens):
        if self.group_size > 1:
            dist.all_reduce(terms, group=self.group)
        return terms[self.group.rank() * _MOST_TOKENS :][:tokens].bfloat16()

    def get_dispatch_layout(self, ids, num_experts, **_):
        counts = torch.bincount(ids[ids >= 0], minlength=num_experts).int()
        return None, None, counts, None, None

    def dispatch(self, x, *, topk_idx, topk_weights, **_):
        ids = self._local_ids(topk_idx)
        mine = (ids >= 0).any(1)
        is_fp8 = isinstance(x, tuple)
        x = tuple(self._gather(part)[mine] for part in x) if is_fp8 else self._gather(x)[mine]
        weights = torch.where(ids >= 0, self._gather(topk_weights), 0)
        counts = torch.bincount(ids[ids >= 0], minlength=self.experts).tolist()
        return x, ids[mine], weights[mine], counts, (mine, len(topk_idx)), _DONE

    def combine(self, y, handle, **_):
        assert y.dtype == torch.bfloat16 and y.is_contiguous()
        mine, tokens = handle
        terms = torch.zeros(len(mine), y.shape[1], device=y.device)
        terms[mine] = y.float()
        return self._own_sums(terms, tokens), None, _DONE

    def low_latency_dispatch(self, x, topk_idx, *_, use_fp8, **__):
        rows, ids = self._gather(x), self._local_ids(topk_idx)
        chosen = ids == torch.arange(self.experts, device=x.device)[:, None, None]  # [E, T, k]
        counts = chosen.any(2).sum(1, dtype=torch.int32)
        order = chosen.any(2).int().argsort(dim=1, descending=True, stable=True)
        busy = (torch.arange(len(rows), device=x.device) < counts[:, None])[..., None]
        batches = torch.where(busy, rows[order], torch.nan)
        handle = chosen, order, busy
        return to_fp8(batches) if use_fp8 else batches, counts, handle, _DONE, lambda: None

    def low_latency_combine(self, *, x, topk_weights, handle, **_):
        assert x.dtype == torch.bfloat16 and x.is_contiguous()
        chosen, order, busy = handle
        places = order.argsort(dim=1)[..., None].expand_as(x)
        by_token = torch.where(busy, x.float(), 0).gather(1, places)
        weights = torch.where(chosen, self._gather(topk_weights), 0).sum(2)
        terms = (by_token * weights[..., None]).sum(0)
        return self._own_sums(terms, len(topk_weights)), _DONE, lambda: None
