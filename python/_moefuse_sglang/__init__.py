"""SGLang's way into the plugin. It calls `register` in each of its processes.

SGLang only logs an exception from a plugin, and then runs its own kernels. So this module stands
outside moefuse, where it can also turn a failure to import that into an exit.
"""

import os
import traceback

SWITCH = "MOEFUSE_SGLANG"


def register() -> None:
    if os.environ.get(SWITCH, "").strip().lower() in ("", "0", "false"):
        return
    try:
        from moefuse.integrations._sglang import install

        install()
    except Exception as error:
        traceback.print_exc()
        raise SystemExit(f"{SWITCH} is set, but the plugin cannot start: {error}") from error
