"""The vLLM plugin. vLLM calls `register` in each of its processes, perhaps more than once."""

import os
import re
import warnings

from _moefuse_guard import LOADED
from moefuse.integrations._engines._settings import is_on, read_settings
from moefuse.integrations._vllm._interfaces import changed_interfaces

SWITCH = "MOEFUSE_VLLM"
# The newest release that the tests ran on. vLLM moves its experts' interfaces in most releases.
VLLM_VERSION = "0.36.0"
_OLDEST = "0.35.0"


def _minor(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def _check_version(version: str) -> None:
    remedy = f"install vllm=={VLLM_VERSION} or unset {SWITCH}"
    if _minor(version) < _minor(_OLDEST):
        raise RuntimeError(
            f"the moefuse plugin needs vLLM {_OLDEST} or later, but this is {version}; {remedy}"
        )
    if _minor(version) <= _minor(VLLM_VERSION):
        return
    if changes := changed_interfaces():
        raise RuntimeError(
            f"vLLM {version} has changed what the moefuse plugin uses: {'; '.join(changes)}; "
            f"{remedy}"
        )
    warnings.warn(
        f"the moefuse plugin was tested up to vLLM {VLLM_VERSION}, and this is {version}; the "
        "interfaces that it uses look unchanged, so it goes on",
        RuntimeWarning,
        stacklevel=1,
    )


def register() -> None:
    if not is_on(SWITCH):
        return
    import vllm

    _check_version(vllm.__version__)
    if read_settings().expert_memory:  # A mistake shows before any model is fetched.
        os.environ.setdefault("VLLM_RELOAD_MODE", "layerwise")

    from moefuse.integrations._vllm._hooks import install

    install()
    os.environ[LOADED] = "1"
