"""Other libraries' MoE interfaces, translated to the native one. See docs/migration.md."""

from moefuse.compat._alias import install
from moefuse.compat._copies import hand_over

__all__ = ["hand_over", "install"]
