"""Holds `shuffle` and `flydsl`, at the paths that they have in AITER."""

from moefuse.compat.aiter.ops import shuffle

__all__ = ["shuffle"]
