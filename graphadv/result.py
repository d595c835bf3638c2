"""What `train_fast` returns, and its file."""

import os
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import nn

from graphadv import storage
from graphadv.models import Blueprint, BuiltIn, build
from graphadv.models.hosted import Hosted
from graphadv.models.network import Network
from graphadv.ranks import is_first


@dataclass(eq=False)
class Result:
    model: Network = field(repr=False)  # in eval mode, with the weights of the best epoch
    metrics: dict[str, float]  # "train", "valid" and "test", where the data has such labels
    metric: str | None  # what those figures are, such as "accuracy"
    best_epoch: int
    history: list[dict[str, float]] = field(repr=False)
    settings: dict[str, Any] = field(repr=False)  # as used, with the defaults filled in
    interrupted: bool = False
    notes: dict[str, Any] = field(default_factory=dict, repr=False)  # plain values, saved along

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file, atomically. Under torchrun, only the first rank writes."""
        if not is_first():
            return
        model = self.model
        content = {name: value for name, value in vars(self).items() if name != "model"}
        content["blueprint"] = asdict(model.plan) if isinstance(model, BuiltIn) else None
        storage.write(path, "result", content | {"state": model.state_dict()})


def load(path: str | os.PathLike[str], model: nn.Module | None = None) -> Result:
    """Read a saved result onto the CPU. No code is stored, so your own module is passed as `model`."""
    content = storage.read(path, "result")
    blueprint, state = content.pop("blueprint"), content.pop("state")
    network: Network
    if blueprint is None and model is not None:
        network = Hosted(model, content["settings"]["undirected"])
    elif blueprint is None:
        kind = content["settings"]["model"]
        raise ValueError(f"{path} holds the weights of your own {kind}; pass one as load(path, model=...)")
    elif model is not None:
        raise ValueError(f"{path} holds a built-in {blueprint['model']!r}, so model must be None")
    else:
        with torch.random.fork_rng(devices=[]):
            network = build(Blueprint(**blueprint)).to(state["center"].dtype)
    if (weight := state.get("probe.weight")) is not None:
        network.probe = nn.utils.skip_init(nn.Linear, *weight.shape[::-1], dtype=weight.dtype).requires_grad_(False)
    expected = network.state_dict()
    for name in expected.keys() | state.keys():  # checked first, so that a refusal changes nothing
        ours, theirs = expected.get(name), state.get(name)
        if ours is None or theirs is None or (not nn.parameter.is_lazy(ours) and ours.shape != theirs.shape):
            raise ValueError(f"model does not match the weights in {path} at {name!r}")
    network.load_state_dict(state)
    return Result(model=network.eval(), **content)
