"""The ways that checkpoints pack INT4 into 32-bit words.

Most store unsigned nibbles. The layer wants two's complement, two to a byte along K, so 8 comes off
each code (which flips its top bit) and off each zero point.
"""

import math
from collections.abc import Callable, Collection

import torch

from moefuse.checkpoints._matrix import FLOATS, Matrix, Stored

_WORDS = (torch.int32,)
_TO_SIGNED = 0x88
_SEVENS, _EIGHTS = 0x77777777, 0x88888888 - (1 << 32)
_LARGEST_GROUP = 128
SMALLEST_GROUP = 32
# AWQ's nibbles hold columns (0, 2, 4, 6, 1, 3, 5, 7); this is the nibble of each column.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]


def _as_bytes(words: torch.Tensor) -> torch.Tensor:
    return words.flatten().view(torch.uint8).view(len(words), -1)


def _nibbles(words: torch.Tensor) -> torch.Tensor:
    """[A, B] words as [A, 8 B] values, low nibble first."""
    pairs = _as_bytes(words.contiguous())
    return torch.stack((pairs & 0xF, pairs >> 4), dim=-1).flatten(1)


def _awq_nibbles(words: torch.Tensor) -> torch.Tensor:
    return _nibbles(words).unflatten(1, (-1, 8))[..., _AWQ_NIBBLES].flatten(1)


def _codes_along_n(
    words: torch.Tensor, unpack: Callable[[torch.Tensor], torch.Tensor]
) -> Callable[[slice, slice], torch.Tensor]:
    """For [K, N/8] words, which `unpack` turns into unsigned values."""

    def codes(rows: slice, columns: slice) -> torch.Tensor:
        first = rows.start // 8
        values = unpack(words[columns, first : -(-rows.stop // 8)])
        values = values[:, rows.start - 8 * first : rows.stop - 8 * first : rows.step]
        return ((values[0::2] | values[1::2] << 4) ^ _TO_SIGNED).T

    return codes


def _codes_along_k(words: torch.Tensor) -> Callable[[slice, slice], torch.Tensor]:
    """For [N, K/8] words, whose bytes are in the layer's order."""

    def codes(rows: slice, columns: slice) -> torch.Tensor:
        part = words[rows, columns.start // 8 : columns.stop // 8]
        return _as_bytes(part.contiguous()) ^ _TO_SIGNED

    return codes


def _count_groups(stored: Stored, role: str, axis: int, group_sizes: Collection[int]) -> int:
    """The scales show which of the config's group sizes this projection has; -1 is a whole row."""
    shape = stored.peek(role).shape
    columns = stored.shape[1]
    sizes = [columns if size == -1 else size for size in group_sizes]
    if len(shape) != 2 or not any(size * shape[axis] == columns for size in sizes):
        raise stored.error(
            role,
            f"has shape {list(shape)}, but the config implies rows of {columns} in groups of "
            f"{sorted(sizes)}",
        )
    if columns // shape[axis] % SMALLEST_GROUP:  # Of a whole row.
        raise stored.unsupported(
            role, f"has groups of {columns // shape[axis]}; supported: multiples of 32"
        )
    return shape[axis]


def _refuse_act_order(stored: Stored, role: str, groups: int) -> None:
    if role in stored:
        columns = stored.shape[1]
        found = stored.take(role, (torch.int32, torch.int64), columns)
        if (found != torch.arange(columns, device=found.device) // (columns // groups)).any():
            raise stored.unsupported(role, "is a shuffle: act-order weights are not supported")


def _matrix(
    stored: Stored,
    codes: Callable[[slice, slice], torch.Tensor],
    scale: torch.Tensor,
    zeros: torch.Tensor | None,
) -> Matrix:
    """`scale` and the unsigned `zeros` are [N, groups]."""
    stored_size = stored.shape[1] // scale.shape[1]
    size = math.gcd(stored_size, _LARGEST_GROUP)
    zero_point = None if zeros is None else zeros.to(torch.int8) - 8
    if size != stored_size:  # A larger group is several of the layer's, with equal scales.
        scale = scale.repeat_interleave(stored_size // size, dim=1)
        if zero_point is not None:
            zero_point = zero_point.repeat_interleave(stored_size // size, dim=1)
    is_mx = zeros is None and size == 32 and scale.dtype == torch.bfloat16
    format = "mxint4" if is_mx else "int4"
    return Matrix(format, stored.shape, codes, scale, (1, size), zero_point=zero_point)


def read_compressed_tensors(
    stored: Stored, group_sizes: Collection[int], symmetric_sizes: Collection[int]
) -> Matrix:
    """Only groups of `symmetric_sizes` may lack zero points."""
    rows = stored.shape[0]
    words = stored.take("weight_packed", _WORDS, rows, stored.groups(8))
    groups = _count_groups(stored, "weight_scale", 1, group_sizes)
    _refuse_act_order(stored, "weight_g_idx", groups)
    if "weight_shape" in stored:
        shape = stored.take("weight_shape", (torch.int32, torch.int64), 2).tolist()
        if shape != list(stored.shape):
            raise stored.error("weight_shape", f"is {shape}, not the config's {list(stored.shape)}")
    zeros = None
    may_lack = stored.shape[1] // groups in symmetric_sizes or (
        groups == 1 and -1 in symmetric_sizes
    )
    if "weight_zero_point" in stored or not may_lack:  # Packed along N.
        packed = stored.take("weight_zero_point", _WORDS, -(-rows // 8), groups)
        zeros = _nibbles(packed.T).T[:rows]
    scale = stored.take("weight_scale", FLOATS, rows, groups)
    return _matrix(stored, _codes_along_k(words), scale, zeros)


def read_awq(stored: Stored, group_sizes: Collection[int]) -> Matrix:
    outputs, inputs = stored.shape
    codes = _codes_along_n(stored.take("qweight", _WORDS, inputs, outputs // 8), _awq_nibbles)
    groups = _count_groups(stored, "scales", 0, group_sizes)
    zeros = _awq_nibbles(stored.take("qzeros", _WORDS, groups, outputs // 8))
    return _matrix(stored, codes, stored.take("scales", FLOATS, groups, outputs).T, zeros.T)


def read_bytes(stored: Stored) -> Matrix:
    """What vLLM makes of AWQ and GPTQ: two codes to a byte along K, two zero points along N."""
    rows = stored.shape[0]
    data = stored.take("qweight", (torch.uint8,), rows, stored.groups(2))
    groups = stored.peek("scales").shape[-1]
    zeros = None
    if "qzeros" in stored:
        zeros = _nibbles(stored.take("qzeros", (torch.uint8,), rows // 2, groups).T).T
    scale = stored.take("scales", FLOATS, rows, groups)
    return _matrix(stored, _codes_along_k(data.view(torch.int32)), scale, zeros)


def read_quark(
    stored: Stored, group_size: int, signed: bool, symmetric: bool, reordered: bool
) -> Matrix:
    """AWQ's shapes. `signed` codes and zero points are in two's complement."""

    def unpack(words: torch.Tensor) -> torch.Tensor:
        return (_awq_nibbles if reordered else _nibbles)(words) ^ 8 * signed

    outputs, inputs = stored.shape
    codes = _codes_along_n(stored.take("weight", _WORDS, inputs, outputs // 8), unpack)
    groups = _count_groups(stored, "weight_scale", 0, [group_size])
    role, zeros = "weight_zero_point", None
    if not (signed and symmetric):
        zeros = unpack(stored.take(role, _WORDS, groups, outputs // 8)).T
        if not zeros.any():  # No weight could be negative.
            raise stored.error(role, "is zero, but the config says that the codes have no sign")
    elif role in stored and stored.take(role, _WORDS, groups, outputs // 8).any():
        raise stored.error(role, "is not zero, but the config says that the weights are symmetric")
    return _matrix(stored, codes, stored.take("weight_scale", FLOATS, groups, outputs).T, zeros)


def read_gptq(
    stored: Stored, group_sizes: Collection[int], symmetric: Collection[bool], first_version: bool
) -> Matrix:
    """`symmetric` holds what the config says of all projections, which may be both."""
    outputs = stored.shape[0]
    words = stored.take("qweight", _WORDS, stored.groups(8), outputs)
    groups = _count_groups(stored, "scales", 0, group_sizes)
    _refuse_act_order(stored, "g_idx", groups)
    zeros = stored.take("qzeros", _WORDS, groups, outputs // 8)
    # Writers disagree on whether symmetric weights store 7 or 8, and all mean 8.
    if all(symmetric) or (
        any(symmetric) and any((zeros == each).all() for each in (_SEVENS, _EIGHTS))
    ):
        zeros = torch.full_like(zeros, _EIGHTS)
    elif first_version:  # This was taken from the whole word, so a zero point of 0 has borrowed.
        zeros = (zeros.long() + 0x11111111).int()
    scale = stored.take("scales", FLOATS, groups, outputs)
    return _matrix(stored, _codes_along_k(words.T), scale.T, _nibbles(zeros).T)
