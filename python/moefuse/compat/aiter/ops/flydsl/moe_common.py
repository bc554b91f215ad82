"""How the gate and up rows of w1 lie."""

from moefuse.compat.aiter._enums import GateMode

__all__ = ["GateMode"]
