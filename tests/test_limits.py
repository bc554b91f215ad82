"""The limits of docs/limits.md. Past each, the refusal comes before any large allocation."""

import itertools
import json
import re
import resource
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import moefuse as mf
from checkpoint_tools import random_fp8_draft
from layers import check_layer, random_input, random_layer
from moefuse.cli import main
from moefuse.compat.flashinfer import mxfp4_quantize
from moefuse.compat.flashinfer.fused_moe import cutlass_fused_moe

ONES = torch.ones(1, 16, 16, dtype=torch.bfloat16)


@pytest.fixture
def memory_cap():
    """The test may take one more gigabyte."""
    used = 1024 * int(re.search(r"VmData:\s+(\d+)", Path("/proc/self/status").read_text())[1])
    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (used + 2**30, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_DATA, before)


def tiny(w1=ONES, w2=ONES, activation="relu", **options):
    return mf.MoE(w1, w2, activation=activation, **options)


def wide(columns):
    return torch.empty(1, columns, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("action", "text"),
    [
        (lambda: tiny(*[ONES.repeat(4097, 1, 1)] * 2), "4097 experts; the limit is 4096"),
        (lambda: tiny(num_experts=2**15 + 1), "num_experts is 32769; the limit is 32768"),
        (lambda: tiny(num_experts=2**31 - 1), "the limit is 32768"),
        (lambda: tiny(num_experts=2049, router=mf.Router("topk", 1)), "2049; expected 1 to 2048"),
        (lambda: tiny(*[ONES.repeat(40, 1, 1)] * 2, shared_experts=33), "from 0 to 32"),
        (lambda: tiny().workspace_size(1, 33), "top_k is 33"),
        (lambda: mf.quantize(wide(2**24 + 32), "mxfp4"), "rows of 16777216 values"),
        (lambda: tiny().workspace_size(2**31), "the limit is 2147483647"),
        (lambda: tiny(slice_tokens=1).plan(2**31 - 1), "the limit for a plan is 65536 passes"),
        (lambda: tiny(slice_tokens=0).tune([2**30], top_k=1), "tuned pass is 1048576 tokens"),
        # Cut to 32 bits, these would be valid.
        (lambda: mf.quantize(wide(64), "int4", group_size=2**32 + 32), "group_size is 4294967328"),
        (lambda: mf.bytes_per_element("int4", 64, group_size=2**32 + 32), "group_size is 42949"),
        (lambda: mf.bytes_per_element("bf16", 2**32 + 32), "columns is 4294967328"),
        (lambda: mf.QuantizedTensor("fp8_block", ONES, block_offset=(2**32, 0)), "block_offset is"),
        # Lists that are endless or nearly so.
        (lambda: tiny().tune(itertools.count(1)), "token_counts has more .* 32768"),
        (lambda: tiny(expert_map=range(10**10)), "expert_map has more .* 32768"),
        (lambda: tiny(expert_map=torch.tensor(0).expand(10**10)), "expert_map has more"),
        (lambda: tiny(chunk_table=zip(itertools.count(1), itertools.repeat(8))), "chunk_table has"),
        (lambda: mf.Activation("swiglu", range(10**10)), "alpha has more .* 32768"),
        (lambda: tiny(x_scale=torch.ones(1).expand(10**10), h_scale=1), "x_scale has more"),
    ],
)
def test_arguments_past_a_limit(memory_cap, action, text):
    with pytest.raises(ValueError, match=text):
        action()


MANY = 2**27  # Rows. A dense copy of them would pass the cap.
GATED = ONES.repeat(1, 2, 1)
SOFTMAX = mf.Router("softmax", 1)


def vast(*shape, dtype=torch.bfloat16):
    return torch.ones((), dtype=dtype).expand(shape)


def vast_codes(rows=MANY, columns=32, scale_rows=MANY, scale_columns=1):
    scale = vast(scale_rows, scale_columns, dtype=torch.uint8)
    return mf.QuantizedTensor("mxfp8", vast(rows, columns, dtype=torch.float8_e4m3fn), scale)


def routed(x, routing=None, **options):
    return tiny(router=SOFTMAX)(x, vast(x.shape[0], 1) if routing is None else routing, **options)


def vast_routes(tokens, top_k):
    return mf.Routes(vast(tokens, top_k, dtype=torch.int32), vast(tokens, top_k))


def cutlass(x=ONES[0], w1=GATED, **options):
    return cutlass_fused_moe(x, *vast_routes(len(x), 1), w1, ONES, torch.bfloat16, None, **options)


@pytest.mark.parametrize(
    ("action", "text"),
    [
        (lambda: routed(vast(MANY, 32)), "hidden size is 16"),
        (lambda: routed(vast(MANY, 32), finalize=False), "hidden size is 16"),
        (lambda: routed(vast(MANY, 16, dtype=torch.float64)), "x has dtype"),
        (lambda: routed(vast(2**40, 16)), "the limits are"),
        (lambda: routed(vast(MANY, 16), vast(3, 1)), "leading dimensions"),
        (lambda: routed(vast(MANY, 16), vast(MANY, 2)), "logits has shape"),
        (lambda: routed(vast(MANY, 16), out=ONES), "out has shape"),
        (lambda: routed(vast(MANY, 16), input_ids=vast(MANY, dtype=torch.int64)), "only hash"),
        (lambda: routed(ONES[0], vast(16, 2**33)), "logits has shape"),
        (lambda: routed(ONES[0], vast(2**33, 1)), "leading dimensions"),
        (lambda: routed(ONES[0], vast_routes(16, 2**30)), "top_k must be from 1 to 32"),
        (lambda: routed(vast_codes()), "mxfp8"),
        (lambda: SOFTMAX(vast(2**20, 4096)), "4096; expected 1 to 2048"),
        (lambda: SOFTMAX(vast(2**40, 8)), "the limits are"),
        (lambda: SOFTMAX(vast(*[64] * 6, dtype=torch.int32)), "logits has dtype"),
        (lambda: SOFTMAX(ONES, vast(2**33, dtype=torch.int64)), "input_ids has shape"),
        (lambda: mf.Router("minimax2", 1, bias=vast(2**33)), "bias has shape"),
        (lambda: mf.Router("hash", 1, table=vast(MANY, 8, dtype=torch.int32)), "table has shape"),
        (lambda: mf.quantize(vast(MANY, 48), "mxfp4"), "multiple of 32"),
        (lambda: mf.quantize(vast(2, MANY // 2, 32), "mxfp5"), "mxfp5"),
        (lambda: mf.quantize(vast(2**33), "mxfp4"), "the limits are"),
        (lambda: mf.quantize(ONES, "nvfp4", tensor_scale=vast(2**33)), "tensor_scale has"),
        (lambda: mf.quantize_activations(vast(MANY, 32), "mxfp8", tensor_scale=1), "has none"),
        (lambda: vast_codes(scale_rows=3).dequantize(), "scale has shape"),
        (lambda: vast_codes(scale_columns=2).dequantize(), "scale has shape"),
        (lambda: vast_codes().dequantize(torch.int32), "dtype"),
        (lambda: tiny(vast(1, 2**16, 2**16)), "w1 has shape"),
        (lambda: tiny(*[vast(MANY, 16, 16)] * 2), "the limit is 4096"),
        (lambda: tiny(*[vast(1, 2**16, 2**16, dtype=torch.float32)] * 2), "w1 has dtype"),
        (lambda: tiny(w1_bias=vast(1, 2**33)), "w1_bias has shape"),
        (lambda: tiny().load_weights(*[vast(1, 2**16, 2**16)] * 2), "w1 has shape"),
        (lambda: cutlass(vast(MANY, 32, dtype=torch.float16)), "hidden size is 16"),
        (lambda: cutlass(w1=vast(1, 2**16, 2**16, dtype=torch.float16)), "weights has shape"),
        (lambda: cutlass(fc2_expert_biases=vast(2**10, 2**23)), "bias has shape"),
        (lambda: cutlass(swiglu_limit=vast(2**33)), "swiglu_limit has"),
        (lambda: mxfp4_quantize(vast(2, MANY, 48)[:, ::2]), "multiple of 32"),
    ],
)
def test_a_vast_strided_tensor_is_refused_before_it_is_copied(memory_cap, action, text):
    with pytest.raises((ValueError, TypeError), match=text):
        action()


@pytest.mark.parametrize("format", ["fp8_tensor", "fp8_block", "nvfp4"])
def test_a_strided_tensor_that_is_checked_first_still_runs(monkeypatch, format):
    monkeypatch.setattr("moefuse._arguments._CHEAP_COPY", 16)
    act_format = "fp8_block" if format == "fp8_block" else "bf16"

    def results(arrange):
        def arranged(q):
            parts = {"data": q.data, "scale": q.scale}
            return replace(q, **{k: arrange(v) for k, v in parts.items() if v is not None})

        torch.manual_seed(0)
        w, x, logits = (arrange(torch.randn(s)) for s in ((2, 144, 144), (2, 5, 144), (2, 5, 2)))
        weights = arranged(mf.quantize(w, format))
        table, words = arrange(torch.randint(2, (20, 2))), arrange(torch.randint(20, (2, 5)))
        router = mf.Router("hash", 2, table=table)
        layer = tiny(weights, weights, router=router, act_format=act_format, w2_bias=w[:, :, 0])
        layer.load_weights(weights, weights, w2_bias=w[:, :, 1])
        codes = arranged(mf.quantize_activations(x, format))
        x = codes if format == act_format else x
        routes = router(logits, words)
        y = layer(x, logits, input_ids=words)
        rest = layer(x, routes, out=torch.empty_like(y)), *layer(x, routes, finalize=False)
        return y, *rest, weights.dequantize(), codes.dequantize()

    strided = results(lambda tensor: tensor.mT.contiguous().mT)
    assert all(map(torch.equal, strided, results(lambda tensor: tensor)))


def test_the_most_experts_run(backend):
    sizes = {"experts": 4096, "hidden": 16, "intermediate": 16, "shared_experts": 32}
    check_layer(random_layer(backend, **sizes), tokens=9, top_k=32)

    arguments = random_layer(backend, num_experts=2**15, expert_offset=2**15 - 4)
    layer = mf.MoE(**arguments)
    x, routes = random_input(layer, 3)
    routes = mf.Routes(torch.full_like(routes.ids, 2**15 - 1), routes.weights.bfloat16())
    assert layer(x, routes).any()
    assert torch.equal(layer(x, mf.Routes.from_packed(routes.packed())), layer(x, routes))


def test_the_longest_plan_is_listed():
    assert len(tiny(slice_tokens=1).plan(2**16).passes) == 2**16


def nested(levels):
    return '{"file_version": ' + "[" * (levels - 1) + "]" * (levels - 1) + "}"


def huge(path):
    with path.open("w") as file:
        file.truncate(2**36)  # A hole, which takes no disk.


OVERSIZED = [
    pytest.param(huge, r"is larger than the limit of \d+ MiB", id="huge"),
    pytest.param(lambda path: path.write_text(nested(65)), "limit of 64 levels", id="deep"),
    pytest.param(lambda path: path.write_text(nested(10**6)), "limit of 64 levels", id="deeper"),
]


@pytest.mark.parametrize(("write", "text"), OVERSIZED)
def test_a_tuning_file_past_a_limit(memory_cap, tmp_path, write, text):
    write(path := tmp_path / "tuning.json")
    for action in (tiny().load_tuning, tiny().save_tuning):
        with pytest.raises(ValueError, match=rf"tuning\.json.*{text}"):
            action(path)


def test_a_tuning_file_is_never_saved_too_large_to_load(tmp_path):
    path = tmp_path / "tuning.json"
    layer = tiny()
    layer.tune([1], path=path)
    document = json.loads(path.read_text())
    document["layers"].append({"layer": [0] * 10**6, "results": []})  # Grows when it is indented.
    path.write_text(json.dumps(document))
    with pytest.raises(ValueError, match="would be larger than the limit of 4 MiB"):
        layer.save_tuning(path)
    assert tiny().load_tuning(path) == 1


def test_a_tuning_result_for_too_long_a_pass(tmp_path):
    path = tmp_path / "tuning.json"
    tiny().tune([1], path=path)
    path.write_text(path.read_text().replace('"tokens": 1,', f'"tokens": {2**31 - 1},'))
    with pytest.raises(ValueError, match="tokens is 2147483647"):
        tiny().load_tuning(path)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json"])
@pytest.mark.parametrize(("write", "text"), OVERSIZED)
def test_a_checkpoints_file_past_a_limit(memory_cap, tmp_path, name, write, text):
    write(random_fp8_draft(16, 16, 2).save(tmp_path, shard_of=lambda name: 0) / name)
    with pytest.raises(ValueError, match=f"{name}.*{text}"):
        mf.load_block(tmp_path, device="cpu")


@pytest.mark.parametrize("flag", ["--config", "--results"])
@pytest.mark.parametrize(("write", "text"), OVERSIZED)
def test_the_benchmarks_file_past_a_limit(memory_cap, tmp_path, capsys, flag, write, text):
    write(path := tmp_path / "given.json")
    assert main(["bench", flag, str(path)]) == 2
    assert re.search(text, capsys.readouterr().err)


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"num_hidden_layers": 10**12}, "num_hidden_layers is .* the limit is 4096"),
        ({"layers_block_type": ["moe"] * 4097}, "at most 4096"),
        ({"layers_block_type": 3}, "is 3, not a list"),
        ({"num_experts": 10**9}, "num_experts is .* the limit is 32768"),
        ({"num_experts": 2**15}, "32768 experts .* 2048"),
        ({"hidden_size": 10**12}, "hidden_size is .* the limit is 16777216"),
        ({"moe_intermediate_size": 10**12}, "moe_intermediate_size is .* the limit is 16777216"),
        ({"num_experts_per_tok": 10**6}, "top_k is 1000000"),
        ({"text_config": [1]}, "text_config is .*, not a JSON object"),
        ({"rope_theta": {"__float__": []}}, "is not valid JSON"),
        # Within the limits, and far more than the tensors hold.
        ({"num_experts": 2048}, "shape|missing"),
        ({"hidden_size": 2**24, "moe_intermediate_size": 2**24}, "shape"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_a_config_past_a_limit(memory_cap, tmp_path, change, text):
    draft = random_fp8_draft(16, 16, 2)
    draft.config |= change
    with pytest.raises(ValueError, match=text):
        mf.load_block(draft.save(tmp_path), device="cpu")


@pytest.mark.parametrize(
    "sizes",
    [
        {"hidden_size": 2**40},
        {"intermediate_size": 2**40},
        {"num_experts": 2**40},
        {"tokens": 2**40},
    ],
    ids=str,
)
def test_a_benchmark_past_a_limit(memory_cap, capsys, sizes):
    usual = {"hidden_size": 32, "intermediate_size": 32, "num_experts": 2, "top_k": 1, "tokens": 1}
    flags = [f"--{name}={value}" for name, value in (usual | sizes).items()]
    assert main(["bench", "--device=cpu", *flags]) != 0
    assert re.search(r"the limit is|need [\d,]+ GB", "".join(capsys.readouterr()))
