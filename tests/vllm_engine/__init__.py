"""The plugin inside a real vLLM engine. `make test-vllm` runs these tests.

They run on the CPU, unless VLLM_TARGET_DEVICE is cuda.
"""

import os

ON_GPU = os.environ.get("VLLM_TARGET_DEVICE") == "cuda"

# vLLM and Triton read these when they are imported, here and in every worker process.
if not ON_GPU:
    os.environ.update(VLLM_TARGET_DEVICE="cpu", CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")
os.environ.update(
    MOEFUSE_VLLM="1",
    VLLM_USE_FLASHINFER_SAMPLER="0",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    VLLM_MLA_DISABLE="1",
    # Nothing leaves the machine.
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    HF_HUB_OFFLINE="1",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_LOOPBACK_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
)
