"""vLLM's worker, with ways to look at its experts."""

from vllm.model_executor.layers.fused_moe import RoutedExperts

import moefuse as mf
from vllm_engine import ON_GPU

if ON_GPU:
    from vllm.v1.worker.gpu_worker import Worker as Stock
else:
    from vllm.v1.worker.cpu_worker import CPUWorker as Stock

    from vllm_engine import cpu_kernels

    cpu_kernels.install()


class Worker(Stock):
    def experts(self):
        (found,) = (each for each in self.get_model().modules() if isinstance(each, RoutedExperts))
        return found

    def routed_output(self, expected):
        names = ("moe_input", "topk_ids", "topk_weights")
        x, *routes = (expected[name].to(self.device) for name in names)
        layers = self.method().bound_layers(self.experts())
        return sum(each._without_shared()(x, mf.Routes(*routes)).float().cpu() for each in layers)

    def bytes_held(self):
        """By the experts' parameters, and the part of that which calls read."""
        storages = (each.untyped_storage() for each in self.experts().parameters())
        held = {each.data_ptr(): each.nbytes() for each in storages}
        return sum(held.values()), sum(each.nbytes for each in self.experts().get_expert_weights())

    def method(self):
        return self.experts().served

    def plans(self, tokens):
        """One for each of moefuse's layers."""
        experts = self.experts()
        return [layer.plan(tokens, experts.top_k) for layer in self.method().layers]
