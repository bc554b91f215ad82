"""AITER's MoE names, on NVIDIA GPUs and CPUs. docs/migration.md lists the differences."""

from moefuse.compat.aiter import fused_moe, ops, utility
from moefuse.compat.aiter._enums import ActivationType, QuantType

__all__ = ["ActivationType", "QuantType", "fused_moe", "ops", "utility"]
