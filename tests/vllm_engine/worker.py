"""vLLM's CPU worker, with the stand-in kernels and with ways to look at its experts."""

from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.v1.worker.cpu_worker import CPUWorker

from vllm_engine import cpu_kernels

cpu_kernels.install()


class Worker(CPUWorker):
    def experts(self):
        (found,) = (each for each in self.get_model().modules() if isinstance(each, RoutedExperts))
        return found

    def routed_output(self, expected):
        inputs = (expected[name] for name in ("moe_input", "topk_weights", "topk_ids"))
        return self.experts().forward_modular(*inputs).float()

    def plans(self, tokens):
        """One for each of moefuse's layers."""
        experts = self.experts()
        return [layer.plan(tokens, experts.top_k) for layer in experts.quant_method.layers]
