"""Writes LoRA adapters, through PEFT or as its older releases did, and gives PEFT's logits."""

import copy
import json

import peft
import torch
from safetensors.torch import load_file, save_file

IDS = torch.randint(3, 48, (24, 3), generator=torch.Generator().manual_seed(0))
ROOT = "base_model.model."


def logits(model):
    with torch.no_grad():
        return model(IDS.to(model.device), use_cache=False).logits.float().cpu()


def usual_error(found, expected):
    """Rounding sends the odd token to another expert, so the worst third does not count."""
    return ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).quantile(0.67)


def train(stock, folder, seed=0, **settings):
    """Saves a random adapter of `stock`, and returns PEFT's logits."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "task_type": "CAUSAL_LM"} | settings)
    model = peft.get_peft_model(copy.deepcopy(stock), config).eval().requires_grad_(False)
    for name, tensor in model.named_parameters():
        if "lora_B" in name:  # Attention's weights are the smaller.
            tensor.normal_(std=0.03 if "attn" in name else 0.2)
    model.save_pretrained(folder)
    return logits(model)


def peft_logits(stock, folder):
    return logits(peft.PeftModel.from_pretrained(copy.deepcopy(stock), folder))


def edit(folder, change=lambda tensors: tensors, **settings):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    path = folder / "adapter_model.safetensors"
    tensors = change({name: each.clone() for name, each in load_file(path).items()})
    save_file({name: each.contiguous() for name, each in tensors.items()}, path)


def write_per_expert(folder, shapes, **settings):
    """As on transformers 4, where each expert's projections were modules of `shapes`."""
    torch.manual_seed(0)
    targets = sorted({name.rpartition(".")[2] for name in shapes})
    peft.LoraConfig(r=4, lora_alpha=8, target_modules=targets, **settings).save_pretrained(folder)
    tensors = {}
    for name, (rows, columns) in shapes.items():
        tensors[f"{ROOT}{name}.lora_A.weight"] = torch.randn(4, columns) * 0.07
        tensors[f"{ROOT}{name}.lora_B.weight"] = torch.randn(rows, 4) * 0.2
    save_file(tensors, folder / "adapter_model.safetensors")
    return tensors
