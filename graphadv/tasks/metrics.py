"""Scores, as OGB's evaluators define them. NaN in the labels means unlabelled.

AUC and AP are our own, as scikit-learn's take longer than the rest of a small graph's validation.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

LOWER_IS_BETTER = ("rmse", "mae")


def _counts(scores: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Positives and negatives at each distinct score, from the highest down."""
    levels, level = (-scores).unique(return_inverse=True)
    positives, negatives = (level[y == c].bincount(minlength=len(levels)).double() for c in (1, 0))
    return positives, negatives


def _rocauc(scores: Tensor, y: Tensor) -> Tensor:
    positives, negatives = _counts(scores, y)
    return (negatives * (positives.cumsum(0) - positives / 2)).sum() / (positives.sum() * negatives.sum())


def _average_precision(scores: Tensor, y: Tensor) -> Tensor:
    positives, negatives = _counts(scores, y)
    precision = positives.cumsum(0) / (positives + negatives).cumsum(0)
    return (precision * positives).sum() / positives.sum() if negatives.any() else scores.new_tensor(torch.nan)


def _over_tasks(metric: Callable[[Tensor, Tensor], Tensor], out: Tensor, y: Tensor) -> float:
    """The mean over the tasks where the metric is defined."""
    known = ~y.isnan()
    each = [metric(out[known[:, t], t], y[known[:, t], t]).double() for t in range(y.shape[1])]
    return float(torch.stack(each).nanmean())


METRICS = {
    "accuracy": partial(_over_tasks, lambda out, y: ((out > 0) == y).double().mean()),
    "rocauc": partial(_over_tasks, _rocauc),
    "ap": partial(_over_tasks, _average_precision),
    "rmse": partial(_over_tasks, lambda out, y: (out - y).double().square().mean().sqrt()),
    "mae": partial(_over_tasks, lambda out, y: (out - y).double().abs().mean()),
}
