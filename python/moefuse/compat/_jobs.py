"""A translated call."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moefuse._arguments import require_type
from moefuse._quantized import QuantizedTensor
from moefuse._router import Router, Routes
from moefuse.compat._copies import Copy

Call = Mapping[str, Any]  # By the names of the other library's parameters.
Logits = tuple[Router, Tensor]


class Strides(NamedTuple):
    """Of scales, in bytes. A word is 4 bytes of a row, a band 32 rows, and a tile 4 bands."""

    word: int
    row: int
    band: int
    tile: int


class Job(NamedTuple):
    """One call of a native layer, for a result in `dtype` whatever x's is."""

    copy: Copy
    x: Tensor | QuantizedTensor
    routing: Routes | Logits
    dtype: torch.dtype
    out: Tensor | None = None
    workspace: Tensor | None = None
    scattered: tuple[Tensor, Strides] | None = None  # Where x's scales were gathered from.
    # If x took a kernel: a function, and the given tensors that it takes.
    remake: tuple[Callable[..., Tensor], tuple[Tensor, ...]] | None = None

    def routes(self) -> Routes:
        routing = self.routing
        return routing if isinstance(routing, Routes) else routing[0](routing[1])

    def run(self, columns: int | None = None, **options: Any) -> Tensor:
        """The result, or its first `columns`."""
        layer, x, out = self.copy.layer, self.x, self.out
        require_type("output", out, Tensor, optional=True)
        if x.shape[-1] != (hidden := layer.hidden_size):  # Before x is converted.
            raise ValueError(
                f"x has rows of {x.shape[-1]} elements; the layer's hidden size is {hidden}"
            )
        shape = (x.shape[0], columns or hidden)
        if out is None:
            out = torch.empty(shape, dtype=self.dtype, device=layer.device)
        elif out.dtype != self.dtype:
            raise TypeError(f"output has dtype {out.dtype}; expected {self.dtype}")
        elif out.shape != shape:
            raise ValueError(f"output has shape {list(out.shape)}; expected {list(shape)}")
        if shape[1] != hidden:
            return out.copy_(self._replace(out=None).run(**options)[:, :columns])
        options["workspace"] = self.workspace
        if isinstance(x, Tensor) and x.dtype != self.dtype:
            return out.copy_(layer(x.float(), self.routes(), **options))
        result: Tensor = layer(x, self.routes(), out=out, **options)
        return result
