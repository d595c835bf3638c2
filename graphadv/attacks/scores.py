"""A score with its confidence interval and its parts, and the score of a constant answer."""

import math
from typing import Any

import torch
from scipy.special import stdtrit
from torch import Tensor

from graphadv.tasks.base import Task
from graphadv.tasks.metrics import LOWER_IS_BETTER

_Z = 1.959964  # the normal quantile for 95%
_GROUPS = 20  # of the jackknife


def described(task: Task, out: Tensor, y: Tensor, labels: list[int] | None) -> dict[str, Any]:
    """The metric, "interval" and "classes" of a report's row. `labels` names the classes."""
    score = task.score(out, y)
    if y.is_floating_point():
        parts = {at: task.score(out[:, at, None], y[:, at, None]) for at in range(y.shape[1])}
    else:
        rows = y.bincount()
        hits = y[task.logits(out).argmax(1) == y].bincount(minlength=len(rows))
        parts = {labels[at] if labels else at: int(hits[at]) / int(rows[at]) for at in rows.nonzero()[:, 0].tolist()}
    is_rate = task.metric == "accuracy" and y[0].numel() == 1
    interval = _wilson(score, len(y)) if is_rate else _jackknife(task, score, out, y)
    return {task.metric: score, "interval": interval, "classes": {k: v for k, v in parts.items() if not math.isnan(v)}}


def _wilson(rate: float, count: int) -> tuple[float, float]:
    center, half = rate * count + _Z**2 / 2, _Z * math.sqrt(count * rate * (1 - rate) + _Z**2 / 4)
    return max((center - half) / (count + _Z**2), 0.0), min((center + half) / (count + _Z**2), 1.0)


def _jackknife(task: Task, score: float, out: Tensor, y: Tensor) -> tuple[float, float] | None:
    """Leaves out each of some random groups of rows in turn. None if too few rows remain for the metric."""
    if (groups := min(_GROUPS, len(y))) < 2:
        return None
    group = torch.randperm(len(y), generator=torch.Generator().manual_seed(0)).to(y.device) % groups
    scores = torch.tensor([task.score(out[group != at], y[group != at]) for at in range(groups)], dtype=torch.float64)
    half = float(stdtrit(groups - 1, 0.975) * scores.std(correction=0)) * math.sqrt(groups - 1)
    most = math.inf if task.metric in LOWER_IS_BETTER else 1.0
    return None if math.isnan(half) else (max(score - half, 0.0), min(score + half, most))


def constant(task: Task, out: Tensor, y: Tensor) -> Tensor:
    """The best single output for all of these labels."""
    if not y.is_floating_point():
        best = torch.zeros_like(task.logits(out)[0]).index_fill_(0, y.bincount().argmax(), 1)
    elif task.metric in LOWER_IS_BETTER:
        best = y.nanmedian(0).values if task.metric == "mae" else y.nanmean(0)
    else:
        best = y.nanmean(0) - 0.5
    return best.nan_to_num()
