"""What an attacker gains on each scored row, for any task and metric."""

from copy import copy

import torch
import torch.nn.functional as F
from torch import Tensor

from graphadv.attacks.victim import Victim
from graphadv.tasks.metrics import LOWER_IS_BETTER

_OF_ROWS = ("y", "known", "weight", "other", "share")
_RIVAL_NOISE = 0.3  # as a fraction of a row's margin: classes this close to the runner-up are aimed at too


class Harm:
    """Sums of `gain` stand for the metric. All outputs here are the model's, for all of its rows."""

    def __init__(self, victim: Victim) -> None:
        self.task, self.scored, y = victim.task, victim.scored, victim.y[victim.scored]
        self.classes, metric = not y.is_floating_point(), self.task.metric
        self.errors, self.ranks = metric in LOWER_IS_BETTER, metric in ("rocauc", "ap")
        self.turns = self.classes and not self.ranks  # then a row is worth 1 when it turns, and nothing after that
        self.labels, self.y = y, y if self.turns else (y[:, None] if self.classes else y).to(victim.clean.dtype)
        self.known, self.weight = ~self.y.isnan(), torch.ones_like(y)
        if metric == "balanced_accuracy":
            self.weight = len(y) / y.bincount()[y]
        if self.ranks:  # a label's harm is the share of the other class that outranks it, were that normal
            z, self.y = self._values(victim.clean), self.y.nan_to_num()
            sides = [self.known & (self.y == side) for side in (0, 1)]
            means = [z.where(side, torch.nan).nanmean(0).nan_to_num() for side in sides]
            self.other, self.spread = torch.where(sides[1], means[0], means[1]), z.std(0, correction=0).clamp(min=1e-12)
            self.share = sum(side * len(z) / side.sum(0).clamp(min=1) for side in sides)

    def total(self, out: Tensor) -> float:
        """The metric, with the sign that the attacker wants high."""
        return self.task.score(out[self.scored], self.labels) * (1 if self.errors else -1)

    def of(self, rows: Tensor) -> "Harm":
        """For some of the scored rows. Its methods take outputs for just those."""
        part = copy(self)
        vars(part).update({name: vars(self)[name][rows] for name in _OF_ROWS if name in vars(self)}, scored=None)
        return part

    def progress(self, before: Tensor, after: Tensor) -> Tensor:
        """The gain or, for a row that can turn, the share of its margin that is gone. It is -1 if one turns back."""
        if self.errors or self.ranks:
            return self._smooth(self._values(after)) - self._smooth(self._values(before))
        was, now = (self._margins(self._values(out)) for out in (before, after))
        closed = ((was - now) / was.abs()).nan_to_num()
        closed = torch.where(was >= 0, closed, -1.0 * (now >= 0))
        return closed if self.turns else (_steps(closed) * self.known).sum(1)

    def gain(self, before: Tensor, after: Tensor) -> Tensor:
        progress = self.progress(before, after)
        return _steps(progress) * self.weight if self.turns else progress

    def push(self, out: Tensor) -> Tensor:
        """The direction in which each scored row should move. It is long where little is missing, and 0 if done."""
        z = self._values(out)
        if self.errors or self.ranks:
            with torch.enable_grad():
                return torch.autograd.grad(self._smooth(z.requires_grad_()).sum(), z)[0]
        margin = self._margins(z)
        right = (margin >= 0) & self.known
        urgency = (right / (margin.abs() + margin[right].median() / 2).clamp(min=1e-30)).nan_to_num()
        if not self.turns:
            return urgency * (1 - 2 * self.y.nan_to_num())
        noisy = z + torch.randn_like(z) * margin[:, None] * _RIVAL_NOISE
        rival = noisy.scatter_(1, self.y[:, None], -torch.inf).argmax(1, keepdim=True)
        urgency = (urgency * self.weight)[:, None]
        return torch.zeros_like(z).scatter_(1, rival, urgency).scatter_(1, self.y[:, None], -urgency)

    def slack(self, out: Tensor, push: Tensor) -> Tensor:
        """How far along `push` each row has to move to turn. It is 0 if it has."""
        return self._margins(self._values(out)).clamp(min=0) * push.amax(1)

    def along(self, out: Tensor, push: Tensor) -> Tensor:
        return (self._values(out) * push).sum()

    def goals(self, push: Tensor) -> Tensor:
        """For each scored row, the column of `leanings` that it should gain."""
        return (push if self.turns else torch.cat([push, -push], 1)).argmax(1)

    def leanings(self, out: Tensor) -> Tensor:
        """What each node is a clear case of: its logits, or how high and how low each of its outputs is."""
        if self.turns:
            return self.task.logits(out)
        z = self._columns(out)
        z = (z - z.mean(0)) / z.std(0, correction=0).clamp(min=1e-12)
        return torch.cat([z, -z], 1)

    def _values(self, out: Tensor) -> Tensor:
        return self._columns(out if self.scored is None else out.index_select(0, self.scored))

    def _columns(self, out: Tensor) -> Tensor:
        if not self.classes:
            return out
        return self.task.logits(out) if self.turns else self.task.logits(out)[:, :2].diff()

    def _margins(self, z: Tensor) -> Tensor:
        return margins(z, self.y) if self.turns else z * (2 * self.y.nan_to_num() - 1)

    def _smooth(self, z: Tensor) -> Tensor:
        if self.ranks:
            return (F.sigmoid(1.7 * (z - self.other) / self.spread * (1 - 2 * self.y)) * self.share).sum(1)
        error = (z - self.y.nan_to_num()) * self.known
        return (error.abs() if self.task.metric == "mae" else error.square()).sum(1)


def _steps(closed: Tensor) -> Tensor:
    """A prediction that turns counts 1. One that would need k such steps counts about 1 / k."""
    return torch.where(closed > 1, 1, torch.where(closed > 0, closed / (1 + closed), closed.clamp(min=-1)))


def margins(out: Tensor, y: Tensor) -> Tensor:
    return out.gather(1, y[:, None])[:, 0] - out.scatter(1, y[:, None], -torch.inf).amax(1)
