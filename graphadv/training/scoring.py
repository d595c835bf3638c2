"""The task's loss on a step, validation, and the final scores."""

import math
import warnings
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from graphadv.loaders.base import Loader, Step, pick
from graphadv.nn.base import Model
from graphadv.tasks.base import Loss
from graphadv.tasks.metrics import LOWER_IS_BETTER
from graphadv_kernels.runtime.backends import widened

_LEAST_LEAD = 0.05  # of an early epoch, as a fraction of its score


class Scorer:
    def __init__(self, loader: Loader) -> None:
        self.loader, self.model, self.task, y = loader, loader.model, loader.dataset.task, loader.dataset.y
        if self.task and loader.settings.metric:  # a checkpoint may fix another than the data suggests
            self.task = replace(self.task, metric=loader.settings.metric)
        self.supervised = loader.settings.supervised
        self.y = None if y is None else y.to(loader.device)
        self._targets = None if self.y is None else self.model.targets(self.y)
        self._parts: dict[str, Tensor] = {}
        if self.supervised and not len(loader.labelled["valid"]):
            warnings.warn("the data has no validation labels, so the last epoch is kept", stacklevel=2)

    def targets(self, part: str) -> Tensor:
        if part not in self._parts:
            self._parts[part] = pick(self._targets, self.loader.labelled[part])
        return self._parts[part]

    def loss_of(self, step: Step) -> Loss:
        if (task := self.task) is None or not self.supervised or not len(step.ids):
            return lambda out: out[:0].sum()
        y = self.targets("train") if step.ids is self.loader.labelled["train"] else pick(self._targets, step.ids)
        return lambda out: task.loss(widened(out.index_select(0, step.rows)), y)

    def validate(self, model: Model, losses: list[Tensor]) -> dict[str, float]:
        """An epoch's figures, with its steps' `losses`. They come to the host in one copy, the epoch's only wait."""
        ids = self.loader.labelled["valid"]
        if not self.supervised or self.task is None or not len(ids):
            return {"loss": float(torch.stack(losses).mean())}
        out = widened(self.loader.outputs(model, ids, final=False))
        with torch.no_grad():
            parts = *losses, self.task.loss(out, self.targets("valid")), self.model.output(out)
        steps, loss, out = torch.cat([part.flatten() for part in parts]).cpu().split([len(losses), 1, out.numel()])
        score = self.task.score(out.view(len(ids), -1), pick(self.loader.dataset.y, ids).cpu())
        return {"loss": float(steps.mean()), "valid": score, "valid_loss": float(loss)}

    def merit(self, record: dict[str, float], early: bool = False) -> list[float]:
        """Higher is better: the metric, then the loss. Without validation, the later epoch.

        An `early` epoch has to lead by more than chance would give it.
        """
        if "valid" not in record:
            return [record["epoch"]]
        score = -record["valid"] if self.loader.settings.metric in LOWER_IS_BETTER else record["valid"]
        if early:
            score -= abs(score) * max(_LEAST_LEAD, 2 / math.sqrt(len(self.loader.labelled["valid"])))
        return [-math.inf if math.isnan(score) else score, not early, -record["valid_loss"]]

    def final(self) -> dict[str, float]:
        """Calibrate the finished model on the validation labels, and score each part."""
        settings = self.loader.settings
        without_test = self.outputs(["valid"], final=False) if settings.calibrate and settings.inductive else None
        outputs = self.outputs(self.loader.labelled, final=True)
        if settings.calibrate and self.task is not None and "valid" in outputs:
            with torch.no_grad():
                out = self.model.output((without_test or outputs)["valid"])
            if line := self.loader.ranks.first(partial(self.task.calibration, out, self.targets("valid"))):
                self.model.rescale(*line)
        return {part: self.score(out, part) for part, out in outputs.items()}

    def outputs(self, parts: Iterable[str], final: bool) -> dict[str, Tensor]:
        """For each of these parts that has labels, from one pass."""
        ids = {part: self.loader.labelled[part] for part in parts if len(self.loader.labelled[part])}
        if not ids:
            return {}
        joined = widened(self.loader.outputs(self.model, torch.cat(list(ids.values())), final))
        return dict(zip(ids, joined.split([len(each) for each in ids.values()]), strict=True))

    @torch.no_grad()
    def score(self, out: Tensor, part: str) -> float:
        assert self.task is not None
        return self.task.score(self.model.output(out), pick(self.y, self.loader.labelled[part]))
