"""vLLM's LoRA wrappers around one layer, against weights into which the adapters were merged."""

from types import SimpleNamespace

import pytest
import torch
from vllm.config.lora import LoRAConfig
from vllm.forward_context import set_forward_context
from vllm.lora import utils
from vllm.lora.layers import LoRAMapping
from vllm.lora.punica_wrapper import get_punica_wrapper
from vllm.model_executor.layers.fused_moe import config as moe_config

from checkpoint_tools import relative_error
from engine_tools import LIMIT
from moefuse.fuzz._buffers import Captured
from vllm_engine import ON_GPU
from vllm_engine.engine import FP8_LIMIT
from vllm_engine.modular_layers import DEVICE, EXPERTS, SHAPES, build, expected, normal, tokens

RANK, SLOTS, TOKENS = 5, 2, 24


class Wrapped:
    """A layer with LoRA, and the merged weights of each of its slots."""

    def __init__(self, config, format="bf16", form="each", **options):
        config.lora_config = lora = LoRAConfig(
            max_loras=SLOTS, lora_dtype=torch.bfloat16, enable_moe_shared_loras=form == "shared"
        )
        runner, values = build(format, renormalize=False, **options)
        model = SimpleNamespace(architectures=["Qwen3MoeForCausalLM"])
        parts = ["w13"] if form == "joined" else ["w1", "w3"]
        self.layer = utils.from_layer(runner, SLOTS, lora, parts, model)
        self.wrapper = get_punica_wrapper(
            TOKENS, max_batches=TOKENS, device=DEVICE, lora_config=lora
        )
        self.layer.set_mapping(self.wrapper)
        self.config, self.form, self.merged = config, form, [values] * (SLOTS + 1)

    def load(self, slot, seed):
        a, b = {}, {}
        for place, (name, (rows, columns)) in enumerate(SHAPES.items()):
            a[name] = normal(EXPERTS, RANK, columns, seed=seed + place) / columns**0.5
            b[name] = normal(EXPERTS, rows, RANK, seed=seed + place + 3) / 4
        if self.form == "shared":
            a["w1"], a["w3"], b["w2"] = a["w1"][:1], a["w3"][:1], b["w2"][:1]
        given = [[each[w] for w in ("w1", "w2", "w3")] for each in (a, b)]
        if self.form == "joined":
            a["w3"] = a["w1"]
            given = [a["w1"], a["w2"]], [torch.cat([b["w1"], b["w3"]], dim=1), b["w2"]]
        self.layer.set_lora(slot, *given)
        self.merged[slot] = {w: self.merged[-1][w] + b[w] @ a[w] for w in SHAPES}

    def choose(self, slots):
        self.slots = [slots[token % len(slots)] for token in range(TOKENS)]
        numbers = tuple(slot + 1 for slot in self.slots)
        mapping = LoRAMapping(numbers, numbers, is_prefill=True)
        self.wrapper.update_metadata(mapping, list(range(1, SLOTS + 1)), SLOTS + 1, 32)

    def run(self, x, logits):
        with set_forward_context(None, self.config):
            return self.layer(x, logits)

    def expected(self, x, logits):
        every = torch.stack([expected(values, x, logits) for values in self.merged])
        return every[self.slots, range(TOKENS)]


def limit_of(format):
    return FP8_LIMIT if format == "fp8_block" and ON_GPU else LIMIT


@pytest.mark.parametrize("form", ["each", "joined", "shared"])
@pytest.mark.parametrize("format", ["bf16", "fp8_block"])
def test_each_token_gets_its_own_adapter(config, format, form):
    wrapped, inputs = Wrapped(config, format, form), tokens(TOKENS)
    wrapped.load(0, seed=30)
    wrapped.load(1, seed=40)
    for slots in ([0, -1, 1, 1], [-1], [1]):
        wrapped.choose(slots)
        assert relative_error(wrapped.run(*inputs), wrapped.expected(*inputs)) < limit_of(format)
    wrapped.layer.reset_lora(1)
    plain = expected(wrapped.merged[-1], *inputs)
    assert relative_error(wrapped.run(*inputs), plain) < limit_of(format)
    assert relative_error(wrapped.expected(*inputs), plain) > 0.5


@pytest.mark.parametrize("form", ["each", "joined"])
@pytest.mark.parametrize(("format", "ranks"), [("bf16", 2), ("fp8_block", 8)])
def test_the_shards_of_tensor_parallelism_add_up(config, monkeypatch, form, format, ranks):
    """Eight ranks would cut the FP8 block, so the first takes all of it."""
    inputs, total = tokens(TOKENS), 0
    for rank in range(ranks):
        config.compilation_config.static_forward_context.clear()
        monkeypatch.setattr(moe_config, "get_tensor_model_parallel_rank", lambda rank=rank: rank)
        wrapped = Wrapped(config, format, form, tp_size=ranks)
        wrapped.load(0, seed=30)
        wrapped.choose([0, 0, -1])
        total += wrapped.run(*inputs).float()
    assert relative_error(total, wrapped.expected(*inputs)) < limit_of(format)


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@pytest.mark.parametrize("format", ["bf16", "fp8_block"])
def test_a_graph_follows_the_adapters_and_the_choice_of_them(config, format):
    wrapped, inputs = Wrapped(config, format), tokens(TOKENS)
    wrapped.choose([0])
    wrapped.run(*inputs)
    graph = Captured(lambda: wrapped.run(*inputs))
    for seed, slots in [(30, [1, -1]), (40, [0, 1]), (50, [-1])]:
        wrapped.load(1, seed)
        wrapped.choose(slots)
        assert relative_error(graph.replay(), wrapped.expected(*inputs)) < limit_of(format)


@pytest.mark.parametrize(
    ("options", "slices", "cause"),
    [
        ({"fully_sharded_loras": True}, "1", "--fully-sharded-loras"),
        ({}, "2", "slices of the experts"),
        ({"max_lora_rank": 128}, "1", "--max-expert-lora-rank 64"),
    ],
)
def test_what_cannot_run_is_refused(config, monkeypatch, options, slices, cause):
    monkeypatch.setenv("VLLM_MOE_N_SLICE", slices)
    config.lora_config = lora = LoRAConfig(lora_dtype=torch.bfloat16, **options)
    with pytest.raises(NotImplementedError, match=cause):
        utils.from_layer(build().runner, 1, lora, ["w1", "w3"])
