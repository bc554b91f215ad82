"""vLLM's loader reads what `moefuse quantize` writes.

Its release has no CPU kernels for quantised experts, so the plugin multiplies what it has loaded.
"""

import pytest

import moefuse as mf
from checkpoint_tools import random_model
from vllm_engine.engine import LIMIT, logits_error, running, the_worker
from written import FORMATS, quantize, save_qwen

CASES = [
    *(("qwen", format) for format in FORMATS),
    ("granite", "mxint4"),
    ("mixtral-bf16", "nvfp4"),
    ("llama4-bf16", "fp8_channel"),
]


@pytest.mark.parametrize(("name", "format"), CASES)
def test_the_engine_computes_what_moefuse_does(checkpoint, tmp_path, capsys, name, format):
    source, expected = checkpoint("mixtral-bf16" if name in ("qwen", "granite") else name)
    if name == "qwen":  # Its sizes suit every format.
        source = save_qwen(tmp_path / "qwen")
    elif name == "granite":  # vLLM ignores the head_dim of the outside sample.
        source = tmp_path / name
        model = random_model("granitemoe", num_local_experts=4, num_hidden_layers=1)
        model.bfloat16().save_pretrained(source)
    out = tmp_path / "out"
    assert quantize(source, out, format) == 0
    assert "stock vLLM" not in capsys.readouterr().err
    ids = expected["input_ids"]
    logits = mf.from_pretrained(out, progress=False).float()(ids).logits
    with running(out) as llm:
        assert logits_error(llm, {"input_ids": ids, "logits": logits}) < LIMIT
        (plan,) = the_worker(llm).plans(1)
        assert plan.w1_format == plan.w2_format == format
