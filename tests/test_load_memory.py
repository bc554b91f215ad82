"""Loading a block or building a layer takes little more host memory than its packed weights."""

import json
import math
import multiprocessing
import re
import struct
import time
from pathlib import Path

import torch

import moefuse as mf
from checkpoint_tools import random_fp8_draft

# A block of Qwen3-235B-A22B-FP8.
HIDDEN, INTERMEDIATE, EXPERTS = 4096, 1536, 128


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


def load(folder, device):
    mf.load_block(folder, device=device)


def test_peak_host_memory(tmp_path):
    """The whole process counts, Python and torch included. Mapped files do not."""
    write_checkpoint(tmp_path)
    process = multiprocessing.get_context("spawn").Process(target=load, args=(tmp_path, "cpu"))
    process.start()
    status = Path(f"/proc/{process.pid}/status")
    peak = 0
    while process.is_alive():
        if found := re.search(r"RssAnon:\s+(\d+) kB", status.read_text()):
            peak = max(peak, 1024 * int(found[1]))
        time.sleep(0.002)
    packed = 3 * EXPERTS * HIDDEN * INTERMEDIATE
    print(f"packed {packed / 1e9:.2f} GB, peak {peak / 1e9:.2f} GB")
    assert process.exitcode == 0
    assert 0 < peak < packed + 1e9


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1])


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
