"""What kind of labels there are."""

from typing import Any

import torch
from torch import Tensor

from graphadv.registry import TASKS, part
from graphadv.tasks.base import Task
from graphadv.tasks.regression import Regression

MAX_CLASSES = 100_000


def read_labels(y: Any, rows: int, kind: str | None, metric: str | None) -> tuple[Task, Tensor]:
    if not isinstance(y, Tensor):
        raise ValueError(f"y must be a tensor of labels, not {type(y).__name__}")
    if y.dim() not in (1, 2) or len(y) != rows or y.numel() == 0:
        raise ValueError(f"y must have {rows} rows and 1 or 2 dimensions, not shape {tuple(y.shape)}")
    floating, y = y.is_floating_point(), y.detach().reshape(rows, -1).double()
    if y.isinf().any():
        raise ValueError("y must be finite, or NaN for unlabelled, but has an infinite value")
    whole = bool((((y == y.round()) & (y >= -1 if floating else True)) | y.isnan()).all())
    if kind is None and (not whole or metric in Regression.metrics):
        kind = "regression"
    if kind != "regression":
        y = y.masked_fill(y < 0, torch.nan)
        flags, known = bool(((y == 0) | (y == 1) | y.isnan()).all()), ~y.isnan().any(1)
        one_hot = flags and y.shape[1] > 1 and bool((y[known].sum(1) <= 1).all()) and kind == "multiclass"
        one_hot |= flags and y.shape[1] > 1 and bool((y.sum(1) == 1).all()) and kind is None
        if one_hot:
            y = y.argmax(1, keepdim=True).double().masked_fill(y.sum(1, keepdim=True) != 1, torch.nan)
        kind = kind or ("multiclass" if y.shape[1] == 1 else "binary" if flags else "regression")
        if kind == "binary" and not flags:
            raise ValueError("y must be 0, 1 or unlabelled for task='binary'")
    if y.isnan().all():
        raise ValueError("y has no label: every entry is NaN or negative")
    outputs = y.shape[1]
    if kind == "multiclass":
        if not whole or outputs != 1:
            raise ValueError("y must be one whole class number in each row for task='multiclass'")
        y = y[:, 0].nan_to_num(-1).long()
        outputs = max(int(y.max()) + 1, 2)
        if outputs > MAX_CLASSES:
            raise ValueError(
                f"y has class {outputs - 1}, and the limit is {MAX_CLASSES}; number the classes "
                "from 0, or pass task='regression'"
            )
    task = part(TASKS[kind])
    metric = metric or task.metrics[0]
    if metric not in task.metrics or (kind == "multiclass" and outputs > 2 and metric != "accuracy"):
        raise ValueError(f"metric={metric!r} does not suit {kind} labels with {outputs} outputs")
    return task(outputs, metric), y
