"""Loading a block or building a layer takes little more memory than its packed weights."""

import json
import math
import multiprocessing
import re
import struct
from pathlib import Path

import pytest
import torch

import moefuse as mf
from checkpoint_tools import random_fp8_draft

HIDDEN, INTERMEDIATE, EXPERTS = 1024, 1024, 64
EXPERT_BYTES = 3 * HIDDEN * INTERMEDIATE


def write_checkpoint(folder):
    """The codes are a hole in a sparse file: zeros that take no time to write."""
    config = random_fp8_draft(16, 16, 2).config
    config |= {"hidden_size": HIDDEN, "moe_intermediate_size": INTERMEDIATE, "num_experts": EXPERTS}
    (folder / "config.json").write_text(json.dumps(config))
    scales, codes = [("gate.weight", "F32", [EXPERTS, HIDDEN])], []
    for expert in range(EXPERTS):
        for part in ("gate", "up", "down"):
            name = f"experts.{expert}.{part}_proj.weight"
            shape = [HIDDEN, INTERMEDIATE] if part == "down" else [INTERMEDIATE, HIDDEN]
            scales.append((f"{name}_scale_inv", "F32", [size // 128 for size in shape]))
            codes.append((name, "F8_E4M3", shape))
    header, end = {}, 0
    for name, dtype, shape in scales + codes:
        start, end = end, end + math.prod(shape) * (4 if dtype == "F32" else 1)
        entry = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
        header[f"model.layers.0.mlp.{name}"] = entry
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(folder / "model.safetensors", "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.write(struct.pack("<f", 1.0) * sum(math.prod(shape) for *_, shape in scales))
        file.truncate(8 + len(text) + end)


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1])


def load_on_the_cpu(folder):
    """How far loading raised the peak. The checkpoint's own pages are left out."""
    mf.load_block(random_fp8_draft(128, 128, 2).save(folder / "small"))  # Pages the code in.
    before = resident("VmRSS")
    mf.load_block(folder)
    return resident("VmHWM") - before - (folder / "model.safetensors").stat().st_size


def test_loading_needs_host_memory_for_only_a_few_more_experts(tmp_path):
    """A second copy counts even if it is a mapped file. A new process has a clean peak."""
    write_checkpoint(tmp_path)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        growth = pool.apply(load_on_the_cpu, [tmp_path])
    print(f"{EXPERTS} experts take the room of {growth / EXPERT_BYTES:.1f}")
    assert 0.9 * EXPERTS * EXPERT_BYTES < growth < (EXPERTS + 10) * EXPERT_BYTES


@pytest.mark.gpu
@pytest.mark.parametrize("act_format", ["auto", "bf16"], ids=["read in place", "packed"])
def test_loading_needs_gpu_memory_for_only_a_few_more_experts(tmp_path, act_format):
    write_checkpoint(tmp_path)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    block = mf.load_block(tmp_path, device="cuda", act_format=act_format)
    held = torch.cuda.memory_allocated() - before
    assert held >= block.nbytes >= EXPERTS * EXPERT_BYTES
    assert torch.cuda.max_memory_allocated() - before < held + 3 * EXPERT_BYTES


def build_four_bit_layers():
    """For each format, the bytes of 128 experts and how far building raised the peak."""
    sizes, alive = {}, []  # Nothing is freed, so the peak so far is the present size.
    for format in ("nvfp4", "mxfp4", "mxint4", "int4"):
        one = [mf.quantize(torch.randn(1, rows, 512), format) for rows in (1024, 512)]
        mf.MoE(*one)  # Starts the threads and pages the code in.
        many = []
        for weights in one:
            parts = {name: getattr(weights, name) for name in ("data", "scale", "tensor_scale")}
            for name, part in parts.items():
                if part is not None:
                    copies = part.view(torch.uint8).repeat(128, *[1] * (part.ndim - 1))
                    parts[name] = copies.view(part.dtype)
            many.append(mf.QuantizedTensor(format, **parts))
        before = resident("VmRSS")
        alive += [many, mf.MoE(*many)]
        sizes[format] = (sum(weights.nbytes for weights in many), resident("VmHWM") - before)
    return sizes


def test_packing_many_experts_needs_no_room_beyond_the_packed_copy():
    """A second copy, even of w2 alone, would break the limit. A new process has a clean peak."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        sizes = pool.apply(build_four_bit_layers)
    print(sizes)
    for format, (source, growth) in sizes.items():
        assert 0.9 * source < growth < source + 12e6, format
