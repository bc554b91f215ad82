"""One projection: its tensors as stored, and the same in the layer's terms."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from moefuse._quantized import CODE_BITS, QuantizedTensor
from moefuse._quantizers import quantize
from moefuse.checkpoints._files import Files

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
# Bounds the FP32 temporary of a large projection.
_DEQUANTIZE_ELEMENTS = 1 << 24


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Stored:
    """The tensors of one [N, K] projection, by role ("weight", "weight_scale", ...).

    With `expert`, they are that expert's part of tensors that hold all `experts`. With `half`,
    they are the first or the second half of that part's rows.
    """

    def __init__(
        self,
        files: Files,
        prefix: str,
        shape: tuple[int, int],
        *,
        expert: int | None = None,
        experts: int = 0,
        transposed: bool = False,
        half: int | None = None,
    ) -> None:
        self.files = files
        self.prefix = prefix
        self.shape = shape
        self._expert = expert
        self._experts = experts
        self._transposed = transposed
        self._half = half
        # Stacked experts are PREFIX, PREFIX_ROLE or PREFIX.ROLE; the others are PREFIX.ROLE.
        names = files.names(prefix + "." if expert is None else prefix)
        self._names = {name[len(prefix) + 1 :] or "weight": name for name in names}
        self._unread = set(self._names)
        self._views: dict[str, torch.Tensor] = {}  # Making one is most of a reader's work.

    def __contains__(self, role: str) -> bool:
        return role in self._names

    def first(self, *roles: str) -> str:
        """The first of several spellings that is there, or else the first of all."""
        return next((role for role in roles if role in self), roles[0])

    def name(self, role: str) -> str:
        return self._names.get(role, f"{self.prefix}.{role}")

    def error(self, role: str, problem: str) -> ValueError:
        return self.files.error(self.name(role), problem)

    def unsupported(self, role: str, problem: str) -> NotImplementedError:
        return NotImplementedError(f"{self.files.where(self.name(role))} {problem}")

    def peek(self, role: str) -> torch.Tensor:
        if role not in self._views:
            self._views[role] = self._view(role)
        return self._views[role]

    def _view(self, role: str) -> torch.Tensor:
        tensor = self.files.tensor(self.name(role))
        if self._expert is None or tensor.numel() == 1:  # One number may serve every expert.
            return tensor
        if len(tensor) != self._experts:
            raise self.error(
                role, f"holds {len(tensor)} experts, but the config says {self._experts}"
            )
        tensor = tensor[self._expert]
        tensor = tensor.T if self._transposed and tensor.dim() == 2 else tensor
        if self._half is None or tensor.numel() == 1:
            return tensor
        return tensor.tensor_split(2)[self._half]

    def take(self, role: str, dtypes: Sequence[torch.dtype], *shape: int) -> torch.Tensor:
        tensor = self.peek(role)
        if tensor.dtype not in dtypes:
            allowed = " or ".join(map(dtype_name, dtypes))
            raise self.error(role, f"is {dtype_name(tensor.dtype)}, but must be {allowed}")
        if tensor.shape != shape:
            each = "" if self._expert is None else " for each expert"
            raise self.error(
                role, f"has shape {list(tensor.shape)}{each}, but the config implies {list(shape)}"
            )
        self._unread.discard(role)
        return tensor

    def take_scale(self, role: str) -> float:
        """A scale that is one number."""
        value = self.take(role, (*FLOATS, torch.float64), *[1] * self.peek(role).dim()).item()
        if not 0 < value < float("inf"):
            raise self.error(role, f"is {value}, but a scale must be positive and finite")
        return value

    def skip(self, *roles: str) -> None:
        self._unread.difference_update(roles)

    def groups(self, size: int) -> int:
        """The number of groups of `size` in a row."""
        if self.shape[1] % size:
            raise ValueError(
                f"{self.files.path()} gives {self.prefix} rows of {self.shape[1]} elements, which "
                f"is not a multiple of its format's {size}"
            )
        return self.shape[1] // size

    def finish(self) -> None:
        """A tensor that the reader did not use might have changed the meaning of the others."""
        if self._unread:
            raise self.error(min(self._unread), "is left over: the config gives it no meaning")


@dataclass(frozen=True)
class Matrix:
    """An [N, K] projection in one of the layer's formats.

    The codes are read and converted only when `codes(rows, columns)` asks for them.
    """

    format: str
    shape: tuple[int, int]
    codes: Callable[[slice, slice], torch.Tensor]
    scale: torch.Tensor | None = None
    block: tuple[int, int] = (1, 1)  # The elements that share one scale.
    block_offset: tuple[int, int] = (0, 0)
    tensor_scale: float | None = None
    zero_point: torch.Tensor | None = None
    input_scale: float | None = None  # The calibrated multiplier of the projection's input.
    bias: torch.Tensor | None = None
    first_column: int = 0  # In the matrix that it was cut from.

    @classmethod
    def of(cls, format: str, data: torch.Tensor, **parts: object) -> "Matrix":
        """From codes that are already in the layer's order."""
        per_byte = 2 if CODE_BITS[format] == 4 else 1

        def codes(rows: slice, columns: slice) -> torch.Tensor:
            return data[rows, columns.start // per_byte : columns.stop // per_byte]

        shape = (data.shape[0], data.shape[1] * per_byte)
        return cls(format, shape, codes, **parts)  # type: ignore[arg-type]

    @classmethod
    def from_tensor(cls, tensor: torch.Tensor | QuantizedTensor) -> "Matrix":
        if isinstance(tensor, torch.Tensor):
            return cls.of("bf16", tensor)
        scale, multiplier = tensor.scale, tensor.tensor_scale
        block = (1, 1) if scale is None else (1, tensor.shape[1] // scale.shape[1])
        return cls.of(
            tensor.format,
            tensor.data,
            scale=scale,
            block=(128, 128) if tensor.format == "fp8_block" else block,
            block_offset=tuple(tensor.block_offset),
            tensor_scale=None if multiplier is None else multiplier.item(),
            zero_point=tensor.zero_point,
        )

    @property
    def column_unit(self) -> int:
        """Columns can be cut at its multiples. FP8 blocks can be cut anywhere."""
        return 1 if self.format in ("fp8_block", "fp8_channel") else self.block[1]

    def layout(self) -> tuple[object, ...]:
        """Equal for matrices that can be stacked."""
        scale = None if self.scale is None else (self.scale.dtype, self.block, self.block_offset)
        return (self.format, self.shape, scale, self.zero_point is None, self.bias is None)

    def data(self) -> torch.Tensor:
        return self.codes(slice(0, self.shape[0]), slice(0, self.shape[1]))

    def multiplier(self) -> torch.Tensor | None:
        if self.tensor_scale is None:
            return None
        return torch.tensor(self.tensor_scale, dtype=torch.float32)

    def cut(self, rows: range | None = None, columns: range | None = None) -> "Matrix":
        """A part of the matrix. `rows` may have a step only if no scale spans two rows."""
        down = range(self.shape[0]) if rows is None else rows
        across = range(self.shape[1]) if columns is None else columns
        if down.step != 1 and self.block[0] != 1:
            raise NotImplementedError(f"{self.format} with interleaved gate and up rows")

        def codes(r: slice, c: slice) -> torch.Tensor:
            return self.codes(as_slice(down[r]), as_slice(across[c]))

        index, offset = [], []
        for part, size, shift in zip((down, across), self.block, self.block_offset, strict=True):
            first, last = part[0] + shift, part[-1] + shift
            index.append(slice(first // size, last // size + 1, part.step))
            offset.append(first % size if self.format == "fp8_block" else 0)
        return replace(
            self,
            shape=(len(down), len(across)),
            codes=codes,
            scale=None if self.scale is None else self.scale[tuple(index)],
            zero_point=None if self.zero_point is None else self.zero_point[tuple(index)],
            block_offset=(offset[0], offset[1]),
            first_column=self.first_column + across.start,
            bias=None if self.bias is None else self.bias[as_slice(down)],
        )

    def halves(self, interleaved: bool = False) -> tuple["Matrix", "Matrix"]:
        """Gate and up, of a matrix that holds both."""
        rows, width = range(self.shape[0]), self.shape[0] // 2
        gate, up = (rows[::2], rows[1::2]) if interleaved else (rows[:width], rows[width:])
        return self.cut(rows=gate), self.cut(rows=up)

    def quantized(self, format: str, group_size: int | None, device: torch.device) -> "Matrix":
        made = quantize(self.data().to(device).contiguous(), format, group_size=group_size)
        return replace(Matrix.from_tensor(made), bias=self.bias)

    def dequantize(self, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        out = torch.empty(self.shape, dtype=dtype, device=device)
        if self.format == "bf16":
            return out.copy_(self.data())

        def one(tensor: torch.Tensor | None) -> torch.Tensor | None:
            return None if tensor is None else tensor[None].to(device)

        step = max(_DEQUANTIZE_ELEMENTS // self.shape[1] // 128, 1) * 128
        for start in range(0, self.shape[0], step):
            part = self.cut(rows=range(start, min(start + step, self.shape[0])))
            out[start : start + step] = QuantizedTensor(
                part.format,
                part.data()[None].to(device),
                one(part.scale),
                tensor_scale=one(self.multiplier()),
                zero_point=one(part.zero_point),
                block_offset=part.block_offset,
            ).dequantize()[0]
        return out

    def exact(self, device: torch.device) -> torch.Tensor:
        """The values in the first of BF16, FP16 and FP32 that changes none of them."""
        values = self.dequantize(torch.float32, device)
        narrowed = (values.to(dtype) for dtype in FLOATS)
        return next((each for each in narrowed if torch.equal(each.float(), values)), values)


# Gate, up and down; or up and down.
Expert = tuple[Matrix, ...]


def describe(matrix: Matrix) -> str:
    details = [f"groups of {matrix.block[1]}"] if matrix.format == "int4" else []
    if matrix.format == "int4" and matrix.scale is not None:
        details.append(f"{dtype_name(matrix.scale.dtype)} scales")
    details += ["zero points"] * (matrix.zero_point is not None)
    details += ["bias"] * (matrix.bias is not None)
    return matrix.format + (f" ({', '.join(details)})" if details else "")


def require_one_w1_format(expert: Expert, name: str) -> None:
    if len({describe(matrix) for matrix in expert[:-1]}) > 1:
        raise NotImplementedError(
            f"{name}: gate is {describe(expert[0])} and up is {describe(expert[1])}; "
            "they must have the same format"
        )


def as_slice(part: range) -> slice:
    return slice(part.start, part.stop, part.step)
