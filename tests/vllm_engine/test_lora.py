"""vLLM's LoRA, against weights into which the adapters were merged."""

import json

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from vllm.lora.request import LoRARequest

from checkpoint_tools import Draft, relative_error
from engine_tools import LIMIT
from vllm_engine import ON_GPU
from vllm_engine.engine import logits_error, running

RANK = 4


def factors(experts, rows, columns, size, seed):
    """A and B, whose product has values of about this size."""
    generator = torch.Generator().manual_seed(seed)
    a = torch.randn(experts, RANK, columns, generator=generator) * size / RANK**0.5
    return a.bfloat16(), torch.randn(experts, rows, RANK, generator=generator).bfloat16()


def product(a, b):
    return b.float() @ a.float()


def adapt_each_expert(weights, seed):
    """Mixtral's form: an adapter for each matrix of each expert."""
    gate, up = weights.gate_up_proj.chunk(2, dim=1)
    tensors = {}
    for number, (name, stack) in enumerate({"w1": gate, "w3": up, "w2": weights.down_proj}.items()):
        a, b = factors(*stack.shape, stack.std() / 4, seed + number)
        stack += 2 * product(a, b)
        for expert in range(len(stack)):
            prefix = f"block_sparse_moe.experts.{expert}.{name}"
            tensors |= {f"{prefix}.lora_A.weight": a[expert], f"{prefix}.lora_B.weight": b[expert]}
    return tensors


def adapt_stacks(weights, seed):
    """gpt-oss's form: PEFT's adapters on the two parameters that hold all experts."""
    tensors = {}
    stacks = {"mlp.experts.base_layer": weights.gate_up_proj, "mlp.experts": weights.down_proj}
    for number, (prefix, stack) in enumerate(stacks.items()):
        a, b = factors(*stack.mT.shape, stack.std() / 4, seed + number)
        stack += 2 * product(a, b).mT
        tensors[f"{prefix}.lora_A.weight"] = a.flatten(0, 1)
        tensors[f"{prefix}.lora_B.weight"] = b.permute(1, 2, 0).flatten(1)
    return tensors


def unquantised(folder):
    """A copy that transformers loads without further packages."""
    draft = Draft.read(folder)
    draft.config.pop("quantization_config", None)
    for name in [each.removesuffix("_blocks") for each in draft.tensors if "_blocks" in each]:
        parts = (draft.tensors.pop(f"{name}_{part}") for part in ("blocks", "scales"))
        draft.tensors[name] = convert_moe_packed_tensors(*parts).cpu()
    return draft.save(folder.with_name("unquantised"))


@torch.no_grad()
def write_adapter(folder, adapt, number, input_ids):
    """Returns the request, and transformers' logits with the adapter merged."""
    model = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager").float()
    tensors = adapt(model.model.layers[0].mlp.experts, seed=10 * number)
    path = folder.with_name(f"adapter{number}")
    path.mkdir()
    named = {f"base_model.model.model.layers.0.{k}": v.contiguous() for k, v in tensors.items()}
    save_file(named, path / "adapter_model.safetensors")
    settings = {"r": RANK, "lora_alpha": 2 * RANK, "target_modules": ["experts"]}
    (path / "adapter_config.json").write_text(json.dumps(settings))
    return LoRARequest(path.name, number, str(path)), model(input_ids).logits


@pytest.mark.parametrize(
    ("name", "adapt", "ranks"),
    [
        pytest.param("mixtral-bf16", adapt_each_expert, 1, id="mixtral"),
        pytest.param("gptoss-mxfp4", adapt_stacks, 1, id="gptoss"),
        pytest.param(
            "mixtral-bf16",
            adapt_each_expert,
            2,
            id="two_ranks",
            marks=pytest.mark.skipif(ON_GPU, reason="one GPU"),
        ),
    ],
)
def test_an_engine_serves_more_adapters_than_it_has_slots(checkpoint, name, adapt, ranks):
    folder, expected = checkpoint(name)
    plain = unquantised(folder)
    choices = [(None, expected["logits"])]
    choices += [write_adapter(plain, adapt, n, expected["input_ids"]) for n in (1, 2, 3)]
    assert all(relative_error(each, expected["logits"]) > 5 * LIMIT for _, each in choices[1:])
    options = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8}
    with running(folder, tensor_parallel_size=ranks, **options) as llm:
        for picks in ([1, 0, 2, 1], [0, 0, 0, 0], [3, 3, 0, 2], [1, 2, 3, 0]):
            logits = torch.stack([choices[pick][1][row] for row, pick in enumerate(picks)])
            requests = [choices[pick][0] for pick in picks]
            error = logits_error(llm, expected | {"logits": logits}, lora_request=requests)
            print(f"adapters {picks}: error of the logits {error:.2%}")
            assert error < LIMIT
        if (
            adapt is adapt_each_expert
        ):  # gpt-oss's loader cannot find experts that LoRA has wrapped.
            llm.collective_rpc("reload_weights")
            assert logits_error(llm, expected | {"logits": logits}, lora_request=requests) < LIMIT
