"""The fuzzer passes the library, and fails layers that are wrong on purpose."""

import os
import shlex
from dataclasses import replace

import pytest
import torch

import moefuse as mf
from moefuse._plain import ACT_FORMATS, ACTIVATIONS
from moefuse.cli import _fuzz, main
from moefuse.fuzz._case import METHODS, draw_case
from moefuse.fuzz._layers import FORMATS, INT4_FORMATS, map_parts
from moefuse.fuzz._trial import run_case

FLOATS = [torch.bfloat16, torch.float16, torch.float32]
# Each seed with what it is kept for, so that a change to the generator cannot hollow it out.
CURATED = {
    3: {"tokens": 1, "router_weight": True, "shared_gate": True, "shard": "offset"},
    8: {"tokens": 1, "router_input": True, "shared_gate": True, "unfinalized": True},
    9: {"act_format": "fp8_block", "quantized_x": True, "replayed": True},
    10: {"act_format": "nvfp4", "extreme": True},
    20: {"act_format": "mxfp4", "duplicates": True},
    31: {"format": "mxint4", "input": "packed"},
    63: {"tokens": 2, "act_format": "fp8_block", "shared_act_format": "fp8_token"},
    64: {"tokens": 1, "router_input": True, "shared": True, "quantized_x": True},
    71: {"act_format": "fp8_tensor", "batch_invariant": True, "router_weight": True},
    99: {"act_format": "fp8_token", "shard": "map", "empty_slots": 0.5},
    125: {"router_weight": True, "shared": True, "slice_tokens": 40, "reloaded": True},
    164: {"tokens": 1, "w1_bias": True, "adapted": "both", "h_out": True, "shared_experts": 2},
    174: {"format": "mxint4", "input": "logits"},
    177: {"format": "mxint4", "input": "logits", "method": "deepseek_v3"},
    180: {"tokens": 1, "router_weight": True, "shared_gate": True, "replayed": True},
    406: {"act_format": "adaptive", "format": "mxfp4", "tokens": 703, "slice_tokens": 229},
    515: {"method": "hash", "unfinalized": True},
    981: {"format": "bf16", "shared_experts": 2, "replayed": True},
    1042: {"tokens": 1, "format": "fp8_channel", "adapted": "both", "resident_experts": 2},
    1124: {"act_format": "adaptive", "format": "nvfp4", "slice_tokens": 742, "shard": "map"},
    3890: {"act_format": "fp8_block", "intermediate": 32, "tokens": 303},  # Exact ties in h.
}
# Four-bit weights with gate rows first, and tokens for expert 0. All but the last have four-bit
# activations too, whose rounding would hide the most.
FOUR_BIT = [389, 531, 835, 606]
# A router's weight and logit_bias, and a gated shared expert: with one token, and with many.
BLOCKS = [2674, 929]


@pytest.mark.parametrize("seed", CURATED)
def test_curated_seeds(backend, seed):
    case = draw_case(seed)
    assert CURATED[seed].items() <= case.traits.items()
    assert run_case(case, backend.device, backend.name).faults == []


def test_a_few_hundred_seeds_reach_every_choice():
    traits = [draw_case(seed).traits for seed in range(400)]
    for name, choices in {
        "format": FORMATS + INT4_FORMATS,
        "act_format": [*ACT_FORMATS, "adaptive"],
        "activation": ACTIVATIONS,
        "method": METHODS,
        "input": ["logits", "routes", "packed"],
        "shard": ["offset", "map"],
        "router_weight_dtype": FLOATS,
        "router_input_dtype": FLOATS,
        "logit_bias_dtype": FLOATS,
        "shared_gate_dtype": FLOATS,
        "shared_act_format": ACT_FORMATS,
        "shared_activation": ACTIVATIONS,
    }.items():
        assert {each[name] for each in traits if each.get(name)} == set(choices)
    ranks = {rank for each in traits for pair in each.get("ranks", []) for rank in pair}
    assert ranks >= {0, 1, 128}
    for name in ("w1_delta", "h_out", "resident_experts", "weight_on_input", "shared_experts"):
        assert any(each.get(name) for each in traits if each.get("adapters")), name
    assert any(each.get("w1_delta") and each["quantized_x"] for each in traits)
    assert any(each.get("resident_experts", 300) < each["experts"] / 4 for each in traits)
    assert any(0 < each.get("slice_tokens", 0) < each["tokens"] for each in traits)
    assert {each.get("shared_format") for each in traits} >= set(FORMATS) - set(INT4_FORMATS)
    blocks = [each for each in traits if each["router_weight"] and each["shared"]]
    assert sum(each["tokens"] <= 2 for each in blocks) > len(blocks) / 4
    for name in ("unfinalized", "batch_invariant", "quantized_x", "replayed", "shared_w2_bias"):
        assert any(each[name] for each in blocks), name


def swapped_nibbles(w1, w2, **options):
    return mf.MoE(w1, replace(w2, data=w2.data << 4 | w2.data >> 4), **options)


def swapped_gate_and_up(**arguments):
    assert arguments["gate_up"] == "gate_first"
    return mf.MoE(**arguments | {"gate_up": "up_first"})


def one_wrong_scale_block(w1, w2, **options):
    """Doubles one block of one row of one expert."""
    w2 = map_parts(w2, torch.clone)
    w2.scale.view(torch.uint8)[0, -1, -1] += 1 if w2.format == "mxfp4" else 8
    return mf.MoE(w1, w2, **options)


class DroppedTailRow(mf.MoE):
    def __call__(self, x, routing, *, out, **options):
        before = out[-1].clone()
        super().__call__(x, routing, out=out, **options)
        out[-1] = before
        return out


class ZeroedTailRow(mf.MoE):
    def __call__(self, *inputs, **options):
        out = super().__call__(*inputs, **options)
        out[-1].zero_()
        return out


class WritesPastTheEnd(mf.MoE):
    def __call__(self, *inputs, workspace, **options):
        workspace.as_strided([len(workspace) + 1], [1])[-1].zero_()
        return super().__call__(*inputs, workspace=workspace, **options)


class ReadsStaleWorkspace(mf.MoE):
    def __call__(self, *inputs, workspace, **options):
        stale = 0 * workspace[:4].view(torch.float32)
        return super().__call__(*inputs, workspace=workspace, **options).add_(stale)


def without_the_shared_expert(**arguments):
    return mf.MoE(**arguments)._without_shared()


def ignored_gate(shared, **arguments):
    return mf.MoE(**arguments, shared=replace(shared, gate_weight=None))


def ignored_logit_bias(router, **arguments):
    return mf.MoE(**arguments, router=replace(router, logit_bias=None))


class RoundedInTheCall(mf.MoE):
    def __call__(self, x, routing, *, router_input, **options):
        if routing is None:
            routing = self.router.logits(x if router_input is None else router_input).bfloat16()
        return super().__call__(x, routing, **options)


class RoundedEverywhere(RoundedInTheCall):
    class Router(mf.Router):
        def logits(self, x):
            return super().logits(x).bfloat16().float()

    def __init__(self, router, **arguments):
        super().__init__(**arguments, router=self.Router(**vars(router)))


PLANTED = {
    swapped_nibbles: (FOUR_BIT, "rows are wrong"),
    swapped_gate_and_up: (FOUR_BIT, "rows are wrong"),
    one_wrong_scale_block: (FOUR_BIT, "rows are wrong"),
    DroppedTailRow: (FOUR_BIT, "default: 1 of"),
    ZeroedTailRow: (FOUR_BIT, "default: 1 of"),
    WritesPastTheEnd: (FOUR_BIT, "memory next to workspace"),
    ReadsStaleWorkspace: (FOUR_BIT, "rows are wrong"),
    without_the_shared_expert: (BLOCKS, "rows are wrong"),
    ignored_gate: (BLOCKS, "rows are wrong"),
    ignored_logit_bias: (BLOCKS, "logits are wrong"),
    RoundedInTheCall: (BLOCKS, "given logits: the bits differ"),
    RoundedEverywhere: (BLOCKS, "logits are wrong"),
}


@pytest.mark.parametrize(
    ("build", "seed"),
    [(build, seed) for build, (seeds, _) in PLANTED.items() for seed in seeds],
    ids=lambda value: getattr(value, "__name__", None),
)
def test_a_planted_fault_is_caught(device, seed, build):
    case, backend = draw_case(seed), mf.backends(device)[0]
    assert run_case(case, device, backend).faults == []
    assert PLANTED[build][1] in "\n".join(run_case(case, device, backend, build).faults)


def test_a_fault_in_one_tactic_is_caught(device):
    case = draw_case(606)

    class WrongInItsLastTactic(mf.MoE):
        factor = 1

        def force_tactic(self, tactic):
            super().force_tactic(tactic)
            self.factor = 1.03 if tactic == self.tactics(*case.routes.ids.shape)[-1] else 1

        def __call__(self, *inputs, **options):
            return super().__call__(*inputs, **options).mul_(self.factor)

    faults = run_case(case, device, mf.backends(device)[0], WrongInItsLastTactic).faults
    assert "slice_tokens" not in case.traits
    assert len(faults) == 1
    assert faults[0].startswith("('")


def test_a_stale_replay_is_caught(device):
    case = draw_case(981)
    old_x = -case.x.to(device)
    stale_calls = [old_x] * (1 if device.type == "cuda" else 2)  # A capture, or two direct calls.

    class KeepsItsFirstInput(mf.MoE):
        def __call__(self, x, *routing, **options):
            return super().__call__(stale_calls.pop() if stale_calls else x, *routing, **options)

    faults = run_case(case, device, mf.backends(device)[0], KeepsItsFirstInput).faults
    assert "rows are wrong" in faults[-1]
    assert all(fault.startswith("replay: ") for fault in faults)


@pytest.mark.parametrize("seed", [71, 99, 300, 389])
def test_activations_left_unquantised_are_caught(device, seed):
    def unquantised(**arguments):
        return mf.MoE(**arguments | {"act_format": "bf16"})

    case = draw_case(seed)
    case.traits["quantized_x"] = False
    assert run_case(case, device, mf.backends(device)[0], unquantised).faults


def test_a_quick_run(device, capsys):
    status = main(
        ["fuzz", "--device", str(device), "--seed", "1000", "--cases", "200", "--jobs", "2"]
    )
    assert (status, capsys.readouterr().out.count("200 of 200 cases passed")) == (0, 1)


def work_with_faults(seed, device, backend):
    if seed == 301:
        os.abort()
    build = ZeroedTailRow if seed == 300 else mf.MoE
    return run_case(draw_case(seed), torch.device(device), backend, build)


def test_a_failure_or_a_crash_prints_its_command_and_the_run_goes_on(monkeypatch, capsys):
    monkeypatch.setattr(_fuzz, "_work", work_with_faults)
    assert main(["fuzz", "--device", "cpu", "--seed", "299", "--cases", "4"]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert lines[-1].startswith("2 of 4 cases passed")
    wrong, crashed = (line for line in lines if line.startswith("FAILED: moefuse "))
    assert "--seed 301" in crashed
    assert main(shlex.split(wrong)[2:]) == 1
    assert capsys.readouterr().out.splitlines()[0] == wrong


@pytest.mark.parametrize(
    "option", ["--seed=-1", "--cases=0", "--jobs=100000", "--seconds=nan", "--backend=hopper"]
)
def test_bad_options_are_refused(option, capsys):
    assert main(["fuzz", "--device=cpu", option]) == 2
    assert option.replace("=", " is ") in capsys.readouterr().err
