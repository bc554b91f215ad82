"""Tables in CSV: written so that spreadsheets keep text as text, and read as they save them."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from moefuse.bench._text_files import read_text

# A spreadsheet takes text that starts with one of these for a formula. An apostrophe stops that,
# and keeps a leading space.
_ESCAPED = ("=", "+", "-", "@", "\t", "\r", " ", "'")
_DELIMITERS = ",;\t|"
# For each decimal mark, the whole part of a number whose thousands are set apart.
_GROUPED = {
    mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}([{other}'\u2019\s]\d{{3}})+")
    for mark, other in (".,", ",.")
}


def to_csv(records: Iterable[Iterable[Any]]) -> str:
    lines = []
    for record in records:
        # The writer quotes a carriage return only if its line ends have one.
        csv.writer(line := io.StringIO(), lineterminator="\r\n").writerow(
            "'" + value if isinstance(value, str) and value.startswith(_ESCAPED) else value
            for value in record
        )
        lines.append(line.getvalue().removesuffix("\r\n") + "\n")
    return "".join(lines)


def _records(text: str, delimiter: str) -> Iterator[list[str]]:
    records = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    return (record for record in records if any(map(str.strip, record)))


def _find_table(path: Path, names: Collection[str]) -> tuple[str, list[str], list[list[str]]]:
    """The delimiter; the header, which is the first record with all the names; and the rest."""
    text, missing = read_text(path), list(names)
    for delimiter in _DELIMITERS:
        records = _records(text, delimiter)
        for record in records:
            header = [re.sub(r"[\s-]+", "_", name.strip().lower()) for name in record]
            missing = min(missing, [name for name in names if name not in header], key=len)
            if not missing:
                return delimiter, header, list(records)
    raise ValueError(f"{path}: the header lacks {', '.join(missing[:6])}")


def _number(text: str, kind: type, decimal_mark: str) -> float:
    whole, mark, fraction = text.partition(decimal_mark)
    if _GROUPED[decimal_mark].fullmatch(whole):
        whole = re.sub(r"[^\d+-]", "", whole)
    if "." in whole or (kind is int and fraction.strip("0")):
        raise ValueError(text)
    return int(whole) if kind is int else float(f"{whole}.{fraction}" if mark else whole)


def _value(text: str, kind: type, decimal_mark: str) -> Any:
    if not text:
        return None
    if kind is bool:
        return ["false", "true"].index(text.lower()) == 1
    return text.removeprefix("'") if kind is str else _number(text, kind, decimal_mark)


def _parse(fields: list[tuple[str, str, type]], path: Path, delimiter: str) -> list[Any]:
    """The value of each (place, text, type). The decimal mark is the one that suits them all."""
    readings: list[list[Any]] = []
    has_comma = delimiter != "," or any("," in text for _, text, kind in fields if kind is not str)
    for decimal_mark in ".," if has_comma else ".":
        readings.append(values := [])
        with suppress(ValueError):
            for _, text, kind in fields:
                values.append(_value(text, kind, decimal_mark))
    values = max(readings, key=len)
    if len(values) < len(fields):
        place, text, kind = fields[len(values)]
        raise ValueError(f"{path}: {place} {text!r}; expected {kind.__name__}")
    if has_comma and len(readings[0]) == len(readings[1]):
        for (place, text, _), one, other in zip(fields, *readings, strict=True):
            if repr(one) != repr(other):
                raise ValueError(
                    f"{path}: {place} {text!r}, which may mean {one} or {other}; "
                    "write it with another number of decimals, and no mark between thousands"
                )
    return values


def read_csv(
    path: Path,
    columns: dict[str, type],
    free_text: Collection[str] = (),
    optional: dict[str, type] | None = None,
) -> list[dict[str, Any]]:
    """The given columns of every row that is not blank. Only `free_text` is not stripped.

    `optional` columns are read too, if the file has them.
    """
    try:
        delimiter, header, records = _find_table(path, columns)
    except csv.Error as error:
        raise ValueError(f"{path} is not valid CSV: {error}") from None
    columns = columns | {name: kind for name, kind in (optional or {}).items() if name in header}
    if repeated := [name for name in columns if header.count(name) > 1]:
        raise ValueError(f"{path}: the header repeats {', '.join(repeated[:6])}")
    while not header[-1]:
        header.pop()
    fields = []
    for number, record in enumerate(records, start=1):
        if len(record) < len(header) or any(map(str.strip, record[len(header) :])):
            raise ValueError(f"{path}: row {number} has {len(record)} fields, not {len(header)}")
        texts = dict(zip(header, record, strict=False))
        for name, kind in columns.items():
            text = texts[name] if name in free_text else texts[name].strip()
            fields.append((f"row {number} has {name}", text, kind))
    values = iter(_parse(fields, path, delimiter))
    return [{name: next(values) for name in columns} for _ in records]
