"""OpenAI's triton_kernels, as vLLM ships it: a gathering GEMM with the activation fused in."""

import importlib
import importlib.util
import sys
from functools import partial
from importlib import metadata
from typing import Any

import torch
import torch.nn.functional as F
from triton import next_power_of_2

from moefuse.bench._peers import Adapter, Forward, kernels
from moefuse.bench._peers.steps import Steps, interleave_halves, plain
from moefuse.bench._problem import Batch, Call, Problem


def _import(name: str) -> Any:
    """It imports itself as `triton_kernels`, a name that on PyPI belongs to another project."""
    if "triton_kernels" not in sys.modules:
        path = metadata.distribution("vllm").locate_file(
            "vllm/third_party/triton_kernels/__init__.py"
        )
        spec = importlib.util.spec_from_file_location("triton_kernels", str(path))
        assert spec is not None
        sys.modules["triton_kernels"] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"triton_kernels.{name}")


ogs = _import("matmul_ogs")
flags = _import("matmul_ogs_details.opt_flags")
routing = _import("routing")
tensors = _import("tensor")
layouts = _import("tensor_details.layout")


def _operands(weights: Any, interleave: bool, warps: tuple[int, ...]) -> dict[int, tuple[Any, Any]]:
    """The matrix and its PrecisionConfig, for each number of warps that scales are laid out for."""
    order = interleave_halves if interleave else torch.Tensor.contiguous
    if isinstance(weights, torch.Tensor):
        return dict.fromkeys(warps, (order(weights).mT, ogs.PrecisionConfig()))
    codes = tensors.wrap_torch_tensor(order(plain(weights).view(torch.uint8)).mT, dtype=tensors.FP4)
    layout, options = layouts.make_default_matmul_mxfp4_w_layout(mx_axis=1)
    matrix = tensors.convert_layout(codes, layout, **options)
    # The kernel reads the scales of a whole K tile, even past the last column.
    scale = order(weights.scale.view(torch.uint8))
    scale = tensors.wrap_torch_tensor(F.pad(scale, (0, -scale.shape[-1] % 8)).mT)
    operands = {}
    for count in warps:
        layout, options = layouts.make_default_matmul_mxfp4_w_scale_layout(
            mx_axis=1, num_warps=count
        )
        swizzled = tensors.convert_layout(scale, layout, **options)
        operands[count] = matrix, ogs.PrecisionConfig(weight_scale=swizzled)
    return operands


class Peer(Adapter):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        gated = problem.case.workload.gated
        epilogue = kernels.interleaved_swiglu if gated else kernels.squared_relu
        self._activation = ogs.FusedActivation(
            ogs.FnSpecs(epilogue.__name__, epilogue, ()), (), 1 + gated
        )
        self._copies = [
            (_operands(weights.w1, gated, (4, 8)), _operands(weights.w2, False, (4, 8)))
            for weights in problem.copies
        ]

    def _forward(
        self, steps: Steps, warps: int, constraints: dict[str, Any], call: Call
    ) -> torch.Tensor:
        flags.reset_opt_flags_constraints()
        flags.update_opt_flags_constraints(constraints)
        workload, tile = self.problem.case.workload, constraints["block_m"]
        (w1, precision1), (w2, precision2) = (matrix[warps] for matrix in self._copies[call.copy])
        order = steps.sort(call, tile, padded=False)
        tiles = routing.ExptData(
            order.counts, order.starts, {tile: order.tile_total}, {tile: order.packed_tiles}
        )
        routes = routing.RoutingData(
            None, order.counts, workload.local_experts, workload.top_k, tiles
        )
        gather = routing.GatherIndx(order.pair_of_row, order.row_of_pair)
        h = ogs.matmul_ogs(
            call.x,
            w1,
            None,
            routes,
            gather,
            precision_config=precision1,
            fused_activation=self._activation,
        )
        y = ogs.matmul_ogs(h, w2, None, routes, precision_config=precision2)
        return steps.combine(call, y, order, by_row=True)

    def settings(self, batch: Batch) -> dict[str, Forward]:
        steps = Steps(batch)
        # With room for the experts that get more rows than the mean.
        tile = min(128, max(16, next_power_of_2(int(1.4 * steps.rows_per_expert))))
        few_tiles = batch.active_experts <= 32 and tile == 16
        choices: list[tuple[int, dict[str, Any]]]
        if self.problem.case.format == "bf16":
            choices = [(8, {"is_persistent": value}) for value in {False, tile > 16}]
        elif few_tiles:
            choices = [(4, {}), (4, {"split_k": 1, "block_k": 256})]
        else:
            choices = [(4, {"split_k": 1}), (8, {"split_k": 1})]
        if tile == 128 and steps.rows_per_expert <= 192:
            choices.append((choices[-1][0], {**choices[-1][1], "block_m": 64}))
        settings: dict[str, Forward] = {}
        for warps, extra in choices:
            constraints = {"block_m": tile} | extra
            words = [f"{key} {value}" for key, value in constraints.items()]
            words += [f"warps {warps}"] * (self.problem.case.format != "bf16")
            settings[", ".join(words)] = partial(self._forward, steps, warps, constraints)
        return settings
