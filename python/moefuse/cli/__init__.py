"""The `moefuse` command."""

import argparse
import importlib
import sys
from collections.abc import Sequence

import moefuse

__all__ = ["main"]

# Command NAME is the module _NAME beside this file, with `add_arguments(parser)` and
# `run(args) -> exit status`. Only the chosen one is imported.
_COMMANDS = {
    "demo": "run, check and time a quantised layer on the best device here",
    "info": "list the devices, back ends and formats available here",
    "bench": "time layers against the device's limits and against other libraries",
    "tune": "time a layer's candidate kernels and save the best to a tuning file",
    "check": "report each MoE block of a checkpoint: format, size, error against a reference",
    "quantize": "write a checkpoint again with its routed experts quantised",
    "fuzz": "check seeded random layers and calls, row by row, against a reference",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="moefuse", description=moefuse.__doc__)
    parser.add_argument("--version", action="version", version=moefuse.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if words[:1] == [name]:
            module = importlib.import_module(f"{__name__}._{name}")
            module.add_arguments(command)
    args = parser.parse_args(words)
    args.words = words[1:]
    try:
        return int(module.run(args))
    except (ValueError, TypeError, OSError, NotImplementedError, ImportError) as error:
        print(f"moefuse {args.command}: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(f"moefuse {args.command}: interrupted", file=sys.stderr)
        return 130
