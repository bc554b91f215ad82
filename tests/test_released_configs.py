"""Models' configs are understood or refused from their settings alone, before any weights."""

import json

import pytest

import moefuse as mf
from families import RELEASES, makers_config
from moefuse.bench._model_config import ModelConfig
from moefuse.cli import main

ABRIDGED = {
    "MiniMaxAI--MiniMax-M3": "text_config",
    "sgl-project--DeepSeek-V4-Flash-FP8": "routed_scaling_factor, swiglu_limit",
    "stepfun-ai--Step-3.7-Flash-FP8": "text_config, swiglu_limits, swiglu_limits_shared",
}
# The routed experts' H and I, E, k, the shared width, the router's scale, and the format.
EXPECTED = {
    "deepseek-ai--DeepSeek-V3.2": (7168, 2048, 256, 8, 2048, 2.5, "fp8_block"),
    "deepseek-ai--DeepSeek-V4-Flash": (4096, 2048, 256, 6, 2048, 1.5, "mxfp4"),
    "nvidia--DeepSeek-V4-Flash-NVFP4": (4096, 2048, 256, 6, 2048, 1.5, "nvfp4"),
    "nvidia--Kimi-K2.6-NVFP4": (7168, 2048, 384, 8, 2048, 2.827, "nvfp4"),
    "moonshotai--Kimi-K3": (3584, 3072, 896, 16, 6144, 1, "mxfp4"),
    "Qwen--Qwen3.5-122B-A10B": (3072, 1024, 256, 8, 1024, None, "bf16"),
    "Qwen--Qwen3-VL-235B-A22B-Instruct": (4096, 1536, 128, 8, None, None, "bf16"),
    "nvidia--GLM-5-NVFP4": (6144, 2048, 256, 8, 2048, 2.5, "nvfp4"),
    "google--gemma-4-26B-A4B": (2816, 704, 128, 8, 2112, None, "bf16"),
    "MiniMaxAI--MiniMax-M2.5": (3072, 1536, 256, 8, None, None, "fp8_block"),
    "XiaomiMiMo--MiMo-V2-Flash": (4096, 2048, 256, 8, None, None, "fp8_block"),
}
ABSENT = object()


def only_config(folder, name, **changes):
    config = makers_config(name)
    text = config.get("text_config", config)
    text |= changes
    for key in [key for key, value in changes.items() if value is ABSENT]:
        del text[key]
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_every_complete_config_gets_as_far_as_its_weights(vectors):
    folders = [path.parent for path in vectors.glob("configs/*/config.json")]
    assert {folder.name for folder in folders} > {*ABRIDGED, *EXPECTED}
    for folder in folders:
        if folder.name not in ABRIDGED:
            with pytest.raises(FileNotFoundError, match=r"model\.safetensors"):
                mf.load_block(folder)
            config = ModelConfig(folder)
            assert mf.is_supported(config.format()[0], "bf16") and config.workload(block=True)


@pytest.mark.parametrize("name", EXPECTED)
def test_what_a_released_config_means(vectors, name):
    config = ModelConfig(vectors / "configs" / name)
    each = config.workload(block=True)
    sizes = (each.hidden, each.intermediate, each.experts, each.top_k)
    shared = each.shared and each.shared.intermediate
    assert (*sizes, shared, each.routing.scale, config.format()[0]) == EXPECTED[name]


@pytest.mark.parametrize("name", ABRIDGED)
def test_an_abridged_config_is_refused_by_its_missing_keys(vectors, name, capsys):
    folder, cause = vectors / "configs" / name, f"config.json has no {ABRIDGED[name]},"
    with pytest.raises(ValueError, match=cause):
        mf.load_block(folder)
    for command in (["check"], ["bench", "--config"]):
        assert main([*command, str(folder), "--device", "cpu"]) == 2
        assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "key"),
    [
        *(("deepseek-v4", k) for k in ("routed_scaling_factor", "swiglu_limit", "num_hash_layers")),
        *(
            ("kimi-k3", k)
            for k in ("activation_situ_beta", "rms_norm_eps", "num_experts_per_token")
        ),
        *(("minimax-m3", k) for k in ("swiglu_alpha", "shared_intermediate_size")),
        *(("step-3.7", k) for k in ("swiglu_limits_shared", "moe_router_scaling_factor")),
        *(("gemma-4", k) for k in ("moe_intermediate_size", "top_k_experts")),
    ],
)
def test_a_key_without_a_safe_default_is_required(tmp_path, name, key):
    with pytest.raises(ValueError, match=rf"config\.json has no \S*{key}"):
        mf.load_block(only_config(tmp_path, name, **{key: ABSENT}))


@pytest.mark.parametrize(
    ("name", "key", "value", "kind"),
    [
        ("deepseek-v4", "scoring_func", "softmax", NotImplementedError),
        ("deepseek-v4", "norm_topk_prob", False, NotImplementedError),
        ("deepseek-v4", "hidden_act", "gelu", NotImplementedError),
        ("deepseek-v4", "mlp_layer_types", ["moe", "dense"], NotImplementedError),
        ("deepseek-v4", "swiglu_limit", 0, ValueError),
        ("deepseek-v4", "routed_scaling_factor", None, ValueError),
        ("deepseek-v3.2", "topk_method", "group_limited_greedy", NotImplementedError),
        ("deepseek-v3.2", "n_group", 3, ValueError),
        ("glm-5", "num_experts_per_tok", 33, ValueError),
        ("glm-5", "moe_intermediate_size", 40, ValueError),
        ("kimi-k3", "moe_router_activation_func", "softmax", NotImplementedError),
        ("kimi-k3", "num_experts_per_tok", 2, ValueError),  # Its other spelling says 3.
        ("kimi-k3", "routed_expert_hidden_size", 24, ValueError),
        ("qwen3.5", "norm_topk_prob", False, NotImplementedError),
        ("qwen3.5", "shared_expert_intermediate_size", 72, ValueError),
        ("gemma-4", "enable_moe_block", False, NotImplementedError),
        ("gemma-4", "use_double_wide_mlp", True, NotImplementedError),
        ("gemma-4", "rms_norm_eps", -1, ValueError),
        ("minimax-m3", "use_routing_bias", False, NotImplementedError),
        ("minimax-m3", "swiglu_beta", 0.5, NotImplementedError),
        ("mimo-v2", "n_shared_experts", 1, NotImplementedError),
        ("step-3.7", "moe_router_activation", "softmax", NotImplementedError),
        ("step-3.7", "swiglu_limits", [7.0], ValueError),
        ("step-3.7", "swiglu_limits_shared", [0, "7"], ValueError),
    ],
)
def test_a_setting_is_refused_by_name_with_no_weights_there(tmp_path, name, key, value, kind):
    with pytest.raises(kind, match=rf"config\.json.*{key}"):
        mf.load_block(only_config(tmp_path, name, **{key: value}))


@pytest.mark.parametrize(
    "options", [{"quantize": "int3"}, {"act_format": "fp3"}, {"quantize": "int4", "group_size": 7}]
)
def test_an_argument_is_refused_by_name_with_no_weights_there(tmp_path, options):
    with pytest.raises(ValueError, match=f"{[*options][-1]} is"):
        mf.load_block(only_config(tmp_path, "glm-5"), **options)


def test_the_format_of_v4s_experts_is_not_guessed(tmp_path):
    fp8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    for value, format in [("fp4", "mxfp4"), ("fp8", "fp8_block")]:
        config = ModelConfig(only_config(tmp_path, "deepseek-v4", expert_dtype=value, **fp8))
        assert config.format() == (format, None)
    with pytest.raises(ValueError, match="has no expert_dtype"):
        ModelConfig(only_config(tmp_path, "deepseek-v4", **fp8)).format()
    with pytest.raises(NotImplementedError, match="expert_dtype is 'int4'"):
        mf.load_block(only_config(tmp_path, "deepseek-v4", expert_dtype="int4", **fp8))


@pytest.mark.parametrize("name", RELEASES)
def test_the_benchmark_runs_each_models_config(tmp_path, name, capsys):
    command = ["bench", "--config", str(only_config(tmp_path, name)), "--device", "cpu"]
    command += ["--tokens", "2", "-n", "1"]
    assert main([*command, "--from_logits"]) == 0
    assert main([*command, "--block"]) == (0 if RELEASES[name].is_one_call else 2)
    assert ("projections or norms" in capsys.readouterr().err) != RELEASES[name].is_one_call
