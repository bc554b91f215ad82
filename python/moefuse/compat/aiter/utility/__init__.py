"""Holds `fp4_utils`, at the path that it has in AITER."""
