"""Typed access to the JSON objects of a checkpoint."""

import reprlib
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from moefuse._json import MAX_BYTES, read_json

Json = dict[str, Any]

MAX_SIZE = 1 << 24
_KINDS = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "a string",
    list: "a list",
    dict: "a JSON object",
}


def _decode_float(value: Json) -> Any:
    """transformers writes an infinity as {"__float__": "Infinity"}."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


def read_object(path: Path, max_bytes: int = MAX_BYTES) -> Json:
    value = read_json(path, max_bytes, _decode_float)
    if not isinstance(value, dict):
        raise ValueError(f"{path} holds a {type(value).__name__}, not a JSON object")
    return value


@dataclass(frozen=True)
class Settings:
    """An object in `file`. Every read states a type, so that "false" cannot pass for true."""

    values: Json
    file: Path
    prefix: str = ""  # The keys that lead to it.

    def __bool__(self) -> bool:
        return bool(self.values)

    def describe(self, key: str) -> str:
        """The file, the key and its value, for the start of a message."""
        return f"{self.file}: {self.prefix}{key} is {reprlib.repr(self.values.get(key))}"

    def get(self, key: str, *kinds: type, default: Any = None) -> Any:
        """`default` stands for null too. An integer may be a float, and 0 or 1 a bool."""
        value = self.values.get(key)
        if value is None:
            return default
        if type(value) in kinds or (type(value) is int and float in kinds):
            return value
        if type(value) is int and bool in kinds and value in (0, 1):
            return bool(value)
        raise ValueError(f"{self.describe(key)}, not {' or '.join(map(_KINDS.__getitem__, kinds))}")

    def first(self, *keys: str) -> str:
        """The first of several spellings that has a value, or else the first of all."""
        return next((key for key in keys if self.values.get(key) is not None), keys[0])

    def size(self, *keys: str, most: int = MAX_SIZE) -> int:
        key = self.first(*keys)
        value = self.get(key, int)
        if value is None:
            raise ValueError(f"{self.file} has no {' or '.join(keys)}")
        if value < 1:
            raise ValueError(f"{self.describe(key)}, not a positive integer")
        if value > most:
            raise ValueError(f"{self.describe(key)}; the limit is {most}")
        return int(value)

    def choice(self, key: str, allowed: Collection[Any], default: Any = None) -> Any:
        """One of the values that are supported. None among them makes the key optional."""
        known = [item for item in allowed if item is not None]
        value = self.get(key, type(known[0]), default=default)
        if value not in allowed:
            raise NotImplementedError(
                f"{self.describe(key)}; supported: {', '.join(map(repr, known))}"
            )
        return value

    def section(self, key: str) -> "Settings":
        return Settings(self.get(key, dict, default={}), self.file, f"{self.prefix}{key}.")

    def sections(self, key: str) -> list["Settings"]:
        """The members of an object of objects."""
        return self.section(key).members()

    def members(self) -> list["Settings"]:
        return [self.section(name) for name in self.values]

    def stages(self, key: str) -> list["Settings"]:
        """The items of a list of objects. One object counts as a list of it."""
        value = self.get(key, dict, list, default=[])
        if isinstance(value, dict):
            return [self.section(key)]
        return replace(self, values={f"{key}[{i}]": each for i, each in enumerate(value)}).members()

    def over(self, defaults: "Settings") -> "Settings":
        """These settings, and `defaults` for those that they leave out."""
        own = {key: value for key, value in self.values.items() if value is not None}
        return replace(self, values=defaults.values | own)
