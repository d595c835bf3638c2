import importlib.util
import os
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

GPU = torch.cuda.is_available()
if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"
sys.modules["outdated"] = None  # importing ogb would otherwise look for a newer version online


class Target(NamedTuple):
    backend: str
    device: str


def _target(backend):
    if backend == "triton" and importlib.util.find_spec("triton") is None:
        pytest.skip("Triton is not installed")
    return Target(backend, "cuda" if GPU and backend == "triton" else "cpu")


@pytest.fixture(params=["cpu", "triton", "reference"])
def target(request):
    """Each back end, with the device that it runs on here."""
    return _target(request.param)


@pytest.fixture(params=["cpu", "triton"])
def fused(request):
    return _target(request.param)


@pytest.fixture(params=["triton"])
def triton_target(request):
    return _target(request.param)


@pytest.fixture(autouse=True)
def seeded_and_poisoned(request):
    """For the kernels, fresh tensors are filled with NaN, so that an output that is never written shows.

    That takes torch's deterministic mode. Everything else runs as it does for users, without it.
    """
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(request.path.parent.name == "kernels", warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def data_root():
    root = os.environ.get("GRAPHADV_DATA", "")
    if not root or not Path(root).is_dir():
        pytest.skip("set GRAPHADV_DATA to the folder of real graphs")
    return Path(root)
