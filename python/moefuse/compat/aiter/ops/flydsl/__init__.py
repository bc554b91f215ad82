"""Holds `moe_common`, at the path that it has in AITER."""
