"""Whole models, with the plugin found through its entry point."""

import re
from functools import partial

import pytest

from dialects import DIALECTS
from engine_tools import LIMIT
from sglang_engine import ON_GPU
from sglang_engine.engine import EngineStopped, assert_right, log_probabilities, logits_error, run
from sglang_engine.models import MODELS, for_sglang

two_ranks = pytest.mark.skipif(ON_GPU, reason="two ranks cannot share a GPU")


def attention_for(draft):
    return {"attention_backend": "triton"} if draft.config["model_type"] == "gpt_oss" else {}


@pytest.mark.parametrize("name", MODELS)
def test_a_checkpoint_gives_its_known_outputs(model, tmp_path, name):
    if MODELS[name].dialect == "awq" and not ON_GPU:
        pytest.skip("SGLang has AWQ experts only with a GPU or AMX; see test_layers.py")
    draft, expected = model(name)
    log = assert_right(draft.save(tmp_path / name), expected, **attention_for(draft))
    assert f"moefuse serves 1 layer of {DIALECTS[MODELS[name].dialect].runs_as} experts" in log


@pytest.mark.parametrize(
    "name",
    [
        "deepseekv3-fp8-block",
        "deepseekv3-quark-mxfp4",
        "glm4moe-ct-fp8-channel",
        "gptoss-mxfp4",
        "kimik2-ct-int4-g32",
        "qwen3moe-ct-mxfp4",
        "qwen3moe-ct-nvfp4",
        "qwen3moe-modelopt-nvfp4",
    ],
)
def test_an_outside_checkpoint_gives_its_known_outputs(vectors, tmp_path, name):
    draft, expected = for_sglang(vectors / "checkpoints" / name)
    assert_right(draft.save(tmp_path / name), expected, **attention_for(draft))


@two_ranks
@pytest.mark.parametrize(
    ("name", "ep_size"),
    [
        ("gptoss-mxfp4", 1),  # An odd number of groups, and a bias that counts once.
        ("qwen3-ct-int4-asym", 1),
        ("qwen3-fp8-block", 1),
        ("qwen3-modelopt-nvfp4", 2),
        ("deepseek-fp8-block", 2),
    ],
)
def test_two_ranks_share_the_experts(model, tmp_path, name, ep_size):
    draft, expected = model(name)
    options = {"tp_size": 2, "ep_size": ep_size} | attention_for(draft)
    assert_right(draft.save(tmp_path / name), expected, **options)


@pytest.mark.parametrize("mode", ["normal", "low_latency"])
@pytest.mark.parametrize("name", ["qwen3-fp8-block", "glm-ct-int4-g32", "deepseek-fp8-block"])
def test_deepep_gives_the_known_outputs(model, tmp_path, name, mode):
    draft, expected = model(name)
    options = {"moe_a2a_backend": "deepep", "deepep_mode": mode, "tp_size": 1 if ON_GPU else 2}
    log = assert_right(draft.save(tmp_path / name), expected, **options)
    assert "set_deepep_dispatcher_dtype" in log


@two_ranks
@pytest.mark.parametrize("transport", ["none", "deepep"])
@pytest.mark.parametrize("name", ["qwen3-modelopt-nvfp4", "qwen3-ct-int4-asym"])
def test_load_balancing_moves_experts_between_ranks(model, tmp_path, name, transport):
    draft, expected = model(name)
    options = {"tp_size": 2, "ep_size": 2, "moe_a2a_backend": transport, "enable_eplb": True}
    options |= {"eplb_rebalance_num_iterations": 2, "ep_num_redundant_experts": 2}
    options |= {"deepep_mode": "low_latency"}  # SGLang counts nothing in its automatic mode.
    options |= {"init_expert_location": '{"physical_to_logical_map": [[3, 3, 3, 2, 1, 0]]}'}
    log = assert_right(draft.save(tmp_path / name), expected, rounds=3, **options)
    first, *later = re.findall(r"old_physical_to_logical_map=\[(\d, \d, \d)", log)
    assert first == "3, 3, 3" and set(later) - {first}  # The first rank has got other experts.


@pytest.mark.skipif(not ON_GPU, reason="SGLang fuses shared experts only on a GPU")
def test_a_fused_shared_expert_is_not_scaled_with_the_routed_ones(model, tmp_path):
    draft, expected = model("glm-bf16")
    log = assert_right(draft.save(tmp_path), expected, disable_shared_experts_fusion=False)
    assert "shared experts included" in log


def test_adaptive_activations_are_bf16_for_few_tokens(model, tmp_path, monkeypatch):
    monkeypatch.setenv("MOEFUSE_ACT_FORMAT", "adaptive")
    monkeypatch.setenv("MOEFUSE_ALLOW_REQUANTIZE", "1")
    draft, expected = model("qwen3-ct-mxfp4")
    assert "with adaptive activations" in assert_right(draft.save(tmp_path), expected)


@pytest.mark.parametrize("name", ["mixtral-bf16", "qwen3-modelopt-nvfp4", "qwen3-modelopt-fp8"])
def test_dummy_weights_load(model, tmp_path, name):
    ask = partial(log_probabilities, [[3, 4, 5]], 32)
    found, log = run(model(name)[0].save(tmp_path), ask, load_format="dummy")
    assert found.isfinite().all() and "moefuse serves" in log


def update_and_ask(folder, rows, engine):
    return engine.update_weights_from_disk(folder), log_probabilities(rows, 32, engine)


def test_an_update_of_the_weights_is_refused_and_changes_nothing(model, tmp_path):
    draft, expected = model("mixtral-bf16")
    folder = draft.save(tmp_path / "first")
    draft.tensors = {name: -tensor for name, tensor in draft.tensors.items()}
    other, rows = str(draft.save(tmp_path / "second")), expected["input_ids"].tolist()
    ((succeeded, message, *_), found), _ = run(folder, partial(update_and_ask, other, rows))
    assert not succeeded and "moefuse plugin cannot update" in message
    assert logits_error(found, expected["logits"]) < LIMIT


def stops(cause):
    return pytest.raises(EngineStopped, match=re.escape(cause))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"enable_lora": True}, "--enable-lora"),
        ({"moe_runner_backend": "triton"}, "--moe-runner-backend triton"),
        ({"moe_a2a_backend": "mooncake"}, "--moe-a2a-backend mooncake"),
        ({"load_format": "sharded_state"}, "--load-format sharded_state"),
        ({"cpu_offload_gb": 1}, "--cpu-offload-gb 1"),
        (
            {"moe_a2a_backend": "deepep", "deepep_dispatcher_output_dtype": "fp8"},
            "--deepep-dispatcher-output-dtype fp8 with bf16 activations",
        ),
    ],
)
def test_an_option_that_is_not_supported_stops_the_engine(model, tmp_path, options, cause):
    with stops(f"the moefuse plugin does not support {cause}; unset MOEFUSE_SGLANG"):
        run(model("mixtral-bf16")[0].save(tmp_path), **options)


@pytest.mark.parametrize("variable", ["MOEFUSE_SGLANG", "MOEFUSE_ACT_FORMAT"])
def test_a_bad_variable_stops_the_engine(model, tmp_path, monkeypatch, variable):
    monkeypatch.setenv(variable, "yes")
    with stops(f"the plugin cannot start: {variable} is 'yes'"):
        run(model("mixtral-bf16")[0].save(tmp_path))


def test_experts_that_are_not_supported_stop_the_engine(model, tmp_path):
    draft, _ = model("qwen3-gptq")
    draft.config["quantization_config"]["bits"] = 8
    with stops(
        "mlp.experts: the moefuse plugin does not support experts whose number of bits is 8"
    ):
        run(draft.save(tmp_path))


@pytest.mark.parametrize(
    ("name", "tensor", "parameter"),
    [
        ("qwen3-ct-nvfp4", "down_proj.weight_packed", "w2_weight_packed"),
        ("qwen3-ct-nvfp4", "up_proj.weight_global_scale", "w13_weight_global_scale"),
        ("qwen3-fp8-block", "gate_proj.weight_scale_inv", "w13_weight_scale_inv"),
        ("qwen3-ct-int4-asym", "up_proj.weight_zero_point", "w13_weight_zero_point"),
    ],
)
def test_a_tensor_that_was_not_loaded_stops_the_engine(model, tmp_path, name, tensor, parameter):
    draft, _ = model(name)
    del draft.tensors[f"model.layers.0.mlp.experts.2.{tensor}"]
    with stops(f"did not fill {parameter} for 1 of this rank's 4 experts, the first being 2"):
        run(draft.save(tmp_path))


def test_a_model_without_experts_to_take_stops_the_engine(model, tmp_path):
    draft, _ = model("mixtral-bf16")
    draft.config |= {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
    with stops("does not support LlamaForCausalLM, which has no FusedMoE layer"):
        run(draft.save(tmp_path), load_format="dummy")


@pytest.mark.skipif(ON_GPU, reason="SGLang's own experts need its compiled kernels there")
def test_without_the_switch_sglang_runs_its_own_experts(model, tmp_path, monkeypatch):
    monkeypatch.setenv("MOEFUSE_SGLANG", "0")
    draft, expected = model("mixtral-bf16")
    assert "moefuse serves" not in assert_right(draft.save(tmp_path), expected)
