"""What the models of vllm_layer.py compute, in FP32 torch, without vLLM or moefuse."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.functional import linear, rms_norm, silu
from transformers import AutoConfig, AutoModel

Weights = Mapping[str, torch.Tensor]
E2M1 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]


def below(weights: Weights, prefix: str) -> Weights:
    return {name.removeprefix(prefix): t for name, t in weights.items() if name.startswith(prefix)}


def nibbles(words: torch.Tensor) -> torch.Tensor:
    pairs = words.contiguous().view(torch.uint8)
    return torch.stack((pairs & 15, pairs >> 4), dim=-1).flatten(1).int()


def project(x: torch.Tensor, weights: Weights, name: str) -> torch.Tensor:
    def part(role: str) -> Any:
        return weights.get(f"{name}.{role}")

    if (scale := part("weight_scale")) is not None:
        zeros = part("weight_zero_point")
        zeros = 8 if zeros is None else nibbles(zeros.T).T.repeat_interleave(128, 1)
        matrix = (nibbles(part("weight_packed")) - zeros) * scale.float().repeat_interleave(128, 1)
    else:
        matrix = part("weight").float()
    if (scale := part("weight_scale_inv")) is not None:
        matrix = matrix * scale.repeat_interleave(128, 0).repeat_interleave(128, 1)
    return linear(x, matrix, None if part("bias") is None else part("bias").float())


def qwen_expert(x: torch.Tensor, weights: Weights, name: str) -> torch.Tensor:
    gate, up = (project(x, weights, f"{name}.{each}_proj") for each in ("gate", "up"))
    return project(silu(gate) * up, weights, f"{name}.down_proj")


def gpt_oss_expert(x: torch.Tensor, weights: Weights, expert: int) -> torch.Tensor:
    def multiply(x: torch.Tensor, name: str) -> torch.Tensor:
        roles = ("blocks", "scales", "bias")
        codes, exponents, bias = (weights[f"experts.{name}_proj_{each}"][expert] for each in roles)
        scales = (exponents.float() - 127).exp2().repeat_interleave(32, 1)
        return linear(x, x.new_tensor(E2M1)[nibbles(codes)] * scales, bias.float())

    both = multiply(x, "gate_up")
    gate, up = both[:, 0::2].clamp(max=7), both[:, 1::2].clamp(-7, 7)
    return multiply(gate * (1.702 * gate).sigmoid() * (up + 1), "down")


def moe_block(x: torch.Tensor, weights: Weights, config: Any) -> torch.Tensor:
    is_gpt_oss = config.model_type == "gpt_oss"
    logits = project(x, weights, "router" if is_gpt_oss else "gate")
    shares, ids = logits.softmax(-1).topk(config.num_experts_per_tok)
    if is_gpt_oss or config.norm_topk_prob:
        shares /= shares.sum(-1, keepdim=True)
    y = torch.zeros_like(x)
    for expert in ids.unique().tolist():
        rows, slots = torch.where(ids == expert)
        if is_gpt_oss:
            output = gpt_oss_expert(x[rows], weights, expert)
        else:
            output = qwen_expert(x[rows], weights, f"experts.{expert}")
        y[rows] += shares[rows, slots, None] * output
    if "shared_expert_gate.weight" in weights:
        gate = project(x, weights, "shared_expert_gate").sigmoid()
        y += gate * qwen_expert(x, weights, "shared_expert")
    return y


def norm(x: torch.Tensor, weight: torch.Tensor, config: Any) -> torch.Tensor:
    return rms_norm(x, weight.shape, weight.float(), config.rms_norm_eps)


def attention(
    x: torch.Tensor, weights: Weights, config: Any, rotary: Any, window: int | None
) -> torch.Tensor:
    """x is [prompts, tokens, hidden]. One head at a time keeps a long prompt's scores small."""
    size, positions = config.head_dim, torch.arange(x.shape[1], device=x.device)
    cos, sin = (each[..., None, : size // 2] for each in rotary(x, positions[None]))

    def heads(name: str) -> torch.Tensor:
        y = project(x, weights, f"{name}_proj").unflatten(-1, (-1, size))
        if f"{name}_norm.weight" in weights:
            y = norm(y, weights[f"{name}_norm.weight"], config)
        if name != "v":
            a, b = y.chunk(2, dim=-1)
            y = torch.cat((a * cos - b * sin, b * cos + a * sin), dim=-1)
        return y.movedim(2, 0)

    queries, keys, values = map(heads, "qkv")
    distance = positions[:, None] - positions
    hidden = (distance < 0) | (distance >= (window or len(positions)))
    outputs = []
    for head, query in enumerate(queries):
        group = head * len(keys) // len(queries)
        scores = (query * size**-0.5 @ keys[group].mT).masked_fill_(hidden, -torch.inf)
        output = scores.softmax(-1) @ values[group]
        if "sinks" in weights:
            output *= (scores.logsumexp(-1, keepdim=True) - weights["sinks"][head]).sigmoid()
        outputs.append(output)
    return project(torch.cat(outputs, dim=-1), weights, "o_proj")


def log_probabilities(settings: dict[str, Any], weights: Weights, ids: torch.Tensor) -> Any:
    """Of every token after each of `ids`, which is [prompts, tokens]."""
    config = AutoConfig.for_model(**settings)
    with torch.device("meta"):
        rotary_class = type(AutoModel.from_config(config).rotary_emb)
    rotary = rotary_class(config).to(ids.device)
    x = weights["model.embed_tokens.weight"][ids].float()
    for index in range(config.num_hidden_layers):
        layer = below(weights, f"model.layers.{index}.")
        window = None if index % 2 else config.sliding_window
        y = norm(x, layer["input_layernorm.weight"], config)
        x = x + attention(y, below(layer, "self_attn."), config, rotary, window)
        y = norm(x, layer["post_attention_layernorm.weight"], config)
        x = x + moe_block(y.flatten(0, 1), below(layer, "mlp."), config).view_as(x)
    x = norm(x, weights["model.norm.weight"], config)
    return project(x, weights, "lm_head").log_softmax(-1)
