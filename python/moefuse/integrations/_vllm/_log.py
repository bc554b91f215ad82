"""The one line that says which layers the plugin has taken."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from vllm.logger import init_logger

_logger = init_logger("vllm.moefuse")


def _abbreviate(names: list[str]) -> str:
    """Such as model.layers.{0-3,7}.mlp.experts."""
    numbers: defaultdict[str, list[int]] = defaultdict(list)
    for name in names:
        found = re.search(r"(?<=\.)\d+(?=\.)", name)
        pattern = name if found is None else f"{name[: found.start()]}{{}}{name[found.end() :]}"
        numbers[pattern] += [int(found[0])] if found else []
    texts = []
    for pattern, each in numbers.items():
        runs = groupby(enumerate(sorted(each)), lambda pair: pair[1] - pair[0])
        spans = ([number for _, number in run] for _, run in runs)
        text = ",".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)
        texts.append(pattern.replace("{}", f"{{{text}}}" if each[1:] else text))
    return ", ".join(texts)


def warn_if_none_is_served(methods: Sequence[Any], model: Any) -> None:
    if not methods:
        _logger.warning(
            "moefuse serves no layer of %s in this process, as none is built from vLLM's "
            "RoutedExperts.",
            type(model).__name__,
        )


def log_when_all_are_loaded(methods: Sequence[Any]) -> None:
    if not all(method.layers for method in methods):
        return
    kinds = defaultdict(list)
    for method in methods:
        first, fused = method.layers[0], method.fusion.describe()
        plan = first.plan(1, method.moe.experts_per_token)
        kind = f"{plan.w1_format} experts with {first.act_format} activations"
        kind += f", {method.resident} of them on the GPU" if method.resident else ""
        kinds[kind + (fused and f" (and their {fused})")].append(method.name)
    parts = "; ".join(f"{kind} in {_abbreviate(names)}" for kind, names in kinds.items())
    _logger.info("moefuse serves %s, on its %s back end.", parts, first.backend)
