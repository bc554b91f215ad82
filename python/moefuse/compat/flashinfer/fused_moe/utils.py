"""The buckets of token counts."""

from moefuse.compat.flashinfer._buckets import (
    get_hybrid_num_tokens_buckets,
    map_to_hybrid_bucket,
    map_to_hybrid_bucket_uncapped,
)

__all__ = ["get_hybrid_num_tokens_buckets", "map_to_hybrid_bucket", "map_to_hybrid_bucket_uncapped"]
