"""Stops an engine that is told both to use moefuse and not to load its plugin.

Such an engine runs none of the plugin's code, and would use its own kernels in silence. So
moefuse.pth calls `install` as Python starts, but only if an engine's list of plugins is set.
"""

import os
import sys

LOADED = "_MOEFUSE_VLLM_LOADED"  # The plugin sets this for the processes that vLLM starts.


class _Guard:
    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name not in ("sglang", "vllm"):
            return
        switch, variable = f"MOEFUSE_{name.upper()}", f"{name.upper()}_PLUGINS"
        listed = os.environ.get(variable)
        if listed is None or os.environ.get(switch, "").strip().lower() in ("", "0", "false"):
            return
        # SGLang takes an empty list for no list. vLLM gives one to its load balancer's process.
        if not listed and (name == "sglang" or LOADED in os.environ):
            return
        plugins = [each.strip() if name == "sglang" else each for each in listed.split(",")]
        if "moefuse" not in plugins:
            raise SystemExit(
                f"{switch} is set, but {variable}={listed!r} leaves its plugin out; "
                f"add moefuse to that list, or unset {switch}"
            )


def install() -> None:
    sys.meta_path.insert(0, _Guard())
