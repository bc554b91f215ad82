"""A file of values from FlashInfer's reference code, and the layer that it describes."""

import json

from safetensors import safe_open

import moefuse as mf
from moefuse.bench._reference import tolerance
from oracle import Expected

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
    "topk_sigmoid",
    "sqrt_softplus",
]


class Vector(dict):
    """A file's tensors, with its config as attributes."""

    def __init__(self, vectors, name, device):
        with safe_open(vectors / "flashinfer" / f"{name}.safetensors", "pt") as file:
            self.config = json.loads(file.metadata()["config"])
            names = file.keys()
            super().__init__({key: file.get_tensor(key).to(device, copy=True) for key in names})
        vars(self).update(self.config)
        self._keep_originals()

    def _keep_originals(self):
        """The expected results come from these copies, since tests write to the tensors."""
        self._original = {key: tensor.clone() for key, tensor in self.items()}

    def _act_format_of(self, result):
        return "bf16" if result == "out_a16" else self.act_format

    @property
    def is_gated(self):
        return self["w1"].shape[1] == 2 * self.intermediate_size

    @property
    def routes(self):
        ids, weights = self._original["topk_ids"], self._original["topk_weights"]
        routed = ids < self.num_experts  # The layer adds the shared slots itself.
        return mf.Routes(ids[routed].view(-1, self.top_k), weights[routed].view(-1, self.top_k))

    def multiplier(self, name):
        divisor = self._original.get(f"{name}_global")
        return None if divisor is None else 1 / divisor

    def quantized(self, format, name, data):
        if format == "bf16":
            return data
        scale = self._original.get(f"{name}_scale")
        return mf.QuantizedTensor(format, data, scale, tensor_scale=self.multiplier(name))

    def router(self):
        method, options = METHODS[self.routing_method], {}
        if method in ("deepseek_v3", "minimax2"):
            options = {"bias": self.get("routing_bias"), "scale": self.routed_scaling_factor}
        if self.n_group > 1:
            options |= {"n_group": self.n_group, "topk_group": self.topk_group}
        return mf.Router(method, self.top_k, **options)

    def arguments(self, act_format=None):
        """For MoE."""
        name, tensors = ACTIVATIONS[self.activation_type], self._original
        constants = (tensors.get(f"act_{constant}") for constant in ("alpha", "beta", "limit"))
        arguments = {w: self.quantized(self.weight_format, w, tensors[w]) for w in ("w1", "w2")}
        arguments |= {bias: tensors.get(bias) for bias in ("w1_bias", "w2_bias")}
        if "x_global" in tensors:
            arguments |= {f"{each}_scale": float(self.multiplier(each)) for each in "xh"}
        return arguments | {
            "activation": mf.Activation(name, *constants),
            "gate_up": "gate_first" if name == "relu2" else "up_first",
            "num_experts": self.num_experts,
            "expert_offset": self.local_expert_offset,
            "shared_experts": self.num_fused_shared_experts,
            "weight_on_input": self.weight_on_input,
            "act_format": act_format or self.act_format,
        }

    def expected(self, from_logits=False, **changes):
        """The file's routes have their weights rounded to BF16, and those from logits do not."""
        routes = self.router()(self._original["routing_logits"]) if from_logits else self.routes
        return Expected(self.arguments() | changes, self._original["x"], routes)

    def check(self, got, name="out", from_logits=False):
        """The bounds hold the arithmetic, and the file's result, rounded otherwise, the meaning."""
        act_format = self._act_format_of(name)
        theirs = self[name].double()
        assert got.shape == theirs.shape
        assert (got.double() - theirs).norm() / theirs.norm() < tolerance(act_format)
        if name != "expert_out":
            self.expected(from_logits, act_format=act_format).check(got)
