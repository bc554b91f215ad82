"""The steps around a peer's two GEMMs, fused so that the glue costs the peer little."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from triton import cdiv, next_power_of_2

from moefuse.bench._peers import kernels
from moefuse.bench._problem import Batch, Call
from moefuse.bench._reference import static_scales
from moefuse.bench._routings import local_ids

# Up to this many pairs, one launch sorts them.
_ONE_LAUNCH_PAIRS = 2048
_CHUNK = 512


@dataclass(frozen=True)
class Sorted:
    """All are int32. A padding row has the pair count for its pair; anything else unused is -1."""

    row_of_pair: torch.Tensor
    pair_of_row: torch.Tensor
    expert_of_row: torch.Tensor | None
    counts: torch.Tensor
    starts: torch.Tensor  # Each expert's first row, then the total.
    expert_of_tile: torch.Tensor
    packed_tiles: torch.Tensor  # A tile's number within its expert << 16 | the expert.
    tile_total: torch.Tensor


class Encoded(NamedTuple):
    """Rows in the activation format, with one static scale or with [rows, groups] of them."""

    values: torch.Tensor
    scale: torch.Tensor | None


def plain(weights: Any) -> torch.Tensor:
    """The values or codes of weights."""
    return weights if isinstance(weights, torch.Tensor) else weights.data


def interleave_halves(rows: torch.Tensor) -> torch.Tensor:
    """[E, 2I, ...] with gate rows first, to gate and up rows in turn."""
    return rows.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2).contiguous()


class Steps:
    """For the calls of one batch.

    Buffers and grids are sized for the batch's real routings. A server must size them for the worst
    case, so this favours the peers.
    """

    def __init__(self, batch: Batch) -> None:
        self._device = batch.problem.device
        self._act_format = batch.problem.case.act_format
        self._workload = workload = batch.problem.case.workload
        self._tokens = batch.tokens
        self.pairs = batch.tokens * workload.top_k
        self.rows_per_expert = batch.local_pairs / max(batch.active_experts, 1e-9)
        ids = [local_ids(workload, call.ids).flatten().cpu() for call in batch.calls]
        self._counts = torch.stack(
            [i.bincount(minlength=workload.local_experts + 1)[:-1] for i in ids]
        )
        self._x_scale, self._h_scale = (
            None if scale is None else torch.tensor([scale], device=self._device)
            for scale in static_scales(self._act_format)
        )
        self.pdl = self._device.type == "cuda" and torch.cuda.get_device_capability() >= (9, 0)
        self._launch = {"PDL": self.pdl, "launch_pdl": self.pdl}

    def empty(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self._device)

    def sort(
        self, call: Call, tile: int, padded: bool = True, expert_of_row: bool = False
    ) -> Sorted:
        """Tiles have `tile` rows, 256 at most. If `padded`, so that each expert starts on one."""
        experts, offset = self._workload.local_experts, self._workload.expert_offset
        tiles = max(1, int(((self._counts + tile - 1) // tile).sum(1).max()))
        rows = tiles * tile if padded else max(1, int(self._counts.sum(1).max()))
        # triton_kernels launches as many tiles as these rows could at worst make.
        capacity = tiles if padded else cdiv(rows, tile) + min(rows, experts)

        def table(size: int) -> torch.Tensor:
            return self.empty(size, dtype=torch.int32)

        out = Sorted(
            table(self.pairs), table(rows), table(rows) if expert_of_row else None, table(experts),
            table(experts + 1), table(capacity), table(capacity), table(1),
        )  # fmt: skip
        counters = ranks = None
        chunk = max(128, next_power_of_2(self.pairs))
        if self.pairs > _ONE_LAUNCH_PAIRS:
            counters, ranks = (
                table(experts * kernels.COUNTER_STRIDE.value).zero_(),
                table(self.pairs),
            )
            chunk = _CHUNK
            kernels.count_pairs[(cdiv(self.pairs, chunk),)](
                call.ids, counters, ranks, self.pairs, offset, experts, chunk
            )
        kernels.sort_pairs[(experts,)](
            call.ids, counters, ranks, *vars(out).values(), self.pairs, offset, experts, tile,
            tile if padded else 1, capacity, max(32, next_power_of_2(experts)), chunk,
            **self._launch,
        )  # fmt: skip
        return out

    def _destination(
        self, rows: int, columns: int, multiplier: torch.Tensor | None, group_major: bool
    ) -> tuple[Encoded, tuple[Any, ...]]:
        """New rows, and the arguments that tell a kernel how to fill them."""
        dtype = torch.bfloat16 if self._act_format == "bf16" else torch.float8_e4m3fn
        values = self.empty(rows, columns, dtype=dtype)
        if self._act_format != "fp8_block":
            return Encoded(values, multiplier), (values, None, multiplier, 0, 0)
        groups = cdiv(columns, kernels.GROUP.value)
        scales = self.empty(rows, groups, dtype=torch.float32)
        if group_major:
            scales = scales.view(groups, rows).T
        return Encoded(values, scales), (values, scales, None, *scales.stride())

    @staticmethod
    def _tiling(rows: int, columns: int) -> tuple[tuple[int], int]:
        at_once = 8 if rows <= 1024 else 32
        return (cdiv(rows, at_once) * cdiv(columns, kernels.GROUP.value),), at_once

    def stage(self, call: Call, order: Sorted | None = None, group_major: bool = False) -> Encoded:
        """x in the activation format: token by token, or copied to the sorted rows."""
        if order is None and self._act_format == "bf16":
            return Encoded(call.x, None)
        hidden = self._workload.hidden
        rows = self._tokens if order is None else len(order.pair_of_row)
        out, destination = self._destination(rows, hidden, self._x_scale, group_major)
        grid, at_once = self._tiling(self._tokens, hidden)
        kernels.stage_tokens[grid](
            call.x, order and order.row_of_pair, *destination, self._tokens, hidden,
            self._workload.top_k, at_once, **self._launch,
        )  # fmt: skip
        return out

    def activate(
        self, z: torch.Tensor, order: Sorted, by_row: bool, group_major: bool = False
    ) -> Encoded:
        """h from GEMM1's result, which is in the order of the sorted rows or else of the pairs."""
        columns = self._workload.intermediate
        out, destination = self._destination(len(z), columns, self._h_scale, group_major)
        grid, at_once = self._tiling(self.pairs, columns)
        kernels.activate[grid](
            z, order.row_of_pair, *destination, self.pairs, columns, by_row, self._workload.gated,
            at_once, **self._launch,
        )  # fmt: skip
        return out

    def combine(self, call: Call, y: torch.Tensor, order: Sorted, by_row: bool) -> torch.Tensor:
        out = torch.empty_like(call.x)
        hidden = self._workload.hidden
        width, warps = (256, 1) if self._tokens <= 64 else (1024, 4)
        kernels.combine[(self._tokens * cdiv(hidden, width),)](
            y, order.row_of_pair, call.weights, out, hidden, self._workload.top_k, by_row, width,
            num_warps=warps, **self._launch,
        )  # fmt: skip
        return out
