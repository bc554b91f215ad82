"""Fetches files from the Hugging Face hub, and tells its failures apart."""

from pathlib import Path


def download(model: str, name: str, revision: str | None) -> Path:
    """FileNotFoundError means that the hub has no such file, ConnectionError no answer."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(model, name, revision=revision))
    except errors.LocalEntryNotFoundError as error:  # A kind of EntryNotFoundError, so it is first.
        cause = error.__cause__ or error
    except errors.GatedRepoError as error:
        raise PermissionError(f"{model} is gated on the hub: {error}") from error
    except (
        errors.EntryNotFoundError,
        errors.RepositoryNotFoundError,
        errors.RevisionNotFoundError,
    ) as error:
        raise FileNotFoundError(
            f"{model} is not a folder, and the hub has no {name} for it: {error}"
        ) from error
    except errors.HFValidationError as error:
        raise FileNotFoundError(f"{model!r} is neither a folder nor a hub name: {error}") from error
    except Exception as error:  # The client's transports share no base class.
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
            raise  # The cache's disk.
        cause = error
    raise ConnectionError(
        f"the hub cannot be reached, and {name} of {model} is not in its cache here "
        f"({type(cause).__name__}: {cause})"
    ) from cause
