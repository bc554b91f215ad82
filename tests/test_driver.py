"""What the library asks of the NVIDIA driver, and says about it."""

import ctypes
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import moefuse as mf
from layers import random_input, random_layer, same_bits

OLD_DRIVER = 'extern "C" int cuDriverGetVersion(int* version) { *version = 12040; return 0; }'


def test_info_says_why_there_is_no_gpu(tmp_path):
    compile = ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(compile, input=OLD_DRIVER, text=True, check=True)
    paths = {"LD_LIBRARY_PATH": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "moefuse", "info"]
    cwd = Path(mf.__file__).parents[1]
    text = subprocess.check_output(command, env=os.environ | paths, text=True, cwd=cwd)
    reason = "too old: it supports CUDA 12.4" if mf.built_with_cuda() else "for the CPU only"
    assert "No GPU: " in text and reason in text


def test_a_thread_without_a_context_is_left_without_one(gpu_backend):
    """Putting back "device 0" in its place is what creates a context on GPU 0."""
    driver = ctypes.CDLL("libcuda.so.1")
    layer = mf.MoE(**random_layer(gpu_backend, "mxfp4"))
    x, routes = random_input(layer, 9)
    expected = layer(x, routes)
    out, workspace = x.clone(), x.new_empty(layer.workspace_size(9)).byte()

    def work():
        layer(x, routes, out=out, workspace=workspace)
        context = ctypes.c_void_p()
        assert driver.cuCtxGetCurrent(ctypes.byref(context)) == 0
        return context.value

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result() is None
    assert same_bits(out, expected)
