"""The layer against values from FlashInfer's reference code."""

import pytest

import moefuse as mf
from vector_file import Vector

UNQUANTIZED_INPUT = [
    "bf16_geglu",
    "bf16_geglu_tanh",
    "bf16_relu2",
    "bf16_situ",
    "bf16_swiglu",
    "bf16_swiglu_clamp_bias",
    "bf16_swiglu_ep",
    "bf16_swiglu_step",
    "bf16_swiglu_weight_on_input",
    "mxfp4_bf16_swiglu_clamp_bias",
    "mxfp4_bf16_swiglu_shared",
    "mxint4_swiglu",
    "mxint4_swiglu_ep",
]
QUANTIZED_INPUT = [
    "fp8_block_swiglu",
    "fp8_block_swiglu_clamp_ep",
    "fp8_tensor_swiglu",
    "fp8_tensor_swiglu_ep",
    "fp8_tensor_swiglu_weight_on_input",
    "mxfp4_mxfp4_swiglu",
    "mxfp4_mxfp8_situ_clamp",
    "mxfp4_mxfp8_swiglu",
    "mxfp8_relu2",
    "mxfp8_swiglu",
    "nvfp4_geglu_bias",
    "nvfp4_relu2",
    "nvfp4_swiglu",
    "nvfp4_swiglu_ep",
]
CASES = UNQUANTIZED_INPUT + QUANTIZED_INPUT


def load(vectors, case, backend, act_format=None):
    vector = Vector(vectors, f"layer_{case}", backend.device)
    options = {"router": vector.router(), "backend": backend.name}
    return vector, mf.MoE(**vector.arguments(act_format), **options)


def test_every_vector_but_the_lora_one_is_listed(vectors):
    found = {path.stem.removeprefix("layer_") for path in vectors.glob("flashinfer/layer_*")}
    assert found == {*CASES, "mxfp4_bf16_swiglu_lora"}


@pytest.mark.parametrize("case", CASES)
def test_in_its_own_activation_format(vectors, backend, case):
    vector, layer = load(vectors, case, backend)
    assert (layer.backend, layer.act_format) == (backend.name, vector.act_format)
    vector.check(layer(vector["x"], vector.routes))
    vector.check(layer(vector["x"], mf.Routes.from_packed(vector.routes.packed())))


@pytest.mark.parametrize("case", CASES)
def test_from_logits(vectors, backend, case):
    vector, layer = load(vectors, case, backend)
    vector.check(layer(vector["x"], vector["routing_logits"]), from_logits=True)


@pytest.mark.parametrize("case", QUANTIZED_INPUT)
def test_with_bf16_activations(vectors, backend, case):
    vector, layer = load(vectors, case, backend, "bf16")
    vector.check(layer(vector["x"], vector.routes), "out_a16")


@pytest.mark.parametrize("case", QUANTIZED_INPUT)
def test_with_input_that_is_already_quantised(vectors, backend, case):
    vector, layer = load(vectors, case, backend)
    x = vector.quantized(vector.act_format, "x", vector["x_q"])
    vector.check(layer(x, vector.routes))


@pytest.mark.parametrize("case", ["bf16_swiglu", "nvfp4_swiglu"])
def test_unfinalized_rows_are_the_experts_outputs(vectors, backend, case):
    vector, layer = load(vectors, case, backend)
    outputs, _, rows = layer(vector["x"], vector.routes, finalize=False)
    vector.check(outputs[rows.long()].view(*vector.routes.ids.shape, -1), "expert_out")
