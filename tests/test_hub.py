"""Each failure of the hub is reported as what it is. Its client is replaced: nothing is sent."""

import errno
import shutil
from unittest.mock import Mock

import huggingface_hub
import pytest
from huggingface_hub import errors

import moefuse as mf
from checkpoint_tools import random_fp8_draft

FILES = ["config.json", "model.safetensors.index.json", "model-0.safetensors"]


class TransportError(Exception):
    """As those of the client's HTTP library, it is no OSError."""


def not_cached(cause=None):
    """What the client raises when it gets no answer that it understands."""
    error = errors.LocalEntryNotFoundError("cannot find the requested files in the local cache")
    error.__cause__ = cause or TransportError("Connection refused")
    return error


def answer(kind, status):
    return kind(f"status {status}", response=Mock(status_code=status, headers={}))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves a checkpoint, but raises `failure` when asked for one of `failing`."""
    draft = random_fp8_draft(128, 128, 2)
    (tmp_path / "commit").mkdir()

    def serve(failure=None, failing=()):
        remote = draft.save(tmp_path / "remote", lambda name: 0)

        def download(name, file, revision):
            if file in failing:
                raise failure
            if not (remote / file).exists():
                raise errors.EntryNotFoundError(file)
            return shutil.copy(remote / file, tmp_path / "commit")

        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)

    serve.draft = draft
    return serve


@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        (not_cached(), "Connection refused"),
        (TransportError("timed out"), "timed out"),
        (answer(errors.HfHubHTTPError, 503), "503"),
    ],
)
def test_a_hub_that_cannot_be_reached(hub, failure, cause, file):
    hub(failure, [file])
    with pytest.raises(ConnectionError, match=f"cannot be reached.*{file} of maker/model.*{cause}"):
        mf.load_block("maker/model")
    hub()
    assert mf.load_block("maker/model").num_experts == 2


@pytest.mark.parametrize(
    ("failure", "kind", "text"),
    [
        (answer(errors.RepositoryNotFoundError, 404), FileNotFoundError, "hub has no config.json"),
        (answer(errors.RevisionNotFoundError, 404), FileNotFoundError, "hub has no config.json"),
        (answer(errors.GatedRepoError, 403), PermissionError, "denies access"),
        (answer(errors.RepositoryNotFoundError, 401), FileNotFoundError, "hub has no config.json"),
        (not_cached(answer(errors.HfHubHTTPError, 404)), FileNotFoundError, "hub has no config"),
        (not_cached(answer(errors.HfHubHTTPError, 403)), PermissionError, "denies access"),
        (OSError(errno.ENOSPC, "No space left"), OSError, r"^\[Errno 28\] No space left"),
    ],
)
def test_other_failures_keep_their_cause(hub, failure, kind, text):
    hub(failure, FILES)
    with pytest.raises(kind, match=text):
        mf.load_block("maker/model")


def test_a_cached_model_loads_without_the_hub(hub):
    hub()
    mf.load_block("maker/model")
    hub(not_cached(), [*FILES[1:], "model.safetensors"])
    assert mf.load_block("maker/model").num_experts == 2


@pytest.mark.filterwarnings("error")
def test_a_mirrors_bare_404_means_that_there_is_no_such_file(hub):
    hub.draft.side_files["quantize_config.json"] = hub.draft.config.pop("quantization_config")
    hub(not_cached(answer(errors.HfHubHTTPError, 404)), ["hf_quant_config.json"])
    assert mf.load_block("maker/model").num_experts == 2


def test_settings_that_could_not_be_fetched_are_mentioned(hub):
    hub.draft.side_files["quantize_config.json"] = hub.draft.config.pop("quantization_config")
    hub(not_cached(), ["quantize_config.json"])
    with (
        pytest.warns(RuntimeWarning, match="cannot be reached.*quantize_config.json"),
        pytest.raises(NotImplementedError, match="no quantisation"),
    ):
        mf.load_block("maker/model")


def test_the_clients_arguments_reach_every_request(tmp_path, monkeypatch):
    remote, asked = tmp_path / "remote", []
    random_fp8_draft(128, 128, 2).save(remote / "fp8" / "text", lambda name: 0)

    def download(name, file, revision, **options):
        asked.append((revision, options))
        if not (remote / file).exists():
            raise errors.EntryNotFoundError(file)
        (tmp_path / "commit" / file).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(remote / file, tmp_path / "commit" / file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    options = {"token": False, "cache_dir": tmp_path}
    block = mf.load_block("maker/model", revision="v2", subfolder="fp8/text", **options)
    assert block.num_experts == 2
    assert asked == [("v2", options)] + [("commit", options)] * 3
    assert mf.load_block(remote, subfolder="fp8/text", **options).num_experts == 2


def test_local_files_only_reads_the_clients_own_cache(tmp_path):
    model, commit = tmp_path / "models--maker--model", "c0" * 20
    options = {"cache_dir": tmp_path, "local_files_only": True}
    with pytest.raises(FileNotFoundError, match="local_files_only is True, but config"):
        mf.load_block("maker/model", **options)
    random_fp8_draft(128, 128, 2).save(model / "snapshots" / commit, lambda name: 0)
    (model / "refs").mkdir()
    (model / "refs" / "main").write_text(commit)
    assert mf.load_block("maker/model", **options).num_experts == 2


@pytest.mark.parametrize(
    ("name", "value", "kind"),
    [
        ("subfolder", "../other", ValueError),
        ("subfolder", 1, TypeError),
        ("token", 1, TypeError),
        ("local_files_only", "no", TypeError),
    ],
)
def test_a_wrong_argument_is_named(tmp_path, name, value, kind):
    with pytest.raises(kind, match=name):
        mf.load_block(tmp_path, **{name: value})
