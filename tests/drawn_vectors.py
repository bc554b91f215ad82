"""Random layers in the form of FlashInfer's vectors, for tests that only need some layer."""

import torch

import moefuse as mf
from moefuse.fuzz._layers import Random, random_arguments
from moefuse.fuzz._oracle import route
from vector_file import ACTIVATIONS, METHODS, Vector

USUAL = {
    "num_tokens": 9,
    "num_experts": 4,
    "top_k": 2,
    "hidden_size": 128,
    "intermediate_size": 128,
    "local_expert_offset": 0,
    "num_fused_shared_experts": 0,
    "routing_method": METHODS.index("renormalize"),
    "n_group": 0,
    "topk_group": 0,
    "routed_scaling_factor": 1.0,
    "activation_type": 3,
    "weight_on_input": False,
    "bias": False,
    "clamp": False,
}
WIDE = {"hidden_size": 256}
DEEPSEEK = {"routing_method": 2, "n_group": 2, "topk_group": 1, "routed_scaling_factor": 2.5}
RELU2 = DEEPSEEK | {"activation_type": 6}
SHARD = {"num_experts": 8, "top_k": 3, "local_expert_offset": 4, "local_num_experts": 4}
ON_INPUT = {"routing_method": 3, "top_k": 1, "weight_on_input": True}

# The formats of weights and activations, and what is not as usual.
DRAWN = {
    "bf16_relu2": ("bf16", "bf16", RELU2),
    "bf16_swiglu": ("bf16", "bf16", WIDE | {"num_experts": 3}),
    "bf16_swiglu_clamp_bias": ("bf16", "bf16", {"bias": True, "clamp": True}),
    "bf16_swiglu_ep": ("bf16", "bf16", SHARD),
    "fp8_block_swiglu": ("fp8_block", "fp8_block", DEEPSEEK | WIDE | {"intermediate_size": 256}),
    "fp8_tensor_swiglu": ("fp8_tensor", "fp8_tensor", {}),
    "fp8_tensor_swiglu_weight_on_input": ("fp8_tensor", "fp8_tensor", ON_INPUT),
    "mxfp4_bf16_swiglu_shared": ("mxfp4", "bf16", DEEPSEEK | {"num_fused_shared_experts": 1}),
    "mxfp4_mxfp8_swiglu": ("mxfp4", "mxfp8", {}),
    "mxfp8_swiglu": ("mxfp8", "mxfp8", {}),
    "mxint4_swiglu": ("mxint4", "bf16", WIDE | {"intermediate_size": 256}),
    "nvfp4_geglu_bias": ("nvfp4", "nvfp4", {"activation_type": 4, "bias": True}),
    "nvfp4_relu2": ("nvfp4", "nvfp4", RELU2),
    "nvfp4_swiglu": ("nvfp4", "nvfp4", WIDE),
    "nvfp4_swiglu_ep": ("nvfp4", "nvfp4", SHARD),
}


class DrawnVector(Vector):
    """It has no result from FlashInfer, so the bounds alone check ours."""

    def __init__(self, case, device):
        self.weight_format, self.act_format, changes = DRAWN[case]
        self.config = USUAL | changes
        self.config.setdefault("local_num_experts", self.config["num_experts"])
        vars(self).update(self.config)
        random = Random(torch.device("cpu"), 1)
        self["x"] = random.normal(self.num_tokens, self.hidden_size).bfloat16()
        self._draw_layer(random)
        self._draw_routes(random)
        self.update({key: tensor.to(device) for key, tensor in self.items()})
        self._keep_originals()

    def _draw_layer(self, random):
        experts = self.local_num_experts + self.num_fused_shared_experts
        sizes = {"experts": experts, "hidden": self.hidden_size, "bias": self.bias}
        sizes |= {"intermediate": self.intermediate_size}
        formats = self.weight_format, self.act_format
        activation = ACTIVATIONS[self.activation_type]
        drawn = random_arguments(self["x"].device, *formats, activation=activation, **sizes)
        for name in ("w1", "w2"):
            self._store(name, name, drawn[name])
            if self.bias:  # cutlass_fused_moe takes them in BF16.
                self[f"{name}_bias"] = drawn[f"{name}_bias"].bfloat16().float()
        if self.act_format != "bf16":
            x = mf.quantize_activations(self["x"], formats[1], tensor_scale=drawn.get("x_scale"))
            self._store("x", "x_q", x)
        if "h_scale" in drawn:
            self["h_global"] = 1 / torch.tensor([drawn["h_scale"]])
        if self.clamp:
            self.update({f"act_{c}": random.around(1, experts) for c in ("alpha", "beta", "limit")})

    def _store(self, name, data_name, values):
        self[data_name] = values.data
        if getattr(values, "scale", None) is not None:
            self[f"{name}_scale"] = values.scale
        if getattr(values, "tensor_scale", None) is not None:
            self[f"{name}_global"] = 1 / values.tensor_scale

    def _draw_routes(self, random):
        self["routing_logits"] = random.normal(self.num_tokens, self.num_experts)
        if METHODS[self.routing_method] == "deepseek_v3":
            self["routing_bias"] = random.normal(self.num_experts).bfloat16() / 8
        (ids, weights), _ = route(self.router(), self["routing_logits"])
        shared = torch.arange(self.num_fused_shared_experts).expand(self.num_tokens, -1)
        self["topk_ids"] = torch.cat([ids, self.num_experts + shared], 1).int()
        self["topk_weights"] = torch.cat([weights.bfloat16().float(), torch.ones(shared.shape)], 1)

    def check(self, got, name="out", from_logits=False):
        assert got.shape == self["x"].shape
        self.expected(from_logits, act_format=self._act_format_of(name)).check(got)
