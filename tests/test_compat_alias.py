"""moefuse.compat.install(), in a process of its own."""

import os
import subprocess
import sys

PROGRAM = """
import importlib.util, sys
import pytest, torch
import moefuse.compat, moefuse.compat.flashinfer, moefuse.compat.aiter

assert "flashinfer" not in sys.modules and "aiter" not in sys.modules
import aiter
assert aiter.is_the_other_one
with pytest.raises(RuntimeError, match="aiter is already imported"):
    moefuse.compat.install()
with pytest.raises(ValueError, match="'triton'"):
    moefuse.compat.install("triton")
assert "flashinfer" not in sys.modules
del sys.modules["aiter"]
moefuse.compat.install("flashinfer")
assert "aiter" not in sys.modules
moefuse.compat.install()
moefuse.compat.install()

import aiter, flashinfer.fused_moe.core
import flashinfer.quantization.fp4_quantization as fp4
from aiter.fused_moe import fused_moe
from aiter.ops.flydsl.moe_common import GateMode
from flashinfer.autotuner import AutoTuner

assert flashinfer is moefuse.compat.flashinfer and fp4.SfLayout is flashinfer.SfLayout
assert aiter.ops.shuffle.shuffle_weight and flashinfer.__version__ == "0.7.8"
x, w1, w2 = (torch.ones(shape).bfloat16() for shape in [(1, 16), (1, 32, 16), (1, 16, 16)])
ids, weights = torch.zeros(1, 1).int(), torch.ones(1, 1)
assert fused_moe(x, w1, w2, weights, ids, gate_mode=GateMode.INTERLEAVE).unique() == 16**3
y = flashinfer.fused_moe.core.cutlass_fused_moe(x, ids, weights, w1, w2, x.dtype, [])[0]
assert y.unique() == 16**3

assert importlib.util.find_spec("flashinfer.fused_moe") and not hasattr(flashinfer, "comm")
assert importlib.util.find_spec("flashinfer.comm") is None
for statement, error, text in [
    ("import flashinfer.comm", ModuleNotFoundError, "flashinfer.comm does not exist here"),
    ("from aiter.ops.triton import x", ModuleNotFoundError, "aiter.ops.triton does not exist"),
    ("from flashinfer import rmsnorm", ImportError, "flashinfer.rmsnorm does not exist here"),
    ("from flashinfer.utils import x", ImportError, "'x' from 'moefuse.compat.flashinfer.utils'"),
    ("flashinfer.fused_moe.mono_moe", AttributeError, "mono_moe does not exist here"),
]:
    with pytest.raises(error, match=text):
        exec(statement)
"""


def test_the_other_libraries_names_resolve_to_ours_once_asked(tmp_path):
    (tmp_path / "aiter.py").write_text("is_the_other_one = True\n")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    command = [sys.executable, "-c", PROGRAM]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
