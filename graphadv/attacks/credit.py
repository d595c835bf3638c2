"""Whom a flip acts on, and what a plan of flips has gained there."""

import torch
from torch import Tensor

from graphadv.attacks.harm import Harm
from graphadv.attacks.pairs import fitting
from graphadv.attacks.victim import Victim

Gains = tuple[Tensor, Tensor]  # the `Harm.progress` of a plan's own row, and the gain on its other ends


class Credit:
    """A plan is a scored row and the keys of its flips, filled up with -1."""

    def __init__(self, victim: Victim, harm: Harm) -> None:
        self.victim, self.harm, self.pairs = victim, harm, victim.pairs
        self.row_of = self.on_all(torch.arange(1, len(victim.scored) + 1, device=victim.scored.device)) - 1
        self.targets = torch.ones_like(victim.scored).bool()  # the scored rows that can still be harmed

    def owners(self, keys: Tensor) -> Tensor:
        """The rows of the output that a flip acts on first: the nodes that it leads into, or its graph."""
        ends = self.pairs.ends_of(keys)
        return ends[int(not self.pairs.symmetric) :] if self.victim.batch is None else self.victim.batch[ends[:1]]

    def stars(self, rows: Tensor, plans: Tensor) -> Tensor:
        """For each plan a column: its row of the output, and each flip's other end or else that row again."""
        center = self.victim.scored[rows][None]
        if self.victim.batch is not None:
            return center
        return torch.cat([center, torch.where(plans.t() >= 0, self.pairs.ends_of(plans.t()).sum(0) - center, center)])

    def apart(self, rows: Tensor, keys: Tensor) -> Tensor:
        """Which rows, with the other end of a flip or -1 for each, share no target with an earlier one."""
        stars = self.stars(rows, keys[:, None])[: 1 + self.pairs.symmetric]
        stars[1:] = stars[1:].where(keys >= 0, len(self.row_of))
        room = torch.where(self.on_all(self.targets), 1, stars.numel())
        return fitting(stars, torch.cat([room, room.new_full((1,), stars.numel())]))

    def measured(self, stars: Tensor, before: Tensor, after: Tensor) -> Gains:
        """`before` is the whole output, and `after` has a row for each entry of `stars`."""
        nodes = stars.flatten()
        at = (self.row_of[nodes] >= 0).nonzero()[:, 0]
        was, now = before.index_select(0, nodes[at]), after.index_select(0, at)
        progress = self.harm.of(self.row_of[nodes[at]]).progress(was, now)
        return self.shares(stars, progress.new_zeros(len(nodes)).index_copy_(0, at, progress).view(stars.shape))

    def shares(self, stars: Tensor, progress: Tensor) -> Gains:
        """From the progress of each entry of `stars`. At the other ends, little counts but a turn or nearly one."""
        side = progress[1:] * (stars[1:] != stars[:1])
        if self.harm.turns:
            side = torch.where(side.abs() >= 1, side.sign(), side * side.abs() / 2)
            side = side * self.harm.weight[self.row_of[stars[1:]]]
        return progress[0], side.sum(0)

    def on_all(self, values: Tensor) -> Tensor:
        """From the scored rows to all rows of the output, with 0 for the others."""
        return values.new_zeros(len(self.victim.clean)).index_copy_(0, self.victim.scored, values)
