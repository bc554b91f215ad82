"""Tiny checkpoints whose sizes suit SGLang's attention, on one rank and on two."""

import re
import zlib

import torch
from safetensors.torch import load_file
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from engine_tools import SKIP_LISTS, with_plain_linears
from samples import Sample, write_sample

SIZES = (128, 128, 4, 2)
WHOLE_HEADS = {"head_dim": 64}  # Some of SGLang's models ignore the config's.
GROUPS = {"n_group": 2, "topk_group": 1}
MODELS = {
    "mixtral-bf16": Sample("mixtral", "bf16", SIZES, config=WHOLE_HEADS),
    "glm-bf16": Sample("glm4_moe", "bf16", SIZES),
    "gptoss-bf16": Sample("gpt_oss", "bf16", SIZES),
    "mixtral-fp8-tensor": Sample("mixtral", "fp8-tensor", SIZES, config=WHOLE_HEADS),
    "qwen3-fp8-block": Sample("qwen3_moe", "fp8-block", (256, 384, 4, 2)),
    "deepseek-fp8-block": Sample("deepseek_v3", "fp8-block", (256, 256, 8, 2), config=GROUPS),
    "qwen3-modelopt-fp8": Sample("qwen3_moe", "modelopt-fp8", SIZES),
    "glm-ct-fp8-channel": Sample("glm4_moe", "ct-fp8-channel", SIZES),
    "qwen3-ct-fp8-block": Sample("qwen3_moe", "ct-fp8-block", SIZES),
    "qwen3-ct-fp8-tensor": Sample("qwen3_moe", "ct-fp8-tensor", SIZES),
    "gptoss-mxfp4": Sample("gpt_oss", "mxfp4", (128, 160, 8, 4)),
    "qwen3-ct-mxfp4": Sample("qwen3_moe", "ct-mxfp4", SIZES),
    "qwen3-quark-mxfp4": Sample("qwen3_moe", "quark-mxfp4", SIZES),
    "qwen3-modelopt-nvfp4": Sample("qwen3_moe", "modelopt-nvfp4", SIZES),
    "qwen3-ct-nvfp4": Sample("qwen3_moe", "ct-nvfp4", SIZES),
    "glm-ct-int4-g32": Sample("glm4_moe", "ct-int4-g32", SIZES),
    "qwen3-ct-int4-asym": Sample("qwen3_moe", "ct-int4-asym", (128, 256, 4, 2)),
    "qwen3-awq": Sample("qwen3_moe", "awq", (256, 128, 4, 2)),
    "qwen3-gptq": Sample("qwen3_moe", "gptq", SIZES),
}


def write_model(name, root):
    """The folder, written only once."""
    folder = root / name / "model"
    if not (folder / "expected.safetensors").exists():
        with torch.no_grad():
            write_sample(MODELS[name], folder.parent, zlib.crc32(name.encode()))
    return folder


def _complete(settings, plain):
    """Adds what SGLang expects of a published checkpoint's settings, and moefuse does not need."""
    method = settings["quant_method"]
    if method in SKIP_LISTS:
        settings[SKIP_LISTS[method]] = plain
    if method == "awq":
        settings |= {"zero_point": True, "modules_to_not_convert": plain}
    if method == "gptq":
        settings["dynamic"] = {f"-:{re.escape(name)}": {} for name in plain}
    if method == "quark":
        scheme = settings["global_quant_config"]
        scheme["weight"]["is_dynamic"] = False
        scheme["input_tensors"] = scheme["weight"] | {"is_dynamic": True}
        settings |= {"layer_quant_config": {}, "layer_type_quant_config": {}}
        settings["export"]["kv_cache_group"] = []
    for group in settings.get("config_groups", {}).values():
        if group["weights"]["num_bits"] == 8:
            strategy = "tensor" if group["weights"]["strategy"] == "tensor" else "token"
            scheme = {"num_bits": 8, "type": "float", "strategy": strategy, "dynamic": True}
            group.setdefault("input_activations", scheme)


def for_sglang(folder):
    """The checkpoint with only its routed experts quantised, and the values that it computes."""
    draft = with_plain_linears(folder)
    config = draft.config
    config.setdefault("architectures", [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config["model_type"]]])
    if config["model_type"] == "deepseek_v3":
        config |= {"moe_layer_freq": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
    if settings := config.get("quantization_config"):
        others = (name for name in draft.tensors if ".experts." not in name)
        plain = {name.removesuffix(".weight") for name in others if name.endswith(".weight")}
        _complete(settings, sorted(plain))
    return draft, load_file(folder / "expected.safetensors")
