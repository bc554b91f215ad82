"""Adaptive activations: small passes are the BF16 mode's, and large ones the fast mode's."""

import pytest
import torch

import moefuse as mf
from layers import (
    Captured,
    check_every_tactic,
    expected_of,
    fewest_large,
    random_input,
    random_layer,
    run_poisoned,
    same_bits,
    select_experts,
    weights_of,
)
from moefuse.fuzz._layers import map_parts
from oracle import Expected
from test_expert_rows import assert_same_expert
from test_fast_mode import with_scales

FORMATS = ["mxfp4", "nvfp4", "mxint4"]
MIXED = ["mxfp4+nvfp4", "nvfp4+mxint4", "mxint4+mxfp4"]
every_format = pytest.mark.parametrize("format", FORMATS)
every_mixture = pytest.mark.parametrize("format", FORMATS + MIXED)
# w2's first rows, which alone make as many of the result's columns.
FAINT = 16


def adaptive(backend, format, **options):
    w1_format, _, w2_format = format.partition("+")
    return random_layer(backend, w1_format, "adaptive", w2_format=w2_format or None, **options)


@every_mixture
@pytest.mark.parametrize("sizes", [(256, 128), (272, 144)], ids=["whole", "ragged"])
def test_each_size_of_pass_matches_its_mode(backend, format, sizes):
    arguments = adaptive(backend, format, hidden=sizes[0], intermediate=sizes[1], bias=True)
    layer = mf.MoE(**arguments)
    large = fewest_large(layer)
    assert layer.act_format == "adaptive" and large > 9
    more = [2, 20, 3 * large + 5] if backend.device.type == "cuda" else []
    for tokens in [1, 9, large - 1, large, *more]:
        mode = arguments | {"act_format": "bf16" if tokens < large else "fp8_token"}
        assert layer.plan(tokens, 2).act_format == mode["act_format"]
        check_every_tactic(layer, mode, *random_input(layer, tokens))


@every_format
@pytest.mark.parametrize(
    "options",
    [{"gate_up": "interleaved"}, {"paired": True}, {"activation": "relu2"}],
    ids=["interleaved", "pair", "ungated"],
)
def test_deep_rows_in_every_order(gpu_backend, format, options):
    arguments = adaptive(gpu_backend, format, hidden=2880, intermediate=1056, **options)
    layer = mf.MoE(**arguments)
    for tokens in (1, 12, fewest_large(layer) - 1, fewest_large(layer)):
        check_every_tactic(layer, arguments, *random_input(layer, tokens))


@every_format
def test_the_two_modes_can_be_told_apart(backend, format):
    arguments = adaptive(backend, format)
    layer = mf.MoE(**arguments)
    for tokens, other in [(fewest_large(layer) - 1, "fp8_token"), (fewest_large(layer), "bf16")]:
        x, routes = random_input(layer, tokens)
        assert Expected(arguments | {"act_format": other}, x, routes).mismatch(layer(x, routes))


@every_mixture
def test_a_short_last_slice_runs_in_bf16(backend, format):
    arguments = adaptive(backend, format)
    large = fewest_large(mf.MoE(**arguments))
    layer = mf.MoE(**arguments, slice_tokens=large)
    for rest in (1, 35):
        x, routes = random_input(layer, 2 * large + rest)
        formats = [each.act_format for each in layer.plan(len(x), 2).passes]
        assert formats == ["fp8_token", "fp8_token", "bf16"]
        expected_of(layer, arguments, x, routes).check(run_poisoned(layer, x, routes))


def with_faint_rows(w2):
    scale = w2.scale.clone()
    faint = scale[:, :FAINT]
    if w2.format == "mxfp4":
        faint -= 40
    else:
        faint.copy_(faint.float() * 2.0**-14)
    return with_scales(w2, scale)


@every_format
def test_small_passes_keep_blocks_that_are_too_faint_for_fp8(backend, format):
    arguments = adaptive(backend, format)
    arguments["w2"] = with_faint_rows(arguments["w2"])
    layer = mf.MoE(**arguments)
    large = fewest_large(layer)
    alone = arguments | {"act_format": "bf16", "w2": map_parts(arguments["w2"], torch.clone)}
    alone["w2"].data[:, FAINT:] = 0
    for tokens in (1, 9, large - 1):
        x, routes = random_input(layer, tokens)
        expected = Expected(alone, x, routes)
        for tactic in layer.tactics(tokens, 2):
            layer.force_tactic(tactic)
            y = run_poisoned(layer, x, routes)
            y[:, FAINT:] = 0
            assert expected.mismatch(y) is None, tactic
    layer.force_tactic(None)

    x, routes = random_input(layer, large)
    check_every_tactic(layer, arguments, x, routes)
    if backend.device.type == "cuda" and format != "mxint4":
        assert not layer(x, routes)[:, :FAINT].any()


@every_mixture
def test_there_is_one_copy_of_the_weights(backend, format):
    def row_bytes(act_format):
        layer = mf.MoE(**adaptive(backend, format, bias=True) | {"act_format": act_format})
        return sum(rows.nbytes for rows in layer.expert_tensors().values())

    assert row_bytes("adaptive") == row_bytes("fp8_token")


@every_mixture
def test_rows_unpack_exactly_and_serve_both_sizes_when_packed_again(backend, format):
    arguments = adaptive(backend, format, hidden=208, intermediate=144, bias=True)
    arguments["w2"] = with_faint_rows(arguments["w2"])
    layer = mf.MoE(**arguments)
    other = mf.MoE(**adaptive(backend, format, hidden=208, intermediate=144, bias=True, seed=7))
    for row in range(4):
        expert = layer.unpack_expert(row)
        assert_same_expert(expert, weights_of(select_experts(arguments, row)))
        other.pack_expert(row, **expert)
    for tokens in (3, fewest_large(layer)):
        inputs = random_input(layer, tokens)
        assert same_bits(other(*inputs), layer(*inputs))


@every_format
def test_graphs_of_both_sizes_follow_new_inputs_and_weights(gpu_backend, format):
    old, new = (adaptive(gpu_backend, format, seed=seed) for seed in (0, 7))
    layer = mf.MoE(**old)
    calls = [random_input(layer, tokens) for tokens in (1, 9, fewest_large(layer))]
    graphs = [Captured(lambda call=call: layer(*call)) for call in calls]
    layer.load_weights(**weights_of(new))
    for graph, (x, routes) in zip(graphs, calls, strict=True):
        x.neg_()
        expected_of(layer, new, x, routes).check(graph.replay())
        assert same_bits(graph.replay(), layer(x, routes))


def test_a_shared_expert_keeps_one_format(backend):
    arguments, alone = adaptive(backend, "nvfp4"), random_layer(backend, "nvfp4", experts=1, seed=3)
    matrices = weights_of(select_experts(alone, 0))
    layer = mf.MoE(**arguments, shared=mf.SharedExpert(**matrices))
    for tokens in (3, fewest_large(layer)):
        x, routes = random_input(layer, tokens)
        routes.weights.mul_(2.0**-6)  # The shared expert's error then stands out.
        everyone = mf.Routes(0 * routes.ids[:, :1], torch.ones_like(routes.weights[:, :1]))
        expected = expected_of(layer, arguments, x, routes) + Expected(alone, x, everyone)
        expected.check(layer(x, routes))
    with pytest.raises(NotImplementedError, match="adaptive, which is for routed experts"):
        mf.MoE(**arguments, shared=mf.SharedExpert(**matrices, act_format="adaptive"))


@pytest.mark.parametrize(
    ("format", "faint", "largest"), [("nvfp4", 0x02, 0x7E), ("mxfp4", 100, 127)]
)
def test_a_matrix_that_is_mostly_too_faint_is_refused(gpu_backend, format, faint, largest):
    """In mxfp4, 2^18 scales of 2^-27 are 2^-9 of the one scale of 1."""
    arguments = adaptive(gpu_backend, format, experts=2, hidden=4096, intermediate=2048)
    codes = arguments["w2"].scale.view(torch.uint8)[1]
    codes.fill_(faint)[5, 0] = largest
    with pytest.raises(NotImplementedError, match=r"w2.scale of expert 1"):
        mf.MoE(**arguments)


@pytest.mark.parametrize(
    "format", ["bf16", "fp8_tensor", "fp8_block", "mxfp8", "int4/64z", "mxfp4+bf16"]
)
def test_a_format_without_a_fast_mode_is_refused(backend, format):
    name = format.split("+")[-1].split("/")[0]
    assert not mf.is_supported(name, "adaptive")
    with pytest.raises(NotImplementedError, match=f"{name}.*adaptive|adaptive.*{name}"):
        mf.MoE(**adaptive(backend, format))


def test_what_needs_one_format_is_refused(backend):
    arguments = adaptive(backend, "mxfp4")
    with pytest.raises(ValueError, match=r"batch_invariant is set.*adaptive"):
        mf.MoE(**arguments, batch_invariant=True)
    layer = mf.MoE(**arguments)
    x, routes = random_input(layer, fewest_large(layer))
    with pytest.raises(ValueError, match="only a layer can resolve"):
        mf.quantize_activations(x, "adaptive")
    with pytest.raises(ValueError, match=r"adaptive; pass unquantised values$"):
        layer(mf.quantize_activations(x, "fp8_token"), routes)
    expected_of(layer, arguments, x, routes).check(layer(x, routes))
