"""Whole models, with the plugin found through its entry point."""

import pytest
import torch

from checkpoint_tools import Draft, random_model
from vllm_engine import ON_GPU
from vllm_engine.engine import LIMIT, assert_right, routed_error, running, the_worker

FORMATS = {
    "mixtral-bf16": "bf16",
    "llama4-bf16": "bf16",
    "deepseekv3-fp8-block": "fp8_block",
    "glm4moe-ct-fp8-channel": "fp8_channel",
    "mixtral-modelopt-fp8": "fp8_tensor",
    "gptoss-mxfp4": "mxfp4",
    "deepseekv3-quark-mxfp4": "mxfp4",
    "qwen3moe-ct-mxfp4": "mxfp4",
    "qwen3moe-modelopt-nvfp4": "nvfp4",
    "qwen3moe-ct-nvfp4": "nvfp4",
    "kimik2-ct-int4-g32": "mxint4",
    "qwen2moe-ct-int4-asym": "int4",
    "qwen3moe-awq": "int4",
    "mixtral-gptq": "int4",
}
BLOCK = "routing + router GEMM"
FUSED = {
    "llama4-bf16": "shared expert",
    **dict.fromkeys(
        (name for name in FORMATS if name.startswith(("deepseek", "glm", "kimi"))),
        f"{BLOCK} + shared expert",
    ),
}


@pytest.mark.parametrize("name", FORMATS)
def test_a_checkpoint_gives_its_known_outputs(checkpoint, name):
    folder, expected = checkpoint(name)
    with running(folder) as llm:
        assert_right(llm, expected)
        (plan,) = the_worker(llm).plans(1)
        assert plan.w1_format == plan.w2_format == FORMATS[name]
        assert the_worker(llm).method().fusion.describe() == FUSED.get(name, BLOCK)
        held, packed = the_worker(llm).bytes_held()
        assert held < 1.1 * packed


@pytest.mark.parametrize("name", ["gptoss-mxfp4", "qwen3moe-modelopt-nvfp4", "kimik2-ct-int4-g32"])
def test_adaptive_activations_are_bf16_for_few_tokens_and_fp8_for_many(
    checkpoint, monkeypatch, name
):
    monkeypatch.setenv("MOEFUSE_ACT_FORMAT", "adaptive")
    monkeypatch.setenv("MOEFUSE_ALLOW_REQUANTIZE", "1")
    folder, expected = checkpoint(name)
    names = ("moe_input", "topk_weights", "topk_ids", "routed_output")
    many = {key: expected[key].repeat(64, 1) for key in names}
    with running(folder) as llm:
        assert_right(llm, expected)
        assert the_worker(llm).plans(len(many["moe_input"]))[0].act_format == "fp8_token"
        assert LIMIT < routed_error(llm, many) < 0.06


def test_non_gated_experts_give_their_known_outputs(checkpoint, non_gated_experts):
    folder, expected = checkpoint("nemotronh-modelopt-nvfp4")
    with running(folder, kv_cache_memory_bytes=1 << 28) as llm:
        assert_right(llm, expected)


def test_fp8_blocks_in_the_dialect_of_compressed_tensors(checkpoint, tmp_path):
    """vLLM refuses that checkpoint's partial blocks, so DeepSeek's tensors take its settings."""
    folder, expected = checkpoint("deepseekv3-fp8-block")
    draft = Draft.read(folder)
    settings = Draft.read(checkpoint("qwen3moe-ct-fp8-block")[0]).config["quantization_config"]
    settings["ignore"].append("re:.*shared_experts.*")
    draft.config["quantization_config"] = settings
    draft.rename(lambda name: name.removesuffix("_inv"))
    with running(draft.save(tmp_path / "renamed")) as llm:
        assert_right(llm, expected)
        assert the_worker(llm).plans(1)[0].w1_format == "fp8_block"


@pytest.mark.parametrize(
    ("name", "by_expert"), [("deepseekv3-fp8-block", False), ("deepseekv3-quark-mxfp4", True)]
)
def test_two_ranks_share_the_experts(checkpoint, monkeypatch, name, by_expert):
    monkeypatch.setenv("VLLM_MOE_N_SLICE", "2")
    folder, expected = checkpoint(name)
    with running(folder, tensor_parallel_size=2, enable_expert_parallel=by_expert) as llm:
        assert_right(llm, expected)
        assert [len(plans) for plans in llm.collective_rpc("plans", args=(1,))] == [2, 2]


def test_two_ranks_share_an_odd_number_of_groups_and_add_the_bias_once(checkpoint, tmp_path):
    """The same gpt-oss, with a fifth group of zeros and with a key and value head for each rank."""
    folder, expected = checkpoint("gptoss-mxfp4")
    draft = Draft.read(folder)
    draft.config |= {"intermediate_size": 160, "num_key_value_heads": 2}
    for name, tensor in draft.tensors.items():
        if "k_proj" in name or "v_proj" in name:
            draft.tensors[name] = torch.cat((tensor, tensor))
        elif "gate_up_proj" in name:
            draft.tensors[name] = torch.cat((torch.zeros_like(tensor[:, :64]), tensor), dim=1)
        elif name.endswith(("down_proj_blocks", "down_proj_scales")):
            draft.tensors[name] = torch.cat((torch.zeros_like(tensor[:, :, :1]), tensor), dim=2)
    with running(draft.save(tmp_path / "wider"), tensor_parallel_size=2) as llm:
        assert_right(llm, expected)


@pytest.mark.parametrize("name", ["qwen3moe-ct-nvfp4", "mixtral-bf16", "kimik2-ct-int4-g32"])
def test_a_compiled_model_is_right(checkpoint, monkeypatch, name):
    """On a CPU, Dynamo traces the plugin itself. This variable spares the run Inductor."""
    monkeypatch.setenv("VLLM_CPU_CI_ENV", "1")
    monkeypatch.setenv("VLLM_DISABLE_COMPILE_CACHE", "1")
    folder, expected = checkpoint(name)
    options = {"enforce_eager": False, "kernel_config": {"enable_jit_warmup": False}}
    options |= {"compilation_config": {}} if ON_GPU else {}  # vLLM's defaults.
    with running(folder, **options) as llm:
        assert_right(llm, expected)
        assert the_worker(llm).get_model().model.compiled


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("mixtral-bf16", {"quantization": "experts_int8"}, "quantisation method"),
        ("mixtral-bf16", {"enable_lora": True, "fully_sharded_loras": True}, "fully-sharded-loras"),
        ("mixtral-bf16", {"moe_backend": "triton"}, "--moe-backend triton"),
        ("mixtral-bf16", {"load_format": "sharded_state"}, "--load-format sharded_state"),
    ],
)
def test_what_is_not_supported_stops_the_engine(checkpoint, name, options, cause):
    message = f"experts: the moefuse plugin does not support .*{cause}.*unset MOEFUSE_VLLM"
    with pytest.raises(NotImplementedError, match=message), running(checkpoint(name)[0], **options):
        pass


def test_the_log_says_once_which_layers_are_served(tmp_path, plugin_log):
    sizes = {"num_hidden_layers": 4, "mlp_only_layers": [2], "num_experts": 4, "head_dim": 32}
    random_model("qwen3_moe", **sizes).bfloat16().save_pretrained(tmp_path)
    with running(tmp_path) as llm:
        llm.collective_rpc("reload_weights")
    (line,) = plugin_log
    assert "(and their routing + router GEMM) in model.layers.{0-1,3}.mlp.experts," in line


def test_the_log_says_when_no_layer_is_served(tmp_path, plugin_log):
    random_model("qwen3", head_dim=32).bfloat16().save_pretrained(tmp_path)
    with running(tmp_path):
        (line,) = plugin_log
    assert "serves no layer of Qwen3ForCausalLM" in line
