"""The second of two ranks, in one process, behind transports whose other rank is imagined."""

import importlib
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import all2all_utils, modular_kernel
from vllm.model_executor.layers.fused_moe import config as moe_config
from vllm.model_executor.layers.fused_moe.oracle import base as oracle
from vllm.model_executor.layers.fused_moe.prepare_finalize.batched import BatchedPrepareAndFinalize
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import (
    MoEPrepareAndFinalizeNoDPEPModular,
)

import moefuse as mf
from checkpoint_tools import relative_error
from engine_tools import LIMIT
from moefuse.fuzz._buffers import Captured
from vllm_engine import ON_GPU
from vllm_engine.engine import FP8_LIMIT
from vllm_engine.modular_layers import DEVICE, EXPERTS, HIDDEN, build, expected, tokens

HELD = range(EXPERTS // 2, EXPERTS)
CAPACITY = 32


class LowLatencyBuffer:
    """Delivers this rank's tokens as DeepEP would: with NaN in idle rows, and scales by column."""

    def low_latency_dispatch(self, x, ids, *unused, use_fp8, **more):
        assert ids.dtype == torch.int64
        self.sent_fp8 = use_fp8
        chosen = ids == torch.arange(HELD.start, HELD.stop, device=DEVICE)[:, None, None]
        uses = chosen.any(-1)
        rows = torch.where(uses, uses.cumsum(1) - 1, CAPACITY)[..., None].expand(-1, *x.shape)
        batches = x.new_full((len(HELD), CAPACITY + 1, x.shape[1]), torch.nan)
        batches = batches.scatter(1, rows, x.expand_as(rows))[:, :CAPACITY].contiguous()
        if use_fp8:
            codes = mf.quantize_activations(batches, "fp8_block")
            batches = codes.data, codes.scale.mT.contiguous().mT
        return batches, uses.sum(1).int(), (chosen, rows), None, lambda: None

    def low_latency_combine(self, results, ids, weights, handle, out, **more):
        chosen, rows = handle
        terms = results.gather(1, rows % CAPACITY) * (chosen * weights).sum(-1, keepdim=True)
        out.copy_(torch.where(rows < CAPACITY, terms, 0).sum(0))
        return None, None, lambda: None


class Padding(MoEPrepareAndFinalizeNoDPEPModular):
    """Adds idle rows, as DeepEP v2 does."""

    activation_format = modular_kernel.FusedMoEActivationFormat.PaddedStandard

    def prepare(self, x, weights, ids, experts, expert_map, weighs_x, quant_config, **more):
        assert not weighs_x

        def pad(rows, value):
            return torch.nn.functional.pad(rows, (0, 0, 5, 0), value=value)

        x, scale = pad(x, torch.nan), None
        self.sent_fp8 = quant_config.quant_dtype is not None
        if self.sent_fp8:
            codes = mf.quantize_activations(x, "fp8_block")
            x, scale = codes.data, codes.scale
        return x, scale, None, pad(ids, -1).long(), pad(weights, torch.nan)

    def finalize(self, output, results, *rest):
        super().finalize(output, results[5:], *rest)


@pytest.fixture
def use(config, monkeypatch):
    """Sets vLLM to a transport, and returns the part of it that is ours."""
    second = SimpleNamespace(rank_in_group=1, world_size=2)
    monkeypatch.setattr(moe_config, "get_dp_group", lambda: second)
    config.parallel_config.enable_expert_parallel = True

    def low_latency():
        """vLLM's own code for DeepEP, around the buffer."""
        config.parallel_config.all2all_backend = "deepep_low_latency"
        monkeypatch.setitem(sys.modules, "deep_ep", mock.MagicMock())
        module = importlib.import_module(f"{all2all_utils.__package__}.prepare_finalize.deepep_ll")
        for name in ("DeepEPLLPrepareAndFinalize", "DEEPEP_QUANT_BLOCK_SHAPE"):
            monkeypatch.setattr(all2all_utils, name, getattr(module, name), raising=False)
        buffer = LowLatencyBuffer()
        manager = SimpleNamespace(world_size=2, get_handle=lambda sizes: buffer)
        monkeypatch.setattr(all2all_utils, "get_ep_all2all_manager", lambda: manager)
        return buffer

    def by_hand(backend, transport):
        config.parallel_config.all2all_backend = backend
        monkeypatch.setattr(oracle, "maybe_make_prepare_finalize", lambda **_: transport)
        return transport

    return {
        "low_latency": low_latency,
        "batched": lambda: by_hand("mooncake_ep", BatchedPrepareAndFinalize(CAPACITY, 3, 1, 1)),
        "padded": lambda: by_hand("allgather_reducescatter", Padding()),
    }


@pytest.fixture
def error_of(config):
    def measure(built, top_k=2, **options):
        x, logits = tokens(24)
        wanted = expected(built.values, x, logits, top_k, HELD, **options)
        if (shared := built.runner.shared_experts) is not None:
            wanted += shared._layer(x)
        with set_forward_context(None, config):
            return relative_error(built.runner(x, logits), wanted)

    return measure


def second_rank(*arguments, **options):
    return build(*arguments, dp_size=2, renormalize=False, **options)


@pytest.mark.parametrize("slices", ["1", "2"])
@pytest.mark.parametrize("transport", ["low_latency", "batched", "padded"])
def test_each_layout_is_right(use, error_of, monkeypatch, transport, slices):
    monkeypatch.setenv("VLLM_MOE_N_SLICE", slices)
    use[transport]()
    assert error_of(second_rank()) < LIMIT


@pytest.mark.parametrize("act_format", ["bf16", "fp8_block"])
@pytest.mark.parametrize("transport", ["low_latency", "padded"])
def test_x_travels_in_fp8_if_the_experts_round_it_so(
    use, error_of, monkeypatch, transport, act_format
):
    make = mf.MoE.__init__  # A CPU never picks FP8 for itself.
    monkeypatch.setattr(
        mf.MoE, "__init__", lambda *a, **k: make(*a, **k | {"act_format": act_format})
    )
    ours = use[transport]()
    assert error_of(second_rank("fp8_block")) < (LIMIT if act_format == "bf16" else FP8_LIMIT)
    assert ours.sent_fp8 == (act_format == "fp8_block")


@pytest.mark.parametrize("transport", ["low_latency", "batched", "padded"])
def test_a_weight_on_the_input_counts_once(use, error_of, transport):
    use[transport]()
    built = second_rank(top_k=1, apply_router_weight_on_input=True)
    assert error_of(built, top_k=1, weight_on_input=True) < LIMIT


@pytest.mark.parametrize("transport", ["low_latency", "padded"])
def test_the_shared_expert_runs_whether_or_not_the_transport_waits(use, error_of, transport):
    use[transport]()
    assert error_of(second_rank(shared_experts=torch.nn.Tanh())) < LIMIT


def test_the_columns_that_deepep_adds_hold_zeros(use, error_of):
    use["low_latency"]()
    was_on = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)  # torch.empty then gives NaN.
    try:
        built = second_rank()
    finally:
        torch.use_deterministic_algorithms(was_on)
    assert built.runner.moe_config.hidden_dim > HIDDEN
    assert error_of(built) < LIMIT


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@pytest.mark.parametrize("format", ["bf16", "fp8_block"])
@pytest.mark.parametrize("transport", ["low_latency", "padded"])
def test_a_graph_follows_the_routes(use, config, transport, format):
    use[transport]()
    built = second_rank(format)
    x, logits = tokens(24)
    with set_forward_context(None, config):
        built.runner(x, logits)
        graph = Captured(lambda: built.runner(x, logits).contiguous())
    for old, new in zip((x, logits), tokens(24, seed=11), strict=True):
        old.copy_(new)
    error = relative_error(graph.replay(), expected(built.values, x, logits, held=HELD))
    assert error < (LIMIT if format == "bf16" else FP8_LIMIT)


@pytest.mark.parametrize("backend", ["moonep", "alltoall_batched", "passthrough"])
def test_other_transports_are_refused(use, config, backend):
    config.parallel_config.all2all_backend = backend
    with pytest.raises(NotImplementedError, match=f"--all2all-backend {backend}"):
        second_rank()
