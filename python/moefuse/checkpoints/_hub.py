"""Fetches files from the Hugging Face hub, and tells its failures apart."""

import warnings
from pathlib import Path
from typing import Any


def download_matching(
    model: str, patterns: list[str], revision: str | None, **options: Any
) -> None:
    """Without the hub, what its cache has must do."""
    from huggingface_hub import snapshot_download

    try:
        snapshot_download(model, revision=revision, allow_patterns=patterns, **options)
    except Exception as error:  # The client's transports share no base class.
        if _is_from_disk(error):
            raise
        message = f"the hub cannot list {model}, so only its cached files are used ({error})"
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def _is_from_disk(error: Exception) -> bool:
    """The cache's."""
    return bool(
        isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError)
    )


def download(model: str, name: str, revision: str | None, **options: Any) -> Path:
    """FileNotFoundError means that the hub has no such file, ConnectionError no answer.

    `options` are those of the hub's client.
    """
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(model, name, revision=revision, **options))
    except errors.HFValidationError as error:
        raise FileNotFoundError(f"{model!r} is neither a folder nor a hub name: {error}") from error
    except errors.LocalEntryNotFoundError as error:  # It says only that the cache was no help.
        if options.get("local_files_only"):
            raise FileNotFoundError(
                f"local_files_only is True, but {name} of {model} is not in the hub's cache here"
            ) from error
        cause = error.__cause__ or ConnectionError(error)
    except Exception as error:  # The client's transports share no base class.
        if _is_from_disk(error):
            raise
        cause = error

    # A mirror gives a status alone, without the headers from which the client picks a class.
    status = getattr(getattr(cause, "response", None), "status_code", None)
    absent = (errors.EntryNotFoundError, errors.RepositoryNotFoundError)
    if status == 404 or (isinstance(cause, absent) and type(cause) is not errors.GatedRepoError):
        raise FileNotFoundError(
            f"{model} is not a folder, and the hub has no {name} for it: {cause}"
        ) from cause
    if status in (401, 403):
        raise PermissionError(f"the hub denies access to {name} of {model}: {cause}") from cause
    raise ConnectionError(
        f"the hub cannot be reached, and {name} of {model} is not in its cache here "
        f"({type(cause).__name__}: {cause})"
    ) from cause
