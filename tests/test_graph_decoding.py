"""`generate(cache_implementation="static")` decodes in CUDA graphs, and gives eager's tokens."""

import pytest
import torch
from torch._dynamo.utils import counters

import moefuse as mf
from checkpoint_tools import random_model

transformers = pytest.importorskip("transformers")

IDS = torch.randint(3, 48, (2, 7), generator=torch.Generator().manual_seed(0))
OPTIONS = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False}
# A whole block, one with a shared expert, and experts alone.
MODELS = {
    "granitemoe": {"num_local_experts": 4},
    "qwen2_moe": {
        "num_experts": 4,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 64,
    },
    "flex_olmo": {"num_experts": 4},
}


@pytest.fixture(params=MODELS)
def folder(request, tmp_path):
    random_model(request.param, **MODELS[request.param]).save_pretrained(tmp_path)
    torch.compiler.reset()
    counters.clear()
    return tmp_path


def test_a_decode_step_is_one_graph_that_never_waits_for_a_value(folder):
    model, graphs = mf.from_pretrained(folder, quantize="mxint4", progress=False), []

    def backend(graph, inputs, **options):
        graphs.append([str(node.target) for node in graph.graph.nodes])
        return graph.forward

    config = transformers.CompileConfig(fullgraph=True, backend=backend)
    config._compile_all_devices = True  # transformers otherwise compiles only on a GPU.
    expected = model.generate(IDS, **OPTIONS)
    found = model.generate(IDS, cache_implementation="static", compile_config=config, **OPTIONS)
    assert torch.equal(found, expected) and len(expected[:, 7:].unique()) > 2
    (steps,) = graphs
    assert sum(step.startswith("moefuse.") for step in steps) == 2
    assert not {"item", "tolist", "nonzero"}.intersection(steps)


@pytest.mark.gpu
def test_graphs_give_the_same_tokens(folder, monkeypatch):
    model = mf.from_pretrained(folder, quantize="mxint4", device="cuda", progress=False)
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(
        torch.cuda.CUDAGraph, "replay", lambda self: replays.append(1) or replay(self)
    )
    for ids in (IDS.cuda(), IDS.flip(1).cuda()):
        expected = model.generate(ids, **OPTIONS)
        assert torch.equal(model.generate(ids, cache_implementation="static", **OPTIONS), expected)
    assert len(replays) >= 7 and not counters["inductor"]["cudagraph_skips"]
