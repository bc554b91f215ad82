"""Describes what a release promises. Run it at each one, to write tests/released/NAME/api.json."""

import argparse
import contextlib
import dataclasses
import enum
import importlib
import inspect
import json
import re
from pathlib import Path
from unittest import mock

import torch

import moefuse
from moefuse.cli import main

OPERATORS = ("moe", "moe_out", "route")
SPECIAL_METHODS = ("__call__", "__iter__", "__getitem__", "__len__", "__enter__", "__exit__")


def public_modules():
    root = Path(moefuse.__file__).parent
    for path in sorted(root.rglob("*.py")):
        parts = path.relative_to(root.parent).with_suffix("").parts
        parts = parts[:-1] if parts[-1] == "__init__" else parts
        if not any(part.startswith("_") for part in parts):
            yield importlib.import_module(".".join(parts))


def text_of(value):
    """Without addresses and spaces, so that it is one word and the same in every process."""
    return re.sub(r" at 0x\w+| ", "", repr(value))


def signature_of(function):
    """Such as "a b=1 * c=None": as Python writes it, without annotations."""
    words = []
    for each in inspect.signature(function).parameters.values():
        if each.kind is each.KEYWORD_ONLY and not any(word[0] == "*" for word in words):
            words.append("*")
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        default = "" if each.default is each.empty else f"={text_of(each.default)}"
        words.append(stars + each.name + default)
    return " ".join(words)


def is_ours(value):
    return getattr(value, "__module__", "").startswith("moefuse")


def members_of(kind):
    """Its methods with their signatures, its properties and fields, and an enum's values."""
    members = {}
    for base in filter(is_ours, reversed(kind.__mro__)):
        for name in vars(base):
            if name[0] != "_" or name in SPECIAL_METHODS:
                value = getattr(kind, name)
                members[name] = signature_of(value) if inspect.isroutine(value) else None
    if dataclasses.is_dataclass(kind):
        members |= {each.name: None for each in dataclasses.fields(kind) if each.name[0] != "_"}
    if issubclass(kind, enum.Enum):
        return members | {name: f"={each.value!r}" for name, each in kind.__members__.items()}
    if issubclass(kind, tuple):  # Callers unpack it, so not even a last field can be added.
        members["_fields"] = f"={text_of(kind._fields)}"
    return members | {"__init__": signature_of(kind)}


def describe(value):
    if inspect.isclass(value):
        return members_of(value)
    return signature_of(value) if inspect.isroutine(value) else None


def python_names():
    """Each public name's description, or "see NAME" for another name of the same thing."""
    names, first_names = {}, {}
    for module in public_modules():
        own = [k for k, v in vars(module).items() if k[0] != "_" and is_ours(v)]
        for name in getattr(module, "__all__", own):
            path, value = f"{module.__name__}:{name}", getattr(module, name)
            first = first_names.setdefault(id(value), path)
            names[path] = describe(value) if first == path else f"see {first}"
    return names


def parser_of(*words):
    """The parser that the command line builds for these words."""
    patch = mock.patch.object(
        argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit
    )
    with patch as parse, contextlib.suppress(SystemExit):
        main(list(words))
    return parse.call_args.args[0]


def subcommands(parser):
    return next(each.choices for each in parser._actions if isinstance(each.choices, dict))


def flags():
    """How many values each takes, whether it is required, its default and its choices."""
    parsers = {"moefuse": parser_of()}
    for name in subcommands(parser_of()):
        parsers[f"moefuse {name}"] = subcommands(parser_of(name))[name]
    found = {}
    for command, parser in parsers.items():
        positional = [each for each in parser._actions if not each.option_strings]
        for each in parser._actions:
            choices = each.choices and [str(choice) for choice in each.choices]
            for flag in each.option_strings or [f"#{positional.index(each)}"]:
                found[f"{command} {flag}"] = [each.nargs, each.required, str(each.default), choices]
    return found


def schemas():
    return {name: str(getattr(torch.ops.moefuse, name).default._schema) for name in OPERATORS}


if __name__ == "__main__":
    sections = {"python": python_names(), "flags": flags(), "operators": schemas()}
    lines = {
        section: ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in entries.items())
        for section, entries in sections.items()
    }
    print("{" + ",\n".join(f'"{section}": {{\n{text}\n}}' for section, text in lines.items()) + "}")
