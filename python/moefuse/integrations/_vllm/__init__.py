"""The vLLM plugin. vLLM calls `register` in each of its processes, perhaps more than once."""

from moefuse.integrations._engines._settings import is_on, read_settings

SWITCH = "MOEFUSE_VLLM"
# vLLM moves the interfaces of its experts from one release to the next.
VLLM_VERSION = "0.35.0"


def register() -> None:
    if not is_on(SWITCH):
        return
    import vllm

    if vllm.__version__.partition("+")[0] != VLLM_VERSION:
        raise RuntimeError(
            f"the moefuse plugin needs vLLM {VLLM_VERSION}, but this is {vllm.__version__}; "
            f"install vllm=={VLLM_VERSION} or unset {SWITCH}"
        )
    read_settings()  # A mistake shows before any model is fetched.

    from moefuse.integrations._vllm._method import install

    install()
