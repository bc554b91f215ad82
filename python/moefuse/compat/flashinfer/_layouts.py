"""FlashInfer's orders of rows and scales, and their inverses.

Private functions work on the last two dimensions, so they take one expert or all of them.
"""

import math
from typing import Any

import torch

from moefuse._arguments import dense, require_type
from moefuse.compat._checks import HALVES, SCALE_BYTES, as_bytes, ranked, shaped, typed
from moefuse.compat.flashinfer.tllm_enums import SfLayout

TWO_BYTES = (*HALVES, torch.int16, torch.uint16)  # Labels of INT4's scales, whose bits are BF16.
_TILE_ROWS = {SfLayout.layout_128x4: 128, SfLayout.layout_8x4: 8}


def _require_multiple(what: str, size: int, multiple: int) -> None:
    if multiple < 1 or size % multiple:
        raise ValueError(f"the number of {what} is {size}; it must be a multiple of {multiple}")


def source_rows(rows: int, tile: int | None, gated: bool, device: torch.device) -> torch.Tensor:
    """The source of each row after the gate interleave if `gated`, then the shuffle for `tile`."""
    order = torch.arange(rows, device=device)
    if gated:
        _require_multiple("rows", rows, 2)
        order = order.view(2, -1).T.flatten()
    if tile is not None:
        block = 32 if tile % 128 == 0 else 16
        _require_multiple("rows", rows, block)
        order = order.view(-1, 8, block // 8).mT.flatten()
    return order


def shuffle_rows(matrix: torch.Tensor, tile: int | None, gated: bool) -> torch.Tensor:
    order = source_rows(matrix.shape[-2], tile, gated, matrix.device)
    return as_bytes(matrix).index_select(-2, order).view(matrix.dtype)


def unshuffle_rows(experts: torch.Tensor, tile: int, gated: bool) -> torch.Tensor:
    """Restores the order of dimension 1."""
    order = source_rows(experts.shape[1], tile, gated, experts.device).argsort()
    return as_bytes(experts).index_select(1, order).view(experts.dtype)


def swizzled_shape(rows: int, columns: int, layout: SfLayout) -> tuple[int, int]:
    if layout is SfLayout.layout_linear:
        return rows, columns
    return rows + -rows % _TILE_ROWS[layout], columns + -columns % 4


def swizzle(scales: torch.Tensor, layout: SfLayout = SfLayout.layout_128x4) -> torch.Tensor:
    """The result has the padded shape, in which callers pass it around."""
    if layout is SfLayout.layout_linear:
        return scales
    if scales.element_size() == 1 and scales.dtype != torch.uint8:
        return swizzle(as_bytes(scales), layout).view(scales.dtype)
    rows, columns = swizzled_shape(scales.shape[-2], scales.shape[-1], layout)
    padding = (0, columns - scales.shape[-1], 0, rows - scales.shape[-2])
    padded = torch.nn.functional.pad(scales, padding) if any(padding) else scales
    band = min(_TILE_ROWS[layout], 32)
    tiles = padded.reshape(-1, _TILE_ROWS[layout] // band, band, columns // 4, 4)
    return tiles.transpose(1, 3).reshape(padded.shape)


def unswizzle(
    name: str, scales: torch.Tensor, *shape: int, layout: SfLayout = SfLayout.layout_128x4
) -> torch.Tensor:
    """Plain scales of `shape`, from any tensor that holds exactly the swizzled ones."""
    *experts, rows, columns = shape
    padded = (*experts, *swizzled_shape(rows, columns, layout))
    if scales.numel() != math.prod(padded):
        raise ValueError(
            f"{name} has shape {list(scales.shape)}; in {layout.name} it must hold "
            f"{list(padded)} scales"
        )
    if layout is SfLayout.layout_linear:
        return scales.reshape(shape)
    band = min(_TILE_ROWS[layout], 32)
    tiles = scales.reshape(-1, padded[-1] // 4, band, _TILE_ROWS[layout] // band, 4)
    return tiles.transpose(1, 3).reshape(padded)[..., :rows, :columns]


def to_blocks(matrix: torch.Tensor, width: int) -> torch.Tensor:
    _require_multiple("columns", matrix.shape[-1], width)
    return dense(matrix.unflatten(-1, (-1, width)).transpose(-2, -3))


def _fold_sizes(scales: torch.Tensor, rows: int, columns: int, group_size: int) -> tuple[int, int]:
    """How many columns and rows of a 64-row tile stay together."""
    if group_size not in (32, 64, 128):
        raise ValueError(f"group_size is {group_size}; expected 32, 64 or 128")
    width = 128 // group_size
    _require_multiple("rows", rows, 64)
    _require_multiple("scales in a row", columns, width)
    return width, 4 * width * scales.element_size()


def unfold(name: str, scales: torch.Tensor, shape: tuple[int, ...], group: int) -> torch.Tensor:
    """The inverse of interleave_moe_scales_for_sm90_mixed_gemm."""
    experts, rows, columns = shape
    plain = (experts, rows, columns // group)
    if scales.numel() != math.prod(plain):
        raise ValueError(f"{name} has {scales.numel()} scales; it must hold {list(plain)}")
    width, height = _fold_sizes(scales, rows, plain[2], group)
    tiles = scales.reshape(-1, plain[2] // width, height, 64 // height, width)
    return tiles.transpose(1, 3).reshape(plain)


def reorder_rows_for_gated_act_gemm(x: torch.Tensor) -> torch.Tensor:
    """Interleaves the two halves of the rows: even rows are up, and odd rows gate."""
    return shuffle_rows(ranked("x", x, "rows", "columns"), None, gated=True)


def get_reorder_rows_for_gated_act_gemm_row_indices(x: torch.Tensor) -> torch.Tensor:
    """The source of each row of `reorder_rows_for_gated_act_gemm(x)`, on the CPU."""
    return source_rows(len(ranked("x", x, "rows", "columns")), None, True, torch.device("cpu"))


def deinterleave_gated_rows(x: torch.Tensor, block: int) -> torch.Tensor:
    """Of rows that alternate between two halves in runs of `block`, one half and then the other."""
    require_type("x", x, torch.Tensor)
    _require_multiple("rows", len(x), 2 * block)
    order = torch.arange(len(x), device=x.device).view(-1, 2, block).transpose(0, 1).flatten()
    return as_bytes(x[..., None])[order].view(x.dtype)[..., 0]


def shuffle_matrix_a(input_tensor: torch.Tensor, epilogue_tile_m: int) -> torch.Tensor:
    """Shuffles rows in blocks of 32 if the tile is a multiple of 128, and otherwise of 16."""
    matrix = ranked("input_tensor", input_tensor, "rows", "columns")
    return shuffle_rows(matrix, epilogue_tile_m, gated=False)


def shuffle_matrix_sf_a(
    input_tensor: torch.Tensor, epilogue_tile_m: int, num_elts_per_sf: int = 16
) -> torch.Tensor:
    """`shuffle_matrix_a`, then `block_scale_interleave`. The order is the same for every group."""
    return block_scale_interleave(shuffle_matrix_a(input_tensor, epilogue_tile_m))


def block_scale_interleave(
    unswizzled_sf: torch.Tensor, *, out: torch.Tensor | None = None
) -> torch.Tensor:
    """Scales [M, C] or [E, M, C] in padded tiles of 128 by 4, flat."""
    typed("unswizzled_sf", unswizzled_sf, *SCALE_BYTES, torch.bfloat16)
    if unswizzled_sf.ndim != 3:
        ranked("unswizzled_sf", unswizzled_sf, "rows", "columns")
    flat = swizzle(unswizzled_sf).flatten()
    return (
        flat if out is None else shaped("out", typed("out", out, flat.dtype), len(flat)).copy_(flat)
    )


nvfp4_block_scale_interleave = block_scale_interleave


def convert_to_block_layout(input_tensor: torch.Tensor, blockK: int) -> torch.Tensor:
    """BlockMajorK: [M, C] becomes [C / blockK, M, blockK]."""
    return to_blocks(ranked("input_tensor", input_tensor, "rows", "columns"), blockK)


def interleave_moe_scales_for_sm90_mixed_gemm(
    scales: torch.Tensor, group_size: int = 32
) -> torch.Tensor:
    """Folds scales [E, M, C] into tiles of 64 rows by 128 weights. Their bits stay as they are."""
    typed("scales", scales, torch.uint8, *(() if group_size == 32 else TWO_BYTES))
    experts, rows, columns = ranked("scales", scales, "experts", "rows", "columns").shape
    width, height = _fold_sizes(scales, rows, columns, group_size)
    tiles = scales.reshape(experts, rows // 64, 64 // height, height, columns // width, width)
    return tiles.transpose(2, 4).flatten(-2).contiguous()


def interleave_moe_weights_for_sm90_mixed_gemm(
    weight: torch.Tensor, quant_type: str = "fp4"
) -> torch.Tensor:
    """A copy in the plain order, which is the one that `cutlass_fused_moe` reads here."""
    if quant_type not in ("fp4", "int4", "fp4_fp8"):
        raise ValueError(f"quant_type is {quant_type!r}; expected fp4, int4 or fp4_fp8")
    return typed("weight", weight, torch.uint8).clone(memory_format=torch.contiguous_format)


def cached_source_rows(
    cache: dict[Any, torch.Tensor], matrix: torch.Tensor, tile: int, gated: bool
) -> torch.Tensor:
    """Weights and their scales take the same rows, so they may share an entry."""
    require_type("the weights", matrix, torch.Tensor)
    key = (len(matrix), tile, bool(gated), matrix.device)
    if key not in cache:
        cache[key] = source_rows(*key)
    return cache[key]
