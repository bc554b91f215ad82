"""Calls from other threads than the main one."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import torch

import moefuse as mf

# Prints how many threads each call starts when it is the first thing that a thread does.
COUNT_THREADS = """
import os, threading, torch, moefuse as mf

def running():
    return set(os.listdir("/proc/self/task"))

def count(call):
    before = running()
    call()
    print(len(running() - before))

torch.set_num_threads(1)
w = torch.ones(4, 256, 256).bfloat16()
x, logits = torch.ones(512, 256).bfloat16(), torch.ones(512, 4)
router = mf.Router("softmax", 2)
layer, codes = mf.MoE(w, w, activation="relu", router=router), mf.quantize(w, "mxfp4")
calls = [
    lambda: layer(x, logits),
    lambda: router(logits),
    lambda: mf.MoE(w, w, activation="relu"),
    lambda: layer.load_weights(w, w),
    lambda: layer.tune([1]),
    lambda: mf.quantize(w, "mxfp4"),
    lambda: mf.quantize_activations(x, "mxfp8"),
    codes.dequantize,
]
for threads in (1, 2):
    torch.set_num_threads(threads)
    for call in calls:
        thread = threading.Thread(target=count, args=(call,))
        thread.start()
        thread.join()
        layer = mf.MoE(w, w, activation="relu", router=router)
"""


def test_a_new_thread_follows_set_num_threads():
    environment = os.environ | {"OMP_NUM_THREADS": "5", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", COUNT_THREADS]
    printed = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert printed.stdout.split() == ["0"] * 8 + ["1"] * 8, printed.stderr


def test_threads_share_a_layer(backend):
    torch.manual_seed(0)
    w = torch.randn(4, 64, 64, device=backend.device).bfloat16() / 8
    layer = mf.MoE(w, w, activation="relu", router=mf.Router("softmax", 2), backend=backend.name)
    batches = [
        (torch.randn(tokens, 64, device=w.device), torch.randn(tokens, 4, device=w.device))
        for tokens in range(1, 65)
    ]
    expected = [layer(*batch) for batch in batches]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(lambda batch: layer(*batch), batches), expected))
