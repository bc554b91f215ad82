"""Fixtures that run a test on every device or back end, and that supply checkpoints and vectors.

`-m gpu` selects the GPU cases and `-m "not gpu"` the rest.
"""

import os
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import moefuse as mf
from samples import Samples, WrittenSamples

VECTORS = Path(os.environ.get("MOEFUSE_VECTORS", Path(__file__).parents[2] / "shared" / "vectors"))
GPU_BACKENDS = ["hopper", "portable"]


class Backend(NamedTuple):
    name: str
    device: torch.device


def on_gpu(value):
    return pytest.param(value, marks=pytest.mark.gpu)


def skip_unless_required(variable, reason):
    if os.environ.get(variable):
        pytest.fail(reason)
    pytest.skip(reason)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (torch.cuda.is_available() and mf.built_with_cuda()):
        skip_unless_required("MOEFUSE_REQUIRE_GPU", "needs a GPU and a build with CUDA")


@pytest.fixture(params=["cpu", on_gpu("cuda")])
def device(request):
    return torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")


def find_backend(name):
    device = torch.device("cuda", 0) if name in GPU_BACKENDS else torch.device("cpu")
    if name not in mf.backends(device):
        pytest.skip(f"this GPU cannot run the {name} back end")
    return Backend(name, device)


@pytest.fixture(params=[*mf.backends("cpu"), *map(on_gpu, GPU_BACKENDS)])
def backend(request):
    """Pass `backend=backend.name` to a layer whose weights are on `backend.device`."""
    return find_backend(request.param)


@pytest.fixture(params=[on_gpu(name) for name in GPU_BACKENDS])
def gpu_backend(request):
    return find_backend(request.param)


@pytest.fixture
def hopper():
    return find_backend("hopper")


@pytest.fixture(scope="session")
def vectors():
    """The folder that holds flashinfer/ and checkpoints/."""
    if not VECTORS.is_dir():
        reason = f"no test vectors in {VECTORS}; set MOEFUSE_VECTORS"
        skip_unless_required("MOEFUSE_REQUIRE_VECTORS", reason)
    return VECTORS


@pytest.fixture
def samples(request, tmp_path_factory):
    """Tiny checkpoints by name, each written once. `every_sample` adds the outside ones."""
    if getattr(request, "param", None) == "outside":
        return Samples(request.getfixturevalue("vectors") / "checkpoints")
    return WrittenSamples(tmp_path_factory.getbasetemp() / "samples")
