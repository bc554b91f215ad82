# mypy: allow-untyped-defs, allow-incomplete-defs
"""Triton kernels for the steps around a peer's GEMMs: sorting, activation, quantising, combining.

A pair is one slot of one token. Sorting gives each local pair a row, with the rows of an expert
together. Every kernel waits for its predecessor itself, so that its launch can overlap.
"""

import triton
import triton.language as tl

# Counters lie a cache line apart, so that atomics on different experts do not queue together.
COUNTER_STRIDE = tl.constexpr(32)
GROUP = tl.constexpr(128)


@triton.jit
def _wait(PDL: tl.constexpr):
    if PDL:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def _local_expert(ids, pair, pairs, offset, experts):
    expert = tl.load(ids + pair, pair < pairs, other=-1) - offset
    return expert, (expert >= 0) & (expert < experts)


@triton.jit(do_not_specialize=["pairs", "offset", "experts"])
def count_pairs(ids, counters, ranks, pairs, offset, experts, CHUNK: tl.constexpr):
    """Counts each expert's pairs and gives every pair a place among them."""
    pair = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    expert, local = _local_expert(ids, pair, pairs, offset, experts)
    rank = tl.atomic_add(counters + expert * COUNTER_STRIDE, 1, local, sem="relaxed")
    tl.store(ranks + pair, rank, local)


@triton.jit(
    do_not_specialize=["pairs", "offset", "experts", "tile", "row_alignment", "tile_capacity"]
)
def sort_pairs(
    ids, counters, ranks, row_of_pair, pair_of_row, expert_of_row, counts_out, starts_out,
    expert_of_tile, packed_tiles, tile_total, pairs, offset, experts, tile, row_alignment,
    tile_capacity, BINS: tl.constexpr, CHUNK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program for each expert. Without `counters`, each counts all the pairs itself."""
    _wait(PDL)
    me = tl.program_id(0)
    bins = tl.arange(0, BINS)
    lanes = tl.arange(0, CHUNK)
    if counters is None:
        expert, local = _local_expert(ids, lanes, pairs, offset, experts)
        counts = tl.histogram(tl.where(local, expert, 0), BINS, mask=local)
    else:
        counts = tl.load(counters + bins * COUNTER_STRIDE, bins < experts, other=0)
    tiles = tl.cdiv(counts, tile)
    sizes = tl.where(row_alignment == 1, counts, tiles * tile)
    count = tl.sum(tl.where(bins == me, counts, 0))
    start = tl.sum(tl.where(bins < me, sizes, 0))
    first_tile = tl.sum(tl.where(bins < me, tiles, 0))
    used_tiles = tl.sum(tiles)
    size = tl.cdiv(count, row_alignment) * row_alignment

    if counters is None:
        mine = expert == me
        row = start + tl.cumsum(mine.to(tl.int32), 0) - 1
        tl.store(row_of_pair + lanes, row, mine)
        tl.store(pair_of_row + row, lanes, mine)
        tl.store(row_of_pair + lanes, -1, (me == 0) & (lanes < pairs) & ~local)
    else:
        starts = tl.cumsum(sizes, 0) - sizes
        for first in range(me * CHUNK, pairs, experts * CHUNK):
            pair = first + lanes
            expert, local = _local_expert(ids, pair, pairs, offset, experts)
            row = tl.gather(starts, tl.where(local, expert, 0), 0) + tl.load(ranks + pair, local)
            tl.store(row_of_pair + pair, tl.where(local, row, -1), pair < pairs)
            tl.store(pair_of_row + row, pair, local)

    span = tl.arange(0, 256)
    tl.store(pair_of_row + start + count + span, pairs, count + span < size)
    tl.store(counts_out + me, count)
    tl.store(starts_out + me, start)
    tl.store(starts_out + experts, start + size, me == experts - 1)
    tl.store(tile_total, used_tiles, me == 0)
    for first in range(0, tl.cdiv(count, tile), 256):
        index = first + span
        tl.store(expert_of_tile + first_tile + index, me, index * tile < count)
        tl.store(packed_tiles + first_tile + index, (index << 16) | me, index * tile < count)
    for unused in range(used_tiles + me, tile_capacity, experts):
        tl.store(expert_of_tile + unused, -1)
        tl.store(packed_tiles + unused, -1)
        if expert_of_row is not None:
            tl.store(expert_of_row + unused * tile + span, -1, span < tile)
    if expert_of_row is not None:
        for first in range(0, size, 256):
            index = first + span
            tl.store(expert_of_row + start + index, tl.where(index < count, me, -1), index < size)


@triton.jit
def _tile(columns, ROWS: tl.constexpr):
    """This program's rows, and its group of columns."""
    groups = tl.cdiv(columns, GROUP)
    group = tl.program_id(0) % groups
    return (
        tl.program_id(0) // groups * ROWS + tl.arange(0, ROWS),
        group,
        group * GROUP + tl.arange(0, GROUP),
    )


@triton.jit
def _encode(values, out, scales, multiplier):
    """FP32 values in the type of `out`, and each row's scale if there are `scales`."""
    scale = tl.maximum(tl.max(tl.abs(values), 1) / 448.0, 1e-12)
    if scales is not None:
        values = tl.clamp(values * (1.0 / scale)[:, None], -448.0, 448.0)
    elif multiplier is not None:
        values = tl.clamp(values * (1.0 / tl.load(multiplier)), -448.0, 448.0)
    return values.to(out.dtype.element_ty), scale


@triton.jit
def _store(out, scales, row_stride, group_stride, codes, scale, row, valid, group, column, columns):
    row = row.to(tl.int64)
    tl.store(out + row[:, None] * columns + column, codes, valid[:, None] & (column < columns))
    if scales is not None:
        tl.store(scales + row * row_stride + group * group_stride, scale, valid)


@triton.jit(do_not_specialize=["tokens", "row_stride", "group_stride"])
def stage_tokens(
    x, row_of_pair, out, scales, multiplier, row_stride, group_stride, tokens, columns,
    TOP_K: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Encodes x; with `row_of_pair`, copies each token to the row of each of its local pairs."""
    _wait(PDL)
    token, group, column = _tile(columns, ROWS)
    valid = token < tokens
    source = x + token.to(tl.int64)[:, None] * columns + column
    values = tl.load(source, valid[:, None] & (column < columns), other=0.0).to(tl.float32)
    codes, scale = _encode(values, out, scales, multiplier)
    if row_of_pair is None:
        _store(
            out,
            scales,
            row_stride,
            group_stride,
            codes,
            scale,
            token,
            valid,
            group,
            column,
            columns,
        )
    else:
        for slot in tl.static_range(TOP_K):
            row = tl.load(row_of_pair + token * TOP_K + slot, valid, other=-1)
            _store(
                out,
                scales,
                row_stride,
                group_stride,
                codes,
                scale,
                row,
                row >= 0,
                group,
                column,
                columns,
            )


@triton.jit(do_not_specialize=["pairs", "row_stride", "group_stride"])
def activate(
    z, row_of_pair, out, scales, multiplier, row_stride, group_stride, pairs, columns,
    SORTED: tl.constexpr, GATED: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """SwiGLU over gate and up halves, or ReLU², then encodes. Rows stay where they are."""
    _wait(PDL)
    pair, group, column = _tile(columns, ROWS)
    row = tl.load(row_of_pair + pair, pair < pairs, other=-1)
    valid = row >= 0
    if not SORTED:
        row = pair
    mask = valid[:, None] & (column < columns)
    source = z + row.to(tl.int64)[:, None] * columns * (2 if GATED else 1) + column
    gate = tl.load(source, mask, other=0.0).to(tl.float32)
    if GATED:
        h = gate * tl.sigmoid(gate) * tl.load(source + columns, mask, other=0.0).to(tl.float32)
    else:
        h = tl.maximum(gate, 0.0) * gate
    codes, scale = _encode(h, out, scales, multiplier)
    _store(out, scales, row_stride, group_stride, codes, scale, row, valid, group, column, columns)


@triton.jit
def combine(
    y, row_of_pair, weights, out, columns,
    TOP_K: tl.constexpr, SORTED: tl.constexpr, WIDTH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    _wait(PDL)
    blocks = tl.cdiv(columns, WIDTH)
    token = tl.program_id(0) // blocks
    column = tl.program_id(0) % blocks * WIDTH + tl.arange(0, WIDTH)
    total = tl.zeros([WIDTH], tl.float32)
    for slot in tl.static_range(TOP_K):
        pair = token * TOP_K + slot
        row = tl.load(row_of_pair + pair)
        source = y + (row if SORTED else pair).to(tl.int64) * columns + column
        values = tl.load(source, (row >= 0) & (column < columns), other=0.0)
        total += tl.load(weights + pair) * values.to(tl.float32)
    tl.store(out + token.to(tl.int64) * columns + column, total.to(tl.bfloat16), column < columns)


@triton.jit
def interleaved_swiglu(z):
    """An epilogue for a GEMM whose even columns are gates."""
    gate, up = tl.split(tl.reshape(z, (z.shape[0], z.shape[1] // 2, 2)))
    return gate * tl.sigmoid(gate) * up


@triton.jit
def squared_relu(z):
    return tl.maximum(z, 0.0) * z
