"""What kind of labels there are, and the loss and the score that go with them."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from graphadv.data.metrics import METRICS

MAX_CLASSES = 100_000
_ALLOWED = {
    "multiclass": ("accuracy", "rocauc", "ap"),
    "binary": ("rocauc", "accuracy", "ap"),
    "regression": ("rmse", "mae"),
}


@dataclass(frozen=True)
class Task:
    """Labels are int64 with -1 for unlabelled ("multiclass"), or rows × tasks with NaN."""

    kind: str
    outputs: int
    metric: str

    def labelled(self, y: Tensor) -> Tensor:
        return y >= 0 if self.kind == "multiclass" else ~y.isnan().all(1)

    def loss(self, out: Tensor, y: Tensor) -> Tensor:
        """The mean over the labels that are known."""
        if self.kind == "multiclass":
            return F.cross_entropy(self.two_sided(out), y, ignore_index=-1)
        known, y = ~y.isnan(), y.nan_to_num().to(out.dtype)
        each = F.mse_loss if self.kind == "regression" else F.binary_cross_entropy_with_logits
        return (each(out, y, reduction="none") * known).sum() / known.sum()

    def score(self, out: Tensor, y: Tensor) -> float:
        if self.kind == "multiclass":
            out = self.two_sided(out)
            if self.metric == "accuracy":
                return int((out.argmax(1) == y).sum()) / max(int((y >= 0).sum()), 1)
            out, y = out[:, 1:2] - out[:, :1], y[:, None].double()
            y = y.masked_fill(y < 0, torch.nan)
        return METRICS[self.metric](out, y)

    def two_sided(self, out: Tensor) -> Tensor:
        """One logit stands for two classes."""
        return F.pad(out, (1, 0)) if out.shape[1] == 1 else out

    def check_output(self, out: Tensor, rows: int) -> None:
        width = out.shape[-1]
        fits = width == self.outputs
        if self.kind == "multiclass":
            fits = width >= self.outputs or (width, self.outputs) == (1, 2)
        if out.dim() != 2 or len(out) != rows or not fits:
            raise ValueError(
                f"model must return {rows} × {self.outputs} values for these labels, not {tuple(out.shape)}"
            )


def read_labels(y: Any, rows: int, kind: str | None, metric: str | None) -> tuple[Task, Tensor]:
    if not isinstance(y, Tensor):
        raise ValueError(f"y must be a tensor of labels, not {type(y).__name__}")
    if y.dim() not in (1, 2) or len(y) != rows or y.numel() == 0:
        raise ValueError(f"y must have {rows} rows and 1 or 2 dimensions, not shape {tuple(y.shape)}")
    floating, y = y.is_floating_point(), y.detach().reshape(rows, -1).double()
    if y.isinf().any():
        raise ValueError("y must be finite, or NaN for unlabelled, but has an infinite value")
    whole = bool((((y == y.round()) & (y >= -1 if floating else True)) | y.isnan()).all())
    if kind is None and (not whole or metric in _ALLOWED["regression"]):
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
    metric = metric or _ALLOWED[kind][0]
    if metric not in _ALLOWED[kind] or (kind == "multiclass" and outputs > 2 and metric != "accuracy"):
        raise ValueError(f"metric={metric!r} does not suit {kind} labels with {outputs} outputs")
    return Task(kind, outputs, metric), y
