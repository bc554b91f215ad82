"""Makes and edits small checkpoints."""

import json

import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()


def error_limit(folder, device):
    """A GPU with FP8 tensor cores quantises the activations of FP8 weights."""
    return 0.07 if "fp8" in folder and device.type == "cuda" else 0.015


class Operators(TorchDispatchMode):
    """Records the namespace of each operator that torch dispatches."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.append(operator.namespace)
        return operator(*args, **(kwargs or {}))


class Draft:
    """A checkpoint in memory, to change and save."""

    def __init__(self, config, tensors, side_files=None):
        self.config = config
        self.tensors = tensors
        self.side_files = side_files or {}

    @classmethod
    def read(cls, folder):
        files = {path.name: json.loads(path.read_text()) for path in folder.glob("*.json")}
        tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
        return cls(files.pop("config.json"), tensors, files)

    def rename(self, change):
        self.tensors = {change(name): tensor for name, tensor in self.tensors.items()}

    def save(self, folder, shard_of=None):
        """`shard_of(name)` numbers each tensor's shard."""
        folder.mkdir(parents=True, exist_ok=True)
        files = {"config.json": self.config, **self.side_files}
        shards = dict.fromkeys(self.tensors, "model.safetensors")
        if shard_of:
            shards = {name: f"model-{shard_of(name)}.safetensors" for name in self.tensors}
            files["model.safetensors.index.json"] = {"weight_map": shards}
        for shard in set(shards.values()):
            held = {k: v.contiguous() for k, v in self.tensors.items() if shards[k] == shard}
            save_file(held, folder / shard)
        for name, value in files.items():
            (folder / name).write_text(json.dumps(value))
        return folder


def random_fp8_draft(hidden, intermediate, experts):
    """One Qwen3 block in DeepSeek's FP8 dialect, with scales that differ from block to block."""
    generator = torch.Generator().manual_seed(0)
    config = {
        "model_type": "qwen3_moe",
        "hidden_size": hidden,
        "moe_intermediate_size": intermediate,
        "num_experts": experts,
        "num_experts_per_tok": 2,
        "num_hidden_layers": 1,
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    }
    prefix = "model.layers.0.mlp"
    tensors = {f"{prefix}.gate.weight": torch.randn(experts, hidden, generator=generator) / 8}
    for expert in range(experts):
        for name in ("gate", "up", "down"):
            shape = (hidden, intermediate) if name == "down" else (intermediate, hidden)
            weight = f"{prefix}.experts.{expert}.{name}_proj.weight"
            tensors[weight] = torch.randn(shape, generator=generator).to(torch.float8_e4m3fn)
            grid = [-(-size // 128) for size in shape]
            tensors[f"{weight}_scale_inv"] = 0.01 + torch.rand(grid, generator=generator) / 8
    return Draft(config, tensors)


def random_model(model_type, **settings):
    """A two-layer transformers model in FP32, whose weights are exact in BF16."""
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {
        "vocab_size": 48,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "num_experts_per_tok": 2,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": 0,
    }
    config = AutoConfig.for_model(model_type, **sizes | settings)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for name, tensor in model.state_dict().items():
        # Large enough for the experts to dominate the logits.
        if any(part in name for part in ("expert", "gate.", "router", "latent", "correction")):
            tensor.normal_(std=0.15)
        tensor.copy_(tensor.bfloat16())
    return model.eval().requires_grad_(False)
