"""FlashInfer's layout helpers, quantisers and routing functions, against its own values."""

import pytest
import torch

import moefuse as mf
from compat_tools import E4M3, Vector, as_bytes
from layers import Random, same_bits
from moefuse.compat import flashinfer as fi
from moefuse.compat.flashinfer import fused_moe as moe
from moefuse.compat.flashinfer.fused_moe import QuantVariant, core

OPERATORS = {
    "block_major_k": lambda x: moe.convert_to_block_layout(x, 128),
    "gate_interleave": fi.reorder_rows_for_gated_act_gemm,
    "gate_shuffle": lambda x: x[core._maybe_get_cached_w3_w1_permute_indices({}, x, 128)],
    "sf_128x4": fi.block_scale_interleave,
    "sf_128x4_padded": fi.block_scale_interleave,
    "shuffle_tile128": lambda x: fi.shuffle_matrix_a(x, 128),
    "shuffle_tile64": lambda x: fi.shuffle_matrix_a(x, 64),
    "sm90_scale_fold": moe.interleave_moe_scales_for_sm90_mixed_gemm,
}
PREPARED = {
    "bf16": (moe.TrtllmBf16Config, {}),
    "fp8_tensor": (
        moe.TrtllmFp8PerTensorConfig,
        {"hidden_states_scale_global": 24.0, "intermediate_scale_global": 10.0},
    ),
    "mxfp4": (moe.TrtllmFp4Config, {"variant": QuantVariant.MXFP4}),
    "mxfp8": (moe.TrtllmFp8BlockConfig, {"variant": QuantVariant.MxFp8}),
    "mxint4": (moe.TrtllmMxInt4Config, {}),
    "nvfp4": (moe.TrtllmFp4Config, {}),
}


def same_codes(one, other):
    """Four-bit codes, with -0 equal to 0."""
    nibbles = [torch.stack([codes & 15, codes >> 4]) for codes in (one, other)]
    return torch.equal(*(torch.where(each == 8, 0, each) for each in nibbles))


def test_every_layout_vector_is_listed(vectors):
    found = {path.stem.removeprefix("layout_") for path in vectors.glob("flashinfer/layout_*")}
    assert found == {*OPERATORS, "sf_8x4", *(f"prepare_{format}" for format in PREPARED)}


@pytest.mark.parametrize("name", OPERATORS)
def test_layout_vector(vectors, device, name):
    v = Vector(vectors, f"layout_{name}", device)
    packed = OPERATORS[name](v["plain"])
    assert packed.is_contiguous()
    assert torch.equal(packed, v["packed"])


def test_the_8x4_layout_of_the_quantisers(vectors, device):
    """Each block's largest value encodes a byte of the vector, in two halves of four bits."""
    v = Vector(vectors, "layout_sf_8x4", device)
    found = 0
    for shift in (0, 4):
        exponents = (v["plain"] >> shift & 15) + 112
        x = exponents.view(torch.float8_e8m0fnu).float().mul(4).repeat_interleave(32, 1)
        scales = fi.mxfp4_quantize(x.bfloat16(), sfLayout=fi.SfLayout.layout_8x4)[1]
        found = found + ((scales.flatten() & 15) << shift)
    assert torch.equal(found, v["packed"])


@pytest.mark.parametrize("format", PREPARED)
def test_prepared_vector(vectors, device, format, monkeypatch):
    """The vectors start from codes, so those stand in for the quantiser's result."""
    v = Vector(vectors, f"layout_prepare_{format}", device)
    matrices = []
    for name in ("w1", "w2"):
        multiplier = 1 / v[f"{name}_global"] if f"{name}_global" in v else None
        codes = mf.QuantizedTensor(format, v[name], v.get(f"{name}_scale"), tensor_scale=multiplier)
        matrices.append(codes)
    given = iter(matrices)
    monkeypatch.setattr(moe._backends, "quantize", lambda *_, **__: next(given))
    config, options = PREPARED[format]
    view = config.prepare_weights(
        *(each.dequantize(torch.bfloat16) for each in matrices),
        num_local_experts=1,
        hidden_size=v.hidden_size,
        intermediate_size=v.intermediate_size,
        **options,
    )
    expected = {name[5:]: tensor for name, tensor in v.items() if name.startswith("view.")}
    assert view.keys() == expected.keys()
    for name, tensor in expected.items():
        assert view[name].shape == tensor.shape and view[name].is_contiguous(), name
        assert same_bits(view[name], tensor), name
        assert view[name].dtype == (
            E4M3 if format == "mxfp4" and "s_scale" in name else tensor.dtype
        )


def test_mxint4_weights_are_quantised_as_flashinfer_does(vectors, device):
    v = Vector(vectors, "quant_mxint4", device)
    w = v["x"].repeat(16, 1)[None]
    sizes = {"num_local_experts": 1, "hidden_size": 256, "intermediate_size": 256}
    view = moe.TrtllmMxInt4Config.prepare_weights(w.repeat(1, 2, 1), w, **sizes, permute_cache={})
    codes = moe.convert_to_block_layout(fi.shuffle_matrix_a(v["x_q"].repeat(16, 1), 128), 128)
    assert torch.equal(view["gemm2_weights"][0], codes)
    scales = fi.shuffle_matrix_sf_a(v["x_scale"].repeat(16, 1), 128)
    assert torch.equal(view["gemm2_weights_scale"][0], scales)


def test_the_cutlass_quantiser_sends_ties_to_zero(vectors, device):
    v = Vector(vectors, "quant_mxfp4_ties_to_zero", device)
    w = v["x"].repeat(16, 1)[None]
    view = moe.CutlassW4A16Config.prepare_weights(
        w.repeat(1, 2, 1), w, num_local_experts=1, hidden_size=256, intermediate_size=256
    )
    assert same_codes(view["fc2_expert_weights"][0], v["x_q"].repeat(16, 1))
    assert not same_codes(fi.mxfp4_quantize(v["x"])[0], v["x_q"])
    scales = moe.interleave_moe_scales_for_sm90_mixed_gemm(v["x_scale"].repeat(16, 1)[None])
    assert torch.equal(view["fc2_expert_scales"], scales)


@pytest.mark.parametrize("name", ["nvfp4", "nvfp4_global1", "mxfp4", "mxfp8"])
def test_quantiser_vector(vectors, device, name):
    v = Vector(vectors, f"quant_{name}", device)
    x, scale = v["x"], v.get("x_global")
    if name == "mxfp8":
        results = [fi.mxfp8_quantize(x)]
        assert results[0][1].ndim == 1
    elif name == "mxfp4":
        results = [fi.mxfp4_quantize(x), fi.fp4_quantize(x, None, 32, True)]
    else:
        results = [fi.fp4_quantize(x, scale), fi.nvfp4_quantize(x, scale)]
        results.append(fi.fp4_quantize(x, 1 / scale, is_global_scale_inversed=True))
        assert results[0][1].shape == (128, 16)
    for codes, scales in results:
        if name == "mxfp8":
            assert torch.equal(codes.float(), v["x_q"].float())
        else:
            assert same_codes(codes, v["x_q"])
        assert torch.equal(scales.flatten(), fi.block_scale_interleave(as_bytes(v["x_scale"])))


def test_prepared_activations_are_the_vectors(vectors, device):
    v = Vector(vectors, "quant_fp8_block_act", device)
    variant = QuantVariant.DeepSeekFp8
    codes, scales = moe.TrtllmFp8BlockConfig.prepare_activations(v["x"], variant=variant)
    assert torch.equal(codes.float(), v["x_q"].float()) and torch.equal(scales, v["x_scale"].T)
    v = Vector(vectors, "quant_fp8_tensor_act", device)
    codes, scales = moe.TrtllmFp8PerTensorConfig.prepare_activations(
        v["x"], hidden_states_scale_global=v["x_global"]
    )
    assert torch.equal(codes.float(), v["x_q"].float()) and scales is None


@pytest.mark.parametrize("layout", fi.SfLayout)
def test_dequantisers_undo_every_scale_layout(device, layout):
    x = Random(device, 0).normal(131, 160).bfloat16()
    expected = {
        format: mf.quantize(x.cpu(), format, tensor_scale=scale).dequantize()
        for format, scale in [("nvfp4", 0.25), ("mxfp4", None), ("mxfp8", None)]
    }
    four = torch.tensor([4.0], device=device)
    flags = {
        "is_sf_swizzled_layout": layout != fi.SfLayout.layout_linear,
        "is_sf_8x4_layout": layout == fi.SfLayout.layout_8x4,
    }
    got = fi.e2m1_and_ufp8sf_scale_to_float(*fi.fp4_quantize(x, four, **flags), 1 / four, **flags)
    assert torch.equal(got, expected["nvfp4"])
    pair = fi.mxfp4_quantize(x, sfLayout=layout)
    assert torch.equal(fi.mxfp4_dequantize(*pair, layout), expected["mxfp4"])
    got = fi.e2m1_and_ufp8sf_scale_to_float(*pair, None, 32, 0, **flags)
    assert torch.equal(got, expected["mxfp4"])
    pair = fi.mxfp8_quantize(x, alignment=128, sf_swizzle_layout=layout)
    got = fi.mxfp8_dequantize_host(*pair, sf_swizzle_layout=layout)
    assert torch.equal(got, torch.nn.functional.pad(expected["mxfp8"], (0, 96)))


def test_nvfp4_shuffled_and_per_token(device):
    x = Random(device, 0).normal(64, 64).bfloat16()
    x[3] = 0
    one = torch.ones(1, device=device)
    codes, scales = fi.nvfp4_quantize(x, one, fi.SfLayout.layout_linear)
    shuffled = fi.nvfp4_quantize(x, one, do_shuffle=True)
    assert torch.equal(shuffled[0], fi.shuffle_matrix_a(codes, 128))
    assert torch.equal(shuffled[1].flatten(), fi.shuffle_matrix_sf_a(scales, 128))

    *pair, rows = fi.nvfp4_quantize(x, one / 2688, per_token_activation=True)
    torch.testing.assert_close(rows, x.abs().amax(1).float() / 2688)
    values = fi.e2m1_and_ufp8sf_scale_to_float(*pair) * rows.cpu()[:, None]
    expected = mf.quantize(x[:, None], "nvfp4", tensor_scale=rows.clamp(min=1e-9))
    torch.testing.assert_close(values, expected.dequantize()[:, 0].cpu())


def test_the_cache_of_row_orders_tells_everything_apart(device):
    w = torch.empty(256, 64, dtype=torch.uint8, device=device)
    requests = [
        (core._maybe_get_cached_w3_w1_permute_indices, w, 128, None, True),
        (core._maybe_get_cached_w3_w1_permute_indices, w, 128, None, False),
        (core._maybe_get_cached_w3_w1_permute_indices, w, 64, 16, True),
        (core.get_w2_permute_indices_with_cache, w, 64),
        (core.get_w2_permute_indices_with_cache, w, 128, 16),
        (core.get_w2_permute_indices_with_cache, w.to("meta"), 128),
    ]
    for order in (requests, requests[::-1]):
        cache = {}
        for function, weights, *rest in order:
            rows = function(cache, weights, *rest)
            assert rows.device == weights.device
            assert rows.is_meta or torch.equal(rows, function({}, weights, *rest))


def test_bad_input_to_the_helpers():
    x = torch.zeros(40, 64, dtype=torch.bfloat16)
    codes, scales = fi.mxfp4_quantize(x)
    for call, error, text in [
        (lambda: fi.shuffle_matrix_a(x, 128), ValueError, "rows is 40.*multiple of 32"),
        (lambda: fi.reorder_rows_for_gated_act_gemm(x[:3]), ValueError, "rows is 3"),
        (lambda: moe.convert_to_block_layout(codes, 128), ValueError, "columns is 32"),
        (lambda: fi.block_scale_interleave(x.float()), TypeError, "unswizzled_sf has dtype"),
        (lambda: fi.fp4_quantize(x, None, 32), NotImplementedError, "sf_vec_size is 32"),
        (lambda: fi.mxfp4_quantize(x, sfLayout=7), ValueError, "sfLayout is 7"),
        (lambda: fi.mxfp4_dequantize(codes, scales, 2), ValueError, r"must hold \[40, 2\]"),
        (lambda: fi.mxfp8_quantize(x, alignment=48), ValueError, "alignment is 48"),
    ]:
        with pytest.raises(error, match=text):
            call()


def assert_same_routes(v, ids, weights):
    order, expected_order = ids.argsort(-1), v["topk_ids"].argsort(-1)
    assert torch.equal(ids.gather(1, order), v["topk_ids"].gather(1, expected_order))
    expected = v["topk_weights"].gather(1, expected_order)
    torch.testing.assert_close(weights.gather(1, order), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("name", ["deepseekv3", "deepseekv3_nogroup"])
def test_fused_topk_deepseek(vectors, device, name):
    v = Vector(vectors, f"routing_{name}", device)
    ids, weights = torch.empty_like(v["topk_ids"]), torch.empty_like(v["topk_weights"])
    replay = torch.empty_like(ids, dtype=torch.int16)
    options = (v.n_group, v.topk_group, v.top_k, v.routed_scaling_factor)
    moe.fused_topk_deepseek(
        v["routing_logits"], v["routing_bias"], *options, weights, ids, True, replay
    )
    assert_same_routes(v, ids, weights)
    assert torch.equal(replay.int(), ids)


@pytest.mark.parametrize("name", ["hash", "hash_shared"])
def test_hash_topk(vectors, device, name):
    v = Vector(vectors, f"routing_{name}", device)
    inputs = (v["routing_logits"], v["input_ids"], v["tid2eid"])
    weights, ids = moe.hash_topk(*inputs, v.num_fused_shared_experts, v.routed_scaling_factor)
    assert_same_routes(v, ids, weights)
