"""Starts vLLM on the tiny checkpoints, and compares what it computes with their known outputs."""

import gc
from contextlib import contextmanager

import pytest
import torch
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory

from checkpoint_tools import relative_error
from engine_tools import LIMIT
from vllm_engine import ON_GPU

FP8_LIMIT = 0.08  # A GPU gives FP8 weights FP8 activations.
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="vLLM has this only on a GPU")


@contextmanager
def running(folder, **options):
    defaults = {
        "worker_cls": "vllm_engine.worker.Worker",
        "skip_tokenizer_init": True,
        "enforce_eager": True,
        "compilation_config": {"custom_ops": ["none"]},
        "max_model_len": 32,
        "max_num_seqs": 4,
        "kv_cache_memory_bytes": 1 << 22,
        "max_logprobs": -1,
        "logprobs_mode": "raw_logits",
        "enable_prefix_caching": False,
    }
    if ON_GPU:
        graphs = {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [1, 2, 4]}
        defaults |= {"enforce_eager": False, "compilation_config": {"mode": 0, **graphs}}
        defaults["gpu_memory_utilization"] = 0.02
    gc.freeze()  # vLLM collects garbage often as it starts, and would visit all its modules.
    try:
        llm = LLM(str(folder), **defaults | options)
    except Exception:
        cleanup_dist_env_and_memory()
        raise
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def logits_error(llm, expected, **options):
    """Each row's last token is forced, so that its logits come from a decode step."""
    rows, vocabulary = expected["input_ids"].tolist(), expected["logits"].shape[-1]
    common = {"max_tokens": 2, "temperature": 0, "ignore_eos": True, "detokenize": False}
    common |= {"logprobs": vocabulary, "prompt_logprobs": vocabulary}
    results = llm.generate(
        [{"prompt_token_ids": row[:-1]} for row in rows],
        [SamplingParams(allowed_token_ids=row[-1:], **common) for row in rows],
        use_tqdm=False,
        **options,
    )
    steps = [result.prompt_logprobs[1:] + result.outputs[0].logprobs for result in results]
    logits = [[[step[i].logprob for i in range(vocabulary)] for step in row] for row in steps]
    return relative_error(torch.tensor(logits), expected["logits"])


def routed_error(llm, expected):
    """The experts alone, on known inputs and routes, summed over the ranks."""
    parts = llm.collective_rpc("routed_output", args=(expected,))
    return relative_error(sum(parts), expected["routed_output"])


def assert_right(llm, expected):
    errors = logits_error(llm, expected), routed_error(llm, expected)
    print("error of the logits {:.2%}, of the routed experts {:.2%}".format(*errors))
    (plan, *_), *_ = llm.collective_rpc("plans", args=(1,))
    limit = LIMIT if plan.act_format == "bf16" else FP8_LIMIT
    assert all(error < limit for error in errors), errors


def the_worker(llm):
    """Of an engine with one rank, which runs in this process."""
    return llm.llm_engine.model_executor.driver_worker.worker
