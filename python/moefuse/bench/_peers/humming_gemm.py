"""Humming's mixed-precision GEMMs, gathering their rows ("indexed") or given them sorted."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any
from unittest import mock

import torch
from humming import tune
from humming.kernel.humming import HummingKernel
from humming.layer import HummingLayer
from humming.tune.sm90_h20 import Sm90H20Heuristics

from moefuse.bench._peers import Adapter, Forward
from moefuse.bench._peers.steps import Encoded, Sorted, Steps
from moefuse.bench._problem import Batch, Call, Problem

_E2M1, _E4M3 = "float4e2m1", "float8e4m3"
_WEIGHTS: dict[str, dict[str, Any]] = {
    "mxfp4": {"dtype": _E2M1, "group_size": 32, "scale_dtype": "float8e8m0"},
    "nvfp4": {"dtype": _E2M1, "group_size": 16, "scale_dtype": _E4M3, "scale_2_type": "tensor"},
    "mxint4": {"dtype": "uint4"},
    "int4": {"dtype": "uint4"},
    "fp8_block": {"dtype": _E4M3, "group_size": 128, "group_size_n": 128},
    "fp8_tensor": {"dtype": _E4M3, "scale_type": "tensor", "scale_dtype": "float32"},
}
_INPUTS: dict[str, dict[str, Any]] = {
    "bf16": {},
    "fp8_block": {"dtype": _E4M3, "group_size": 128},
    "fp8_tensor": {"dtype": _E4M3, "quant_mode": "static_tensor"},
}
_INDEXED, _GROUPED = "indexed", "grouped_contiguous"
Tuning = dict[str, Any]


def _layer(weights: Any, act_format: str, rows: int, columns: int) -> HummingLayer:
    config, codes = dict(_WEIGHTS[weights.format]), weights.data.view(torch.uint8)
    if config["dtype"] == "uint4":
        config["group_size"] = columns // weights.scale.shape[-1]
        codes = codes ^ 0x88  # Two's complement to offset binary.
    with codes.device:
        layer = HummingLayer(
            rows, columns, config, dict(_INPUTS[act_format]), pad_n_to_multiple=256,
            pad_k_to_multiple=128, num_experts=len(codes), torch_dtype=torch.bfloat16,
        )  # fmt: skip
    scales = [scale for scale in (weights.scale, weights.tensor_scale) if scale is not None]
    for name, source in zip(
        ("weight", "weight_scale", "weight_scale_2"), (codes, *scales), strict=False
    ):
        target = getattr(layer, name)
        target.data = source.view(target.dtype).view(target.shape)
    layer.transform()
    return layer


def _tuning(layer: HummingLayer, rows: int, gemm_type: str, h20: bool) -> Tuning:
    """What its heuristics choose. Those for the H20 are at times faster on other Hoppers too."""
    tune._get_heuristics_config.cache_clear()
    with mock.patch.dict(tune.heuristics_map, {90: Sm90H20Heuristics} if h20 else {}):
        return dict(tune.get_heuristics_config(layer.humming_config, rows, gemm_type=gemm_type))


class Peer(Adapter):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        workload, act_format = problem.case.workload, problem.case.act_format
        self._copies = [
            (
                _layer(weights.w1, act_format, workload.w1_rows, workload.hidden),
                _layer(weights.w2, act_format, workload.hidden, workload.intermediate),
            )
            for weights in problem.copies
        ]

    def _forward(
        self, steps: Steps, gemm_type: str, tunings: list[Tuning], call: Call
    ) -> torch.Tensor:
        indexed = gemm_type == _INDEXED

        def gemm(index: int, rows: Encoded, order: Sorted, top_k: int) -> torch.Tensor:
            layout: dict[str, Any] = {"expert_layout": order.starts}
            if indexed:
                layout = {
                    "sorted_ids": order.pair_of_row,
                    "expert_ids": order.expert_of_tile,
                    "num_tokens_padded": order.starts[-1:],
                    "top_k": top_k,
                }
            return self._copies[call.copy][index](
                rows.values,
                input_scale=rows.scale,
                compute_config={"gemm_type": gemm_type},
                tuning_config=tunings[index],
                **layout,
            )

        tiles = [tuning["block_shape"][0] if indexed else 256 for tuning in tunings]
        order = steps.sort(call, tiles[0], padded=indexed)
        z = gemm(
            0,
            steps.stage(call, None if indexed else order),
            order,
            self.problem.case.workload.top_k,
        )
        h = steps.activate(z, order, by_row=not indexed)
        if tiles[1] != tiles[0]:
            order = steps.sort(call, tiles[1])
        return steps.combine(call, gemm(1, h, order, 1), order, by_row=not indexed)

    def _compile(self, gemm_type: str, layer: HummingLayer, tuning: Tuning) -> None:
        configs = (
            layer.humming_config.to_str(),
            json.dumps({"gemm_type": gemm_type}),
            json.dumps(tuning),
        )
        with torch.cuda.device(self.problem.device):
            HummingKernel.prepare_kernels(*configs)

    def settings(self, batch: Batch) -> dict[str, Forward]:
        steps, rows = Steps(batch), max(1, round(batch.local_pairs))
        choices = [(_INDEXED, False)]
        if batch.tokens <= 512 and torch.cuda.get_device_capability() == (9, 0):
            choices.append((_INDEXED, True))
        if batch.tokens >= 512:
            choices.append((_GROUPED, False))
        settings: dict[str, Forward] = {}
        # It compiles in child processes, so threads compile side by side. A kernel that fails here
        # fails again, and is reported, when its setting runs.
        with ThreadPoolExecutor(2 * len(choices)) as threads:
            for gemm_type, h20 in choices:
                tunings = [
                    _tuning(layer, rows, gemm_type, h20) | {"use_pdl": steps.pdl}
                    for layer in self._copies[0]
                ]
                for layer, tuning in zip(self._copies[0], tunings, strict=True):
                    threads.submit(self._compile, gemm_type, layer, tuning)
                name = gemm_type + ", H20 heuristics" * h20
                settings[name] = partial(self._forward, steps, gemm_type, tunings)
        return settings
