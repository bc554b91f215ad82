"""The SGLang plugin, which the package `_moefuse_sglang` starts."""

import warnings
from functools import cache

from _moefuse_sglang import SWITCH
from moefuse.integrations._engines._settings import EXPERT_MEMORY, is_on, read_settings

# SGLang moves the interfaces of its experts from one series to the next.
SGLANG_VERSION = "1.0.1"


def refusal(what: object, where: str = "") -> NotImplementedError:
    return NotImplementedError(
        f"{where and f'{where}: '}the moefuse plugin does not support {what}; "
        f"unset {SWITCH} to use SGLang's kernels"
    )


def check_version(found: str) -> None:
    if found.split(".")[:2] != SGLANG_VERSION.split(".")[:2]:
        raise refusal(f"SGLang {found}, as it needs {SGLANG_VERSION}")
    if found.partition("+")[0] != SGLANG_VERSION:
        message = f"the moefuse plugin was tested with SGLang {SGLANG_VERSION}, not with {found}"
        warnings.warn(message, stacklevel=2)


@cache
def install() -> None:
    """Wraps SGLang's functions directly, since its registry of hooks only logs a failure."""
    import sglang

    is_on(SWITCH)
    check_version(sglang.__version__)
    if read_settings().expert_memory:  # A mistake shows before any model is fetched.
        raise refusal(EXPERT_MEMORY)

    from moefuse.integrations._sglang import _hooks, _options

    _options.install()
    _hooks.install()
