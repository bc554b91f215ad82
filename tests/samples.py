"""Tiny checkpoints of every family and dialect, with the values that they should compute.

transformers names the tensors, `dialects.py` replaces some by codes, and transformers computes the
expected values in FP32 from what those codes mean. A new sample is a row of SAMPLES.
"""

import re
import zlib
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file, save_file

from checkpoint_tools import Draft, random_model
from dialects import DIALECTS

COMMON = {
    "vocab_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
MLA = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16}
SIGMOID = {"routed_scaling_factor": 2.5, "norm_topk_prob": True, "n_group": 1, "topk_group": 1}
GLM = SIGMOID | {"n_shared_experts": 1, "first_k_dense_replace": 0}
HEADS = {"head_dim": 32}
GATED_SHARED = {"shared_expert_intermediate_size": 64}
GRANITE_SHARED = {"shared_intermediate_size": 32}

# Each family's keys for the number of experts and for their width, and its other settings.
LOCAL = ("num_local_experts", "intermediate_size")
QWEN = ("num_experts", "moe_intermediate_size")
ROUTED = ("n_routed_experts", "moe_intermediate_size")
FAMILIES = {
    "mixtral": (LOCAL, HEADS),
    "minimax_m2": (LOCAL, HEADS),
    "gpt_oss": (LOCAL, HEADS | {"swiglu_limit": 7.0}),
    "llama4_text": (LOCAL, HEADS),
    "granitemoe": (LOCAL, {}),
    "granitemoeshared": (LOCAL, GRANITE_SHARED),
    "granitemoehybrid": (LOCAL, GRANITE_SHARED | {"layer_types": ["attention"]}),
    "olmoe": (("num_experts", "intermediate_size"), {}),
    "qwen2_moe": (QWEN, GATED_SHARED),
    "qwen3_moe": (QWEN, HEADS | {"norm_topk_prob": True}),
    "qwen3_next": (QWEN, HEADS | GATED_SHARED | {"layer_types": ["full_attention"]}),
    "glm4_moe": (ROUTED, HEADS | GLM),
    "deepseek_v3": (ROUTED, MLA | GLM | {"v_head_dim": 32}),
    "kimi_k2": (ROUTED, MLA | GLM | {"v_head_dim": 32}),
    "nemotron_h": (
        ROUTED,
        HEADS
        | SIGMOID
        | {"hybrid_override_pattern": "*E", "num_hidden_layers": 2, "mlp_hidden_act": "relu2"}
        | {"moe_shared_expert_intermediate_size": 96},
    ),
}
IN_TRANSFORMERS = {"kimi_k2": "deepseek_v3"}

# Which projections are quantised.
ROUTED_EXPERTS = r"\.experts\..*(proj|weight)$"
ALL_EXPERTS = r"experts?\..*(proj|weight)$"
ATTENTION_TOO = rf"{ALL_EXPERTS}|_proj(_with_mqa)?\.weight$"


class Sample(NamedTuple):
    family: str
    dialect: str
    sizes: tuple[int, int, int, int]  # H, I, experts and top_k.
    quantized: str = ROUTED_EXPERTS
    config: dict | None = None
    side_file: bool = False  # ModelOpt's, in place of quantization_config.


SMALL = (64, 64, 4, 2)
# The outside vectors have a checkpoint like each of these, under the same name.
TWINNED = {
    "deepseekv3-fp8-block": Sample(
        "deepseek_v3", "fp8-block", (256, 128, 6, 3), ATTENTION_TOO, {"n_group": 3, "topk_group": 2}
    ),
    "deepseekv3-quark-mxfp4": Sample(
        "deepseek_v3", "quark-mxfp4", (128, 160, 8, 2), ALL_EXPERTS, {"n_group": 2}
    ),
    "glm4moe-ct-fp8-channel": Sample("glm4_moe", "ct-fp8-channel", (128, 160, 4, 2), ATTENTION_TOO),
    "gptoss-mxfp4": Sample("gpt_oss", "mxfp4", (160, 128, 8, 4)),
    "granitemoe-bf16": Sample("granitemoe", "bf16", (160, 128, 4, 2)),
    "kimik2-ct-int4-g32": Sample("kimi_k2", "ct-int4-g32", (160, 128, 6, 3)),
    "llama4-bf16": Sample("llama4_text", "bf16", (128, 160, 4, 1), config={"moe_layers": [0]}),
    "mixtral-bf16": Sample("mixtral", "bf16", (128, 160, 4, 2)),
    "mixtral-gptq": Sample("mixtral", "gptq", (128, 192, 4, 2), ATTENTION_TOO),
    "mixtral-modelopt-fp8": Sample("mixtral", "modelopt-fp8", (160, 128, 4, 2)),
    "nemotronh-modelopt-nvfp4": Sample(
        "nemotron_h", "modelopt-nvfp4", (128, 160, 8, 3), ALL_EXPERTS, side_file=True
    ),
    "qwen2moe-ct-int4-asym": Sample("qwen2_moe", "ct-int4-asym", (128, 192, 4, 2), ALL_EXPERTS),
    "qwen3moe-awq": Sample("qwen3_moe", "awq", (256, 128, 4, 2)),
    "qwen3moe-ct-fp8-block": Sample("qwen3_moe", "ct-fp8-block", (256, 192, 4, 2)),
    "qwen3moe-ct-mxfp4": Sample(
        "qwen3_moe", "ct-mxfp4", (160, 128, 4, 2), config={"norm_topk_prob": False}
    ),
    "qwen3moe-ct-nvfp4": Sample("qwen3_moe", "ct-nvfp4", (128, 160, 4, 2)),
    "qwen3moe-modelopt-nvfp4": Sample(
        "qwen3_moe", "modelopt-nvfp4", (192, 128, 4, 2), ATTENTION_TOO
    ),
}
SAMPLES = TWINNED | {
    "gptoss-bf16": Sample("gpt_oss", "bf16", SMALL),
    "granitemoehybrid-bf16": Sample("granitemoehybrid", "bf16", SMALL),
    "granitemoeshared-bf16": Sample("granitemoeshared", "bf16", SMALL),
    "minimaxm2-fp8-ue8m0": Sample("minimax_m2", "fp8-ue8m0", (256, 128, 4, 2)),
    "mixtral-fp8-tensor": Sample("mixtral", "fp8-tensor", (128, 128, 4, 2)),
    "nemotronh-latent-modelopt-w4a16": Sample(
        "nemotron_h", "modelopt-w4a16", SMALL, config={"moe_latent_size": 32}
    ),
    "olmoe-ct-fp8-tensor": Sample("olmoe", "ct-fp8-tensor", (128, 128, 4, 2)),
    "qwen3next-gptq-v2": Sample("qwen3_next", "gptq-v2", SMALL),
}


# Runs a test that takes `samples` and `folder` on every checkpoint, ours and the outside ones.
every_sample = pytest.mark.parametrize(
    ("samples", "folder"),
    [*(("written", name) for name in SAMPLES), *(("outside", name) for name in TWINNED)],
    indirect=["samples"],
)


def block_values(block, x):
    """What transformers' block computes from x [T, H], and the routes that it takes."""
    calls = []
    (experts,) = (module for name, module in block.named_children() if name == "experts")
    with experts.register_forward_pre_hook(lambda _, inputs: calls.append(inputs)):
        y = block(x[None])
    if len(calls[0]) == 3:
        _, ids, weights = calls[0]
    else:  # Llama-4 gives every expert every token, with weights of zero for most.
        weights, ids = block.router(x)[0].topk(block.top_k)
    ids, order = ids.sort()
    y = (y[0] if isinstance(y, tuple) else y).view(x.shape)
    return {"moe_output": y, "topk_ids": ids.int(), "topk_weights": weights.gather(1, order)}


def model_values(model):
    """On four prompts whose routes survive several times the noise of BF16."""
    (block,) = (module for module in model.modules() if hasattr(module, "experts"))
    prompts, seen = torch.randint(3, COMMON["vocab_size"], (64, 6)), []
    with block.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        logits = model(prompts, use_cache=False).logits
    x = seen[0].flatten(0, 1)
    noisy = torch.cat([x, *(x + 0.02 * torch.randn_like(x) for _ in range(5))])
    ids = block_values(block, noisy)["topk_ids"].view(6, len(prompts), -1)
    steady = (ids == ids[0]).all(2).all(0).nonzero().flatten()[:4]
    assert len(steady) == 4
    x = seen[0][steady].flatten(0, 1).bfloat16()
    values = {"input_ids": prompts[steady], "logits": logits[steady], "moe_input": x}
    return values | block_values(block, x.float())


def write_sample(sample, folder, seed):
    from transformers import AutoModelForCausalLM

    (count_key, width_key), settings = FAMILIES[sample.family]
    keys = ("hidden_size", width_key, count_key, "num_experts_per_tok")
    config = COMMON | settings | dict(zip(keys, sample.sizes, strict=True)) | (sample.config or {})
    config = {"intermediate_size": 96} | config
    model_type = IN_TRANSFORMERS.get(sample.family, sample.family)
    random_model(model_type, **config).save_pretrained(plain_folder := folder / "plain")
    plain, dialect = Draft.read(plain_folder), DIALECTS[sample.dialect]

    torch.manual_seed(seed)
    config |= {"model_type": sample.family, "torch_dtype": str(dialect.dtype).split(".")[1]}
    draft = Draft(config, {})
    for name, tensor in plain.tensors.items():
        if not (dialect.write and re.search(sample.quantized, name)):
            draft.tensors[name] = tensor.to(
                torch.float32 if "correction" in name else dialect.dtype
            )
            tensor.copy_(draft.tensors[name])
            continue
        stacked = tensor.ndim == 3  # Then it is [E, K, N], and its name has no ".weight".
        matrix, stem = (tensor.mT, f"{name}_") if stacked else (tensor, name.removesuffix("weight"))
        values, stored = dialect.write(matrix.shape, matrix.std())
        matrix.copy_(values)
        draft.tensors |= {stem + role: part for role, part in stored.items()}
    if sample.side_file:
        side = {"quant_algo": dialect.settings["quant_algo"], "exclude_modules": []}
        draft.side_files["hf_quant_config.json"] = {"quantization": side}
    elif dialect.settings:
        config["quantization_config"] = dialect.settings

    options = {"dtype": torch.float32, "experts_implementation": "eager"}
    model, report = AutoModelForCausalLM.from_pretrained(
        plain.save(plain_folder), output_loading_info=True, **options
    )
    assert not any(report.values()), report
    values = {name: value.contiguous() for name, value in model_values(model).items()}
    save_file(values, draft.save(folder / "model") / "expected.safetensors")


class Samples:
    """A folder of checkpoints, each with its `expected.safetensors`."""

    def __init__(self, root):
        self.root = root

    def path(self, name):
        return self.root / name

    def draft(self, name):
        return Draft.read(self.path(name))

    def expected(self, name, device="cpu"):
        return load_file(self.path(name) / "expected.safetensors", device=str(device))


class WrittenSamples(Samples):
    """Each of SAMPLES is written when it is first asked for."""

    def path(self, name):
        path = self.root / name / "model"
        if not (path / "expected.safetensors").exists():
            pytest.importorskip("transformers")
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                write_sample(SAMPLES[name], path.parent, zlib.crc32(name.encode()))
        return path
