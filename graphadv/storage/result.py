"""What `train_fast` returns, and its file."""

import os
from dataclasses import asdict, dataclass, field, fields
from typing import Any

import torch
from torch import nn

from graphadv.data.dataset import Dataset
from graphadv.nn.base import Model
from graphadv.nn.wrapper import Wrapper
from graphadv.registry import MODELS, part
from graphadv.storage import archive
from graphadv.training.ranks import is_first


@dataclass(eq=False)
class Result:
    model: Model = field(repr=False)  # in eval mode, with the weights of the best epoch
    metrics: dict[str, float]  # "train", "valid" and "test", where the data has such labels
    metric: str | None  # what those figures are, such as "accuracy"
    best_epoch: int
    history: list[dict[str, float]] = field(repr=False)
    settings: dict[str, Any] = field(repr=False)  # as used, with the defaults filled in
    interrupted: bool = False
    notes: dict[str, Any] = field(default_factory=dict, repr=False)  # plain values, saved along

    @property
    def split(self) -> dict[str, torch.Tensor] | None:
        """The ids under "train", "valid" and "test". None for a file of format 3 or earlier."""
        return self.model.record["split"]

    @property
    def classes(self) -> list[int] | None:
        """The label in `y` that each column of the output stands for, if the labels are classes."""
        return self.model.record["classes"]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file, atomically. Under torchrun, only the first rank writes."""
        if not is_first():
            return
        model = self.model
        content = {entry.name: getattr(self, entry.name) for entry in fields(self)[1:]}
        content["config"] = asdict(model.config) if model.built_in else None
        archive.write(path, "result", content | {"record": model.record, "state": model.state_dict()})


def record_of(dataset: Dataset, settings: dict[str, Any]) -> dict[str, Any]:
    """What a model has to know of its training to be scored on the same nodes again."""
    record = {name: settings[name] for name in ("task", "metric", "fold", "seed", "undirected", "inductive")}
    record |= {name: getattr(dataset, name) for name in ("split", "classes", "fingerprints")}
    return record | {"attr_is_weight": dataset.attr_is_weight}


def load(path: str | os.PathLike[str], model: nn.Module | None = None) -> Result:
    """Read a saved result onto the CPU. No code is stored, so your own module is passed as `model`."""
    content = archive.read(path, "result")
    config, state = content.pop("config"), content.pop("state")
    settings = content["settings"]
    if config is None and model is None:
        raise ValueError(f"{path} holds the weights of your own {settings['model']}; pass one as load(path, model=...)")
    if config is not None and model is not None:
        raise ValueError(f"{path} holds a built-in {config['model']!r}, so model must be None")
    if model is not None:
        built: Model = Wrapper(model, settings["undirected"])
    else:
        with torch.random.fork_rng(devices=[]):
            kind = part(MODELS[config["model"]])
            built = kind(kind.config_type(**config)).to(state["center"].dtype)
    if (weight := state.get("probe.weight")) is not None:
        like = {"dtype": weight.dtype, "device": next(built.parameters()).device}
        built.probe = nn.utils.skip_init(nn.Linear, *weight.shape[::-1], **like).requires_grad_(False)
    expected = built.state_dict()
    for name in expected.keys() | state.keys():  # checked first, so that a refusal changes nothing
        ours, theirs = expected.get(name), state.get(name)
        if ours is None or theirs is None or (not nn.parameter.is_lazy(ours) and ours.shape != theirs.shape):
            raise ValueError(f"model does not match the weights in {path} at {name!r}")
    built.load_state_dict(state)
    built.record = content.pop("record")
    return Result(model=built.eval(), **content)
