"""The layer against values from FlashInfer's reference code."""

import json

import pytest
from safetensors import safe_open

import moefuse as mf
from oracle import TOLERANCE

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

# By FlashInfer's enum values.
ACTIVATIONS = {3: "swiglu", 4: "geglu", 6: "relu2", 7: "swiglu_step", 8: "geglu_tanh", 10: "situ"}
METHODS = [
    "softmax",
    "renormalize",
    "deepseek_v3",
    "llama4",
    "renormalize_naive",
    "topk",
    "sigmoid_renorm",
    "minimax2",
    "sigmoid",
]


class Vector:
    def __init__(self, vectors, case, backend):
        with safe_open(vectors / "flashinfer" / f"layer_{case}.safetensors", "pt") as file:
            self.config = json.loads(file.metadata()["config"])
            names = file.keys()
            self.tensors = {name: file.get_tensor(name).to(backend.device) for name in names}
        self.backend = backend
        self.x = self.tensors["x"]
        top_k = self.config["top_k"]
        ids, weights = self.tensors["topk_ids"], self.tensors["topk_weights"]
        routed = ids < self.config["num_experts"]  # The layer adds the shared slots itself.
        self.routes = mf.Routes(ids[routed].view(-1, top_k), weights[routed].view(-1, top_k))

    def multiplier(self, name):
        divisor = self.tensors.get(f"{name}_global")
        return None if divisor is None else 1 / divisor

    def quantized(self, format, name, data):
        if format == "bf16":
            return data
        scale = self.tensors.get(f"{name}_scale")
        return mf.QuantizedTensor(format, data, scale, tensor_scale=self.multiplier(name))

    def router(self):
        config = self.config
        method, options = METHODS[config["routing_method"]], {}
        if method in ("deepseek_v3", "minimax2"):
            options = {
                "bias": self.tensors.get("routing_bias"),
                "scale": config["routed_scaling_factor"],
            }
        if config["n_group"] > 1:
            options |= {"n_group": config["n_group"], "topk_group": config["topk_group"]}
        return mf.Router(method, config["top_k"], **options)

    def layer(self, act_format=None):
        config, tensors = self.config, self.tensors
        name = ACTIVATIONS[config["activation_type"]]
        constants = (tensors.get(f"act_{constant}") for constant in ("alpha", "beta", "limit"))
        return mf.MoE(
            *(self.quantized(config["weight_format"], w, tensors[w]) for w in ("w1", "w2")),
            activation=mf.Activation(name, *constants),
            gate_up="gate_first" if name == "relu2" else "up_first",
            w1_bias=tensors.get("w1_bias"),
            w2_bias=tensors.get("w2_bias"),
            router=self.router(),
            num_experts=config["num_experts"],
            expert_offset=config["local_expert_offset"],
            shared_experts=config["num_fused_shared_experts"],
            weight_on_input=config["weight_on_input"],
            act_format=act_format or config["act_format"],
            x_scale=self.multiplier("x"),
            h_scale=self.multiplier("h"),
            backend=self.backend.name,
        )

    def check(self, got, name="out", act_format=None):
        expected = self.tensors[name].double()
        error = ((got.double() - expected).norm() / expected.norm()).item()
        assert error < TOLERANCE[act_format or self.config["act_format"]]


def test_every_vector_but_the_lora_one_is_listed(vectors):
    found = {path.stem.removeprefix("layer_") for path in vectors.glob("flashinfer/layer_*")}
    assert found == {*CASES, "mxfp4_bf16_swiglu_lora"}


@pytest.mark.parametrize("case", CASES)
def test_in_its_own_activation_format(vectors, backend, case):
    vector = Vector(vectors, case, backend)
    layer = vector.layer()
    assert (layer.backend, layer.act_format) == (backend.name, vector.config["act_format"])
    vector.check(layer(vector.x, vector.routes))
    vector.check(layer(vector.x, mf.Routes.from_packed(vector.routes.packed())))


@pytest.mark.parametrize("case", CASES)
def test_from_logits(vectors, backend, case):
    vector = Vector(vectors, case, backend)
    vector.check(vector.layer()(vector.x, vector.tensors["routing_logits"]))


@pytest.mark.parametrize("case", QUANTIZED_INPUT)
def test_with_bf16_activations(vectors, backend, case):
    vector = Vector(vectors, case, backend)
    vector.check(vector.layer("bf16")(vector.x, vector.routes), "out_a16", "bf16")


@pytest.mark.parametrize("case", QUANTIZED_INPUT)
def test_with_input_that_is_already_quantised(vectors, backend, case):
    vector = Vector(vectors, case, backend)
    x = vector.quantized(vector.config["act_format"], "x", vector.tensors["x_q"])
    vector.check(vector.layer()(x, vector.routes))


@pytest.mark.parametrize("case", ["bf16_swiglu", "nvfp4_swiglu"])
def test_unfinalized_rows_are_the_experts_outputs(vectors, backend, case):
    vector = Vector(vectors, case, backend)
    outputs, _, rows = vector.layer()(vector.x, vector.routes, finalize=False)
    vector.check(outputs[rows.long()].view(*vector.routes.ids.shape, -1), "expert_out")
