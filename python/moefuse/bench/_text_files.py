"""Reads and replaces the benchmark's text files."""

import os
from contextlib import suppress
from pathlib import Path


def read_text(path: Path) -> str:
    """With its line ends as they are."""
    try:
        return path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}); save it as UTF-8") from None


def replace_text(path: Path, text: str) -> None:
    """In one step, following links, and keeping the mode and if possible the owner and group."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        with draft.open("w", encoding="utf-8", newline="") as file:
            if target.exists():
                old = target.stat()
                with suppress(OSError):
                    os.chown(draft, -1, old.st_gid)
                    os.chown(draft, old.st_uid, -1)
                draft.chmod(old.st_mode)
            file.write(text)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
