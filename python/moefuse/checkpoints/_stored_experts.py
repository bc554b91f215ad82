"""The routed experts of one block, whether a file holds them one by one or in stacks."""

import re
from collections.abc import Sequence
from functools import partial

from moefuse.checkpoints._dialects import Dialect
from moefuse.checkpoints._files import Files
from moefuse.checkpoints._floats import FP8_BLOCK
from moefuse.checkpoints._matrix import Expert, Stored, require_one_w1_format

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
# As transformers holds and re-saves every family's experts, by the number of their projections.
_OWN_STACKS = {3: ("gate_up_proj", "down_proj"), 2: ("up_proj", "down_proj")}


class StoredExperts:
    """`count` experts under a block's `prefix`. No file is opened until one is asked for.

    `projections` names gate, up and down, or up and down, within `{module}.N`. `stacks` names the
    tensors that hold all experts: one for each projection, or gate and up in one. transformers'
    own names for either are understood too. `transposed` says that stacks of single projections are
    [E, K, N], which their shapes would not show when H = I.
    """

    def __init__(
        self,
        files: Files,
        dialect: Dialect,
        prefix: str,
        *,
        count: int,
        hidden: int,
        width: int,
        module: str = "experts",
        projections: Sequence[str] = PROJECTIONS,
        stacks: Sequence[str] = (),
        interleaved: bool = False,
        transposed: bool = False,
        biases: bool = False,
    ) -> None:
        self.files, self.prefix, self.module = files, prefix, module
        self._read = partial(dialect.read, has_bias=biases)
        self.count, self._hidden, self._width = count, hidden, width
        self.interleaved, self._transposed = interleaved, transposed
        size = len(projections)
        found = self._present(f"{module}.0.", projections, PROJECTIONS[-size:])
        self.projections = found or tuple(projections)
        # Empty if the experts are stored one by one.
        self.stacks = self._present("", [f"{module}.{name}" for name in _OWN_STACKS[size]], stacks)

    def _present(self, parent: str, *spellings: Sequence[str]) -> tuple[str, ...]:
        """The first of `spellings` that the file has a tensor of."""
        for names in spellings:
            if any(self.files.names(self.prefix + parent + name) for name in names):
                return tuple(names)
        return ()

    def owns(self, name: str) -> bool:
        """Whether reading the experts uses the block's tensor `name`, or else refuses it."""
        if self.stacks:
            return name.startswith(self.stacks)
        found = re.fullmatch(rf"{re.escape(self.module)}\.(0|[1-9]\d*)\.([^.]+)\.[^.]+", name)
        return bool(found and int(found[1]) < self.count and found[2] in self.projections)

    def names(self) -> list[str]:
        """Of all their tensors."""
        found = self.files.names(self.prefix)
        return [name for name in found if self.owns(name.removeprefix(self.prefix))]

    def is_transposed(self) -> bool:
        """Stacks are [E, N, K] or [E, K, N]. Only both shapes together tell when H = I or 2I."""
        if len(self.stacks) == len(self.projections):
            return self._transposed
        names = [self.prefix + name for name in self.stacks if self.prefix + name in self.files]
        last_sizes = [self.files.tensor(name).shape[-1:] for name in names]
        return last_sizes == [(2 * self._width,), (self._hidden,)]

    def name(self, index: int) -> str:
        """The file and the first tensor of an expert, for the start of a message."""
        part = self.stacks[0] if self.stacks else f"{self.module}.{index}."
        return self.files.where(self.files.names(self.prefix + part)[0])

    def expert(self, index: int) -> Expert:
        files, hidden, width = self.files, self._hidden, self._width
        if len(self.stacks) == 2 and len(self.projections) == 3:
            return self._fused(index)
        shapes = [(width, hidden)] * (len(self.projections) - 1) + [(hidden, width)]
        names = self.stacks or [f"{self.module}.{index}.{name}" for name in self.projections]
        stored = partial(Stored, files, experts=self.count, transposed=self._transposed)
        stored = partial(stored, expert=index) if self.stacks else stored
        expert = tuple(
            self._read(stored(self.prefix + name, shape))
            for name, shape in zip(names, shapes, strict=True)
        )
        require_one_w1_format(expert, self.name(index))
        return expert

    def _fused(self, index: int) -> Expert:
        """From one stack of gate and up, and one of down."""
        files, hidden, width = self.files, self._hidden, self._width
        w1, w2 = (self.prefix + name for name in self.stacks)
        transposed = self.is_transposed()
        stored = partial(Stored, files, expert=index, experts=self.count, transposed=transposed)
        both = stored(w1, (2 * width, hidden))
        if self._has_scales_by_half(both):
            gate, up = (self._read(stored(w1, (width, hidden), half=half)) for half in (0, 1))
        else:
            gate, up = self._read(both).halves(self.interleaved)
        return gate, up, self._read(stored(w2, (hidden, width)))

    def _has_scales_by_half(self, both: Stored) -> bool:
        """transformers puts up's FP8 scales below gate's, even where a block would span the two."""
        if self.interleaved or "scale_inv" not in both:
            return False
        found = both.peek("scale_inv").shape
        rows, columns, half = (-(-size // FP8_BLOCK) for size in (*both.shape, self._width))
        return found != (rows, columns) and found in ((2, 1), (2 * half, columns))
