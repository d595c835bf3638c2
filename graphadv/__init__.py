"""Adversarial training of graph neural networks on fused kernels."""

import importlib
from typing import TYPE_CHECKING, Any

from graphadv.settings import PAPER

if TYPE_CHECKING:
    from graphadv.adversary.api import Adversary
    from graphadv.attacks.evaluation import evaluate
    from graphadv.storage.result import Result, load
    from graphadv.swap import accelerate
    from graphadv.train import train_fast

__all__ = ["PAPER", "Adversary", "Result", "accelerate", "evaluate", "load", "train_fast"]

# Imported on first use, so that `graphadv --help` does not wait for torch.
_HOMES = {
    "Adversary": "adversary.api",
    "Result": "storage.result",
    "accelerate": "swap",
    "evaluate": "attacks.evaluation",
    "load": "storage.result",
    "train_fast": "train",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'graphadv' has no attribute {name!r}")
    return getattr(importlib.import_module(f"graphadv.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
