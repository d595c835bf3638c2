"""Short plain runs that let validation decide what the data's shape cannot: the model, and the edges' directions."""

import math
import sys
import warnings
from collections.abc import Callable, Sized
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from graphadv.data.dataset import Dataset
from graphadv.loaders.base import pick
from graphadv.presets import RACE, resolve, traits
from graphadv.settings import Settings
from graphadv.tasks.metrics import LOWER_IS_BETTER
from graphadv.training.devices import own_random_state
from graphadv.training.ranks import Ranks
from graphadv_kernels.runtime.noise import pair_bits

if TYPE_CHECKING:
    from graphadv.train import Trainer

UPDATES = 50  # of each trial. A run of under twice as many has no time for trials.
_RESAMPLES = 50


def race(given: Settings, dataset: Dataset, ranks: Ranks, trainer: Callable[[Settings], "Trainer"]) -> Settings:
    """The resolved settings: a knockout over the rows of `RACE` that `given` leaves open.

    Both sides of a row first settle the rows before it, so each model gets the directions that suit it.
    """
    first = resolve(given, dataset, ranks)
    epochs = math.ceil(UPDATES / _steps(first, dataset))
    if given.model != "auto" or 2 * epochs > first.epochs or not len(dataset.labelled("valid")):
        return first

    def entered(changes: dict[str, Any]) -> Settings | None:
        try:
            with warnings.catch_warnings(action="ignore"):  # of mini-batches, which has been said
                settings = resolve(replace(given, **changes), dataset, ranks) if changes else first
        except ValueError:  # it does not fit in memory, or not with a setting that was given
            return None
        return settings if settings.batch_size == first.batch_size else None

    @cache
    def trial(settings: Settings) -> Tensor | None:
        plain = replace(settings, lam=0.0, epochs=epochs, schedule="constant", checkpoint=None)
        with suppress(ValueError, FloatingPointError), own_random_state(settings.device, settings.seed):
            return trainer(plain).trial()
        return None

    def winner(changes: dict[str, Any], rows: list[tuple[dict[str, Any], float]]) -> Settings | None:
        if not rows:
            return entered(changes)
        *earlier, (change, errors) = rows
        holder, challenger = winner(changes, earlier), winner(changes | change, earlier)
        if holder is None or challenger is None:
            return holder or challenger
        if (new := trial(challenger)) is None or (old := trial(holder)) is None:
            return holder if new is None else challenger
        scores, wins = ranks.first(partial(_compare, old, new, dataset, errors))
        if given.progress and ranks.rank == 0:
            named = ", ".join(f"{name}={value!r}" for name, value in change.items())
            figures = f"{first.metric} {scores[1]:.3f} against {scores[0]:.3f} on validation"
            among = "" if "model" in change else f" for {holder.model!r}"
            print(f"{named} is {'chosen' if wins else 'not chosen'}{among}: {figures}", file=sys.stderr)
        return challenger if wins else holder

    found = traits(dataset, first) | ({"one-way edges"} if _one_way(dataset.edge_index) else set())
    rows = [
        (change, errors)
        for when, change, errors in RACE
        if set(when.split(", ")) <= found and all(getattr(given, name) in (None, "auto") for name in change)
    ]
    return winner({}, rows) or first


def _one_way(edge_index: Tensor) -> bool:
    """Whether the edges differ from their reverses, by a checksum that needs no sorting."""
    parts = edge_index.split(1 << 20, 1)
    return sum(int(pair_bits(0, *part.long()).sum() - pair_bits(0, *part.long().flip(0)).sum()) for part in parts) != 0


def _steps(settings: Settings, dataset: Dataset) -> int:
    if isinstance(settings.loader, Sized):
        return max(len(settings.loader), 1)
    return math.ceil(len(dataset.labelled("train")) / settings.batch_size) if settings.batch_size else 1


def _compare(holder: Tensor, challenger: Tensor, dataset: Dataset, errors: float) -> tuple[list[float], bool]:
    """Both scores, and whether the challenger leads by so many standard errors, from a paired bootstrap."""
    task, y = dataset.task, pick(dataset.y, dataset.labelled("valid")).cpu()
    assert task is not None
    drawn = torch.randint(len(y), (_RESAMPLES, len(y)), generator=torch.Generator().manual_seed(0))
    scores = torch.tensor(
        [[task.score(out[rows], y[rows]) for out in (holder, challenger)] for rows in (slice(None), *drawn)]
    )
    leads = scores.diff()[:, 0] * (-1 if task.metric in LOWER_IS_BETTER else 1)
    return scores[0].tolist(), bool(leads[0] > errors * (leads - leads[0]).square().nanmean().sqrt())
