"""A checkpoint that cannot be read correctly is refused, with the file and the cause named."""

import copy
import json
import re

import pytest
import torch

import moefuse as mf
from checkpoint_tools import Draft
from dialects import DIALECTS
from formula_block import FormulaBlock
from samples import SAMPLES

EXPERT = "model.layers.0.mlp.experts.1.up_proj"
QUARK = "global_quant_config.weight"
WEIGHTS = "config_groups.group_0.weights"


@pytest.fixture
def draft(samples):
    return lambda folder="qwen3moe-ct-nvfp4": samples.draft(folder)


def refused(kind, path, *words, **options):
    with pytest.raises(kind) as caught:
        mf.load_block(path, **options)
    for word in words:
        assert word in str(caught.value)


@pytest.mark.parametrize(
    ("dialect", "key", "value", "cause"),
    [
        ("awq", "quant_method", "bitsandbytes", "'bitsandbytes'"),
        ("awq", "version", "gemv", "'gemv'"),
        ("awq", "group_size", 16, "multiples of 32"),
        ("gptq", "bits", 8, "bits is 8"),
        ("gptq", "group_size", 0, "multiples of 32"),
        ("gptq", "desc_act", True, "act-order"),
        ("gptq", "rotation", "hadamard", "rotated"),
        ("gptq", "checkpoint_format", "marlin", "'marlin'"),
        ("gptq", "is_marlin_format", True, "Marlin"),
        ("gptq", "pack_dtype", "int16", "'int16'"),
        ("gptq", "adapter", {"name": "lora", "rank": 8}, "another file"),
        ("gptq", "dynamic.+:w2.bits", 8, "bits of +:w2 is 8"),
        ("gptq", "dynamic.+:w2.desc_act", True, "act-order"),
        ("ct-int4-g32", f"{WEIGHTS}.actorder", "group", "act-order"),
        ("ct-int4-g32", f"{WEIGHTS}.num_bits", 8, "'int8'"),
        ("ct-int4-g32", f"{WEIGHTS}.group_size", 48, "multiples of 32"),
        ("ct-int4-g32", f"{WEIGHTS}.strategy", "tensor", "'tensor'"),
        ("ct-int4-g32", "format", "naive-quantized", "unpacked"),
        ("ct-int4-g32", "transform_config", {"config_groups": {"R1": {}}}, "rotated"),
        ("ct-int4-g32", "sparsity_config.format", "sparse-24-bitmask", "sparse-24"),
        ("ct-fp8-block", f"{WEIGHTS}.block_structure", [64, 64], "[64, 64]"),
        ("ct-fp8-channel", f"{WEIGHTS}.symmetric", False, "zero points"),
        ("ct-mxfp8", f"{WEIGHTS}.group_size", 128, "supported: 32"),
        ("ct-nvfp4", f"{WEIGHTS}.group_size", 64, "supported: 16"),
        ("fp8-block", "weight_block_size", [1, 32], "[1, 32]"),
        ("fp8-block", "fmt", "e5m2", "'e5m2'"),
        ("fp8-block", "scale_fmt", "e4m3", "'ue8m0'"),
        ("fp8-block", "activation_scheme", "rotated", "'dynamic'"),
        ("v4-fp4", "expert_dtype", "int4", "'fp4'"),
        ("v4-nvfp4", "quantized_layers.head.quant_algo", "INT8_PB_WO", "INT8_PB_WO"),
        ("v4-nvfp4", "weight_scale_encoding", "csf", "compressed scales"),
        ("m3-mxfp8", "weight_block_size", [128, 128], "[1, 32]"),
        ("m3-nvfp4", "moe_quant_algo", "MXFP6", "'NVFP4'"),
        ("m3-nvfp4", "moe_quant_format", "marlin", "'marlin'"),
        ("modelopt-fp8", "quant_algo", "INT8_PB_WO", "INT8_PB_WO"),
        ("modelopt-nvfp4", "group_size", 32, "supported: 16"),
        ("modelopt-nvfp4", "weight_scale_encoding", "csf", "compressed scales"),
        ("modelopt-nvfp4", "quantized_layers.a.weight_scale_encoding", "csf", "compressed scales"),
        ("quark-mxfp4", f"{QUARK}.dtype", "mx", "'mx'"),
        ("quark-mxfp4", f"{QUARK}.scale_format", "e5m3", "'e5m3'"),
        ("quark-mxfp4", "algo_config", [{"name": "rotation"}], "rotated"),
        ("quark-mxfp4", "export.weight_format", "fake_quantized", "'real_quantized'"),
        ("quark-mxfp4", "global_quant_config.bias", {"dtype": "int8"}, "biases"),
        ("quark-mxfp4", "layer_quant_config.*attn*.weight.dtype", "int8", "'int8'"),
        ("quark-nvfp4", QUARK, [{"dtype": "fp8_e4m3"}, {"dtype": "int4"}], "NVFP4's"),
        ("quark-fp8-channel", f"{QUARK}.ch_axis", 1, "supported: 0"),
        ("quark-fp8-block", f"{QUARK}.block_size", [64, 64], "[128, 128]"),
        ("quark-int4", f"{QUARK}.qscheme", "per_channel", "'per_group'"),
        ("quark-uint4", f"{QUARK}.zero_point_type", "float32", "'int32'"),
        ("quark-int4", "export.pack_method", "shuffle", "'reorder'"),
        ("auto-round", "bits", 2, "supported: 4"),
        ("auto-round", "data_type", "mx_int", "'mx_int'"),
        ("auto-round", "packing_format", "auto_round:mlx", "'auto_round:mlx'"),
        ("auto-round", "extra_config.lm_head.bits", 8, "lm_head.bits is 8"),
        ("auto-round", "rotation_config", {"block_size": 32}, "rotated"),
        ("auto-round-mxfp4", "group_size", 16, "supported: 32"),
    ],
)
def test_unsupported_settings_are_refused_from_the_config_alone(
    tmp_path, dialect, key, value, cause
):
    config = FormulaBlock(copy.deepcopy(DIALECTS[dialect].settings), ["bf16"] * 2).draft.config
    settings = config["quantization_config"]
    *parents, last = key.split(".")
    for parent in parents:
        settings = settings.setdefault(parent, {})
    settings[last] = value
    refused(NotImplementedError, Draft(config, {}).save(tmp_path), "config.json", last, cause)


def test_an_unsupported_setting_beside_a_side_files_section(draft, tmp_path):
    source = draft("nemotronh-modelopt-nvfp4")
    source.side_files["hf_quant_config.json"]["weight_scale_encoding"] = "csf"
    refused(NotImplementedError, source.save(tmp_path), "hf_quant_config", "weight_scale_encoding")


@pytest.mark.parametrize(
    ("change", "kind", "words"),
    [
        ({"model_type": "llama"}, NotImplementedError, ["config.json", "'llama'", "mixtral"]),
        ({"hidden_act": "mish"}, NotImplementedError, ["config.json", "'mish'"]),
        ({"quantization_config": None}, ValueError, ["model.safetensors", "weight is missing"]),
        ({"quantization_config": "fp4"}, ValueError, ["config.json", "quantization_config"]),
        ({"hidden_size": "128"}, ValueError, ["config.json", "hidden_size is '128'"]),
        ({"num_experts": None}, ValueError, ["config.json", "num_experts"]),
        ({"num_experts": 3}, ValueError, ["model.safetensors", "experts.3.", "3 experts"]),
        ({"num_experts": 5}, ValueError, ["model.safetensors", "gate.weight", "[5, 128]"]),
        (
            {"moe_intermediate_size": 320},
            ValueError,
            ["model.safetensors", "experts.0.gate_proj.weight_packed", "[160, 64]", "[320, 64]"],
        ),
    ],
)
def test_config_at_odds_with_the_tensors(draft, tmp_path, change, kind, words):
    source = draft()
    source.config |= change
    refused(kind, source.save(tmp_path), *words)


def test_quantised_weights_without_settings(draft, tmp_path):
    source = draft("deepseekv3-fp8-block")
    del source.config["quantization_config"]
    refused(NotImplementedError, source.save(tmp_path), "float8_e4m3fn", "no quantisation")


def test_stack_of_too_many_experts(draft, tmp_path):
    source = draft("gptoss-mxfp4")
    name = "model.layers.0.mlp.experts.down_proj_bias"
    source.tensors[name] = source.tensors[name].repeat(2, 1)
    refused(ValueError, source.save(tmp_path), name, "16 experts")


@pytest.mark.parametrize(
    ("folder", "name"),
    [
        ("qwen3moe-ct-nvfp4", f"{EXPERT}.pre_quant_scale"),
        ("qwen3moe-ct-nvfp4", f"{EXPERT}.bias"),
        ("qwen3moe-ct-nvfp4", f"{EXPERT}.lora_A.weight"),
        ("qwen3moe-ct-nvfp4", "model.layers.0.mlp.shared_expert.up_proj.weight"),
        ("qwen3moe-ct-nvfp4", "model.layers.0.mlp.gate.e_score_correction_bias"),
        ("mixtral-bf16", "model.layers.0.block_sparse_moe.experts.3.w2.weight_scale"),
        ("gptoss-mxfp4", "model.layers.0.mlp.experts.down_proj_zeros"),
    ],
)
def test_leftover_tensor(draft, tmp_path, folder, name):
    source = draft(folder)
    source.tensors[name] = torch.ones(4)
    refused(ValueError, source.save(tmp_path), "model.safetensors", name, "left over")


@pytest.mark.parametrize("folder", SAMPLES)
def test_no_tensor_that_matters_can_be_missing(draft, tmp_path, folder):
    """Dropping any one tensor of the block or its last expert is refused, or changes nothing."""
    source = draft(folder)
    block = mf.load_block(source.save(tmp_path / "whole"))
    x = torch.randn(8, block.hidden_size, generator=torch.Generator().manual_seed(0))
    expected, tensors = block(x), source.tensors
    inside = rf"layers\.{block.layer_index}\.(mlp|block_sparse_moe|feed_forward|mixer)\."
    others = rf"experts\.[0-{block.num_experts - 2}]\."
    for name in [k for k in tensors if re.search(inside, k) and not re.search(others, k)]:
        source.tensors = {k: v for k, v in tensors.items() if k != name}
        try:
            y = mf.load_block(source.save(tmp_path / name))(x)
        except ValueError as error:
            assert "model.safetensors" in str(error)
            assert name.rpartition(".")[0] in str(error)
        else:
            assert torch.equal(y, expected), name


@pytest.mark.parametrize("value", [0.0, float("inf"), float("nan")])
def test_unusable_global_scale(draft, tmp_path, value):
    source = draft()
    source.tensors[f"{EXPERT}.weight_global_scale"].fill_(value)
    refused(ValueError, source.save(tmp_path), f"{EXPERT}.weight_global_scale is {value}")


def test_shuffled_groups_that_the_config_does_not_mention(draft, tmp_path):
    source = draft("mixtral-gptq")
    name = "model.layers.0.block_sparse_moe.experts.2.w2.g_idx"
    source.tensors[name] = source.tensors[name].flip(0)
    refused(NotImplementedError, source.save(tmp_path), name, "act-order")


@pytest.mark.parametrize("expert", [0, 1])
def test_gate_and_up_in_different_formats(draft, tmp_path, expert):
    source = draft()
    prefix = f"model.layers.0.mlp.experts.{expert}."
    source.tensors = {k: v for k, v in source.tensors.items() if f"{prefix}up_proj" not in k}
    source.tensors[f"{prefix}up_proj.weight"] = torch.ones(160, 128)
    refused(NotImplementedError, source.save(tmp_path), prefix, "bf16", "nvfp4", "same format")


def test_missing_and_cut_off_shards(draft, tmp_path):
    draft().save(tmp_path, lambda name: int(EXPERT in name))
    shard = tmp_path / "model-1.safetensors"
    whole = shard.read_bytes()
    for size in (0, 20, len(whole) - 1):
        shard.write_bytes(whole[:size])
        refused(ValueError, tmp_path, shard.name, EXPERT, "cut off")
    shard.unlink()
    refused(FileNotFoundError, tmp_path, shard.name, EXPERT)
    shard.write_bytes(whole)
    assert mf.load_block(tmp_path).formats == ("nvfp4", "nvfp4")


@pytest.mark.parametrize(
    ("shard", "cause"),
    [
        ("../outside.safetensors", "inside the folder"),
        ("{}/outside.safetensors", "inside the folder"),
        ("pytorch_model.bin", "inside the folder"),
        ("model-0.safetensors", "cannot be read"),
    ],
)
def test_bad_index_entry(draft, tmp_path, shard, cause):
    folder = draft().save(tmp_path / "model", lambda name: int(EXPERT in name))
    (tmp_path / "outside.safetensors").write_bytes((folder / "model-1.safetensors").read_bytes())
    path = folder / "model.safetensors.index.json"
    index = json.loads(path.read_text())
    index["weight_map"][f"{EXPERT}.weight_scale"] = shard.format(tmp_path)
    path.write_text(json.dumps(index))
    refused(ValueError, folder, f"{EXPERT}.weight_scale", cause)


def test_things_that_are_not_checkpoints(draft, tmp_path):
    refused(FileNotFoundError, tmp_path / "absent", "absent", "neither a folder")
    refused(FileNotFoundError, tmp_path, "config.json")
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    refused(NotImplementedError, tmp_path / "model.gguf", "GGUF")
    (tmp_path / "model.gguf").unlink()
    draft().save(tmp_path)
    refused(OSError, tmp_path / "model.safetensors", "give the folder")
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    refused(NotImplementedError, tmp_path, "pickled")
    (tmp_path / "pytorch_model.bin").rename(tmp_path / "model.gguf")
    refused(NotImplementedError, tmp_path, "GGUF")
    (tmp_path / "config.json").write_text('{"model_type": ')
    refused(ValueError, tmp_path, "config.json", "not valid JSON")


@pytest.mark.parametrize(
    ("options", "kind", "cause"),
    [
        ({"layer": 0}, ValueError, "MoE layers"),
        ({"layer": "1"}, TypeError, "layer is '1'"),
        ({"quantize": "mxint4"}, ValueError, "already nvfp4"),
        ({"group_size": 32}, ValueError, "group_size"),
        ({"act_format": "fp3"}, ValueError, "fp3"),
        ({"device": "gpu"}, ValueError, "'gpu'"),
        ({"device": "cuda:99"}, ValueError, "cuda:99"),
        ({"parallel": "pipeline"}, ValueError, "'pipeline'"),
        ({"parallel": "expert"}, ValueError, "init_process_group"),
    ],
)
def test_bad_arguments(samples, options, kind, cause):
    refused(kind, samples.path("nemotronh-modelopt-nvfp4"), cause, **options)


def test_quantize_with_groups_that_do_not_fit(draft, tmp_path):
    (draft("mixtral-bf16").save(tmp_path, lambda name: 0) / "model-0.safetensors").unlink()
    words = ("quantize='int4'", "intermediate_size is 160", "128")
    refused(ValueError, tmp_path, *words, quantize="int4")


@pytest.mark.parametrize("folder", ["mixtral-bf16", "nemotronh-latent-modelopt-w4a16"])
def test_bad_input_to_a_block(samples, folder):
    block = mf.load_block(samples.path(folder))
    hidden = block.hidden_size
    for run in (block, block.router_logits):
        with pytest.raises(ValueError, match=f"x has .*48.*{hidden}"):
            run(torch.zeros(2, 48))
        with pytest.raises(ValueError, match="x "):
            run(torch.zeros(()))
        with pytest.raises(TypeError, match="int64"):
            run(torch.zeros(2, hidden, dtype=torch.int64))
        with pytest.raises(TypeError, match="list"):
            run([0.0] * hidden)
    assert not block(torch.zeros(2, hidden)).any()
    assert block(torch.zeros(hidden)).shape == (hidden,)


@pytest.mark.parametrize("format", ["nvfp4", "fp8_tensor"])
def test_static_activations_need_stored_scales(samples, format):
    path = samples.path("mixtral-bf16")
    words = ("mixtral-bf16", "has no static activation scales")
    refused(ValueError, path, *words, quantize=format, act_format=format)
