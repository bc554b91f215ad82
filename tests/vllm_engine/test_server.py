"""The command of the manual. Its server, engine and worker are three processes."""

import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import httpx
import torch

from _moefuse_guard import LOADED
from checkpoint_tools import relative_error
from vllm_engine.engine import LIMIT


def test_vllm_serve_gives_the_known_logits(checkpoint, tmp_path_factory):
    folder, expected = checkpoint("gptoss-mxfp4")
    socket = str(tmp_path_factory.mktemp("server") / "socket")
    options = (
        "--worker-cls vllm_engine.worker.Worker --skip-tokenizer-init --enforce-eager "
        '--compilation-config {"custom_ops":["none"]} --max-model-len 32 --max-num-seqs 4 '
        "--kv-cache-memory-bytes 4194304 --max-logprobs 32 --logprobs-mode raw_logits"
    )
    command = [Path(sys.executable).with_name("vllm"), "serve", folder, "--uds", socket]
    environment = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(
        command + options.split(),
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as server:
        try:
            log = ""
            while "Application startup complete" not in log:
                line = server.stdout.readline()
                assert line, log
                log += line
            assert "moefuse serves mxfp4 experts" in log
            request = {"prompt": expected["input_ids"].tolist(), "max_tokens": 1, "logprobs": 32}
            request |= {"temperature": 0, "return_tokens_as_token_ids": True}
            with httpx.Client(transport=httpx.HTTPTransport(uds=socket), timeout=None) as client:
                response = client.post("http://localhost/v1/completions", json=request)
        finally:
            server.send_signal(signal.SIGINT)
            server.communicate()
    assert response.is_success, response.text
    tops = [choice["logprobs"]["top_logprobs"][0] for choice in response.json()["choices"]]
    logits = torch.tensor([[top[f"token_id:{i}"] for i in range(32)] for top in tops])
    assert relative_error(logits, expected["logits"][:, -1]) < LIMIT


def test_a_list_of_plugins_without_moefuse_stops_vllm_but_not_its_own_processes(one_rank):
    """Its load balancer starts one with an empty list."""
    start = partial(subprocess.run, [sys.executable, "-c", "import vllm"], capture_output=True)
    inherited = os.environ | {"VLLM_PLUGINS": ""}
    assert start(env=inherited).returncode == 0
    del inherited[LOADED]
    assert b"leaves its plugin out" in start(env=inherited).stderr
