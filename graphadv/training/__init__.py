"""`train_fast`: from the user's data and settings to a trained model."""

import inspect
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

import torch

from graphadv import ranks
from graphadv.data.problem import read
from graphadv.result import Result
from graphadv.settings import Settings
from graphadv.training.checkpoint import Checkpoint
from graphadv.training.defaults import resolve
from graphadv.training.loop import Run
from graphadv.training.setup import make_feed, make_network


def train_fast(data: Any, *, split: Any = None, **settings: Any) -> Result:
    """Train a GNN with an adversary on its edge weights, and keep the epoch that validates best.

    `data` is a PyG `Data` for node tasks, or a data set of graphs, or a dict of data sets or
    loaders under "train", "valid" and "test". `split` is a dict of ids or masks under those keys;
    without it the data's own masks are used, or else a seeded split is drawn. The settings are
    those of `graphadv.settings.Settings`. The data and the caller's random state are not changed.
    """
    if hasattr(data, "collate_fn") and hasattr(data, "data"):  # a PyG loader of one graph's nodes
        data, settings = data.data, settings | {"loader": data}
    given = Settings.of(settings)
    with own_random_state(_device(given.device), given.seed), torch.inference_mode(False), torch.enable_grad():
        return prepare(data, split, given).train()


def prepare(data: Any, split: Any, given: Settings) -> Run:
    """Check everything and set the run up. Nothing is trained yet."""
    device = _device(given.device)
    world = ranks.join(device)
    problem = read(data, split, given)
    checkpoint = Checkpoint(given.checkpoint, world)
    used = resolve(given, problem, device, world, checkpoint.recipe)
    return Run(make_feed(problem, make_network(problem, used, checkpoint.recipe), used, world), checkpoint)


def _device(given: Any) -> torch.device:
    if given is None:
        given = (
            f"cuda:{os.environ.get('LOCAL_RANK', torch.cuda.current_device())}" if torch.cuda.is_available() else "cpu"
        )
    try:
        return torch.empty(0, device=given).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"device {given!r} cannot be used: {error}") from None


@contextmanager
def own_random_state(device: torch.device, seed: int) -> Iterator[None]:
    """Seeds torch for the block, and gives the caller's state back afterwards."""
    gpu = device.type == "cuda"
    with torch.random.fork_rng(devices=[device] if gpu else []), torch.cuda.device(device if gpu else -1):
        torch.default_generator.manual_seed(seed)
        if gpu:
            torch.cuda.manual_seed(seed)
        yield


_own = list(inspect.signature(train_fast).parameters.values())[:-1]
train_fast.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    _own + [inspect.Parameter(f.name, inspect.Parameter.KEYWORD_ONLY, default=f.default) for f in fields(Settings)]
)
