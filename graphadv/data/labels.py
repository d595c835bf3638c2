"""What kind of labels there are, and what their values stand for."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphadv.registry import TASKS, part
from graphadv.tasks.base import Task
from graphadv.tasks.regression import Regression

MAX_CLASSES = 100_000
_MOST_SIGNED_CLASSES = 11  # a wider range of signed whole numbers is a quantity
_SENTINELS = [99, 100, 127, 255, 999, 9999, 32767, 32768, 65535, 99999, 999999, 2**31 - 1, 2**31, 2**63]


class Labels(NamedTuple):
    task: Task
    y: Tensor  # in the task's own form
    classes: list[int] | None  # the label that each output stands for


def read_labels(
    y: Any, rows: int, kind: str | None, metric: str | None, train: Tensor | None, classes: list[int] | None = None
) -> Labels:
    """`train` has the rows that the user named for training. `classes` are those of a trained model."""
    if not isinstance(y, Tensor):
        raise ValueError(f"y must be a tensor of labels, not {type(y).__name__}")
    if y.dim() not in (1, 2) or len(y) != rows or y.numel() == 0:
        raise ValueError(f"y must have {rows} rows and 1 or 2 dimensions, not shape {tuple(y.shape)}")
    y = y.detach().to_dense().reshape(rows, -1).double()
    if y.isinf().any():
        raise ValueError("y must be finite, or NaN for unlabelled, but has an infinite value")
    values = y[~y.isnan()].unique()
    kind = kind or ("regression" if metric in Regression.metrics else None)
    sentinels = _sentinels(values, y, kind == "regression" or not values.equal(values.round()))
    if len(sentinels := sentinels[~torch.isin(sentinels, values.new_tensor(classes or []))]):
        y, values = y.masked_fill(torch.isin(y, sentinels), torch.nan), values[~torch.isin(values, sentinels)]
    if not len(values):
        raise ValueError("y has no label: every entry is NaN")

    whole, flags = values.equal(values.round()), set(values[:4].tolist()) <= {-1, 0, 1}
    if y.shape[1] > 1 and flags and kind in (None, "multiclass") and _is_one_hot(y, train, kind):
        classes, kind = classes or list(range(y.shape[1])), "multiclass"
        y = (y == 1).double().argmax(1, keepdim=True).double().masked_fill(~(y == 1).any(1, keepdim=True), torch.nan)
        values = y[~y.isnan()].unique()
    signed_quantity = values[0] < -1 and len(values) > _MOST_SIGNED_CLASSES
    found = kind or ("regression" if not whole or signed_quantity else "multiclass" if y.shape[1] == 1 else None)
    found = found or ("binary" if flags else "regression")
    if found == "binary":
        if not flags:
            raise ValueError("y must be 0, 1 or unlabelled for task='binary'")
        y = y.clamp(min=0) if values.tolist() == [-1, 1] else y.masked_fill(y < 0, torch.nan)
    elif found == "multiclass":
        if not whole or y.shape[1] != 1:
            raise ValueError("y must be one whole class number in each row for task='multiclass'")
        classes = classes or _classes(y[:, 0], values, train, kind)
        y = _class_ids(y[:, 0], classes)
    outputs, task = len(classes) if classes else y.shape[1], part(TASKS[found])
    metric = metric or task.metrics[0]
    if metric not in task.metrics or (found == "multiclass" and outputs > 2 and metric in ("rocauc", "ap")):
        raise ValueError(f"metric={metric!r} does not suit {found} labels with {outputs} outputs")
    return Labels(task(outputs, metric), y, classes)


def check_varied(labels: Labels, rows: Tensor, where: str) -> None:
    """With one class, any answer is right."""
    task, y, classes = labels
    y = y[rows.to(y.device)]
    if not len(y := y[task.labelled(y)]):
        raise ValueError(f"{where} selects no labelled row")
    if classes and (y == y[0]).all():
        raise ValueError(
            f"{where} has the single class {classes[int(y[0])]}, so any answer would be right; "
            "NaN and -1 mean unlabelled, so number the classes from 0"
        )
    if task.name == "binary" and not ((y == 0).any(0) & (y == 1).any(0)).any():
        raise ValueError(f"{where} has a single class in every column of y, so any answer would be right")


def _sentinels(values: Tensor, y: Tensor, quantities: bool) -> Tensor:
    """Markers for "unknown", such as -100, -999 and 255: well-known numbers, far from all the other labels."""
    marks = torch.isin(values.abs(), values.new_tensor(_SENTINELS))
    others = values[~marks].abs()
    if len(others) < 2:
        return values[:0]
    far = values[marks & (values.abs() > (10 if quantities else 2) * others.max())]
    return far[(y.flatten()[:, None] == far).sum(0) > 1] if quantities else far  # once, it may be a true outlier


def _is_one_hot(y: Tensor, train: Tensor | None, kind: str | None) -> bool:
    """A row without a 1 is unlabelled, unless it was named for training. Then it has none of several labels."""
    ones, known = (y == 1).sum(1), (y >= 0).sum(1)
    whole_rows = bool(((known == y.shape[1]) | (ones == 0)).all())
    named_empty = train is not None and bool(((ones == 0) & (known > 0))[train.to(y.device)].any())
    return bool((ones <= 1).all()) and (kind == "multiclass" or (whole_rows and not named_empty))


def _classes(y: Tensor, values: Tensor, train: Tensor | None, kind: str | None) -> list[int]:
    """Classes count from 0 and a negative label means unlabelled, unless the labels are a signed range."""
    found = [int(value) for value in values[: _MOST_SIGNED_CLASSES + 1]]
    negative = [value for value in found if value < 0]
    symmetric = found == [-value for value in reversed(found)]
    named = None if train is None else bool((y[train.to(y.device)] < 0).any())
    if negative and named is not False:
        doubtful = found == [-1, 0, 1] and kind is None
        if doubtful or (len(negative) > 1 and not symmetric and not named):
            raise ValueError(
                f"y has the values {found}, of which {negative} could be classes or mean unlabelled; number the "
                "classes from 0, and write NaN for unlabelled or leave those rows out of the split"
            )
        if len(negative) > 1 or (symmetric and len(found) == 2):
            return [int(value) for value in values]
    if (top := int(values[-1])) >= MAX_CLASSES:
        raise ValueError(
            f"y has class {top}, and the limit is {MAX_CLASSES}; number the classes from 0, or pass task='regression'"
        )
    return list(range(max(top + 1, 2)))


def _class_ids(y: Tensor, classes: list[int]) -> Tensor:
    known, y = y.new_tensor(classes), y.nan_to_num(-torch.inf)
    at = torch.searchsorted(known, y).clamp(max=len(classes) - 1)
    if len(new := y[(known[at] != y) & (y >= 0)]):
        raise ValueError(f"y has class {int(new[0])}, which the model was not trained on")
    return at.masked_fill(known[at] != y, -1)
