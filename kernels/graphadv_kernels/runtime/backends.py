"""Which back end runs an operation, and where its kernel bodies are."""

import importlib
import importlib.util
import os
from functools import cache
from types import ModuleType
from typing import Any

import torch

from graphadv_kernels.runtime.dispatch import materialised

_MODULES = {"cpu": "cpu", "triton": "gpu", "reference": "reference"}
_HAS_TRITON = importlib.util.find_spec("triton") is not None


def resolve_backend(backend: str, device: torch.device) -> str:
    """The back end that `backend` means on `device`; a ValueError if it cannot run there."""
    if backend == "auto":
        if device.type == "cpu":
            return "cpu"
        backend = "triton" if device.type == "cuda" and _HAS_TRITON else "reference"
    if backend not in _MODULES:
        raise ValueError(f"backend must be 'auto', 'cpu', 'triton' or 'reference', not {backend!r}")
    if backend == "cpu" and device.type != "cpu":
        raise ValueError(f"backend 'cpu' cannot run tensors on {device}")
    if backend == "triton":
        if not _HAS_TRITON:
            raise ValueError("backend 'triton' needs the triton package, which is not installed")
        if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
            raise ValueError(f"backend 'triton' needs a GPU, but the tensors are on {device}")
        if not torch.compiler.is_compiling():
            importlib.import_module("graphadv_kernels.runtime.triton_driver").start_driver()
    return backend


class _Bodies:
    """A module of Triton kernels, none of which is to see a tensor without memory. Numba's launcher checks its own."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        function = getattr(self._module, name)

        def call(*arguments: Any, **named: Any) -> Any:
            if named:
                named = {key: materialised(value) for key, value in named.items()}
            return function(*map(materialised, arguments), **named)

        setattr(self, name, call if callable(function) else function)
        return getattr(self, name)


@cache
def bodies(operation: str, backend: str) -> Any:
    """An operation's kernels. Numba and Triton are imported on first use."""
    module = importlib.import_module(f"graphadv_kernels.{operation}.{_MODULES[backend]}")
    return _Bodies(module) if backend == "triton" else module


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type that values of `dtype` are summed in, and that their edge weights have."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def widened(values: torch.Tensor) -> torch.Tensor:
    return values if values.dtype == torch.float32 else values.to(sum_dtype(values.dtype))
