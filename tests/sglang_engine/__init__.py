"""The plugin inside a real SGLang engine. `make test-sglang` runs these tests on the CPU.

With MOEFUSE_REQUIRE_GPU=1 they run on a GPU.
"""

import os
import sys
from pathlib import Path

ON_GPU = bool(os.environ.get("MOEFUSE_REQUIRE_GPU"))
DEVICE = "cuda" if ON_GPU else "cpu"

# SGLang reads these when it is imported, here and in each of its processes.
os.environ.update(
    MOEFUSE_SGLANG="1",
    SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND="python",
    SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK="1",
    SGLANG_FORCE_FUSED_OP_BACKEND="torch",
    TORCHDYNAMO_DISABLE="1",
    SGLANG_EXPERT_LOCATION_UPDATER_LOG_INPUT="1",
    # Nothing leaves the machine.
    HF_HUB_OFFLINE="1",
    SGLANG_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    NCCL_SOCKET_IFNAME="lo",
)
if not ON_GPU:
    os.environ.update(SGLANG_USE_CPU_ENGINE="1", CUDA_VISIBLE_DEVICES="")
    # For two ranks. SGLang would use any NCCL that it can load.
    os.environ.update(SGLANG_CPU_OMP_THREADS_BIND="0|0", SGLANG_NCCL_SO_PATH=os.devnull)
sys.path.insert(0, str(Path(__file__).with_name("stand_ins")))
os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
