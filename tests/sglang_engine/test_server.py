"""The command of the manual, with nothing adapted but the stand-in for SGLang's kernels."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import httpx
import pytest

from engine_tools import LIMIT
from sglang_engine import ON_GPU
from sglang_engine.engine import OPTIONS, log_probabilities, logits_error

pytestmark = pytest.mark.skipif(ON_GPU, reason="on a GPU the engine needs worker.py")


@contextmanager
def serving(folder, port):
    command = [sys.executable, "-c", "from sglang.cli.main import main; main()", "serve"]
    options = OPTIONS | {"model_path": folder, "port": port, "skip_server_warmup": True}
    for name, value in options.items():
        command += [f"--{name.replace('_', '-')}", *[str(value)] * (value is not True)]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, start_new_session=True, **output) as server:
        try:
            yield server
        finally:
            if server.poll() is None:
                os.killpg(server.pid, signal.SIGKILL)


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return spare.getsockname()[1]


def test_sglang_serve_gives_the_known_logits(model, tmp_path, port):
    draft, expected = model("qwen3-modelopt-nvfp4")

    def generate(**request):
        url = f"http://127.0.0.1:{port}/generate"
        return (
            httpx.post(url, json=request, timeout=None, trust_env=False).raise_for_status().json()
        )

    with serving(draft.save(tmp_path), port) as server:
        log = ""
        while "ready to roll" not in log or "Uvicorn running" not in log:
            line = server.stdout.readline()
            assert line, log
            log += line
        rows = expected["input_ids"].tolist()
        found = log_probabilities(rows, 32, SimpleNamespace(generate=generate))
    assert "moefuse serves 1 layer of nvfp4 experts" in log
    assert logits_error(found, expected["logits"]) < LIMIT


def test_a_package_that_cannot_be_imported_stops_the_server(model, tmp_path, port, monkeypatch):
    (tmp_path / "moefuse.py").write_text("raise ImportError('a broken installation')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with serving(model("mixtral-bf16")[0].save(tmp_path / "model"), port) as server:
        log, _ = server.communicate(timeout=300)
    assert server.returncode == 1
    assert "MOEFUSE_SGLANG is set, but the plugin cannot start: a broken installation" in log


def test_a_list_of_plugins_without_moefuse_stops_the_server(model, tmp_path, port, monkeypatch):
    monkeypatch.setenv("SGLANG_PLUGINS", "another")
    with serving(model("mixtral-bf16")[0].save(tmp_path), port) as server:
        log, _ = server.communicate(timeout=300)
    assert server.returncode == 1
    assert "SGLANG_PLUGINS='another' leaves its plugin out" in log
