"""`moefuse info`."""

import argparse

import torch
from rich import box
from rich.console import Console
from rich.table import Table

import moefuse as mf
from moefuse._native import lib
from moefuse._plain import ACT_FORMATS
from moefuse._quantized import weight_format

# The row length at which a format's size is shown, where its scales make that matter.
_COLUMNS = 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def _describe(info: mf.DeviceInfo) -> str:
    if info.device.type == "cpu":
        return f"{info.name}, {torch.get_num_threads()} threads"
    memory = info.memory_bytes / 2**30
    return (
        f"{info.name}, sm_{info.compute_capability}, {info.multiprocessors} SMs, {memory:.0f} GiB"
    )


def run(args: argparse.Namespace) -> int:
    cuda = "with" if mf.built_with_cuda() else "without"
    print(f"moefuse {mf.__version__}, built {cuda} CUDA; torch {torch.__version__}")
    if reason := lib.missing_gpu_reason():
        print(f"No GPU: {reason}")
    if reason := lib.missing_amx_reason():
        print(f"No AMX: {reason}")
    devices = Table("Device", "Name", "Back ends, the default first", box=box.SIMPLE_HEAD)
    for info in mf.devices():
        devices.add_row(str(info.device), _describe(info), ", ".join(mf.backends(info.device)))
    formats = Table("Weight format", "Bits a weight", "Activation formats", box=box.SIMPLE_HEAD)
    for name in dict.fromkeys(weight_format(str(name)) for name in lib.format_bits()):
        bits = 8 * mf.bytes_per_element(name, _COLUMNS)
        paired = (act for act in [*ACT_FORMATS, "adaptive"] if mf.is_supported(name, act))
        formats.add_row(name, f"{bits:.4g}", ", ".join(paired))
    Console(markup=False, highlight=False).print(devices, formats)
    return 0
