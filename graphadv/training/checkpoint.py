"""Keeps a run in a file, so that it can continue bit for bit."""

import hashlib
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from graphadv import storage
from graphadv.ranks import Ranks
from graphadv.training.defaults import RECIPE

if TYPE_CHECKING:
    from graphadv.training.loop import Run

_FREE_TO_CHANGE = ("progress", "callback", "checkpoint")
_WRITING_SHARE = 0.05  # of the run's time; epochs that are quicker than that are not all written


class Checkpoint:
    def __init__(self, path: Any, ranks: Ranks) -> None:
        self.path, self.due = None if path is None else Path(path), 0.0
        self.found = None if path is None else _stored(path, ranks)
        self.recipe = RECIPE if self.found is None else self.found["recipe"]  # a run keeps its first defaults
        self.identity: dict[str, Any] = {}

    def resume(self, run: "Run") -> None:
        found, self.found = self.found, None
        if self.path is not None:
            self.identity = _identity(run)
        if found is None:
            return
        for name, value in self.identity.items():
            if (stored := found["identity"].get(name, value)) != value:
                detail = f"other {name}" if name in ("data", "architecture") else f"{name}={stored!r}, not {value!r}"
                raise ValueError(f"checkpoint {self.path} is from a run with {detail}")
        run.network.load_state_dict(found["state"])
        run.optimizer.load_state_dict(found["optimizer"])
        values, run.average.updates = found["average"]
        run.average.values = [value.to(run.feed.device) for value in values]
        run.history, run.best = found["history"], found["best"]

    def save(self, run: "Run", last: bool) -> None:
        start = time.monotonic()
        if self.path is None or run.ranks.rank > 0 or (start < self.due and not last):
            return
        content: dict[str, Any] = {
            "identity": self.identity,
            "history": run.history,
            "best": run.best,
            "recipe": self.recipe,
            "average": (run.average.values, run.average.updates),
            "state": run.network.state_dict(),
            "optimizer": run.optimizer.state_dict(),
        }
        storage.write(self.path, "checkpoint", content)
        self.due = start + (time.monotonic() - start) / _WRITING_SHARE


def _stored(path: Any, ranks: Ranks) -> Any:
    """The run in the file, or None. One rank reads it, and every rank has to raise its refusal."""

    def read() -> Any:
        try:
            return storage.read(path, "checkpoint") if Path(path).exists() else None
        except (ValueError, OSError) as error:
            return ValueError(str(error))

    found = ranks.first(read)
    if isinstance(found, ValueError):
        raise found
    return found


def _identity(run: "Run") -> dict[str, Any]:
    problem, settings = run.feed.problem, run.settings.describe()
    tensors = [*vars(problem).values(), *problem.split.values(), run.settings.eps]
    shapes = [(name, tuple(tensor.shape)) for name, tensor in run.network.named_parameters()]
    return {
        "data": _digest([tensor for tensor in tensors if isinstance(tensor, Tensor)]),
        **{name: value for name, value in settings.items() if name not in _FREE_TO_CHANGE},
        "optimizer": type(run.optimizer).__name__,
        "architecture": repr(shapes),
        "ranks": run.ranks.size,
    }


def _digest(tensors: list[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(repr((tuple(tensor.shape), tensor.dtype)).encode())
        sparse = None if tensor.layout == torch.strided else tensor.to_sparse_coo().coalesce()
        for part in (tensor,) if sparse is None else (sparse.indices(), sparse.values()):
            digest.update(part.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
