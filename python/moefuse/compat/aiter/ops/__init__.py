"""Holds `shuffle`, at the path that it has in AITER."""
