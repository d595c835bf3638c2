"""Keeps a run in a file, so that it can continue bit for bit."""

import tempfile
import time
import warnings
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from graphadv.data.dataset import Dataset, digest
from graphadv.nn.base import Model
from graphadv.settings import Settings
from graphadv.storage import archive
from graphadv.training.average import Average
from graphadv.training.ranks import Ranks

_FREE_TO_CHANGE = ("progress", "callback", "checkpoint", "optimizer")  # the last is known by its type instead
_WRITING_SHARE = 0.05  # of the run's time; epochs that are quicker than that are not all written


class Checkpoint:
    """A stored run goes on with the defaults that it began with. Anything else that differs is refused."""

    def __init__(self, given: Settings, dataset: Dataset, ranks: Ranks) -> None:
        self.path, self.ranks, self.due = None if given.checkpoint is None else Path(given.checkpoint), ranks, 0.0
        self.identity: dict[str, Any] = {}
        self.defaulted = [name for name, value in given.describe().items() if value in (None, "auto")]
        self.found, self.settings = None, given
        if (path := self.path) is not None:
            self.found = ranks.first(lambda: _stored(path))
            stored = (getattr(dataset, entry.name) for entry in fields(dataset))
            self._identify(data=digest(*stored, *dataset.split.values(), given.eps), ranks=ranks.size)
        if self.found is not None:
            names = set(self.defaulted) & set(self.found["defaulted"])
            self.settings = replace(
                given, **{name: self.found["identity"][name] for name in names - {*_FREE_TO_CHANGE}}
            )

    def config(self, settings: Settings) -> dict[str, Any]:
        """What the stored run fixes of a model with these settings."""
        self._identify(**{name: value for name, value in settings.describe().items() if name not in _FREE_TO_CHANGE})
        return (self.found and self.found["config"]) or {}

    def resume(self, model: Model, average: Average, optimizer: Optimizer) -> tuple[list[Any], dict[str, Any]]:
        """Restores these three, and returns the history and the best epoch."""
        shapes = [(name, tuple(tensor.shape)) for name, tensor in model.named_parameters()]
        self._identify(optimizer=type(optimizer).__name__, architecture=repr(shapes))
        self._identify(**{f"model.{name}": value for name, value in model.description().items()})
        found, self.found = self.found, None
        if found is None:
            return [], {}
        for each in (model, average.model):
            each.load_state_dict(found["state"])
        optimizer.load_state_dict(found["optimizer"])
        values, average.updates = found["average"]
        with torch.no_grad():
            for own, value in zip(average.values, values, strict=True):
                own.copy_(value)
        return found["history"], found["best"]

    def save(self, model: Model, average: Average, optimizer: Optimizer, history: list[Any], best: Any) -> None:
        start = time.monotonic()
        if self.path is None or self.ranks.rank > 0 or (start < self.due and len(history) < self.identity["epochs"]):
            return
        content = {"identity": self.identity, "defaulted": self.defaulted, "history": history, "best": best}
        content |= {"config": asdict(model.config) if model.built_in else None, "state": model.state_dict()}
        content |= {"average": (average.values, average.updates), "optimizer": optimizer.state_dict()}
        try:
            archive.write(self.path, "checkpoint", content)
        except OSError as error:
            warnings.warn(f"checkpoint {self.path} could not be written, and training goes on: {error}", stacklevel=2)
        self.due = start + (time.monotonic() - start) / _WRITING_SHARE

    def _identify(self, **facts: Any) -> None:
        self.identity |= facts
        for name, value in facts.items():
            if self.found and (stored := self.found["identity"].get(name, value)) != value:
                detail = f"other {name}" if name in ("data", "architecture") else f"{name}={stored!r}, not {value!r}"
                raise ValueError(f"checkpoint {self.path} is from a run with {detail}")


def _stored(path: Path) -> Any:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
        return archive.read(path, "checkpoint") if path.exists() else None
    except OSError as error:
        raise ValueError(f"checkpoint {path} cannot be used: {error}") from None
