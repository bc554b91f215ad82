"""Starts SGLang on the tiny checkpoints, and compares what it computes with their known outputs.

An engine that fails or shuts down kills every process around it, so each gets one of its own.
"""

import multiprocessing
import os
import pickle
from functools import partial

import torch

from checkpoint_tools import relative_error
from engine_tools import LIMIT
from sglang_engine import DEVICE, ON_GPU

OPTIONS = {
    "device": DEVICE,
    "host": "127.0.0.1",
    "skip_tokenizer_init": True,
    "attention_backend": "triton" if ON_GPU else "torch_native",
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "context_length": 32,
    "max_total_tokens": 256,
    "max_running_requests": 4,
    "disable_radix_cache": True,
    "disable_prefill_cuda_graph": True,
    "disable_flashinfer_autotune": True,
    "disable_shared_experts_fusion": True,  # Most of these are BF16 beside quantised experts.
    "log_level": "info",
    "decode_log_interval": 1,
}
FP8_LIMIT = 0.07  # With FP8 activations.
_PUSH = 40.0

# Importing SGLang takes longer than running it. A process that has started CUDA cannot fork.
_PROCESSES = multiprocessing.get_context("spawn" if ON_GPU else "forkserver")
multiprocessing.set_forkserver_preload(
    ["sglang_engine.worker", "sglang.srt.models.registry", "moefuse"]
)


class EngineStopped(Exception):
    """Its message is the engine's log."""


def _main(folder, environment, options, ask):
    os.environ.update(environment)
    with open(folder / "log", "w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    from sglang_engine.worker import Engine

    with Engine(model_path=str(folder), **OPTIONS | options) as engine:
        (folder / "answer").write_bytes(pickle.dumps(ask(engine)))


def run(folder, ask=type, **options):
    """What `ask(engine)` returns, and the log."""
    (answer := folder / "answer").unlink(missing_ok=True)
    process = _PROCESSES.Process(target=_main, args=(folder, dict(os.environ), options, ask))
    process.start()
    process.join()
    log = (folder / "log").read_text()
    if not answer.exists():
        raise EngineStopped(log)
    return pickle.loads(answer.read_bytes()), log


def log_probabilities(rows, vocabulary, engine):
    """[rows, tokens, vocabulary]. A bias forces each row's last token, whose own are a decode's."""
    common = {"max_new_tokens": 2, "temperature": 0, "ignore_eos": True}
    results = engine.generate(
        input_ids=[row[:-1] for row in rows],
        sampling_params=[common | {"logit_bias": {str(row[-1]): _PUSH}} for row in rows],
        return_logprob=True,
        logprob_start_len=0,
        token_ids_logprob=[list(range(vocabulary))] * len(rows),
    )
    found = []
    for row, result in zip(rows, results, strict=True):
        assert result["output_ids"][0] == row[-1]
        info = result["meta_info"]
        steps = info["input_token_ids_logprobs"][1:] + info["output_token_ids_logprobs"]
        values = torch.tensor([[entry[0] for entry in step] for step in steps])
        values[-2:, row[-1]] -= _PUSH
        found.append(values.log_softmax(-1))
    return torch.stack(found)


def logits_error(found, expected):
    """Log-probabilities are logits less a constant, which would make any error look small."""
    return relative_error(*(each - each.mean(-1, keepdim=True) for each in (found, expected)))


def _ask_repeatedly(rounds, rows, vocabulary, engine):
    return [log_probabilities(rows, vocabulary, engine) for _ in range(rounds)]


def assert_right(folder, expected, rounds=1, **options):
    """Returns the log."""
    logits = expected["logits"]
    ask = partial(_ask_repeatedly, rounds, expected["input_ids"].tolist(), logits.shape[-1])
    answers, log = run(folder, ask, **options)
    errors = [logits_error(found, logits) for found in answers]
    print(f"{folder.name}: error of the logits {max(errors):.2%}")
    limit = FP8_LIMIT if "with fp8_" in log else LIMIT
    assert all(error < limit for error in errors), (errors, log)
    if ON_GPU and options.get("deepep_mode") != "normal":  # SGLang captures no graph of that.
        assert "cuda graph: True" in log
    return log
