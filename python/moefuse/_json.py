"""Reads JSON files that come from elsewhere, within limits."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

MAX_BYTES = 32 << 20
MAX_DEPTH = 64


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [each for each in level if isinstance(each, dict | list)]:
        level = [item for each in level for item in (each.values() if type(each) is dict else each)]
        depth += 1
    return depth


def read_json(
    path: Path, max_bytes: int = MAX_BYTES, object_hook: Callable[[Any], Any] | None = None
) -> Any:
    with path.open("rb") as file:
        text = file.read(max_bytes + 1)
    if len(text) > max_bytes:
        raise ValueError(f"{path} is larger than the limit of {max_bytes >> 20} MiB")
    too_deep = ValueError(f"{path} is nested deeper than the limit of {MAX_DEPTH} levels")
    try:
        value = json.loads(text, object_hook=object_hook)
    except RecursionError:
        raise too_deep from None
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if _depth(value) > MAX_DEPTH:
        raise too_deep
    return value
