"""The token counts for which FlashInfer tunes."""


def map_to_hybrid_bucket_uncapped(x: int) -> int:
    """The least bucket that holds `x` tokens."""
    step = 256 if 256 < x <= 2048 else 512 if 2048 < x <= 4096 else 0
    return x + -x % step if step else 1 << max(x - 1, 0).bit_length()


def map_to_hybrid_bucket(x: int, max_num_tokens: int) -> int:
    return min(map_to_hybrid_bucket_uncapped(x), max_num_tokens)


def get_hybrid_num_tokens_buckets(max_num_tokens: int, min_num_tokens: int = 1) -> tuple[int, ...]:
    """Doublings of the least up to 256, the usual buckets above that, and the most."""
    sizes, size = [], max(min_num_tokens, 1)
    while size <= 256:
        sizes.append(size)
        size *= 2
    size = 256
    while size < max_num_tokens:
        sizes.append(size := map_to_hybrid_bucket_uncapped(size + 1))
    return (*(each for each in sizes if each < max_num_tokens), max_num_tokens)
