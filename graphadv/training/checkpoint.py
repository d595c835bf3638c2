"""Keeps a run in a file, so that it can continue bit for bit."""

import hashlib
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from graphadv import storage

if TYPE_CHECKING:
    from graphadv.training.loop import Run

_FREE_TO_CHANGE = ("progress", "callback", "checkpoint")
_WRITING_SHARE = 0.05  # of the run's time; epochs that are quicker than that are not all written


class Checkpoint:
    def __init__(self, run: "Run") -> None:
        self.run, self.due = run, 0.0
        self.path = None if run.settings.checkpoint is None else Path(run.settings.checkpoint)
        self.identity = {} if self.path is None else _identity(run)

    def resume(self) -> None:
        run = self.run
        if self.path is None:
            return
        found = run.ranks.first(self._read)
        if isinstance(found, ValueError):
            raise found
        if found is not None:
            run.network.load_state_dict(found["state"])
            run.optimizer.load_state_dict(found["optimizer"])
            run.history, run.best = found["history"], found["best"]

    def _read(self) -> Any:
        """The stored run, None, or the refusal, which every rank has to raise."""
        assert self.path is not None
        if not self.path.exists():
            return None
        try:
            found = storage.read(self.path, "checkpoint")
        except (ValueError, OSError) as error:
            return ValueError(str(error))
        for name, value in self.identity.items():
            if (stored := found["identity"].get(name, value)) != value:
                detail = f"other {name}" if name in ("data", "architecture") else f"{name}={stored!r}, not {value!r}"
                return ValueError(f"checkpoint {self.path} is from a run with {detail}")
        return found

    def save(self, last: bool) -> None:
        run, start = self.run, time.monotonic()
        if self.path is None or run.ranks.rank > 0 or (start < self.due and not last):
            return
        content = {"identity": self.identity, "history": run.history, "best": run.best}
        content |= {"state": run.network.state_dict(), "optimizer": run.optimizer.state_dict()}
        storage.write(self.path, "checkpoint", content)
        self.due = start + (time.monotonic() - start) / _WRITING_SHARE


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
